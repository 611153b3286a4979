"""Follows one sample through the user's code, step by step.

It uses the interpreter's trace function, as a debugger does. So it changes no object, and sees transforms wherever
they are kept: in attributes, closures, globals, or made on the spot.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

from .augmentations import is_augmentation, members
from .batches import Array, Path, children, fields
from .objects import is_user_code, library_of
from .values import Value, as_array, describe, kind_of

DEEP_MODES = ("I", "F", "I;16", "I;16B", "I;16L", "I;16N")
_OPEN, _CONVERT = Image.open.__code__, Image.Image.convert.__code__
_FUNCTION_LIBRARIES = ("torchvision.transforms", "kornia", "PIL.Image", "torch.nn.functional")
_PLUMBING = ("torch._", "torch.utils", "numpy", "enum", "typing", "functools", "lightning_dataprof.pipeline")
_MOST_STEPS = 200


@dataclass
class Step:
    name: str
    position: str = ""  # such as "2 of 4" inside a container
    owner: str = ""  # the dataset, or the hook, that called it
    inputs: dict[Path, Value] = field(default_factory=dict)
    outputs: dict[Path, Value] = field(default_factory=dict)
    seconds: float = 0.0
    identity: int = 0
    previous: Step | None = None  # the step whose output this one was given
    library: str = ""
    augmentation: bool = False
    random_state: int = 0  # of torch's generator, on entry
    mean: tuple[float, ...] = ()  # a step that has both normalizes
    std: tuple[float, ...] = ()
    interpolation: str = ""

    @property
    def got(self) -> Value:
        return _first_array(self.inputs)

    @property
    def gave(self) -> Value:
        return _first_array(self.outputs)

    def lineage(self) -> Iterator[Step]:
        """The steps that this one's input went through, latest first."""
        step = self.previous
        while step is not None:
            yield step
            step = step.previous

    def __str__(self) -> str:
        return f"step {self.position} ({self.name})" if self.position else self.name


def _first_array(values: dict[Path, Value]) -> Value:
    arrays = (value for value in values.values() if value.kind in ("tensor", "ndarray", "PIL"))
    return next(arrays, None) or next(iter(values.values()), Value("None"))


@dataclass
class Call:
    """A frame that is being followed, with the live objects that a `Step` is made from."""

    frame: FrameType
    role: str  # "dataset", "container", "step", or "function"
    callee: Any
    given: Any = None
    result: Any = None
    step: Step = field(default_factory=lambda: Step(""))
    began: float = 0.0
    last: Call | None = None  # the latest step called from this frame
    descend: bool = True


