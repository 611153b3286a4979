"""What the engine is asked to do, and what it answers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ..pipeline.datasets import Indices
from ..pipeline.feeds import Feed
from ..pipeline.machine import ALONE, Ranks
from .axes import Axis
from .moments import Moments, merged
from .result import Stats, unavailable


@dataclass(frozen=True)
class Job:
    """One reading of one feed."""

    feed: Feed
    indices: Indices
    name: str | None = None  # measure what reaches the AutoNormalize of this name, or else `field`
    visits: int = 0  # how often one sample reaches it; 0 if that varies
    field: int | str | None = None
    channel_axis: Axis = "auto"
    nodata: float | None = None
    tolerance: float = 0.01
    max_samples: int = 1_000_000  # of a stream with no length
    downstream: Callable[[Any], Any] | None = None  # what is done to a batch after collating
    holders: tuple[Any, ...] = ()  # what `downstream` uses
    leave_out: bool = True  # known augmentations
    ranks: Ranks = ALONE  # that hold this very split, and share the work
    workers: int | None = None
    isolate: bool = True  # this process runs the user's training, so it must not touch the dataset

    @property
    def uses(self) -> tuple[Any, ...]:
        return (*self.feed.uses, *self.holders)

    @property
    def place(self) -> str:
        return f"{self.feed.name} data"

    def progress(self, total: int | None) -> tqdm[Any]:
        hidden = True if self.ranks.rank else None  # None: shown on a terminal only
        return tqdm(desc="Statistics", total=total, unit=" samples", delay=1, leave=False, disable=hidden)


@dataclass
class Estimate:
    moments: Moments
    samples: int
    population: int  # that the samples stand for
    error: float | None
    axis: int | None
    left_out: tuple[str, ...] = ()

    @classmethod
    def combine(cls, parts: list[Estimate]) -> Estimate:
        """Of several loaders, or of ranks that each hold data of their own."""
        if len(parts) == 1:
            return parts[0]
        if len({len(part.moments.mean) for part in parts}) > 1:
            raise unavailable("one AutoNormalize name is given different numbers of channels", "give each a name=")
        moments = merged(part.moments.weighted(part.population / part.samples) for part in parts)
        errors = [part.error for part in parts if part.error is not None]
        left_out = tuple(dict.fromkeys(name for part in parts for name in part.left_out))
        samples, population = sum(part.samples for part in parts), sum(part.population for part in parts)
        return cls(
            moments, samples, population, max(errors) if len(errors) == len(parts) else None, parts[0].axis, left_out
        )

    def stats(self) -> Stats:
        if empty := np.flatnonzero(self.moments.weight == 0).tolist():
            raise unavailable(f"channel {empty[0]} holds only the no-data value", "drop that channel", "statistics")
        details = {"samples": self.samples, "error": self.error, "left_out": self.left_out, "channel_axis": self.axis}
        return Stats.from_moments(self.moments, exact=self.error == 0, **details)
