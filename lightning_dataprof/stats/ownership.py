"""Decides whose statistics each AutoNormalize of a run gets."""

from __future__ import annotations

import contextlib
import enum
import time
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from ..findings import DataProfError, Log
from ..observe import venue
from ..observe.child import can_seal
from ..observe.loader import Loader
from ..observe.machine import ALONE, Ranks
from ..rules import judge
from ..rules.statistics import Drifted, Kept
from .drift import DriftWatch, Stretches
from .engine import in_any_venue
from .fitting import Fitting
from .job import Downstream, Job
from .normalize import AutoNormalize, find_normalizers, names_in, pass_unfilled, tapped
from .result import Saved, Stats, are_alike, title_of, unavailable
from .survey import names_reached
from .weights import Belongings

_ONE_SAMPLE_SECONDS = 0.3
_ON_PURPOSE = "compute them on purpose, with fill_stats(train_data, this_data, model=model)"


class Weights(enum.Enum):
    """Where the weights of a run come from."""

    UNKNOWN = enum.auto()
    CHECKPOINT = enum.auto()
    NONE = enum.auto()  # the mixin's `setup` was called by hand


class PastLoader(Protocol):
    """What lies between a loader and the loss: the transfer hooks, and the model."""

    @property
    def holders(self) -> tuple[object, ...]: ...
    @property
    def past_the_loader(self) -> tuple[object, ...]: ...
    def downstream(self, loader: Loader) -> Downstream | None: ...


class NothingPastLoader:
    holders = past_the_loader = ()

    def downstream(self, loader: Loader) -> None:
        return None


class Statistics:
    """The statistics of one run: those that are pinned, those `kept` with the weights, or else fresh ones."""

    def __init__(self, log: Log, past_loader: PastLoader, trusts_streams: bool = False) -> None:
        self.log, self.past_loader, self.trusts_streams = log, past_loader, trusts_streams
        self.weights = Weights.UNKNOWN
        self.belongings = Belongings()
        self.saved: Saved = {}  # all that is at hand
        self.applied: set[str] = set()  # the names among those that some step of this run goes by
        self.has_seen_training_data = False
        self.has_computed = False  # all that the training data needs
        self.watched: dict[AutoNormalize, DriftWatch] = {}

    @property
    def kept(self) -> Saved:
        return self.belongings.saved

    def keep(self, belongings: Belongings) -> None:
        """Start from the statistics that belong to the weights."""
        self.belongings, self.saved = belongings, dict(belongings.saved)

    def fill(self, loaders: Sequence[Loader], ranks: Ranks = ALONE) -> None:
        """Fill in every AutoNormalize that these loaders or the model use. Every rank must call this."""
        steps = find_normalizers([loader.uses for loader in loaders], self.past_loader.holders)
        before, pinned = [step.stats for step in steps], pinned_in(steps)
        self._take_from_the_model(steps)
        self.log.add(judge(_pinned_against(pinned, self.kept), self.log))
        self.saved |= pinned
        self._refuse_disputed([step for step in steps if step.name not in pinned])
        self.give(steps)  # whatever happens next, none keeps values from other weights
        training = [loader for loader in loaders if loader.split == "train"]
        if training and not self.has_seen_training_data:
            self.has_seen_training_data = True
            if not all(step.pinned for step in steps):
                Fitting(self, training, steps, ranks).complete()
            self.has_computed = True
        for step in steps:
            if step.stats is None:
                step.why_unfilled = self._why_unfilled()
        self._note_applied(loaders)
        if before != [step.stats for step in steps]:
            for loader in loaders:
                loader.end_persistent_workers()  # which hold a copy of the old values

    def give(self, steps: Sequence[AutoNormalize]) -> None:
        own = self.belongings.of_steps
        give([step for step in steps if step not in own], self.saved)
        for step in (step for step in steps if step in own):
            if step.stats is None or not are_alike(step.stats, Stats.from_dict(own[step])):
                step.stats = Stats.from_dict(own[step])

    def _take_from_the_model(self, steps: Sequence[AutoNormalize]) -> None:
        """The values of a step in the model stand for its name, unless that has a step which needs fresh ones."""
        own = self.belongings.of_steps
        needed = {step.name for step in steps if step not in own and not step.pinned}
        for step, entry in own.items():
            if step.name not in needed:
                self.saved.setdefault(step.name, self.kept.setdefault(step.name, entry))

    def is_lacking_for(self, loaders: Sequence[Loader], *others: object) -> bool:
        """Whether these use an AutoNormalize for which nothing is at hand."""
        steps = find_normalizers([loader.uses for loader in loaders], *others)
        lacking = (step for step in steps if not step.pinned and step not in self.belongings.of_steps)
        return any(step.name not in self.saved | pinned_in(steps) for step in lacking)

    def refuse_unfilled(self, loaders: Sequence[Loader]) -> None:
        """Raise now what an unfilled AutoNormalize would raise later, inside a dataset that may act on that."""
        for loader in loaders:
            unfilled = {step.name: step for step in find_normalizers(loader.uses) if step.stats is None}
            if unfilled and loader.split != "train" and (loader.known_indices is None or len(loader.known_indices)):
                for name in _names_reached_anyhow(loader):
                    if name in unfilled:
                        raise unfilled[name].unfilled_error()

    def _refuse_disputed(self, steps: Sequence[AutoNormalize]) -> None:
        for step in steps:
            if step.name in self.belongings.disputed and step not in self.belongings.of_steps:
                message = f"the parts of the model were trained with different statistics named {step.name!r}"
                raise unavailable(message, "pin the ones to use: AutoNormalize(stats=Stats.from_checkpoint(path))")

    def _why_unfilled(self) -> tuple[str, str]:
        """With only the ways out that can work here."""
        if self.saved:
            others = ", ".join(map(repr, sorted(self.saved)))
            return f"there are only those named {others}", "give it one of those names, or pin its values with stats="
        if self.has_seen_training_data:
            return "no training sample reaches one", "put one in the training transforms too, or pin it with stats="
        from_checkpoint = "pin them, AutoNormalize(stats=Stats.from_checkpoint(path))"
        if self.weights is Weights.NONE:
            return "only the training data gives any", f"call setup('fit') first, or {from_checkpoint}"
        if self.weights is Weights.CHECKPOINT:
            fix = "prepare the data as in that run; pin its values, AutoNormalize(stats=Stats(mean, std))"
            return "the checkpoint holds none", f"{fix}; or {_ON_PURPOSE}"
        fix = f"pass ckpt_path= to the Trainer, or use load_from_checkpoint; {from_checkpoint}; or {_ON_PURPOSE}"
        return "these weights have none, and only fit computes them", fix

    def _note_applied(self, loaders: Sequence[Loader]) -> None:
        if self.saved.keys() - self.applied:
            self.applied |= names_in(self.past_loader.past_the_loader, [loader.collate for loader in loaders])
        for loader in loaders:
            if held := self.saved.keys() - self.applied and names_in(loader.uses) & self.saved.keys() - self.applied:
                self.applied |= held if loader.split == "train" or _calls_one(loader) else set()

    # Values from a part of a stream, or from an earlier run on one, are compared with what flows in this run.

    def watch_streams(self, loaders: Sequence[Loader]) -> None:
        streams = [loader.uses for loader in loaders if loader.split == "train" and loader.stream]
        for step in find_normalizers(streams, self.past_loader.past_the_loader) if streams else ():
            entry = self.saved.get(step.name, {})
            if step.stats and "stretches" in entry and (step.name in self.kept or not step.stats.exact):
                watch = DriftWatch(step.stats, Stretches(**entry["stretches"]), step.nodata)
                step.drift_watch = self.watched.setdefault(step, watch)

    def note_batch(self, split: str) -> None:
        for step, watch in list(self.watched.items()):
            if (drift := watch.listen(split == "train")) and (stats := step.stats):
                before, now = (stats.mean[drift.channel], stats.std[drift.channel]), (drift.mean, drift.std)
                self.log.add(judge([Drifted(title_of(step.name), drift.channel, stats.samples, before, now)], self.log))
                step.drift_watch = None
                del self.watched[step]

    def stop_watching(self) -> None:
        for step in self.watched:
            step.drift_watch = None


