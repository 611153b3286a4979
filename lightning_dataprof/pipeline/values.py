"""A small, picklable description of one field: its type, shape, dtype and values."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from .batches import Path, fields, leaf_bytes, leaf_shape

MOST_CLASSES = 32  # an integer image with more levels than this is a picture, not a mask
_SUMMARY_ELEMENTS, _PROBE_ELEMENTS, _LARGEST, _THUMBNAIL = 8192, 512, 2**25, 112
_CHANNELS_LAST = {"ndarray", "PIL"}


@dataclass
class Value:
    kind: str  # "tensor", "ndarray", "PIL", or the name of another type
    shape: tuple[int, ...] = ()
    dtype: str = ""
    mode: str = ""  # Pillow's
    typed: bool = False  # a tensor subclass, such as tv_tensors.Mask, that tells transforms what it is
    nbytes: int = 0
    text: str = ""
    lo: float = math.nan  # these four leave out NaN and inf
    hi: float = math.nan
    mean: float = math.nan
    std: float = math.nan
    whole: bool = False  # holds whole numbers only, whatever the dtype
    levels: int = 0  # distinct values in a whole-numbered image
    digest: int = 0
    nonfinite: str = ""  # such as "NaN at [4]"
    channel_means: tuple[float, ...] = ()
    probe: np.ndarray | None = None  # a fixed spread of an image's pixels, (C, K), to compare a step's in and out
    head: np.ndarray | None = None  # its first values in storage order
    picture: np.ndarray | None = None  # (C, H, W) thumbnail

    @property
    def numeric(self) -> bool:
        return not math.isnan(self.lo)

    @property
    def floating(self) -> bool:
        return "float" in self.dtype

    @property
    def peak(self) -> float:
        return max(abs(self.lo), abs(self.hi))

    @property
    def chw(self) -> tuple[int, int, int] | None:
        """Channels, height and width, if this can be an image."""
        axes = _image_axes(self.shape, self.kind)
        return None if axes is None else tuple((*self.shape, 1)[axis] for axis in axes)  # type: ignore[return-value]

    @property
    def size(self) -> tuple[int, ...]:
        return self.chw[1:] if self.chw else ()

    @property
    def mask_like(self) -> bool:
        return self.chw is not None and self.chw[0] == 1 and 0 < self.levels <= MOST_CLASSES

    @property
    def span(self) -> str:
        return f"{self.lo:.3g}..{self.hi:.3g}" if self.numeric else ""

    def __str__(self) -> str:
        if self.kind == "PIL":
            return f"PIL {self.mode} image {self.shape[1]}x{self.shape[0]}"
        if self.kind in ("tensor", "ndarray"):
            return f"{self.kind} {self.dtype}{list(self.shape)}"
        return f"{self.kind} {self.text}".strip()


def channel_axis(shape: tuple[int, ...], kind: str) -> int | None:
    """The channel axis of a 3-D sample, or None where its shape does not tell."""
    first, middle, last = shape
    if kind == "PIL":
        return 2
    if first <= 4 and last <= 4:
        return 2 if kind in _CHANNELS_LAST else 0
    if middle == last != first or first <= 4:
        return 0
    if last <= 4 or (first == middle and (last < first or (last > first and kind in _CHANNELS_LAST))):
        return 2
    if first <= 16 and (last > 16 or kind not in _CHANNELS_LAST):
        return 0
    return 2 if last <= 16 < first else None


def _image_axes(shape: tuple[int, ...], kind: str) -> tuple[int, int, int] | None:
    if len(shape) == 2 and (kind == "PIL" or min(shape) >= 8):
        return (2, 0, 1)
    if len(shape) != 3 or (axis := channel_axis(shape, kind)) is None:
        return None
    axes = (0, 1, 2) if axis == 0 else (2, 0, 1)
    return axes if kind == "PIL" or min(shape[axes[1]], shape[axes[2]]) >= 4 else None


def kind_of(leaf: Any) -> str:
    if isinstance(leaf, torch.Tensor):
        return "tensor"
    if isinstance(leaf, np.ndarray):
        return "ndarray"
    return "PIL" if isinstance(leaf, Image.Image) else "None" if leaf is None else type(leaf).__name__


def as_array(leaf: Any) -> np.ndarray | None:
    """The leaf's real numbers, without a copy where that is possible."""
    if isinstance(leaf, torch.Tensor):
        if leaf.layout is not torch.strided or leaf.is_nested or leaf.is_meta or leaf.is_quantized:
            return None
        plain = leaf if type(leaf) is torch.Tensor else leaf.as_subclass(torch.Tensor)
        array = (plain.float() if plain.dtype is torch.bfloat16 else plain).numpy(force=True)
    elif isinstance(leaf, (np.ndarray, np.generic, Image.Image, int, float, list, tuple)):
        array = np.asarray(leaf)
    else:
        return None
    return array if array.dtype.kind in "biuf" else None


