"""`check`."""

import random

import lightning as L
import pytest
import torch
from kit import (
    Data,
    Model,
    Pairs,
    alarms,
    convnet,
    only,
    pixels,
    profiler,
    tensors,
)
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchvision import transforms as T

from lightning_dataprof import DataProfWarning, check

X = tensors()


def test_check_tries_the_model_and_leaves_it_alone():
    model = Model(nn.Sequential(nn.BatchNorm2d(3), convnet(classes=2)))
    grey = convnet(channels=1)
    state = random.getstate(), torch.get_rng_state()
    only(check(Data(Pairs(X)), model), "label 2")
    only(check(Pairs(X), grey), "expects 1 channel")
    assert model.net[0].num_batches_tracked == 0 and random.getstate() == state[0]
    assert torch.equal(torch.get_rng_state(), state[1])


class Picky(Model):
    def training_step(self, batch, batch_idx):
        assert batch[0].shape[-1] == 24, "the model takes 24 pixels"


def test_a_step_that_fails_on_every_batch_is_an_error(either_platform):
    only(check(DataLoader(Pairs(X), 8), Picky()), "error[step-fails]", "the model takes 24 pixels", "test_check.py")


class NeedsItsTrainer(Model):
    def training_step(self, batch, batch_idx):
        return self.optimizers()


class BuiltInSetup(Model):
    def setup(self, stage):
        self.scale = 2

    def on_train_epoch_start(self):
        self.losses = []

    def training_step(self, batch, batch_idx):
        self.losses.append(self.scale * super().training_step(batch, batch_idx))


@pytest.mark.parametrize(("model", "gaps"), [(NeedsItsTrainer, True), (BuiltInSetup, False)])
def test_a_step_that_only_needs_a_run_is_no_error(either_platform, model, gaps):
    report = check(DataLoader(Pairs(X), 8), given := model())
    assert (alarms(report), bool(report.not_checked)) == ([], gaps) and not hasattr(given, "losses")


def test_a_training_hook_that_fails_is_an_error_unless_it_needs_the_trainer():
    class Typo(Data):
        def train_dataloader(self):
            return self.trian

    class Distributed(Data):
        def train_dataloader(self):
            return self.trainer.world_size

    only(check(Typo(Pairs(X))), "train_dataloader() fails", "trian")
    assert not alarms(report := check(Distributed(Pairs(X)))) and "world_size" in report.not_checked[0]


def test_a_loader_that_fabric_has_set_up_is_read():
    loader = L.Fabric(accelerator="cpu").setup_dataloaders(DataLoader(Pairs(X, T.ToTensor()), 8))
    only(check(loader), "already a tensor")


def test_the_callback_says_that_it_does_nothing_in_a_fabric():
    fabric = L.Fabric(accelerator="cpu", callbacks=[callback := profiler()])
    with pytest.warns(DataProfWarning, match="does nothing in a Fabric"):
        fabric.setup(convnet())
    fabric.call("on_train_batch_end", loss=1.0)
    assert "Fabric" in callback.report.not_checked[0]


@pytest.mark.parametrize("data", ["no/such/folder", b"bytes", {"train": "folder"}, {}, {"x": X}, 3])
def test_what_is_no_data_is_refused(data):
    with pytest.raises((TypeError, ValueError)):
        check(data)


def test_the_start_of_a_stream_is_read(either_platform):
    class Rows(IterableDataset):
        def __iter__(self):
            return map(T.Compose([T.Normalize(0.5, 0.5)]), pixels())

    only(check(DataLoader(Rows(), 8)), "transform-input", "Normalize")
