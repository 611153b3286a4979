"""Puts statistics on a tensor, which may be a sample or a batch. Two of these functions also run as TorchScript."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from .result import Stats

_FAR_FROM_ZERO = 1000  # stds; further out, the rounding of a float32 mean would show
_BETTER_FIT = 4  # times, by which the values must suit one axis better than any other


class Constants(NamedTuple):
    """What `standardize` takes of a `Stats`, worked out once."""

    mean: list[float]
    std: list[float]
    in_float64: bool

    @classmethod
    def of(cls, stats: Stats) -> Constants:
        is_far_out = any(abs(mean) > _FAR_FROM_ZERO * std for mean, std in zip(stats.mean, stats.divisors))
        return cls(list(stats.mean), list(stats.divisors), is_far_out)


def standardize(x: torch.Tensor, axis: int, mean: list[float], std: list[float], in_float64: bool) -> torch.Tensor:
    """In float32 at least: a mean, or a difference from it, may be more than float16 can hold."""
    dtype = torch.float64 if x.dtype == torch.float64 or (in_float64 and not x.is_mps) else torch.float32
    shape: list[int] = []
    if len(mean) > 1:
        shape = [len(mean)] + [1] * (-axis - 1)
    both = torch.tensor([mean, std], dtype=dtype, device=x.device).view([2] + shape)  # noqa: RUF005 (TorchScript)
    return (x.to(dtype) - both[0]).div_(both[1])


def fitting_axes(shape: list[int], channels: int) -> list[int]:
    """Those that can hold this many channels, counted from the end."""
    fitting: list[int] = []
    for axis in [-3, -2, -1]:
        if len(shape) >= -axis and shape[axis] == channels:
            fitting.append(axis)
    is_batch_of_pictures = len(shape) == 4 and (len(fitting) > 0 or shape[1] in [1, 3, 4])
    if len(shape) >= 4 and shape[-4] == channels and not is_batch_of_pictures:
        fitting.append(-4)
    return fitting


def stated_axes(stated: int, shape: list[int], channels: int) -> list[int]:
    """An axis that is counted from the start of a sample is the next one in a batch."""
    axes = [stated] if stated < 0 else [stated - len(shape), stated + 1 - len(shape)]
    fitting = [axis for axis in axes if -len(shape) <= axis < 0 and shape[axis] == channels]
    return [-3] if fitting == [-4, -3] and len(shape) == 4 else fitting  # a batch of pictures


def best_fitting(x: torch.Tensor, stats: Stats, axes: list[int]) -> int | None:
    """Of several axes with the right size, the one on which the values are like those of the statistics."""
    if len(set(zip(stats.mean, stats.std))) == 1:
        return axes[0]  # all give the same result
    if torch.compiler.is_compiling():
        return None
    misfits = [float(standardize(x.detach(), axis, *Constants.of(stats)).square().nanmean()) for axis in axes]
    best, second = sorted(misfits)[:2]
    return axes[int(np.argmin(misfits))] if second > _BETTER_FIT * max(best, 1) else None
