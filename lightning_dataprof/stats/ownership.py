"""Decides whose statistics each AutoNormalize gets."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import numpy as np

from ..findings import DataProfError, Gap, Log, Why
from ..observe.loader import Loader, Venue
from ..observe.machine import ALONE, Ranks
from ..rules import judge
from ..rules.statistics import Computed, Kept
from ..words import error_text
from .engine import estimate, in_any_venue, in_first_venue, in_next_venue, split_of
from .job import Downstream, Estimate, Job, Obstructed
from .normalize import AutoNormalize, find_normalizers
from .result import Stats, unavailable
from .survey import NeedsAugmentations, names_reached, survey

Result = TypeVar("Result")
Saved = dict[str, dict[str, Any]]  # by name: a `Stats` as plain values, and a fingerprint of the data behind it
_SAME_STATS, _SAME_DATA = 0.01, 0.005  # in stds: how far pinned values, and a fingerprint, may be from those saved


class PastLoader(Protocol):
    """What lies between a loader and the loss: the transfer hooks, and the model."""

    @property
    def holders(self) -> tuple[object, ...]: ...
    def downstream(self, loader: Loader) -> Downstream | None: ...


class NothingPastLoader:
    holders = ()

    def downstream(self, loader: Loader) -> None:
        return None


class Statistics:
    """The statistics of one run: those that are pinned, those `kept` with the weights, or else fresh ones."""

    def __init__(self, log: Log, past_loader: PastLoader) -> None:
        self.log, self.past_loader = log, past_loader
        self.kept: Saved = {}
        self.saved: Saved = {}  # all that is at hand
        self.has_seen_training_data = False
        self.has_computed = False  # all that the training data needs

    def keep(self, kept: Saved) -> None:
        """Start from the statistics that belong to the weights."""
        self.kept, self.saved = kept, dict(kept)

    def fill(self, loaders: Sequence[Loader], ranks: Ranks = ALONE) -> None:
        """Fill in every AutoNormalize that these loaders or the model use. Every rank must call this."""
        steps = find_normalizers([loader.uses for loader in loaders], self.past_loader.holders)
        before, pinned = [step.stats for step in steps], pinned_in(steps)
        self.log.add(judge(_pinned_against(pinned, self.kept), self.log))
        self.saved |= pinned
        give(steps, self.saved)  # whatever happens next, none keeps values from other weights
        training = [loader for loader in loaders if loader.split == "train"]
        if training and not self.has_seen_training_data:
            self.has_seen_training_data = True
            if not all(step.pinned for step in steps):
                _Fitting(self, training, steps, ranks).complete()
            self.has_computed = True
        if before != [step.stats for step in steps]:
            for loader in loaders:
                loader.end_persistent_workers()  # which hold a copy of the old values

    def is_lacking_for(self, loaders: Sequence[Loader], *others: object) -> bool:
        """Whether these use an AutoNormalize for which nothing is at hand."""
        steps = find_normalizers([loader.uses for loader in loaders], *others)
        return any(not step.pinned and step.name not in self.saved | pinned_in(steps) for step in steps)

    def refuse_unfilled(self, loaders: Sequence[Loader]) -> None:
        """Raise now what an unfilled AutoNormalize would raise later, inside a dataset that may act on that."""
        for loader in loaders:
            unfilled = {step.name: step for step in find_normalizers(loader.uses) if step.stats is None}
            if unfilled and loader.split != "train" and (loader.known_indices is None or len(loader.known_indices)):
                for name in _names_reached_anyhow(loader):
                    if name in unfilled:
                        raise unfilled[name].unfilled_error()


@contextlib.contextmanager
def filled_for_a_while(loader: Loader) -> Iterator[None]:
    """With the statistics that a run would compute, so that what a dataset keeps meanwhile is right."""
    steps = find_normalizers(loader.uses)
    before = [step.stats for step in steps]
    try:
        Statistics(Log(), NothingPastLoader()).fill([loader])
        yield
    finally:
        for step, stats in zip(steps, before):
            step.stats = stats


def _names_reached_anyhow(loader: Loader) -> list[str]:
    """If it cannot be read, all that it holds."""
    try:
        return list(in_any_venue(Job(loader), names_reached))
    except DataProfError:
        return [step.name for step in find_normalizers(loader.uses)]


def give(steps: Sequence[AutoNormalize], saved: Saved) -> None:
    """Those with nothing saved are emptied: what they hold belongs to other weights."""
    for step in steps:
        if not step.pinned:
            step.stats = Stats.from_dict(saved[step.name]) if step.name in saved else None


def pinned_in(steps: Sequence[AutoNormalize]) -> Saved:
    pinned: Saved = {}
    for step in steps:
        if step.pinned and step.stats:
            first = pinned.setdefault(step.name, step.stats.to_dict())
            if (first["mean"], first["std"]) != (step.stats.mean, step.stats.std):
                raise unavailable(
                    f"two AutoNormalize named {step.name!r} are pinned to different values", "pin one Stats"
                )
    return pinned


def _title(name: str) -> str:
    return f"AutoNormalize {name!r}"


def _pinned_against(pinned: Saved, kept: Saved) -> Iterator[Kept]:
    for name in pinned.keys() & kept.keys():
        ours, theirs = Stats.from_dict(pinned[name]), Stats.from_dict(kept[name])
        if not _close(ours.mean + ours.std, theirs.mean + theirs.std, _SAME_STATS * max(theirs.std)):
            yield Kept(_title(name), str(theirs), pinned_instead=str(ours))


def _close(a: Sequence[float], b: Sequence[float], margin: float) -> bool:
    return len(a) == len(b) and bool(np.allclose(a, b, rtol=0, atol=margin))


@contextlib.contextmanager
def _as_finding() -> Iterator[None]:
    """Without right statistics the run must stop, even if the fault is ours."""
    try:
        yield
    except (DataProfError, Obstructed):
        raise
    except Exception as error:
        message = f"computing statistics failed: {error_text(error)}"
        raise unavailable(message, "pin them with AutoNormalize(stats=...)") from error


def _together(ranks: Ranks, work: Callable[[], Result], in_turn: bool = False) -> list[Result]:
    """Every rank's result. If any rank fails, all raise the same."""
    result = own_error = None
    for turn in range(ranks.size if in_turn else 1):
        try:
            with _as_finding():
                result = work() if turn == ranks.rank or not in_turn else result
        except (DataProfError, Obstructed) as error:
            own_error = error
        sent = (
            [replace(f, cause=None) for f in own_error.findings] if isinstance(own_error, DataProfError) else own_error
        )
        everyone: list[Any] = ranks.gather((sent, result))
        if findings := next((sent for sent, _ in everyone if isinstance(sent, list)), None):
            raise own_error if isinstance(own_error, DataProfError) else DataProfError(findings)
        if obstruction := next((sent for sent, _ in everyone if sent), None):
            raise obstruction
    return [result for _, result in everyone]


