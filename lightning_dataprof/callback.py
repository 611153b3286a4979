"""`DataProfiler`: turns Lightning's hooks into calls on one run."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback

from .audit import Options
from .checks.spec import Spec
from .findings import DataProfWarning, FailOn
from .pipeline.failure import error_text
from .report.report import Report
from .run.profiled import ProfiledRun

if TYPE_CHECKING:
    OldCallback = object
else:  # with both bases, the Trainers and CLIs of both namespaces accept it
    from pytorch_lightning import Callback as OldCallback


class DataProfiler(Callback, OldCallback):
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

    _takes_report = True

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
        self.report = Report()
        self._run: ProfiledRun | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._run = None
        if next(callback for callback in trainer.callbacks if isinstance(callback, DataProfiler)) is not self:
            return  # one does the work, and the others get its report
        options = self.options.with_those_of(trainer.datamodule)
        run = None
        try:
            run = ProfiledRun(trainer, options, self.report, self.verbose)
            run.attach()
            run.hooks.callback(setattr, self, "_run", None)
            self._run = run
        except Exception as error:
            if run is not None:
                run.hooks.close()
            self.report.not_checked.append(f"everything: attaching to the Trainer failed with {error_text(error)}")
            warnings.warn(f"lightning_dataprof is off for this run: {error_text(error)}", DataProfWarning, stacklevel=1)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run is not None:
            with self._run.audit.protect("measuring"):
                self._run.stop_clocks()  # a loader with no length has been read from already

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if batch is None and self._run is not None:
            self._run.dropped("train")

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_epoch("train")

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_epoch("val")

    def _end_epoch(self, split: str) -> None:
        if self._run is not None:
            with self._run.audit.protect("logging"):
                self._run.write_point(split, ends_epoch=True)
