"""However Lightning is run, the weights are those of a run without the package, and nothing is left behind."""

import copy
import pickle
import random
import sys
import threading

import lightning as L
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from kit import QUIET, Data, Model, Pairs, alarms, convnet, profiler, same_weights, seed_all, tensors, trainer
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, random_split
from torchvision import transforms as T

from lightning_dataprof import AutoNormalize, DataProfError, DataProfMixin, compute_stats

TRAIN, VAL = tensors(44), tensors(20, seed=1)
STATS = compute_stats(Pairs(TRAIN))


class Jitter:
    """Draws from every kind of generator, and counts its calls."""

    def __init__(self):
        self.own, self.calls = np.random.default_rng(0), 0

    def __call__(self, x):
        self.calls += 1
        return x + 0.01 * (random.random() + np.random.rand() + torch.rand(()) + self.own.random() + self.calls % 2)


class Mixed(DataProfMixin, Data):
    def collate(self, samples):
        return torch.utils.data.default_collate(samples)


def data(on, **options):
    step = AutoNormalize() if on else STATS.normalize()
    jitter = [] if options.get("num_workers") else [Jitter()]
    train = Pairs(TRAIN, T.Compose([T.RandomHorizontalFlip(), step, *jitter]))
    return (Mixed if on else Data)(train, Pairs(VAL, step), Pairs(VAL, step), **options)


def net():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.2), convnet(4))


def assert_unchanged(habit):
    """`habit(callbacks, on)` trains and returns the model."""
    seed_all()
    plain, after_plain = habit([], False), torch.rand(1)
    seed_all()
    watched, after = habit([callback := profiler()], True), torch.rand(1)
    assert same_weights(plain, watched) and after == after_plain
    assert not alarms(callback.report) and not [gap for gap in callback.report.not_checked if "failed with" in gap]
    return callback.report


def fitting(make=lambda: Model(net()), loader=None, extra=list, **options):
    def habit(callbacks, on):
        model = make()
        trainer(*callbacks, *extra(), **{"max_epochs": 2, **options}).fit(model, datamodule=data(on, **(loader or {})))
        return model

    return habit


def test_a_plain_fit(either_platform):
    assert assert_unchanged(fitting()).speed["train"].batches == 12


@pytest.mark.parametrize(
    "options",
    [
        {"fast_dev_run": True},
        {"overfit_batches": 2},
        {"barebones": True, **dict.fromkeys(QUIET)},
        {"num_sanity_val_steps": 0},
        {"reload_dataloaders_every_n_epochs": 1},
        {"accumulate_grad_batches": 4},
        {"val_check_interval": 2, "limit_val_batches": 0.5},
        {"limit_val_batches": 0, "max_steps": 4},
        {"precision": "bf16-mixed"},
        {"precision": "bf16-true"},
        {"precision": "64-true"},
        {"profiler": "simple"},
        {"profiler": "advanced"},
        {"profiler": "pytorch"},
        {"enable_progress_bar": True, "enable_model_summary": True, "logger": True, "enable_checkpointing": True},
    ],
    ids=str,
)
def test_trainer_options(options):
    assert_unchanged(fitting(**options))


@pytest.mark.parametrize("context", ["fork", "spawn", "forkserver"])
def test_worker_start_methods(context):
    loader = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": context}
    assert_unchanged(fitting(loader=loader, limit_val_batches=0))


def test_spawned_workers_that_are_handed_the_datamodule_and_so_the_trainer():
    module = data(True, num_workers=1, multiprocessing_context="spawn")
    module.options["collate_fn"] = module.collate
    run = trainer(profiler(), limit_val_batches=0)
    run.fit(Model(), datamodule=module)
    assert run.global_step == 6


def test_a_loaders_own_generator_and_a_lambda():
    def habit(callbacks, on):
        loader = DataLoader(
            Pairs(TRAIN, lambda x: x + torch.rand(())), 8, True, generator=torch.Generator().manual_seed(1)
        )
        trainer(*callbacks, max_epochs=2).fit(model := Model(net()), loader, DataLoader(Pairs(VAL + 0.5), 8))
        return model

    assert_unchanged(habit)


