"""Rules that compare splits."""

import shutil

import pytest
import torch
from kit import (
    Data,
    Model,
    Pairs,
    alarms,
    fit,
    folder,
    only,
    profiler,
    tensors,
    trainer,
)
from torch.utils.data import DataLoader, random_split
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

X = tensors()


TO_TENSOR = T.ToTensor()


def test_copies_of_training_files_overlap():
    val = ImageFolder(
        shutil.copytree(folder("train"), "val", ignore=shutil.ignore_patterns("*[3-9].png", "04*")), TO_TENSOR
    )
    only(fit(ImageFolder(folder("train"), T.Compose([T.RandomCrop(14), TO_TENSOR])), val), "12 of 12")


def test_a_test_run_is_compared_with_training_data_that_is_built():
    callback = profiler()
    data = Data(Pairs(X, T.Normalize(0.45, 0.15)), test=Pairs(tensors(seed=1), T.Normalize(0.5, 0.5)))
    trainer(callback).test(Model(), datamodule=data)
    only(callback.report, "test is preprocessed differently")


def test_a_subclass_that_changes_nothing_is_still_an_augmentation():
    class Flip(T.RandomHorizontalFlip):
        pass

    only(fit(Pairs(X, Flip()), Pairs(tensors(seed=1), Flip())), "eval-augmented", "Flip")


def test_the_training_data_is_found_whatever_it_is_called():
    class Named(Data):
        def train_dataloader(self):
            return DataLoader(self.fit_set, 8)

    data = Named(test=Pairs(tensors(seed=1), T.Normalize(0.5, 0.5)))
    data.fit_set = Pairs(X, T.Normalize(0.45, 0.15))
    trainer(callback := profiler()).test(Model(), datamodule=data)
    only(callback.report, "test is preprocessed differently")


def test_an_overwritten_augmentation_is_found_wherever_it_is_kept():
    data = Data(*random_split(Pairs(X), [32, 16]))
    data.steps = {"train": T.Compose([T.RandomHorizontalFlip()]), "val": None}
    only(fit(data), "transform-unused", "RandomHorizontalFlip")


@pytest.mark.parametrize(("order", "name"), [([2, 1, 0], "BGR"), ([1, 2, 0], "GBR"), ([0, 1, 2], None)])
def test_channels_in_any_other_order(order, name):
    tint = torch.tensor([1, 0.8, 0.5]).view(3, 1, 1)
    report = fit(Pairs(X * tint), Pairs((tensors(seed=1) * tint)[:, order]))
    assert alarms(report) == [] if name is None else f"{name} against RGB" in alarms(report)[0]
