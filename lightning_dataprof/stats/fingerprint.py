"""Tells from a few fixed samples whether the training data is still what its statistics came from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..words import numbers
from .job import Job, NeedsAugmentations
from .moments import Moments, Rows
from .result import Stats, moved_channels
from .survey import survey

_SAME_DATA = 0.005  # stds; decoders differ by less from one machine to another
_FAR_OUT = 5  # stds; of the data behind the statistics, at most one sample in 25 lies this far from the mean


@dataclass
class Fingerprint:
    """The same on any machine, within rounding. A stream has none."""

    by_sample: list[float] = field(default_factory=list)  # for each loader its size, its samples' means, and their stds
    by_channel: list[list[float]] = field(default_factory=list)  # the means and the stds of those samples together
    middle: list[float] = field(default_factory=list)  # by channel, the median of their means

    @classmethod
    def of(cls, jobs: list[Job]) -> Fingerprint:
        by_sample: list[float] = []
        parts = []
        for job in (job for job in jobs if not job.loader.stream):
            by_sample.append(len(job.indices))
            if rows := _surveyed_rows(job):
                by_sample += np.r_[rows.mean.mean(1), rows.var.mean(1) ** 0.5].tolist()
                parts.append(rows)
        if len({part.mean.shape[1] for part in parts}) != 1:
            return cls(by_sample)
        rows = Rows.join(parts)
        together = Moments.of(rows)
        middle = np.ma.median(np.ma.masked_where(rows.weight == 0, rows.mean), 0).filled(np.nan)
        return cls(by_sample, [together.mean.tolist(), (together.var**0.5).tolist()], middle.tolist())

    def to_dict(self) -> dict[str, Any]:
        return {"fingerprint": self.by_sample, "by_channel": self.by_channel}

    def change_since(self, saved: Mapping[str, Any]) -> str:
        """How the data differs, by as much as was saved with the statistics. Empty if it does not."""
        stats, by_sample, by_channel = Stats.from_dict(saved), saved.get("fingerprint"), saved.get("by_channel")
        if self.middle and (far := moved_channels(stats.mean, self.middle, stats, _FAR_OUT)):
            varied = [channel for channel in far if channel >= len(stats.std) or stats.std[channel] or stats.exact]
            if varied and self.by_channel != by_channel:
                return f"channels {numbers(varied)} now lie around {numbers(self.middle[one] for one in varied)}"
        if not (by_sample and self.by_sample):
            return ""
        if by_sample[0] != self.by_sample[0]:
            return f"it has {self.by_sample[0]:,.0f} samples, and had {by_sample[0]:,.0f}"
        if by_channel and self.by_channel and (moved := moved_channels(by_channel, self.by_channel, stats, _SAME_DATA)):
            return f"the same samples have other values in channels {numbers(moved)}"
        is_same = len(by_sample) == len(self.by_sample) and np.allclose(
            by_sample, self.by_sample, rtol=0, atol=_SAME_DATA * max(stats.std)
        )
        return "" if is_same else "the same samples have other values"


def _surveyed_rows(job: Job) -> Rows | None:
    try:
        return survey(job).rows
    except NeedsAugmentations:
        return survey(replace(job, augmented=True)).rows
