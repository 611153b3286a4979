"""`DataProfMixin`: the data checks and statistics for a DataModule, with or without a Trainer."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lightning.pytorch import Trainer

from ..findings import DataProfError, FailOn, Gap, Why
from ..inspection import Inspection, Options
from ..observe.objects import replaced
from ..observe.scan import Setting
from ..report.report import Report
from ..rules.contract import Expect
from ..rules.registry import SPLITS
from ..stats.normalize import find_normalizers, has_unfilled
from ..stats.ownership import Weights, give
from ..stats.result import DEFAULT_NAME, Saved, Stats
from ..stats.weights import Belongings
from . import hooks
from .attachment import ReportHolder, attach
from .requests import STAGE_SPLITS, loaders_by_hand
from .stepper import LightningStepper


class DataProfMixin(ReportHolder):
    """Validates a DataModule's transforms, fills in `AutoNormalize`, and saves the statistics in checkpoints.

    List it before or after ``LightningDataModule``; no ``super()`` call is needed. Under a Trainer the work is done
    when that asks for the loaders. Without one, it is done when ``setup`` ends.

    Attributes:
        expect: Maps batch fields to a `Spec`. Set this and the next three on the class or the instance.
        fail_on: Which findings raise: "error", "warning" or "never". A `DataProfiler`'s own setting comes first.
        ignore: Codes of findings to drop.
        budget: The most seconds that the checks take. A `DataProfiler`'s own setting comes first.
        report: What was found.
    """

    expect: Expect | None = None
    fail_on: FailOn = "error"
    ignore: Sequence[str] = ()
    budget: float = Options.budget
    _dataprof_busy = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Wrapped, not overridden: a plain method would be shadowed when the mixin is listed last.
        _wrap(cls, "setup", DataProfMixin._around_setup)
        for split in SPLITS:
            _wrap(cls, f"{split}_dataloader", DataProfMixin._around_loader_hook)

    @functools.cached_property
    def report(self) -> Report:  # type: ignore[override]
        return Report.of_nothing(Gap("everything", Why.NOT_REACHED, "setup has not been called"))

    @property
    def stats(self) -> Stats | None:
        """The statistics of the unnamed `AutoNormalize`; None until there are any."""
        return self.report.all_stats.get(DEFAULT_NAME)

    def _dataprof_options(self) -> Options:
        return Options.of(self.expect, self.fail_on, self.ignore, self.budget)

    def _running_trainer(self) -> Trainer | None:
        trainer = getattr(self, "trainer", None)
        return trainer if trainer is not None and trainer.state.status == "running" else None

    def _around_setup(self, setup: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._dataprof_busy:
            return setup(*args, **kwargs)
        with unmixed(self):
            result = setup(*args, **kwargs)
            if (trainer := self._running_trainer()) is None:
                self._inspect_by_hand(args[0] if args else kwargs.get("stage"))
            elif getattr(trainer, "datamodule", None) is self and not _is_taken_care_of(trainer):
                attach(trainer, self._dataprof_options(), self, verbose=False, with_profile=False)
        return result

    def _around_loader_hook(self, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with unmixed(self) as outermost:
            loaders = hook(*args, **kwargs)
        # The hook may have made new transforms.
        if outermost and self.report.all_stats and self._running_trainer() is None:
            give([step for step in find_normalizers(loaders) if step.stats is None], self._held_stats())
        return loaders

    def _held_stats(self) -> Saved:
        return {name: stats.to_dict() for name, stats in self.report.all_stats.items()}

    def _inspect_by_hand(self, stage: str | None) -> None:
        splits, stepper = STAGE_SPLITS.get(stage or "", SPLITS), LightningStepper(None, self)
        setting = Setting(has_transfer_hooks=stepper.has_transfer_hooks)
        inspection = Inspection(self._dataprof_options(), setting, self, stepper, asked_for=True)
        inspection.statistics.weights = Weights.NONE
        if "train" not in splits:
            inspection.carry_over(self.report, splits)
            inspection.statistics.keep(Belongings(self._held_stats()))
        self.report = inspection.report
        try:
            with inspection.log.protect("inspecting the DataModule"):
                inspection.by_hand(loaders_by_hand(self, splits, inspection, at_any_cost=has_unfilled(self)))
        except DataProfError as error:
            inspection.note_error(error)
            raise
        finally:
            if "train" in splits:
                self._stats_by_hand = inspection.statistics.saved


def _is_taken_care_of(trainer: Trainer) -> bool:
    """By a `DataProfiler`, or by an earlier call of `setup` in this run."""
    with contextlib.suppress(AttributeError):  # Lightning has changed, which `attach` will say
        if hooks.is_patched(trainer):
            return True
    return any(isinstance(callback, ReportHolder) for callback in hooks.callbacks_of(trainer))


@contextlib.contextmanager
def unmixed(datamodule: object) -> Iterator[bool]:
    """Within this, a DataModule's hooks do only what the user wrote. Yields whether this is the outermost use."""
    outermost = not getattr(datamodule, "_dataprof_busy", False)
    with replaced(datamodule, "_dataprof_busy", True):
        yield outermost


def _wrap(cls: Any, name: str, around: Callable[..., Any]) -> None:
    own, written = cls.__dict__.get(name), getattr(cls, name, None)
    if not inspect.isfunction(written):
        return

    @functools.wraps(written)  # Lightning looks through it to see whether the user wrote the hook
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        return around(self, own.__get__(self) if own else getattr(super(cls, self), name), *args, **kwargs)

    setattr(cls, name, wrapper)
