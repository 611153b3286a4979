"""Sees through Subset and ConcatDataset."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

Indices = range | np.ndarray


@dataclass(frozen=True)
class Part:
    """Those of some indices that lead to one underlying dataset."""

    dataset: Any
    outer: Indices  # as the loader asks for them
    inner: Indices  # as `dataset` is asked
    member: str  # such as "datasets[1]" inside a ConcatDataset, else ""


def inherits(thing: Any, base: type, *methods: str) -> bool:
    """Whether these methods are still the very ones of `base`, so that we know what they do."""
    own = getattr(thing, "__dict__", {})
    return isinstance(thing, base) and all(
        name not in own and getattr(type(thing), name, None) is getattr(base, name, None) for name in methods
    )


def has_own_getitems(dataset: Any) -> bool:
    """Whether a loader goes through a `__getitems__` that may do other things than `__getitem__`."""
    while inherits(dataset, Subset, "__getitem__", "__getitems__"):
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


def as_indices(indices: Any) -> np.ndarray:
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step)
    return np.asarray(indices.cpu() if isinstance(indices, torch.Tensor) else indices, dtype=np.int64)


def take(indices: Indices, positions: Indices) -> np.ndarray:
    chosen = as_indices(positions)
    return indices.start + indices.step * chosen if isinstance(indices, range) else indices[chosen]


def shuffled(length: int, positions: Indices, seed: int = 0) -> np.ndarray:
    """Some positions of a random permutation of `range(length)`, without holding it: a Feistel network."""
    bits = np.uint64(max(2, ((length - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << bits) - np.uint64(1)
    keys = np.random.SeedSequence(seed).generate_state(6, np.uint64)
    result = as_indices(positions).astype(np.uint64)
    pending = np.arange(len(result))
    while len(pending):  # values past the end are enciphered again
        left, right = result[pending] >> bits, result[pending] & mask
        for key in keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        result[pending] = (left << bits) | right
        pending = pending[result[pending] >= length]
    return result.astype(np.int64)


class Layout:
    """Maps a dataset's indices to the datasets underneath."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._subsets: dict[int, Indices] = {}

    def parts(self, indices: Indices) -> list[Part]:
        return list(self._parts(Part(self.dataset, indices, indices, "")))

    def _parts(self, part: Part) -> Iterator[Part]:
        dataset, outer, inner = part.dataset, part.outer, part.inner
        if inherits(dataset, Subset, "__getitem__", "__getitems__"):
            if id(dataset) not in self._subsets:
                chosen = dataset.indices
                self._subsets[id(dataset)] = chosen if isinstance(chosen, range) else as_indices(chosen)
            yield from self._parts(Part(dataset.dataset, outer, take(self._subsets[id(dataset)], inner), part.member))
        elif inherits(dataset, ConcatDataset, "__getitem__"):
            outer, inner = as_indices(outer), as_indices(inner) % max(len(dataset), 1)
            order = np.argsort(inner, kind="stable")
            starts = [0, *dataset.cumulative_sizes]
            bounds = np.searchsorted(inner[order], starts)
            for number in np.flatnonzero(np.diff(bounds)):
                own = order[bounds[number] : bounds[number + 1]]
                member = f"{part.member}.datasets[{number}]".lstrip(".")
                yield from self._parts(Part(dataset.datasets[number], outer[own], inner[own] - starts[number], member))
        else:
            yield part