def normalization(settings: Callable[[str], Any]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and std among a step's settings, if it has both."""
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        mean, std = (np.asarray(torch.as_tensor(settings(key)).cpu(), float).ravel() for key in ("mean", "std"))
        scale = settings("max_pixel_value") or 1  # albumentations
        if settings("normalization") in (None, "standard") and settings("p") in (None, 1):
            return tuple((mean * scale).tolist()), tuple((std * scale).tolist())
    return (), ()


class Tracer:
    """Records the steps run inside `with tracer.following(...)`.

    Without `detail` it notes only the file and what the first step is given, and then lets the rest run at full speed.
    """

    def __init__(self, detail: bool) -> None:
        self.detail = detail
        self.calls: list[Call] = []  # the steps, in order
        self.followed: dict[FrameType, Call] = {}
        self.entry: Any = None  # what the first step was given
        self.paths: list[Any] = []
        self.file_mode = ""
        self.clipped = False  # Pillow cut a deep image down to 8 bits
        self.swallowed = ""  # the last exception that a dataset saw
        self.overhead = 0.0
        self._open: list[Call] = []
        self._owner = ""

    @contextlib.contextmanager
    def following(self, owner: str) -> Iterator[None]:
        self._owner, self._open, before = owner, [], sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(before)

    def steps(self) -> list[Step]:
        return [call.step for call in self.calls]

    def file(self) -> str:
        named = [str(path) for path in self.paths]
        return next((path for path in named if os.path.isfile(path)), "")

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        if code is _OPEN or code is _CONVERT:
            self._note_image(frame)
        top = self._open[-1] if self._open else None
        if code is _OPEN:
            frame.f_trace_lines = False
            return self._on_opened
        if (top is not None and not top.descend) or len(self.calls) >= _MOST_STEPS:
            return None
        began = time.perf_counter()
        try:
            call = self._classify(frame, top)
        except Exception:  # an exception from here would surface inside the user's code
            call = None
        if call is None:
            return None
        if self.entry is None and call.role in ("step", "container"):
            self.entry = call.given
            if not self.detail:
                self._note_paths(top)
                sys.settrace(None)
                return None
        self._open.append(call)
        self.followed[frame] = call
        frame.f_trace_lines = False
        call.began = time.perf_counter()
        self.overhead += call.began - began
        return self._on_event

    def _classify(self, frame: FrameType, top: Call | None) -> Call | None:
        code = frame.f_code
        method = code.co_name in ("__call__", "forward") or code.co_name.endswith(".forward")  # kornia renames it
        direct = top is not None and frame.f_back is top.frame
        if not (method or direct or code.co_name == "__getitem__" or is_user_code(code)):
            return None
        module = frame.f_globals.get("__name__", "")
        if module.startswith(_PLUMBING) or code.co_flags & inspect.CO_GENERATOR or "comp>" in code.co_name:
            return None
        names, star, keywords, local = inspect.getargvalues(frame)
        arguments = [local.get(name) for name in names] + list(local.get(star or "", ()))
        first = arguments[0] if arguments else None
        if code.co_name == "__getitem__":
            is_dataset = isinstance(first, Dataset) or (top is None and hasattr(first, "__len__"))
            return Call(frame, "dataset", first, arguments[1]) if is_dataset else None
        if names[:1] == ["cls"] or (names[:1] == ["self"] and isinstance(first, torch.Tensor)):
            return None  # the workings of a tensor subclass
        if not self.paths:
            self.paths += [item for item in arguments[:2] if isinstance(item, (str, os.PathLike))]
        siblings = members(top.callee) if top is not None and top.role == "container" else None
        callee = first if method else next((s for s in siblings or () if _code_of(s) is code), None)
        if top is not None and callee is top.callee:
            return None  # super().__call__
        if not method and callee is None:
            mine = is_user_code(code) and not code.co_name.startswith("__")
            if siblings is not None or not (
                mine or (module.startswith(_FUNCTION_LIBRARIES) and code.co_name[0] != "_")
            ):
                return None
        data = [item for item in arguments[method:] if _is_data(item)]
        named = {key: item for key, item in local.get(keywords or "", {}).items() if _is_data(item)}
        number = next((n for n, sibling in enumerate(siblings or (), 1) if sibling is callee), None)
        if not (data or named or number or (method and members(callee) and arguments[1:])):
            return None
        given = named or (data[0] if len(data) == 1 else tuple(data) or arguments[method:][0])
        role = "function" if callee is None else "container" if members(callee) is not None else "step"
        step = Step(_name_of(callee, code.co_name), f"{number} of {len(siblings or ())}" if number else "")
        datasets = [call.callee for call in self._open if call.role == "dataset"]
        step.owner = type(datasets[-1]).__name__ if datasets else self._owner
        step.identity, step.library = id(callee or code), module.partition(".")[0] if not callee else library_of(callee)
        # The user's own helper or wrapper may hold the real steps; a member of a chain is one step.
        call = Call(frame, role, callee, given, step=step)
        call.descend = role == "container" or (not number and is_user_code(code))
        if role != "container" and self.detail:
            step.previous = self._previous(call)
            self._describe_entry(call)
        return call

    def _previous(self, call: Call) -> Step | None:
        leaves = {id(leaf) for leaf in fields(call.given).values()}
        for earlier in reversed(self.calls):
            if any(id(leaf) in leaves for leaf in fields(earlier.result).values() if _is_data(leaf)):
                return earlier.step
        top = self._open[-1] if self._open else None
        return top.last.step if top is not None and top.role == "container" and top.last else None

    def _on_event(self, frame: FrameType, event: str, result: Any) -> Any:
        ended, call = time.perf_counter(), self.followed[frame]
        if event == "exception" and call.role == "dataset":
            self.swallowed = f"{result[0].__name__}: {result[1]}"
        if event != "return" or not self._open:
            return self._on_event
        self._open.pop()
        call.result, call.step.seconds = result, ended - call.began
        with contextlib.suppress(Exception):
            if call.role == "dataset":
                self._note_paths(call)
            elif call.role != "container" and call.last is None and (call.role == "step" or _is_data(result)):
                self.calls.append(call)
                call.last = call
                call.step.outputs = self._values(result) if self.detail else {}
        if self._open and call.last is not None:
            self._open[-1].last = call.last
        self.overhead += time.perf_counter() - ended
        return None

    def _note_paths(self, call: Call | None) -> None:
        """A reader written in C has no frame, but its path is usually a variable."""
        if call is not None:
            self.paths += [item for item in call.frame.f_locals.values() if isinstance(item, (str, os.PathLike))]

    def _note_image(self, frame: FrameType) -> None:
        local = frame.f_locals
        if frame.f_code is _OPEN:
            self.paths.append(getattr(local["fp"], "name", "") if hasattr(local["fp"], "read") else local["fp"])
        elif local["self"].mode in DEEP_MODES and local["mode"] not in (None, *DEEP_MODES):
            with contextlib.suppress(OSError, ValueError):
                self.clipped |= bool(np.asarray(local["self"]).max() > 255)

    def _on_opened(self, frame: FrameType, event: str, image: Any) -> Any:
        if event == "return" and image is not None:
            self.file_mode = self.file_mode or image.mode
        return self._on_opened

    def _values(self, node: Any) -> dict[Path, Value]:
        return {path: describe(leaf, detail=True) for path, leaf in list(fields(node).items())[:16]}

    def _describe_entry(self, call: Call) -> None:
        step, callee, local = call.step, call.callee, dict(call.frame.f_locals)
        before = self._open[-1].last if self._open and self._open[-1].role == "container" else None
        handed_on = before is not None and before.result is call.given
        step.inputs = before.step.outputs if before and handed_on else self._values(call.given)
        step.augmentation = is_augmentation(callee) or any(is_augmentation(outer.callee) for outer in self._open)
        step.random_state = hash(torch.get_rng_state().numpy().tobytes())
        flags = getattr(callee, "flags", None)  # kornia
        settings = local if callee is None else flags if isinstance(flags, dict) else None

        def setting(key: str) -> Any:
            return getattr(callee, key, None) if settings is None else settings.get(key)

        if "noise" not in step.name.lower():
            step.mean, step.std = normalization(setting)
        if "resample" in local:  # Pillow's own methods
            default = "bicubic" if step.name == "resize" else "nearest"
            step.interpolation = default if local["resample"] is None else Image.Resampling(local["resample"]).name
        elif (
            step.library != "albumentations"
            and (chosen := setting("mode" if step.name == "interpolate" else "interpolation")) is not None
        ):
            step.interpolation = (
                Image.Resampling(chosen).name if chosen in range(6) else getattr(chosen, "name", chosen)
            )
        step.interpolation = str(step.interpolation).lower()


def _is_data(item: Any) -> bool:
    if isinstance(item, (*Array, Image.Image)):
        return True
    parts = None if isinstance(item, Dataset) or callable(item) else children(item, top=True)
    return any(isinstance(part, (*Array, Image.Image, list, tuple, dict)) for _, part in parts or ())


def _code_of(step: Any) -> Any:
    return getattr(getattr(step, "func", step), "__code__", None)


def _name_of(callee: Any, function: str) -> str:
    if callee is None or _code_of(callee) is not None:
        return function.strip("<>")
    inner = getattr(getattr(callee, "lambd", None), "__name__", "<lambda>")
    return type(callee).__name__ + ("" if inner == "<lambda>" else f"({inner})")


def contents(node: Any) -> list[np.ndarray]:
    """Views of the arrays in a value, to see later whether someone wrote into them."""
    leaves = (leaf for leaf in fields(node).values() if kind_of(leaf) in ("tensor", "ndarray"))
    return [array for leaf in leaves if (array := as_array(leaf)) is not None]
