"""Rules that compare splits."""

import shutil

from kit import (
    Data,
    Model,
    Pairs,
    fit,
    folder,
    only,
    profiler,
    tensors,
    trainer,
)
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
