"""What the data weighs, and whether the batches in flight will fit."""

from __future__ import annotations

import contextlib
import os
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..findings import Finding, counted, in_bytes
from ..pipeline.datasets import file_list, path_in, shuffled
from ..pipeline.feeds import Feed
from ..pipeline.machine import Ranks, free_memory, free_shared_memory
from ..pipeline.scan import Scan

_DISK_SECONDS, _MOST_FILES = 0.1, 20_000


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

    def set_batch(self, feed: Feed, samples: int, nbytes: int) -> None:
        self.batch_size, self.batch_bytes = samples, nbytes
        self.in_flight_bytes = batches_in_flight(feed) * nbytes
        if self.epoch_bytes and not (feed.stream or feed.own_collate) and len(feed.loader) == batches_in_flight(feed):
            self.in_flight_bytes = min(self.in_flight_bytes, max(self.epoch_bytes, nbytes))  # the last one is short
        if feed.stream and samples:
            self.sample_bytes = nbytes // samples
            with contextlib.suppress(TypeError):  # no length
                self.epoch_bytes = self.sample_bytes * len(feed.dataset) if feed.batched else None


def batches_in_flight(feed: Feed) -> int:
    held = 1 + (feed.workers * feed.loader.prefetch_factor if feed.workers else 0)
    try:
        return min(held, max(len(feed.loader), 1))
    except (TypeError, NotImplementedError):
        return held + 1  # Lightning reads one batch ahead of a loader with no length


def forecast(scan: Scan) -> Memory:
    feed = scan.feed
    memory = Memory(workers=feed.workers, prefetch_factor=feed.loader.prefetch_factor if feed.workers else None)
    split = feed.reachable if feed.known_indices is None else feed.known_indices
    if not scan.good or split is None:
        return memory
    each = statistics.fmean(sample.nbytes for sample in scan.good)
    memory.sample_bytes, memory.epoch_bytes = round(each), round(each * len(split))
    memory.disk_bytes = _disk_bytes(scan, split)
    collated = [sample for sample in scan.traced if sample.collated_bytes]
    items = min(feed.batch_size or 0, len(split)) if feed.batched else 1
    if items and not feed.assumed and (collated or not feed.own_collate):
        if feed.own_collate:
            each = statistics.fmean(sample.collated_bytes for sample in collated)
        per_item = max(1, round(collated[0].collated_samples)) if feed.own_collate else 1
        memory.set_batch(feed, items * per_item, round(each * items))
    return memory


def _disk_bytes(scan: Scan, split: range | np.ndarray) -> int | None:
    """Exact for a short list of files, and from a random sample of a long one."""
    total, parts = 0.0, scan.feed.layout.parts(split)
    for part in parts:
        files = file_list(part.dataset)
        if files is None:
            return _disk_bytes_seen(scan, len(split))
        sizes, deadline, seen = [], time.monotonic() + _DISK_SECONDS / len(parts), set()
        for position in shuffled(len(part.inner), range(min(len(part.inner), _MOST_FILES))).tolist():
            with contextlib.suppress(OSError, IndexError):
                path = path_in(files[part.inner[position]]) or ""
                sizes.append(0 if path in seen else os.path.getsize(path))
                seen.add(path)
            if len(sizes) >= 200 and time.monotonic() > deadline:
                break
        total += statistics.fmean(sizes or [0]) * len(part.inner)
    return round(total)


def _disk_bytes_seen(scan: Scan, samples: int) -> int | None:
    files = {sample.file for sample in scan.good if os.path.isfile(sample.file)}
    if not files:  # torchvision's MNIST and CIFAR read their files once, and whole
        return None
    own_file_each = len(files) > len(scan.good) / 2
    return round(sum(map(os.path.getsize, files)) * (samples / len(scan.good) if own_file_each else 1))


def memory_limits(feed: Feed, memory: Memory, ranks: Ranks) -> Iterator[Finding]:
    if not memory.in_flight_bytes or not memory.batch_bytes:
        return
    # A worker also holds the samples of the batch that it is collating.
    rooms = {
        "/dev/shm": (free_shared_memory() if feed.workers else None, 0),
        "RAM": (free_memory(), max(feed.workers, 1)),
    }
    for name, (free, extra) in rooms.items():
        needed = (memory.in_flight_bytes + extra * memory.batch_bytes) * ranks.per_node
        if free is None or needed <= free:
            continue
        fitting = int(0.9 * free / ranks.per_node / memory.batch_bytes) - 1
        workers = min(feed.workers, fitting // (1 + bool(extra)))
        if workers > 0:
            setting = (
                f"num_workers={workers}, prefetch_factor={max(1, (fitting - bool(extra) * workers) // workers)} fits"
            )
        else:
            setting = "num_workers=0 needs none of it" if name == "/dev/shm" else "use a smaller batch_size"
        message = f"the batches in flight need {in_bytes(needed)} of {name}, and {in_bytes(free)} is free"
        note = f"{counted(batches_in_flight(feed), 'batch')} of {in_bytes(memory.batch_bytes)}"
        note += f" on each of {ranks.per_node} ranks" if ranks.per_node > 1 else ""
        fix = setting + ("; or enlarge /dev/shm (docker run --shm-size)" if name == "/dev/shm" else "")
        yield Finding("memory-limit", "warning", f"{feed.name} loader", message, fix, note)
        return
