"""`fill_stats`: statistics for an AutoNormalize that no Trainer fills."""

from __future__ import annotations

from typing import Any

import torch

from ..findings import Log
from ..observe.generators import generators_kept
from ..observe.loader import Loader
from ..stats.normalize import find_normalizers
from ..stats.ownership import Statistics
from ..stats.result import Stats, unavailable
from ..stats.weights import Belongings, stop_sharing_steps
from .stepper import LightningStepper


def fill_stats(train: Any, *others: Any, model: torch.nn.Module | None = None) -> dict[str, Stats]:
    """Fill in every `AutoNormalize` from the training data, with no Trainer. The values stay until the next call.

    Args:
        train: The training dataset, loader or stream.
        others: Datasets, loaders or transforms of the other splits, whose AutoNormalize get the same values.
        model: A module that holds an AutoNormalize, or that was trained with one and so keeps its values.

    Returns:
        The statistics by name. The unnamed AutoNormalize's are "default".

    Raises:
        DataProfError: If the statistics cannot be computed, or no training sample reaches an AutoNormalize.
    """
    loader, log = Loader.of(train), Log()
    statistics = Statistics(log, LightningStepper(model, None), trusts_streams=True)
    if model is not None:
        stop_sharing_steps(model)
    statistics.keep(Belongings.of(model))
    steps = find_normalizers(loader.uses, others, model)
    before = {step: (step.stats, step.pinned) for step in steps if step.filled_by_hand or not step.pinned}
    try:
        for step in before:
            step.pinned = False
        with generators_kept():
            statistics.fill([loader])
        if not statistics.saved:
            fix = "put one among its transforms, or pass model= if the model holds it; compute_stats needs none"
            raise unavailable("no training sample reaches an AutoNormalize", fix)
        statistics.give(steps)
    except BaseException:
        for step, (stats, pinned) in before.items():
            step.stats, step.pinned = stats, pinned
        raise
    for step in before:
        step.pinned = step.filled_by_hand = step.stats is not None
    log.tell()
    return {name: Stats.from_dict(entry) for name, entry in statistics.saved.items()}
