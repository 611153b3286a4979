"""`ChannelStats`: the accumulator as a torchmetrics Metric."""

from __future__ import annotations

import math
from dataclasses import fields
from typing import Any

import torch
from torchmetrics import Metric

from ..findings import DataProfError, Finding
from ..observe.values import as_array
from .axes import Axis, are_enough, resolve_axis
from .moments import Moments, Rows, merged
from .result import Stats, unavailable


def _pack(moments: Moments) -> torch.Tensor:
    # The bits of float64 in an integer tensor: a parent module's `.to(bfloat16)` leaves those alone.
    return torch.stack([getattr(moments, field.name) for field in fields(moments)]).view(torch.int64)


def _unpack(state: torch.Tensor) -> Moments:
    return Moments(*(state.cpu() if state.is_mps else state).view(torch.float64))


def _merge_states(states: torch.Tensor) -> torch.Tensor:
    return _pack(merged(map(_unpack, states))).to(states.device)


class ChannelStats(Metric):
    """Per-channel mean and std over the batches given to `update`, reduced on their own device.

    `compute` returns a `Stats`. Each sample weighs the same, whatever its size.

    Args:
        num_channels: Needed only if some rank may never call `update`.
        channel_axis: The axis of one sample that holds its channels. None pools all values; "auto" infers it.
        nodata: A value to leave out, such as -9999 or NaN.

    Example:
        >>> metric = ChannelStats()
        >>> metric.update(torch.tensor([[1.0, 10.0], [3.0, 10.0]]))
        >>> metric.compute().mean
        (2.0, 10.0)
    """

    full_state_update = True  # the shape of the state is not known before the first batch
    is_differentiable = False
    moments: torch.Tensor
    samples: torch.Tensor

    def __init__(
        self, num_channels: int | None = None, channel_axis: Axis = "auto", nodata: float | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.channel_axis, self.nodata = channel_axis, nodata
        self._axis: int | None = None
        nothing = torch.tensor([0, 0, 0, math.inf, -math.inf], dtype=torch.float64)[:, None].repeat(
            1, num_channels or 0
        )
        self.add_state("moments", nothing.view(torch.int64) if num_channels else nothing.long(), _merge_states)
        self.add_state("samples", torch.tensor(0), "sum")

    def update(self, batch: torch.Tensor) -> None:
        if not len(batch):
            return
        known = self.moments.shape[1]
        if not known or self._axis is None:
            self._axis = resolve_axis(self.channel_axis, self._first_samples(batch), "tensor", self.nodata)
        batch = batch.detach().as_subclass(torch.Tensor)
        moved = batch[:, None] if self._axis is None else batch.movedim(self._axis, 1)
        if known and moved.shape[1] != known:
            raise ValueError(f"expected {known} channels, got {moved.shape[1]} in a batch of shape {list(batch.shape)}")
        nodata = self.nodata
        if nodata is not None and batch.is_floating_point():
            nodata = torch.tensor(nodata, dtype=batch.dtype).item()  # as it was rounded when it was stored
        moved = moved.cpu() if moved.is_mps else moved  # which has no float64
        values = moved.reshape(*moved.shape[:2], -1)
        blocks = values.split(16) if values.is_cpu and values.shape[-1] > 1024 else [values]  # to stay in the cache
        new = merged(Moments.of(Rows.of(block, nodata)) for block in blocks)
        self.moments = _pack(_unpack(self.moments.to(batch.device)).merge(new) if known else new).to(batch.device)
        self.samples += len(batch)

    def _first_samples(self, batch: torch.Tensor) -> list[Any]:
        """On the host, and no more than are needed to tell the channel axis."""
        samples: list[Any] = []
        for sample in batch:
            samples.append(as_array(sample))
            if are_enough(self.channel_axis, samples, "tensor"):
                break
        return samples

    def compute(self) -> Stats:
        if not self.samples or not _unpack(self.moments).weight.all():
            raise unavailable("a channel has had no values yet", "call update with a batch first", "ChannelStats")
        moments = _unpack(self.moments.cpu())
        if not moments.m2.isfinite().all():
            message, fix = "a batch held NaN or inf", "mend it, or pass nodata=float('nan') to leave NaN out"
            raise DataProfError([Finding("non-finite", "error", "ChannelStats", message, fix)])
        return Stats.from_moments(moments, samples=int(self.samples), exact=True, error=0.0, channel_axis=self._axis)
