"""`AutoNormalize`: a Normalize whose values are filled in from the training split."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import secrets
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from ..findings import DataProfError, DataProfWarning, Finding
from ..observe import file_guard
from ..observe.copies import SharedByCopies
from ..observe.fields import fields
from ..observe.objects import walk
from ..observe.values import describe, kind_of, outline
from ..words import counted
from .albumentations import AlbumentationsStep
from .applying import Constants, best_fitting, fitting_axes, standardize, stated_axes
from .axes import Axis
from .drift import DriftWatch
from .result import DEFAULT_NAME, Stats, are_alike, unavailable
from .state import Held, packed, unpacked

Tap = Callable[["AutoNormalize", Any], Any]
_tap: contextvars.ContextVar[Tap | None] = contextvars.ContextVar("tap", default=None)
_NOTHING_FILLED_IT = (
    "nothing has filled it",
    "train with DataProfiler or DataProfMixin; with no Trainer, call fill_stats(train_data) first; or pin the values, "
    "as with AutoNormalize(stats=Stats.from_checkpoint(path))",
)
# The module whose weights a step's values belong to. It is not kept on the step, which workers get a copy of.
bound_to: weakref.WeakKeyDictionary[AutoNormalize, weakref.ref[torch.nn.Module]] = weakref.WeakKeyDictionary()


class AutoNormalize(v2.Transform, AlbumentationsStep, SharedByCopies):
    """Normalizes with the training split's per-channel mean and std of whatever reaches this step.

    `DataProfiler` or `DataProfMixin` fills it in before any worker starts; with no Trainer, `fill_stats` does. It works
    in a ``Compose`` of torchvision or albumentations, or called by hand, on one sample or a batch. Inside a model, its
    values are part of that model's state.

    Args:
        name: Tells several apart, such as ``"image"`` and ``"depth"``. Those of one name share their values.
        stats: Pins the values, so that nothing is computed.
        channel_axis: The axis of one sample that holds its channels. None pools all values; "auto" infers it.
        nodata: A value to leave out of the statistics, such as -9999 or NaN.
        tolerance: Stop reading once mean and std are known to this many stds. 0 reads everything.
    """

    __jit_unused_properties__ = ("stats", "mean", "std", "entry", "available_keys")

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
        self.pinned = stats is not None
        self._start_with(Stats.from_dict(stats) if isinstance(stats, Mapping) else stats)

    def _start_with(self, stats: Stats | None) -> None:
        self.family = secrets.randbits(62)  # shared with its deep copies, as a student's is with its teacher's
        self.filled_by_hand = False  # and pinned until it is filled again
        self.why_unfilled = _NOTHING_FILLED_IT  # and the ways out
        self.drift_watch: DriftWatch | None = None
        self._held = Held(stats)
        self._axis_by_ndim: dict[int, int] = {}  # where earlier inputs had their channels
        self._device = torch.device("cpu")

    # Its values.

    @property
    def stats(self) -> Stats | None:
        return self._held.current.stats

    @stats.setter
    def stats(self, stats: Stats | None) -> None:
        bound_to.pop(self, None)
        self._held = self._held.for_other_values()
        self._held.hold(stats)
        self._axis_by_ndim = {}

    @property
    def mean(self) -> tuple[float, ...] | None:
        return self.stats.mean if self.stats else None

    @property
    def std(self) -> tuple[float, ...] | None:
        return self.stats.divisors if self.stats else None

    @property
    def entry(self) -> dict[str, Any] | None:
        """Its values as a checkpoint has them, once they belong to weights."""
        return self._held.current.entry

    def bind(self, entry: dict[str, Any], weights: torch.nn.Module | None = None) -> None:
        """Take values that belong to the weights of a module; by default, of whatever holds this step."""
        self.stats = Stats.from_dict(entry)
        self._held.entry, self._held.loaded = entry, weights is None
        self.pinned = self.filled_by_hand = False
        if weights is not None:
            bound_to[self] = weakref.ref(weights)

    def brought(self) -> dict[str, Any] | None:
        """Values that came with the weights around it, which no memento tells of: from a state, or from an original."""
        held = self._held.current
        return held.entry if held.loaded or held is not self._held else None

    # Calling it. `forward` takes one tensor, so that TorchScript can compile it.

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        if named and not inputs:
            return self._on_pictures(super().__call__, named)
        if len(inputs) == 1 and isinstance(inputs[0], (torch.Tensor, np.ndarray)):
            return super().__call__(inputs[0])
        leaves = list(fields(inputs).values())
        if not any(isinstance(leaf, torch.Tensor) and not _is_annotation(leaf) for leaf in leaves):
            raise self._wrong_type(leaves[0])
        return super().forward(*inputs)

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        return super().__call__(inpt)

    def forward(self, inpt: torch.Tensor) -> torch.Tensor:
        if torch.jit.is_scripting():
            return self._scripted(inpt)
        else:  # which TorchScript leaves out
            if _is_annotation(inpt):
                return inpt
            if not isinstance(inpt, (torch.Tensor, np.ndarray)):
                raise self._wrong_type(inpt)
            tap = None if torch.compiler.is_compiling() else _tap.get()
            return self.normalize(inpt) if tap is None else tap(self, inpt)

    def normalize(self, inpt: Any) -> Any:
        stats, constants = self._filled()
        x = torch.from_numpy(np.array(inpt)) if isinstance(inpt, np.ndarray) else inpt
        axis = self._axis_in(x, stats)
        if self.drift_watch is not None and not torch.compiler.is_compiling():
            self.drift_watch.see(x, axis)
        result = standardize(x, axis or 0, *constants)
        result = result.to(x.dtype if x.is_floating_point() else torch.get_default_dtype())
        if isinstance(inpt, np.ndarray):
            return result.numpy()
        return tv_tensors.wrap(result, like=inpt) if isinstance(inpt, tv_tensors.TVTensor) else result

    def _filled(self) -> tuple[Stats, Constants]:
        held = self._held.current
        if held.stats is None or held.constants is None:
            raise self.unfilled_error()
        return held.stats, held.constants

    def _axis_in(self, x: torch.Tensor, stats: Stats) -> int | None:
        """Computed values know their axis. Pinned ones may not, and a batch may be as large as there are channels."""
        channels, shape = len(stats.mean), list(x.shape)
        if channels == 1 and stats.channel_axis is None:
            return None
        stated = self._stated_axis(stats)
        known = self._axis_by_ndim.get(x.ndim) or (stats.channel_axis if stated is None else stated)
        if known is not None and -x.ndim <= known < 0 and shape[known] == channels:
            return known
        if stated is not None:
            axes = stated_axes(stated, shape, channels)
        else:
            axes = [-3] if sample_kind(x) in ("Image", "Video") else fitting_axes(shape, channels)
            axes = [axis for axis in axes if shape[axis] == channels]
        if not axes:
            where = "" if stated is None else f" on axis {stated}"
            message = f"{self} has statistics for {counted(channels, 'channel')}{where} but got {outline(x)}"
            fix = "give every sample of every split the same channels, as with .convert('RGB')"
            raise DataProfError([Finding("normalize-channels", "error", "AutoNormalize", message, fix)])
        axis = axes[0] if len(axes) == 1 else best_fitting(x, stats, axes)
        if axis is None:
            message = f"{self} cannot tell which axis of {outline(x)} holds its {channels} channels"
            raise unavailable(message, f"pass channel_axis= counted from the end: one of {sorted(axes)}")
        if len(axes) == 1 and not torch.compiler.is_compiling():
            self._axis_by_ndim[x.ndim] = axis
        return axis

    def _stated_axis(self, stats: Stats) -> int | None:
        """One that the input must agree with. Pinned values may have been computed on another layout."""
        own = self.channel_axis if isinstance(self.channel_axis, int) else None
        if not self.pinned and stats.channel_axis is not None:
            return stats.channel_axis
        return stats.channel_axis if own is None and (stats.channel_axis or 0) > 0 else own

    def unfilled_error(self) -> DataProfError:
        reason, ways_out = self.why_unfilled
        return unavailable(f"{self} has no statistics: {reason}", ways_out)

    def _wrong_type(self, leaf: Any) -> DataProfError:
        message, fix = f"{self} got {describe(leaf)} but needs a tensor", "convert it first: ToTensor() for an image"
        return DataProfError([Finding("transform-input", "error", "AutoNormalize", message, fix)])

    def extra_repr(self) -> str:
        return "" if self.name == DEFAULT_NAME else f"name={self.name!r}"

    # TorchScript.

    def __prepare_scriptable__(self) -> AutoNormalize:
        """Any other object that this returned would replace the step in the user's own model."""
        stats, (self._script_mean, self._script_std, self._script_in_float64) = self._filled()
        known = (self._stated_axis(stats), *self._axis_by_ndim.values(), stats.channel_axis)
        self._script_axis = next((axis for axis in known if axis is not None and axis < 0), 0)
        return self

    def _scripted(self, x: torch.Tensor) -> torch.Tensor:
        axis, channels = self._script_axis, len(self._script_mean)
        if channels > 1:
            axes = [axis] if axis else fitting_axes(list(x.shape), channels)
            assert len(axes) == 1 and x.shape[axes[0]] == channels, "AutoNormalize finds no one axis for its channels"
            axis = axes[0]
        result = standardize(x, axis, self._script_mean, self._script_std, self._script_in_float64)
        return result.to(x.dtype if x.is_floating_point() else torch.float32)

    # Its state. Buffers would be averaged, cast to half precision, and broadcast in every step.

    def get_extra_state(self) -> torch.Tensor:
        if self.stats is not None:
            return packed(self.stats).to(self._device)
        if self._held.offered is None or self._held.offered.device != self._device:
            self._held.offered = packed(None).to(self._device)
        return self._held.offered

    def set_extra_state(self, state: torch.Tensor) -> None:
        loaded, own = unpacked(state), self.stats
        if loaded is None:
            return
        is_new = own is None or not are_alike(own, loaded)
        if is_new and (self.filled_by_hand or not self.pinned):
            self.bind(loaded.to_dict())
        elif own is not None and not (self.pinned or self.entry):
            self.bind(own.to_dict())
        elif is_new:
            message = f"{self} stays pinned to {own}, but the weights that were loaded were trained with {loaded}"
            warnings.warn(message, DataProfWarning, stacklevel=1)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any, **named: Any) -> None:
        """A state that has nothing for this step loads strictly too."""
        super()._load_from_state_dict({f"{prefix}_extra_state": packed(None)} | state_dict, prefix, *rest, **named)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        self._device = fn(torch.empty(0, device=self._device)).device  # a state is expected to be on one device
        return super()._apply(fn, recurse)

    def __deepcopy__(self, memo: dict[int, Any]) -> AutoNormalize:
        twin, now = object.__new__(type(self)), self._held.current
        weights = memo.get(id(bound_to[self]())) if self in bound_to else None  # their copy, if one is being made
        is_in_a_model = any(map(_may_have_weights, memo.values()))
        if weights is not None:
            held, bound_to[twin] = Held(now.stats, now.entry), weakref.ref(weights)
        elif is_in_a_model and self.brought():
            held = Held(now.stats, now.entry, loaded=True)
        else:
            held = self._held.follower() if is_in_a_model and not self.pinned else Held(now.stats)
        memo |= {id(self._held): held, id(self): twin}
        twin.__dict__.update(copy.deepcopy(vars(self) | {"drift_watch": None}, memo))
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "stats" in state:  # pickled before version 0.3, as in the hyperparameters of a checkpoint
            self._start_with(self.__dict__.pop("stats"))


def check_tolerance(tolerance: float) -> None:
    if not 0 <= tolerance < 1:
        raise ValueError(f"tolerance must be at least 0 and below 1, got {tolerance}")


def _may_have_weights(thing: object) -> bool:
    """By its type alone, since it is a copy that is not finished."""
    is_transform = isinstance(thing, AutoNormalize) or type(thing).__module__.startswith("torchvision.transforms")
    return isinstance(thing, torch.nn.Module) and not is_transform


def _is_annotation(leaf: Any) -> bool:
    return isinstance(leaf, tv_tensors.TVTensor) and not isinstance(leaf, (tv_tensors.Image, tv_tensors.Video))


def sample_kind(leaf: Any) -> str:
    return type(leaf).__name__ if type(leaf) in (tv_tensors.Image, tv_tensors.Video) else kind_of(leaf)


def find_normalizers(*roots: Any) -> list[AutoNormalize]:
    return [node for node in walk(*roots) if isinstance(node, AutoNormalize)]


def names_in(*roots: Any) -> set[str]:
    return {step.name for step in find_normalizers(*roots)}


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
