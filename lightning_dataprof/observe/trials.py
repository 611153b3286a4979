"""Tries batches on the model ahead of the run, in a sealed child: the ones that could fail late."""

from __future__ import annotations

import contextlib
import copy
import itertools
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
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
from .machine import cores
from .messages import Says
from .meta import NeedsValues, is_of_a_real_kernel
from .model import BatchKind, ModelStep, ModelStepFailure, ModelStepRecorder, ModelStepSeen
from .scan import Scan
from .stack import raised_by_lightning
from .stand_in import as_a_stand_in, can_have_values, is_on_the_host, stand_in_for, weight_bytes
from .trace import Tracer

SMALL_BATCH = 8  # samples; enough to show that a batch suits the model
_TINY_MODEL, _TINY_BATCH = 2**20, 2**21  # bytes; these are quicker to compute than to try on meta tensors
_SLOW_BATCH, _DISTINCT_SAMPLES = 0.05, 4  # seconds of reading, past which a batch is filled by repeating so many
_SMALLEST_BATCH, _MOST_CHILDREN = 2, 2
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
    sample: int | None = None  # that it is tried for

    @property
    def has_nonfinite(self) -> bool:
        return any(sample.has_nonfinite for sample in self.scan.good if sample.index in self.indices)

    @property
    def nbytes(self) -> int:
        return len(self.indices) * max((sample.nbytes for sample in self.scan.typical[:1]), default=0)

    def smallest(self) -> Trial:
        """For a model that is slow to compute. The sample that a batch is tried for may stand anywhere in it."""
        if self.kind is BatchKind.LAST or self.batch is not None or len(self.indices) <= _SMALLEST_BATCH:
            return replace(self, control=self.control and self.control.smallest())
        indices = sorted(self.indices, key=lambda index: index != self.sample)[:_SMALLEST_BATCH]
        return replace(self, indices=indices, control=self.control and self.control.smallest())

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
    suspects = set(scan.sweep.suspects)
    plain.sort(key=suspects.__contains__)
    indices = loader.batch_with(plain[0], plain)
    return Trial(f"a {loader.name} batch", scan, _quick(scan, indices[:size])) if indices else None


def _quick(scan: Scan, indices: list[int], wanted: Collection[int] = ()) -> list[int]:
    """As many samples, but only a few different ones if they are slow to read."""
    if min(sample.seconds or sample.traced_seconds for sample in scan.good) * len(indices) <= _SLOW_BATCH:
        return indices
    few = [index for position, index in enumerate(indices) if index in wanted or position < _DISTINCT_SAMPLES]
    return list(itertools.islice(itertools.cycle(few), len(indices)))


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
            trials.append(
                Trial(
                    title,
                    scan,
                    _quick(scan, list(dict.fromkeys(batch)), pending),
                    BatchKind.UNUSUAL,
                    usual,
                    sample=pending[0],
                )
            )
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
    return list(dict.fromkeys(sample.index for sample in [*by_size[-1:], *extreme, *by_size[:1]]))


def run_trials(
    model: torch.nn.Module, stepper: Stepper, trials: Sequence[Trial], deadline: float, asked_for: bool = False
) -> Iterator[tuple[Trial, ModelStep | Gap]]:
    """What the model did in each trial, or why that is not known. Without a seal, only if it was `asked_for`."""
    if not (can_seal() or asked_for):
        yield from ((trial, trial.gap(Why.NO_SEAL)) for trial in trials)
        return
    for trial in trials:
        for one in filter(None, [trial, trial.control]):
            _fetch_in_its_venue(one)
    is_tiny = weight_bytes(model) <= _TINY_MODEL and all(trial.nbytes <= _TINY_BATCH for trial in trials)
    if is_tiny and is_on_the_host(model):
        yield from _reported(_outcomes(model, stepper, trials, deadline, with_values=True))
        return
    for_values: dict[Trial, tuple[Trial, _Outcome]] = {}
    for trial, outcome in _outcomes(model, stepper, trials, deadline, with_values=False):
        if isinstance(outcome, _Outcome) and (outcome.needs_values or (trial.has_nonfinite and not outcome.has_failed)):
            for_values[trial if is_tiny else trial.smallest()] = (trial, outcome)
        else:
            yield from _reported([(trial, outcome)])
    for tried, computed in _outcomes(model, stepper, list(for_values), deadline, with_values=True):
        trial, on_meta = for_values[tried]
        if isinstance(computed, _Outcome) and computed.seen is not None:
            yield from ((trial, result) for _, result in _reported([(tried, computed)]))
        else:
            yield from _reported([(trial, on_meta), (trial, computed)])


class _Outcome(NamedTuple):
    seen: ModelStepSeen | None
    doubt: str = ""  # why a failure may say nothing about the batch
    needs_values: bool = False  # of what depends on the weights; `seen` ends there

    @property
    def has_failed(self) -> bool:
        return self.seen is not None and self.seen.failure is not None


