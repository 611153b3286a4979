"""The checks with no Trainer running: for the mixin by itself, and for `check`."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Any

from ..audit import Audit, Setting
from ..checks.spec import batch_contract
from ..checks.trials import Trial, odd_trials, run_trials, typical_trial
from ..pipeline.batches import fields
from ..pipeline.failure import error_text
from ..pipeline.feeds import Feed
from ..pipeline.isolation import Lost, isolated
from ..pipeline.objects import generators_kept
from ..pipeline.scan import Scan
from ..stats.fitting import Saved
from ..stats.normalize import find_normalizers
from . import _lightning
from .loaders import explain_hook_failure, feeds_of
from .statistics import settle
from .stepper import LightningStepper

STAGE_SPLITS = {
    "fit": ("train", "val"),
    "validate": ("val",),
    "test": ("test",),
    "predict": ("predict",),
    "all": ("train", "val", "test", "predict"),
}
_TRIAL_SECONDS = 120.0


def request_feeds(audit: Audit, holder: Any, splits: Sequence[str]) -> list[Feed]:
    feeds: list[Feed] = []
    for split in splits:
        if _lightning.overrides(holder, f"{split}_dataloader"):
            try:
                with generators_kept(holder):
                    feeds += feeds_of(split, getattr(holder, f"{split}_dataloader")())
            except Exception as error:  # it may need a Trainer, or another stage
                audit.add(filter(None, [explain_hook_failure(split, error)]))
                audit.unchecked(f"{split} data: {split}_dataloader() failed with {error_text(error)}")
    return feeds


def examine(audit: Audit, feeds: list[Feed], datamodule: Any, model: Any, kept: Saved, trainer: Any = None) -> Saved:
    """Fill in the statistics, apply the rules, and try the model if there is one. Returns the statistics."""
    stepper = LightningStepper(datamodule, trainer)
    saved = settle(audit, feeds, stepper, model, kept)
    trains = any(feed.split == "train" for feed in feeds)
    if not (trains or all(step.stats for step in find_normalizers([feed.uses for feed in feeds]))):
        audit.examine_unnormalized(feeds, datamodule)
        return saved
    audit.examine(feeds, Setting(datamodule, model is not None, stepper.has_hooks(model)))
    scans = [audit.scans[feed.name] for feed in feeds]
    for scan in scans if audit.options.expect else ():
        with audit.protect(f"the contract on {scan.feed.name} batches"):
            _check_contract(audit, scan)
    if model is None:
        audit.unchecked("the batches against a model: none was given")
    else:
        with audit.protect("trying the model"):
            _try_model(audit, scans, model, stepper)
    return saved


def _check_contract(audit: Audit, scan: Scan) -> None:
    feed, trial = scan.feed, typical_trial(scan)
    if trial is not None and feed.own_collate and not scan.bad_batch:

        def breaches() -> list[Any]:
            with feed.as_worker():
                return list(
                    batch_contract(audit.options.expect, fields(feed.fetch(trial.indices)), feed.split, scan.place())
                )

        found = isolated(breaches, uses=feed.uses)
        audit.add(() if isinstance(found, Lost) else found)


def _try_model(audit: Audit, scans: list[Scan], model: Any, stepper: LightningStepper) -> None:
    trials: list[Trial] = []
    for scan in scans:
        feed, usual = scan.feed, typical_trial(scan)
        hook = _lightning.STEP_HOOKS[feed.split]
        if hasattr(model, hook) and not _lightning.overrides(model, hook):
            continue
        together = feed.split == "train" and feed.name != "train"
        if usual is None or together or (scan.bad_batch and not feed.assumed):
            audit.unchecked(f"{feed.name} batches against the model: no batch could be made")
            continue
        trials += [usual, *odd_trials(scan, feed.loader)]
    seconds = audit.options.budget if math.isfinite(audit.options.budget) else _TRIAL_SECONDS
    for trial, outcome in run_trials(model, stepper, trials, time.monotonic() + seconds):
        audit.add(outcome.findings)
        if outcome.unproven and (trial.control is None or outcome.error is None):
            audit.unchecked(f"{trial.what} against the model: {outcome.unproven}")
