"""Which values an AutoNormalize gets, and when."""

import gzip
import itertools
import multiprocessing
import pickle
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from kit import Data, Made, Model, Pairs, alarms, convnet, masks, profiler, series, tensors, trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader, IterableDataset, Sampler, Subset, SubsetRandomSampler, WeightedRandomSampler
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.datasets import FashionMNIST
from torchvision.transforms import v2

from lightning_dataprof import (
    AutoNormalize,
    DataProfError,
    DataProfMixin,
    DataProfWarning,
    Stats,
    compute_stats,
    fill_stats,
)

FASHION = Path("/usr/share/datasets/fashion-mnist")
TRAIN, VAL = tensors(), tensors(24, seed=1) * 0.9


class Mixed(DataProfMixin, Data):
    pass


class MixedLast(Data, DataProfMixin):
    def setup(self, stage):
        self.stages = [*getattr(self, "stages", []), stage]


class Recording(Model):
    def __init__(self):
        super().__init__()
        self.seen = {"train": [], "eval": []}

    def training_step(self, batch, batch_idx):
        self.seen["train" if self.training else "eval"].append(batch[0])
        return super().training_step(batch, batch_idx)


def splits(train=TRAIN):
    return Pairs(train, AutoNormalize()), Pairs(VAL, AutoNormalize()), Pairs(VAL, AutoNormalize())


def mean_of(x):
    return pytest.approx(x.double().mean((0, 2, 3)).tolist(), abs=1e-6)


def normalized(x, by=TRAIN):
    std, mean = torch.std_mean(by, (0, 2, 3), correction=0, keepdim=True)
    return (x - mean) / std


def fitted(data, model=None, **options):
    callback = profiler()
    trainer(callback, **options).fit(model or Model(), datamodule=data)
    return callback.report


@pytest.fixture(params=["callback", "mixin", "mixin listed last", "both"])
def way(request):
    """The DataModule class, and a function that makes the callbacks."""
    kind = {"callback": Data, "mixin listed last": MixedLast}.get(request.param, Mixed)
    return kind, lambda: [profiler()] if request.param in ("callback", "both") else []


def test_values_are_in_place_before_workers_start_and_alike_in_every_split(way):
    class OneCycle(Recording):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 6  # starts the workers early
            return super().configure_optimizers()

    model = OneCycle()
    trainer(*way[1]()).fit(model, datamodule=way[0](*splits(), shuffle=False, num_workers=2, persistent_workers=True))
    torch.testing.assert_close(torch.cat(model.seen["train"]), normalized(TRAIN))
    torch.testing.assert_close(torch.cat(model.seen["eval"]), normalized(torch.cat([VAL[:16], VAL])))


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_test_run_gets_them_from_the_checkpoint_and_not_from_the_training_data(way, weights_only):
    first = trainer(*way[1]())
    first.fit(Model(), datamodule=way[0](*splits()))
    first.save_checkpoint("saved.ckpt", weights_only=weights_only)

    class Renamed(way[0]):
        pass

    model = Recording()
    trainer(*way[1]()).test(model, datamodule=Renamed(*splits(TRAIN * 0.5)), ckpt_path="saved.ckpt")
    torch.testing.assert_close(torch.cat(model.seen["eval"]), normalized(VAL))
    torch.testing.assert_close(Stats.from_checkpoint("saved.ckpt").normalize()(VAL), normalized(VAL))


def test_resume_keeps_them_and_warns_only_if_the_data_changed(way, recwarn):
    trainer(*way[1](), ModelCheckpoint(".", "last"), enable_checkpointing=True).fit(
        Model(), datamodule=way[0](*splits())
    )
    for train, warns in ((TRAIN, False), (TRAIN * 0.8, True), (TRAIN[:40], True)):
        recwarn.clear()
        model, data = Recording(), way[0](*splits(train), shuffle=False)
        trainer(*way[1](), max_epochs=2).fit(model, datamodule=data, ckpt_path="last.ckpt")
        torch.testing.assert_close(torch.cat(model.seen["train"]), normalized(train))
        assert any("stats-changed" in str(warning.message) for warning in recwarn) == warns


def test_each_fresh_model_gets_fresh_ones_on_shared_transforms_and_keeps_them(way):
    step, models, folds = AutoNormalize(), [Recording(), Recording()], [TRAIN[:24], TRAIN[24:] * 0.7]
    for model, fold in zip(models, folds):
        trainer(*way[1]()).fit(model, datamodule=way[0](Pairs(fold, step)))
        assert step.stats.mean == mean_of(fold)
    trainer(*way[1]()).test(models[0], datamodule=way[0](test=Pairs(VAL, step)))
    torch.testing.assert_close(torch.cat(models[0].seen["eval"]), normalized(VAL, by=folds[0]))


