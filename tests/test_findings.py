"""What findings say, when they stop a run, and how rare and late faults are traced."""

import itertools
import multiprocessing
import random
import shutil
import warnings
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from kit import (
    Data,
    Made,
    Model,
    Pairs,
    alarms,
    convnet,
    files,
    fit,
    folder,
    pixels,
    profiler,
    tensors,
    trainer,
    write_mnist,
)
from PIL import Image
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset
from torchvision import transforms as T
from torchvision.datasets import MNIST, ImageFolder
from torchvision.transforms import v2

from lightning_dataprof import DataProfError, DataProfMixin, DataProfWarning, Finding, Spec, check
from lightning_dataprof.pipeline.augmentations import is_augmentation
from lightning_dataprof.pipeline.batches import count_samples

X = tensors()
CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Mixed(DataProfMixin, Data):
    pass


def only(report, *words):
    (text,) = alarms(report)
    assert [word for word in words if word not in text] == [], text


def test_totensor_given_a_tensor_and_its_usual_workaround(either_isolation):
    steps = T.Compose([T.ToTensor(), T.Normalize(0.5, 0.25)])
    nested = Subset(ConcatDataset([Pairs(pixels(), steps), Pairs(X, steps)]), range(40, 60))
    only(
        fit(nested),
        "train data, sample 8, step 1 of 2 (ToTensor)",
        "already a tensor",
        "needs a PIL",
        "remove ToTensor",
    )
    model = Model(step=lambda net, batch: net(batch[0].float()).mean())
    only(fit(Pairs(pixels().astype(float), steps), model=model), "(ToTensor) did not rescale", "0..255")


@pytest.mark.parametrize("version", [T, v2])
@pytest.mark.parametrize(
    ("mistake", "words"),
    [("three means", "3 means but the image has 1 channel"), ("from .data", "0..255 scale"), ("axis", "extra axis")],
)
def test_mnist_breaks_after_normalize(version, mistake, words):
    digits = MNIST(write_mnist("."))
    raw = digits.data.float()
    values = {"three means": [[0.5] * 3] * 2, "from .data": [[raw.mean()], [raw.std()]]}.get(mistake, [[0.5], [0.5]])
    digits.transform = version.Compose([T.ToTensor(), version.Normalize(*values)])
    digits.data = digits.data.unsqueeze(1) if mistake == "axis" else digits.data
    only(check(DataLoader(digits, 8)), words, "AutoNormalize()")


TO_TENSOR = T.ToTensor()


@pytest.mark.parametrize(
    "make", [lambda i: TO_TENSOR(X[i]), lambda i: T.Compose([T.ToTensor()])(X[i])], ids=["global", "made on the spot"]
)
def test_steps_are_found_wherever_they_are_kept(make):
    only(check(Made(make)), "ToTensor was given what is already a tensor")


def test_a_transform_applied_twice_through_a_wrapper():
    inner = Pairs(pixels(), TO_TENSOR)
    only(check(Made(lambda i: TO_TENSOR(inner[i][0]))), "applied twice", "of Pairs")


def test_a_step_of_the_users_own_is_diagnosed_by_trying_it():
    def sharpen(image):
        return image.convert("RGB")

    only(
        check(Pairs(pixels(), T.Compose([sharpen, TO_TENSOR]))), "step 1 of 2 (sharpen)", "ndarray", "needs a PIL image"
    )


def test_a_builtin_step_is_named():
    only(check(Pairs(X, T.Compose([T.CenterCrop(8), torch.from_numpy]))), "step 2 of 2 (from_numpy)")


def test_a_rare_file_names_both_samples_and_the_mode():
    root = folder()
    Image.fromarray(pixels()[0]).convert("L").save(root / "dog" / "010.png")
    only(fit(files(root)), "dog/010.png", "[1, 16, 16]", "[3, 16, 16] in sample", "greyscale", ".convert('RGB')")


