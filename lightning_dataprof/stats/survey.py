"""A first look at a split, on a few fixed samples: where its values are, and what reading them costs."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from ..checks.failures import unreadable_samples
from ..findings import DataProfError, Finding
from ..pipeline.datasets import Indices, take
from ..pipeline.failure import error_text, user_line
from ..pipeline.feeds import Feed
from ..pipeline.isolation import Lost, can_fork, heartbeat, in_child, isolated, portable
from ..pipeline.scan import PATIENCE, named, scan_indices
from .moments import Rows
from .normalize import pass_unfilled, tapped
from .reading import PlainReader, Request, SampleError
from .result import unavailable

Result = TypeVar("Result")
_SURVEYED = 8


@dataclass
class Survey:
    reader: PlainReader
    rows: Rows | None  # of the surveyed samples
    samples: int
    elements: int  # in one sample
    seconds: float  # for one sample
    forks: bool  # the dataset is known to work in a forked child


def surveyed(indices: Indices) -> np.ndarray:
    return take(indices, np.unique(np.linspace(0, len(indices) - 1, _SURVEYED).astype(np.int64)))


def makers(feed: Feed, indices: Any) -> Iterator[tuple[int, Callable[[], Any]]]:
    """For each index, a function that makes its sample. A stream is started afresh and gives its next item."""
    if feed.stream:
        stream = iter(feed.dataset)
        return ((number, stream.__next__) for number in itertools.count())
    getitem = feed.dataset.__getitem__
    return ((index, functools.partial(getitem, index)) for index in indices.tolist())


def caught(work: Callable[[], Result]) -> Result | SampleError:
    try:
        return work()
    except SampleError as failure:
        return SampleError(failure.index, portable(failure.error)) if in_child() else failure


def carefully(feed: Feed, uses: Any, work: Callable[[], Result], fork: bool) -> tuple[Result, bool]:
    """Do `work` in a child if asked to and if the dataset allows it; also say whether it was done there."""
    if fork and can_fork():
        result = isolated(lambda: caught(work), uses=uses, patience=PATIENCE)
        if not isinstance(result, (Lost, SampleError)):
            return result, True
        if isinstance(result, Lost) and (result.died or feed.stream):
            raise explain(feed, result)
        if isinstance(result, SampleError) and (feed.stream or feed.workers):
            raise explain(feed, result)
    if fork and feed.stream:
        message = "a stream can be read without using it up only in a forked child, which this platform lacks"
        raise unavailable(message, "compute the values once and pin them: AutoNormalize(stats=compute_stats(stream))")
    result = isolated(lambda: caught(work), uses=uses, fork=False)
    if isinstance(result, (Lost, SampleError)):
        raise explain(feed, result)
    return result, False


def survey(feed: Feed, indices: Indices, request: Request, visits: int, leave_out: bool, fork: bool) -> Survey:
    reader = PlainReader(feed, request, leave_out, visits_expected=visits)

    def look() -> tuple[Any, ...]:
        with reader.reading(0):
            chosen = surveyed(indices)
            began = time.perf_counter()
            rows, samples = reader.rows(makers(feed, chosen))
            seconds = (time.perf_counter() - began) / len(chosen)
        return rows, samples, reader.elements, seconds, (reader.axis, reader.channels, reader.path)

    (rows, samples, elements, seconds, settled), forked = carefully(feed, reader.uses, look, fork)
    reader.axis, reader.channels, reader.path = settled
    return Survey(reader, rows, samples, elements, seconds, forked)


def names_reached(feed: Feed, indices: Indices, request: Request) -> dict[str, int]:
    """The AutoNormalize names that training samples reach, in order, with how often one sample does."""
    reader = PlainReader(feed, replace(request, name=""), leave_out=False)

    def look() -> list[list[tuple[str, int, int, int]]]:
        found = []
        with reader.reading(0):
            chosen = np.concatenate([surveyed(indices), *(part.outer[:1] for part in feed.parts[:64])]).astype(np.int64)
            for index, make in itertools.islice(makers(feed, chosen), 2 if feed.stream else None):
                heartbeat(index)
                try:
                    found.append(
                        [(visit.name, visit.step, visit.source, visit.channels) for visit in reader.visits(make)]
                    )
                except StopIteration:
                    break
                except Exception as error:
                    raise SampleError(index, error) from error
        return found

    counts: dict[str, set[int]] = {}
    for visits in carefully(feed, reader.uses, look, fork=True)[0]:
        for name in dict.fromkeys(visit[0] for visit in visits):
            _, steps, sources, channels = zip(*(visit for visit in visits if visit[0] == name))
            if len(set(steps)) > 1 or len(set(channels)) > 1 or len(set(sources)) < len(sources):
                message = f"one sample passes AutoNormalize {name!r} twice: on different fields, or in one chain"
                raise unavailable(message, "remove one, or give each its own name=; for two views, share one instance")
            counts.setdefault(name, set()).add(len(steps))
    return {name: min(seen) if len(seen) == 1 and not feed.stream else 0 for name, seen in counts.items()}


def explain(feed: Feed, trouble: Lost | SampleError) -> DataProfError:
    """Name the sample that stopped a pass, in the words of the checks."""
    index = trouble.at if isinstance(trouble, Lost) else trouble.index
    sample = f"item {index}" if feed.stream or index is None else named(feed, index)
    place, fix = f"{feed.name} data" + (f", {sample}" if index is not None else ""), "mend or drop that sample"
    if feed.stream:
        fix = (
            "if it cannot be read twice or from a child process, pin the values: AutoNormalize(stats=Stats(mean, std))"
        )
    if isinstance(trouble, Lost):
        if trouble.died:
            return DataProfError(
                [Finding("sample-fails", "error", place, f"reading killed its process ({trouble.died})", fix)]
            )
        return DataProfError(
            [Finding("sample-hangs", "error", place, f"reading hangs for {trouble.seconds:.0f} s", fix)]
        )
    error = trouble.error
    if isinstance(error, DataProfError) and error.findings:
        return DataProfError([replace(error.findings[0], place=place)])
    if not feed.stream:
        with tapped(pass_unfilled), contextlib.suppress(Exception):
            scan = scan_indices(feed, [trouble.index], {trouble.index}, 1, time.monotonic() + PATIENCE)
            if findings := list(unreadable_samples(scan)):
                return DataProfError(findings)
    message = "reading for statistics fails" + (f" in {line}" if (line := user_line(error)) else "")
    return DataProfError([Finding("stats-unavailable", "error", place, message, fix, error_text(error), cause=error)])
