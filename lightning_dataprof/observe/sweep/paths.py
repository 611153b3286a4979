"""Learns from a few samples how their entries become the paths that are opened: a root, an id, a suffix."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import PurePath
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from ..child import heartbeat, in_child
from ..datasets import Indices, shuffled, take
from ..libraries import readers_in_python
from ..loader import Loader
from .holders import Group, as_list

_PROBES, _MOST_PATHS, _MOST_CELLS = 4, 4, 64
_LONGEST_PATH, _WIDEST_NUMBER = 1024, 12
_USUAL_SUFFIXES = ("", ".jpg", ".png", ".npy")
_FORMS: dict[str, Callable[[Any], str]] = {
    "whole": str,
    "without suffix": lambda cell: os.path.splitext(cell)[0],
    "name": os.path.basename,
    "stem": lambda cell: os.path.splitext(os.path.basename(cell))[0],
    "folder": lambda cell: os.path.basename(os.path.dirname(cell)),
}


class Cell(NamedTuple):
    """A part of a path that comes from each sample's entry in a column, or from its index."""

    column: int | None
    keys: tuple[Any, ...] = ()  # into a record
    form: str = "whole"
    width: int = 0  # to which a number is filled with zeros

    def texts(self, group: Group, positions: Indices) -> list[str]:
        entries = take(group.rows, positions) if self.column is None else group.columns[self.column].entries(positions)
        cells = as_list(entries)
        for key in self.keys:
            cells = [_item(cell, key) for cell in cells]
        texts = map(str, cells)
        if self.width:
            return [text.zfill(self.width) for text in texts]
        return list(texts if self.form == "whole" else map(_FORMS[self.form], texts))


Template = tuple[str | Cell, ...]


def _item(record: Any, key: Any) -> Any:
    try:
        return record[key] if isinstance(record, (dict, list, tuple)) else vars(record)[key]
    except (LookupError, TypeError):
        return None


def paths_of(template: Template, group: Group, positions: Indices) -> list[str]:
    parts = [[part] * len(positions) if isinstance(part, str) else part.texts(group, positions) for part in template]
    return list(map("".join, zip(*parts)))


class MemoryMap(NamedTuple):
    """One that a read opens for itself, as token files often are."""

    filename: str
    dtype: Any
    offset: int
    shape: tuple[int, ...]

    def opened(self) -> np.ndarray:
        return np.memmap(self.filename, self.dtype, "r", self.offset, self.shape)


def learn_files(loader: Loader, group: Group, deadline: float) -> tuple[list[Template], set[MemoryMap]]:
    """In a sealed child, from what reads open. Elsewhere, or if they show nothing, from the folders that it holds."""
    count = len(group.outer)  # the two ends show how numbers are padded, and that folders differ
    positions = np.array(list(dict.fromkeys([0, count - 1, *shuffled(count, range(min(_PROBES, count)))]))[:_PROBES])
    texts = {cell: cell.texts(group, positions) for cell in _cells(group, positions)}
    varying = {cell: own for cell, own in texts.items() if len(set(own)) > 1}
    opened, maps = [], []
    for index in take(group.outer, positions).tolist() if in_child() else ():
        paths, mapped = _opened_by(loader, index)
        opened.append(paths)
        maps.append(mapped)
        if not paths or time.monotonic() > deadline:
            break
    seen = {cell: own[: len(opened)] for cell, own in varying.items() if len(set(own[: len(opened)])) > 1}
    templates = [_template(paths, seen) for paths in list(zip(*opened))[:_MOST_PATHS] if len(set(paths)) > 1]
    known = list(filter(None, templates)) or list(_guessed(group, varying, deadline))
    return known, set.union(*maps) if maps and len(set.union(*maps)) == len(maps[0]) else set()


def _cells(group: Group, positions: np.ndarray) -> Iterator[Cell]:
    firsts: list[tuple[int | None, Any]] = [(None, 0)]
    for number, column in enumerate(group.columns[:_MOST_CELLS]):
        if getattr(column.held, "ndim", 1) == 1 or str(column.held.dtype) == "object":
            with contextlib.suppress(Exception):  # the sweep of that column will say so
                firsts.append((number, as_list(column.entries(positions))[0]))
    for source, entry in firsts[::-1]:
        for keys, leaf in _leaves(entry, ()):
            if isinstance(leaf, (str, os.PathLike)) and len(str(leaf)) < _LONGEST_PATH:
                yield from (Cell(source, keys, form) for form in _FORMS)
            elif isinstance(leaf, (int, np.integer)):
                yield from (Cell(source, keys, width=width) for width in (0, *range(2, _WIDEST_NUMBER + 1)))


