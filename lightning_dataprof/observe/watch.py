"""Traces the run's own first reads, where they happen: in this process, or in the loader's workers.

Nothing is read twice and no object of the user's is changed. A DataLoader reads through a small object of torch's, its
fetcher, and that is what gets wrapped. Records come back through files, which works for any way of starting workers.
"""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, _DatasetKind, get_worker_info

from .columns import columns
from .datasets import has_own_getitems
from .failure import Failure, describe_failure
from .loader import Loader
from .objects import library_of, replaced, walk
from .record import Notes
from .sample import DETAILED, PICTURED, WHOLE_BATCHES_ONLY, Sample
from .scan import BadBatch
from .stack import frames_of
from .trace import Tracer, contents

WATCHED = 32  # samples of a loader that are traced


@dataclass
class Seen(Notes):
    samples: list[Sample] = field(default_factory=list)
    bad_batch: BadBatch | None = None
    has_enough: bool = False  # the process that sent this traces no more
    has_ended: bool = False  # because its stream has no more

    @property
    def has_failure(self) -> bool:
        return self.bad_batch is not None or any(sample.failure for sample in self.samples)


def debugger_is_attached() -> bool:
    """Tracing would take its place, and so make it miss breakpoints."""
    tracer = sys.gettrace()
    return tracer is not None and library_of(getattr(tracer, "__self__", tracer)) != "coverage"


class Watch:
    """The main process's side of watching one loader."""

    def __init__(self, loader: Loader, traces: bool) -> None:
        self.loader, self.seen = loader, Seen()
        self.traces = traces  # if not, it notes only failures
        self._folder = tempfile.TemporaryDirectory(prefix="dataprof-", ignore_cleanup_errors=True)
        self._readers = self._finished_readers = self._ended_readers = 0
        self._own_spy: _Spy | None = None  # for an iterable with no DataLoader in it

    @contextlib.contextmanager
    def starting(self, source: Any) -> Iterator[None]:
        """Whatever begins to read `source` within this block is watched."""
        # A loader may be a wrapper around the DataLoader that does the reading.
        inner = [source] if isinstance(source, DataLoader) else [n for n in walk(source) if isinstance(n, DataLoader)]
        self._readers = self._readers or sum(max(loader.num_workers, 1) for loader in inner) or 1
        share = 0.0 if self.has_enough or not self.traces else 1 / self._readers
        if not inner:
            self._own_spy = self._own_spy or _Spy(self._folder.name, share)
        with contextlib.ExitStack() as stack:
            for loader in inner:
                spy = _Spy(self._folder.name, share)
                if loader.num_workers:
                    stack.enter_context(replaced(loader, "worker_init_fn", _Start(spy, loader.worker_init_fn)))
                else:
                    stack.enter_context(_spied_fetchers(spy, loader.dataset))
            yield

    def read(self, next_batch: Callable[[], Any]) -> Any:
        """Call this for each batch. It watches an iterable that has no DataLoader to do so in."""
        if (spy := self._own_spy) is None:
            return next_batch()
        spy.batch = []
        try:
            return spy.read(next_batch, type(self.loader.source).__name__, None)
        finally:
            spy.send()

    @property
    def has_enough(self) -> bool:
        return self._finished_readers >= max(self._readers, 1)

    def collect(self) -> None:
        """Add to `seen` what has been sent since the last time."""
        for file in sorted(Path(self._folder.name).glob("*.seen")):
            sent: Seen = pickle.loads(file.read_bytes())
            file.unlink()
            self.seen.samples += sent.samples
            self.seen.bad_batch = self.seen.bad_batch or sent.bad_batch
            self.seen.own_fault = self.seen.own_fault or sent.own_fault
            self._finished_readers += sent.has_enough
            self._ended_readers += sent.has_ended

    def take_good_samples(self, epoch_ended: bool) -> Seen:
        """Failures stay: a worker reads ahead, so the run may never come to them."""
        good = Seen([sample for sample in self.seen.samples if not sample.failure], own_fault=self.seen.own_fault)
        good.has_ended = self._ended_readers == self._finished_readers and (epoch_ended or self.has_enough)
        self.seen.samples = [sample for sample in self.seen.samples if sample.failure]
        return good

    def close(self) -> None:
        self._folder.cleanup()


@dataclass
class _Start:
    """Stands in for `worker_init_fn`."""

    spy: _Spy
    users_own: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        if self.users_own is not None:
            self.users_own(worker)
        _open_in_workers.enter_context(_spied_fetchers(self.spy, get_worker_info().dataset))  # type: ignore[union-attr]


_open_in_workers = contextlib.ExitStack()  # never closed: the patch ends with the worker


@contextlib.contextmanager
def _spied_fetchers(spy: _Spy, dataset: object) -> Iterator[None]:
    before, create = vars(_DatasetKind)["create_fetcher"], _DatasetKind.create_fetcher

    def create_fetcher(kind: int, fetched_from: object, *args: Any) -> Any:
        fetcher = create(kind, fetched_from, *args)
        return _Fetcher(fetcher, spy) if fetched_from is dataset and not isinstance(fetcher, _Fetcher) else fetcher

    _DatasetKind.create_fetcher = staticmethod(create_fetcher)  # type: ignore[method-assign]
    try:
        yield
    finally:
        _DatasetKind.create_fetcher = before  # type: ignore[method-assign]


