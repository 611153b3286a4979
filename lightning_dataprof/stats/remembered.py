"""How the data was prepared that some weights were trained on."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from ..observe.preparation import Preparation, Scale
from .result import Memento, Stats


def remembered_preparation(memento: Memento, applied: Collection[str]) -> Preparation | None:
    """A checkpoint in format 1 has only statistics, which still tell that its input was standardized."""
    if memento.preparation is not None:
        return Preparation.from_dict(memento.preparation)
    if applied or len(memento.stats) != 1:
        return None
    (stats,) = map(Stats.from_dict, memento.stats.values())
    if not stats.min:
        return None
    ends = np.subtract([stats.min, stats.max], stats.mean) / stats.divisors
    return Preparation([(stats.mean, stats.divisors)], True, Scale(stats.samples, ends.min(), ends.max(), 0, 1))
