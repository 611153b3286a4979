"""The record of one sample, made from one traced read of it."""

from __future__ import annotations

import contextlib
import os
import zlib
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from ..words import error_text
from .child import Lost
from .failure import Failure, stored_rows
from .fields import FieldPath, TooComplex, fields
from .trace import Step, Tracer
from .values import Value, describe

DETAILED = 12  # samples of a loader whose every step is described
PICTURED = 3  # of those, how many keep their thumbnails
WHOLE_BATCHES_ONLY = "the dataset reads whole batches only, through __getitems__"
_FILE_START = 2**18  # bytes that stand for a file's content


@dataclass
class Sample:
    index: int  # in a stream, its position
    fields: dict[FieldPath, Value] = field(default_factory=dict)
    file: str = ""
    file_mode: str = ""  # Pillow's mode of the file, before any conversion
    entry_mode: str = ""  # Pillow's mode of what the first step was given
    content: int = 0  # a digest from before any augmentation
    clipped: bool = False
    swallowed: str = ""  # the last exception that the dataset caught
    failure: Failure | None = None
    lost: Lost | None = None
    opaque: str = ""  # why we could not look inside it
    own_fault: str = ""
    uncollatable: bool = False  # a suspicion only, until a real batch confirms it
    notable: bool = False  # unlike the samples before it
    # The rest is filled in for the few samples that are read in detail; `steps` also for notable ones.
    steps: list[Step] = field(default_factory=list)
    other_chains: list[list[Step]] = field(default_factory=list)  # where one read made several samples, their steps
    detailed: bool = False
    stored: dict[str, Value] = field(default_factory=dict)
    overwritten_by: str = ""  # what wrote into the stored data
    varies: frozenset[FieldPath] | None = None  # fields that differ from one read to the next, if it was read twice
    traced_seconds: float = 0.0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    collate_seconds: float = 0.0
    collated_bytes: float = 0.0
    collated_samples: float = 0.0  # above 1 where an item yields several crops

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in self.fields.values())

    @property
    def has_nonfinite(self) -> bool:
        return any(value.nonfinite for value in self.fields.values())

    def __str__(self) -> str:
        return f"sample {self.index}" + (f" ({self.file})" if self.file else "")

    def note_trace(self, tracer: Tracer) -> None:
        self.file, self.file_mode, self.own_fault = tracer.file(), tracer.file_mode, tracer.own_fault
        self.clipped, self.swallowed = tracer.clipped, error_text(tracer.swallowed) if tracer.swallowed else ""

    def note_item(self, item: Any, tracer: Tracer) -> None:
        """Describe what a read gave."""
        decode = not tracer.live
        try:
            self.fields = {path: describe(leaf, self.detailed, decode) for path, leaf in fields(item).items()}
            first = next(iter(fields(tracer.entry).values()))
        except TooComplex as error:
            self.opaque = str(error)
            return
        self.entry_mode = first.mode if isinstance(first, Image.Image) else ""
        if self.file:
            with contextlib.suppress(OSError), open(self.file, "rb") as file:
                self.content = hash((zlib.crc32(file.read(_FILE_START)), os.fstat(file.fileno()).st_size))
        else:
            largest = max(self.fields.values(), key=lambda value: value.nbytes)
            source = largest if first is None else describe(first, decode=decode)
            self.content = source.digest if source.hi > source.lo else 0
        if self.detailed:
            self.steps = tracer.steps()
            self.stored = next(map(stored_rows, reversed(tracer.datasets())), {})

    def note_collating(self, tracer: Tracer) -> None:
        """Add the transforms that a collate_fn ran, for one of the samples that it was given."""
        self.steps += _chains_in([step for step in tracer.steps() if step.position or step.mean])[0]

    def split_chains(self) -> None:
        """For a read that may have made several samples, as a stream that batches or shuffles does."""
        self.steps, *others = _chains_in(self.steps)
        self.other_chains = others[:DETAILED]

    def drop_pictures(self) -> None:
        """They are most of a record's size."""
        steps = [step for chain in (self.steps, *self.other_chains) for step in chain]
        sides = [side for step in steps for side in (step.inputs, step.outputs)]
        for value in [*self.stored.values(), *(value for side in (self.fields, *sides) for value in side.values())]:
            value.picture = None


def _chains_in(steps: list[Step]) -> list[list[Step]]:
    """Steps that were run on several samples in one go, cut wherever the first of them comes again."""
    starts = [at for at, step in enumerate(steps) if str(step) == str(steps[0])] or [0]
    return [steps[start:end] for start, end in zip(starts, [*starts[1:], len(steps)])]
