"""Finds a dataset's columns, also behind wrappers, and tells which entry of each a sample is made from.

That is a guess from lengths and index lists. A wrong one costs a few reads, since findings rest on reading the sample.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from ..datasets import Indices, Layout, Part, as_indices, take
from ..objects import LONG, is_trainer, library_of
from ..values import as_array

_DEEPEST, _MOST_COLUMNS, _MOST_MEMBERS = 4, 256, 64
_LARGEST_REST = 2**20  # elements past the start of the last window; more are no part of it
_ENTRIES_TRIED = 32  # to tell whether a column holds indices or keys of another
_LARGEST_FROM_A_DEVICE = 2**24  # whole numbers; a child cannot use the device, so they are fetched beforehand


@dataclass(frozen=True)
class Column:
    name: str
    held: Any  # a list, array, pandas Series or Arrow array; or a dict, with `through`
    rows: Indices  # for each sample of its group
    through: Column | None = None  # holds the index or key of each sample's entry
    is_in_windows: bool = False

    def entries(self, positions: Indices) -> Any:
        """As an array of numbers, a list, or an Arrow array."""
        if self.through is None:
            return _taken(self.held, _picked(self.rows, positions))
        keys = as_list(self.through.entries(positions))
        if isinstance(self.held, dict):
            return list(map(self.held.get, keys))
        return _taken(self.held, np.array(keys).clip(0, len(self.held) - 1))


@dataclass(eq=False)
class Group:
    """The columns of one dataset."""

    dataset: Any
    outer: Indices  # its samples, as the loader asks for them
    rows: Indices  # and as it is asked
    columns: list[Column] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)  # among its attributes, if they are any
    gaps: list[int] = field(default_factory=list)  # samples that the index of a table lacks, or has twice


def as_list(entries: Any) -> list[Any]:
    if isinstance(entries, list):
        return entries
    return list(entries.to_pylist() if is_arrow(entries) else entries.tolist())


def is_arrow(thing: object) -> bool:
    return library_of(thing) == "pyarrow"


def positions_of(indices: Indices, index: int) -> list[int]:
    """The first, or none."""
    if isinstance(indices, range):
        return [indices.index(index)] if index in indices else []
    return np.flatnonzero(indices == index)[:1].tolist()


def _picked(indices: Indices, positions: Indices) -> Indices:
    return indices[positions.start : positions.stop] if isinstance(positions, range) else take(indices, positions)


def _taken(held: Any, rows: Indices) -> Any:
    where: Any = slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows
    if is_arrow(held):
        part = held[where] if isinstance(where, slice) else held.take(where)
        return part.combine_chunks() if hasattr(part, "combine_chunks") else part
    if isinstance(held, (list, tuple)):
        return list(held[where] if isinstance(where, slice) else map(held.__getitem__, where.tolist()))
    part = held.iloc[where] if library_of(held) == "pandas" else held[where]
    numbers = as_array(part.to_numpy() if library_of(held) == "pandas" else part)
    return part.tolist() if numbers is None else numbers


def groups_of(parts: list[Part], depth: int = 0) -> Iterator[Group]:
    for part in parts:
        if hasattr(part.dataset, "__len__"):
            yield from _groups_in(part, len(part.dataset), depth)


def _groups_in(part: Part, length: int, depth: int) -> Iterator[Group]:
    dataset, rows = part.dataset, part.inner
    if not len(rows) or max(rows[0], rows[-1]) >= length:
        return
    group = Group(dataset, part.outer, rows)
    found = dict(itertools.islice(_held_by(dataset, type(dataset).__name__, 0, set()), _MOST_COLUMNS))
    group.folders = [str(item) for item in found.values() if isinstance(item, (str, os.PathLike))]
    inner = {name: item for name, item in found.items() if _is_a_dataset(item)}
    held = {
        name: item for name, item in found.items() if name not in inner and not isinstance(item, (str, os.PathLike))
    }
    own = [
        Column(name, item, rows) for name, item in held.items() if len(item) == length and not isinstance(item, dict)
    ]
    group.columns, group.gaps = list(own), _gaps_in_an_index(own, group)
    pointers = [(column, keys) for column in own if (keys := _keys_in(column, len(rows)))]
    for name, item in held.items():
        group.columns += [Column(f"{name}[{by.name}]", item, rows, by) for by in _pointing_into(name, item, pointers)]
        if len(item) > length and isinstance(item, (np.ndarray, torch.Tensor)):
            yield from add_in_windows(group, name, item)
        elif isinstance(item, dict) and 0 in item and length - 1 in item:
            group.columns.append(Column(name, item, rows, Column(name, np.arange(length), rows)))
    yield group
    if depth < _DEEPEST:
        for wrapped in _wrapped_parts(inner, pointers, part, length):
            yield from groups_of(wrapped, depth + 1)


def _held_by(node: Any, name: str, depth: int, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The columns, inner datasets and short texts that an object leads to."""
    library = library_of(node)
    if id(node) in seen or depth > _DEEPEST or (depth and callable(node)) or is_trainer(node):
        return
    seen.add(id(node))
    if isinstance(node, (str, os.PathLike)) or (depth and _is_a_dataset(node)):
        yield name, node
    elif isinstance(node, (np.ndarray, torch.Tensor)):
        yield from _on_the_host(name, node)
    elif library == "pandas" and hasattr(node, "iloc"):
        yield from [(name, node)] if node.ndim == 1 else ((f"{name}[{key!r}]", one) for key, one in node.items())
    elif library == "pyarrow" and hasattr(node, "to_batches"):
        table = node.flatten()
        yield from (
            (f"{name}[{key!r}]", table[key]) for key in table.column_names if "binary" not in str(table[key].type)
        )
    elif library == "pyarrow":
        yield from [(name, node)] if hasattr(node, "null_count") else ()
    elif isinstance(node, (list, tuple, dict)) and isinstance(type(node).__getitem__, FunctionType):
        return  # reading it would run the user's code
    elif isinstance(node, (list, tuple, dict)) and len(node) > LONG:
        yield name, node
    elif isinstance(node, (list, tuple, dict)):
        for key, item in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _held_by(item, f"{name}[{key!r}]", depth + 1, seen)
    elif not (depth and hasattr(type(node), "train_dataloader")):  # a DataModule holds the other splits too
        for key, item in list(getattr(node, "__dict__", {}).items()):
            yield from _held_by(item, f"{name}.{key}", depth + 1, seen)