def _outcomes(
    model: torch.nn.Module, stepper: Stepper, trials: Sequence[Trial], deadline: float, with_values: bool
) -> Iterator[tuple[Trial, _Outcome | Gap]]:
    left, reason = list(trials), (Why.NO_TIME, "")
    if with_values and not can_have_values(model, can_seal()):
        reason = (Why.OUT_OF_SIGHT, "the step needs the values of weights that are too large to copy")
    elif trials and time.monotonic() < deadline:
        try:
            stand_in = stand_in_for(model, with_values, can_seal())
        except Exception as error:
            reason = (Why.OUT_OF_SIGHT, f"it cannot be copied ({error_text(error)})")
        else:

            def work(trial: Trial) -> _Outcome:
                return _attempt_with_control(_Run(stand_in(), stepper, with_values), trial)

            count = 1 if with_values else min(cores(), _MOST_CHILDREN)
            results = (
                in_children(work, trials, count=count, deadline=deadline)
                if can_seal()
                else _on_copies(work, trials, stepper)
            )
            with contextlib.closing(results):
                for trial, outcome in results:
                    if isinstance(outcome, Lost):  # code that has an effect, or hangs, is not run again
                        reason = why_lost(outcome, "it")
                        break
                    left.remove(trial)
                    yield trial, outcome
    yield from ((trial, trial.gap(*reason)) for trial in left)


def _reported(outcomes: Iterable[tuple[Trial, _Outcome | Gap]]) -> Iterator[tuple[Trial, ModelStep | Gap]]:
    for trial, outcome in outcomes:
        if isinstance(outcome, Gap):
            yield trial, outcome
            continue
        if outcome.seen is not None:
            step = ModelStep(trial.scan, outcome.seen, trial.indices, trial.kind, trial.title)
            step.names_its_batch = trial.kind is BatchKind.UNUSUAL or trial.transferred
            step.outside_a_run = trial.outside_a_run and not outcome.doubt
            yield trial, step
        if outcome.doubt:
            yield trial, trial.gap(Why.OUT_OF_SIGHT, outcome.doubt)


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


class _Run(NamedTuple):
    model: torch.nn.Module  # a stand-in
    stepper: Stepper
    with_values: bool


def _attempt_with_control(run: _Run, trial: Trial) -> _Outcome:
    if isinstance(trial.batch, Lost):
        return _Outcome(None, f"no batch could be made ({trial.batch.detail})")
    seen = None
    try:
        seen, error = _attempt(run, trial)
        if error is None or seen.failure is None:
            return _Outcome(seen)
        if trial.control is not None and _attempt(run, trial.control)[1] is not None:
            return _Outcome(None, "a copy of the model fails on an ordinary batch too", not run.with_values)
        if trial.outside_a_run and seen.failure.operation is None and not seen.failed_on_a_limit:
            seen, error = _attempt(run, trial, alone=True)
    except _Unfinished as unfinished:
        return _Outcome(unfinished.seen if seen is None else None, needs_values=True)
    except _NoBatch as missing:
        return _Outcome(seen if trial.control is None else None, str(missing))
    if error is not None and not run.with_values and not _is_sure(trial, seen, error):
        return _Outcome(None, needs_values=True)
    if error is not None and seen.failure is not None and (raised_by_lightning(error) or not seen.failure.about_data):
        return _Outcome(None, f"the step does not work outside the run ({seen.failure.text})")
    return _Outcome(seen)


def _is_sure(trial: Trial, seen: ModelStepSeen, error: Exception) -> bool:
    """Whether a failure on meta tensors would also come with real ones."""
    has_a_witness = trial.control is not None or trial.transferred  # another batch passes, or the run has failed too
    is_plausible = has_a_witness and not Says.ABOUT_META_TENSORS.fits(str(error))
    return seen.failed_on_a_limit or is_of_a_real_kernel(error) or is_plausible


class _NoBatch(Exception):
    pass


@dataclass
class _Unfinished(Exception):
    """On meta tensors."""

    seen: ModelStepSeen


def _attempt(run: _Run, trial: Trial, alone: bool = False) -> tuple[ModelStepSeen, Exception | None]:
    """With `alone` the model is started as a run would start it, has gradients, and has no Trainer to lean on."""
    model, stepper = run.model, run.stepper
    loader, split, batch = trial.scan.loader, trial.split or trial.scan.split, _batch_of(trial)
    tracer, seen = Tracer(detail=True), _outlined(batch, trial)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(stepper.running(model, split, alone))
        except Exception as error:
            raise _NoBatch(f"its start hooks do not work outside a run ({error_text(error)})") from error
        stack.enter_context(torch.set_grad_enabled(alone and split == "train"))
        stack.enter_context(as_a_stand_in(run.with_values))
        try:
            with tracer.following("on_before_batch_transfer or on_after_batch_transfer"):
                batch = batch if trial.transferred else stepper.transfer(model, loader, batch)
        except Exception as error:
            return replace(seen, failure=ModelStepFailure.of_transfer_hook(error)), error
        except NeedsValues:
            raise _Unfinished(seen) from None
        recorder = ModelStepRecorder(batch, _outlined(batch, trial).batch_size, halts=True)
        recorder.seen.transforms += [step for step in tracer.steps() if step.mean]
        try:
            with recorder.observing(model, batch):
                result = stepper.step(model, loader, split, batch)
        except Exception as error:
            if not Says.NEEDS_GRADIENTS.fits(str(error)):  # else it calls backward itself, and got as far as that
                return recorder.seen, error
            recorder.seen.failure = result = None
        except NeedsValues:
            if not recorder.seen.has_reached_a_loss:  # after which it is mostly metrics and logging
                raise _Unfinished(recorder.seen) from None
            result = None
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
