"""Fast paths for datasets and steps whose code is known. The engine also confirms them on samples."""

from __future__ import annotations

import enum
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import TensorDataset
from torchvision import datasets, get_image_backend
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from ..observe.child import heartbeat
from ..observe.datasets import inherits
from ..observe.images import is_rotated, open_image
from ..observe.libraries import is_augmentation
from ..observe.values import as_array
from .moments import Rows
from .normalize import AutoNormalize
from .reading import PlainReader, makers

_SMOOTH = {InterpolationMode.BILINEAR, InterpolationMode.BICUBIC, "bilinear", "bicubic"}


class _Stage(enum.Enum):
    PIL = enum.auto()
    BYTES = enum.auto()
    FLOAT = enum.auto()
    NORMALIZED = enum.auto()


@dataclass
class Chain:
    """What a chain of known steps does to 8-bit pixels: resize and crop them, then scale and shift each channel."""

    geometry: list[Any] = field(default_factory=list)
    gain: Any = 1.0
    offset: Any = 0.0


def _flattened(step: Any) -> Iterator[Any]:
    if type(step) in (v1.Compose, v2.Compose) and not _tampered(step):
        for member in step.transforms:
            yield from _flattened(member)
    elif step is not None:
        yield step


def _tampered(step: Any) -> bool:
    own = getattr(step, "__dict__", {})
    return any(own.get(name) for name in ("forward", "transform", "_forward_hooks", "_forward_pre_hooks"))


def known_chain(transform: Any, reader: PlainReader) -> Chain | None:
    chain, stage = Chain(), _Stage.PIL
    for step in _flattened(transform):
        kind = type(step)
        if _tampered(step):
            return None
        if kind is AutoNormalize and step.name == reader.job.name:
            return chain if reader.job.visits == 1 else None
        if kind in (v2.Identity, v2.ToPureTensor) or (reader.job.leave_out and is_augmentation(step)):
            continue
        if kind in (v1.Resize, v2.Resize) and step.interpolation in _SMOOTH and step.size is not None:
            if not (stage is _Stage.PIL or (stage is _Stage.BYTES and kind is v2.Resize and step.antialias)):
                return None
            chain.geometry.append(v2.Resize(step.size, step.interpolation, step.max_size, antialias=True))
        elif kind in (v1.CenterCrop, v2.CenterCrop) and stage is not _Stage.NORMALIZED:
            chain.geometry.append(v2.CenterCrop(step.size))
        elif kind in (v1.PILToTensor, v2.PILToTensor, v2.ToImage) and stage is _Stage.PIL:
            stage = _Stage.BYTES
        elif kind in (v1.ToTensor, v2.ToTensor) and stage is _Stage.PIL:
            stage, chain.gain = _Stage.FLOAT, 1 / 255
        elif kind in (v2.ToDtype, v1.ConvertImageDtype, v2.ConvertImageDtype) and stage is _Stage.BYTES:
            if step.dtype not in (torch.float32, torch.float64):
                return None
            stage, chain.gain = _Stage.FLOAT, 1 / 255 if getattr(step, "scale", True) else 1.0
        elif (
            kind in (v1.Normalize, v2.Normalize) and stage in (_Stage.FLOAT, _Stage.NORMALIZED) and np.min(step.std) > 0
        ):
            mean, std = np.asarray(step.mean, float), np.asarray(step.std, float)
            stage, chain.gain, chain.offset = _Stage.NORMALIZED, chain.gain / std, (chain.offset - mean) / std
        elif not (kind is AutoNormalize and step.stats is None):
            return None
    if reader.job.name is not None:
        return None
    chain.gain = 1 / 255 if stage is _Stage.PIL else chain.gain
    return chain


@dataclass
class ArrayShortcut:
    array: np.ndarray
    axis: int | None
    chain: Chain
    reader: PlainReader

    def rows(self, inner: np.ndarray, outer: np.ndarray) -> Rows:
        """One row for all of them where that is exact, weighing as much as they do."""
        run = inner[-1] - inner[0] == len(inner) - 1 and inner[0] >= 0 and (np.diff(inner) == 1).all()
        block = self.array[inner[0] : inner[-1] + 1] if run else self.array[inner]
        if block.dtype == np.uint8 and self.reader.job.nodata is None:
            return Rows.of_bytes(block, self.axis).mapped(self.chain.gain, self.chain.offset).standing_for(len(inner))
        return self.reader.reduce(block, outer)


