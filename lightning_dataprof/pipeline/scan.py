"""Reads as much of one feed as time allows."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from tqdm.auto import tqdm

from .batches import Path, field_name
from .datasets import file_list, path_in, shuffled, take
from .failure import Failure, error_text, user_line
from .feeds import Feed
from .isolation import Lost, isolated, isolated_map, portable
from .machine import ALONE, Ranks
from .samples import Reader, Sample
from .suspects import suspects
from .trace import Step
from .values import Value, main_field

MOST_KEPT = 10_000  # past this many samples, only notable ones are kept
PATIENCE = 10.0  # seconds for one sample, where no deadline comes first
_DETAILED, _MOST_LOST, _MOST_FAILURES = 12, 3, 50


@dataclass
class BadBatch:
    indices: list[int]
    failure: Failure


@dataclass
class Scan:
    feed: Feed
    samples: list[Sample] = field(default_factory=list)
    read: int = 0
    given_up: bool = False
    bad_batch: BadBatch | None = None  # a batch of readable samples that the run can meet and cannot collate
    sure: bool = True  # a failure here is certain to be one in the run

    @functools.cached_property
    def good(self) -> list[Sample]:
        return [sample for sample in self.samples if sample.fields]

    @functools.cached_property
    def traced(self) -> list[Sample]:
        return [sample for sample in self.good if sample.detailed]

    @functools.cached_property
    def typical(self) -> list[Sample]:
        """The samples that have the commonest structure, shapes and dtypes."""
        kinds = [_kind(sample) for sample in self.good]
        commonest = Counter(kinds).most_common(1)
        return [sample for sample, kind in zip(self.good, kinds) if kind == commonest[0][0]]

    @functools.cached_property
    def main(self) -> Path | None:
        return main_field(self.typical[0].fields) if self.typical else None

    def column(self, path: Path | None, samples: Iterable[Sample] | None = None) -> list[Value]:
        return [sample.fields[path] for sample in (self.good if samples is None else samples) if path in sample.fields]

    @functools.cached_property
    def steps(self) -> list[list[tuple[Sample, Step]]]:
        """Each step of the pipeline, with its calls on the samples that were traced in detail."""
        calls: defaultdict[object, list[tuple[Sample, Step]]] = defaultdict(list)
        for sample in self.traced:
            turn: Counter[object] = Counter()
            for step in sample.steps:
                key = (step.owner, step.name, step.position, step.mean)
                calls[key, turn[key]].append((sample, step))
                turn[key] += 1
        return list(calls.values())

    def place(self, sample: Sample | None = None, step: Step | None = None) -> str:
        return ", ".join(str(part) for part in (f"{self.feed.name} data", sample, step) if part is not None)

    def name(self, path: Path) -> str:
        """A field as the step would reach it, with its likely role."""
        fields = self.typical[0].fields if self.typical else {}
        second = len(fields) == 2 and path == (1,) and self.main == (0,)
        role = "the input " if path == self.main and len(fields) > 1 else "the target " if second else ""
        return role + field_name(path)

    def sample(self, index: int) -> Sample:
        """The record of a sample, or one with just its file if it was not read."""
        return next((sample for sample in self.samples if sample.index == index), None) or named(self.feed, index)


def _kind(sample: Sample) -> tuple[object, ...]:
    return tuple((path, value.kind, value.shape, value.dtype) for path, value in sample.fields.items())


def named(feed: Feed, index: int) -> Sample:
    with contextlib.suppress(LookupError):
        (part,) = feed.layout.parts(np.array([index]))
        if (files := file_list(part.dataset)) is not None:
            return Sample(index, file=path_in(files[part.inner[0]]) or "")
    return Sample(index)


def scan_feed(feed: Feed, seconds: float = math.inf, ranks: Ranks = ALONE) -> Scan:
    """Read this rank's share of the feed for at most `seconds`; with no limit, read all of it."""
    indices, began = feed.reachable, time.monotonic()
    if indices is None or not len(indices):
        return Scan(feed)
    everything = math.isinf(seconds)
    spread = take(indices, shuffled(len(indices), range(len(indices) if everything else min(len(indices), MOST_KEPT))))
    first = [int(indices[0]), *spread[: _DETAILED - 1].tolist()]
    if 1 < len(feed.parts) <= 16:
        first += [int(index) for part in feed.parts for index in part.outer[:3]]
    nominated = []
    if not everything and len(indices) > 64:
        found = isolated(lambda: suspects(feed.parts, began + seconds / 4), uses=(), deadline=began + seconds / 2)
        nominated = [] if isinstance(found, Lost) else found
    plan = list(dict.fromkeys([*first[:4], int(indices[-1]), *nominated, *first, *spread.tolist()]))
    workers = ranks.cores if everything else min(ranks.cores, 4, len(plan) // 64 + 1)
    mine = plan[ranks.rank :: ranks.size]
    return scan_indices(feed, mine, {*first, *mine[:4]}, workers, began + seconds)


def scan_indices(feed: Feed, plan: Sequence[int], detailed: set[int], workers: int, deadline: float) -> Scan:
    scan = _read(feed, plan, detailed, workers, deadline, fork=feed.forkable)
    failed = sorted((sample for sample in scan.samples if sample.failure), key=lambda sample: sample.index)
    # Some datasets cannot work in a child: they hold a connection, or tensors on a GPU.
    if failed and feed.forkable and (not feed.workers or not scan.good):
        (again,) = _read(feed, [failed[0].index], set(), 1, math.inf, fork=False).samples
        if again.failure is None:
            scan = _read(feed, plan, detailed, 1, max(deadline, time.monotonic() + 0.3), fork=False)
        elif not feed.workers:
            failed[0].failure = again.failure  # with its real traceback
    scan.sure = (
        feed.plain and not feed.unfinished and (feed.forkable or not (feed.workers and feed.loader.worker_init_fn))
    )
    _confirm_collation(scan, max(deadline, time.monotonic() + 0.5))
    return scan


def scan_batch(feed: Feed, indices: list[int], deadline: float) -> Scan:
    """Read and collate the samples of a batch that has failed in the run."""
    scan = scan_indices(feed, indices, set(indices[:2]), 1, deadline)
    if len(scan.good) == len(indices):
        scan.bad_batch = _first_bad_batch(feed, [indices], deadline)
    return scan


def _read(feed: Feed, plan: Sequence[int], detailed: set[int], workers: int, deadline: float, fork: bool) -> Scan:
    scan, lost, failures = Scan(feed), 0, 0
    everything = math.isinf(deadline)
    reader = Reader(feed, detailed)
    results = isolated_map(
        reader, plan, uses=feed.uses, workers=workers, fork=fork, deadline=deadline, patience=PATIENCE
    )
    bar = tqdm(
        desc=f"Checking {feed.name}", total=len(plan), delay=1, leave=False, disable=None if everything else True
    )
    with contextlib.closing(results), bar:
        for index, result in results:
            sample = named(feed, index) if isinstance(result, Lost) or (result.notable and not result.file) else None
            if isinstance(result, Lost):
                assert sample is not None
                sample.lost, lost = result, lost + 1
            else:
                result.file = result.file or (sample.file if sample else "")
                sample, scan.read = result, scan.read + 1
            if len(scan.samples) < MOST_KEPT or sample.notable or sample.lost:
                scan.samples.append(sample)
            failures += sample.failure is not None
            bar.update()
            if lost >= _MOST_LOST or (failures >= _MOST_FAILURES and (not everything or failures == scan.read)):
                scan.given_up = True
                break
    return scan


def _confirm_collation(scan: Scan, deadline: float) -> None:
    """Put a suspect in a batch that the run can really meet, and collate that with the user's own function."""
    feed, odd = scan.feed, [sample for sample in scan.good if sample.uncollatable]
    stacked = feed.plain and feed.batched and not feed.own_collate
    if not odd and not (stacked and feed.batch_size != 1 and len(scan.typical) < len(scan.good)):
        return
    typical = {sample.index for sample in scan.typical}
    others = sorted((sample.index for sample in scan.good), key=lambda index: index not in typical)
    rare = [sample.index for sample in scan.good if sample.index not in typical]
    wanted = dict.fromkeys([*rare[:8], *(sample.index for sample in odd[:8])])
    batches = [batch for index in wanted if (batch := feed.batch_with(index, others))]
    if stacked and feed.regular and not feed.in_order:  # any two samples can meet, and two are enough
        batches = [batch[:2] for batch in batches]
    unreadable = {sample.index for sample in scan.samples if not sample.fields}
    scan.bad_batch = _first_bad_batch(feed, list(itertools.filterfalse(unreadable.intersection, batches)), deadline)


def _first_bad_batch(feed: Feed, batches: list[list[int]], deadline: float) -> BadBatch | None:
    def search() -> BadBatch | None:
        for batch in batches:
            try:
                with feed.as_worker():
                    feed.fetch(batch)
            except Exception as error:
                return BadBatch(batch, Failure(portable(error), error_text(error), user_line(error)))
        return None

    result = isolated(search, uses=feed.uses, fork=feed.forkable, deadline=deadline)
    return None if isinstance(result, Lost) else result