@pytest.mark.parametrize("run", ["validate", "test", "predict"])
def test_evaluation_never_computes_them_or_borrows_another_models(way, run):
    data = way[0](*splits())
    trainer(*way[1]()).fit(Model(), datamodule=data)
    with pytest.raises(DataProfError, match=r"ckpt_path=.*Stats\.from_checkpoint.*on purpose"):
        getattr(trainer(*way[1]()), run)(Model(), datamodule=data)


def test_the_mixin_fills_them_when_setup_ends_and_that_counts_as_on_purpose():
    class Late(Mixed):
        def val_dataloader(self):
            return DataLoader(Pairs(VAL, AutoNormalize()), 24)

    data, model = Late(*splits()), Recording()
    assert data.stats is None
    data.setup("fit")
    assert data.stats.mean == mean_of(TRAIN) and data.report.memory["train"].batch_size == 8
    torch.testing.assert_close(next(iter(data.val_dataloader()))[0], normalized(VAL))
    trainer().test(model, datamodule=data)
    torch.testing.assert_close(torch.cat(model.seen["eval"]), normalized(VAL))


def test_a_run_that_failed_binds_no_statistics_to_the_model():
    model = Model()
    with pytest.raises(DataProfError, match="label-range"):
        fitted(Data(Pairs(TRAIN * 9, AutoNormalize(), [7] * 48)), model)
    assert fitted(Data(splits()[0]), model).stats["default"].mean == mean_of(TRAIN)


def ways_out(run):
    """Those that the error names."""
    with pytest.raises(DataProfError, match="has no statistics") as raised:
        run()
    ways = ["DataProfiler", "ckpt_path=", "Stats.from_checkpoint", "fill_stats", "setup('fit')", "training transforms"]
    return [way for way in ways if way in raised.value.findings[0].fix]


def test_the_ways_out_are_those_that_work_and_are_not_taken():
    (run := trainer()).fit(Model(), datamodule=Data(Pairs(TRAIN)))
    run.save_checkpoint("plain.ckpt")
    data, by_hand = Data(*splits()), Mixed(*splits())
    by_hand.setup("test")

    def evaluate(model, **options):
        return lambda: trainer(profiler()).test(model, datamodule=data, **options)

    assert ways_out(lambda: AutoNormalize()(TRAIN[0])) == ["DataProfiler", "Stats.from_checkpoint", "fill_stats"]
    assert ways_out(evaluate(Model())) == ["ckpt_path=", "Stats.from_checkpoint", "fill_stats"]
    assert ways_out(evaluate(Model(), ckpt_path="plain.ckpt")) == ["fill_stats"]
    assert ways_out(evaluate(Model.load_from_checkpoint("plain.ckpt"))) == ["fill_stats"]
    assert ways_out(lambda: by_hand.test_set[0]) == ["Stats.from_checkpoint", "setup('fit')"]
    assert ways_out(lambda: fitted(Data(Pairs(TRAIN), splits()[1]))) == ["training transforms"]
    fill_stats(data.train_set, data.test_set)
    trainer(profiler()).test(model := Recording(), datamodule=data, ckpt_path="plain.ckpt")
    torch.testing.assert_close(torch.cat(model.seen["eval"]), normalized(VAL))


def test_fill_stats_needs_no_trainer_and_fills_anew(either_platform):
    train, val, _ = splits()
    assert fill_stats(DataLoader(train, 8), val)["default"].mean == mean_of(TRAIN)
    torch.testing.assert_close(val[0][0], normalized(VAL)[0])
    fill_stats(Subset(train, range(10)), val)
    assert val.transform.stats.mean == mean_of(TRAIN[:10])
    with pytest.raises(DataProfError, match="no training sample reaches"):
        fill_stats(Pairs(TRAIN), val)
    assert val.transform.stats.mean == mean_of(TRAIN[:10])


def test_fill_stats_reaches_into_a_plain_module():
    net = torch.nn.Sequential(torch.nn.ReLU(), AutoNormalize(), convnet())
    fill_stats(DataLoader(Pairs(TRAIN - 0.5), 8), model=net)
    assert net[1].stats.mean == mean_of((TRAIN - 0.5).relu())


@pytest.mark.parametrize("change", ["one small column", "nothing"])
def test_changed_data_is_judged_by_each_channels_own_std(change):
    table, model = torch.randn(100, 3) * torch.tensor([1e5, 1e-3, 1]), Model(torch.nn.Linear(3, 3))
    fitted(Data(Pairs(table, AutoNormalize())), model)
    moved = table + torch.tensor([0, 1e-4, 0]) * (change != "nothing")
    found = alarms(fitted(Data(Pairs(moved, AutoNormalize())), model))
    assert ["channels (1)" in text for text in found] == [True] * (change != "nothing")
    pinned = AutoNormalize(stats=compute_stats(moved))
    assert len(alarms(fitted(Data(Pairs(table, pinned)), model))) == (change != "nothing")


