"""`DataProfMixin`: the data checks and statistics for a DataModule, with or without a Trainer."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .audit import Audit, Options
from .callback import DataProfiler
from .checks.spec import Expect
from .findings import DataProfError, FailOn
from .pipeline.objects import replaced
from .report.report import Report
from .run.offline import STAGE_SPLITS, examine, request_feeds
from .run.run import Run
from .stats.fitting import Saved, fill
from .stats.normalize import find_normalizers
from .stats.result import DEFAULT_NAME, Stats

_LOADER_HOOKS = ("train_dataloader", "val_dataloader", "test_dataloader", "predict_dataloader")


class DataProfMixin:
    """Validates a DataModule's transforms, fills in `AutoNormalize`, and saves the statistics in checkpoints.

    List it before or after ``LightningDataModule``; no ``super()`` call is needed. Under a Trainer the work is done at
    the first loader request. Without one, it is done when ``setup`` ends.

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
    _takes_report = True
    _dataprof_busy = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Wrapped, not overridden: a plain method would be shadowed when the mixin is listed last.
        _wrap(cls, "setup", DataProfMixin._around_setup)
        for hook in _LOADER_HOOKS:
            _wrap(cls, hook, DataProfMixin._around_loader_hook)

    @functools.cached_property
    def report(self) -> Report:
        return Report()

    @property
    def stats(self) -> Stats | None:
        """The statistics of the unnamed `AutoNormalize`; None until there are any."""
        return self.report.stats.get(DEFAULT_NAME)

    def _dataprof_options(self) -> Options:
        return Options.of(self.expect, self.fail_on, self.ignore, self.budget)

    def _running_trainer(self) -> Any:
        trainer = getattr(self, "trainer", None)
        return trainer if trainer is not None and trainer.state.status == "running" else None

    def _around_setup(self, setup: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._dataprof_busy:
            return setup(*args, **kwargs)
        with unmixed(self):
            result = setup(*args, **kwargs)
            if (trainer := self._running_trainer()) is None:
                self._examine_alone(args[0] if args else kwargs.get("stage"))
            elif trainer.datamodule is self and not (Run.is_attached(trainer) or _has_profiler(trainer)):
                Run(trainer, self._dataprof_options(), self.report).attach()
        return result

    def _around_loader_hook(self, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with unmixed(self) as outermost:
            loaders = hook(*args, **kwargs)
        if outermost and self.report.stats and self._running_trainer() is None:  # the hook may have made new transforms
            fill([step for step in find_normalizers(loaders) if step.stats is None], self._held())
        return loaders

    def _held(self) -> Saved:
        return {name: stats.to_dict() for name, stats in self.report.stats.items()}

    def _examine_alone(self, stage: str | None) -> None:
        splits = STAGE_SPLITS.get(stage or "", STAGE_SPLITS["all"])
        kept = {} if "train" in splits else self._held()
        self.report = Report() if "train" in splits else self.report.without(splits)
        audit = Audit(self._dataprof_options(), self.report)
        try:
            saved = examine(audit, request_feeds(audit, self, splits), self, None, kept)
            if "train" in splits:
                self._stats_by_hand = saved
            audit.settle()
        except DataProfError as error:
            audit.record(error)
            raise


def _has_profiler(trainer: Any) -> bool:
    return any(isinstance(callback, DataProfiler) for callback in trainer.callbacks)


@contextlib.contextmanager
def unmixed(datamodule: Any) -> Iterator[bool]:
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
