"""A first look at a split, on a few fixed samples: where its values are, and what reading them costs."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..findings import DataProfError, Finding, Log
from ..observe.ahead import read_one
from ..observe.child import Ending, Lost, in_child, portable
from ..observe.datasets import Indices, take
from ..observe.libraries import find_augmentations
from ..observe.loader import Venue
from ..observe.messages import comes_from_forking
from ..observe.scan import FailedSample, unread
from ..observe.stack import user_line
from ..observe.venue import afresh, is_obstacle
from ..rules import judge
from ..words import error_text
from .axes import MOST_COMPARED
from .fallbacks import rule_out_our_doing
from .job import Job, NeedsAugmentations, Obstructed
from .moments import Rows
from .normalize import pass_unfilled, tapped
from .reading import EVERY_NAME, PlainReader, SampleError, makers
from .result import unavailable

Result = TypeVar("Result")
_SURVEYED, _SURVEYED_OF_A_STREAM, _PARTS_SURVEYED = 8, 2, 64


@dataclass
class Survey:
    reader: PlainReader
    rows: Rows | None  # of the surveyed samples
    seconds: float  # for one sample


def surveyed(indices: Indices, count: int = _SURVEYED) -> np.ndarray:
    return take(indices, np.unique(np.linspace(0, len(indices) - 1, count).astype(np.int64)))


def caught(work: Callable[[], Result]) -> Result | SampleError:
    try:
        return work()
    except SampleError as failure:
        return SampleError(failure.index, portable(failure.error)) if in_child() else failure


def _once(job: Job, work: Callable[[], Result]) -> Result:
    (result,) = job.run(caught, [work])
    if isinstance(result, (Lost, SampleError)):
        raise explain(job, result)
    return result


def survey(job: Job) -> Survey:
    reader, marks = PlainReader(job), []

    def timed(items: Iterator[Any]) -> Iterator[Any]:
        marks.append(time.perf_counter())
        for item in items:
            yield item
            marks.append(time.perf_counter())

    def look() -> tuple[Any, ...]:
        chosen = surveyed(job.indices)
        others = np.setdiff1d(surveyed(job.indices, MOST_COMPARED), chosen)
        with reader.reading(0):
            items = timed(makers(job.loader, chosen))
            first = reader.first_items(itertools.chain(items, makers(job.loader, others)))
            rows, _ = reader.rows(items, first[: len(chosen)])
        seconds = statistics.median(b - a for a, b in itertools.pairwise(marks))
        return rows, seconds, reader.take_swallowed(), reader.learned

    rows, seconds, swallowed, learned = _once(job, look)
    vars(reader).update(learned)
    rule_out_our_doing(job, swallowed)
    return Survey(reader, rows, seconds)


class _Seen(NamedTuple):
    """A `Visit`, without its values."""

    name: str
    step: int
    chained: bool
    channels: int


def names_reached(job: Job) -> dict[str, int]:
    """The AutoNormalize names that samples reach, in order, with how often one sample does; 0 if that varies.

    Outside a sealed child a read ends at the first unfilled one, so ask again once that is filled.
    """
    job = replace(job, loader=afresh(job.loader), name=EVERY_NAME, augmented=True)
    reader, loader = PlainReader(job), job.loader
    firsts = [] if loader.stream else [part.outer[:1] for part in loader.layout.parts(job.indices)[:_PARTS_SURVEYED]]
    chosen = np.concatenate([surveyed(job.indices), *firsts])

    def look() -> list[list[_Seen]]:
        with reader.reading(0):
            items = itertools.islice(makers(loader, chosen), _SURVEYED_OF_A_STREAM if loader.stream else None)
            samples = (reader.attempt(reader.visits, index, make) for index, make in items)
            return [[_Seen(v.name, v.step, v.chained, v.channels) for v in visits] for visits in samples]

    counts: dict[str, set[int]] = {}
    for visits in _once(job, look):
        for name in dict.fromkeys(visit.name for visit in visits):
            own = [visit for visit in visits if visit.name == name]
            on_other_fields = len({visit.step for visit in own}) > 1 or len({visit.channels for visit in own}) > 1
            if on_other_fields or (not loader.stream and any(visit.chained for visit in own)):
                message = f"one sample passes AutoNormalize {name!r} twice: on different fields, or in one chain"
                raise unavailable(message, "remove one, or give each its own name=; for two views, share one instance")
            counts.setdefault(name, set()).add(len(own))
    return {name: min(seen) if len(seen) == 1 and not loader.stream else 0 for name, seen in counts.items()}


def explain(job: Job, trouble: Lost | SampleError) -> Exception:
    """What to raise for the trouble that stopped a pass: a finding that names the sample, if that is to blame."""
    loader, index = job.loader, trouble.at if isinstance(trouble, Lost) else trouble.index
    place = str(loader.place().at(None if index is None else unread(loader, index)))
    if isinstance(trouble, Lost):
        return _explain_lost(job, trouble, place)
    error = trouble.error
    if isinstance(error, DataProfError) and error.findings:
        return DataProfError([replace(error.findings[0], place=place)])
    if loader.venue is not Venue.COPY and comes_from_forking(error):
        return Obstructed(Lost(Ending.STRANDED, error_text(error)), loader.number)
    if not loader.stream:
        with tapped(pass_unfilled):
            scan = read_one(afresh(loader), trouble.index)
        if scan.obstacle is not None and not scan.obstacle.unnormalized:
            return Obstructed(scan.obstacle, loader.number)
        if findings := judge((record for record in scan.records() if isinstance(record, FailedSample)), Log()):
            return DataProfError(findings)
    if job.leave_out and find_augmentations(job.uses):
        return NeedsAugmentations()
    message = "reading for statistics fails" + (f" in {line}" if (line := user_line(error)) else "")
    fix = "mend or drop that sample, or pin the values: AutoNormalize(stats=Stats(mean, std))"
    return DataProfError([Finding("stats-unavailable", "error", place, message, fix, error_text(error), cause=error)])


def _explain_lost(job: Job, lost: Lost, place: str) -> Exception:
    if is_obstacle(lost):
        return Obstructed(lost, job.loader.number)
    if lost.ending is Ending.SIGNALLED:
        message = f"the process that read for statistics was ended from outside ({lost.detail})"
        return unavailable(message, "see whether memory ran out, or pin the values with stats=", job.place)
    if lost.ending is Ending.CRASHED:
        code, what = "sample-fails", f"killed its process ({lost.detail})"
    else:
        code, what = "sample-hangs", f"hangs for {lost.seconds:.0f} s"
    return DataProfError([Finding(code, "error", place, f"reading this sample {what}", "mend or drop that sample")])
