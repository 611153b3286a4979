"""What the data weighs, and whether the batches in flight will fit."""

from __future__ import annotations

import contextlib
import os
import statistics
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ..observe.columns import file_list, path_in
from ..observe.datasets import shuffled
from ..observe.loader import Loader
from ..observe.machine import Ranks, free_memory, free_shared_memory
from ..observe.scan import Scan
from ..rules.resources import InFlight

_DISK_SECONDS, _LONGEST_FOR_DISK = 0.05, 0.25  # the second, to come to the fewest files
_FEWEST_FILES, _MOST_FILES = 200, 20_000  # whose sizes stand for all


@dataclass
class Memory:
    """What one split weighs, in bytes. None where it is not known.

    Attributes:
        batch_size: Samples in a full batch.
        sample_bytes: One sample, as loaded.
        batch_bytes: One full batch, as the loader delivers it.
        epoch_bytes: All samples, if they were held as loaded.
        in_flight_bytes: The collated batches that one rank holds at once: those prefetched, and the one in use.
        disk_bytes: The split's files.
    """

    batch_size: int | None = None
    sample_bytes: int | None = None
    batch_bytes: int | None = None
    epoch_bytes: int | None = None
    in_flight_bytes: int | None = None
    disk_bytes: int | None = None
    workers: int = 0
    prefetch_factor: int | None = None

    def fill_in(self, other: Memory) -> None:
        """Take from the other what is not known here."""
        vars(self).update({name: size for name, size in vars(other).items() if getattr(self, name) is None})

    def set_batch(self, loader: Loader, samples: int, nbytes: int) -> None:
        self.batch_size, self.batch_bytes = samples, nbytes
        self.in_flight_bytes = batches_in_flight(loader) * nbytes
        if (
            self.epoch_bytes
            and not (loader.stream or loader.own_collate)
            and len(loader.source) == batches_in_flight(loader)
        ):
            self.in_flight_bytes = min(self.in_flight_bytes, max(self.epoch_bytes, nbytes))  # the last one is short
        if loader.stream and samples:
            self.sample_bytes = nbytes // samples
            with contextlib.suppress(TypeError):  # no length
                self.epoch_bytes = self.sample_bytes * len(loader.dataset) if loader.batched else None


def batches_in_flight(loader: Loader) -> int:
    held = 1 + (loader.workers * loader.source.prefetch_factor if loader.workers else 0)
    try:
        return min(held, max(len(loader.source), 1))
    except (TypeError, NotImplementedError):
        return held + 1  # Lightning reads one batch ahead of a loader with no length


def forecast(scan: Scan, with_disk: bool = True) -> Memory:
    loader = scan.loader
    memory = Memory(workers=loader.workers, prefetch_factor=loader.source.prefetch_factor if loader.workers else None)
    split = loader.reachable if loader.known_indices is None else loader.known_indices
    if not scan.good or split is None:
        return memory
    each = statistics.fmean(sample.nbytes for sample in scan.good)
    memory.sample_bytes, memory.epoch_bytes = round(each), round(each * len(split))
    memory.disk_bytes = _disk_bytes(scan, split) if with_disk else None
    collated = [sample for sample in scan.detailed if sample.collated_bytes]
    items = min(loader.batch_size or 0, len(split)) if loader.batched else 1
    if items and not loader.assumed and (collated or not loader.own_collate):
        if loader.own_collate:
            each = statistics.fmean(sample.collated_bytes for sample in collated)
        per_item = max(1, round(collated[0].collated_samples)) if loader.own_collate else 1
        memory.set_batch(loader, items * per_item, round(each * items))
    return memory


def _disk_bytes(scan: Scan, split: range | np.ndarray) -> int | None:
    """Exact for a short list of files, from a random sample of a long one, and None if the storage is too slow."""
    total, parts = 0.0, scan.loader.layout.parts(split)
    for part in parts:
        files = file_list(part.dataset)
        if files is None:
            return _disk_bytes_seen(scan, len(split))
        positions = shuffled(len(part.inner), range(min(len(part.inner), _MOST_FILES))).tolist()
        entries = (part.inner[position] for position in positions)
        sizes = _sizes((path_in(files[entry]) or "" for entry in entries if entry < len(files)), 1 / len(parts))
        if sizes is None:
            return None
        total += statistics.fmean(sizes or [0]) * len(part.inner)
    return round(total)


def _disk_bytes_seen(scan: Scan, samples: int) -> int | None:
    files = dict.fromkeys(sample.file for sample in scan.good if sample.file)
    sizes = _sizes(files)
    if not sizes:  # torchvision's MNIST and CIFAR read their files once, and whole
        return None
    own_file_each = len(files) > len(scan.good) / 2
    return round(statistics.fmean(sizes) * len(files) * (samples / len(scan.good) if own_file_each else 1))


def _sizes(paths: Iterable[str], share_of_time: float = 1.0) -> list[int] | None:
    """Of as many files as time allows; a repeated one counts as 0. None if those are too few to stand for all."""
    sizes: list[int] = []
    seen, began = set(), time.monotonic()
    for path in paths:
        seconds = (time.monotonic() - began) / share_of_time
        if len(sizes) >= _FEWEST_FILES and seconds > _DISK_SECONDS:
            break
        if seconds > _LONGEST_FOR_DISK:
            return None
        with contextlib.suppress(OSError):
            sizes.append(0 if path in seen else os.path.getsize(path))
            seen.add(path)
    return sizes


def in_flight(loader: Loader, memory: Memory, ranks: Ranks) -> Iterator[InFlight]:
    if memory.in_flight_bytes and memory.batch_bytes:
        sizes = (batches_in_flight(loader), memory.in_flight_bytes, memory.batch_bytes)
        yield InFlight(loader, *sizes, ranks.per_node, free_memory(), free_shared_memory())
