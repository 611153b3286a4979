"""Decides whose statistics each AutoNormalize gets."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from ..findings import DataProfError, Finding
from ..pipeline.failure import error_text
from ..pipeline.feeds import Feed
from ..pipeline.machine import ALONE, Ranks
from .engine import constant_channels, estimate, split_of
from .job import Estimate, Job
from .normalize import AutoNormalize, find_normalizers
from .result import Stats, unavailable
from .survey import NeedsAugmentations, names_reached, survey

Result = TypeVar("Result")
Saved = dict[str, dict[str, Any]]  # by name: a `Stats` as plain values, and a fingerprint of the data behind it


def fill(steps: Sequence[AutoNormalize], saved: Saved) -> None:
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


def pinned_against(pinned: Saved, saved: Saved) -> Iterator[Finding]:
    for name in pinned.keys() & saved.keys():
        ours, theirs = Stats.from_dict(pinned[name]), Stats.from_dict(saved[name])
        if not _close(ours.mean + ours.std, theirs.mean + theirs.std, 0.01 * max(theirs.std)):
            message = f"the pinned statistics, {ours}, are not those that the weights were trained with, {theirs}"
            yield Finding(
                "stats-changed", "warning", f"AutoNormalize {name!r}", message, "drop stats=, or train afresh"
            )


def _close(a: Sequence[float], b: Sequence[float], margin: float) -> bool:
    return len(a) == len(b) and bool(np.allclose(a, b, rtol=0, atol=margin))


@contextlib.contextmanager
def _as_finding() -> Iterator[None]:
    """Without right statistics the run must stop, even if the fault is ours."""
    try:
        yield
    except DataProfError:
        raise
    except Exception as error:
        message = f"computing statistics failed: {error_text(error)}"
        raise unavailable(message, "pin them with AutoNormalize(stats=...)") from error


def together(ranks: Ranks, work: Callable[[], Result]) -> list[Result]:
    """Every rank's result. If any rank fails, all raise."""
    outcome: Any
    try:
        with _as_finding():
            outcome = work()
    except DataProfError as error:
        outcome = error
    failed = isinstance(outcome, DataProfError)
    everyone: list[Any] = ranks.gather(
        ([replace(f, cause=None) for f in outcome.findings], None) if failed else (None, outcome)
    )
    if failed:
        raise outcome
    if findings := next((findings for findings, _ in everyone if findings), None):
        raise DataProfError(findings)
    return [result for _, result in everyone]


class Fitting:
    """Computes what is not saved already, for the AutoNormalize steps that the training feeds reach."""

    def __init__(self, feeds: Sequence[Feed], past_loader: dict[str, Any], ranks: Ranks = ALONE) -> None:
        self.ranks, self.findings = ranks, list[Finding]()
        jobs = [Job(feed, range(0), **past_loader) for feed in feeds]
        self.jobs = [job for job in jobs if find_normalizers(job.uses)]
        self.trained = find_normalizers([job.uses for job in self.jobs])

    def complete(self, steps: Sequence[AutoNormalize], saved: Saved) -> None:
        pinned = pinned_in(steps)
        if wanted := {step.name for step in self.trained} - pinned.keys():
            # With every value at hand, only a warning is at stake.
            with contextlib.suppress(*[DataProfError] * (wanted <= saved.keys())), _as_finding():
                self._fit(steps, saved, pinned)

    def _fit(self, steps: Sequence[AutoNormalize], saved: Saved, pinned: Saved) -> None:
        def look() -> list[dict[str, int]]:
            self.jobs = [replace(job, indices=split_of(job.feed)) for job in self.jobs]
            return [names_reached(job) for job in self.jobs]

        reached = together(self.ranks, look)[0]
        for name in dict.fromkeys(name for names in reached for name in names if name not in pinned):
            step = next((step for step in self.trained if step.name == name), None)
            if step is None:
                raise unavailable("an AutoNormalize is made anew for each sample", "make it once, in __init__ or setup")
            options: Any = {key: getattr(step, key) for key in ("name", "channel_axis", "nodata", "tolerance")}
            jobs = [
                replace(job, visits=names[name], **options) for job, names in zip(self.jobs, reached) if name in names
            ]
            saved[name] = self._settle(name, jobs, saved.get(name))
            fill(steps, saved)  # a later name in the same chain depends on this one

    def _settle(self, name: str, jobs: list[Job], kept: dict[str, Any] | None) -> dict[str, Any]:
        marks = together(self.ranks, lambda: [number for job in jobs for number in _fingerprint(job)])
        if kept is not None:
            self.findings += _changed(name, kept, marks[0])
            return kept
        if all(mark == marks[0] for mark in marks) and not any(job.feed.stream for job in jobs):
            estimates = [estimate(replace(job, ranks=self.ranks)) for job in jobs]
        else:  # each rank has data of its own
            own = together(self.ranks, lambda: [estimate(job) for job in jobs])
            estimates = own[0] if _identical(own) else [one for parts in own for one in parts]
        stats = Estimate.combine(estimates).stats()
        self.findings += constant_channels(stats, f"AutoNormalize {name!r}")
        return stats.to_dict() | {"fingerprint": marks[0]}


def _identical(everyone: list[list[Estimate]]) -> bool:
    """Whether every rank read the same stream, which must then count once."""
    summaries = [[(one.samples, one.moments.mean.tolist()) for one in parts] for parts in everyone]
    return all(summary == summaries[0] for summary in summaries)


def _fingerprint(job: Job) -> list[float]:
    """The size of the split, and the mean and std of a few fixed samples: the same on any machine, within rounding."""
    if job.feed.stream:
        return []
    try:
        rows = survey(job).rows
    except NeedsAugmentations:
        rows = survey(replace(job, leave_out=False)).rows
    return np.r_[len(job.indices), *([rows.mean.mean(1), rows.var.mean(1) ** 0.5] if rows else [])].tolist()


def _changed(name: str, saved: dict[str, Any], marks: list[float]) -> Iterator[Finding]:
    before, stats = saved.get("fingerprint"), Stats.from_dict(saved)
    if before and marks and not (before[0] == marks[0] and _close(before, marks, 0.005 * max(stats.std))):
        message = f"the training data has changed since these statistics were computed: {stats}"
        note = "they belong to the weights, so they are kept"
        fix = "nothing, if you are fine-tuning; otherwise seed the split, or start from a fresh model"
        yield Finding("stats-changed", "warning", f"AutoNormalize {name!r}", message, fix, note, subject=name)
