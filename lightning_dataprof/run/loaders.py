"""Builds a run's loaders a little early, without the run noticing."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from ..checks.splits import empty_dataset
from ..findings import Finding
from ..pipeline.feeds import Feed
from ..pipeline.objects import RandomState
from . import _lightning


def flatten(loaders: Any) -> list[Any]:
    """The loaders in what a loader hook returned."""
    if hasattr(loaders, "flattened"):
        return list(loaders.flattened)
    if type(loaders) in (list, tuple) or isinstance(loaders, Mapping):
        return [
            one for part in (loaders.values() if isinstance(loaders, Mapping) else loaders) for one in flatten(part)
        ]
    return [] if loaders is None else [loaders]


def feeds_of(split: str, loaders: Any, trainer: Any = None) -> list[Feed]:
    flat = flatten(loaders)
    feeds = [Feed(split, loader, split if len(flat) == 1 else f"{split}[{n}]", n) for n, loader in enumerate(flat)]
    for feed in feeds if trainer is not None else ():
        feed.most_batches = _most_batches(trainer, feed)
        feed.reshuffled = split == "train" and _lightning.injects_sampler(trainer) and not trainer.overfit_batches
    return feeds


def _most_batches(trainer: Any, feed: Feed) -> float:
    most = getattr(trainer, f"limit_{feed.split}_batches")
    if isinstance(most, float):
        most = (
            math.inf
            if most == 1 or feed.stream or not hasattr(feed.sampler, "__len__")
            else int(most * len(feed.loader))
        )
    if feed.split == "train" and trainer.max_steps > 0:
        most = min(most, trainer.max_steps * trainer.accumulate_grad_batches)
    return most * trainer.world_size


def is_used(trainer: Any, split: str, source: Any) -> bool:
    has_step = _lightning.overrides(trainer.lightning_module, _lightning.STEP_HOOKS[split])
    return has_step and getattr(trainer, f"limit_{split}_batches") != 0 and source.is_defined()


@dataclass
class Early:
    """What a loader hook returned ahead of its time, and what calling it did to the random state."""

    loaders: Any
    before: RandomState
    after: RandomState | None  # None if it drew nothing
    epoch: int

    @classmethod
    def request(cls, trainer: Any, split: str, hook: Callable[[], Any]) -> Early:
        holder = trainer.datamodule or trainer.lightning_module
        before = RandomState(holder)
        try:
            with _lightning.in_stage(trainer, split):
                return cls(hook(), before, None if before.current else RandomState(holder), trainer.current_epoch)
        finally:
            before.restore()

    def hand_over(self, trainer: Any) -> bool:
        """Whether these loaders are just what calling the hook now would give. If so, it is as if it had been."""
        if self.epoch != trainer.current_epoch or (self.after and not self.before.current):
            return False
        if self.after:
            self.after.restore()
        return True


def explain_hook_failure(split: str, error: Exception) -> Finding | None:
    """A shuffling DataLoader refuses an empty dataset, with a message about `num_samples`."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        dataset = frame.f_locals.get("dataset")
        if isinstance(frame.f_locals.get("self"), DataLoader) and hasattr(dataset, "__len__") and not len(dataset):  # type: ignore[arg-type]
            return empty_dataset(split, dataset, error)
    return None


def built_training_data(holder: Any) -> Feed | None:
    """The training data that a DataModule already holds, found without calling anything of the user's."""
    for name, item in getattr(holder, "__dict__", {}).items():
        if (
            "train" in name.lower()
            and isinstance(item, (Dataset, DataLoader))
            and not isinstance(item, IterableDataset)
        ):
            return Feed.of(item) if hasattr(item, "__len__") else None
    return None
