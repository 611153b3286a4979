"""Rare and late faults that only the model shows."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from kit import (
    Data,
    Made,
    Model,
    Pairs,
    convnet,
    fit,
    folder,
    only,
    profiler,
    tensors,
    trainer,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from lightning_dataprof import DataProfError, check

X = tensors()


CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Late(IterableDataset):
    def __init__(self, odd):
        self.odd = odd

    def __iter__(self):
        return itertools.chain(zip(X, [0, 1, 2] * 16), [self.odd] * 8)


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


def test_late_values_are_seen_at_logging_points():
    callback = profiler()
    trainer(callback, log_every_n_steps=6).fit(Model(), DataLoader(Late((X[0] * float("nan"), 0)), 8))
    only(callback.report, "NaN")


@pytest.mark.parametrize("step_that_fails", [0, 3])
def test_a_bug_that_is_not_about_data_keeps_its_exception(step_that_fails):
    class Buggy(Model):
        def training_step(self, batch, batch_idx):
            return self.typo if batch_idx == step_that_fails else super().training_step(batch, batch_idx)

    with pytest.raises(AttributeError, match="typo"):
        trainer(profiler()).fit(Buggy(), datamodule=Data(Pairs(X)))


@pytest.mark.parametrize("name", ["rubber", "plastic", "sample", "last"])
def test_a_folders_name_decides_nothing(name):
    photos = ImageFolder(folder(name), T.ToTensor(), lambda label: label + 1)
    assert [finding.code for finding in fit(photos).errors] == ["label-range"]


@pytest.mark.parametrize("key", ["user_id", "device_id"])
def test_a_fields_name_decides_nothing(key):
    report = fit(Made(lambda i: {"x": X[i]}), model=Model(step=lambda net, batch: batch[key]))
    assert [finding.code for finding in report.errors] == ["batch-fields"]


def test_nothing_of_ours_is_raised_inside_a_step(either_platform):
    caught = []

    def step(net, batch):
        try:
            return F.mse_loss(net(batch[0]), batch[1].float())
        except:  # noqa: E722
            caught.append(batch)

    with pytest.raises(DataProfError, match="loss-broadcast"):
        trainer(profiler(fail_on="warning")).fit(Model(convnet(classes=1), step=step), datamodule=Data(Pairs(X)))
    assert not caught


def test_without_a_seal_the_last_batch_is_explained_when_it_comes(without_seal):
    model = Model(nn.Sequential(convnet(), nn.BatchNorm1d(3)))
    only(fit(Pairs(tensors(49)), model=model), "odd-batch", "batch of 1 sample")


@pytest.mark.parametrize("samples", [48, 50])
def test_a_target_out_of_range_stops_the_run_at_once_whatever_else_was_tried(samples):
    targets = torch.rand(samples, 1)
    targets[40] = 1.5
    model, run = Model(nn.Sequential(convnet(classes=1), nn.Sigmoid()), F.binary_cross_entropy), trainer(profiler())
    with pytest.raises(DataProfError, match=r"target 1\.5[\s\S]*sample 40"):
        run.fit(model, DataLoader(Pairs(tensors(samples), targets=targets), 8))
    assert run.global_step == 0
