"""Tries the batches that could fail late on a disposable copy of the model."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch

from ..findings import Finding, counted
from ..pipeline.batches import count_samples
from ..pipeline.failure import error_text, user_line
from ..pipeline.feeds import Feed
from ..pipeline.isolation import Lost, can_fork, isolated_map, killable, portable
from ..pipeline.scan import Scan
from ..pipeline.trace import Tracer
from .model import Context, StepCheck, failed_hook
from .transforms import misnormalized

LARGEST_COPY = 256 * 2**20  # bytes of weights; a model on the CPU is copied by the fork, at any size


class Stepper(Protocol):
    """How a model is run on a batch."""

    datamodule: Any

    def running(self, model: Any, split: str) -> contextlib.AbstractContextManager[None]: ...
    def prepare(self, model: Any, feed: Feed, split: str, batch: Any) -> Any: ...
    def step(self, model: Any, feed: Feed, split: str, batch: Any) -> Any: ...


@dataclass(eq=False)
class Trial:
    what: str
    scan: Scan
    indices: list[int]
    control: Trial | None = None  # must pass for this one's failure to be blamed on its batch
    fix: str = ""
    split: str = ""  # whose step to run, if not that of the batch's own split
    batch: Any = None  # one that has been through the transfer hooks already, in place of fetching one


@dataclass
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    error: BaseException | None = None
    line: str = ""
    unproven: str = ""  # why the failure says nothing about the batch


def typical_trial(scan: Scan, size: int | None = None) -> Trial | None:
    plain = [sample.index for sample in scan.typical if not any(v.nonfinite for v in sample.fields.values())]
    plain = plain or [sample.index for sample in scan.typical]
    if not (plain and scan.feed.plain):
        return None
    indices = scan.feed.batch_with(plain[0], plain)
    return Trial(f"a {scan.feed.name} batch", scan, indices[:size]) if indices else None


def _last_batch_size(feed: Feed, loader: Any) -> int:
    """`loader` is the one that will run, in which Lightning may have put a sampler for this rank."""
    sampler: Any = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    if not (feed.regular and feed.batch_size and hasattr(sampler, "__len__")) or feed.drop_last or feed.assumed:
        return 0
    return len(sampler) % feed.batch_size if len(loader) <= feed.most_batches else 0


def odd_trials(scan: Scan, loader: Any) -> list[Trial]:
    """The short last batch, samples of another shape, and those with the most extreme labels or with NaN."""
    feed, usual = scan.feed, typical_trial(scan)
    if usual is None:
        return []
    trials, last_size = [], _last_batch_size(feed, loader)
    if 0 < last_size < len(usual.indices):
        what = f"the last {feed.name} batch, of {counted(last_size, 'sample')}"
        fix = "make the step work for any batch size" + (", or pass drop_last=True" if feed.split == "train" else "")
        trials.append(Trial(what, scan, usual.indices[:last_size], usual, fix))
    typical = {sample.index for sample in scan.typical}
    extreme = [sample.index for sample in scan.good if any(value.nonfinite for value in sample.fields.values())][:2]
    for path, value in itertools.islice(scan.typical[0].fields.items(), 32):
        if value.whole and not (path == scan.main and value.chw):
            ranked = [sample for sample in scan.good if path in sample.fields and sample.fields[path].numeric]
            extreme += [
                min(ranked, key=lambda s: s.fields[path].lo).index,
                max(ranked, key=lambda s: s.fields[path].hi).index,
            ]
    by_size = sorted((sample for sample in scan.good if sample.index not in typical), key=lambda sample: sample.nbytes)
    extreme += [sample.index for sample in by_size[:1] + by_size[-1:]]
    pending = list(dict.fromkeys(extreme))
    while pending and len(trials) < 8:
        batch = feed.batch_with(pending[0], [index for index in pending if index in typical] + usual.indices)
        if batch:
            what = f"the {feed.name} batch with {scan.sample(pending[0])}"
            trials.append(Trial(what, scan, list(dict.fromkeys(batch)), usual, "mend or drop that sample"))
        pending = [index for index in pending[1:] if index not in (batch or ())]
    return trials


def run_trials(
    model: torch.nn.Module, stepper: Stepper, trials: Sequence[Trial], deadline: float
) -> Iterator[tuple[Trial, Outcome]]:
    """The outcome of each trial. Those that could not be made are `unproven`."""
    left, reason = list(trials), "there was no time to try it"
    try:
        disposable = disposable_copy(model) if trials else model
    except Exception as error:
        reason = f"the model cannot be copied ({error_text(error)})"
    else:
        uses = [stepper.datamodule, *(trial.scan.feed.uses for trial in trials)]
        work = _attempt_with_control(disposable, stepper)
        for trial, outcome in isolated_map(work, trials, uses=uses, deadline=deadline):
            if not isinstance(outcome, Lost):
                left.remove(trial)
                yield trial, outcome
    yield from ((trial, Outcome(unproven=reason)) for trial in left)


def disposable_copy(model: torch.nn.Module) -> torch.nn.Module:
    tensors = [*model.parameters(), *model.buffers()]
    if can_fork() and all(tensor.is_cpu and not tensor.is_shared() for tensor in tensors):
        return model
    if sum(tensor.nbytes for tensor in tensors) > LARGEST_COPY:
        raise MemoryError("it is too large")
    # Copied straight to the host, so that the device holds nothing more and never meets a bad label.
    on_host: dict[int, Any] = {id(tensor): tensor.detach().to("cpu", copy=True) for tensor in tensors}
    on_host |= {id(weight): torch.nn.Parameter(on_host[id(weight)], False) for weight in model.parameters()}
    return copy.deepcopy(model, on_host).cpu()


def _attempt_with_control(model: torch.nn.Module, stepper: Stepper) -> Callable[[Trial], Outcome]:
    def attempt(trial: Trial) -> Outcome:
        outcome = _attempt(model, stepper, trial)
        if outcome.error is None:
            return outcome
        errors = [finding for finding in outcome.findings if finding.severity == "error"]
        text, cause = error_text(outcome.error), portable(outcome.error)
        if trial.control is None:
            found = [replace(finding, cause=cause if finding.cause else None) for finding in outcome.findings]
            return Outcome(found, cause, unproven="" if errors else f"the step fails outside a run ({text})")
        if _attempt(model, stepper, trial.control).error is not None:
            return Outcome(error=cause, unproven="a copy of the model fails on an ordinary batch too")
        if errors and "last" not in trial.what:
            place = errors[0].place + ("" if "sample" in errors[0].place else f", in {trial.what}")
            return Outcome([replace(errors[0], place=place, cause=cause if errors[0].cause else None)], cause)
        message = f"the model takes an ordinary batch but fails on {trial.what}"
        message += f": {errors[0].message}" if errors else ""
        place = ", ".join(filter(None, [trial.scan.place(), outcome.line]))
        return Outcome([Finding("odd-batch", "error", place, message, trial.fix, text, cause=cause)], cause)

    return attempt


def _attempt(model: torch.nn.Module, stepper: Stepper, trial: Trial) -> Outcome:
    feed, outcome, tracer = trial.scan.feed, Outcome(), Tracer(detail=True)
    split, check, batch = trial.split or feed.split, None, None
    try:
        with feed.as_worker():
            batch = feed.fetch(trial.indices) if trial.batch is None else trial.batch
        with killable(), stepper.running(model, split), torch.no_grad(), torch.compiler.set_stance("force_eager"):
            with tracer.following("the batch transfer hooks"):
                batch = stepper.prepare(model, feed, split, batch) if trial.batch is None else batch
            passed = trial.control and trial.control.scan.typical
            context = Context(trial.scan, count_samples(batch, len(trial.indices) or feed.batch_size), trial.indices)
            context.passed_fields = list(passed[0].fields) if passed else None
            check = StepCheck(batch, context, stops=lambda finding: finding.severity == "error")
            with check.watching(model, batch):
                result = stepper.step(model, feed, split, batch)
            check.judge_result(result)
    except Exception as error:
        if "require grad" not in str(error):  # a step that calls backward itself got through its forward pass
            outcome.error, outcome.line = error, user_line(error)
            outcome.findings += () if check or batch is None else failed_hook(split, batch, error)
    outcome.findings += check.findings if check else ()
    with contextlib.suppress(IndexError):
        before = next((step for step in trial.scan.traced[0].steps[::-1] if step.mean), None)
        for step in tracer.steps() if check else ():
            step.previous = step.previous or before
            if verdict := misnormalized([step]):
                place = f"{trial.scan.place()}, {step} in on_before_batch_transfer or on_after_batch_transfer"
                outcome.findings.append(Finding(verdict[0], "warning", place, *verdict[1:]))
    return outcome
