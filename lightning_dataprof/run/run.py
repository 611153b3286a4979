"""One Trainer run's data: its loaders, statistics and checks. The mixin alone needs no more than this."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch.distributed

from ..audit import Audit, Options
from ..findings import DataProfError
from ..pipeline.feeds import Feed
from ..pipeline.machine import ALONE, Ranks
from ..report.report import Report
from ..stats.fitting import Saved
from ..stats.normalize import find_normalizers
from . import _lightning
from .loaders import Early, built_training_data, explain_hook_failure, feeds_of, is_used
from .statistics import RunStatistics, give_stats, stats_of


def report_holders(trainer: Any) -> list[Any]:
    return [holder for holder in (*trainer.callbacks, trainer.datamodule) if getattr(holder, "_takes_report", False)]


def _adopt(trainer: Any, report: Report, saved: Saved) -> None:
    give_stats(trainer, saved)
    for holder in report_holders(trainer):
        holder.report = report


class Run:
    with_model = False

    def __init__(self, trainer: Any, options: Options, earlier: Report) -> None:
        self.trainer, self.sources = trainer, _lightning.loader_sources(trainer)
        distributed = trainer.world_size > 1 and torch.distributed.is_initialized()
        ranks = Ranks(trainer.global_rank, trainer.world_size, trainer.num_devices) if distributed else ALONE
        self.audit = Audit(options, earlier.without(self.sources) if "train" not in self.sources else Report(), ranks)
        self.statistics = RunStatistics(trainer, self.audit)
        self.hooks = contextlib.ExitStack()
        self.prepared = False
        self._early: dict[str, Early] = {}
        self._originals: dict[str, Callable[[], Any]] = {
            split: source.dataloader for split, source in self.sources.items()
        }
        self._first_step: int | None = None
        for holder in report_holders(trainer):
            holder.report = self.audit.report

    @staticmethod
    def is_attached(trainer: Any) -> bool:
        return isinstance(getattr(*_lightning.last_call(trainer)), _lightning.Hook)

    def attach(self) -> None:
        self.hook(_lightning.last_call(self.trainer), self._on_teardown)
        self.hook(_lightning.restoring(self.trainer), self._on_restore)
        for split, source in self.sources.items():
            self.hook((source, "dataloader"), functools.partial(self._on_request, split))

    def hook(self, target: _lightning.Target, wrapper: Callable[..., Any]) -> None:
        self.hooks.enter_context(_lightning.hooked(target, wrapper))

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
                self.statistics.refill(feeds)
            else:
                self.prepared, self._first_step = True, self.trainer.global_step
                self.prepare(feeds + self._request_early(split))
        except DataProfError as error:
            self.audit.record(error)
            raise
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
            if split == first or not is_used(self.trainer, split, source):
                continue
            try:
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
        self.statistics.settle(feeds)
        holder = self.trainer.datamodule or self.statistics.model
        train = None
        with self.audit.protect("finding the training data"):
            train = None if "train" in self.sources else built_training_data(holder)
        self.audit.overfitting = bool(self.trainer.overfit_batches)
        self.audit.examine(feeds, holder, self.with_model, train)
        if not self.with_model:
            self.audit.unchecked("the batches against the model: add the DataProfiler callback")
        self.audit.settle()

    def watched(self, split: str, loaders: Any, feeds: list[Feed]) -> Any:
        return loaders
