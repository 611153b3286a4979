"""The one entry to reading statistics, and `compute_stats` on top of it."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..findings import DataProfWarning, Finding
from ..pipeline.augmentations import find_augmentations
from ..pipeline.datasets import Indices
from ..pipeline.feeds import Feed
from .axes import Axis
from .indexed import IndexedPass
from .job import Estimate, Job
from .normalize import check_tolerance
from .result import Stats, unavailable
from .stream import read_stream
from .survey import NeedsAugmentations


def compute_stats(
    data: Any,
    tolerance: float = 0.01,
    *,
    field: int | str | None = None,
    channel_axis: Axis = "auto",
    nodata: float | None = None,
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
        max_samples: Give up on a stream with no length that has not ended or settled by then.
        workers: How many processes read; by default, one per core. The result does not depend on it.

    Raises:
        DataProfError: If a sample cannot be read or holds NaN, or the channel axis cannot be told.
    """
    check_tolerance(tolerance)
    feed = Feed.of(data)
    job = Job(feed, split_of(feed), None, 0, field, channel_axis, nodata, tolerance, max_samples)
    stats = estimate(replace(job, workers=workers, isolate=False)).stats()
    for finding in constant_channels(stats, "statistics"):
        warnings.warn(str(finding), DataProfWarning, stacklevel=2)
    return stats


def estimate(job: Job) -> Estimate:
    try:
        result = read_stream(job) if job.feed.stream else IndexedPass(job).estimate()
    except NeedsAugmentations:
        return estimate(replace(job, leave_out=False))
    left_out = find_augmentations(job.uses) if job.leave_out else []
    return replace(result, left_out=tuple(dict.fromkeys(type(step).__name__ for step in left_out)))


def split_of(feed: Feed) -> Indices:
    indices = range(1) if feed.stream else feed.whole_split()
    if indices is None:
        message = f"cannot tell which samples the {type(feed.sampler).__name__} can yield"
        fix = "pin the values: AutoNormalize(stats=compute_stats(Subset(dataset, train_indices)))"
        raise unavailable(message, fix, f"{feed.name} loader")
    if not len(indices):
        raise unavailable("the dataset is empty", "check the folder and the sizes of the split", f"{feed.name} data")
    return indices


def constant_channels(stats: Stats, place: str) -> Iterator[Finding]:
    if constant := [channel for channel, std in enumerate(stats.std) if std == 0]:
        message = f"channel {', '.join(map(str, constant[:8]))} is constant, with a std of zero; it is only centred"
        yield Finding("zero-std", "warning", place, message, "drop it, or check why it is empty", subject=place)
