"""The one entry to reading statistics, and `compute_stats` on top of it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from ..findings import DataProfWarning, Log
from ..observe import samplers, venue
from ..observe.child import Lost
from ..observe.datasets import Indices
from ..observe.libraries import find_augmentations, is_torchvisions_alone
from ..observe.loader import Loader, Venue
from ..rules import judge
from ..rules.statistics import Computed
from .axes import Axis
from .indexed import IndexedPass
from .job import STREAM_LIMIT, Estimate, Job, NeedsAugmentations, Obstructed
from .normalize import check_tolerance, find_normalizers, has_unfilled
from .result import Stats, unavailable
from .shortcuts import in_memory
from .stream import read_stream
from .survey import names_reached

Result = TypeVar("Result")
_PIN = "pin the values: AutoNormalize(stats=Stats(mean, std))"


def compute_stats(
    data: Any,
    tolerance: float = 0.01,
    *,
    field: int | str | None = None,
    channel_axis: Axis = "auto",
    nodata: float | None = None,
    max_samples: int = STREAM_LIMIT,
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
        max_samples: Where to stop a stream with no length. Its values are then kept only if they hold still.
        workers: How many processes read; by default, one per core. The result does not depend on it.

    Raises:
        DataProfError: If a sample cannot be read or holds NaN, or the channel axis cannot be told.
    """
    check_tolerance(tolerance)
    loader = Loader.of(data)
    settings: Any = {"field": field, "channel_axis": channel_axis, "nodata": nodata, "tolerance": tolerance}
    job = Job(loader, max_samples=max_samples, trusted=True, workers=workers, **settings)
    stats = in_any_venue(job, lambda job: estimate(_up_to_an_unfilled_step(job))).stats()
    for finding in judge([Computed("statistics", stats.std, stats.exact)], Log()):
        warnings.warn(str(finding), DataProfWarning, stacklevel=2)
    return stats


def estimate(job: Job) -> Estimate:
    try:
        result = read_stream(job) if job.loader.stream else IndexedPass(job).estimate()
    except NeedsAugmentations:
        return estimate(replace(job, augmented=True))
    left_out = find_augmentations(job.uses) if job.leave_out else []
    return replace(result, left_out=tuple(dict.fromkeys(type(step).__name__ for step in left_out)))


def split_of(loader: Loader) -> Indices:
    indices = range(1) if loader.stream else samplers.whole_split(loader)
    if isinstance(indices, Lost) and venue.is_obstacle(indices):
        raise Obstructed(indices, loader.number)
    if indices is None or isinstance(indices, Lost):
        message = f"cannot tell which samples the {type(loader.sampler).__name__} can yield"
        fix = "give the training samples as a dataset: fill_stats(Subset(dataset, indices)), or compute_stats of that"
        raise unavailable(message, fix, str(loader.place("loader")))
    if not len(indices):
        raise unavailable("the dataset is empty", "check the folder and the sizes of the split", str(loader.place()))
    return indices


def _up_to_an_unfilled_step(job: Job) -> Job:
    """Where a dataset could keep what an unfilled AutoNormalize passes on, what reaches that step is measured."""
    ends_there = job.keeps_samples or job.loader.venue is not Venue.SEALED
    if not ends_there or job.loader.stream or not has_unfilled(job.uses):
        return job
    unfilled = {step.name for step in find_normalizers(job.uses) if step.stats is None}
    name = next((name for name in names_reached(job) if name in unfilled), None)
    if name is not None and job.field is not None:
        raise _refused(job, "field= would have to be read past an AutoNormalize that has no statistics")
    return job if name is None else replace(job, name=name, visits=1)


def in_any_venue(job: Job, work: Callable[[Job], Result]) -> Result:
    """Do the work on the loader's split, in the first venue that is not in its way."""
    job = in_first_venue(job)
    while True:
        try:
            return work(replace(job, indices=split_of(job.loader)))
        except Obstructed as obstruction:
            job = in_next_venue(job, obstruction.obstacle)


def in_first_venue(job: Job) -> Job:
    loader = job.loader
    if _runs_none_of_the_users_code(job) or _is_given_to_be_used_up(job):
        return replace(job, loader=replace(loader, venue=Venue.COPY, may_write=loader.stream))  # and needs no copy
    try:
        return replace(job, loader=venue.first_venue(loader))
    except venue.Unreadable as refusal:
        raise _refused(job, str(refusal)) from refusal


def in_next_venue(job: Job, obstacle: Lost) -> Job:
    """Raises `DataProfError` if there is none in which reading would do no harm."""
    if obstacle.unnormalized and not (job.keeps_samples or job.loader.stream):
        return replace(job, keeps_samples=True)  # each read then ends at the AutoNormalize
    if obstacle.effect and job.loader.stream and not job.trusted:
        raise _refused(job, f"{obstacle.detail}, so reading the stream could use it up")
    try:
        return replace(job, loader=venue.next_venue(job.loader, obstacle))
    except venue.Unreadable as refusal:
        raise _refused(job, str(refusal)) from refusal


def _refused(job: Job, reason: str) -> Exception:
    fix = _PIN if job.name or not job.trusted else "read a copy of the data that reading does not change"
    if job.loader.stream and not job.trusted:
        fix = f"if reading it twice does no harm, call fill_stats(stream) before the run; or {_PIN}"
    return unavailable(f"the data is not read for statistics: {reason}", fix, job.place)


def _runs_none_of_the_users_code(job: Job) -> bool:
    """Arrays in memory, behind torchvision's own steps. Forking would cost more than reading them."""
    loader = job.loader
    if loader.known_indices is None or job.downstream or type(loader.source) is not DataLoader:
        return False
    leaves = [part.dataset for part in loader.layout.parts(loader.known_indices)]
    return all(map(in_memory, leaves)) and is_torchvisions_alone(loader.uses) and not loader.source.worker_init_fn


def _is_given_to_be_used_up(job: Job) -> bool:
    """An iterator that is passed to `compute_stats`, as to `sum`."""
    return job.trusted and isinstance(job.loader.source, Iterator)
