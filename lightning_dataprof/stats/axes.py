"""Which axis of a sample holds its channels."""

from __future__ import annotations

from typing import Literal

from ..observe.values import MOST_COLOURS, channel_axis
from .result import unavailable

Axis = int | Literal["auto"] | None
_WIDEST_ROW = 1024  # columns; a longer row may be a waveform
_MOST_SIGNALS, _SIGNAL_ASPECT = 32, 8  # channels of a signal, and how many times longer than that it is
_PICTURE_ASPECT = 4  # a grey picture is less than this many times as long as it is wide


def resolve_axis(stated: Axis, shape: tuple[int, ...], kind: str) -> int | None:
    """The channel axis counted from the end, or None if all values are one channel."""
    if stated is None or not shape:
        return None
    axis = _infer(shape, kind) if stated == "auto" else stated
    if axis == "auto" or (axis is not None and not -len(shape) <= axis < len(shape)):
        message = "cannot tell the channel axis" if stated == "auto" else f"there is no axis {stated}"
        fix = "pass channel_axis= with an axis of one sample, or channel_axis=None for one mean over all values"
        raise unavailable(f"{message} in a sample of shape {list(shape)}", fix, "statistics")
    return None if axis is None else axis % len(shape) - len(shape)


def _infer(shape: tuple[int, ...], kind: str) -> Axis:
    """ "auto" again where the shape allows more than one reading."""
    if kind == "Image" or kind == "Video":
        return -3
    if len(shape) == 1:  # a table row, unless it is long enough to be a waveform
        return 0 if shape[0] <= _WIDEST_ROW else "auto"
    if len(shape) == 2:  # a grey image, or the channels of a signal
        short, long = sorted(shape)
        if (short <= MOST_COLOURS < long) or (short <= _MOST_SIGNALS and long >= _SIGNAL_ASPECT * short):
            return shape.index(short)
        return None if long < _PICTURE_ASPECT * short else "auto"
    if len(shape) == 3:
        axis = channel_axis(shape, kind)
        return "auto" if axis is None else axis
    few = [axis for axis in (0, 1, len(shape) - 1) if shape[axis] <= MOST_COLOURS]  # a volume, or frames of a video
    if len(few) == 1 or (few[:1] == [0] and len(set(shape[1:])) == 1):
        return few[0]
    return "auto"
