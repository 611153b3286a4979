"""A sample is blamed only if the run would fail on it too. Reading ahead differs from the run in three ways.

It is done in a fork, after other reads, and out of order.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator

from ..findings import DataProfError
from . import venue
from .child import Ending, Lost, heartbeat
from .datasets import as_indices
from .failure import Failure
from .loader import Loader, Venue
from .reader import SampleReader
from .sample import Sample
from .scan import Scan

_REREADING_SECONDS, _REPLAYING_SECONDS = 10.0, 2.0
_PLAIN_MISTAKES = (LookupError, TypeError, AttributeError, NameError, ValueError, ArithmeticError, FileNotFoundError)


def doubtful_failures(scan: Scan) -> Iterator[tuple[list[Sample], Lost]]:
    """Each group of samples that failed in one way and must not be blamed, with the reason."""
    groups: dict[object, list[Sample]] = {}
    for sample in scan.samples:
        if sample.failure or (sample.lost and sample.lost.ending is Ending.CRASHED):
            groups.setdefault(sample.failure and sample.failure.kind, []).append(sample)
    for samples in groups.values():
        if doubt := _doubt(scan, samples[0], min(sample.index for sample in samples)):
            yield samples, doubt


def _doubt(scan: Scan, sample: Sample, lowest: int) -> Lost | None:
    loader, failure = scan.loader, sample.failure
    text = failure.text if failure else "it crashes"
    may_be_the_fork = loader.venue is Venue.SEALED and not (loader.forks_workers or is_plain_mistake(failure))
    if may_be_the_fork and not _datasets_of(loader, [sample]) & _datasets_of(loader, scan.good):
        return Lost(Ending.STRANDED, text)
    if failure is not None and not _is_in_the_data(failure):
        if (loader.in_order or loader.assumed) and _needs_its_order(scan, lowest):
            return Lost(Ending.OUT_OF_ORDER, text)
        if loader.grows and isinstance(failure.error, (LookupError, TypeError, AttributeError)):
            return Lost(Ending.TOO_EARLY, text)
    if sample is not scan.samples[0] and not loader.may_write and not _fails_by_itself(loader, sample.index):
        return Lost(Ending.USED_UP, text)
    return None


def is_plain_mistake(failure: Failure | None) -> bool:
    """One that a fork has never been known to cause."""
    if failure is None:
        return False
    return _is_in_the_data(failure) or isinstance(failure.error, (*_PLAIN_MISTAKES, DataProfError))


def _is_in_the_data(failure: Failure) -> bool:
    """A file would not decode, or a transform refused a sample that the dataset did give."""
    step = failure.step
    return failure.in_decoder or (step is not None and bool(failure.accepts or step.library in ("torchvision", "PIL")))


def _datasets_of(loader: Loader, samples: list[Sample]) -> set[int]:
    parts = loader.layout.parts(as_indices([sample.index for sample in samples]))
    return {id(part.dataset) for part in parts if len(part.outer)}


def _fails_by_itself(loader: Loader, index: int) -> bool:
    fresh = venue.afresh(loader)
    read = functools.partial(SampleReader(fresh, set()), index)
    again = venue.run_once(fresh, read, deadline=time.monotonic() + _REREADING_SECONDS)
    return again.ending is Ending.CRASHED if isinstance(again, Lost) else again.failure is not None


def _needs_its_order(scan: Scan, index: int) -> bool:
    """Whether the sample works once those before it have been read, as with a dataset that loads a shard at a time."""
    loader, until = venue.afresh(scan.loader), time.monotonic() + _REPLAYING_SECONDS

    def replay() -> bool | None:
        with loader.as_worker():
            for earlier in map(int, loader.reachable if loader.reachable is not None else ()):
                heartbeat(earlier)
                try:
                    loader.dataset[earlier]
                except Exception:
                    return False
                if earlier == index:
                    return True
                if time.monotonic() > until:
                    break
        return None

    if isinstance(works := venue.run_once(loader, replay, deadline=until + _REPLAYING_SECONDS), bool):
        return works
    # It is too far in to come to. A dataset that needs its order fails on nearly any sample that is read alone.
    others = [sample.index for sample in scan.good if sample.index][-2:]
    return not others or any(_fails_by_itself(scan.loader, other) for other in others)
