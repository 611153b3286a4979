"""Carries what the weights remember of their data between the model, its checkpoints and one run."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Trainer

from ..inspection import Inspection
from ..stats.ownership import Weights
from ..stats.result import CHECKPOINT_KEY, Memento, Stats, unavailable
from ..stats.weights import Belongings, adopt, bind, digest_of, memento_of, with_digest
from . import hooks

_from_checkpoints: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
_in_training: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


# Weights are also saved and loaded with no Trainer, and so with no callback.


def _on_load_from_checkpoint(load: Callable[..., Any], kind: type, checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
    loaded = load(kind, checkpoint, *args, **kwargs)
    if isinstance(loaded, torch.nn.Module):
        _adopt_checkpoint(loaded, checkpoint)
    return loaded


def _adopt_checkpoint(model: torch.nn.Module, checkpoint: dict[str, Any]) -> None:
    adopt(model, Memento.read(checkpoint), checkpoint.get("state_dict", ()))
    _from_checkpoints.add(model)


def _on_state_dict(save: Callable[..., None], model: Any, destination: Any, prefix: str, *rest: Any) -> None:
    save(model, destination, prefix, *rest)
    memento_of(model).write(getattr(destination, "_metadata", {}).get(prefix[:-1], {}))


def _on_load_state_dict(load: Callable[..., None], model: Any, state: Any, prefix: str, meta: Any, *rest: Any) -> None:
    if CHECKPOINT_KEY in meta and model not in _in_training:  # where an EMA may swap in a state from before the run
        adopt(model, Memento.read(meta))
    load(model, state, prefix, meta, *rest)


hooks.patch_for_good("load_from_checkpoint", _on_load_from_checkpoint)
hooks.patch_for_good("state_dict", _on_state_dict)
hooks.patch_for_good("load_state_dict", _on_load_state_dict)


def keep_in_checkpoints(trainer: Trainer) -> None:
    if memento_of(trainer.lightning_module):
        hooks.edit_checkpoints(trainer, _into_checkpoint)


def _into_checkpoint(model: object, checkpoint: dict[str, Any]) -> None:
    memento_of(model).write(checkpoint)


class WeightsStatistics:
    """Between the model and one run's `Inspection`."""

    def __init__(self, trainer: Trainer, inspection: Inspection, trains: bool) -> None:
        self.trainer, self.inspection, self.statistics = trainer, inspection, inspection.statistics
        self.model, self.trains = trainer.lightning_module, trains
        self._before = Memento()
        self._progress: tuple[int, int] | None = None  # None until the run has asked for a loader
        self._digest = 0
        keep_in_checkpoints(trainer)

    def restore(self, checkpoint: dict[str, Any]) -> None:
        restored, in_use = Memento.read(checkpoint).stats, self.statistics.saved
        if self._progress is None:
            _adopt_checkpoint(self.model, checkpoint)
            keep_in_checkpoints(self.trainer)
        elif any(Stats.from_dict(one) != Stats.from_dict(in_use.get(name, one)) for name, one in restored.items()):
            message = "the checkpoint was restored after the loaders had started, and holds other statistics"
            raise unavailable(message, "pin them: AutoNormalize(stats=Stats.from_checkpoint(path))")

    def start(self) -> None:
        """Every rank must call this."""
        self._progress, self._before = self._progress_now(), memento_of(self.model)
        belongings = Belongings.of(self.model)
        if self.trains:
            self._digest = digest_of(self.model)
            is_reset = any(self.inspection.ranks.gather(belongings.are_of_no_weights(self.model)))
            belongings = Belongings() if is_reset else belongings
            self.inspection.on_training_data_seen = self._lend
            _in_training.add(self.model)
        else:
            by_hand = getattr(getattr(self.trainer, "datamodule", None), "_stats_by_hand", {})
            belongings = replace(belongings, saved=by_hand | belongings.saved)
            self.inspection.trained_on = self._before
        self.statistics.weights = Weights.CHECKPOINT if self.model in _from_checkpoints else Weights.UNKNOWN
        self.statistics.keep(belongings)

    def _progress_now(self) -> tuple[int, int]:
        """Weights may be fitted with no step of an optimizer: in closed form, or as a bank of features."""
        return self.trainer.global_step, hooks.training_batches_done(self.trainer)

    def _lend(self) -> None:
        """So that every checkpoint of the run has them."""
        self.inspection.memento().write(vars(self.model))
        keep_in_checkpoints(self.trainer)

    def finish(self, error: BaseException | None) -> None:
        """Weights are not bound to the statistics of a run that failed at once, or only tuned."""
        _in_training.discard(self.model)
        if not self.trains or self._progress is None:
            return
        has_changed = digest_of(self.model) != self._digest
        if self._progress == self._progress_now() and not (has_changed and error is None):
            return self._before.write(vars(self.model))
        memento = self.inspection.memento()
        if has_changed and not self.statistics.kept:
            memento = replace(memento, stats=with_digest(memento.stats, self._digest))
        bind(self.model, memento)
        return keep_in_checkpoints(self.trainer)