def digest(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).data)


def describe(leaf: Any, detail: bool = False) -> Value:
    """Summarize a leaf. With `detail`, also keep a few of an image's pixels."""
    value = Value(kind_of(leaf), tuple(leaf_shape(leaf)), nbytes=leaf_bytes(leaf))
    value.typed = value.kind == "tensor" and type(leaf) is not torch.Tensor
    if isinstance(leaf, Image.Image):
        value.mode, value.shape = leaf.mode, (leaf.height, leaf.width, len(leaf.getbands()))
        if value.nbytes > _LARGEST:
            return value
    elif isinstance(leaf, (str, int, float, list, tuple, np.generic)):
        value.text = repr(leaf[:3] if isinstance(leaf, (list, tuple)) else leaf)[:60]
    try:
        array = as_array(leaf)
    except (OSError, ValueError):  # an image that cannot be decoded, or a list of unlike things
        return value
    value.dtype = str(getattr(leaf, "dtype", "" if array is None else array.dtype)).removeprefix("torch.")
    if array is not None and array.size:
        _summarize(value, array.view(np.uint8) if array.dtype == bool else array, detail)
    return value


def describe_all(node: Any, detail: bool = False) -> dict[Path, Value]:
    return {path: describe(leaf, detail) for path, leaf in fields(node).items()}


def _summarize(value: Value, array: np.ndarray, detail: bool) -> None:
    if array.size == 1 and math.isfinite(number := float(array.item())):  # most labels
        value.lo = value.hi = value.mean = number
        value.std, value.whole, value.digest = 0.0, number.is_integer(), hash(number)
        return
    flat = array.reshape(-1) if array.size <= _LARGEST else array.flat[:: array.size // _LARGEST + 1]
    value.digest = digest(flat)
    lo, hi = float(flat.min()), float(flat.max())
    if not (math.isfinite(lo) and math.isfinite(hi)):
        finite = np.isfinite(flat)
        position = [int(i) for i in np.unravel_index(finite.argmin(), array.shape)] if flat.size == array.size else []
        value.nonfinite = ("NaN" if math.isnan(lo) else "-inf" if math.isinf(lo) else "inf") + (
            f" at index {position}" if position else ""
        )
        if not (flat := flat[finite]).size:
            return
        lo, hi = float(flat.min()), float(flat.max())
    few = flat[:: flat.size // _SUMMARY_ELEMENTS | 1].astype(np.float64)
    value.lo, value.hi, value.mean = lo, hi, float(few.sum()) / few.size
    value.whole = array.dtype.kind != "f" or (lo.is_integer() and hi.is_integer() and not (few % 1).any())
    few -= value.mean
    value.std = math.sqrt(float((few * few).sum()) / few.size)
    if (axes := _image_axes(value.shape, value.kind)) is None:
        return
    planes = np.atleast_3d(array).transpose(axes)
    if value.whole and len(planes) == 1:
        value.levels = max(len(np.unique(few)), 1 + (hi > lo))
    stride = max(planes.shape[1:]) // _THUMBNAIL + 1
    if len(planes) == 3:
        coarse = planes[:, :: 4 * stride - 1, :: 4 * stride - 1]
        value.channel_means = tuple(coarse.mean((1, 2), dtype=np.float64).tolist())
    if detail:
        small = planes[:4, ::stride, ::stride].astype(np.float32)
        value.picture = small[:3] if len(small) >= 3 else small[:1]
        value.probe = small.reshape(len(small), -1)[:, :: small[0].size // _PROBE_ELEMENTS | 1]
        value.head = array.reshape(-1)[:_PROBE_ELEMENTS].astype(np.float32)


def pooled(values: Iterable[Value]) -> Value:
    """One description of many values of a field, each weighing the same."""
    group = [value for value in values if value.numeric]
    if not group:
        return Value("None")
    first, means = group[0], np.array([value.mean for value in group])
    return Value(
        first.kind, first.shape, first.dtype, first.mode,
        lo=min(value.lo for value in group), hi=max(value.hi for value in group), mean=float(means.mean()),
        std=math.sqrt(means.var() + sum(value.std * value.std for value in group) / len(group)),
        whole=all(value.whole for value in group),
    )  # fmt: skip


def main_field(values: dict[Path, Value]) -> Path | None:
    """The field most likely to be the model's input: the first that holds several numbers."""
    arrays = [path for path, value in values.items() if value.dtype and math.prod(value.shape) > 1]
    return next((path for path in arrays if not values[path].mask_like), arrays[0] if arrays else None)