@contextlib.contextmanager
def filled_for_a_while(loader: Loader) -> Iterator[None]:
    """With the statistics that a run would compute, so that what a dataset keeps meanwhile is right."""
    steps = find_normalizers(loader.uses)
    before = [step.stats for step in steps]
    try:
        Statistics(Log(), NothingPastLoader()).fill([loader])
        yield
    finally:
        for step, stats in zip(steps, before):
            step.stats = stats


def _names_reached_anyhow(loader: Loader) -> list[str]:
    """If it cannot be read, all that it holds."""
    try:
        return list(in_any_venue(Job(loader), names_reached))
    except DataProfError:
        return list(names_in(loader.uses))


def _calls_one(loader: Loader) -> bool:
    """A dataset may hold the transforms of all splits, and choose. True where its first sample cannot show that."""
    indices, calls = loader.known_indices, []

    def note(step: AutoNormalize, value: Any) -> Any:
        calls.append(step)
        return pass_unfilled(step, value)

    def read() -> bool:
        with contextlib.suppress(Exception), tapped(note), loader.as_worker():
            loader.fetch([int(index) for index in indices[:1]])  # type: ignore[index]
            return bool(calls)
        return True

    if indices is None or not len(indices) or not can_seal():
        return True
    return bool(venue.run_once(loader, read, deadline=time.monotonic() + _ONE_SAMPLE_SECONDS))


def give(steps: Sequence[AutoNormalize], saved: Saved) -> None:
    """Those with nothing saved are emptied: what they hold belongs to other weights."""
    for step in steps:
        if not step.pinned:
            step.stats = Stats.from_dict(saved[step.name]) if step.name in saved else None


def pinned_in(steps: Sequence[AutoNormalize]) -> Saved:
    pinned: Saved = {}
    for step in steps:
        if step.pinned and step.stats:
            first = pinned.setdefault(step.name, step.stats.to_dict())
            if (first["mean"], first["std"]) != (step.stats.mean, step.stats.std):
                message = f"two AutoNormalize named {step.name!r} are pinned to different values"
                raise unavailable(message, "pin one Stats, or give each its own name=")
    return pinned


def _pinned_against(pinned: Saved, kept: Saved) -> Iterator[Kept]:
    for name in pinned.keys() & kept.keys():
        ours, theirs = Stats.from_dict(pinned[name]), Stats.from_dict(kept[name])
        if not are_alike(theirs, ours):
            yield Kept(title_of(name), str(theirs), pinned_instead=str(ours))