def _leaves(entry: Any, keys: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    record = dict(enumerate(entry[:_PROBES])) if isinstance(entry, (list, tuple)) else entry
    record = record if isinstance(record, (dict, PurePath)) else getattr(record, "__dict__", None)
    if not isinstance(record, dict):
        yield keys, entry
    elif len(keys) < 2:
        for key in list(record)[:_MOST_CELLS]:
            yield from _leaves(record[key], (*keys, key))


_open_events: list[Any] = []


@functools.cache
def _note_open_events() -> None:
    """For good, which a child can afford."""
    sys.addaudithook(lambda event, arguments: _open_events.append(arguments[0]) if event == "open" else None)


def _opened_by(loader: Loader, index: int) -> tuple[list[str], set[MemoryMap]]:
    """A reader that is written in C shows nothing, but its path is usually a variable, an argument or a result."""

    def note(frame: FrameType, event: str, result: Any) -> None:
        if event == "return":
            named.append(result)
        if event == "call" or (event == "return" and frame.f_code.co_name == "__getitem__"):
            named.extend(frame.f_locals.values())

    named: list[Any] = []
    _note_open_events()
    _open_events.clear()
    heartbeat(index)
    with contextlib.suppress(Exception), loader.as_worker(), readers_in_python():
        sys.setprofile(note)
        try:
            loader.fetch([index])
        finally:
            sys.setprofile(None)
    whole = (one for one in named if isinstance(one, np.memmap) and isinstance(one.base, mmap.mmap))
    maps = {MemoryMap(str(one.filename), one.dtype, one.offset, one.shape) for one in whole if one.flags.c_contiguous}
    opened, others = ([str(one) for one in ones if isinstance(one, (str, PurePath))] for ones in (_open_events, named))
    others = [text for text in dict.fromkeys(others) if os.sep in text and os.path.splitext(text)[1]]
    opened = [path for path in opened if not path.endswith((".py", ".pyc", ".so"))]
    unseen = [path for path in others if path not in opened and not path.endswith(".py")][: 2 * _MOST_PATHS]
    paths = {os.path.abspath(path): path for path in [*opened, *filter(os.path.isfile, unseen)]}
    return list(paths.values()), {one for one in maps if os.path.abspath(one.filename) in paths}


def _template(paths: tuple[str, ...], texts: dict[Cell, list[str]]) -> Template | None:
    """Cut all paths at once into the longest cells that fit, and text that they have in common."""
    longest_first = sorted(texts, key=lambda cell: (-sum(map(len, texts[cell])), cell.column is None, cell.width))

    @functools.cache
    def rest(tails: tuple[str, ...]) -> Template | None:
        same = ""
        while any(tails):
            for cell in longest_first:
                if all(map(str.startswith, tails, texts[cell])):
                    after = rest(tuple(map(str.removeprefix, tails, texts[cell])))
                    if after is not None:
                        return (same, cell, *after)
            if len({tail[:1] for tail in tails}) > 1:
                return None
            same, tails = same + tails[0][0], tuple(tail[1:] for tail in tails)
        return (same,)

    return rest(paths)


def _guessed(group: Group, texts: dict[Cell, list[str]], deadline: float) -> Iterator[Template]:
    """A column of texts that name files as they are, or in one of the dataset's folders."""
    roots = ["", *(os.path.join(folder, "") for folder in group.folders[:_MOST_PATHS])]
    for cell, own in texts.items():
        if cell.column is None or cell.form != "whole" or cell.width or any(" " in text[-8:] for text in own):
            continue
        has_suffix = bool(os.path.splitext(own[0])[1])
        for root in roots if has_suffix else roots[1:]:
            for suffix in _USUAL_SUFFIXES[:1] if has_suffix else _USUAL_SUFFIXES[1:]:
                if time.monotonic() < deadline and any(os.path.isfile(root + text + suffix) for text in own[:2]):
                    yield (root, cell, suffix)
