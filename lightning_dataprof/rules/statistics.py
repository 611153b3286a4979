"""Statistics that are usable, and still worth a word."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ..findings import Place
from ..observe.record import Record
from .registry import Hit, rule

_CHANNELS_NAMED = 8


@dataclass
class _StatsRecord(Record):
    title: str  # such as "AutoNormalize 'depth'"

    @property
    def split(self) -> str:
        return "train"

    def place(self) -> Place:
        return Place(frozenset(["train"]), self.title)


@dataclass
class Computed(_StatsRecord):
    std: tuple[float, ...]
    exact: bool  # else a channel that seems constant may vary in what was not read


@rule("zero-std", "warning", fix="drop it, or check why it is empty")
def channel_is_constant(stats: Computed) -> Iterator[Hit]:
    constant = [str(channel) for channel, std in enumerate(stats.std) if std == 0][:_CHANNELS_NAMED]
    if constant and stats.exact:
        message = f"channel {', '.join(constant)} is constant, with a std of zero; it is only centred"
        yield Hit(message, subject=stats.title)


@dataclass
class Kept(_StatsRecord):
    """Statistics that the weights were trained with, beside what there is now."""

    kept: str
    change: str = ""  # in the training data
    pinned_instead: str = ""


@rule(
    "stats-changed",
    "warning",
    fix="nothing, if you are fine-tuning; otherwise seed the split, or get fresh values with forget_stats(model)",
)
def training_data_changed(stats: Kept) -> Iterator[Hit]:
    if stats.change:
        message = f"the training data has changed since the statistics were computed: {stats.change}"
        yield Hit(message, note=f"they belong to the weights, so they are kept: {stats.kept}", subject=stats.title)


@rule("stats-changed", "warning", fix="drop stats=; or, if the new values are meant, call forget_stats(model)")
def pinned_to_other_values(stats: Kept) -> Iterator[Hit]:
    if stats.pinned_instead:
        message = f"the pinned statistics, {stats.pinned_instead}, are not those that the weights were trained with"
        yield Hit(f"{message}, {stats.kept}", subject=stats.title)


@dataclass
class Drifted(_StatsRecord):
    """One channel of a stream: its mean and std in the statistics, and in the latest samples of the run."""

    channel: int
    read: int
    before: tuple[float, float]
    now: tuple[float, float]


@rule(
    "stats-changed", "warning", fix="shuffle the stream's shards, or pin the statistics of all of it, and train afresh"
)
def stream_has_drifted(stats: Drifted) -> Iterator[Hit]:
    before, now = (f"mean {mean:.4g} and std {std:.4g}" for mean, std in (stats.before, stats.now))
    message = f"the training stream has moved away from its statistics: channel {stats.channel} now has {now}"
    yield Hit(message, note=f"the {stats.read:,} samples that they are from had {before}", subject=stats.title)