def test_check_lists_every_bad_file_by_cause():
    root = folder()
    for name in ("cat/003.png", "fox/044.png"):
        (root / name).write_bytes(b"no image")
    Image.new("RGB", (9, 9), "red").save(root / "dog" / "small.png")
    report = check(DataLoader(ImageFolder(root, T.Compose([T.RandomCrop(12), TO_TENSOR])), 8, shuffle=True))
    assert {f.code: len(f.samples) for f in report.errors} == {"unreadable-file": 2, "transform-input": 1}
    assert report.read == {"train": (49, 49)}


def test_copies_of_training_files_overlap():
    val = ImageFolder(
        shutil.copytree(folder("train"), "val", ignore=shutil.ignore_patterns("*[3-9].png", "04*")), TO_TENSOR
    )
    only(fit(ImageFolder(folder("train"), T.Compose([T.RandomCrop(14), TO_TENSOR])), val), "12 of 12")


def test_label_lists_lead_to_one_sample_in_a_million():
    labels = torch.zeros(10**6, dtype=torch.long)
    labels[1::2], labels[765_432] = 1, 3
    callback, run = profiler(budget=20), None
    with pytest.raises(DataProfError, match=r"label 3[\s\S]*sample 765432"):
        run = trainer(callback)
        run.fit(Model(nn.Linear(2, 3)), DataLoader(TensorDataset(torch.randn(10**6, 2), labels), 8, shuffle=True))
    assert run.global_step == 0 and any("1,000,000 train samples" in gap for gap in callback.report.not_checked)


def test_val_is_checked_before_training_without_a_sanity_check():
    net = nn.Sequential(nn.Flatten(), nn.Linear(768, 3))
    run = trainer(profiler(), num_sanity_val_steps=0)
    with pytest.raises(DataProfError, match=r"net\.1 \(Linear\) expects 768 features but gets 1200[\s\S]*val"):
        run.fit(Model(net), datamodule=Data(Pairs(X), Pairs(tensors(size=20))))
    assert run.global_step == 0


def test_a_test_run_is_compared_with_training_data_that_is_built():
    callback = profiler()
    data = Data(Pairs(X, T.Normalize(0.45, 0.15)), test=Pairs(tensors(seed=1), T.Normalize(0.5, 0.5)))
    trainer(callback).test(Model(), datamodule=data)
    only(callback.report, "test is preprocessed differently")


class Late(IterableDataset):
    def __init__(self, odd):
        self.odd = odd

    def __iter__(self):
        return itertools.chain(zip(X, [0, 1, 2] * 16), [self.odd] * 8)


@pytest.mark.parametrize("shift", [0, 1], ids=["as they are", "shifted in the step"])
def test_a_late_label_never_reaches_the_kernel(shift):
    seen = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "nll_loss_forward" in str(func):
                seen.append(int(args[1].max()))
            return func(*args, **kwargs or {})

    model = Model(convnet(classes=3 + shift), lambda out, y: F.cross_entropy(out, y + shift if shift else y))
    with Spy(), pytest.raises(DataProfError, match="label-range"):
        trainer(profiler()).fit(model, DataLoader(Late((X[0], 7)), 8))
    assert len(seen) == 6 and max(seen) == 2 + shift


@CUDA
@pytest.mark.parametrize("data", [Pairs(X, targets=[0] * 47 + [7]), Late((X[0], 7))], ids=["indexed", "stream"])
def test_a_label_out_of_range_leaves_cuda_usable(data):
    with pytest.raises(DataProfError, match="label-range"):
        trainer(profiler(), accelerator="gpu", devices=1).fit(Model(), DataLoader(data, 8))
    assert torch.ones(3, device="cuda").sum().item() == 3


def test_a_late_step_failure_is_explained_and_chained():
    with pytest.raises(DataProfError, match=r"net\.0 \(Conv2d\) expects 3 channels") as caught:
        trainer(profiler()).fit(Model(), DataLoader(Late((X[0, :1], 0)), 8))
    assert type(caught.value.__cause__) is RuntimeError