class FirstHalf(Sampler):
    """Draws with replacement, so no one epoch shows the whole split."""

    def __iter__(self):
        return iter(random.choices(range(24), k=24))

    def __len__(self):
        return 24


class Repeating(FirstHalf):
    def __iter__(self):
        return iter(sorted(list(range(24)) * 16))

    def __len__(self):
        return 24 * 16


@pytest.mark.parametrize(
    "sampler",
    [
        Repeating(),
        SubsetRandomSampler(range(24)),
        WeightedRandomSampler([1] * 24 + [0] * 24, 8),
        FirstHalf(),
        range(24),
    ],
)
def test_the_split_is_what_the_sampler_can_yield(sampler):
    shared = Pairs(TRAIN, AutoNormalize())
    report = fitted(Data(DataLoader(shared, 8, sampler=sampler), DataLoader(shared, 8, sampler=range(24, 48))))
    assert report.stats["default"].mean == mean_of(TRAIN[:24]) and not alarms(report)


def test_a_split_that_cannot_be_told_raises():
    step = AutoNormalize()
    loader = DataLoader(Made(lambda key: (step(TRAIN[len(key)]), 0)), 2, sampler=["a", "bb"])
    with pytest.raises(DataProfError, match="cannot tell which samples"):
        fitted(Data(loader))


def test_of_what_reaches_it_without_augmentations(either_platform):
    steps = [T.RandomCrop(16, padding=6), T.ColorJitter(0.5), lambda x: x * 255, AutoNormalize(), lambda x: x + 0.5]
    stats = fitted(Data(Pairs(TRAIN, T.Compose(steps)))).stats["default"]
    assert stats.mean == pytest.approx((TRAIN * 255).double().mean((0, 2, 3)).tolist())
    assert stats.left_out == ("RandomCrop", "ColorJitter")


@pytest.mark.parametrize("place", ["collate_fn", "sample by sample", "on_after_batch_transfer", "model"])
def test_it_may_stand_past_the_dataset(place):
    step = AutoNormalize()

    class Hooked(Data):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return step(batch[0] / 2), batch[1]

    def collate(samples):
        return step(torch.stack([x for x, _ in samples]) / 2), torch.tensor([y for _, y in samples])

    def one_by_one(samples):
        return torch.stack([step(x / 2) for x, _ in samples]), torch.tensor([y for _, y in samples])

    data = {"collate_fn": Data(Pairs(TRAIN), collate_fn=collate), "model": Data(Pairs(TRAIN / 2))}
    data["sample by sample"] = Data(Pairs(TRAIN), collate_fn=one_by_one)
    fitted(
        data.get(place, Hooked(Pairs(TRAIN))), Model(torch.nn.Sequential(step, convnet())) if place == "model" else None
    )
    assert step.stats.mean == mean_of(TRAIN / 2)


def two_fields(first, second):
    return Data(Made(lambda i: (first(TRAIN[i]), i % 3, second(TRAIN[i, :1] * 50))))


def test_names_tell_several_apart():
    model = Model(step=lambda net, batch: net(batch[0]).sum())
    stats = fitted(two_fields(AutoNormalize("image"), AutoNormalize("depth")), model).stats
    assert stats["image"].mean == mean_of(TRAIN) and stats["depth"].mean == mean_of(TRAIN[:, :1] * 50)


def test_one_name_twice_raises():
    step = AutoNormalize()
    chains = [T.Compose([AutoNormalize(), AutoNormalize()]), T.Compose([step, step])]
    for data in (two_fields(AutoNormalize(), AutoNormalize()), *(Data(Pairs(TRAIN, chain)) for chain in chains)):
        with pytest.raises(DataProfError, match="twice"):
            fitted(data)


def test_two_views_may_share_one():
    view = T.Compose([T.RandomCrop(8), lambda x: x.clone(), AutoNormalize()])
    model = Model(step=lambda net, batch: (net(batch[0]) - net(batch[1])).square().mean())
    assert fitted(Data(Made(lambda i: (view(TRAIN[i]), view(TRAIN[i])))), model).stats["default"].mean == mean_of(TRAIN)


def test_a_name_with_no_counterpart_in_training_raises():
    with pytest.raises(DataProfError, match="'other'"):
        fitted(Data(splits()[0], Pairs(VAL, AutoNormalize("other"))))


def test_pinned_values_are_kept_and_saved():
    run = trainer(profiler())
    run.fit(Model(), datamodule=Data(Pairs(TRAIN, AutoNormalize(stats=Stats([0.5] * 3, [0.2] * 3)))))
    run.save_checkpoint("saved.ckpt")
    assert Stats.from_checkpoint("saved.ckpt").std == (0.2, 0.2, 0.2)


