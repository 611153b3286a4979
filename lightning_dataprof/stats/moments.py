"""The accumulator. Each sample weighs the same, and partial results merge in any order (Chan, Golub and LeVeque)."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import torch

CONFIDENCE = 0.99
_EXACT_ROWS = 256  # this many squared bytes still sum exactly in float32


def _namespace(array: Any) -> Any:
    return torch if isinstance(array, torch.Tensor) else np


class Rows(NamedTuple):
    """The moments of each sample, as (samples, channels) arrays or tensors."""

    mean: Any
    var: Any
    lo: Any
    hi: Any
    present: Any  # 0 where the channel of a sample holds only the no-data value, else 1

    @classmethod
    def of(cls, values: Any, nodata: float | None = None) -> Rows:
        """Reduce float64 (samples, channels, elements) values, which are overwritten."""
        xp = _namespace(values)
        if nodata is None:
            lo, hi, count = xp.amin(values, -1), xp.amax(values, -1), values.shape[-1]
            mean = values.sum(-1) / count
            values -= mean[..., None]
            return cls(mean, xp.einsum("nck,nck->nc", values, values) / count, lo, hi, xp.ones_like(mean))
        missing = xp.isnan(values) if math.isnan(nodata) else values == nodata
        lo, hi = xp.amin(xp.where(missing, math.inf, values), -1), xp.amax(xp.where(missing, -math.inf, values), -1)
        count = (~missing).sum(-1)
        mean = xp.where(missing, 0.0, values).sum(-1) / count.clip(1)
        values = xp.where(missing, 0.0, values - mean[..., None])
        return cls(
            mean, xp.einsum("nck,nck->nc", values, values) / count.clip(1), lo, hi, xp.ones_like(mean) * (count > 0)
        )

    @classmethod
    def of_bytes(cls, values: np.ndarray, axis: int | None) -> Rows:
        """Reduce a whole uint8 array to one row, in exact arithmetic. The channel axis must not be the first."""
        total, squares, step = np.zeros(values.shape[1:]), np.zeros(values.shape[1:]), _EXACT_ROWS
        if values[0].size > 1024:
            step = max(16, min(step, 2**18 // values[0].size))  # stay in the processor's cache
        for start in range(0, len(values), step):
            block = values[start : start + step].astype(np.float32)
            total += block.sum(0)
            squares += np.einsum("n...,n...->...", block, block)

        def by_channel(array: np.ndarray) -> np.ndarray:
            moved = array[None] if axis is None else np.moveaxis(array, axis, 0)
            return np.ascontiguousarray(moved).reshape(1, len(moved), -1)

        count = values.size // by_channel(total).shape[1]
        mean = by_channel(total).sum(-1) / count
        var = (by_channel(squares).sum(-1) / count - mean * mean).clip(0)
        lo, hi = by_channel(values.min(0)).min(-1), by_channel(values.max(0)).max(-1)
        return cls(mean, var, lo.astype(float), hi.astype(float), np.ones_like(mean))

    @classmethod
    def join(cls, parts: list[Rows]) -> Rows:
        return parts[0] if len(parts) == 1 else cls(*(np.concatenate(column) for column in zip(*parts)))

    def mapped(self, gain: Any, offset: Any) -> Rows:
        """After each value is multiplied by a positive `gain` and `offset` is added."""
        mean, lo, hi = (column * gain + offset for column in (self.mean, self.lo, self.hi))
        return Rows(mean, self.var * gain * gain, lo, hi, self.present)

    def pooled(self) -> Rows:
        """As one sample, for the several views or crops that one item yields."""
        merged = Moments.of(self)
        return Rows(
            *(column[None] for column in (merged.mean, merged.var, merged.lo, merged.hi, merged.weight.clip(0, 1)))
        )


@dataclass(frozen=True)
class Moments:
    """One value per channel in each field."""

    weight: Any
    mean: Any
    m2: Any
    lo: Any
    hi: Any

    @classmethod
    def of(cls, rows: Rows) -> Moments:
        xp, weight = _namespace(rows.mean), rows.present.sum(0)
        mean = (rows.mean * rows.present).sum(0) / weight.clip(1e-300)
        m2 = ((rows.var + (rows.mean - mean) ** 2) * rows.present).sum(0)
        return cls(weight, mean, m2, xp.amin(rows.lo, 0), xp.amax(rows.hi, 0))

    def merge(self, other: Moments) -> Moments:
        xp, weight, delta = _namespace(self.mean), self.weight + other.weight, other.mean - self.mean
        share = other.weight / weight.clip(1e-300)
        m2 = self.m2 + other.m2 + delta * delta * self.weight * share
        return Moments(
            weight, self.mean + delta * share, m2, xp.minimum(self.lo, other.lo), xp.maximum(self.hi, other.hi)
        )

    def weighted(self, factor: float) -> Moments:
        return replace(self, weight=self.weight * factor, m2=self.m2 * factor)

    @property
    def var(self) -> Any:
        return self.m2 / self.weight.clip(1e-300) * (self.hi > self.lo)  # rounding must not make a constant vary


def merged(parts: Iterable[Moments]) -> Moments:
    return functools.reduce(Moments.merge, parts)


def spread_sums(rows: Rows, pivot: np.ndarray) -> np.ndarray:
    """Sums that show how much samples differ from each other; those of several chunks just add up."""
    first = (rows.mean - pivot) * rows.present
    second = (rows.var + first * first) * rows.present
    return np.stack([(first * first).sum(0), (second * second).sum(0), (first * second).sum(0)])


def error_bound(moments: Moments, sums: np.ndarray, pivot: np.ndarray, unread: float) -> float:
    """How far any channel's mean or std may be from that of the whole split, in units of its std."""
    count, var = moments.weight.clip(1), moments.var
    shift = moments.mean - pivot
    second = var + shift * shift
    var_of_means = (sums[0] / count - shift * shift).clip(0)
    var_of_vars = (
        sums[1] / count - second**2 - 4 * shift * (sums[2] / count - shift * second) + 4 * shift**2 * var_of_means
    )
    # All means and stds must hold at once, so each gets its share of the risk.
    z = NormalDist().inv_cdf(1 - (1 - CONFIDENCE) / (4 * len(count)))
    scale = np.where(var > 0, var, np.inf)
    of_mean = z * np.sqrt(var_of_means / scale / count * unread)
    of_std = z * np.sqrt(var_of_vars.clip(0) / count * unread) / (2 * scale)
    # A kind of sample too rare to have been met can lie as far out as any value seen, and move the std.
    reach = np.where(var > 0, np.maximum(moments.hi - moments.mean, moments.mean - moments.lo), 0)
    of_unseen = -math.log(1 - CONFIDENCE) / count * unread * reach * reach / (2 * scale)
    return float(np.maximum(of_mean, np.hypot(of_std, of_unseen)).max())
