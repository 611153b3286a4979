"""What one loader will deliver, told without advancing it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import numbers
import socket
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data._utils import worker

from .datasets import Indices, Layout, Part, as_indices, inherits
from .isolation import Lost, can_fork, heartbeat, in_child, isolated
from .objects import replaced, reseed, walk

_QUICK_SECONDS, _QUICK_DRAWS, _MOST_PASSES = 0.2, 200_000, 200


@dataclass
class Feed:
    """One loader of a split. Anything that cannot be read by index is a stream, and is only watched."""

    split: str
    loader: Any
    name: str = ""
    number: int = 0  # among the loaders of its split
    most_batches: float = math.inf  # how many of an epoch the run will ask for
    reshuffled: bool = False  # the Trainer will put a shuffling sampler in
    unfinished: bool = False  # a hook may yet change the dataset
    assumed: bool = False  # we were given a dataset and made the loader up

    def __post_init__(self) -> None:
        loader = self.loader
        self.name = self.name or self.split
        self.is_loader = isinstance(loader, data.DataLoader)
        self.plain = inherits(loader, data.DataLoader, "__iter__")  # a subclass may skip or mend samples
        self.dataset = loader.dataset if self.is_loader else loader
        self.batched = self.is_loader and loader.batch_sampler is not None
        size = getattr(loader, "batch_size", None) or getattr(getattr(loader, "batch_sampler", 0), "batch_size", None)
        self.batch_size: int | None = size if isinstance(size, int) else None
        self.workers: int = loader.num_workers if self.is_loader else 0
        self.collate = loader.collate_fn if self.is_loader else None
        self.own_collate = self.batched and self.collate is not data.default_collate
        self.stream = not self.is_loader or isinstance(self.dataset, data.IterableDataset)
        self.regular = self.batched and inherits(loader.batch_sampler, data.BatchSampler, "__iter__")
        self.sampler = None
        if not self.stream:
            self.sampler = loader.batch_sampler.sampler if self.regular else loader.batch_sampler
            self.sampler = loader.sampler if self.sampler is None else self.sampler
        self.drop_last = self.regular and loader.batch_sampler.drop_last
        self.layout = Layout(self.dataset)

    @classmethod
    def of(cls, source: Any, split: str = "train") -> Feed:
        """A feed for a loader, or for a bare dataset, list or array."""
        source = source.to_numpy() if hasattr(source, "iloc") else source  # a DataFrame is indexed by column
        indexed = hasattr(source, "__getitem__") and hasattr(source, "__len__")
        if not indexed or isinstance(source, (data.DataLoader, data.IterableDataset)):
            if not isinstance(source, Iterable):
                raise TypeError(f"expected a dataset or a loader, got {type(source).__name__}")
            return cls(split, source)
        return cls(split, data.DataLoader(source, batch_size=2), reshuffled=True, assumed=True)

    @property
    def uses(self) -> tuple[Any, ...]:
        return (self.dataset, self.collate, self.sampler)

    @functools.cached_property
    def forkable(self) -> bool:
        """A child's sockets are cut, and a dataset might take that for missing data."""
        return can_fork() and not any(isinstance(node, socket.socket) for node in walk(self.uses))

    @functools.cached_property
    def known_indices(self) -> Indices | None:
        """The split, where the sampler's type tells it."""
        return None if self.stream else _known_indices(self.sampler, nested=self.batched and not self.regular)

    @property
    def in_order(self) -> bool:
        fixed = inherits(self.sampler, data.SequentialSampler, "__iter__") or isinstance(self.sampler, Sequence)
        return fixed and self.regular and not self.reshuffled

    @functools.cached_property
    def drawn_batches(self) -> list[list[int]] | None:
        """The first batches of one epoch, from a copy of the sampler."""

        def draw() -> list[list[int]] | None:
            stop, batches, count = time.monotonic() + _QUICK_SECONDS, [], 0
            for batch in self._one_pass():
                if not all(isinstance(index, numbers.Integral) for index in batch):
                    return None
                batches.append([int(index) for index in batch])
                count += len(batch)
                if count >= _QUICK_DRAWS or len(batches) >= self.most_batches or time.monotonic() > stop:
                    break
            return batches

        return self._from_sampler(draw, deadline=time.monotonic() + 10 * _QUICK_SECONDS)

    @functools.cached_property
    def reachable(self) -> Indices | None:
        """Indices that this run can ask for: all of them if the sampler is known, else those of one epoch."""
        indices = self.known_indices
        if indices is None:
            batches = None if self.stream else self.drawn_batches
            return None if batches is None else np.unique(as_indices(list(itertools.chain(*batches))))
        if self.in_order and self.batch_size:
            batches_read = len(indices) // self.batch_size if self.drop_last else len(indices)
            return indices[: int(min(batches_read, self.most_batches)) * self.batch_size]
        return indices

    @functools.cached_property
    def parts(self) -> list[Part]:
        return [] if self.reachable is None else self.layout.parts(self.reachable)

    def whole_split(self) -> Indices | None:
        """Every index that the sampler can yield, or None if that cannot be told."""
        if self.known_indices is not None or self.stream:
            known = self.known_indices
            return np.unique(known) if isinstance(known, np.ndarray) else known
        return self._from_sampler(self._draw_until_settled)

    def _draw_until_settled(self) -> np.ndarray | None:
        length, seen, stale = len(self.dataset), set[int](), 0
        endless = not hasattr(self.sampler, "__len__") or len(self.sampler) > 10_000 * length  # type: ignore[arg-type]
        for epoch in range(_MOST_PASSES):
            reseed(epoch)
            for sampler in (self.sampler, getattr(self.sampler, "sampler", None)):
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)  # type: ignore[union-attr]
            before = len(seen)
            last_new = 0
            for draw, index in enumerate(itertools.chain.from_iterable(self._one_pass())):
                if not isinstance(index, numbers.Integral):
                    return None
                if index not in seen:
                    seen.add(int(index))
                    last_new = draw
                heartbeat(draw)
                if len(seen) == length or (endless and draw > 2 * last_new + 20 * length):
                    break
            stale = stale + 1 if len(seen) == before else 0
            if len(seen) == length or stale >= max(2, epoch // 2 + 1):
                return as_indices(sorted(seen))
        return None

    def _one_pass(self) -> Iterator[list[Any]]:
        batches = self.loader.batch_sampler if self.batched else ([index] for index in self.loader.sampler)
        return (batch.tolist() if isinstance(batch, torch.Tensor) else list(batch) for batch in batches)

    def _from_sampler(self, draw: Any, **options: Any) -> Any:
        if isinstance(self.sampler, Iterator) and not can_fork():
            return None  # drawing would use it up
        with contextlib.suppress(Exception):  # the run itself will show what is wrong with the sampler
            result = isolated(draw, uses=self.uses, **options)
            return None if isinstance(result, Lost) else result
        return None

    def batch_with(self, index: int, others: Iterable[int]) -> list[int] | None:
        """A batch that the run can meet this sample in: with `others` if it shuffles, else the sample's real batch."""
        if not self.batched:
            return [index]
        size = self.batch_size or 1
        if self.in_order and self.reachable is not None:
            start = int(np.flatnonzero(as_indices(self.reachable) == index)[0]) // size * size
            return [int(member) for member in self.reachable[start : start + size]]
        if self.regular and self.known_indices is not None:
            return [index, *itertools.islice((other for other in others if other != index), size - 1)]
        return next((batch for batch in self.drawn_batches or () if index in batch), None)

    def fetch(self, indices: Sequence[int]) -> Any:
        """One batch, as the loader makes it."""
        samples = []
        if self.batched and hasattr(self.dataset, "__getitems__"):
            return self.loader.collate_fn(self.dataset.__getitems__(list(indices)))
        for index in indices:
            heartbeat(index)
            reseed(index)
            samples.append(self.dataset[index])
        return self.loader.collate_fn(samples if self.batched else samples[0])

    @contextlib.contextmanager
    def as_worker(self, number: int = 0) -> Iterator[None]:
        """Look like one of the loader's workers to the dataset, which may depend on that."""
        if not self.workers:
            yield
            return
        seed = 1000 + number
        info = worker.WorkerInfo(id=number, num_workers=self.workers, seed=seed, dataset=self.dataset)
        with replaced(worker, "_worker_info", info):
            if in_child() and not vars(self).get("_initialized"):  # in the run's own process it could do anything
                self._initialized = True
                reseed(seed)
                if self.loader.worker_init_fn is not None:
                    self.loader.worker_init_fn(number)
            yield


def _known_indices(sampler: Any, nested: bool = False) -> Indices | None:
    if isinstance(sampler, (list, tuple, range, np.ndarray, torch.Tensor)):
        entries: Any = sampler
        flat = list(itertools.chain.from_iterable(entries)) if nested else entries
        whole = len(flat) == 0 or (np.ndim(flat[0]) == 0 and np.asarray(flat[0]).dtype.kind in "iu")
        return as_indices(flat) if whole else None
    if any(inherits(sampler, base, "__iter__") for base in (data.SequentialSampler, data.RandomSampler)):
        return range(len(sampler.data_source))
    if inherits(sampler, data.SubsetRandomSampler, "__iter__"):
        return _known_indices(sampler.indices)
    if inherits(sampler, data.WeightedRandomSampler, "__iter__"):
        return np.flatnonzero(sampler.weights.cpu().numpy() > 0)
    if inherits(sampler, data.DistributedSampler, "__iter__"):
        return range(len(sampler.dataset))
    return None