@dataclass
class FolderShortcut:
    dataset: Any
    chain: Chain
    reader: PlainReader
    _buffer: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint8))

    @property
    def known_loader(self) -> bool:
        standard = self.dataset.loader is datasets.folder.default_loader and get_image_backend() == "PIL"
        return standard or self.dataset.loader in (datasets.folder.pil_loader, open_image)

    @property
    def settings(self) -> tuple[Any, ...]:
        chain = self.chain
        return self.dataset.loader.__name__, chain.geometry, np.r_[chain.gain, chain.offset].tolist()

    def rows(self, inner: np.ndarray, outer: np.ndarray) -> Rows:
        histograms, others = [], []
        for position, index in zip(inner.tolist(), outer.tolist()):
            heartbeat(index)
            try:
                pixels = torch.from_numpy(self._decode(self.dataset.samples[position][0]).transpose(2, 0, 1))
                for step in self.chain.geometry:
                    pixels = step.transform(pixels, {})
                histograms.append(Image.fromarray(pixels.numpy().transpose(1, 2, 0)).histogram()[:768])
            except Exception:  # the plain path then reads the file, or says what is wrong with it
                others.append(index)
        fast = Rows.of_histograms(np.array(histograms, float).reshape(-1, 3, 256))
        plain, _ = self.reader.rows(makers(self.reader.loader, np.array(others)))
        return Rows.join([fast.mapped(self.chain.gain, self.chain.offset), *([plain] if plain else [])])

    def _decode(self, path: str) -> np.ndarray:
        """(H, W, 3 or 4) bytes. A fourth channel is padding."""
        with open(path, "rb") as file:
            encoded = file.read()
        header = Image.open(io.BytesIO(encoded))
        if (
            header.format != "JPEG"
            or header.mode != "RGB"
            or (self.dataset.loader is open_image and is_rotated(header))
        ):
            return np.array(self.dataset.loader(path))
        # Pillow's own decoder, writing straight into an array, in the padded layout that resizes fastest.
        needed = header.height * header.width * 4
        if self._buffer.size < needed:  # fresh memory for each file would cost a tenth in page faults
            self._buffer = np.empty(needed, np.uint8)
        pixels = self._buffer[:needed].reshape(header.height, header.width, 4)
        Image.frombuffer("RGBX", header.size, pixels, "raw", "RGBX", 0, 1).frombytes(encoded, "jpeg", "RGBX", "")
        return pixels


Shortcut = ArrayShortcut | FolderShortcut
# How each of these stores its images: the shape after the first axis, and the channel axis.
_STORED: dict[type, tuple[Callable[[tuple[int, ...]], bool], int | None]] = {
    datasets.MNIST: (lambda shape: len(shape) == 2, None),
    datasets.CIFAR10: (lambda shape: len(shape) == 3 and shape[2] == 3, -1),
    datasets.SVHN: (lambda shape: len(shape) == 3 and shape[0] == 3, -3),
}


def _is(dataset: Any, base: type) -> bool:
    return inherits(dataset, base, "__getitem__", "__getitems__")


def in_memory(dataset: Any) -> bool:
    plain_array = type(dataset) in (np.ndarray, torch.Tensor)
    return plain_array or any(_is(dataset, base) for base in (TensorDataset, *_STORED))


def find_shortcut(dataset: Any, reader: PlainReader) -> Shortcut | None:
    job = reader.job
    if reader.loader.own_collate:
        return None
    if type(dataset) in (np.ndarray, torch.Tensor) or _is(dataset, TensorDataset):
        source = dataset.tensors[reader.path[0]] if isinstance(dataset, TensorDataset) and reader.path else dataset
        array = as_array(source) if job.name is None and getattr(source, "is_cpu", True) else None
        return None if array is None else ArrayShortcut(array, reader.axis, Chain(), reader)
    if job.field not in (None, 0) or job.nodata is not None or job.channel_axis != "auto":
        return None
    chain = known_chain(getattr(dataset, "transform", None), reader)
    if chain is not None and _is(dataset, datasets.DatasetFolder):
        shortcut = FolderShortcut(dataset, chain, reader)
        return shortcut if shortcut.known_loader else None
    for base, (fits, axis) in _STORED.items():
        if chain is not None and not chain.geometry and _is(dataset, base):
            array = as_array(dataset.data) if isinstance(dataset.data, (np.ndarray, torch.Tensor)) else None
            if array is not None and array.dtype == np.uint8 and fits(array.shape[1:]):
                return ArrayShortcut(array, axis, chain, reader)
    return None
