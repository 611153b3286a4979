"""A first look at a split, on a few fixed samples: where its values are, and what reading them costs."""

from __future__ import annotations

import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from ..checks.failures import unreadable_samples
from ..findings import DataProfError, Finding
from ..pipeline.augmentations import find_augmentations
from ..pipeline.datasets import Indices, take
from ..pipeline.failure import error_text, user_line
from ..pipeline.feeds import Feed
from ..pipeline.isolation import Lost, in_child, isolated, portable
from ..pipeline.scan import PATIENCE, named, scan_indices
from .job import Job
from .moments import Rows
from .normalize import pass_unfilled, tapped
from .reading import EVERY_NAME, PlainReader, SampleError
from .result import unavailable

Result = TypeVar("Result")
_SURVEYED = 8


class NeedsAugmentations(Exception):
    """A sample fails only with them switched off: a later step may need the size that a random crop gives."""


@dataclass
class Survey:
    reader: PlainReader
    rows: Rows | None  # of the surveyed samples
    seconds: float  # for one sample
    forks: bool  # the dataset is known to work in a forked child


def surveyed(indices: Indices) -> np.ndarray:
    return take(indices, np.unique(np.linspace(0, len(indices) - 1, _SURVEYED).astype(np.int64)))


def makers(feed: Feed, indices: Any) -> Iterator[tuple[int, Callable[[], Any]]]:
    """For each index, a function that makes its sample. A stream is started afresh and gives its next item."""
    if feed.stream:
        items = (item for item in itertools.chain(feed.dataset))  # so that a failure to start is one of the first item
        return zip(itertools.count(), itertools.repeat(items.__next__))
    getitem = feed.dataset.__getitem__
    return ((index, functools.partial(getitem, index)) for index in indices.tolist())


def caught(work: Callable[[], Result]) -> Result | SampleError:
    try:
        return work()
    except SampleError as failure:
        return SampleError(failure.index, portable(failure.error)) if in_child() else failure


def _carefully(job: Job, work: Callable[[], Result]) -> tuple[Result, bool]:
    """Do `work` in a child if the job asks for that and the dataset allows it; also say whether it was done there."""
    feed = job.feed
    if job.isolate and feed.forkable:
        result = isolated(lambda: caught(work), uses=job.uses, patience=60)
        if not isinstance(result, (Lost, SampleError)):
            return result, True
        if feed.stream or (isinstance(result, Lost) and (result.died or result.at != job.indices[0])):
            raise explain(job, result)
    elif job.isolate and feed.stream:
        message = "a stream can be read without using it up only in a forked child: on Linux, and if it holds no socket"
        raise unavailable(message, "compute the values once and pin them: AutoNormalize(stats=compute_stats(stream))")
    result = isolated(lambda: caught(work), uses=job.uses, fork=False)
    if isinstance(result, (Lost, SampleError)):
        raise explain(job, result)
    return result, False


def survey(job: Job) -> Survey:
    reader, chosen = PlainReader(job), surveyed(job.indices)

    marks = []

    def timed(items: Iterator[Any]) -> Iterator[Any]:
        marks.append(time.perf_counter())
        for item in items:
            yield item
            marks.append(time.perf_counter())

    def look() -> tuple[Any, ...]:
        marks.clear()
        with reader.reading(0):
            rows, _ = reader.rows(timed(makers(job.feed, chosen)))
        seconds = statistics.median(b - a for a, b in itertools.pairwise(marks))
        return rows, seconds, reader.axis, reader.channels, reader.elements, reader.path

    (rows, seconds, reader.axis, reader.channels, reader.elements, reader.path), forked = _carefully(job, look)
    return Survey(reader, rows, seconds, forked)


def names_reached(job: Job) -> dict[str, int]:
    """The AutoNormalize names that training samples reach, in order, with how often one sample does."""
    job = replace(job, name=EVERY_NAME, leave_out=False)
    reader, feed = PlainReader(job), job.feed
    firsts = [part.outer[:1] for part in feed.layout.parts(job.indices)[:64]] if not feed.stream else []
    chosen = np.concatenate([surveyed(job.indices), *firsts])

    def look() -> list[list[tuple[str, int, int, int]]]:
        found = []
        with reader.reading(0):
            for index, make in itertools.islice(makers(feed, chosen), 2 if feed.stream else None):
                visits = reader.attempt(reader.visits, index, make)
                found.append([(visit.name, visit.step, visit.chained, visit.channels) for visit in visits])
        return found

    counts: dict[str, set[int]] = {}
    for visits in _carefully(job, look)[0]:
        for name in dict.fromkeys(visit[0] for visit in visits):
            _, steps, sources, channels = zip(*(visit for visit in visits if visit[0] == name))
            again = len(set(channels)) > 1 or (not feed.stream and any(sources))
            if len(set(steps)) > 1 or again:
                message = f"one sample passes AutoNormalize {name!r} twice: on different fields, or in one chain"
                raise unavailable(message, "remove one, or give each its own name=; for two views, share one instance")
            counts.setdefault(name, set()).add(len(steps))
    return {name: min(seen) if len(seen) == 1 and not feed.stream else 0 for name, seen in counts.items()}


def explain(job: Job, trouble: Lost | SampleError) -> Exception:
    """Name the sample that stopped a pass, in the words of the checks."""
    feed, index = job.feed, trouble.at if isinstance(trouble, Lost) else trouble.index
    place = job.place + ("" if index is None else f", item {index}" if feed.stream else f", {named(feed, index)}")
    fix = "mend or drop that sample"
    if feed.stream:
        fix = "if it cannot be read twice or from a child process, pin them: AutoNormalize(stats=Stats(mean, std))"
    if isinstance(trouble, Lost):
        what = f"killed its process ({trouble.died})" if trouble.died else f"hangs for {trouble.seconds:.0f} s"
        code = "sample-fails" if trouble.died else "sample-hangs"
        return DataProfError([Finding(code, "error", place, f"reading this sample {what}", fix)])
    error = trouble.error
    if isinstance(error, DataProfError) and error.findings:
        return DataProfError([replace(error.findings[0], place=place)])
    if not feed.stream:
        with tapped(pass_unfilled), contextlib.suppress(Exception):
            scan = scan_indices(feed, [trouble.index], {trouble.index}, 1, time.monotonic() + PATIENCE)
            if findings := list(unreadable_samples(scan)):
                return DataProfError(findings)
    if job.leave_out and find_augmentations(job.uses):
        return NeedsAugmentations()
    message = "reading for statistics fails" + (f" in {line}" if (line := user_line(error)) else "")
    return DataProfError([Finding("stats-unavailable", "error", place, message, fix, error_text(error), cause=error)])
