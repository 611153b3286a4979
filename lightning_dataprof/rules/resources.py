"""Memory and time: batches that will not fit, workers that keep growing, a run that waits for its data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..findings import Place, Severity
from ..observe.loader import Loader
from ..observe.record import Record
from ..words import counted, in_bytes
from .registry import Hit, rule

_USABLE = 0.9  # share of what is free
_WORRYING_GROWTH = 0.25  # share of the memory that is free


@dataclass
class _LoaderRecord(Record):
    loader: Loader

    @property
    def split(self) -> str:
        return self.loader.split

    def place(self) -> Place:
        return self.loader.place("loader")


@dataclass
class InFlight(_LoaderRecord):
    """The batches that a loader holds at once, and the room that there is for them, in bytes."""

    batches: int
    nbytes: int
    batch_bytes: int
    ranks_per_node: int
    free_memory: int
    free_shared_memory: int | None
    one_cause = True

    def hit(self, needed: int, room: str, free: int, fix: str) -> Hit:
        note = f"{counted(self.batches, 'batch')} of {in_bytes(self.batch_bytes)}"
        note += f" on each of {self.ranks_per_node} ranks" if self.ranks_per_node > 1 else ""
        return Hit(
            f"the batches in flight need {in_bytes(needed)} of {room}, and {in_bytes(free)} is free", fix=fix, note=note
        )

    def fitting(self, free: int) -> int:
        """How many batches beside the one in use each rank has room for."""
        return int(_USABLE * free / self.ranks_per_node / self.batch_bytes) - 1


@rule("memory-limit", "warning", fix="use fewer workers, or enlarge /dev/shm")
def exceeds_shared_memory(flight: InFlight) -> Iterator[Hit]:
    free, needed = flight.free_shared_memory, flight.nbytes * flight.ranks_per_node
    if flight.loader.workers and free is not None and needed > free:
        workers = min(flight.loader.workers, flight.fitting(free))
        setting = "num_workers=0 needs none of it"
        if workers > 0:
            setting = f"num_workers={workers}, prefetch_factor={flight.fitting(free) // workers} fits"
        yield flight.hit(needed, "/dev/shm", free, f"{setting}; or enlarge /dev/shm (docker run --shm-size)")


@rule("memory-limit", "warning", fix="use a smaller batch_size")
def exceeds_memory(flight: InFlight) -> Iterator[Hit]:
    """Each worker also holds the samples of the batch that it is collating."""
    free = flight.free_memory
    needed = (flight.nbytes + max(flight.loader.workers, 1) * flight.batch_bytes) * flight.ranks_per_node
    if needed > free:
        workers = min(flight.loader.workers, flight.fitting(free) // 2)
        setting = ""
        if workers > 0:
            setting = f"num_workers={workers}, prefetch_factor={flight.fitting(free) // workers - 1} fits"
        yield flight.hit(needed, "RAM", free, setting)


@dataclass
class Growth(_LoaderRecord):
    """The workers' own memory keeps reaching new highs."""

    nbytes: int
    free_memory: int


@rule(
    "memory-growth",
    "warning",
    fix="look for a cache or a leak in __getitem__; keep long lists in NumPy arrays, which workers share",
)
def workers_keep_growing(growth: Growth) -> Iterator[Hit]:
    severity: Severity = "warning" if growth.nbytes > _WORRYING_GROWTH * growth.free_memory else "note"
    message = f"the loader workers' memory keeps growing: by {in_bytes(growth.nbytes)} so far"
    yield Hit(message, Place(frozenset([growth.split]), "loader workers"), severity=severity)


@dataclass
class Stall(_LoaderRecord):
    """How much of the whole run was spent waiting for one split's data, and the advice for it."""

    share: float
    verdict: str
    settings: dict[str, Any]


WORTH_SAYING = 0.05  # share of the run


@rule("data-stall", "note", fix="change the loader's settings")
def waits_for_data(stall: Stall) -> Iterator[Hit]:
    if stall.settings and stall.share > WORTH_SAYING:
        fix = "set " + ", ".join(f"{name}={value}" for name, value in stall.settings.items())
        yield Hit(stall.verdict, fix=fix, subject=stall.split)