def test_masks_pass_through_and_batches_work():
    step, mask = AutoNormalize(stats=Stats([0.5] * 3, [0.25] * 3)), tv_tensors.Mask(masks()[0])
    image, same = v2.Compose([step])(tv_tensors.Image(TRAIN[0]), mask)
    assert isinstance(image, tv_tensors.Image) and same is mask
    torch.testing.assert_close(step(TRAIN), (TRAIN - 0.5) * 4)


def test_a_constant_channel_is_only_centred():
    with pytest.warns(DataProfWarning, match="zero-std"):
        fitted(Data(Pairs(TRAIN * torch.tensor([1, 0, 1]).view(3, 1, 1), AutoNormalize())), model := Recording())
    assert not torch.cat(model.seen["train"])[:, 1].any()


class OneShot(IterableDataset):
    def __init__(self, source):
        self.source, self.step = source, AutoNormalize()

    def __iter__(self):
        return ((self.step(x), 0) for x in self.source)


def test_a_stream_loses_no_sample_to_its_statistics(either_platform):
    fitted(Data(OneShot(iter(TRAIN)), shuffle=False), model := Recording())
    torch.testing.assert_close(torch.cat(model.seen["train"]), normalized(TRAIN))


@pytest.mark.parametrize("batches", [False, True])
def test_a_stream_of_bytes_with_later_steps_or_its_own_batching(batches):
    step, raw = AutoNormalize(), (TRAIN * 255).byte()

    class Bytes(IterableDataset):
        def __iter__(self):
            for group in raw.split(8):
                samples = [(step(x).add_(0.5), 0) for x in group]
                yield from [torch.utils.data.default_collate(samples)] if batches else samples

    fitted(Data(DataLoader(Bytes(), None if batches else 8)))
    assert step.stats.mean == mean_of(raw) and step.stats.samples == 48


@pytest.mark.parametrize("save", [torch.save, lambda x, path: Path(path).write_bytes(pickle.dumps(x))])
def test_no_unnormalized_sample_gets_into_the_users_cache(save):
    step = AutoNormalize()

    def cached(i):
        if not Path(f"{i}.cache").exists():
            save(step(TRAIN[i]), f"{i}.cache")
        return torch.load(f"{i}.cache") if save is torch.save else pickle.loads(Path(f"{i}.cache").read_bytes()), 0

    fitted(Data(Made(cached), shuffle=False), model := Recording())
    torch.testing.assert_close(torch.cat(model.seen["train"]), normalized(TRAIN))


def test_a_stream_on_a_queue_says_why_not_and_keeps_its_samples():
    queue = multiprocessing.SimpleQueue()
    for number in range(3):
        queue.put(number)
    with pytest.raises(DataProfError, match="pin"):
        fitted(Data(OneShot(TRAIN[queue.get()] for _ in itertools.count()), shuffle=False))
    assert [queue.get() for _ in range(3)] == [0, 1, 2]


def test_checkpoints_load_safely_without_this_package():
    run = trainer(profiler())
    run.fit(Model(), datamodule=Mixed(*splits()))
    run.save_checkpoint("saved.ckpt")
    code = "import sys, torch; sys.modules['lightning_dataprof'] = None; print(*torch.load('saved.ckpt'))"
    assert "lightning_dataprof" in subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_real_fashion_mnist():
    (raw := Path("FashionMNIST/raw")).mkdir(parents=True)
    for archive in FASHION.glob("*.gz"):
        (raw / archive.stem).write_bytes(gzip.decompress(archive.read_bytes()))
    steps = T.Compose([T.RandomCrop(28, padding=4), T.RandomHorizontalFlip(), T.ToTensor(), AutoNormalize()])
    data = Mixed(FashionMNIST(".", transform=steps), batch_size=64, num_workers=2, persistent_workers=True)
    logger = TensorBoardLogger(".")
    trainer(profiler(budget=3), logger=logger, max_steps=60).fit(Model(convnet(1, 10)), datamodule=data)
    assert (round(data.stats.mean[0], 6), round(data.stats.std[0], 6), data.stats.exact) == (0.286041, 0.353024, True)
    tags = ("batch_mib", "samples_per_sec", "wait_ms", "transfer_ms", "step_ms", "stall_fraction", "host_memory_mib")
    assert {f"data/{tag}" for tag in tags} <= series(logger.log_dir).keys()
    assert not alarms(data.report)


def test_it_is_one_step_in_the_table():
    assert [row.name for row in fitted(Data(splits()[0])).steps["train"]][-1:] == ["AutoNormalize"]
