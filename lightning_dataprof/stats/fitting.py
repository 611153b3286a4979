"""Decides whose statistics each AutoNormalize gets."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from ..findings import DataProfError, Finding
from ..pipeline.datasets import Indices
from ..pipeline.failure import error_text
from ..pipeline.feeds import Feed
from ..pipeline.isolation import can_fork
from ..pipeline.machine import ALONE, Ranks
from .engine import Estimate, Pass, constant_channels, split_of
from .normalize import AutoNormalize, find_normalizers
from .reading import Request
from .result import Stats, unavailable
from .survey import names_reached, survey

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


def together(ranks: Ranks, work: Callable[[], Result]) -> list[Result]:
    """Every rank's result. If any rank fails, all raise."""
    outcome: Any
    try:
        outcome = work()
    except DataProfError as error:
        outcome = error
    except Exception as error:
        outcome = unavailable(
            f"computing statistics failed: {error_text(error)}", "pin them with AutoNormalize(stats=...)"
        )
        outcome.__cause__ = error
    failed = isinstance(outcome, DataProfError)
    everyone: list[Any] = ranks.gather(([replace(f, cause=None) for f in outcome.findings], None) if failed else (None, outcome))
    if failed:
        raise outcome
    if findings := next((findings for findings, _ in everyone if findings), None):
        raise DataProfError(findings)
    return [result for _, result in everyone]


class Fitting:
    """Computes what is not `kept` already, for the AutoNormalize steps that the training feeds reach."""

    def __init__(self, feeds: Sequence[Feed], base: Request, ranks: Ranks = ALONE) -> None:
        self.feeds, self.base, self.ranks = feeds, base, ranks
        self.findings: list[Finding] = []
        self._splits: dict[int, Indices] = {}

    def run(self, steps: Sequence[AutoNormalize], kept: Saved) -> Saved:
        pinned = pinned_in(steps)
        self.findings += pinned_against(pinned, kept)
        saved = kept | pinned
        fill(steps, saved)
        wanted = {step.name for step in find_normalizers([feed.uses for feed in self.feeds], self.base.holders)}
        if not wanted - pinned.keys():
            return saved
        if wanted <= saved.keys():  # only a warning is at stake
            with contextlib.suppress(DataProfError):
                self._fit(steps, saved, pinned)
        else:
            self._fit(steps, saved, pinned)
        return saved

    def _fit(self, steps: Sequence[AutoNormalize], saved: Saved, pinned: Saved) -> None:
        reached = together(self.ranks, lambda: [self._reached(feed) for feed in self.feeds])[0]
        for name in dict.fromkeys(name for names in reached for name in names if name not in pinned):
            request = self._request([step for step in steps if step.name == name])
            users = [(feed, names[name]) for feed, names in zip(self.feeds, reached) if name in names]
            passes = [Pass(feed, self._splits[id(feed)], request, visits) for feed, visits in users]
            marks = together(self.ranks, lambda: [number for one in passes for number in _fingerprint(one)])  # noqa: B023
            if name in saved:
                self.findings += _changed(name, saved[name], marks[0])
                continue
            if all(mark == marks[0] for mark in marks) and not any(feed.stream for feed, _ in users):
                estimates = [replace(one, ranks=self.ranks).estimate() for one in passes]
            else:  # each rank has data of its own
                own = together(self.ranks, lambda: [one.estimate() for one in passes])  # noqa: B023
                estimates = own[0] if _identical(own) else [estimate for parts in own for estimate in parts]
            stats = Estimate.combine(estimates).stats()
            self.findings += constant_channels(stats, f"AutoNormalize {name!r}")
            saved[name] = stats.to_dict() | {"fingerprint": marks[0]}
            fill(steps, saved)  # a later name in the same chain depends on this one

    def _reached(self, feed: Feed) -> dict[str, int]:
        if not find_normalizers(feed.uses, self.base.holders):
            return {}
        self._splits[id(feed)] = split_of(feed)
        return names_reached(feed, self._splits[id(feed)], self.base)

    def _request(self, steps: list[AutoNormalize]) -> Request:
        if not steps:
            message = "an AutoNormalize is made anew for each sample, so it cannot be filled"
            raise unavailable(message, "make it once, in __init__ or setup")
        trained = set(map(id, find_normalizers([feed.uses for feed in self.feeds], self.base.holders)))
        step = next((step for step in steps if id(step) in trained), steps[0])
        return replace(
            self.base, name=step.name, channel_axis=step.channel_axis, nodata=step.nodata, tolerance=step.tolerance
        )


def _identical(everyone: list[list[Estimate]]) -> bool:
    """Whether every rank read the same stream, which must then count once."""
    summaries = [[(one.samples, one.moments.mean.tolist()) for one in parts] for parts in everyone]
    return all(summary == summaries[0] for summary in summaries)


def _fingerprint(one: Pass) -> list[float]:
    """The size of the split, and the mean and std of a few fixed samples. The same on any machine, within rounding."""
    if one.feed.stream:
        return []
    try:
        rows = survey(one.feed, one.indices, one.request, one.visits, True, can_fork()).rows
    except DataProfError:
        rows = survey(one.feed, one.indices, one.request, one.visits, False, can_fork()).rows
    return [
        float(len(one.indices)),
        *([] if rows is None else [*rows.mean.mean(1).tolist(), *(rows.var.mean(1) ** 0.5).tolist()]),
    ]


def _changed(name: str, saved: dict[str, Any], marks: list[float]) -> Iterator[Finding]:
    before, stats = saved.get("fingerprint"), Stats.from_dict(saved)
    if before and marks and not (before[0] == marks[0] and _close(before, marks, 0.005 * max(stats.std))):
        message = f"the training data has changed since these statistics were computed: {stats}"
        note = "they belong to the weights, so they are kept"
        fix = "nothing, if you are fine-tuning; otherwise seed the split, or start from a fresh model"
        yield Finding("stats-changed", "warning", f"AutoNormalize {name!r}", message, fix, note, subject=name)
