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
from ..pipeline.objects import random_state, set_random_state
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
    before: list[Any]
    after: list[Any]
    epoch: int

    @classmethod
    def request(cls, trainer: Any, split: str, hook: Callable[[], Any]) -> Early:
        before = random_state()
        try:
            with _lightning.in_stage(trainer, split):
                return cls(hook(), before, random_state(), trainer.current_epoch)
        finally:
            set_random_state(before)

    def hand_over(self, trainer: Any) -> bool:
        """Whether these loaders are just what calling the hook now would give. If so, it is as if it had been."""
        draws = self.before != self.after
        if self.epoch != trainer.current_epoch or (draws and random_state() != self.before):
            return False
        if draws:
            set_random_state(self.after)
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
