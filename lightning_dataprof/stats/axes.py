"""Which axis of a sample holds its channels. Where the shape does not tell, the values may; else the user is asked.

Neighbours along time or space are alike, on average over many samples. Neighbouring channels need not be.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from ..observe.values import MOST_COLOURS, channel_axis
from .result import unavailable

Axis = int | Literal["auto"] | None
MOST_COMPARED, _FEWEST_COMPARED, _ENOUGH_ELEMENTS = 64, 8, 2**18  # of the samples whose values have to tell
_WIDEST_ROW = 1024  # columns; a longer row may be a waveform
_MOST_SIGNALS, _SIGNAL_ASPECT = 32, 8  # channels of a signal, and how many times longer than that it is
_SHORTEST_GREY_SIDE, _PICTURE_ASPECT = 8, 4  # a grey picture is less than this many times as long as it is wide
_SURE_SIDE = 32  # with colours beside two sides this long, it is a picture
_COMPARED_ELEMENTS = 2**16  # of one sample, around its middle
_STANDARD_ERRORS, _FEWEST_PAIRS = 4, 12  # by which two neighbours must differ, and over how many of their values
# How far apart their means are, in stds, and how many times their stds are.
_UNLIKE, _FAR_APART = (0.25, 1.5), (1.0, 6.0)
_END_TO_END, _WIDER_RANGE, _MOST_BY_DEGREES = (1.5, 3.0), 3, 64  # the same for a whole axis; against others; its length
_SHARE_UNLIKE = 0.3  # of neighbours, if none are far apart
_SHARE_BLANK = 0.75  # of pictures, that have one value in all four corners


def are_enough(stated: Axis, samples: Sequence[np.ndarray], kind: str) -> bool:
    """For `resolve_axis`, which makes do with fewer if there are no more."""
    are_large = len(samples) >= _FEWEST_COMPARED and len(samples) * samples[0].size >= _ENOUGH_ELEMENTS
    return _shape_tells(stated, samples[0].shape, kind) or are_large or len(samples) >= MOST_COMPARED


def _shape_tells(stated: Axis, shape: tuple[int, ...], kind: str) -> bool:
    if stated != "auto" or kind in ("Image", "Video", "PIL") or not shape:
        return True
    if len(shape) == 3 and (axis := channel_axis(shape, kind)) is not None:
        short, long = sorted(shape[:axis] + shape[axis + 1 :])
        return shape[axis] <= MOST_COLOURS < short and (short == long or short >= _SURE_SIDE)
    return len(shape) == 1 and shape[0] <= _WIDEST_ROW


def resolve_axis(stated: Axis, samples: Sequence[np.ndarray], kind: str, nodata: float | None = None) -> int | None:
    """The channel axis counted from the end, or None if all values are one channel."""
    shape = samples[0].shape
    if stated is None or not shape:
        return None
    axis = _likeliest(shape, kind) if stated == "auto" else stated
    if not (_shape_tells(stated, shape, kind) or (axis is None and _are_objects_on_blank_ground(samples))):
        axis = _weighed(axis, shape, _axes_like_channels(samples[:MOST_COMPARED], nodata))
    if axis == "auto" or (axis is not None and not -len(shape) <= axis < len(shape)):
        message = "cannot tell the channel axis" if stated == "auto" else f"there is no axis {stated}"
        fix = "pass channel_axis= with an axis of one sample (-1 for the last), or None for one mean over all values"
        raise unavailable(f"{message} in a sample of shape {list(shape)}", fix, "statistics")
    return None if axis is None else axis % len(shape) - len(shape)


def _likeliest(shape: tuple[int, ...], kind: str) -> Axis:
    """By the shape alone; "auto" again where that favours no reading."""
    if kind in ("Image", "Video"):
        return -3
    if len(shape) == 1:  # a table row, unless it is long enough to be a waveform
        return 0 if shape[0] <= _WIDEST_ROW else "auto"
    if len(shape) == 2:
        short, long = sorted(shape)
        if short == 1 or (short <= _MOST_SIGNALS and long >= _SIGNAL_ASPECT * short):
            return shape.index(short)
        return None if short >= _SHORTEST_GREY_SIDE and long < _PICTURE_ASPECT * short else "auto"
    if len(shape) == 3:
        axis = channel_axis(shape, kind)
        is_a_depth = axis is not None and shape[axis] > _MOST_SIGNALS  # as likely the slices of a volume, or frames
        return "auto" if axis is None or is_a_depth else axis
    few = [axis for axis in (0, 1, len(shape) - 1) if shape[axis] <= MOST_COLOURS]  # a volume, or frames of a video
    if len(few) == 1 or (few[:1] == [0] and len(set(shape[1:])) == 1):
        return few[0]
    return "auto"


def _are_objects_on_blank_ground(samples: Sequence[np.ndarray]) -> bool:
    """Square grey pictures such as MNIST's, whose outer rows and columns are unlike their neighbours."""
    squares = [sample for sample in samples if sample.ndim == 2 and sample.shape[0] == sample.shape[1]]
    are_blank = [len(set(square[:: len(square) - 1, :: len(square) - 1].flat)) == 1 for square in squares]
    return sum(are_blank) >= _SHARE_BLANK * len(samples)


