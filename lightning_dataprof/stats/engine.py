"""Reads a split in fixed chunks and merges them in a fixed order, so that no result depends on who read what."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ..findings import DataProfError, DataProfWarning, Finding
from ..pipeline.datasets import Indices, as_indices, shuffled, take
from ..pipeline.feeds import Feed
from ..pipeline.isolation import Lost, can_fork, isolated, isolated_map
from ..pipeline.machine import ALONE, Ranks
from . import cache
from .axes import Axis
from .moments import Moments, Rows, error_bound, merged, spread_sums
from .normalize import check_tolerance
from .reading import PlainReader, Request, SampleError
from .result import Stats, unavailable
from .shortcuts import ArrayShortcut, FolderShortcut, Shortcut, find_shortcut, in_memory
from .survey import Survey, caught, explain, makers, survey, surveyed

READ_WHOLE = 10_000  # a split up to this size is read whole, and a larger one at least this far
_STREAM_CHECKPOINT = 100_000
_WORTH_A_FORK = 0.1  # seconds
_AGREEMENT = 3e-5
_CHUNKS_PER_ROUND = 16  # that each rank reads between two exchanges


@dataclass
class Estimate:
    moments: Moments
    samples: int
    population: int  # that the samples stand for
    error: float | None
    axis: int | None = None
    left_out: tuple[str, ...] = ()

    @classmethod
    def combine(cls, parts: list[Estimate]) -> Estimate:
        """Of several loaders, or of ranks that each hold data of their own."""
        if len(parts) == 1:
            return parts[0]
        if len({len(part.moments.mean) for part in parts}) > 1:
            raise unavailable(
                "one AutoNormalize name is given different numbers of channels", "give each its own name="
            )
        moments = merged(part.moments.weighted(part.population / part.samples) for part in parts)
        errors = [part.error for part in parts]
        left_out = tuple(dict.fromkeys(name for part in parts for name in part.left_out))
        samples, population = sum(part.samples for part in parts), sum(part.population for part in parts)
        return cls(moments, samples, population, None if None in errors else max(errors), parts[0].axis, left_out)  # type: ignore[type-var]

    def stats(self) -> Stats:
        if empty := np.flatnonzero(self.moments.weight == 0).tolist():
            raise unavailable(
                f"channel {empty[0]} holds nothing but the no-data value", "drop that channel", "statistics"
            )
        details = {"samples": self.samples, "error": self.error, "left_out": self.left_out, "channel_axis": self.axis}
        return Stats.from_moments(self.moments, exact=self.error == 0, **details)


def compute_stats(
    data: Any,
    tolerance: float = 0.01,
    *,
    field: int | str | None = None,
    channel_axis: Axis = "auto",
    nodata: float | None = None,
    seed: int = 0,
    max_samples: int = 1_000_000,
    workers: int | None = None,
) -> Stats:
    """Per-channel mean and std of a dataset, a loader's split, an array of samples, or a stream.

    Known random augmentations are left out; any other step runs, seeded. PIL images count as ``ToTensor`` scales them.

    Args:
        data: What to read. A loader's sampler says which samples.
        tolerance: Stop once mean and std are known to this many stds, at 99% confidence. 0 reads everything.
        field: A position or key in the sample; nested keys are joined by dots. By default, the first array or image.
        channel_axis: The axis of one sample that holds its channels. None pools all values; "auto" infers it.
        nodata: A value to leave out, such as -9999 or NaN.
        seed: For the order of reading and for random steps.
        max_samples: Give up on a stream with no length that has not ended or settled by then.
        workers: How many processes read; by default, one per core. The result does not depend on it.

    Raises:
        DataProfError: If a sample cannot be read or holds NaN, or the channel axis cannot be told.
    """
    check_tolerance(tolerance)
    feed = Feed.of(data)
    request = Request(None, field, channel_axis, nodata, tolerance, seed, max_samples)
    stats = Pass(feed, split_of(feed), request, workers=workers, isolate=False).estimate().stats()
    for finding in constant_channels(stats, "statistics"):
        warnings.warn(str(finding), DataProfWarning, stacklevel=2)
    return stats


def constant_channels(stats: Stats, place: str) -> Iterator[Finding]:
    if constant := [channel for channel, std in enumerate(stats.std) if std == 0]:
        message = f"channel {', '.join(map(str, constant[:8]))} is constant, with a std of zero; it is only centred"
        yield Finding(
            "zero-std", "warning", place, message, "drop the channel, or check why it is empty", subject=place
        )


def split_of(feed: Feed) -> Indices:
    indices = range(1) if feed.stream else feed.whole_split()
    if indices is None:
        message = f"cannot tell which samples the {type(feed.sampler).__name__} can yield"
        fix = "pin the values: AutoNormalize(stats=compute_stats(Subset(dataset, train_indices)))"
        raise unavailable(message, fix, f"{feed.name} loader")
    if not len(indices):
        raise unavailable("the dataset is empty", "check the folder and the sizes of the split", f"{feed.name} data")
    return indices


@dataclass
class Pass:
    """One reading of one feed for one request."""

    feed: Feed
    indices: Indices
    request: Request
    visits: int = 0
    ranks: Ranks = ALONE  # that hold this very split, and share the work
    workers: int | None = None
    isolate: bool = True  # the run's own process must not touch the dataset
    leave_out: bool = True

    def estimate(self) -> Estimate:
        try:
            estimate, reader = self._stream() if self.feed.stream else self._indexed()
        except DataProfError as error:
            unexplained = [(finding.code, bool(finding.cause)) for finding in error.findings] == [
                ("stats-unavailable", True)
            ]
            if not (unexplained and self.leave_out) or self.feed.stream:
                raise
            return replace(self, leave_out=False).estimate()  # a later step may need the size that a random crop gives
        left_out = tuple(dict.fromkeys(type(step).__name__ for step in reader.augmentations))
        return replace(estimate, axis=reader.axis, left_out=left_out)

    def _indexed(self) -> tuple[Estimate, PlainReader]:
        look = survey(self.feed, self.indices, self.request, self.visits, self.leave_out, self.isolate)
        if look.rows is None:
            raise unavailable(
                "the samples read are all None", "leave them out of the dataset", f"{self.feed.name} data"
            )
        leaves = [part.dataset for part in self.feed.layout.parts(self.indices)]
        self._reader, self._pivot = look.reader, Moments.of(look.rows).mean
        self._shortcuts = self._confirmed_shortcuts(look, leaves)
        self._sampling = (
            self.request.tolerance > 0 and len(self.indices) > READ_WHOLE and not all(map(in_memory, leaves))
        )
        self._arrays = all(isinstance(self._shortcuts.get(id(leaf)), ArrayShortcut) for leaf in leaves)
        if self._sampling:  # a pooled row would hide how samples differ
            self._shortcuts = {key: path for key, path in self._shortcuts.items() if isinstance(path, FolderShortcut)}
        if self._arrays:
            packed = all(path.array.dtype == np.uint8 for path in self._shortcuts.values())  # type: ignore[union-attr]
            self._size = max(1, (2**22 if packed and self.request.nodata is None else 2**18) // look.elements)
        else:
            self._size = min(max(2**20 // look.elements, 8), 256 if self._sampling else 1024)
        key = self._cache_key(leaves)
        cached = self.ranks.gather(self._from_cache(key))
        estimate = cached[0] if None not in cached else self._read(look)
        assert estimate is not None
        if key and None in cached:
            with contextlib.suppress(OSError):
                moments = [column.tolist() for column in astuple(estimate.moments)]
                files = self._files_digest(estimate.samples)
                cache.store(
                    key, {"moments": moments, "samples": estimate.samples, "error": estimate.error, "files": files}
                )
        return estimate, look.reader

    def _confirmed_shortcuts(self, look: Survey, leaves: list[Any]) -> dict[int, Shortcut]:
        with contextlib.suppress(Exception):  # a shortcut only ever saves time
            self._shortcuts = {id(leaf): path for leaf in leaves if (path := find_shortcut(leaf, look.reader))}
            if self._shortcuts and look.rows is not None:
                plain, fast = Moments.of(look.rows), Moments.of(self._rows(surveyed(self.indices), 0)[0])
                scale = _AGREEMENT * np.maximum(np.abs(plain.hi), np.abs(plain.lo)).clip(max=1 + plain.var**0.5)
                if (np.abs([plain.mean - fast.mean, plain.var**0.5 - fast.var**0.5]) <= scale).all():
                    return self._shortcuts
        return {}

    def _order(self, positions: range) -> np.ndarray:
        order = shuffled(len(self.indices), positions, self.request.seed) if self._sampling else positions
        return take(self.indices, order)

    def _rows(self, chosen: np.ndarray, seed: int) -> tuple[Any, int]:
        reader = self._reader
        if not self._shortcuts:
            with reader.reading(seed):
                return reader.rows(makers(self.feed, chosen))
        found = []
        for part in self.feed.layout.parts(chosen):
            inner, outer, path = as_indices(part.inner), as_indices(part.outer), self._shortcuts.get(id(part.dataset))
            with np.errstate(all="ignore") if isinstance(path, ArrayShortcut) else reader.reading(seed):
                rows = path.rows(inner, outer) if path else reader.rows(makers(self.feed, outer))[0]
            found += [rows] if rows else []
        return (Rows.join(found) if found else None), len(chosen)

    def _chunk(self, number: int) -> tuple[Moments | None, np.ndarray | float, int]:
        start = number * self._size
        rows, samples = self._rows(self._order(range(start, min(start + self._size, len(self.indices)))), number)
        if rows is None:
            return None, 0.0, 0
        return Moments.of(rows), spread_sums(rows, self._pivot) if self._sampling else 0.0, samples

    def _own_chunks(self, look: Survey, numbers: range) -> Iterator[Any]:
        workers = self.ranks.cores if self.workers is None else self.workers

        def work(number: int) -> Any:
            return caught(lambda: self._chunk(number))

        if self._arrays:  # NumPy lets go of the GIL, and none of the user's code runs
            with ThreadPoolExecutor(max(workers, 1)) as pool:
                for start in range(0, len(numbers), 64):
                    yield from pool.map(work, numbers[start : start + 64])
            return
        fork = look.forks
        if not self.isolate and workers > 1 and can_fork() and look.seconds * len(self.indices) > _WORTH_A_FORK:
            first = surveyed(self.indices)[:1]
            trial = isolated(lambda: caught(lambda: self._rows(first, 0)), uses=(), patience=2 + 20 * look.seconds)
            fork = not isinstance(trial, (Lost, SampleError))
        uses, patience = look.reader.uses, 60 + 20 * look.seconds
        for _, result in isolated_map(work, numbers, uses=uses, workers=workers, fork=fork, patience=patience):
            yield result

    def _all_chunks(self, look: Survey) -> Iterator[Any]:
        count, ranks = math.ceil(len(self.indices) / self._size), self.ranks
        with contextlib.closing(self._own_chunks(look, range(ranks.rank, count, ranks.size))) as own:  # type: ignore[type-var]
            if ranks.size == 1:
                yield from own
            for _ in range(0, count if ranks.size > 1 else 0, _CHUNKS_PER_ROUND * ranks.size):
                everyone = ranks.gather(list(itertools.islice(own, _CHUNKS_PER_ROUND)))
                yield from filter(None, itertools.chain.from_iterable(itertools.zip_longest(*everyone)))

    def _read(self, look: Survey) -> Estimate:
        total, population = None, len(self.indices)
        sums: Any = 0.0
        samples = position = 0
        with self._progress(population) as bar, contextlib.closing(self._all_chunks(look)) as chunks:  # type: ignore[type-var]
            for chunk in chunks:
                if isinstance(chunk, (Lost, SampleError)):
                    raise explain(self.feed, chunk)
                moments, chunk_sums, count = chunk
                total = total.merge(moments) if total and moments else total or moments
                sums, samples, position = sums + chunk_sums, samples + count, min(position + self._size, population)
                bar.update(count)
                if self._sampling and samples >= READ_WHOLE and position < population:
                    assert total is not None
                    error = error_bound(total, sums, self._pivot, unread=1 - position / population)
                    if error <= self.request.tolerance and total.weight.min() > 0:
                        return Estimate(total, samples, population, max(error, 1e-12))
        assert total is not None
        return Estimate(total, samples, samples, 0.0)

    def _progress(self, total: int | None) -> tqdm[Any]:
        hidden = True if self.ranks.rank else None  # None: shown on a terminal only
        return tqdm(desc="Statistics", total=total, unit=" samples", delay=1, leave=False, disable=hidden)

    def _stream(self) -> tuple[Estimate, PlainReader]:
        """A stream has no random order to stop early in. It is read to its end, or until it has stopped drifting."""
        request, feed = self.request, self.feed
        reader, items = PlainReader(feed, request, self.leave_out), []

        def next_chunk(number: int) -> Any:
            with reader.reading(number):
                items[:] = items or [makers(feed, None)]
                size = min(max(2**22 // reader.elements, 1), 1000) if number else 1
                rows, count = reader.rows(itertools.islice(items[0], size))
            return rows and Moments.of(rows), count, reader.axis

        fork = self.isolate or not isinstance(feed.dataset, Iterator)
        chunks = isolated_map(lambda n: caught(lambda: next_chunk(n)), range(2**62), uses=reader.uses, fork=fork)
        total, earlier, samples, checkpoint = None, None, 0, _STREAM_CHECKPOINT // 2
        sized = hasattr(feed.dataset, "__len__")
        with self._progress(None) as bar, contextlib.closing(chunks):  # type: ignore[type-var]
            for _, chunk in chunks:
                if isinstance(chunk, (Lost, SampleError)):
                    raise explain(feed, chunk)
                moments, count, reader.axis = chunk
                if not count:
                    break
                total, samples = total.merge(moments) if total else moments, samples + count
                bar.update(count)
                if samples >= checkpoint and not sized:
                    if earlier and request.tolerance and _drift(earlier, total) <= request.tolerance:
                        return Estimate(total, samples, samples, None), reader
                    earlier, checkpoint = total, 2 * checkpoint
                if samples >= (max(len(feed.dataset), request.max_samples) + 1 if sized else request.max_samples):
                    message = f"the stream has neither ended nor settled after {samples:,} samples"
                    fix = "call compute_stats on a finite, shuffled part of it, or with a larger max_samples=, and pin the result"
                    raise unavailable(message, fix, f"{feed.name} data")
        if total is None:
            fix = "if it feeds on a queue or a pipe, pin the values: AutoNormalize(stats=Stats(mean, std))"
            raise unavailable("the stream yields nothing when read from a child process", fix, f"{feed.name} data")
        return Estimate(total, samples, samples, 0.0), reader

    def _cache_key(self, leaves: list[Any]) -> str:
        """Empty unless every line of code involved is known, for only then can a key cover all that matters."""
        paths = [self._shortcuts.get(id(leaf)) for leaf in leaves]
        if not all(isinstance(path, FolderShortcut) for path in paths):
            return ""
        chains = [
            (p.dataset.loader.__name__, p.chain.geometry, np.r_[p.chain.gain, p.chain.offset].tolist()) for p in paths
        ]  # type: ignore[union-attr]
        options = (self._sampling and (self.request.tolerance, self.request.seed), os.getcwd())
        return cache.digest([options, chains, *map(cache.digest, self._files(as_indices(self.indices)))])

    def _files(self, chosen: np.ndarray) -> Iterator[Iterator[str]]:
        for part in self.feed.layout.parts(chosen):
            yield (str(part.dataset.samples[position][0]) for position in as_indices(part.inner).tolist())

    def _files_digest(self, samples: int) -> str:
        """Of the files that were read; an edit to another cannot change the result."""
        return cache.files_digest(itertools.chain.from_iterable(self._files(self._order(range(samples)))))

    def _from_cache(self, key: str) -> Estimate | None:
        with contextlib.suppress(OSError):
            if key and (entry := cache.load(key)) and entry["files"] == self._files_digest(entry["samples"]):
                moments = Moments(*map(np.array, entry["moments"]))
                return Estimate(moments, entry["samples"], len(self.indices), entry["error"])
        return None


def _drift(earlier: Moments, now: Moments) -> float:
    std = np.where(now.var > 0, now.var**0.5, np.inf)
    return float((np.abs([earlier.mean - now.mean, earlier.var**0.5 - now.var**0.5]) / std).max())
