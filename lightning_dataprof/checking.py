"""`check`: every check, on every sample, without training."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from .audit import Audit, Options
from .checks.spec import Expect
from .findings import DataProfError
from .mixin import unmixed
from .pipeline.failure import error_text
from .pipeline.feeds import Feed
from .pipeline.isolation import kill_stragglers
from .pipeline.objects import generators_kept
from .report.report import Report
from .run import _lightning
from .run.loaders import feeds_of
from .run.offline import STAGE_SPLITS, examine, request_feeds
from .run.statistics import stats_of


def check(
    data: Any,
    model: Any = None,
    *,
    expect: Expect | None = None,
    ignore: Sequence[str] = (),
    budget: float | None = None,
    trainer: Any = None,
) -> Report:
    """Read every sample of every split, on all cores, and report what is wrong. It does not raise for a finding.

    Args:
        data: A DataModule, a loader, a dataset, or a dict from split names to loaders or datasets.
        model: A LightningModule, whose steps are tried on a copy; or any module, which is given the first field.
        expect: Maps batch fields to a `Spec`.
        ignore: Codes of findings to drop.
        budget: Seconds to spend at most. By default there is no limit.
        trainer: One whose precision the batches should be tried in.
    """
    datamodule = data if hasattr(data, "train_dataloader") else None
    options = Options.of(expect, "never", ignore, math.inf if budget is None else budget).with_those_of(datamodule)
    audit = Audit(options, Report(), silent=True)
    with generators_kept():
        feeds = _given_feeds(data) if datamodule is None else _module_feeds(audit, datamodule)
        try:
            examine(audit, feeds, datamodule, model, stats_of(model), trainer)
        except DataProfError as error:  # there are no statistics; the samples can still be read without
            audit.record(error)
            audit.examine_unnormalized(feeds, datamodule)
    kill_stragglers()
    return audit.report


def _given_feeds(data: Any) -> list[Feed]:
    if not isinstance(data, Mapping):
        return [Feed.of(data)]
    if unknown := [split for split in data if split not in STAGE_SPLITS["all"]]:
        raise ValueError(f"{unknown[0]!r} is not a split; use {', '.join(STAGE_SPLITS['all'])}")
    several = {split for split, item in data.items() if type(item) is list and item and hasattr(item[0], "dataset")}
    return [
        feed
        for split, item in data.items()
        for feed in (feeds_of(split, item) if split in several else [Feed.of(item, split)])
    ]


def _module_feeds(audit: Audit, datamodule: Any) -> list[Feed]:
    feeds: list[Feed] = []
    with unmixed(datamodule):
        datamodule.prepare_data()
        for stage in ("fit", "test", "predict"):
            splits = [split for split in STAGE_SPLITS[stage] if _lightning.overrides(datamodule, f"{split}_dataloader")]
            try:
                if splits:
                    datamodule.setup(stage)
            except Exception as error:
                if stage == "fit":
                    raise
                audit.unchecked(f"{stage} data: setup({stage!r}) failed with {error_text(error)}")
            else:
                feeds += request_feeds(audit, datamodule, splits)
    return feeds