def _weighed(likeliest: Axis, shape: tuple[int, ...], by_values: list[int]) -> Axis:
    """What the shape says against what the values say."""
    if not by_values or likeliest in by_values:
        return likeliest
    if len(by_values) > 1:
        return "auto"
    (axis,) = by_values
    is_square_picture = likeliest is None and shape[0] == shape[1]
    is_credible = likeliest == "auto" or (shape[axis] <= _MOST_SIGNALS and not is_square_picture)
    return axis if is_credible else "auto"


def _axes_like_channels(samples: Sequence[np.ndarray], nodata: float | None) -> list[int]:
    alike = [sample for sample in samples if sample.ndim == samples[0].ndim]
    longest = round(_COMPARED_ELEMENTS ** (1 / alike[0].ndim))
    shape = np.min([sample.shape for sample in alike], 0).clip(max=longest)
    middles = [
        sample[tuple(slice((whole - part) // 2, (whole + part) // 2) for whole, part in zip(sample.shape, shape))]
        for sample in alike
    ]
    stacked = np.stack(middles)
    values = np.ma.masked_invalid(stacked.astype(np.float64))
    if nodata is not None:
        values[stacked == nodata] = np.ma.masked
    lines = {axis: values.swapaxes(0, axis + 1).reshape(size, -1) for axis, size in enumerate(shape) if size > 1}
    if rough := [axis for axis, line in lines.items() if _has_unlike_neighbours(line)]:
        return rough
    # Channels may also differ by degrees. Pictures that differ that much from end to end do so on both axes.
    ranges = sorted((_range_along(line), axis) for axis, line in lines.items())
    if len(alike) < _FEWEST_PAIRS or len(ranges) < 2:
        return []
    (second, _), (widest, axis) = ranges[-2:]
    return [axis] if widest > max(1, _WIDER_RANGE * second) and alike[0].shape[axis] <= _MOST_BY_DEGREES else []


def _range_along(line: np.ma.MaskedArray) -> float:
    """Above 1 if the positions are too unlike to share a mean and a std."""
    mean, std = line.mean(1).compressed(), line.std(1).compressed()
    if not (std > 0).any():
        return 0
    stds, times = _END_TO_END
    return float(max(np.ptp(mean) / np.median(std[std > 0]) / stds, np.ptp(np.log(std[std > 0])) / np.log(times)))


def _has_unlike_neighbours(line: np.ma.MaskedArray) -> bool:
    """`line` has a row of values for each position along one axis."""
    std = line.std(1).filled(0)
    lower, higher = np.minimum(std[1:], std[:-1]), np.maximum(std[1:], std[:-1])
    with np.errstate(all="ignore"):
        shift = _sure_difference(line) / np.sqrt((lower**2 + higher**2) / 2)
        spreads_differ = _sure_difference(abs(line - line.mean(1, keepdims=True))) > 0
        ratio = np.where(spreads_differ & (lower > 0), higher / lower, 1)  # a blank border is no channel
    unlike, far_apart = ((shift > stds) | (ratio > times) for stds, times in (_UNLIKE, _FAR_APART))
    return bool(far_apart.any() or unlike.mean() >= _SHARE_UNLIKE)


def _sure_difference(line: np.ma.MaskedArray) -> np.ndarray:
    """How far apart the means of neighbours are, or 0 where that may be chance."""
    steps = line[1:] - line[:-1]
    size, error = abs(steps.mean(1)).filled(0), (steps.std(1, ddof=1) / np.sqrt(steps.count(1))).filled(np.inf)
    return np.where((size > _STANDARD_ERRORS * error) & (steps.count(1) >= _FEWEST_PAIRS), size, 0)
