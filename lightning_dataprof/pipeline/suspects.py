"""Picks the samples of a large dataset that are most worth reading, from what is cheap to look at.

Label lists and file headers only nominate. A finding always rests on reading the sample itself.
"""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from PIL import Image

from .datasets import Part, columns, file_list, path_in, shuffled, take
from .values import as_array

_LARGEST_COLUMN, _LONGEST_LIST, _MOST_PER_PART = 60_000_000, 2_000_000, 24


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
        for position in shuffled(len(part.inner), range(min(len(part.inner), 50_000))).tolist():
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
