"""DataModules for an image folder, for torchvision's datasets, and for the demo's drawings."""

from __future__ import annotations

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch
import torchvision
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, Subset
from torchvision.transforms import v2

from ..observe.images import Photos
from ..stats.normalize import AutoNormalize
from ..trainer.mixin import DataProfMixin
from .shapes import draw_shapes

Steps = list[Callable[..., Any]] | None


class _SplitData(DataProfMixin, LightningDataModule):
    """Holds out part of one dataset for validation.

    Args:
        batch_size: Samples per batch.
        num_workers: Loader processes.
        val_fraction: The share of the training data that is held out.
        train_transforms: The steps for training samples.
        val_transforms: The steps for all other samples.
    """

    def __init__(
        self,
        batch_size: int = 32,
        num_workers: int = 0,
        val_fraction: float = 0.2,
        train_transforms: Steps = None,
        val_transforms: Steps = None,
    ) -> None:
        super().__init__()
        if not 0 < val_fraction < 1:
            raise ValueError(f"val_fraction must lie between 0 and 1, got {val_fraction}")
        self.batch_size, self.num_workers, self.val_fraction = batch_size, num_workers, val_fraction
        augment, fixed = self._geometry()
        finish = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), AutoNormalize()]
        self.train_transform = v2.Compose(train_transforms or [*augment, *finish])
        self.val_transform = v2.Compose(val_transforms or [*fixed, *finish])

    def _geometry(self) -> tuple[list[Any], list[Any]]:
        return [], []

    def _split(self, dataset: Any) -> None:
        order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0)).tolist()
        held_out, other = max(1, round(len(order) * self.val_fraction)), copy.copy(dataset)
        dataset.transform, other.transform = self.train_transform, self.val_transform
        self.train_set, self.val_set = Subset(dataset, order[held_out:]), Subset(other, order[:held_out])

    def _loader(self, dataset: Any, shuffle: bool = False) -> DataLoader[Any]:
        workers = {"num_workers": self.num_workers, "persistent_workers": self.num_workers > 0}
        return DataLoader(dataset, batch_size=self.batch_size, shuffle=shuffle, **workers)  # type: ignore[arg-type]

    def train_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.train_set, shuffle=True)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.val_set)


class ImageFolderData(_SplitData):
    """A folder of images with one subfolder per class. `test` and `predict` use the validation part.

    Args:
        root: The folder.
        size: The height and width that the default transforms give.
    """

    def __init__(self, root: str, size: int = 224, **kwargs: Any) -> None:
        self.root, self.size = root, size
        super().__init__(**kwargs)

    def _geometry(self) -> tuple[list[Any], list[Any]]:
        augment = [v2.RandomResizedCrop(self.size, scale=(0.5, 1.0)), v2.RandomHorizontalFlip()]
        return augment, [v2.Resize(self.size), v2.CenterCrop(self.size)]

    def setup(self, stage: str) -> None:
        photos = Photos(self.root)
        if stage == "fit" and "" in photos.classes and len(photos.classes) > 1:
            loose = next(path for path, label in photos.samples if label == 0)
            raise ValueError(f"{loose} is in no class folder; move it into one")
        self._split(photos)

    def test_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.val_set)

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.val_set)


class ShapesData(ImageFolderData):
    """Circles, squares and triangles, drawn into `root` on first use.

    Args:
        root: Where to keep the files.
        per_class: How many of each to draw.
        size: The height and width that the default transforms give.
    """

    def __init__(self, root: str = "data/shapes", per_class: int = 200, size: int = 64, **kwargs: Any) -> None:
        super().__init__(root=root, size=size, **kwargs)
        self.per_class = per_class

    def prepare_data(self) -> None:
        draw_shapes(Path(self.root), self.per_class)


class TorchvisionData(_SplitData):
    """One of torchvision's small datasets.

    Args:
        name: Which one.
        root: Where it is kept.
        download: Whether to fetch it if it is not there.
    """

    def __init__(
        self,
        name: Literal["MNIST", "FashionMNIST", "CIFAR10"] = "FashionMNIST",
        root: str = "data",
        download: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.dataset_class, self.root, self.download = getattr(torchvision.datasets, name), root, download

    def prepare_data(self) -> None:
        if self.download:
            self.dataset_class(self.root, download=True)

    def setup(self, stage: str) -> None:
        if stage in ("test", "predict"):
            self.test_set = self.dataset_class(self.root, train=False, transform=self.val_transform)
        else:
            self._split(self.dataset_class(self.root))

    def test_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.test_set)

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.test_set)
