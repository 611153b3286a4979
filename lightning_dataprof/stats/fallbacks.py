"""A dataset that catches an exception may give zeros, or another sample. That counts only if the run would get it too.

Our reads differ from the run's in that they pass an unfilled AutoNormalize, leave augmentations out, go in another
order, and are made in another process. So the sample is read again with each difference taken away in turn.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..observe import venue
from ..observe.child import Ending, Lost
from ..observe.datasets import as_indices
from ..observe.fallbacks import Swallowed
from ..observe.libraries import find_augmentations
from ..observe.loader import Venue
from .job import Job, NeedsAugmentations, Obstructed
from .reading import PlainReader, SampleError, makers
from .result import unavailable

_REPLAYING_SECONDS = 2.0


def rule_out_our_doing(job: Job, swallowed: Mapping[Swallowed, int]) -> None:
    """Raises what makes the caller read in another way, if an exception came only from how the sample was read."""
    loader = job.loader
    for one, index in swallowed.items():
        cause = f"the dataset catches {one.text}"
        if one.unnormalized:
            raise Obstructed(Lost(Ending.STRANDED, cause, unnormalized=True), loader.number)
        alone = np.array([index])
        if not _comes_again(job, one, alone):  # as when a read is tried again, or a cache is filled
            continue
        as_in_the_run = replace(job, augmented=True)
        if job.leave_out and find_augmentations(job.uses) and not _comes_again(as_in_the_run, one, alone):
            raise NeedsAugmentations
        if _needs_its_order(as_in_the_run, one, index):
            raise Obstructed(Lost(Ending.OUT_OF_ORDER, cause), loader.number)
        if _needs_this_process(as_in_the_run, one, alone):
            raise Obstructed(Lost(Ending.STRANDED, cause), loader.number)
        if _may_need_a_worker(as_in_the_run, one, alone):
            message = f"{cause} and gives a blank sample, which it may not do in the loader's own workers"
            raise unavailable(message, "make it work with num_workers=0 too, or pin the values with stats=", job.place)


def _read_again(job: Job, indices: np.ndarray) -> tuple[dict[Swallowed, int], list[np.ndarray]] | None:
    """What is swallowed in the last of these samples, and its values. None if it is not reached."""
    job = replace(job, loader=venue.afresh(job.loader))
    reader, until = PlainReader(job), time.monotonic() + _REPLAYING_SECONDS

    def read(_: object) -> tuple[dict[Swallowed, int], list[np.ndarray]] | None:
        count = int(indices[-1]) + 1 if job.loader.stream else len(indices)
        arrays = []
        with reader.reading(0):
            for index, make in itertools.islice(makers(job.loader, indices), count):
                if time.monotonic() > until and count > 1:
                    return None
                reader.take_swallowed()
                try:
                    arrays = reader.attempt(reader.arrays, index, make)
                except SampleError:
                    return None
        return reader.take_swallowed(), arrays

    (result,) = job.run(read, [None])
    return None if isinstance(result, Lost) else result


def _comes_again(job: Job, one: Swallowed, indices: np.ndarray) -> bool:
    """Or there is no telling."""
    again = _read_again(job, indices)
    return again is None or one in again[0]


def _needs_its_order(job: Job, one: Swallowed, index: int) -> bool:
    """As with a dataset that loads a shard when it comes to that shard's first sample."""
    if job.loader.stream or job.loader.may_write or not (job.loader.in_order or job.loader.assumed):
        return False
    order = as_indices(job.indices)
    up_to_it = order[: np.flatnonzero(order == index)[0] + 1]
    return len(up_to_it) > 1 and not _comes_again(job, one, up_to_it)


def _needs_this_process(job: Job, one: Swallowed, indices: np.ndarray) -> bool:
    if job.loader.venue is Venue.COPY or job.loader.forks_workers:
        return False
    try:
        here = venue.next_venue(job.loader, Lost(Ending.STRANDED))
    except venue.Unreadable:
        return not one.about_a_file
    return not _comes_again(replace(job, loader=here), one, indices)


def _may_need_a_worker(job: Job, one: Swallowed, indices: np.ndarray) -> bool:
    """`worker_init_fn` is not called in this process, and a stream is never read as one worker's share."""
    loader = job.loader
    if one.about_a_file or not (loader.workers and (loader.stream or loader.venue is Venue.COPY)):
        return False
    again = _read_again(job, indices)
    return again is not None and any(array.size > 1 and np.ptp(array) == 0 for array in again[1])
