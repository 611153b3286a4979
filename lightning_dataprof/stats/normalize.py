"""`AutoNormalize`: a Normalize whose values are filled in from the training split."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from ..findings import DataProfError, Finding
from ..observe import file_guard
from ..observe.copies import SharedByCopies
from ..observe.fields import fields
from ..observe.objects import walk
from ..observe.values import describe, kind_of
from ..words import counted
from .axes import Axis, resolve_axis
from .result import DEFAULT_NAME, Stats, unavailable

Tap = Callable[["AutoNormalize", Any], Any]
_tap: contextvars.ContextVar[Tap | None] = contextvars.ContextVar("tap", default=None)

WAYS_OUT = (
    "pass ckpt_path= to the Trainer; or pin them, AutoNormalize(stats=Stats.from_checkpoint(path)); or compute them on "
    "purpose, with compute_stats or a DataProfMixin's setup('fit')"
)


class AutoNormalize(v2.Transform, SharedByCopies):
    """Normalizes with the training split's per-channel mean and std of whatever reaches this step.

    `DataProfiler` or `DataProfMixin` fills it in before any worker starts. It works in a v1 or v2 ``Compose``, or
    called by hand, on one sample or a batch.

    Args:
        name: Tells several apart, such as ``"image"`` and ``"depth"``. Those of one name share their values.
        stats: Pins the values, so that nothing is computed.
        channel_axis: The axis of one sample that holds its channels. None pools all values; "auto" infers it.
        nodata: A value to leave out of the statistics, such as -9999 or NaN.
        tolerance: Stop reading once mean and std are known to this many stds. 0 reads everything.
    """

    def __init__(
        self,
        name: str = DEFAULT_NAME,
        stats: Stats | None = None,
        channel_axis: Axis = "auto",
        nodata: float | None = None,
        tolerance: float = 0.01,
    ) -> None:
        super().__init__()
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, got {name!r}; to give values, pass stats=Stats(mean, std)")
        check_tolerance(tolerance)
        self.name, self.channel_axis, self.nodata, self.tolerance = name, channel_axis, nodata, tolerance
        self.stats = Stats.from_dict(stats) if isinstance(stats, Mapping) else stats
        self.pinned = stats is not None

    @property
    def mean(self) -> tuple[float, ...] | None:
        return self.stats.mean if self.stats else None

    @property
    def std(self) -> tuple[float, ...] | None:
        return self.stats.divisors if self.stats else None

    def forward(self, *inputs: Any) -> Any:
        if len(inputs) == 1 and isinstance(inputs[0], (torch.Tensor, np.ndarray)):
            return self.transform(inputs[0], {})
        leaves = list(fields(inputs).values())
        if not any(isinstance(leaf, torch.Tensor) and not _is_annotation(leaf) for leaf in leaves):
            raise self._wrong_type(leaves[0])
        return super().forward(*inputs)

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        if _is_annotation(inpt):
            return inpt
        if not isinstance(inpt, (torch.Tensor, np.ndarray)):
            raise self._wrong_type(inpt)
        tap = None if torch.compiler.is_compiling() else _tap.get()
        return self.normalize(inpt) if tap is None else tap(self, inpt)

    def normalize(self, inpt: Any) -> Any:
        if self.stats is None:
            raise self.unfilled_error()
        x = torch.from_numpy(np.array(inpt)) if isinstance(inpt, np.ndarray) else inpt
        x = x if x.is_floating_point() else x.to(torch.get_default_dtype())
        shape = self._broadcast_shape(self.stats, inpt)
        mean, std = (
            torch.tensor(values, dtype=x.dtype, device=x.device).view(shape) for values in (self.mean, self.std)
        )
        result = (x - mean).div_(std)
        if isinstance(inpt, np.ndarray):
            return result.numpy()
        return tv_tensors.wrap(result, like=inpt) if isinstance(inpt, tv_tensors.TVTensor) else result

    def unfilled_error(self) -> DataProfError:
        message = f"{self} has no statistics. Only fit computes them, with DataProfiler or DataProfMixin, for an "
        return unavailable(message + "AutoNormalize of this name that training samples reach", WAYS_OUT)

    def _broadcast_shape(self, stats: Stats, x: Any) -> tuple[int, ...]:
        axis, channels = stats.channel_axis, len(stats.mean)
        if axis is None and channels == 1:
            return ()
        if axis is None:  # pinned without an axis
            fitting = [at for at in (-3, -1, -2, -4) if x.ndim >= -at and x.shape[at] == channels]
            stated = self.channel_axis
            axis = fitting[0] if fitting and stated == "auto" else resolve_axis(stated, tuple(x.shape), sample_kind(x))
        if axis is None or x.ndim < -axis or x.shape[axis] != channels:
            message = f"{self} has statistics for {counted(channels, 'channel')} on axis {axis} but got {describe(x)}"
            fix = "give every sample of every split the same channels, as with .convert('RGB')"
            raise DataProfError([Finding("normalize-channels", "error", "AutoNormalize", message, fix)])
        return (channels, *[1] * (-axis - 1))

    def _wrong_type(self, leaf: Any) -> DataProfError:
        message, fix = f"{self} got {describe(leaf)} but needs a tensor", "convert it first: ToTensor() for an image"
        return DataProfError([Finding("transform-input", "error", "AutoNormalize", message, fix)])

    def extra_repr(self) -> str:
        return "" if self.name == DEFAULT_NAME else f"name={self.name!r}"


def check_tolerance(tolerance: float) -> None:
    if not 0 <= tolerance < 1:
        raise ValueError(f"tolerance must be at least 0 and below 1, got {tolerance}")


def _is_annotation(leaf: Any) -> bool:
    return isinstance(leaf, tv_tensors.TVTensor) and not isinstance(leaf, (tv_tensors.Image, tv_tensors.Video))


def sample_kind(leaf: Any) -> str:
    return type(leaf).__name__ if type(leaf) in (tv_tensors.Image, tv_tensors.Video) else kind_of(leaf)


def find_normalizers(*roots: Any) -> list[AutoNormalize]:
    return [node for node in walk(*roots) if isinstance(node, AutoNormalize)]


def has_unfilled(*roots: object) -> bool:
    return any(step.stats is None for step in find_normalizers(*roots))


def pass_unfilled(step: AutoNormalize, value: Any) -> Any:
    if step.stats is not None:
        return step.normalize(value)
    file_guard.before_passing_unnormalized()
    floating = value * 1.0  # as later steps expect
    return tv_tensors.wrap(floating, like=value) if isinstance(value, tv_tensors.TVTensor) else floating


@contextlib.contextmanager
def tapped(tap: Tap) -> Iterator[None]:
    """Let `tap` stand in for every AutoNormalize."""
    token = _tap.set(tap)
    try:
        yield
    finally:
        _tap.reset(token)