class _Fitting:
    """Computes what is not saved already, for the AutoNormalize steps that the training loaders reach."""

    def __init__(self, owner: Statistics, loaders: Sequence[Loader], steps: list[AutoNormalize], ranks: Ranks) -> None:
        self.owner, self.saved, self.steps, self.ranks = owner, owner.saved, steps, ranks
        jobs = (self._reaching_past(Job(loader)) for loader in loaders)
        self.jobs = {job.loader.number: job for job in jobs if find_normalizers(job.uses)}
        self.trained = find_normalizers([job.uses for job in self.jobs.values()])
        self.done = set(pinned_in(steps))
        self.wanted = {step.name for step in self.trained} - self.done

    def complete(self) -> None:
        has_all = self.wanted <= self.saved.keys()
        try:
            with _as_finding():
                self._fit_in_any_venue(may_move=not has_all) if self.wanted else None
        except (DataProfError, Obstructed) as error:
            if not has_all:
                raise
            reason = error.findings[0].message if isinstance(error, DataProfError) else error.obstacle.detail
            self.owner.log.add_gap(
                Gap("whether the training data still fits its statistics", Why.UNFINISHED, reason, "train")
            )

    def _reaching_past(self, job: Job) -> Job:
        return replace(job, downstream=self.owner.past_loader.downstream(job.loader))

    def _move(self, number: int, move: Callable[[Job], Job]) -> None:
        def here() -> None:
            self.jobs[number] = self._reaching_past(move(self.jobs[number]))

        _together(self.ranks, here)

    def _fit_in_any_venue(self, may_move: bool) -> None:
        for number in self.jobs:
            self._move(number, in_first_venue)
        while True:
            try:
                return self._fit()
            except Obstructed as obstruction:
                if not may_move:  # only a warning is at stake
                    raise
                self._move(obstruction.number, functools.partial(in_next_venue, obstacle=obstruction.obstacle))

    def _fit(self) -> None:
        def look() -> list[dict[str, int]]:
            self.jobs = {number: replace(job, indices=split_of(job.loader)) for number, job in self.jobs.items()}
            return list(map(names_reached, self.jobs.values()))

        # Every rank looks at the same few samples, which two must not write to a cache at once.
        in_turn = any(job.loader.may_write for job in self.jobs.values())
        while True:
            reached = _together(self.ranks, look, in_turn)[0]
            new = [name for name in dict.fromkeys(name for names in reached for name in names) if name not in self.done]
            for name in new:
                self._fit_one(name, self._jobs_for(name, reached))
                self.done.add(name)
                give(self.steps, self.saved)  # a later name in the same chain depends on this one
            saw_whole_samples = all(
                job.loader.venue is Venue.SEALED and not job.keeps_samples for job in self.jobs.values()
            )
            if saw_whole_samples or not new:
                return

    def _jobs_for(self, name: str, reached: list[dict[str, int]]) -> list[Job]:
        step = next((step for step in self.trained if step.name == name), None)
        if step is None:
            raise unavailable("an AutoNormalize is made anew for each sample", "make it once, in __init__ or setup")
        options: Any = {key: getattr(step, key) for key in ("name", "channel_axis", "nodata", "tolerance")}
        pairs = zip(self.jobs.values(), reached)
        return [replace(job, visits=names[name], **options) for job, names in pairs if name in names]

    def _fit_one(self, name: str, jobs: list[Job]) -> None:
        log = self.owner.log
        marks = _together(self.ranks, lambda: [number for job in jobs for number in _fingerprint(job)])
        if name in self.owner.kept:
            kept, before = Stats.from_dict(self.saved[name]), self.saved[name].get("fingerprint")
            is_same = before == marks[0] or (
                before and marks[0][:1] == before[:1] and _close(before, marks[0], _SAME_DATA * max(kept.std))
            )
            log.add(judge([Kept(_title(name), str(kept), data_changed=bool(before and marks[0] and not is_same))], log))
            return
        if all(mark == marks[0] for mark in marks) and not any(job.loader.stream for job in jobs):
            estimates = [estimate(replace(job, ranks=self.ranks)) for job in jobs]
        else:  # each rank has data of its own
            own = _together(self.ranks, lambda: [estimate(job) for job in jobs])
            estimates = own[0] if _identical(own) else [one for parts in own for one in parts]
        stats = Estimate.combine(estimates).stats()
        log.add(judge([Computed(_title(name), stats.std)], log))
        # With augmentations on, and through a cache, the next run's fingerprint would not be comparable.
        comparable = not any(job.loader.may_write for job in jobs)
        self.saved[name] = stats.to_dict() | {"fingerprint": marks[0] if comparable else []}


def _identical(everyone: list[list[Estimate]]) -> bool:
    """Whether every rank read the same stream, which must then count once."""
    summaries = [[(one.samples, one.moments.mean.tolist()) for one in parts] for parts in everyone]
    return all(summary == summaries[0] for summary in summaries)


def _fingerprint(job: Job) -> list[float]:
    """The size of the split, and the mean and std of a few fixed samples: the same on any machine, within rounding."""
    if job.loader.stream:
        return []
    try:
        rows = survey(job).rows
    except NeedsAugmentations:
        rows = survey(replace(job, augmented=True)).rows
    return np.r_[len(job.indices), *([rows.mean.mean(1), rows.var.mean(1) ** 0.5] if rows else [])].tolist()
