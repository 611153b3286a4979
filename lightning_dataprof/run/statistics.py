"""Statistics belong to the weights: they are kept on the model, and travel in its checkpoints."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..audit import Audit
from ..findings import DataProfError, Finding
from ..pipeline.feeds import Feed
from ..stats.fitting import Fitting, Saved, fill, pinned_against, pinned_in
from ..stats.normalize import find_normalizers
from ..stats.result import Stats, read_checkpoint, write_checkpoint
from . import _lightning
from .stepper import LightningStepper

_ATTRIBUTE = "_dataprof_stats"  # plain values only, so that the model pickles without this package


def stats_of(model: Any) -> Saved:
    return dict(getattr(model, _ATTRIBUTE, {}))


def give_stats(trainer: Any, saved: Saved) -> None:
    attributes = vars(trainer.lightning_module)
    attributes.pop(_ATTRIBUTE, None)
    if saved:
        attributes[_ATTRIBUTE] = saved
        _lightning.edit_checkpoints(trainer, _into_checkpoint)


def _into_checkpoint(model: Any, checkpoint: dict[str, Any]) -> None:
    if saved := stats_of(model):
        write_checkpoint(checkpoint, saved)


class RunStatistics:
    def __init__(self, trainer: Any, audit: Audit) -> None:
        self.trainer, self.audit, self.model = trainer, audit, trainer.lightning_module
        self.saved: Saved | None = None  # None until this run has settled them
        self.on_loan: Saved | None = None  # what the model had before, until it takes a step with the new ones
        if stats_of(self.model):
            _lightning.edit_checkpoints(trainer, _into_checkpoint)

    def restore(self, checkpoint: dict[str, Any]) -> None:
        restored = read_checkpoint(checkpoint)
        if self.saved is None:
            give_stats(self.trainer, restored)
        elif any(
            Stats.from_dict(stats) != Stats.from_dict(self.saved.get(name, stats)) for name, stats in restored.items()
        ):
            message = "the checkpoint was restored after the loaders had started, and holds other statistics"
            fix = "pin them: AutoNormalize(stats=Stats.from_checkpoint(path))"
            raise DataProfError([Finding("stats-unavailable", "error", "AutoNormalize", message, fix)])

    def settle(self, feeds: Sequence[Feed]) -> None:
        steps, kept = self._steps(feeds), stats_of(self.model)
        training = [feed for feed in feeds if feed.split == "train"]
        fill(steps, kept)  # whatever happens next, none keeps values from other weights
        if steps and training:
            past_loader = LightningStepper(self.trainer.datamodule, self.trainer).past_loader(self.model, training[0])
            fitting = Fitting(training, past_loader, self.audit.ranks)
            self.saved, self.on_loan = fitting.run(steps, kept), kept
            self.audit.add(fitting.findings)
            give_stats(self.trainer, self.saved)
        else:
            pinned = pinned_in(steps)
            self.audit.add(pinned_against(pinned, kept))
            on_purpose = getattr(self.trainer.datamodule, "_stats_by_hand", {})
            self.saved = on_purpose | kept | pinned
        self.refill(feeds)
        self.audit.report.stats = {name: Stats.from_dict(stats) for name, stats in self.saved.items()}

    def refill(self, feeds: Sequence[Feed]) -> None:
        """A loader hook may make new transforms each time that it is called."""
        fill(self._steps(feeds), self.saved or {})
        for feed in feeds:
            if feed.workers and find_normalizers(feed.uses):
                feed.loader._iterator = None  # persistent workers from before hold a copy of the old values

    def give_back(self) -> None:
        """Weights that took no step are not bound to the statistics of a run that failed, or only tuned."""
        if self.on_loan is not None:
            give_stats(self.trainer, self.on_loan)

    def _steps(self, feeds: Sequence[Feed]) -> list[Any]:
        return find_normalizers([feed.uses for feed in feeds], self.trainer.datamodule, self.model)