class _Fetcher:
    """Wraps torch's fetcher. Only while that fetches does it hold stand-ins for the dataset and the collate_fn."""

    def __init__(self, fetcher: Any, spy: _Spy) -> None:
        vars(self).update(_fetcher=fetcher, _spy=spy)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._fetcher, name, value)

    def fetch(self, indices: Any) -> Any:
        fetcher, spy = self._fetcher, self._spy
        reads = "dataset_iter" if hasattr(fetcher, "dataset_iter") else "dataset"
        stand_in = _Reads(getattr(fetcher, reads), type(fetcher.dataset).__name__, spy)
        collate = fetcher.collate_fn
        spy.batch = []
        try:
            with replaced(fetcher, reads, stand_in), replaced(fetcher, "collate_fn", lambda b: spy.collate(collate, b)):
                return fetcher.fetch(indices)
        finally:
            spy.send()


class _Reads:
    """Stands in for a dataset, or for the iterator of a stream."""

    def __init__(self, source: Any, name: str, spy: _Spy) -> None:
        self.source, self.name, self.spy = source, name, spy
        self.__getitems__ = self._whole_batch if has_own_getitems(source) else None

    def __getitem__(self, index: Any) -> Any:
        return self.spy.read(lambda: self.source[index], self.name, index)

    def __next__(self) -> Any:
        return self.spy.read(lambda: next(self.source), self.name, None)

    def _whole_batch(self, indices: list[Any]) -> Any:
        return self.spy.read(lambda: self.source.__getitems__(indices), self.name, indices[0], whole_batch=True)


@dataclass
class _Spy:
    """The reading process's side. After its share of samples it notes only failures."""

    folder: str
    share: float
    batch: list[int] = field(default_factory=list)  # the indices read for the batch being made
    seen: Seen = field(default_factory=Seen)
    reads: int = 0

    def read(self, read: Callable[[], Any], owner: str, index: Any, whole_batch: bool = False) -> Any:
        position, self.reads = self.reads, self.reads + 1
        self.batch.append(int(index) if isinstance(index, (int, np.integer)) else self._stream_position(position))
        detailed = position < math.ceil(DETAILED * self.share)
        tracer = Tracer(detailed, live=True) if position < math.ceil(WATCHED * self.share) else None
        began, cpu = time.perf_counter(), time.process_time()
        try:
            if tracer is None:
                return read()
            with tracer.following(owner):
                item = read()
        except StopIteration:
            if tracer is not None:
                self.seen.has_enough = self.seen.has_ended = True
            raise
        except Exception as error:
            with self.seen.protected():
                self._note_failure(error, tracer if detailed else None, owner)
            raise
        with self.seen.protected():
            sample = Sample(self.batch[-1], detailed=detailed)
            sample.seconds = sample.traced_seconds = time.perf_counter() - began - tracer.overhead
            sample.cpu_seconds = min(sample.seconds, time.process_time() - cpu - tracer.overhead)
            self._note_item(sample, item, tracer, whole_batch)
            if index is None or whole_batch:
                sample.split_chains()
            if position >= PICTURED:
                sample.drop_pictures()
        self.seen.has_enough |= self.reads == math.ceil(WATCHED * self.share)
        return item

    def collate(self, collate: Callable[[Any], Any], items: Any) -> Any:
        traced = [sample for sample in self.seen.samples if sample.detailed]
        tracer = Tracer(detail=True, live=True)
        try:
            with tracer.following("collate_fn") if traced else contextlib.nullcontext():
                batch = collate(items)
        except Exception as error:
            with self.seen.protected():
                self._note_bad_batch(error, items)
            raise
        for sample in traced:
            sample.note_collating(tracer)
        return batch

    def send(self) -> None:
        seen, self.seen = self.seen, Seen()
        if seen.samples or seen.bad_batch or seen.own_fault or seen.has_enough:
            with contextlib.suppress(OSError):  # the run has ended, and a persistent worker reads on
                draft = Path(self.folder, f"{time.time_ns()}-{uuid.uuid4().hex}")
                draft.write_bytes(pickle.dumps(seen))
                os.replace(draft, draft.with_suffix(".seen"))

    def _stream_position(self, position: int) -> int:
        worker = get_worker_info()
        return position if worker is None else position * worker.num_workers + worker.id

    def _note_item(self, sample: Sample, item: Any, tracer: Tracer, whole_batch: bool) -> None:
        sample.note_trace(tracer)
        if whole_batch and not (isinstance(item, list) and item):
            sample.opaque = WHOLE_BATCHES_ONLY
        else:
            sample.note_item(item[0] if whole_batch else item, tracer)
        if sample.detailed:
            sample.overwritten_by = _writer_of_stored_data(tracer)
        self.seen.samples.append(sample)

    def _note_failure(self, error: Exception, tracer: Tracer | None, owner: str) -> None:
        if tracer is None:
            tracer = Tracer(detail=True, live=True)
            tracer.follow_back(owner, frames_of(error))
        sample = Sample(self.batch[-1], failure=describe_failure(error, tracer))
        sample.note_trace(tracer)
        self.seen.samples.append(sample)

    def _note_bad_batch(self, error: Exception, items: Any) -> None:
        if isinstance(items, list) and len(items) == len(self.batch):
            known = {sample.index for sample in self.seen.samples}
            for index, item in zip(self.batch, items):
                if index not in known:
                    self._note_item(Sample(index), item, Tracer(detail=False, live=True), whole_batch=False)
            self.seen.bad_batch = BadBatch(self.batch, Failure.of(error))


def _writer_of_stored_data(tracer: Tracer) -> str:
    """A step that has changed its input in place, where that input is part of what a dataset holds."""
    stored: list[np.ndarray] = []
    for call in tracer.datasets():
        for column in columns(call.callee).values():
            with contextlib.suppress(LookupError, TypeError):
                stored += contents(column[call.given])
    writers = (
        call for call in tracer.calls for array in call.overwritten for row in stored if np.may_share_memory(array, row)
    )
    return next((str(call.step) for call in writers), "")
