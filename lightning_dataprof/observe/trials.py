"""Tries batches on the model ahead of the run, in a sealed child: the ones that could fail late."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch

from ..findings import Gap, Why
from ..words import counted, error_text
from . import file_guard, venue
from .ahead import why_lost
from .child import Ending, Lost, can_seal, in_children
from .copies import copy_of, shared_parts_kept
from .fields import TooComplex, count_samples
from .loader import Loader, Venue
from .messages import Says
from .model import BatchKind, ModelStep, ModelStepFailure, ModelStepRecorder, ModelStepSeen
from .scan import Scan
from .stack import raised_by_lightning
from .trace import Tracer

LARGEST_COPY = 256 * 2**20  # bytes of weights; a model on the CPU is copied by the fork, at any size
SMALL_BATCH = 8  # samples; enough to show that a batch suits the model
_MOST_TRIALS, _MOST_FIELDS, _MOST_NONFINITE = 8, 32, 2


class Stepper(Protocol):
    """How a model is run on a batch."""

    datamodule: Any

    def running(self, model: Any, split: str, alone: bool = False) -> contextlib.AbstractContextManager[None]: ...
    def transfer(self, model: Any, loader: Loader, batch: Any) -> Any: ...
    def step(self, model: Any, loader: Loader, split: str, batch: Any) -> Any: ...


@dataclass(eq=False)
class Trial:
    title: str
    scan: Scan
    indices: list[int]
    kind: BatchKind = BatchKind.ORDINARY
    control: Trial | None = None  # must pass for this one's failure to be blamed on its batch
    split: str = ""  # whose step to run, if not that of the batch's own split
    batch: Any = None  # in place of fetching one
    transferred: bool = False  # that batch has been through the transfer hooks already
    outside_a_run: bool = False

    def gap(self, why: Why, detail: str = "") -> Gap:
        what = unusual_batches(self.scan.loader) if self.kind is BatchKind.UNUSUAL else f"the model on {self.title}"
        return self.scan.loader.gap(what, why, detail)


def unusual_batches(loader: Loader) -> str:
    return f"the model on unusual {loader.name} batches"


def ordinary_trial(scan: Scan, size: int | None = None) -> Trial | None:
    loader = scan.loader
    plain = [sample.index for sample in scan.typical if not sample.has_nonfinite] or [s.index for s in scan.typical]
    if not (plain and loader.plain) or loader.stream or loader.combined or scan.obstacle is not None:
        return None
    indices = loader.batch_with(plain[0], plain)
    return Trial(f"a {loader.name} batch", scan, indices[:size]) if indices else None


def unusual_trials(scan: Scan, running: Any) -> list[Trial]:
    """The short last batch, samples of another shape, and those with the most extreme labels or with NaN.

    `running` is the loader that will run, in which Lightning may have put a sampler for this rank.
    """
    loader, usual = scan.loader, ordinary_trial(scan)
    if usual is None:
        return []
    trials, last_size = [], _last_batch_size(loader, running)
    if 0 < last_size < len(usual.indices):
        title = f"the last {loader.name} batch, of {counted(last_size, 'sample')}"
        trials.append(Trial(title, scan, usual.indices[:last_size], BatchKind.LAST, usual))
    typical, pending = {sample.index for sample in scan.typical}, _extreme_samples(scan)
    while pending and len(trials) < _MOST_TRIALS:
        batch = loader.batch_with(pending[0], [index for index in pending if index in typical] + usual.indices)
        if batch:
            title = f"the {loader.name} batch with {scan.sample(pending[0])}"
            trials.append(Trial(title, scan, list(dict.fromkeys(batch)), BatchKind.UNUSUAL, usual))
        pending = [index for index in pending[1:] if index not in (batch or ())]
    return trials


def _last_batch_size(loader: Loader, running: Any) -> int:
    sampler: Any = getattr(getattr(running, "batch_sampler", None), "sampler", None)
    if not (loader.regular and loader.batch_size and hasattr(sampler, "__len__")) or loader.drop_last or loader.assumed:
        return 0
    return len(sampler) % loader.batch_size if len(running) <= loader.most_batches else 0


def _extreme_samples(scan: Scan) -> list[int]:
    extreme = [sample for sample in scan.good if sample.has_nonfinite][:_MOST_NONFINITE]
    for path, value in itertools.islice(scan.typical[0].fields.items(), _MOST_FIELDS):
        if value.whole and not (path == scan.main and value.chw):
            ranked = [sample for sample in scan.good if path in sample.fields and sample.fields[path].numeric]
            extreme += [min(ranked, key=lambda s: s.fields[path].lo), max(ranked, key=lambda s: s.fields[path].hi)]
    typical = {sample.index for sample in scan.typical}
    by_size = sorted((sample for sample in scan.good if sample.index not in typical), key=lambda sample: sample.nbytes)
    return list(dict.fromkeys(sample.index for sample in [*extreme, *by_size[:1], *by_size[-1:]]))


def run_trials(
    model: torch.nn.Module, stepper: Stepper, trials: Sequence[Trial], deadline: float, asked_for: bool = False
) -> Iterator[tuple[Trial, ModelStep | Gap]]:
    """What the model did in each trial, or why that is not known. Without a seal, only if it was `asked_for`."""
    if not (can_seal() or asked_for):
        yield from ((trial, trial.gap(Why.NO_SEAL)) for trial in trials)
        return
    try:
        disposable = disposable_copy(model) if trials else model
    except Exception as error:
        yield from (
            (trial, trial.gap(Why.OUT_OF_SIGHT, f"it cannot be copied ({error_text(error)})")) for trial in trials
        )
        return
    for trial in trials:
        for one in filter(None, [trial, trial.control]):
            _fetch_in_its_venue(one)

    def work(trial: Trial) -> _Outcome:
        return _attempt_with_control(disposable, stepper, trial)

    results = in_children(work, trials, deadline=deadline) if can_seal() else _on_copies(work, trials, stepper)
    left, reason = list(trials), (Why.NO_TIME, "")
    with contextlib.closing(results):
        for trial, outcome in results:
            if isinstance(outcome, Lost):  # code that has an effect, or hangs, is not run again
                reason = why_lost(outcome, "it")
                break
            left.remove(trial)
            if outcome.seen is not None:
                step = ModelStep(trial.scan, outcome.seen, trial.indices, trial.kind, trial.title)
                step.names_its_batch = trial.kind is BatchKind.UNUSUAL or trial.transferred
                step.outside_a_run = trial.outside_a_run and not outcome.doubt
                yield trial, step
            if outcome.doubt:
                yield trial, trial.gap(Why.OUT_OF_SIGHT, outcome.doubt)
    yield from ((trial, trial.gap(*reason)) for trial in left)


class _Outcome(NamedTuple):
    seen: ModelStepSeen | None
    doubt: str = ""  # why a failure may say nothing about the batch


def _fetch_in_its_venue(trial: Trial) -> None:
    """A dataset that does not work in a sealed child has its batch made elsewhere."""
    loader = trial.scan.read_from
    if trial.batch is None and loader is not None and loader.venue is not Venue.SEALED:

        def fetch() -> Any:
            with contextlib.suppress(Exception), loader.as_worker():
                return loader.fetch(trial.indices)

        batch = venue.run_once(loader, fetch)
        trial.batch = Lost(Ending.STRANDED, "reading it fails") if batch is None else batch


def _on_copies(work: Callable[[Trial], Any], trials: Sequence[Trial], stepper: Stepper) -> Any:
    """Where there is no seal. The model is a copy already, and nothing may be written."""
    guard = file_guard.new_guard(may_write=False, may_connect=False)
    datamodule, stepper.datamodule = stepper.datamodule, copy_of(stepper.datamodule, data_too=False)
    try:
        with shared_parts_kept(work, stepper.datamodule):
            for trial in trials:
                with file_guard.guarded(guard):
                    outcome = work(trial)
                yield trial, Lost.stopped(*guard.refused) if guard.refused else outcome
    finally:
        stepper.datamodule = datamodule


def disposable_copy(model: torch.nn.Module, forked: bool | None = None) -> torch.nn.Module:
    tensors = [*model.parameters(), *model.buffers()]
    if (can_seal() if forked is None else forked) and all(tensor.is_cpu for tensor in tensors):
        return model
    if sum(tensor.nbytes for tensor in tensors) > LARGEST_COPY:
        raise MemoryError("it is too large")
    # Copied straight to the host, so that the device holds nothing more and never meets a bad label.
    on_host: dict[int, Any] = {id(tensor): tensor.detach().to("cpu", copy=True) for tensor in tensors}
    on_host |= {id(w): torch.nn.Parameter(on_host[id(w)], w.requires_grad) for w in model.parameters()}
    return copy.deepcopy(model, on_host).cpu()


def _attempt_with_control(model: torch.nn.Module, stepper: Stepper, trial: Trial) -> _Outcome:
    if isinstance(trial.batch, Lost):
        return _Outcome(None, f"no batch could be made ({trial.batch.detail})")
    seen = None
    try:
        seen, error = _attempt(model, stepper, trial)
        if error is None or seen.failure is None:
            return _Outcome(seen)
        if trial.control is not None and _attempt(model, stepper, trial.control)[1] is not None:
            return _Outcome(None, "a copy of the model fails on an ordinary batch too")
        if trial.outside_a_run and seen.failure.operation is None and not seen.failed_on_a_limit:
            seen, error = _attempt(model, stepper, trial, alone=True)
    except _NoBatch as missing:
        return _Outcome(seen if trial.control is None else None, str(missing))
    if error is not None and seen.failure is not None and (raised_by_lightning(error) or not seen.failure.about_data):
        return _Outcome(None, f"the step does not work outside the run ({seen.failure.text})")
    return _Outcome(seen)


class _NoBatch(Exception):
    pass


def _attempt(
    model: torch.nn.Module, stepper: Stepper, trial: Trial, alone: bool = False
) -> tuple[ModelStepSeen, Exception | None]:
    """With `alone` the model is started as a run would start it, has gradients, and has no Trainer to lean on."""
    loader, split, batch = trial.scan.loader, trial.split or trial.scan.split, _batch_of(trial)
    tracer, seen = Tracer(detail=True), _outlined(batch, trial)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(stepper.running(model, split, alone))
        except Exception as error:
            raise _NoBatch(f"its start hooks do not work outside a run ({error_text(error)})") from error
        stack.enter_context(torch.set_grad_enabled(alone and split == "train"))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            with tracer.following("on_before_batch_transfer or on_after_batch_transfer"):
                batch = batch if trial.transferred else stepper.transfer(model, loader, batch)
        except Exception as error:
            return replace(seen, failure=ModelStepFailure.of_transfer_hook(error)), error
        recorder = ModelStepRecorder(batch, _outlined(batch, trial).batch_size, halts=True)
        recorder.seen.transforms += [step for step in tracer.steps() if step.mean]
        try:
            with recorder.observing(model, batch):
                result = stepper.step(model, loader, split, batch)
        except Exception as error:
            if not Says.NEEDS_GRADIENTS.fits(str(error)):  # else it calls backward itself, and got as far as that
                return recorder.seen, error
            recorder.seen.failure = result = None
        recorder.note_result(result)
    return recorder.seen, None


def _batch_of(trial: Trial) -> Any:
    try:
        with trial.scan.loader.as_worker():
            return trial.scan.loader.fetch(trial.indices) if trial.batch is None else copy.deepcopy(trial.batch)
    except Exception as error:
        raise _NoBatch(f"no batch could be made ({error_text(error)})") from error


def _outlined(batch: Any, trial: Trial) -> ModelStepSeen:
    try:
        return ModelStepSeen.of(batch, count_samples(batch, len(trial.indices) or trial.scan.loader.batch_size))
    except TooComplex as error:
        raise _NoBatch(str(error)) from error
