"""Tells which column a field of the samples is taken from, so that all of it can be held against the model's limits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..datasets import as_indices
from ..fields import FieldPath
from ..sample import Sample
from ..values import Value, describe, pooled
from .entries import look_at
from .holders import Column, Group, positions_of
from .run import Sweep
from .tally import Tally

_SAMPLES_COMPARED, _FEWEST_SPANS = 16, 2  # if all samples were alike, any constant column would fit
_ROWS_COMPARED, _ALIKE = 1024, 0.2  # of a long array with a field, and by how many stds they may differ


class Extreme(NamedTuple):
    topic: str
    value: float
    sample: int | None  # unknown where windows are cut at random


def extremes_behind(sweep: Sweep, samples: Sequence[Sample], path: FieldPath) -> list[Extreme]:
    """The lowest and highest value of the column that the field has had the values of in these samples."""
    if path not in sweep.links:
        fields = [(sample.index, sample.fields[path]) for sample in samples if path in sample.fields]
        spans = {index: (value.lo, value.hi) for index, value in fields[:_SAMPLES_COMPARED] if value.whole}
        if len(set(spans.values())) < _FEWEST_SPANS:
            return []
        topics = [topic for group, column in sweep.columns for topic in _topics_with(spans, group, column)]
        sweep.links[path] = (topics[0], True) if topics else None
        if not topics and any(path in (sample.varies or ()) for sample in samples):  # windows at random places
            whole = pooled(value for _, value in fields)
            long = (column for _, column in sweep.columns if column.is_in_windows and _is_like(column, whole))
            sweep.links[path] = next(((column.name, False) for column in long), None)
    if (link := sweep.links[path]) is None or link[0] in sweep.tally.are_fractions:
        return []
    ends = filter(None, (sweep.tally.extremes.get((link[0], sign)) for sign in (-1, 1)))
    return [Extreme(link[0], value, owner if link[1] else None) for value, owner in ends]


def _is_like(column: Column, field: Value) -> bool:
    spread = describe(column.entries(np.linspace(0, len(column.rows) - 1, _ROWS_COMPARED).astype(np.int64)))
    return max(abs(spread.mean - field.mean), abs(spread.std - field.std)) < _ALIKE * field.std


def _topics_with(spans: dict[int, tuple[float, float]], group: Group, column: Column) -> set[str]:
    topics: set[str] | None = None
    for index, span in spans.items():
        tally, at = Tally(), positions_of(group.outer, index)
        if not at:
            return set()
        look_at(tally, column.name, column.entries(as_indices(at)), np.array([index]))
        ends = tally.extremes
        fitting = {topic for topic, _ in ends if tuple(ends.get((topic, sign), [None])[0] for sign in (-1, 1)) == span}
        if not (topics := fitting if topics is None else topics & fitting):
            break
    return topics or set()
