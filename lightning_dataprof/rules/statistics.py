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


@rule("zero-std", "warning", fix="drop it, or check why it is empty")
def channel_is_constant(stats: Computed) -> Iterator[Hit]:
    if constant := [str(channel) for channel, std in enumerate(stats.std) if std == 0][:_CHANNELS_NAMED]:
        message = f"channel {', '.join(constant)} is constant, with a std of zero; it is only centred"
        yield Hit(message, subject=stats.title)


@dataclass
class Kept(_StatsRecord):
    """Statistics that the weights were trained with, beside what there is now."""

    kept: str
    data_changed: bool = False
    pinned_instead: str = ""


@rule(
    "stats-changed",
    "warning",
    fix="nothing, if you are fine-tuning; otherwise seed the split, or start from a fresh model",
)
def training_data_changed(stats: Kept) -> Iterator[Hit]:
    if stats.data_changed:
        message = f"the training data has changed since these statistics were computed: {stats.kept}"
        yield Hit(message, note="they belong to the weights, so they are kept", subject=stats.title)


@rule("stats-changed", "warning", fix="drop stats=, or train afresh")
def pinned_to_other_values(stats: Kept) -> Iterator[Hit]:
    if stats.pinned_instead:
        message = f"the pinned statistics, {stats.pinned_instead}, are not those that the weights were trained with"
        yield Hit(f"{message}, {stats.kept}", subject=stats.title)
