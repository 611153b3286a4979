"""Computes the statistics that a run lacks, on all ranks together, and holds those that it has against its data."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, TypeVar

from ..findings import DataProfError, Gap, Why
from ..observe.loader import Loader, Venue
from ..observe.machine import Ranks
from ..rules import judge
from ..rules.statistics import Computed, Kept
from ..words import error_text
from .engine import estimate, in_first_venue, in_next_venue, split_of
from .fingerprint import Fingerprint
from .job import Estimate, Job, Obstructed
from .normalize import AutoNormalize, find_normalizers
from .result import Stats, title_of, unavailable
from .survey import names_reached

if TYPE_CHECKING:
    from .ownership import Statistics

Result = TypeVar("Result")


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


class Fitting:
    """Computes what is not saved already, for the AutoNormalize steps that the training loaders reach."""

    def __init__(self, owner: Statistics, loaders: Sequence[Loader], steps: list[AutoNormalize], ranks: Ranks) -> None:
        self.owner, self.saved, self.steps, self.ranks = owner, owner.saved, steps, ranks
        # A trained part of the model, such as a teacher, has no say in the fresh values of another step of its name.
        settled = frozenset(step.family for step in owner.belongings.of_steps if step.name not in owner.kept)
        settled -= {step.family for step in steps if step not in owner.belongings.of_steps}
        jobs = (self._reaching_past(Job(loader, settled=settled, trusted=owner.trusts_streams)) for loader in loaders)
        self.jobs = {job.loader.number: job for job in jobs if find_normalizers(job.uses)}
        self.trained = find_normalizers([job.uses for job in self.jobs.values()])
        self.done = {step.name for step in steps if step.pinned}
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
                self.owner.applied.add(name)
                self.owner.give(self.steps)  # a later name in the same chain depends on this one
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
        marks = _together(self.ranks, lambda: Fingerprint.of(jobs))
        if name in self.owner.kept:
            kept = Stats.from_dict(self.saved[name])
            log.add(judge([Kept(title_of(name), str(kept), marks[0].change_since(self.saved[name]))], log))
            return
        if all(mark == marks[0] for mark in marks) and not any(job.loader.stream for job in jobs):
            estimates = [estimate(replace(job, ranks=self.ranks)) for job in jobs]
        else:  # each rank has data of its own
            own = _together(self.ranks, lambda: [estimate(job) for job in jobs])
            estimates = own[0] if _identical(own) else [one for parts in own for one in parts]
        combined = Estimate.combine(estimates)
        stats = combined.stats()
        log.add(judge([Computed(title_of(name), stats.std, stats.exact)], log))
        # With augmentations on, and through a cache, the next run's fingerprint would not be comparable.
        comparable = not any(job.loader.may_write for job in jobs)
        stretches = {"stretches": asdict(combined.stretches)} if combined.stretches else {}
        self.saved[name] = stats.to_dict() | (marks[0].to_dict() if comparable else {}) | stretches


def _identical(everyone: list[list[Estimate]]) -> bool:
    """Whether every rank read the same stream, which must then count once."""
    summaries = [[(one.samples, one.moments.mean.tolist()) for one in parts] for parts in everyone]
    return all(summary == summaries[0] for summary in summaries)
