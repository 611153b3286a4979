"""How an AutoNormalize holds its values: for its deep copies, and in a `state_dict`."""

from __future__ import annotations

from typing import Any

import torch

from .applying import Constants
from .result import Stats, unavailable

_HEADER = 3  # a one, the number of channels, and the channel axis
_ROOM = 1024  # channels
_BYTES = 8  # of a float64
_NEARLY_WHOLE = 0.1


class Held:
    """The values of one step. A model is often copied before they are computed, as for an EMA, so a copy may follow."""

    def __init__(self, stats: Stats | None = None, entry: dict[str, Any] | None = None, loaded: bool = False) -> None:
        self.entry = entry  # what a checkpoint says of them, once they belong to weights; they then never change
        self.loaded = loaded  # with weights that the step knows nothing of
        self.successor: Held | None = None
        self.hold(stats)

    def hold(self, stats: Stats | None) -> None:
        self.stats, self.constants = stats, Constants.of(stats) if stats else None
        self.original: Held | None = None
        self.offered: torch.Tensor | None = None  # an empty state, into which an EMA may write

    @property
    def current(self) -> Held:
        followed = self.original.current if self.original is not None else None
        if followed is not None and followed.stats is not None:
            return followed
        if self.offered is not None and (written := unpacked(self.offered)):
            self.hold(written)
            self.entry, self.loaded = written.to_dict(), True
        return self

    def for_other_values(self) -> Held:
        if self.entry is None:
            return self
        self.successor = self.successor or Held()
        return self.successor

    def follower(self) -> Held:
        """It has these values until the step gets its next ones."""
        twin = Held(self.current.stats)
        twin.original = self.for_other_values()
        return twin


def packed(stats: Stats | None) -> torch.Tensor:
    """One float32 tensor that survives what people do to a `state_dict`.

    A moving average may begin before there are values. So the shape is the same with and without them, it is all zeros
    without, and the leading one tells by how much an average has scaled it. The first row has the values, which can be
    averaged with other values. The rest has their bytes, which are exact in half precision too.
    """
    values = [] if stats is None else [1, len(stats.mean), stats.channel_axis or 0, *stats.mean, *stats.std]
    row = torch.tensor(values + [0] * (_HEADER + 2 * _ROOM - len(values)), dtype=torch.float64, device="cpu")
    return torch.cat([row[None].float(), row.view(torch.uint8).view(-1, _BYTES).T.float()])


def unpacked(state: torch.Tensor) -> Stats | None:
    rows = state.detach().cpu().double()
    if not rows[0, 0]:
        return None
    values, its_bytes = (rows / rows[0, 0]).split([1, _BYTES])
    if (its_bytes - its_bytes.round()).abs().max() < _NEARLY_WHOLE:
        values = its_bytes.round().T.contiguous().to(torch.uint8).view(torch.float64)
    elif state.dtype.itemsize < torch.float32.itemsize:
        raise unavailable("its state was averaged in half precision", "keep that entry of the state_dict in float32")
    numbers = values.flatten().tolist()
    channels, axis = map(round, numbers[1:_HEADER])
    return Stats(numbers[_HEADER:][:channels], numbers[_HEADER + channels :][:channels], channel_axis=axis or None)
