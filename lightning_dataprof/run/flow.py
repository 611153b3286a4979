"""Sees each batch as Lightning fetches it: how long that took, how large it is, and which samples it holds."""

from __future__ import annotations

import contextlib
import functools
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..audit import Audit
from ..checks.spec import batch_contract
from ..checks.workers import StreamWatch
from ..findings import DataProfError
from ..monitor.forecast import Memory, memory_limits
from ..monitor.meter import Meter
from ..pipeline.batches import TooComplex, count_samples, fields, flat_shapes, leaf_bytes, signature
from ..pipeline.feeds import Feed
from ..pipeline.objects import replaced
from ..pipeline.scan import Scan
from . import _lightning

_MOST_SIGNATURES = 128


@dataclass(slots=True, eq=False)
class Weight:
    """Shared by all batches of one structure, shape and dtype."""

    signature: tuple[Any, ...] = ()
    samples: int = 0
    nbytes: int = 0
    passed: bool = False  # through the model's step


@dataclass(slots=True)
class Fetched:
    lane: Lane
    wait: float
    starting: bool  # the wait includes starting workers
    indices: list[int]
    weight: Weight
    batch: Any = None  # on the host; let go once it has moved on


_UNKNOWN = Weight()


class _Recorder:
    """Stands in for a batch sampler while a loader starts, and notes the batches that it hands out."""

    def __init__(self, sampler: Any) -> None:
        self.sampler, self.issued = sampler, deque[Any](maxlen=4096)

    def __iter__(self) -> Iterator[Any]:
        self.issued.clear()
        return map(self._note, iter(self.sampler))

    def _note(self, batch: Any) -> Any:
        self.issued.append(batch)
        return batch

    def __len__(self) -> int:
        return len(self.sampler)


class Lane:
    """The loaders whose batches reach the step together: usually one, but all of a combined training loader."""

    def __init__(self, feeds: list[Feed], audit: Audit, structure: Any) -> None:
        self.feeds, self.feed, self.audit, self.structure = feeds, feeds[0], audit, structure
        self.recorder: _Recorder | None = None
        self.loader = self.feed.loader  # as Lightning runs it, with its own sampler put in
        self.watching = True
        self._sizes: dict[Hashable, Weight] = {}
        self._last, self._last_shapes = Weight(), list[Any]()
        self._largest = [(0, 0)] * len(feeds)
        self._streams = [StreamWatch(f) if f.stream and f.plain and f.workers > 1 else None for f in feeds]
        self._inspects = bool(audit.options.expect) or any(self._streams)

    @property
    def kinds_seen(self) -> int:
        return len(self._sizes)

    @property
    def scan(self) -> Scan:
        return (self.audit.scans.get(self.feed.name) if len(self.feeds) == 1 else None) or Scan(self.feed)

    def measure(self, batch: Any, fetched: Fetched) -> None:
        shapes = flat_shapes(batch)
        if not shapes or shapes != self._last_shapes:  # else it is just like the batch before
            kind = signature(fields(batch))
            if kind not in self._sizes:
                if len(self._sizes) >= _MOST_SIGNATURES:
                    self._sizes.clear()
                self._sizes[kind] = Weight(kind, *self._weigh(batch))
            self._last_shapes, self._last = shapes or [], self._sizes[kind]
        fetched.batch, fetched.weight = batch, self._last
        if self._inspects:
            self._inspect(batch, fetched)

    def _parts(self, batch: Any) -> list[Any]:
        return [batch] if self.structure is None else list(_unpack(self.structure, batch))

    def _weigh(self, batch: Any) -> tuple[int, int]:
        samples = nbytes = 0
        for number, (feed, part) in enumerate(zip(self.feeds, self._parts(batch))):
            size = (
                (0, 0)
                if part is None
                else (count_samples(part, feed.batch_size), sum(map(leaf_bytes, fields(part).values())))
            )
            samples, nbytes = samples + size[0], nbytes + size[1]
            if size > self._largest[number]:
                memory = self.audit.report.memory.setdefault(feed.split if feed.number == 0 else feed.name, Memory())
                unforeseen = memory.batch_bytes is None
                memory.set_batch(feed, *size)
                self._largest[number] = size
                if unforeseen:
                    self.audit.add(memory_limits(feed, memory, self.audit.ranks))
        return samples, nbytes

    def _inspect(self, batch: Any, fetched: Fetched) -> None:
        for feed, part, stream in zip(self.feeds, self._parts(batch), self._streams):
            if part is not None and self.audit.options.expect:
                which = f", samples {', '.join(map(str, fetched.indices[:4]))}, ..." if len(fetched.indices) else ""
                self.audit.add(
                    batch_contract(self.audit.options.expect, fields(part), feed.split, f"{feed.name} batch{which}")
                )
            if part is not None and stream is not None and not stream.done:
                self.audit.add(filter(None, [stream.see(part)]))
        self.audit.settle()