@pytest.mark.parametrize("run", [fit, lambda data: check(data, Model())], ids=["fit", "check"])
def test_transforms_in_a_transfer_hook(run):
    class Hooked(Data):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return (T.Normalize(0.5, 0.25)(batch[0]), batch[1]) if self.trainer.training else batch

    only(run(Hooked(Pairs((X * 255).byte()))), "Normalize fails in a transfer hook", "uint8[8, 3, 16, 16]")
    only(run(Hooked(Pairs(X, T.Normalize(0.5, 0.25)))), "normalized-twice", "on_after_batch_transfer")


def test_an_installed_librarys_workings_are_not_steps(monkeypatch):
    Path("site/tables-1.0.dist-info").mkdir(parents=True)
    Path("site/tables_library.py").write_text("def row(table, index):\n    return table[index] + 0")
    monkeypatch.syspath_prepend(Path("site").resolve())
    row = __import__("tables_library").row
    assert [step.name for step in check(Made(lambda i: row(X, i))).steps["train"]] == ["(sample)"]


@pytest.mark.parametrize(
    ("library", "name", "chance", "known"),
    [
        ("kornia", "ColorJiggle", 1.0, True),
        ("kornia", "Normalize", 1.0, False),
        ("albumentations", "HorizontalFlip", 0.5, True),
        ("albumentations", "ToGray", 1.0, False),
        ("mine", "RandomFlip", 0.5, False),
    ],
)
def test_other_libraries_augmentations_are_recognized(library, name, chance, known):
    assert is_augmentation(type(name, (nn.Module,), {"__module__": f"{library}.steps", "p": chance})()) == known


def test_late_values_are_seen_at_logging_points():
    callback = profiler()
    trainer(callback, log_every_n_steps=6).fit(Model(), DataLoader(Late((X[0] * float("nan"), 0)), 8))
    only(callback.report, "NaN")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_file_damaged_during_the_run_is_named(workers):
    photos = ImageFolder(folder(), TO_TENSOR)

    class Damage(L.Callback):
        def on_train_epoch_end(self, *_):
            open("photos/dog/022.png", "w").close()

    with pytest.raises(DataProfError, match=r"unreadable-file[\s\S]*dog/022\.png") as caught:
        trainer(profiler(), Damage(), max_epochs=2).fit(Model(), DataLoader(photos, 4, True, num_workers=workers))
    assert "cannot identify" in str(caught.value.__cause__)


@pytest.mark.parametrize("step_that_fails", [0, 3])
def test_a_bug_that_is_not_about_data_keeps_its_exception(step_that_fails):
    class Buggy(Model):
        def training_step(self, batch, batch_idx):
            return self.typo if batch_idx == step_that_fails else super().training_step(batch, batch_idx)

    with pytest.raises(AttributeError, match="typo"):
        trainer(profiler()).fit(Buggy(), datamodule=Data(Pairs(X)))


