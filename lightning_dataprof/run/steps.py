"""Checks batches against the model: on a copy before the first step, then on the steps that look risky."""

from __future__ import annotations

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device

from ..audit import SCAN_SHARE, Audit
from ..checks.model import NOT_ABOUT_DATA, Context, StepCheck
from ..checks.operations import Limit
from ..checks.splits import unseen_labels
from ..checks.trials import Trial, odd_trials, run_trials, typical_trial
from ..checks.values import alike, scale_differs
from ..findings import DataProfError, Finding
from ..pipeline.batches import Path, field_name, fields, leaf_at
from ..pipeline.failure import error_text, user_line
from ..pipeline.guard import is_compiled
from ..pipeline.scan import PATIENCE, Scan
from ..pipeline.values import Value, describe, pooled
from . import _lightning
from .flow import Fetched, Lane
from .stepper import LightningStepper

_MOST_GUARDED_STEPS = 100
_VALUES_DUTY = 0.001  # of the run's time that looking at whole batches may take
_SCALE_JUMP = 50


@dataclass
class _Watch:
    """What has been learned about the batches of one lane."""

    armed: bool = True
    guarded: int = 0
    limits: dict[Path, Limit | None] = field(default_factory=dict)
    extremes: dict[Path, tuple[float, float]] = field(default_factory=dict)
    peak: float = 0.0
    nan_is_handled: bool = False


