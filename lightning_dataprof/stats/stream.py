"""A stream has no random order to stop early in. It is read to its end, or to a limit if it has no length."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import sys
from typing import Any

import numpy as np

from ..observe.child import Lost
from ..observe.fallbacks import Swallowed
from .drift import STRETCH, Stretches
from .fallbacks import rule_out_our_doing
from .job import Estimate, Job
from .moments import Moments
from .reading import PlainReader, SampleError, makers
from .result import unavailable
from .survey import caught, explain

_ELEMENTS_PER_CHUNK = 2**22


def read_stream(job: Job) -> Estimate:
    reader, stream = PlainReader(job), job.loader.dataset
    reader.may_pool = True
    items = functools.cache(lambda: makers(job.loader, None))  # started by whichever process reads
    length = operator.length_hint(stream) or None
    limit = max(length or 0, job.max_samples)

    def next_chunk(number: int) -> tuple[Any, ...]:
        with reader.reading(number):
            first = [] if number else reader.first_items(itertools.islice(items(), limit))
            size = min(_ELEMENTS_PER_CHUNK // reader.elements, STRETCH, limit // 2) // reader.samples_in_an_item
            rows, count = reader.rows(itertools.islice(items(), max(size - len(first), 1)), first)
        return rows and Moments.of(rows), count, reader.take_swallowed(), reader.axis, reader.shape, reader.exhausted

    chunks = job.run(lambda number: caught(lambda: next_chunk(number)), range(sys.maxsize))
    total = first_half = stretches = None
    samples = 0
    swallowed: dict[Swallowed, int] = {}
    with job.progress(length) as bar, contextlib.closing(chunks):
        for chunk in chunks:
            if isinstance(chunk, (Lost, SampleError)):
                raise explain(job, chunk)
            moments, count, in_chunk, axis, shape, exhausted = chunk
            if moments:
                total, samples = total.merge(moments) if total else moments, samples + count
                stretch = Stretches.of(moments, shape)
                stretches = stretches.merge(stretch) if stretches else stretch
            first_half = total if first_half is None or samples <= limit // 2 else first_half
            swallowed = in_chunk | swallowed
            bar.update(count)
            if exhausted or total is None or samples > limit:
                break
    rule_out_our_doing(job, swallowed)
    if total is None or first_half is None:
        raise unavailable("the stream yields nothing", "check its source, or pin the values with stats=", job.place)
    if not exhausted and (not job.tolerance or _drift(first_half, total) > job.tolerance):
        message = f"the stream has neither ended nor settled after {limit:,} samples"
        fix = "shuffle it, or pin the values: AutoNormalize(stats=compute_stats(stream, max_samples=...))"
        raise unavailable(message, "shuffle it, or raise max_samples=" if job.name is None else fix, job.place)
    return Estimate(total, samples, samples, 0.0 if exhausted else None, axis, stretches=stretches)


def _drift(earlier: Moments, now: Moments) -> float:
    std = np.where(now.var > 0, now.var**0.5, np.inf)
    return float((np.abs([earlier.mean - now.mean, earlier.var**0.5 - now.var**0.5]) / std).max())
