"""Draws from a sampler of the user's own, in the loader's venue, to learn which samples it yields."""

from __future__ import annotations

import itertools
import numbers
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from . import venue
from .child import Lost, heartbeat
from .datasets import Indices, as_indices
from .generators import reseed
from .loader import Loader

_DRAWING_SECONDS, _MOST_DRAWS = 0.2, 200_000  # for the first batches
_STARTING_SECONDS = 2.0  # a sampler may sort or bucket everything before its first batch
_MOST_EPOCHS = 200  # a sampler that still yields new indices by then has no split that can be told
_ENDLESS = 10_000  # times the dataset's length; a longer epoch is not drawn to its end
_DRAWS_PER_SAMPLE = 20  # with no new index, after which an endless sampler has shown all that it has


def first_batches(loader: Loader) -> list[list[int]] | Lost | None:
    """The first batches of one epoch. None if they are not made of integers, or the sampler fails."""

    def draw() -> list[list[int]] | None:
        stop, batches, count = time.monotonic() + _DRAWING_SECONDS, [], 0
        try:
            for batch in _one_epoch(loader):
                if not all(isinstance(index, numbers.Integral) for index in batch):
                    return None
                batches.append([int(index) for index in batch])
                count += len(batch)
                if count >= _MOST_DRAWS or len(batches) >= loader.most_batches or time.monotonic() > stop:
                    break
        except Exception:  # the run itself will show what is wrong with the sampler
            return None
        return batches

    return venue.run_once(loader, draw, deadline=time.monotonic() + _STARTING_SECONDS)


def whole_split(loader: Loader) -> Indices | Lost | None:
    """Every index that the sampler can yield, or None if that cannot be told."""
    if (known := loader.known_indices) is not None:
        return np.unique(known) if isinstance(known, np.ndarray) else known
    return venue.run_once(loader, lambda: _draw_until_nothing_is_new(loader))


def _draw_until_nothing_is_new(loader: Loader) -> np.ndarray | None:
    length, seen, stale_epochs = len(loader.dataset), set[int](), 0
    endless = not hasattr(loader.sampler, "__len__") or len(loader.sampler) > _ENDLESS * length
    for epoch in range(_MOST_EPOCHS):
        reseed(epoch)
        for sampler in (loader.sampler, getattr(loader.sampler, "sampler", None)):
            if sampler is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        before, last_new = len(seen), 0
        for draw, index in enumerate(itertools.chain.from_iterable(_one_epoch(loader))):
            if not isinstance(index, numbers.Integral):
                return None
            if index not in seen:
                seen.add(int(index))
                last_new = draw
            heartbeat(draw)
            if len(seen) == length or (endless and draw > 2 * last_new + _DRAWS_PER_SAMPLE * length):
                break
        stale_epochs = stale_epochs + 1 if len(seen) == before else 0
        if len(seen) == length or stale_epochs >= max(2, epoch // 2 + 1):
            return as_indices(sorted(seen))
    return None


def _one_epoch(loader: Loader) -> Iterator[list[Any]]:
    batches = loader.source.batch_sampler if loader.batched else ([index] for index in loader.source.sampler)
    return (batch.tolist() if isinstance(batch, torch.Tensor) else list(batch) for batch in batches)