def test_a_dataset_that_its_start_hook_does_not_mend_still_fails_fast():
    class WithHook(Model):
        def on_train_start(self):
            pass

    for callbacks, kind in (([profiler()], Data), ([], Mixed)):
        run = trainer(*callbacks)
        with pytest.raises(DataProfError, match="sample 40"):
            run.fit(WithHook(), datamodule=kind(Made(lambda i: (X[i], 0 // (i - 40))), shuffle=False))
        assert run.global_step == 0


def test_fail_on_and_ignore():
    suspicious, broken = Data(Pairs(X * 255), Pairs(tensors(seed=1) * 255)), Data(Pairs(X, TO_TENSOR))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer(profiler(), max_epochs=2).fit(Model(), datamodule=suspicious)
        trainer(profiler(fail_on="warning", ignore=["input-scale"])).fit(Model(), datamodule=suspicious)
    assert [warning.category for warning in caught].count(DataProfWarning) == 1
    with pytest.raises(DataProfError, match="input-scale"):
        trainer(profiler(fail_on="warning")).fit(Model(), datamodule=suspicious)
    with pytest.raises(TypeError, match="pic should be"), pytest.warns(DataProfWarning, match="transform-input"):
        trainer(profiler(fail_on="never")).fit(Model(), datamodule=broken)
    for options in ({"fail_on": "off"}, {"ignore": ["no-such-code"]}, {"budget": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            profiler(**options)


def test_the_mixin_validates_when_setup_ends_and_reads_once_beside_the_callback():
    with pytest.raises(DataProfError) as caught:
        (data := Mixed(Pairs(X, TO_TENSOR))).setup("fit")
    assert isinstance(caught.value.__cause__, TypeError) and data.report.errors == caught.value.findings
    reads = []
    for kind in (Data, Mixed):
        count = multiprocessing.Value("i")

        def read(i, count=count):
            with count.get_lock():
                count.value += 1
            return X[i], i % 3

        trainer(callback := profiler()).fit(Model(), datamodule=(data := kind(Made(read))))
        reads.append(count.value)
    assert reads[0] == reads[1] and data.report is callback.report


@pytest.mark.parametrize(
    ("expect", "words"),
    [
        ({0: Spec("B 3 H H", torch.float32, (0, 1)), "1": {"shape": "B", "classes": 3}}, None),
        ({0: Spec((None, ..., 16))}, None),
        ({0: Spec("N 3 N _")}, "with N=8"),
        ({0: Spec("3 16 16")}, "starts with the batch axis"),
        ({0: Spec(dtype="uint8")}, "is float32, not uint8"),
        ({0: Spec(range=(-1, 0.5))}, "outside -1..0.5"),
        ({1: Spec(classes=2)}, "2 classes"),
        ({"image": Spec()}, "no field 'image'"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_contracts(expect, words, stream):
    report = fit(Late((X[0], 0)) if stream else Pairs(X), expect=expect, shuffle=False)
    assert alarms(report) == [] if words is None else words in alarms(report)[0]


def test_a_contract_on_the_mixin():
    class Declared(Mixed):
        expect = {0: Spec("B 1 H W")}  # noqa: RUF012

    with pytest.raises(DataProfError, match="contract"):
        Declared(Pairs(X), collate_fn=lambda samples: torch.utils.data.default_collate(samples)).setup("fit")


@pytest.mark.parametrize("wrong", [{"shape": "B 3+1"}, {"dtype": "real"}, {"range": (1, 0)}, {"classes": 0}])
def test_a_wrong_spec_is_refused(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        Spec(**wrong)


def test_check_tries_the_model_and_leaves_it_alone():
    model = Model(nn.Sequential(nn.BatchNorm2d(3), convnet(classes=2)))
    state = random.getstate(), torch.get_rng_state()
    only(check(Data(Pairs(X)), model), "label 2")
    only(check(Pairs(X), convnet(channels=1)), "expects 1 channel")
    assert model.net[0].num_batches_tracked == 0 and random.getstate() == state[0]


@given(st.lists(st.text(max_size=3000), min_size=4, max_size=4))
def test_a_finding_is_short_and_cannot_steer_a_terminal(texts):
    text = str(Finding("code", "error", *(text * 5 for text in texts)))
    assert len(text) < 900 and text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("batch", "hint", "samples"),
    [
        ((torch.zeros(5, 3), torch.zeros(5)), 8, 5),
        (([torch.zeros(8, 3)] * 2, torch.zeros(8), ["a"] * 8), None, 8),
        ({"image": torch.zeros(6, 1, 2, 2), "label": torch.zeros(6, 1, 2, 2)}, 2, 6),
        (
            ([torch.zeros(3, 4, 4), torch.zeros(3, 5, 5)], [{"boxes": np.zeros((7, 4))}, {"boxes": np.zeros((1, 4))}]),
            4,
            2,
        ),
        ((torch.zeros(35, 20), torch.zeros(35, 20)), 20, 20),
        ((torch.zeros(91), torch.zeros(4), torch.zeros(4)), None, 4),
    ],
    ids=["short", "two views", "several crops", "ragged", "time first", "flat tokens with offsets"],
)
def test_counting_samples(batch, hint, samples):
    assert count_samples(batch, hint) == samples
