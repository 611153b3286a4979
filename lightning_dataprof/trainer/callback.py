"""`DataProfiler`: the way in. It attaches to each run of its Trainer; go on reading in attachment.py."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningModule, Trainer

from ..findings import DataProfWarning, FailOn, Gap, Why
from ..inspection import Options
from ..observe.objects import is_trainer
from ..report.report import Report
from ..rules.contract import Spec
from .attachment import ReportHolder, attach
from .hooks import callbacks_of
from .profile import Profile

if TYPE_CHECKING:
    OldCallback = object
else:  # with both bases, the Trainers and CLIs of both namespaces accept it
    from pytorch_lightning import Callback as OldCallback


class DataProfiler(ReportHolder, Callback, OldCallback):
    """Checks the data before training, fills in `AutoNormalize`, and logs memory and throughput.

    Args:
        expect: A contract for the batches: maps a field's position or key (nested keys joined by dots) to a `Spec`.
        fail_on: Which findings stop the run: "error", "warning" (errors too) or "never".
        ignore: Codes of findings to drop, such as "eval-augmented".
        budget: The most seconds that the checks add before the first step.
        verbose: Whether to print the report.

    Attributes:
        report: What was found, also after a run that failed.
    """

    def __init__(
        self,
        expect: dict[str | int, Spec] | None = None,
        fail_on: FailOn = "error",
        ignore: Sequence[str] = (),
        budget: float = 3.0,
        verbose: bool = True,
    ) -> None:
        self.options = Options.of(expect, fail_on, ignore, budget)
        self.verbose = verbose
        self.report = Report.of_nothing(Gap("everything", Why.NOT_REACHED, "no Trainer has run with this callback"))
        self._profile: Profile | None = None

    def setup(self, trainer: Trainer | None = None, pl_module: LightningModule | None = None, stage: str = "") -> None:
        if trainer is None or not is_trainer(trainer):
            return self.on_after_setup()
        if next(callback for callback in callbacks_of(trainer) if isinstance(callback, DataProfiler)) is not self:
            return None  # the first one does the work, and the others get its report
        options, datamodule = self.options, getattr(trainer, "datamodule", None)
        if isinstance(datamodule, ReportHolder):
            options = options.joined(datamodule._dataprof_options())
        if attachment := attach(trainer, options, self, self.verbose, with_profile=True):
            self._profile = attachment.profile
            attachment.undo.callback(setattr, self, "_profile", None)
        return None

    def _dataprof_options(self) -> Options:
        return self.options

    def on_after_setup(self, *_: Any, **__: Any) -> None:
        """Called by Fabric, which has no loops to attach to."""
        reason = "DataProfiler does nothing in a Fabric; call check(loader, model) before your loop"
        self.report = Report.of_nothing(Gap("everything", Why.NOT_REACHED, reason))
        warnings.warn(reason, DataProfWarning, stacklevel=1)

    # These take any arguments, because `fabric.call` passes whatever its caller likes.

    def on_train_start(self, *_: Any, **__: Any) -> None:
        if self._profile is not None:
            self._profile.stop_clocks()  # a loader with no length has been read from already

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self._profile is not None:
            self._profile.drop_empty_batch()

    def on_train_epoch_end(self, *_: Any, **__: Any) -> None:
        if self._profile is not None:
            self._profile.end_epoch("train")

    def on_validation_epoch_end(self, *_: Any, **__: Any) -> None:
        if self._profile is not None:
            self._profile.end_epoch("val")
