"""Rules for loader workers that repeat each other."""

from __future__ import annotations

import random
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ..findings import Finding, Severity
from ..pipeline.batches import fields, leaf_bytes
from ..pipeline.feeds import Feed
from ..pipeline.isolation import Lost, can_fork, isolated_map
from ..pipeline.objects import GENERATORS, generator_state, is_user_code, walk
from ..pipeline.values import as_array, digest

_WATCHED_BATCHES, _WATCHED_BYTES = 256, 64 * 2**20


def generator_copied(feed: Feed, seconds: float) -> Iterator[Finding]:
    """Act as two workers in turn, and see whether a generator of the dataset's own does the same in both."""
    if feed.workers < 2 or not feed.parts or not can_fork():
        return
    reseeded = [random, np.random, torch.default_generator] if feed.loader.worker_init_fn else []
    if not (generators := [*(node for node in walk(feed.dataset) if isinstance(node, GENERATORS)), *reseeded]):
        return

    def states_as(worker: int) -> list[tuple[Any, ...]]:
        states = []
        with feed.as_worker(worker):
            for _ in range(3):
                feed.dataset[int(feed.parts[0].outer[0])]
                states.append([generator_state(generator) for generator in generators])
        return list(zip(*states))

    both = [r for _, r in isolated_map(states_as, [0, 1], uses=(), workers=2, deadline=time.monotonic() + seconds)]
    if len(both) < 2 or isinstance(both[0], Lost) or isinstance(both[1], Lost):
        return
    for generator, first, second in zip(generators, both[0], both[1]):
        if first != second or first[1] == first[2]:
            continue
        if generator in reseeded:
            message = "worker_init_fn gives every worker the same seed, so they draw the same random numbers"
            fix = "seed from torch.initial_seed(), which differs by worker and epoch, or drop worker_init_fn"
            yield Finding("generator-copied", "warning", f"{feed.name} loader", message, fix)
        else:
            name, severity = _holder(feed.dataset, generator)
            message = f"{name} is copied into each of the {feed.workers} workers, so they draw the same random numbers"
            fix = "use torch's or NumPy's global functions, or reseed it in worker_init_fn from get_worker_info().seed"
            yield Finding("generator-copied", severity, f"{feed.name} data", message, fix)


def _holder(dataset: Any, generator: Any) -> tuple[str, Severity]:
    for node in walk(dataset):
        for name, item in getattr(node, "__dict__", {}).items():
            if item is generator:
                kind = node if isinstance(node, type) else type(node)
                code = getattr(kind.__init__, "__code__", None)  # type: ignore[misc]
                return f"the generator {kind.__name__}.{name}", "note" if code and not is_user_code(code) else "warning"
    return f"the dataset's random {type(generator).__name__}", "warning"


class StreamWatch:
    """Compares the first rows from each worker of a stream, as they flow. Workers take turns, batch by batch."""

    def __init__(self, feed: Feed) -> None:
        self.feed, self.done = feed, False
        self._workers_of: dict[int, list[int]] = {}
        self._batches = self._rows = self._bytes = self._across = self._within = 0

    def see(self, batch: Any) -> Finding | None:
        worker, workers = self._batches % self.feed.workers, self.feed.workers
        array = as_array(max(fields(batch).values(), key=leaf_bytes))
        self._batches += 1
        self._bytes += 0 if array is None else array.nbytes
        self.done = array is None or self._batches >= _WATCHED_BATCHES or (self._bytes > _WATCHED_BYTES and worker == 1)
        if array is None or not array.ndim:
            return None
        for row in array[:256] if self.feed.batched else [array]:
            earlier = self._workers_of.setdefault(digest(row), [])
            self._within += worker in earlier
            self._across += bool(earlier) and worker not in earlier
            self._rows += 1
            earlier.append(worker)
        # A stream that draws with replacement repeats itself within one worker as often as between two.
        if self._across >= 16 + 8 * workers * self._within and self._across > self._rows / 10:
            self.done = True
            message = f"each of the {workers} workers yields the same samples, so every epoch holds duplicates"
            fix = "shard in __iter__ with get_worker_info(), as in islice(rows, info.id, None, info.num_workers)"
            note = f"{self._across} of the first {self._rows} samples had already come from another worker"
            return Finding("stream-duplicated", "warning", f"{self.feed.name} data", message, fix, note)
        return None
