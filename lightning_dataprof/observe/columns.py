"""Reads what a dataset holds, its columns and the headers of its files, without running its `__getitem__`.

They nominate the samples that are most worth reading. A finding rests on reading the sample itself.
"""

from __future__ import annotations

import contextlib
import os
import time
import warnings
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from .datasets import Part, shuffled, take
from .values import as_array

_LARGEST_COLUMN, _LONGEST_LIST = 60_000_000, 2_000_000  # values that can be searched in a tenth of a second
_MOST_HEADERS, _MOST_PER_PART = 50_000, 24


def columns(dataset: Any) -> dict[str, Any]:
    """The lists and in-memory arrays of a dataset that have one entry per sample."""
    if not hasattr(dataset, "__len__"):
        return {}
    held = dict(getattr(dataset, "__dict__", {}))
    if isinstance(tensors := held.pop("tensors", None), tuple):
        held |= {f"tensors[{number}]": tensor for number, tensor in enumerate(tensors)}
    length = len(dataset)
    return {
        name: column
        for name, column in held.items()
        if isinstance(column, (list, tuple, np.ndarray, torch.Tensor))
        and not isinstance(column, np.memmap)
        and getattr(column, "is_cpu", True)
        and getattr(column, "ndim", 1) > 0
        and len(column) == length > 0
    }


def path_in(entry: Any) -> str | None:
    """The path in one entry of a file list: the entry itself, or the first path in a pair or record."""
    items = entry.values() if isinstance(entry, dict) else entry if isinstance(entry, (list, tuple)) else [entry]
    return next((str(item) for item in items if isinstance(item, (str, os.PathLike))), None)


def file_list(dataset: Any) -> Sequence[Any] | None:
    """The dataset's list of files, to be read with `path_in`."""
    for column in columns(dataset).values():
        ends = [path_in(column[position]) for position in (0, len(column) // 2, -1)]
        if any(path and os.path.isfile(path) for path in ends):
            return column
    return None


def suspects(parts: list[Part], deadline: float) -> list[int]:
    found: list[int] = []
    for number, part in enumerate(parts):
        now = time.monotonic()
        if now < deadline and len(part.inner) <= _LARGEST_COLUMN:
            own_deadline = now + (deadline - now) / (len(parts) - number)
            positions = dict.fromkeys([*_odd_rows(part, deadline), *_odd_files(part, own_deadline)])
            found += [int(part.outer[position]) for position in positions][:_MOST_PER_PART]
    return found


def _odd_rows(part: Part, deadline: float) -> Iterator[int]:
    """Where each in-memory column has its smallest and largest value. NaN counts as both."""
    held = columns(part.dataset)
    if isinstance(part.dataset, list) and isinstance(first := part.dataset[0], (dict, tuple)):
        keys = first if isinstance(first, dict) else range(len(first))
        with contextlib.suppress(LookupError, TypeError):
            rows = part.dataset[:_LONGEST_LIST]
            held = {str(key): [row[key] for row in rows] for key in keys if isinstance(first[key], (int, float))}
    for column in held.values():
        if time.monotonic() < deadline and (array := _numbers(column)) is not None:
            flat = array.reshape(len(array), -1)
            with contextlib.suppress(IndexError):  # an index past the end: reading it will say so
                whole = isinstance(part.inner, range) and len(part.inner) == len(flat)
                rows_used = flat if whole else flat[take(part.inner, range(len(part.inner)))]
                yield from (int(at) // flat.shape[1] for at in (rows_used.argmin(), rows_used.argmax()))


def _numbers(column: Any) -> np.ndarray | None:
    if isinstance(column, (list, tuple)):
        if len(column) > _LONGEST_LIST or not isinstance(column[0], (int, float, np.number)):
            return None
    elif not 0 < np.prod(column.shape) <= _LARGEST_COLUMN or ("uint8" in str(column.dtype) and column.ndim > 3):
        return None
    with contextlib.suppress(ValueError):
        return as_array(column)
    return None


def _odd_files(part: Part, deadline: float) -> list[int]:
    """One file of each mode, one that cannot be opened, and those of the most extreme size and aspect."""
    files = file_list(part.dataset)
    if files is None:
        return []
    best: dict[Hashable, tuple[float, int]] = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for position in shuffled(len(part.inner), range(min(len(part.inner), _MOST_HEADERS))).tolist():
            if time.monotonic() > deadline:
                break
            scores: dict[Hashable, float]
            try:
                with Image.open(path_in(files[part.inner[position]]) or "") as image:
                    width, height = image.size
                    scores = {
                        image.mode: 0,
                        "small": -min(width, height),
                        "wide": width / height,
                        "tall": height / width,
                    }
            except Exception as error:
                scores = {type(error): 0}
            for key, score in scores.items():
                if key not in best or score > best[key][0]:
                    best[key] = (score, position)
    return [position for _, position in best.values()]
