"""Reads one sample and records everything about it that a rule may want."""

from __future__ import annotations

import contextlib
import math
import os
import time
import zlib
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from .batches import Path, TooComplex, count_samples, fields, leaf_bytes, signature
from .failure import Failure, error_text, examine, stored_rows
from .feeds import Feed
from .isolation import Lost
from .objects import reseed
from .trace import Step, Tracer, contents
from .values import Value, describe, digest

_FILE_START = 2**18  # bytes that stand for a file's content
PICTURED = 3
_MOST_KINDS = 64  # of samples whose collation is tried


@dataclass
class Sample:
    index: int
    fields: dict[Path, Value] = field(default_factory=dict)
    file: str = ""
    file_mode: str = ""  # Pillow's mode of the file, before any conversion
    entry: str = ""  # Pillow's mode of what the first step was given
    content: int = 0  # a digest from before any augmentation
    clipped: bool = False
    swallowed: str = ""
    failure: Failure | None = None
    lost: Lost | None = None
    unreadable: str = ""  # why we could not look inside it
    uncollatable: bool = False  # a suspicion only, until a real batch confirms it
    notable: bool = False  # unlike the samples before it
    # The rest is filled in for the few samples that are read in detail; `steps` also for notable ones.
    steps: list[Step] = field(default_factory=list)
    detailed: bool = False
    stored: dict[str, Value] = field(default_factory=dict)
    overwritten_by: str = ""  # what wrote into the stored data
    varies: frozenset[Path] = frozenset()  # fields that differ from one read to the next
    traced_seconds: float = 0.0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    collate_seconds: float = 0.0
    collated_bytes: float = 0.0
    collated_samples: float = 0.0  # above 1 where an item yields several crops

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in self.fields.values())

    def __str__(self) -> str:
        return f"sample {self.index}" + (f" ({self.file})" if self.file else "")