def _unpack(structure: Any, batch: Any) -> Iterator[Any]:
    if isinstance(structure, Mapping) or type(structure) in (list, tuple):
        for key in structure if isinstance(structure, Mapping) else range(len(structure)):
            yield from _unpack(structure[key], batch[key])
    else:
        yield batch


class Flow:
    """The batches of one split. Lightning fetches through a CombinedLoader, so that is where they are timed."""

    def __init__(
        self, split: str, meter: Meter, audit: Audit, starting: Callable[[], None], started: Callable[[], None]
    ):
        self.split, self.meter, self.audit = split, meter, audit
        self.pending: deque[Fetched] = deque(maxlen=1024)  # fetched, and not through its step yet
        self.lanes: list[Lane] = []
        self.failure: tuple[BaseException, Lane] | None = None
        self._starting, self._started = starting, started
        self._fresh: set[int] = set()
        self._number = 0

    @contextlib.contextmanager
    def attached(self, combined: Any, feeds: list[Feed]) -> Iterator[None]:
        if _lightning.is_sequential(combined):
            self.lanes = [Lane([feed], self.audit, None) for feed in feeds]
        else:
            self.lanes = [
                Lane(feeds, self.audit, None if combined.iterables is feeds[0].loader else combined.iterables)
            ]
        base: Any = type(combined)
        with replaced(combined, "_flow", self):
            combined.__class__ = _watched(base)
            try:
                yield
            finally:
                combined.__class__ = base

    @contextlib.contextmanager
    def _recording(self, combined: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with self.audit.protect("noting which samples make each batch"):
                for lane, loader in zip(self.lanes, combined.flattened):
                    lane.loader, feed = loader, lane.feed
                    indexed = len(lane.feeds) == 1 and feed.plain and feed.batched and not feed.stream
                    if indexed and getattr(loader, "in_order", True):
                        lane.recorder = _Recorder(loader.batch_sampler) if lane.recorder is None else lane.recorder
                        stack.enter_context(replaced(loader, "batch_sampler", lane.recorder))
            yield

    def start(self, combined: Any, start: Callable[[], Any]) -> None:
        self.pending.clear()
        self._fresh, self._number = set(range(len(self.lanes))), 0
        with self.audit.protect("measuring"):
            self._starting()
        began = time.perf_counter()
        with self._recording(combined):
            start()
        with self.audit.protect("measuring"):
            if any(feed.workers for lane in self.lanes for feed in lane.feeds):
                self.meter.started_workers(time.perf_counter() - began)

    def fetch(self, combined: Any, fetch: Callable[[Any], Any]) -> Any:
        meter, began = self.meter, time.perf_counter()
        if meter.since is None:
            meter.resume(began)
        try:
            if self._fresh and len(self.lanes) > 1:  # a later loader starts inside a fetch
                with self._recording(combined):
                    result = fetch(combined)
            else:
                result = fetch(combined)
        except StopIteration:
            raise
        except Exception as error:
            begun = [lane for lane in self.lanes[self._number :] if lane.recorder is not None and lane.recorder.issued]
            self.failure = (error, begun[-1] if begun else self.lanes[self._number])
            raise
        wait = time.perf_counter() - began
        meter.blocked += wait
        number = self._number = result[2]
        lane, starting = self.lanes[number], number in self._fresh
        issued = None if lane.recorder is None else lane.recorder.issued
        fetched = Fetched(lane, wait, starting and lane.feed.workers > 0, issued.popleft() if issued else [], _UNKNOWN)
        self.pending.append(fetched)
        if lane.watching:
            try:
                lane.measure(result[0], fetched)
            except DataProfError:
                raise
            except TooComplex as error:
                lane.watching = False
                self.audit.unchecked(f"the inside of {lane.feed.name} batches: {error}")
            except Exception as error:
                lane.watching = False
                self.audit.failed(f"watching {lane.feed.name} batches", error)
        if starting:
            self._fresh.discard(number)
            self._started()
        return result


@functools.cache
def _watched(base: type) -> type:
    class Watched(base):
        def __iter__(self) -> Any:
            self._flow.start(self, super().__iter__)
            return self

        def __next__(self) -> Any:
            return self._flow.fetch(self, base.__next__)  # type: ignore[attr-defined]

        def __reduce_ex__(self, protocol: Any) -> Any:
            return object.__new__, (base,), {name: item for name, item in vars(self).items() if name != "_flow"}

    return Watched
