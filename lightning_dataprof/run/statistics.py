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


def settle(audit: Audit, feeds: Sequence[Feed], stepper: LightningStepper, model: Any, kept: Saved) -> Saved:
    """Fill in every AutoNormalize: from what is pinned, what is `kept`, or else the training feeds."""
    steps = find_normalizers([feed.uses for feed in feeds], stepper.datamodule, model)
    before, pinned = [step.stats for step in steps], pinned_in(steps)
    saved = kept | pinned
    audit.add(pinned_against(pinned, kept))
    fill(steps, saved)  # whatever happens next, none keeps values from other weights
    training = [feed for feed in feeds if feed.split == "train"]
    if training and not all(step.pinned for step in steps):
        fitting = Fitting(training, stepper.past_loader(model, training[0]), audit.ranks)
        fitting.complete(steps, saved)
        audit.add(fitting.findings)
    for feed in feeds if before != [step.stats for step in steps] else ():
        if feed.workers:
            feed.loader._iterator = None  # persistent workers from before hold a copy of the old values
    audit.report.stats = {name: Stats.from_dict(stats) for name, stats in saved.items()}
    return saved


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
        datamodule, trains = self.trainer.datamodule, any(feed.split == "train" for feed in feeds)
        kept = ({} if trains else getattr(datamodule, "_stats_by_hand", {})) | stats_of(self.model)
        self.saved = kept
        self.saved = settle(self.audit, feeds, LightningStepper(datamodule, self.trainer), self.model, kept)
        if trains:
            self.on_loan = kept
            give_stats(self.trainer, self.saved)

    def refill(self, feeds: Sequence[Feed]) -> None:
        """A loader hook may make new transforms each time that it is called."""
        fill(find_normalizers([feed.uses for feed in feeds]), self.saved or {})

    def give_back(self) -> None:
        """Weights that took no step are not bound to the statistics of a run that failed, or only tuned."""
        if self.on_loan is not None:
            give_stats(self.trainer, self.on_loan)