def _is_a_dataset(node: object) -> bool:
    """Hugging Face's is none of torch's, and has an index list of its own."""
    return isinstance(node, Dataset) or hasattr(type(node), "__getitems__")


def _on_the_host(name: str, array: Any) -> Iterator[tuple[str, Any]]:
    are_pixels = "uint8" in str(array.dtype) and array.ndim > 3
    if not array.ndim or are_pixels or getattr(array, "layout", torch.strided) is not torch.strided:
        return
    if getattr(array, "is_cpu", True):
        yield name, array.detach() if isinstance(array, torch.Tensor) else array
    elif not (array.is_floating_point() or array.is_meta) and array.numel() <= _LARGEST_FROM_A_DEVICE:
        yield name, array.cpu()


def _keys_in(column: Column, count: int) -> list[Any]:
    """A few of its entries, if they are whole numbers or texts that hardly repeat."""
    if getattr(column.held, "ndim", 1) != 1:
        return []
    keys: list[Any] = [None]
    with contextlib.suppress(Exception):  # the sweep of that column will say so
        keys = as_list(column.entries(np.unique(np.linspace(0, count - 1, _ENTRIES_TRIED).astype(np.int64))))
    are_keys = all(isinstance(key, (int, np.integer, str)) for key in keys)
    return keys if are_keys and len(set(keys)) == len(keys) else []