def test_persistent_workers_of_a_loader_that_is_returned_again():
    def habit(callbacks, on):
        steps = T.Compose([T.RandomHorizontalFlip(), AutoNormalize(stats=STATS)])
        module = Data(DataLoader(Pairs(TRAIN, steps), 8, True, num_workers=1, persistent_workers=True))
        trainer(*callbacks, max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(model := Model(), datamodule=module)
        return model

    assert_unchanged(habit)


@pytest.mark.parametrize("sanity", [0, 2])
@pytest.mark.parametrize("own", [False, True])
def test_loader_hooks_that_draw_random_numbers(sanity, own):
    class Drawing(Data):
        def setup(self, stage):
            self.generator = torch.Generator().manual_seed(1) if own else torch.default_generator

        def train_dataloader(self):
            return DataLoader(random_split(self.train_set, [0.8, 0.2], self.generator)[0], 8, shuffle=True)

        def val_dataloader(self):
            return DataLoader(random_split(self.val_set, [0.8, 0.2], self.generator)[0], 8)

    def habit(callbacks, on):
        run = trainer(*callbacks, max_epochs=2, num_sanity_val_steps=sanity)
        run.fit(model := Model(net()), datamodule=Drawing(Pairs(TRAIN), Pairs(VAL)))
        return model

    assert_unchanged(habit)


class Manual(Model):
    def __init__(self):
        super().__init__(net())
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers() if self.training else ():
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            optimizer.step()
        return torch.tensor(0.0)

    def configure_optimizers(self):
        return torch.optim.Adam(self.net[0].parameters()), torch.optim.SGD(self.net[3].parameters(), 0.1)


class Scheduled(Model):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [
            torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
        ]


class OwnFetching(Model):
    def training_step(self, dataloader_iter):
        return super().training_step(*next(dataloader_iter)[:2])

    def validation_step(self, dataloader_iter):
        next(dataloader_iter)


def frozen_encoder():
    """In eval mode and without gradients, this layer takes a fused path that rounds differently."""
    encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval().requires_grad_(False)

    def step(net, batch):
        with torch.no_grad():
            features = net[0](batch[0][:, 0]).mean(1)
        return F.cross_entropy(net[1](features), batch[1])

    return Model(nn.ModuleList([encoder, nn.Linear(16, 3)]), step=step)


MODELS = {
    "manual optimization": Manual,
    "estimated_stepping_batches": Scheduled,
    "dataloader_iter": OwnFetching,
    "lazy": lambda: Model(nn.Sequential(nn.LazyConv2d(4, 3), nn.Flatten(), nn.LazyLinear(3))),
    "frozen transformer": frozen_encoder,
    "compiled child": lambda: Model(torch.compile(net(), backend="aot_eager", fullgraph=True)),
    "compiled loss": lambda: Model(
        net(), torch.compile(lambda *p: F.cross_entropy(*p), backend="aot_eager", fullgraph=True)
    ),
    "compiled module": lambda: torch.compile(Model(net()), backend="aot_eager"),
}


@pytest.mark.parametrize("model", MODELS)
def test_models(model):
    assert assert_unchanged(fitting(MODELS[model])).speed["train"].batches == 12


def test_weight_averaging_copies_the_model():
    assert_unchanged(fitting(extra=lambda: [StochasticWeightAveraging(0.01, swa_epoch_start=1)], max_epochs=3))


def test_resume_mid_epoch():
    def habit(callbacks, on):
        saver = ModelCheckpoint(str(on), "middle", every_n_train_steps=4)
        trainer(*callbacks, saver, enable_checkpointing=True, max_steps=4).fit(Model(net()), datamodule=data(on))
        trainer(*callbacks, max_epochs=2).fit(model := Model(net()), datamodule=data(on), ckpt_path=f"{on}/middle.ckpt")
        return model

    assert_unchanged(habit)


def test_fit_test_and_predict_on_one_trainer():
    predictions = []

    def habit(callbacks, on):
        run, model, module = trainer(*callbacks), Model(net()), data(on)
        run.fit(model, datamodule=module)
        run.validate(model, datamodule=module)
        run.test(model, datamodule=module)
        predictions.append(torch.cat(run.predict(model, datamodule=module)))
        return model

    report = assert_unchanged(habit)
    assert torch.equal(*predictions) and report.speed.keys() == report.memory.keys() == {
        "train",
        "val",
        "test",
        "predict",
    }


@pytest.mark.parametrize("finder", ["lr_find", "scale_batch_size", "callback"])
def test_the_tuner(finder):
    def habit(callbacks, on):
        extra = [LearningRateFinder(num_training_steps=15)] if finder == "callback" else []
        run, model, module = trainer(*callbacks, *extra), Model(net()), data(on)
        model.lr = 0.1
        if finder != "callback":
            options = {"num_training": 15} if finder == "lr_find" else {"max_trials": 2}
            getattr(Tuner(run), finder)(model, datamodule=module, **options)
        run.fit(model, datamodule=module)
        return model

    assert_unchanged(habit)


@pytest.mark.parametrize("mode", ["min_size", "max_size_cycle", "max_size"])
def test_combined_loaders(mode):
    def step(net, batch):
        parts = batch.values() if isinstance(batch, dict) else [batch]
        return sum(F.cross_entropy(net(part[0]), part[1]) for part in parts if part is not None)

    def habit(callbacks, on):
        train = CombinedLoader(
            {"a": DataLoader(Pairs(TRAIN), 8, True), "b": DataLoader(Pairs(TRAIN[:12]), 4, True)}, mode
        )
        trainer(*callbacks).fit(model := Model(net(), step=step), train, [DataLoader(Pairs(VAL), n) for n in (5, 10)])
        assert type(train) is CombinedLoader
        return model

    report = assert_unchanged(habit)
    assert [report.memory[name].batch_size for name in ("train", "train[1]", "val", "val[1]")] == [8, 4, 5, 10]


def test_a_one_shot_stream_loses_nothing():
    class Once(IterableDataset):
        def __init__(self):
            self.rows = iter(zip(TRAIN, [0, 1] * 22))

        def __iter__(self):
            return self.rows

    def habit(callbacks, on):
        trainer(*callbacks).fit(model := Model(net()), DataLoader(Once(), 8))
        return model

    assert any("stream" in gap for gap in assert_unchanged(habit).not_checked)


def test_the_old_namespace():
    class Old(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net()

        def training_step(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def habit(callbacks, on):
        class OldData(*[DataProfMixin] * on, pl.LightningDataModule):
            def train_dataloader(self):
                return data(on).train_dataloader()

        run = pl.Trainer(**QUIET, max_epochs=1, accelerator="cpu", callbacks=callbacks[0] if on else None)
        run.fit(model := Old(), datamodule=OldData())
        return model

    assert assert_unchanged(habit).stats["default"].mean == pytest.approx(STATS.mean)


@pytest.mark.parametrize("ending", [None, ZeroDivisionError, KeyboardInterrupt, DataProfError])
@pytest.mark.parametrize("with_callback", [True, False])
def test_nothing_is_left_behind(ending, with_callback, monkeypatch, new_children):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # after Ctrl-C, Lightning ignores it for good

    class Ending(L.Callback):
        def on_train_batch_end(self, *_):
            if ending in (ZeroDivisionError, KeyboardInterrupt):
                raise ending

    model, module, tracer, init = Model(net()), data(True, num_workers=1), sys.gettrace(), DataLoader.__init__
    module.val_set.inputs = list(VAL) if ending is not DataProfError else [None] * 20
    run = trainer(*[profiler()] * with_callback, Ending())
    loop = run.fit_loop
    owners = [run, run.strategy, loop._data_source, loop.epoch_loop.automatic_optimization, run._checkpoint_connector]
    with pytest.raises(SystemExit if ending is KeyboardInterrupt else ending) if ending else torch.enable_grad():
        run.fit(model, datamodule=module)
    assert not [name for owner in owners for name, item in vars(owner).items() if "dataprof" in type(item).__module__]
    assert not torch.overrides._get_current_function_mode_stack() and sys.gettrace() is tracer
    assert DataLoader.__init__ is init
    assert not nn.modules.module._global_forward_hooks and not nn.modules.module._global_forward_pre_hooks
    assert not new_children() and not [t for t in threading.enumerate() if "dataprof" in t.name]
    assert same_weights(pickle.loads(pickle.dumps(model)), copy.deepcopy(model))
    assert all(pickle.dumps(callback) for callback in run.callbacks if not isinstance(callback, Ending))
