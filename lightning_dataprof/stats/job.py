"""What the engine is asked to do, and what it answers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from tqdm.auto import tqdm

from ..observe import venue
from ..observe.child import Lost
from ..observe.datasets import Indices
from ..observe.loader import Loader
from ..observe.machine import ALONE, Ranks
from .axes import Axis
from .drift import Stretches
from .moments import Moments, merged
from .result import Stats, unavailable

Item = TypeVar("Item")
Result = TypeVar("Result")
STREAM_LIMIT = 1_000_000  # samples; a stream with no length that ends by then is read whole


@dataclass(frozen=True)
class Downstream:
    """What is done to a batch after the loader, as far as an AutoNormalize in a transfer hook or the model."""

    run: Callable[[Any], None]
    uses: tuple[object, ...]


class Obstructed(Exception):
    """The loader's venue is in the way of reading."""

    def __init__(self, obstacle: Lost, number: int = 0) -> None:
        super().__init__(obstacle, number)
        self.obstacle, self.number = obstacle, number  # of the loader


class NeedsAugmentations(Exception):
    """A sample fails only with them switched off: a later step may need the size that a random crop gives."""


@dataclass(frozen=True)
class Job:
    """One reading of one loader."""

    loader: Loader
    indices: Indices = range(0)
    name: str | None = None  # measure what reaches the AutoNormalize of this name, or else `field`
    visits: int = 0  # how often one sample reaches it; 0 if that varies
    settled: frozenset[int] = frozenset()  # families of AutoNormalize that are not measured
    field: int | str | None = None
    channel_axis: Axis = "auto"
    nodata: float | None = None
    tolerance: float = 0.01
    max_samples: int = STREAM_LIMIT
    downstream: Downstream | None = None
    augmented: bool = False  # known augmentations stay on
    keeps_samples: bool = False  # the dataset writes something after its AutoNormalize
    trusted: bool = False  # the user has asked for this very stream to be read, whatever it connects to
    ranks: Ranks = ALONE  # that hold this very split, and share the work
    workers: int | None = None

    @property
    def uses(self) -> tuple[object, ...]:
        return (*self.loader.uses, *(self.downstream.uses if self.downstream else ()))

    @property
    def leave_out(self) -> bool:
        """Whether known augmentations are switched off. A cache must get what an epoch would put into it."""
        return not (self.augmented or self.loader.may_write)

    @property
    def place(self) -> str:
        return str(self.loader.place())

    def run(self, work: Callable[[Item], Result], items: Sequence[Item], **options: Any) -> Generator[Result | Lost]:
        """Do the work in the loader's venue."""
        may_connect = self.trusted or not self.loader.stream
        results = venue.run(self.loader, work, items, may_connect=may_connect, also_uses=self.uses, **options)
        with contextlib.closing(results):
            yield from (result for _, result in results)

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
    stretches: Stretches | None = None  # of a stream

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
        error = max(errors) if len(errors) == len(parts) else None
        stretches = [part.stretches for part in parts if part.stretches]
        widest = functools.reduce(Stretches.merge, stretches) if len(stretches) == len(parts) else None
        return cls(moments, samples, population, error, parts[0].axis, left_out, widest)

    def stats(self) -> Stats:
        if empty := np.flatnonzero(self.moments.weight == 0).tolist():
            raise unavailable(f"channel {empty[0]} holds only the no-data value", "drop that channel", "statistics")
        details = {"samples": self.samples, "error": self.error, "left_out": self.left_out, "channel_axis": self.axis}
        return Stats.from_moments(self.moments, exact=self.error == 0, **details)