class ModelWatch:
    def __init__(self, trainer: Any, audit: Audit) -> None:
        self.trainer, self.audit, self.model = trainer, audit, trainer.lightning_module
        self.stepper = LightningStepper(trainer.datamodule, trainer)
        self.first_inputs: dict[str, torch.Tensor] = {}  # by feed name, for pictures
        self.look_at_values = False
        self._watches: defaultdict[str, _Watch] = defaultdict(_Watch)
        self._received: dict[str, Value] = {}
        self._tried: set[str] = set()
        self._seconds = audit.options.budget * (1 - SCAN_SHARE) * 0.55
        self._next_look = 0.0

    def try_ahead(self, lane: Lane, later: list[Scan]) -> None:
        """Try this lane's odd batches, and those of the feeds whose first step would come only after training."""
        trials: list[Trial] = []
        usual = typical_trial(lane.scan, size=8)
        for scan in (lane.scan, *later):
            if scan.feed.name not in self._tried and not self._altered_by_callbacks(scan):
                if scan is lane.scan and usual and (self.stepper.has_hooks(self.model) or is_compiled(self.model)):
                    trials.append(replace(usual, control=usual))  # for what the live step cannot show
                elif scan is not lane.scan and usual and (trial := typical_trial(scan, size=8)):
                    control = replace(usual, split=scan.feed.split)
                    trials.append(replace(trial, control=control, fix=f"prepare {scan.feed.name} as train is prepared"))
                trials += odd_trials(scan, lane.loader if scan is lane.scan else scan.feed.loader)
            self._tried.add(scan.feed.name)
        began = time.monotonic()
        share = 1 if lane.feed.split != "val" or self.trainer.state.fn != "fit" else 0.4
        for trial, outcome in run_trials(self.model, self.stepper, trials, began + share * self._seconds):
            self.audit.add(outcome.findings)
            if any(map(self.audit.stops, outcome.findings)):
                break  # other batches would most likely fail for the same reason
            if outcome.unproven:
                what = trial.what if "last" in trial.what else f"unusual {trial.scan.feed.name} batches"
                self.audit.unchecked(f"{what}, ahead of the run: {outcome.unproven}")
        self._seconds = max(0.1, self._seconds - (time.monotonic() - began))

    def _altered_by_callbacks(self, scan: Scan) -> bool:
        hook = _lightning.hook_name(scan.feed.split, "batch_start")
        if other := next(
            (callback for callback in self.trainer.callbacks if _lightning.overrides(callback, hook)), None
        ):
            self.audit.unchecked(
                f"unusual {scan.feed.name} batches, ahead of the run: {type(other).__name__} may alter them"
            )
        return other is not None

    def screen(self, fetched: Fetched) -> None:
        """Look at a batch while it is still on the host, and arm the guard for its step if it may do harm."""
        watch = self._watches[fetched.lane.feed.name]
        for path, limit in watch.limits.items():
            values = leaf_at(fetched.batch, path)
            if not isinstance(values, torch.Tensor) or not values.numel():
                continue
            if limit is not None:
                watch.armed |= limit.extremes(values) is not None
            elif not values.is_floating_point():
                watch.armed |= self._widens(watch, path, values)
        if self.look_at_values and (began := time.perf_counter()) > self._next_look:
            self.look_at_values = False
            self._screen_values(watch, fetched)
            self._next_look = began + (time.perf_counter() - began) / _VALUES_DUTY

    def _widens(self, watch: _Watch, path: Path, values: torch.Tensor) -> bool:
        """The step computes its labels from this field, so only running it under guard tells if new values fit."""
        lo, hi = watch.extremes.get(path, (math.inf, -math.inf))
        least, most = (end.item() for end in values.aminmax())
        watch.extremes[path] = (min(lo, least), max(hi, most))
        return least < lo or most > hi

    def _screen_values(self, watch: _Watch, fetched: Fetched) -> None:
        scan, first = fetched.lane.scan, True
        for path, values in fields(fetched.batch).items():
            if isinstance(values, torch.Tensor) and values.is_floating_point() and values.is_cpu and values.numel():
                if values.layout is not torch.strided or values.is_nested:
                    continue
                lo, hi = (end.item() for end in values.aminmax())
                watch.armed |= not (math.isfinite(lo + hi) or watch.nan_is_handled)
                if first and values.ndim >= 4 and math.isfinite(peak := max(-lo, hi)):
                    known = watch.peak or (pooled(scan.column(path)).peak if scan.good else peak)
                    if peak > _SCALE_JUMP * known > 0 and peak > 16:
                        row = int(values.flatten(1).abs().amax(1).argmax())
                        sample = scan.sample(fetched.indices[row]) if len(fetched.indices) == len(values) else None
                        message = f"{field_name(path)} jumps in scale, from at most {known:.3g} to {lo:.3g}..{hi:.3g}"
                        fix = "give every sample the same conversion and normalization"
                        self.audit.add([Finding("scale-outlier", "warning", scan.place(sample), message, fix)])
                    watch.peak = max(known, peak)
                first = False
        self.audit.settle()

    def step(
        self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: Any, fetched: Fetched | None, lane: Lane
    ) -> Any:
        watch = self._watches[lane.feed.name]
        if watch.armed and watch.guarded < _MOST_GUARDED_STEPS and lane.watching:
            watch.armed, watch.guarded = False, watch.guarded + 1
            check = None
            with self.audit.protect("checking the model"):
                check = self._check_for(args[0], fetched, lane)
            if check is not None:
                return self._guarded(check, watch, lambda: step(*args, **kwargs), args[0], fetched)
        try:
            result = step(*args, **kwargs)
        except Exception as error:
            if fetched is not None and not isinstance(error, (StopIteration, DataProfError)):
                with self.audit.protect("explaining a failed step"):
                    self._explain(error, args[0], fetched)
                self.audit.settle()
            raise
        if fetched is not None:
            fetched.weight.passed = True
        return result

    def _check_for(self, batch: Any, fetched: Fetched | None, lane: Lane) -> StepCheck | None:
        if is_compiled(self.model):
            self._watches[lane.feed.name].guarded = _MOST_GUARDED_STEPS
            self.audit.unchecked(
                "the steps of the compiled model, which watching would recompile; a copy was tried instead"
            )
            return None
        feed, hook = lane.feed, _lightning.hook_name(lane.feed.split, "batch_start")
        altered = self.stepper.has_hooks(self.model) or _lightning.anyone_overrides(self.trainer, hook) is not None
        direct = lane.scan.sure and feed.batched and not (feed.own_collate or altered or self._passed_trial(feed.name))
        train = self.audit.scans.get("train")
        passed = list(train.typical[0].fields) if train and train.typical else None
        context = Context(
            lane.scan, fetched.weight.samples if fetched else 0, list(fetched.indices) if fetched else [], direct
        )
        context.like_train = feed.split != "train" and train is not None and alike(lane.scan, train)
        context.passed_fields = None if feed.split == "train" else passed
        return StepCheck(batch, context, self.audit.stops)

    def _passed_trial(self, name: str) -> bool:
        """Whether the feed's most extreme samples have been through a copy of the model, which is better evidence."""
        return name in self._tried and not any(
            f"unusual {name} batches" in gap for gap in self.audit.report.not_checked
        )

    def _guarded(
        self, check: StepCheck, watch: _Watch, step: Callable[[], Any], batch: Any, fetched: Fetched | None
    ) -> Any:
        feed = check.context.scan.feed
        try:
            with contextlib.ExitStack() as stack:
                with self.audit.protect("checking the model"):
                    stack.enter_context(check.watching(self.model, batch))
                result = step()
        except Exception:
            self.audit.add(check.findings)
            self.audit.settle()
            raise
        with self.audit.protect("checking the model"):
            check.judge_result(result)
            watch.limits = check.limits if not check.findings or watch.guarded == 1 else {}
            watch.nan_is_handled = watch.guarded > 3
            if fetched is not None:
                fetched.weight.passed = True
            self.audit.add(check.findings)
            train = self.audit.scans.get("train")
            for path, limit in check.limits.items():
                if train and feed.split != "train" and limit is not None and limit.noun == "label":
                    self.audit.add(unseen_labels(check.context.scan, train, path))
            if check.own_error is not None:
                self.audit.unchecked(f"some operations of the {feed.name} step: {error_text(check.own_error)}")
            if check.first_input is not None and feed.name not in self.first_inputs:
                self.first_inputs[feed.name] = check.first_input.cpu()
                self._compare_inputs(feed.name, check)
            elif check.first_input is None and not check.limits:
                self.audit.unchecked(
                    f"the model's layers on {feed.name} batches: the step called none that can be seen"
                )
        check.leaves, check.first_input = {}, None  # it is in a reference cycle, and would keep the batch alive
        self.audit.settle()
        return result

    def _compare_inputs(self, name: str, check: StepCheck) -> None:
        inputs = self.first_inputs[name]
        if inputs.ndim == 4 and len(inputs) >= 4:
            self._received[name] = pooled(map(describe, inputs[:16]))
        for other, value in self._received.items():
            if (
                "train" in self._received
                and other != "train"
                and scale_differs(value, train := self._received["train"])
            ):
                message = f"{check.first_layer} gets values in {value.span} from {other}, but {train.span} from train"
                fix = "scale and normalize every split alike, in the transfer hooks and steps too"
                self.audit.add([Finding("split-preprocessing", "warning", f"{other} data", message, fix)])

    def _explain(self, error: Exception, batch: Any, fetched: Fetched) -> None:
        """Repeat a failed step on a copy, under guard. An exception that has nothing to do with data stays as it is."""
        scan, text = fetched.lane.scan, error_text(error)
        if NOT_ABOUT_DATA.search(text):
            return
        trial = Trial("this batch", scan, list(fetched.indices), batch=move_data_to_device(batch, torch.device("cpu")))
        ((_, outcome),) = run_trials(self.model, self.stepper, [trial], time.monotonic() + PATIENCE)
        same_failure = outcome.error is not None and isinstance(outcome.error, (type(error), DataProfError))
        errors = [finding for finding in outcome.findings if finding.severity == "error" and same_failure]
        names = tuple(str(scan.sample(index)) for index in fetched.indices[:3])
        if errors:
            place = errors[0].place + (
                f", in the batch of {', '.join(names)}, ..." if names and "sample" not in errors[0].place else ""
            )
            self.audit.add([replace(errors[0], place=place, cause=error)])
        elif same_failure and not fetched.weight.passed and 1 < fetched.lane.kinds_seen < 8:
            shapes = ", ".join(f"{field_name(path)} {list(shape)}" for path, shape, _ in fetched.weight.signature[:4])
            message = f"the step fails on a batch unlike those before it, of {fetched.weight.samples} samples: {shapes}"
            place = ", ".join(filter(None, [scan.place(), *names[:1], user_line(error)]))
            fix = "make the step work for this shape, or keep such batches out, as drop_last=True does for the last"
            self.audit.add([Finding("odd-batch", "error", place, message, fix, text, cause=error)])
