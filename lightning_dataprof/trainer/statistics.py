"""Statistics belong to the weights: they are kept on the model, and travel in its checkpoints."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import Trainer

from ..stats.ownership import Saved, Statistics
from ..stats.result import Stats, read_checkpoint, unavailable, write_checkpoint
from . import hooks

_ATTRIBUTE = "_dataprof_stats"  # plain values only, so that the model pickles without this package


def stats_of(model: object) -> Saved:
    return dict(getattr(model, _ATTRIBUTE, {}))


def give_stats(trainer: Trainer, saved: Saved) -> None:
    attributes = vars(trainer.lightning_module)
    attributes.pop(_ATTRIBUTE, None)
    if saved:
        attributes[_ATTRIBUTE] = dict(saved)
        hooks.edit_checkpoints(trainer, _into_checkpoint)


def _into_checkpoint(model: object, checkpoint: dict[str, Any]) -> None:
    if saved := stats_of(model):
        write_checkpoint(checkpoint, saved)


class WeightsStatistics:
    """Moves statistics between the model and one run's `Statistics`."""

    def __init__(self, trainer: Trainer, statistics: Statistics) -> None:
        self.trainer, self.statistics, self.model = trainer, statistics, trainer.lightning_module
        self._first_step: int | None = None  # None until the run has asked for a loader
        self._trains = False
        give_stats(trainer, stats_of(self.model))

    def restore(self, checkpoint: dict[str, Any]) -> None:
        restored, in_use = read_checkpoint(checkpoint), self.statistics.saved
        if self._first_step is None:
            give_stats(self.trainer, restored)
        elif any(Stats.from_dict(one) != Stats.from_dict(in_use.get(name, one)) for name, one in restored.items()):
            message = "the checkpoint was restored after the loaders had started, and holds other statistics"
            raise unavailable(message, "pin them: AutoNormalize(stats=Stats.from_checkpoint(path))")

    def start(self, trains: bool) -> None:
        self._first_step, self._trains = self.trainer.global_step, trains
        by_hand = {} if trains else getattr(getattr(self.trainer, "datamodule", None), "_stats_by_hand", {})
        self.statistics.keep(by_hand | stats_of(self.model))

    def lend(self) -> None:
        """Training binds the weights to the run's statistics, from its first step on."""
        if self._trains:
            give_stats(self.trainer, self.statistics.saved)

    def finish(self) -> None:
        """Weights that took no step are not bound to the statistics of a run that failed, or only tuned."""
        if self._trains and self._first_step == self.trainer.global_step:
            give_stats(self.trainer, self.statistics.kept)
