"""Finds the cheapest loader settings that are nearly as fast as the best, by measuring."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..observe import samplers, venue
from ..observe.child import Lost, can_seal
from ..observe.fields import count_samples, fields, leaf_bytes
from ..observe.libraries import unwrapped_loader
from ..observe.loader import Loader
from ..observe.machine import ALONE, cores
from ..stats.normalize import has_unfilled, pass_unfilled, tapped
from ..stats.ownership import filled_for_a_while
from .advice import most_workers

_NEARLY = 0.93  # of the best rate measured; the rest of a tenth is left for noise
_SECONDS, _FEWEST_ROUNDS = 0.5, 3  # for one setting
_MORE_WORKERS = 1.5  # times, from one setting to the next
_STILL_SCALES, _UNEVEN = 0.85, 0.8  # shares of the ideal rate
_PROBED_BATCHES = 3


@dataclass
class Tuning:
    """What `tune_loader` found.

    Attributes:
        settings: Keyword arguments for ``DataLoader``.
        samples_per_sec: The loader's rate with them.
        trials: The rate for each ``(num_workers, prefetch_factor)`` that was measured.
    """

    settings: dict[str, Any]
    samples_per_sec: float
    trials: dict[tuple[int, int | None], float] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [
            f"num_workers={workers:<3}prefetch_factor={prefetch!s:<5}{rate:>10,.0f} samples/s"
            for (workers, prefetch), rate in sorted(
                self.trials.items(), key=lambda trial: (trial[0][0], trial[0][1] or 0)
            )
        ]
        return "\n".join([*lines, f"DataLoader(..., {', '.join(f'{k}={v}' for k, v in self.settings.items())})"])


def tune_loader(loader: DataLoader[Any], step_seconds: float = 0.0, max_workers: int | None = None) -> Tuning:
    """Measure a few settings on a copy of the loader. The loader and the random state are left as they were.

    A dataset that writes a cache gets no more workers than its loader has. One that reading would use up is refused.

    Args:
        loader: A DataLoader over a map-style dataset.
        step_seconds: How long the model takes per batch. With 0, the loader is tuned to be as fast as it can be.
        max_workers: The most to try. By default, as many as memory allows, up to 32 or one per core.
    """
    given = Loader("train", unwrapped_loader(loader))
    if given.stream:
        kind = (
            "an IterableDataset, whose samples depend on the workers" if given.is_dataloader else type(loader).__name__
        )
        raise TypeError(f"tune_loader needs a DataLoader over a map-style dataset, got {kind}")
    pin_memory = torch.cuda.is_available()
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "This DataLoader will create")
        stack.enter_context(tapped(pass_unfilled))
        try:
            if has_unfilled(given.uses) and not _works_sealed(given):  # it could keep what an unfilled one passes on
                stack.enter_context(filled_for_a_while(given))
            reading, batches = _in_a_venue(given)
            if reading.may_write:  # no more writers than the loader is known to bear
                max_workers = min(given.workers, given.workers if max_workers is None else max_workers)
            search = _Search(reading, batches, step_seconds)
            tuning = venue.run_with_workers(reading, lambda: search.run(max_workers))
        except venue.Unreadable as refusal:
            raise ValueError(f"the loader is not tuned: {refusal}") from refusal
    if isinstance(tuning, Lost):
        raise ValueError(f"the loader is not tuned: {tuning.detail}")
    tuning.settings["pin_memory"] = pin_memory
    return tuning


def _works_sealed(loader: Loader) -> bool:
    return can_seal() and not isinstance(_probed_batches(loader), Lost)


def _in_a_venue(given: Loader) -> tuple[Loader, list[list[int]]]:
    """Where a few batches can be made without harm, and the batches of an epoch."""
    loader = venue.first_venue(given)
    while isinstance(batches := _probed_batches(loader), Lost):
        if not venue.is_obstacle(batches):
            raise venue.Unreadable(batches.detail or "a batch did not come")
        loader = venue.next_venue(loader, batches)
    return loader, batches


def _probed_batches(loader: Loader) -> list[list[int]] | Lost:
    batches = samplers.first_batches(loader)
    if not batches:
        raise ValueError("the loader has no batches, or its sampler does not yield integer indices")
    if isinstance(batches, Lost):
        return batches
    return _probe(loader, batches[:: math.ceil(len(batches) / _PROBED_BATCHES)]) or batches


def _probe(loader: Loader, batches: list[list[int]]) -> Lost | None:
    def fetch() -> None:
        with loader.as_worker():
            for batch in batches:
                loader.fetch(batch)

    return venue.run_once(loader, fetch)


class _Search:
    def __init__(self, loader: Loader, batches: list[list[int]], step_seconds: float) -> None:
        self.loader, self.batches, self.step_seconds = loader, batches, step_seconds
        self.rates: dict[tuple[int, int | None], float] = {}
        self._next_batch = 0

    def run(self, max_workers: int | None) -> Tuning:
        first = self.loader.fetch(self.batches[0])
        self.samples = count_samples(first, self.loader.batch_size)
        most = most_workers(sum(map(leaf_bytes, fields(first).values())), ALONE)
        most = min(most, len(self.batches), most if max_workers is None else max_workers)
        began, cpu = time.perf_counter(), time.thread_time()
        alone = self.rate(0)
        making = max(self.samples / alone - self.step_seconds, 1e-6)
        busy = min(
            1.0, max(0.01, (time.thread_time() - cpu) / (time.perf_counter() - began) * self.samples / alone / making)
        )
        # Past this many workers, either the cores or the model set the pace.
        knee = min(cores() / busy, math.ceil(making / self.step_seconds) if self.step_seconds else math.inf)
        workers = min(most, max(1, round(knee)))
        while workers and self.rate(workers) and workers < most and self._still_scales(workers, making):
            workers = min(most, math.ceil(workers * _MORE_WORKERS))
        self._descend(making)
        chosen = self._cheapest()
        uneven = chosen[0] > 1 and self.rates[chosen] < _UNEVEN * self._ideal(chosen[0], making, busy)
        if uneven and self.rate(chosen[0], 4) > self.rates[chosen] / _NEARLY:
            chosen = (chosen[0], 4)
        settings: dict[str, Any] = {"num_workers": chosen[0]}
        if chosen[0]:
            settings |= {"prefetch_factor": chosen[1], "persistent_workers": True}
        return Tuning(settings, self.rates[chosen], self.rates)

    def _ideal(self, workers: int, making: float, busy: float) -> float:
        return self.samples / max(making / workers, making * busy / cores(), self.step_seconds)

    def _still_scales(self, workers: int, making: float) -> bool:
        limited_by_model = self.rate(workers) * self.step_seconds > _NEARLY * self.samples
        return not limited_by_model and self.rate(workers) > _STILL_SCALES * workers * self.samples / making

    def _cheapest(self) -> tuple[int, int | None]:
        enough = _NEARLY * max(self.rates.values())
        return min((setting for setting, rate in self.rates.items() if rate >= enough), key=lambda setting: setting[0])

    def _descend(self, making: float) -> None:
        """Bisect between the cheapest good setting and the fewest workers that could possibly match it."""
        too_few = max(0, math.ceil(_NEARLY * max(self.rates.values()) * making / self.samples) - 1)
        while (enough := self._cheapest()[0]) - too_few > max(1, enough // 8):
            middle = (too_few + enough) // 2
            self.rate(middle)
            too_few = too_few if self._cheapest()[0] == middle else middle

    def rate(self, workers: int, prefetch: int = 2) -> float:
        setting = (workers, prefetch if workers else None)
        if setting not in self.rates:
            self.rates[setting] = self._measure(*setting)
        return self.rates[setting]

    def _measure(self, workers: int, prefetch: int | None) -> float:
        loader, start = self.loader.source, self._next_batch
        # Each trial goes on where the last one stopped, so that none profits from files that another has read.
        order = itertools.islice(itertools.cycle(self.batches), start % len(self.batches), None)
        sampling: dict[str, Any] = {"batch_sampler": order}
        if not self.loader.batched:
            sampling = {"sampler": (batch[0] for batch in order), "batch_size": None}
        batches = iter(DataLoader(
            loader.dataset, collate_fn=loader.collate_fn, worker_init_fn=loader.worker_init_fn, num_workers=workers,
            prefetch_factor=prefetch, multiprocessing_context=loader.multiprocessing_context if workers else None,
            **sampling,
        ))  # fmt: skip
        # Workers deliver in rounds, so whole rounds are timed; the first is start-up.
        round_size, rounds = max(workers, 1), 0
        for _ in range(round_size):
            next(batches)
        began = time.perf_counter()
        while rounds < _FEWEST_ROUNDS or time.perf_counter() - began < _SECONDS:
            for _ in range(round_size):
                next(batches)
                time.sleep(self.step_seconds)
            rounds += 1
        self._next_batch += (rounds + 1 + (prefetch or 0)) * round_size
        return rounds * round_size * self.samples / (time.perf_counter() - began)
