"""Records why reading a sample failed, while the objects involved are still alive."""

from __future__ import annotations

import contextlib
import linecache
import os
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.v2 import functional

from .augmentations import members
from .batches import Array
from .datasets import columns
from .isolation import in_child, portable
from .objects import is_user_code, reseed
from .trace import Call, Step, Tracer
from .values import Value, describe, describe_all

_SEEDS_TRIED = 300  # enough to meet a step that fires once in fifty


@dataclass
class Failure:
    error: BaseException
    text: str
    line: str = ""  # the innermost line of the user's or the dataset's code
    step: Step | None = None
    arrays: dict[str, Value] = field(default_factory=dict)  # those in reach of that line
    accepts: dict[str, Value] = field(default_factory=dict)  # repairs of its input that the step takes, and its output
    misuse: str = ""  # "class" or "list", standing where an instance belongs
    reading: bool = False  # it failed to open or decode a file


def error_text(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).strip().splitlines() if line.strip()] or [""]
    # A DataLoader puts the worker's whole traceback before the message.
    return lines[-1] if lines[0].startswith("Caught ") else f"{type(error).__name__}: {' '.join(lines[:2])}"[:300]


def user_line(error: BaseException | None = None, also: Callable[[FrameType], bool] = lambda _: False) -> str:
    """The last line of the user's own code that the exception passed through, or that is running now."""
    stack = traceback.walk_stack(None) if error is None else reversed(list(traceback.walk_tb(error.__traceback__)))
    for frame, number in stack:
        code, ours = frame.f_code, frame.f_globals.get("__name__", "").startswith("lightning_dataprof.")
        if (is_user_code(code) and not ours) or also(frame):
            source = linecache.getline(code.co_filename, number).strip()[:110]
            where = f"{code.co_qualname.rpartition('>.')[2]} ({os.path.basename(code.co_filename)}:{number})"
            return f"{where}: `{source}`" if source else where
    return ""


def examine(error: BaseException, tracer: Tracer) -> Failure:
    causes = [error]  # a library may wrap the exception of a step in one of its own
    while causes[-1].__cause__ is not None and len(causes) < 8:
        causes.append(causes[-1].__cause__)
    frames = [frame for cause in causes for frame, _ in traceback.walk_tb(cause.__traceback__)]
    calls = [tracer.followed[frame] for frame in frames if frame in tracer.followed]
    datasets = [call for call in calls if call.role == "dataset"]
    failure = Failure(portable(error) if in_child() else error, error_text(causes[-1]))
    failure.line = user_line(error, lambda frame: any(call.frame is frame for call in datasets))
    in_decoder = any(frame.f_code.co_name in ("open", "load") and "PIL" in frame.f_code.co_filename for frame in frames)
    failure.reading = in_decoder or isinstance(error, (OSError, EOFError))
    if datasets:
        held = {name: item for name, item in datasets[-1].frame.f_locals.items() if isinstance(item, Array)}
        failure.arrays = stored_rows(datasets[-1]) | {name: describe(item) for name, item in held.items()}
    call = calls[-1] if calls else None
    if call is None or call.role == "dataset":
        if call is not None and isinstance(error, TypeError):
            _find_misuse(failure, call.callee)
    elif call.role == "container":
        _blame_next_member(failure, call)
    else:
        failure.step = call.step
        if call.callee is not None and not failure.reading:
            failure.accepts = _repairs_accepted(call.callee, call.given)
    return failure


def stored_rows(call: Call) -> dict[str, Value]:
    """What a dataset holds in its arrays for the sample that it was asked for."""
    held = {name: column for name, column in columns(call.callee).items() if getattr(column, "ndim", 0) > 2}
    with contextlib.suppress(IndexError, TypeError):
        owner = type(call.callee).__name__
        return {f"{owner}.{name}": describe(column[call.given], detail=True) for name, column in held.items()}
    return {}


def _find_misuse(failure: Failure, dataset: Any) -> None:
    for name, held in getattr(dataset, "__dict__", {}).items():
        listed = isinstance(held, (list, tuple)) and held and all(map(callable, held)) and "callable" in failure.text
        if listed or (isinstance(held, type) and held.__name__ in failure.text):
            failure.misuse = "list" if listed else "class"
            failure.step = Step(f"{type(dataset).__name__}.{name}" if listed else held.__name__)
            return


def _blame_next_member(failure: Failure, call: Call) -> None:
    """A class, a list or a builtin has no frame of its own, so look at the container's loop variable."""
    inner = members(call.callee) or []
    current = list(call.frame.f_locals.values())
    for number, member in enumerate(inner, 1):
        if any(member is item for item in current):
            failure.step = Step(getattr(member, "__name__", type(member).__name__), f"{number} of {len(inner)}")
            failure.step.inputs = call.last.step.outputs if call.last else describe_all(call.given)
            failure.step.previous = call.last.step if call.last else None
            failure.misuse = "class" if isinstance(member, type) else "" if callable(member) else "list"
            return


def _repairs_accepted(step: Any, given: Any) -> dict[str, Value]:
    """Learn what a step needs by trying it on mended inputs, which works for steps that we have never seen."""
    if not isinstance(given, (*Array, Image.Image)):
        return {}

    def attempt(make: Callable[[], Any], seed: int) -> Value | None:
        with contextlib.suppress(Exception):
            candidate = make()
            reseed(seed)
            return describe(step(candidate))
        return None

    seed = next((seed for seed in range(_SEEDS_TRIED) if attempt(lambda: given, seed) is None), None)
    if seed is None:
        return {}
    outcomes = {name: attempt(make, seed) for name, make in _repairs(given).items()}
    return {name: outcome for name, outcome in outcomes.items() if outcome is not None}


def _repairs(given: Any) -> dict[str, Callable[[], Any]]:
    """Ways to mend an input, the smallest change first."""

    def tensor() -> torch.Tensor:
        return functional.to_image(given.copy() if isinstance(given, np.ndarray) else given).as_subclass(torch.Tensor)

    is_pil, is_tensor = isinstance(given, Image.Image), isinstance(given, torch.Tensor)
    repairs: dict[str, Callable[[], Any]] = {}
    if is_pil:
        repairs["rgb"] = lambda: given.convert("RGB")
    elif is_tensor:
        repairs["float"] = lambda: given.float()
        if given.ndim == 3 and given.shape[2] <= 4 < given.shape[0]:
            repairs["channels-first"] = lambda: given.permute(2, 0, 1)
        repairs["channel-axis"] = lambda: given[None]
        if given.ndim == 3 and given.shape[0] <= 4:
            repairs["rgb"] = lambda: given[:1].expand(3, -1, -1).clone()
        repairs["uint8"] = lambda: (given.clamp(0, 1) * 255).byte()
    else:
        repairs["contiguous"] = lambda: given.copy()
        repairs["channels-last"] = lambda: given.transpose(1, 2, 0)
        repairs["uint8"] = lambda: given.astype(np.uint8)
    if not is_pil:
        repairs["squeezed"] = lambda: given.squeeze()
    if is_pil or is_tensor:
        repairs["larger"] = lambda: functional.resize(given, [1024, 1024])
    if not is_tensor:
        repairs["tensor"] = lambda: functional.to_dtype(tensor(), scale=True)
    if not is_pil:
        repairs["PIL"] = lambda: Image.new("RGB", tuple((describe(given).size or (32, 32))[::-1]))  # type: ignore[arg-type]
    if not isinstance(given, np.ndarray):
        repairs["ndarray"] = lambda: np.array(given)
    return repairs
