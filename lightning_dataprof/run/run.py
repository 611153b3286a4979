"""One Trainer run's data: its loaders, statistics and checks. The mixin alone needs no more than this."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..audit import Audit, Options, Setting
from ..findings import DataProfError
from ..pipeline.feeds import Feed
from ..pipeline.isolation import kill_stragglers
from ..report.report import Report
from ..stats.fitting import Saved
from ..stats.normalize import find_normalizers
from . import _lightning
from .loaders import Early, built_training_data, explain_hook_failure, feeds_of, is_used
from .peers import roll_call
from .statistics import RunStatistics, give_stats, stats_of
from .stepper import LightningStepper


def _hand_out(report: Report, *candidates: Any) -> None:
    for holder in candidates:
        if getattr(holder, "_takes_report", False):
            holder.report = report


def _adopt(trainer: Any, arguments: tuple[Any, ...], report: Report, saved: Saved) -> None:
    give_stats(trainer, saved)
    _hand_out(report, *trainer.callbacks, *arguments)


def _raise(error: BaseException, *_: Any) -> None:
    raise error


class Run:
    with_model = False

    def __init__(self, trainer: Any, options: Options, earlier: Report) -> None:
        self.trainer, self.sources = trainer, _lightning.loader_sources(trainer)
        report = Report() if "train" in self.sources else earlier.without(self.sources)
        self.audit = Audit(options, report, silent=not trainer.is_global_zero)
        self.statistics = RunStatistics(trainer, self.audit)
        self.hooks = contextlib.ExitStack()
        self.prepared = False
        self._early: dict[str, Early] = {}
        self._originals: dict[str, Callable[[], Any]] = {
            split: source.dataloader for split, source in self.sources.items()
        }
        self._doubted: list[Feed] = []
        self._first_step: int | None = None
        _hand_out(self.audit.report, *trainer.callbacks, trainer.datamodule)

    @staticmethod
    def is_attached(trainer: Any) -> bool:
        return isinstance(getattr(*_lightning.last_call(trainer)), _lightning.Hook)

    def attach(self) -> None:
        self.hook(_lightning.last_call(self.trainer), self._on_teardown)
        self.hook(_lightning.restoring(self.trainer), self._on_restore)
        self.hooks.callback(kill_stragglers)
        self._roll_call = self.hooks.enter_context(roll_call(self.trainer, type(self).__name__))
        for split, source in self.sources.items():
            self.hook((source, "dataloader"), self._on_request, split)

    def hook(self, target: _lightning.Target, wrapper: Callable[..., Any], *first: Any) -> None:
        self.hooks.enter_context(_lightning.hooked(target, wrapper, *first))

    def __reduce__(self) -> Any:
        return type(None), ()  # a worker that is handed the Trainer has no use for this

    def _on_restore(self, restore: Callable[[], None]) -> None:
        restore()
        if checkpoint := _lightning.restored_checkpoint(self.trainer):
            self.statistics.restore(checkpoint)

    def _on_teardown(self, teardown: Callable[[], None]) -> None:
        try:
            self.close()
        finally:
            teardown()

    def close(self) -> None:
        self.hooks.close()
        if self._first_step in (None, self.trainer.global_step):
            self.statistics.give_back()
        _lightning.send_to_launching_process(self.trainer, _adopt, self.audit.report, stats_of(self.statistics.model))

    def _on_request(self, split: str, request: Callable[[], Any]) -> Any:
        early = self._early.pop(split, None)
        try:
            loaders = early.loaders if early and early.hand_over(self.trainer) else self._explained(split, request)
            feeds: list[Feed] = []
            with self.audit.protect(f"looking at the {split} loader"):
                feeds = feeds_of(split, loaders, self.trainer)
            if self.prepared:
                with self.audit.protect("finding AutoNormalize"):
                    self.statistics.refill(feeds)
            else:
                self.prepared, self._first_step = True, self.trainer.global_step
                self.prepare(feeds + self._request_early(split))
        except (DataProfError, KeyboardInterrupt) as error:
            if isinstance(error, DataProfError):
                self.audit.record(error)
            self.hook(_lightning.after_request(self.trainer), _raise, error)
            return None
        return self.watched(split, loaders, feeds)

    def _explained(self, split: str, request: Callable[[], Any]) -> Any:
        try:
            return request()
        except ValueError as error:
            self.audit.add(filter(None, [explain_hook_failure(split, error)]))
            self.audit.settle()
            raise

    def _request_early(self, first: str) -> list[Feed]:
        feeds = []
        for split, source in self.sources.items():
            try:
                if split == first or not is_used(self.trainer, split, source):
                    continue
                request = functools.partial(self._explained, split, self._originals[split])
                self._early[split] = Early.request(self.trainer, split, request)
                feeds += feeds_of(split, self._early[split].loaders, self.trainer)
            except DataProfError:
                raise
            except Exception as error:
                if split == "train" and find_normalizers(self.trainer.datamodule, self.statistics.model):
                    raise  # without it there are no statistics
                self.audit.unchecked(
                    f"{split} data: its loader could not be made ahead of time ({type(error).__name__})"
                )
        return feeds

    def prepare(self, feeds: list[Feed]) -> None:
        feeds = sorted(feeds, key=lambda feed: feed.split != "train")
        audit = self.audit
        audit.ranks = self._roll_call()
        with audit.protect("finding AutoNormalize"):
            self.statistics.settle(feeds)
        audit.settle()
        gaps = list(audit.report.not_checked)
        self._examine(feeds)
        sanity = self.trainer.num_sanity_val_steps and "train" in self.sources and not self._has_start_hooks("val")
        certain = sanity and any(finding.place.startswith("val") for finding in audit.report.errors)
        doubts = audit.ranks.gather(not certain and any(map(self._has_start_hooks, self.sources)))
        if any(doubts) and audit.withdraw(gaps):  # such a hook may be what completes the dataset: look again after it
            self._doubted = feeds
            self.hook(_lightning.epoch_start(self.trainer, next(iter(self.sources))), self._after_start_hooks)
        audit.settle()

    def _has_start_hooks(self, split: str) -> bool:
        hooks = (_lightning.hook_name(split, moment) for moment in ("start", "epoch_start"))
        return _lightning.anyone_overrides(self.trainer, *hooks) is not None

    def _after_start_hooks(self, start: Callable[..., None], *args: Any) -> None:
        start(*args)
        feeds, self._doubted = [replace(feed) for feed in self._doubted], []
        for feed in feeds:  # with no sanity check, validation's own hooks are still to come
            waits = feed.split == "val" and "train" in self.sources and not self.trainer.num_sanity_val_steps
            feed.unfinished = waits and self._has_start_hooks("val")
        if feeds:
            self._examine(feeds)
            self.audit.settle()

    def _examine(self, feeds: list[Feed]) -> None:
        model, datamodule, audit = self.statistics.model, self.trainer.datamodule, self.audit
        setting = Setting(datamodule or model, self.with_model, overfitting=bool(self.trainer.overfit_batches))
        with audit.protect("looking at the DataModule"):
            setting.train = None if "train" in self.sources else built_training_data(setting.holder)
            setting.has_hooks = LightningStepper(datamodule).has_hooks(model)
        audit.examine(feeds, setting)
        if not self.with_model:
            audit.unchecked("the batches against the model: add the DataProfiler callback")

    def watched(self, split: str, loaders: Any, feeds: list[Feed]) -> Any:
        return loaders
