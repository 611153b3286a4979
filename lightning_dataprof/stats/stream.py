"""A stream has no random order to stop early in. It is read to its end or, with no length, until it stops drifting."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from typing import Any

import numpy as np

from ..observe.child import Lost
from .job import Estimate, Job
from .moments import Moments
from .reading import PlainReader, SampleError
from .result import unavailable
from .survey import caught, explain, makers

SHORTEST_READ = 100_000
_ELEMENTS_PER_CHUNK, _LARGEST_CHUNK = 2**22, 1000


def read_stream(job: Job) -> Estimate:
    reader, stream = PlainReader(job), job.loader.dataset
    items = functools.cache(lambda: makers(job.loader, None))  # started by whichever process reads

    def next_chunk(number: int) -> tuple[Any, ...]:
        with reader.reading(number):
            size = min(max(_ELEMENTS_PER_CHUNK // reader.elements, 1), _LARGEST_CHUNK) if number else 1
            rows, count = reader.rows(itertools.islice(items(), size))
        return rows and Moments.of(rows), count, reader.axis, reader.exhausted

    chunks = job.run(lambda number: caught(lambda: next_chunk(number)), range(sys.maxsize))
    length = len(stream) if hasattr(stream, "__len__") else None
    total = earlier = None
    samples, checkpoint = 0, SHORTEST_READ // 2
    with job.progress(length) as bar, contextlib.closing(chunks):
        for chunk in chunks:
            if isinstance(chunk, (Lost, SampleError)):
                raise explain(job, chunk)
            moments, count, axis, exhausted = chunk
            total, samples = total.merge(moments) if total and moments else total or moments, samples + count
            bar.update(count)
            if exhausted:
                break
            if total and samples >= max(checkpoint, (length or 0) + 1):
                if earlier and job.tolerance and _drift(earlier, total) <= job.tolerance:
                    return Estimate(total, samples, samples, None, axis)
                earlier, checkpoint = total, 2 * samples
            if samples > max(length or 0, job.max_samples):
                message = f"the stream has neither ended nor settled after {samples:,} samples"
                fix = "run compute_stats on a finite, shuffled part, or with a larger max_samples=; pin the result"
                raise unavailable(message, fix, job.place)
    if total is None:
        raise unavailable("the stream yields nothing", "check its source, or pin the values with stats=", job.place)
    return Estimate(total, samples, samples, 0.0, axis)


def _drift(earlier: Moments, now: Moments) -> float:
    std = np.where(now.var > 0, now.var**0.5, np.inf)
    return float((np.abs([earlier.mean - now.mean, earlier.var**0.5 - now.var**0.5]) / std).max())
