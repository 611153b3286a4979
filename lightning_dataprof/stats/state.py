"""How an AutoNormalize holds its values: for its deep copies, and in a `state_dict`."""

from __future__ import annotations

from typing import Any

import torch

from .applying import Constants
from .result import Stats

_HEADER = 3  # a one, the number of channels, and the channel axis
_ROOM = 1024  # channels
_PARTS = 3  # of float32, which add up to a float64 exactly. MPS has no float64.


class Held:
    """A copy of a model is often made before there are statistics, as for an EMA. It gets those of its `original`."""

    def __init__(self, stats: Stats | None = None, entry: dict[str, Any] | None = None) -> None:
        self.entry = entry  # what a checkpoint says of them, once they belong to weights
        self.hold(stats)

    def hold(self, stats: Stats | None) -> None:
        self.stats, self.constants = stats, Constants.of(stats) if stats else None
        self.original: Held | None = None

    @property
    def current(self) -> Held:
        return self if self.original is None else self.original.current

    def copy(self) -> Held:
        now = self.current
        twin = Held(now.stats, now.entry)
        twin.original = self if now.stats is None else None
        return twin


def packed(stats: Stats | None) -> torch.Tensor:
    """One tensor that survives a moving average over a `state_dict`, also one that began before there were values.

    So its shape is the same with and without them, and it is all zeros without. An average then only scales it, and
    the leading one tells by how much.
    """
    values = [] if stats is None else [1, len(stats.mean), stats.channel_axis or 0, *stats.mean, *stats.std]
    rest = torch.tensor(values + [0] * (_HEADER + 2 * _ROOM - len(values)), dtype=torch.float64, device="cpu")
    parts = []
    for _ in range(_PARTS):
        parts.append(rest.float())
        rest = rest - parts[-1]
    return torch.stack(parts)


def unpacked(state: torch.Tensor) -> Stats | None:
    values = state.detach().cpu().double().sum(0)
    if not values[0]:
        return None
    values = values / values[0]
    channels, axis = (round(number) for number in values[1:_HEADER].tolist())
    mean, std = values[_HEADER : _HEADER + 2 * channels].view(2, channels).tolist()
    return Stats(mean, std, channel_axis=axis or None)