class Reader:
    """Reads samples of one feed. It remembers what it has seen, to tell which samples are unlike the rest."""

    def __init__(self, feed: Feed, detailed: set[int]) -> None:
        self.feed, self.detailed = feed, detailed
        self._first_good: int | None = None
        self._collates: dict[Hashable, bool] = {}
        self._usual: Hashable = None
        self._met_nonfinite, self._pictured = False, 0
        self._extremes: dict[Path, tuple[float, float]] = {}

    def __call__(self, index: int) -> Sample:
        sample = Sample(index, detailed=index in self.detailed)
        with self.feed.as_worker():
            try:
                self._read(sample)
            except TooComplex as error:
                sample.unreadable = str(error)
        self._pictured += sample.detailed
        if self._pictured > PICTURED or not (sample.detailed or sample.failure):  # they are most of a record's size
            sides = [side for step in sample.steps for side in (step.inputs, step.outputs)]
            for value in [*sample.stored.values(), *(v for side in (sample.fields, *sides) for v in side.values())]:
                value.picture = None
        return sample

    def _traced(self, index: int, detail: bool) -> tuple[Any, Exception | None, Tracer]:
        dataset, tracer = self.feed.dataset, Tracer(detail)
        reseed(index)
        try:
            with tracer.following(type(dataset).__name__):
                return dataset[index], None, tracer
        except Exception as error:
            return None, error, tracer

    def _read(self, sample: Sample) -> None:
        began = time.perf_counter()
        item, error, tracer = self._traced(sample.index, sample.detailed)
        sample.traced_seconds = time.perf_counter() - began - tracer.overhead
        sample.file, sample.file_mode = tracer.file(), tracer.file_mode
        if error is not None:
            sample.notable = True
            _, again, detailed = (None, None, tracer) if sample.detailed else self._traced(sample.index, detail=True)
            if not self._readable_in_batches(sample):
                sample.failure = examine(again, detailed) if again else examine(error, tracer)
            return
        leaves = fields(item)
        sample.fields = {path: describe(leaf, sample.detailed) for path, leaf in leaves.items()}
        sample.clipped, sample.swallowed = tracer.clipped, tracer.swallowed
        first = next(iter(fields(tracer.entry).values()))
        sample.entry = first.mode if isinstance(first, Image.Image) else ""
        if sample.file:
            with contextlib.suppress(OSError), open(sample.file, "rb") as file:
                sample.content = hash((zlib.crc32(file.read(_FILE_START)), os.fstat(file.fileno()).st_size))
        else:
            source = describe(first) if first is not None else max(sample.fields.values(), key=lambda v: v.nbytes)
            sample.content = source.digest if source.hi > source.lo else 0
        kind = (signature(leaves), sample.file_mode, sample.entry)
        new = kind not in self._collates and len(self._collates) < _MOST_KINDS
        self._usual = self._usual or kind
        extreme, nonfinite = self._is_extreme(sample), any(value.nonfinite for value in sample.fields.values())
        if not sample.detailed and (new or (nonfinite and not self._met_nonfinite)):
            tracer = self._traced(sample.index, detail=True)[2]
        self._met_nonfinite |= nonfinite
        if tracer.detail:
            sample.steps, sample.clipped = tracer.steps(), tracer.clipped
        if sample.detailed:
            self._read_again(sample, item, tracer)
        if new or (sample.detailed and self.feed.own_collate):
            self._collates[kind] = self._try_collate(sample)
        sample.uncollatable = not self._collates.get(kind, True)
        odd_file = kind[1:] != self._usual[1:]  # type: ignore[index]
        sample.notable = new or extreme or nonfinite or odd_file or sample.clipped or sample.uncollatable

    def _readable_in_batches(self, sample: Sample) -> bool:
        if self.feed.batched and hasattr(self.feed.dataset, "__getitems__") and not self.feed.parts[0].member:
            inner = self.feed.parts[0].dataset
            if hasattr(inner, "__getitems__"):
                with contextlib.suppress(Exception):
                    self.feed.fetch([sample.index])
                    sample.unreadable = "the dataset reads whole batches only, through __getitems__"
        return bool(sample.unreadable)

    def _is_extreme(self, sample: Sample) -> bool:
        extreme = False
        for path, value in sample.fields.items():
            lo, hi = self._extremes.get(path, (math.inf, -math.inf))
            if value.lo < lo or value.hi > hi:
                self._extremes[path], extreme = (min(lo, value.lo), max(hi, value.hi)), True
        return extreme

    def _read_again(self, sample: Sample, item: Any, tracer: Tracer) -> None:
        """A second, untraced read shows the true cost, what is random, and whether the stored data is written to."""
        datasets = [call for call in tracer.followed.values() if call.role == "dataset"]
        sample.stored = stored_rows(datasets[-1]) if datasets else {}
        held = [(call.step, array) for call in tracer.calls for array in contents(call.given)]
        watched = [(step, array, digest(array)) for step, array in [*held, *((None, a) for a in contents(item))]]
        reseed(sample.index + 1_000_003)
        with contextlib.suppress(Exception):  # a random failure shows in a traced read, or in the run
            began, cpu = time.perf_counter(), time.process_time()
            again = self.feed.dataset[sample.index]
            sample.seconds, sample.cpu_seconds = time.perf_counter() - began, time.process_time() - cpu
            digests = {path: describe(leaf).digest for path, leaf in fields(again).items()}
            sample.varies = frozenset(
                path for path, value in sample.fields.items() if digests.get(path) != value.digest
            )
        changed = [(step, before) for step, array, before in watched if digest(array) != before]
        if changed:
            writers = (step for step, before in changed if step is not None and step.got.digest != before)
            sample.overwritten_by = str(next(writers, None) or f"{type(self.feed.dataset).__name__}.__getitem__")

    def _try_collate(self, sample: Sample) -> bool:
        feed = self.feed
        if not (feed.plain and feed.batched) or getattr(feed.parts[0].dataset, "__getitems__", None):
            return True
        pair = []
        self._first_good = sample.index if self._first_good is None else self._first_good
        for index in [sample.index] if feed.batch_size == 1 else [self._first_good, sample.index]:
            reseed(index)
            try:
                pair.append(feed.dataset[index])
            except Exception:  # reported for that sample itself
                return True
        tracer = Tracer(detail=True)
        try:
            with tracer.following("collate_fn") if feed.own_collate else contextlib.nullcontext():
                began = time.perf_counter()
                batch = feed.loader.collate_fn(list(pair))
        except Exception as error:
            sample.swallowed = sample.swallowed or error_text(error)
            return False
        sample.collate_seconds = (time.perf_counter() - began - tracer.overhead) / len(pair)
        if sample.detailed and not feed.own_collate and sample.nbytes < 2**20:  # a first call on two is mostly overhead
            began = time.perf_counter()
            feed.loader.collate_fn(pair * 4)
            sample.collate_seconds = (time.perf_counter() - began) / (4 * len(pair))
        sample.collated_bytes = sum(map(leaf_bytes, fields(batch).values())) / len(pair)
        sample.collated_samples = count_samples(batch, len(pair)) / len(pair)
        chain = [step for step in tracer.steps() if step.position or step.mean]
        sample.steps += chain[: len({step.identity for step in chain})]  # once, not for each of the pair
        return True