def _pointing_into(name: str, held: Any, pointers: list[tuple[Column, list[Any]]]) -> list[Column]:
    """The first column whose entries are keys or indices of this, and other ones than those of the samples."""
    for column, keys in pointers:
        if isinstance(held, dict):
            fits = sum(key in held for key in keys) > len(keys) / 2
        else:
            is_sibling = column.name.rpartition("[")[0] == name.rpartition("[")[0] != "" or column.name == name
            are_indices = not isinstance(keys[0], str) and min(keys) >= 0 and max(keys) < len(held)
            is_named_so = "ind" in column.name.lower() or "idx" in column.name.lower()
            fits = are_indices and not is_sibling and (len(held) != len(column.held) or is_named_so)
        if fits:
            return [column]
    return []


def add_in_windows(group: Group, name: str, array: Any) -> Iterator[Group]:
    """Add a long array as one row for each sample: from its window's start to the next. Yields a group for the rest."""
    count = len(group.dataset)
    stride = len(array) // count
    windows = array[: stride * count].reshape(count, stride, *array.shape[1:]) if stride > 1 else array[:count]
    group.columns.append(Column(name, windows, group.rows, is_in_windows=len(array) > count))
    rest, last = array[stride * count :], np.flatnonzero(as_indices(group.rows[-LONG:]) == count - 1)
    if 0 < math.prod(rest.shape) <= _LARGEST_REST and len(last):
        yield Group(None, take(group.outer[-LONG:], last[:1]), range(1), [Column(name, rest[None], range(1))])


def _gaps_in_an_index(columns: list[Column], group: Group) -> list[int]:
    """After rows are dropped or tables joined, `.loc[i]` and `series[i]` miss a row or find two."""
    indexes = {id(one.held.index): one.held.index for one in columns if library_of(one.held) == "pandas"}
    for index in indexes.values():
        is_plain = (getattr(index, "start", None), getattr(index, "step", None)) == (0, 1)
        if index.dtype.kind in "iu" and not is_plain:
            labels = np.asarray(index)
            times = np.bincount(labels[(labels >= 0) & (labels < len(labels))], minlength=len(labels))
            odd = np.flatnonzero(times[as_indices(group.rows)] != 1)
            return take(group.outer, np.r_[odd[:1], odd[-1:]]).tolist()
    return []


def _wrapped_parts(
    inner: dict[str, Any], pointers: list[tuple[Column, list[Any]]], part: Part, length: int
) -> Iterator[list[Part]]:
    """What a hand-written wrapper asks its datasets for: the same index, one from a list, or each in turn."""
    sized = {name: one for name, one in itertools.islice(inner.items(), _MOST_MEMBERS) if hasattr(one, "__len__")}
    starts = np.cumsum([0, *map(len, sized.values())])
    are_joined = len(sized) > 1 and starts[-1] == length
    for (name, dataset), start in zip(sized.items(), starts.tolist()):
        outer, rows = part.outer, part.inner
        if are_joined:
            own = np.flatnonzero((as_indices(rows) >= start) & (as_indices(rows) < start + len(dataset)))
            outer, rows = take(outer, own), take(rows, own) - start
        elif pointing := _pointing_into(name, dataset, pointers):
            rows = as_indices(as_list(pointing[0].entries(range(len(rows)))))
        elif len(dataset) < length:
            rows = as_indices(rows) % max(len(dataset), 1)
        yield [_seen_from_outside(one, rows, outer) for one in Layout(dataset).parts(rows)]


def _seen_from_outside(part: Part, rows: Indices, outer: Indices) -> Part:
    """`part.outer` is among `rows`, which the loader asks for as `outer`."""
    if len(part.outer) == len(rows) and np.array_equal(as_indices(part.outer[:LONG]), as_indices(rows[:LONG])):
        return replace(part, outer=outer)
    order = np.argsort(as_indices(rows), kind="stable")
    positions = order[np.searchsorted(as_indices(rows)[order], as_indices(part.outer))]
    return replace(part, outer=take(outer, positions))
