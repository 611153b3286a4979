"""What is looked at in each batch as it leaves its loaders: its size, the contract, and the reads that made it."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from ..findings import Why
from ..inspection import Inspection
from ..monitor.forecast import Memory, in_flight
from ..observe.child import can_seal
from ..observe.fields import count_samples, fields, flat_shapes, leaf_bytes, signature
from ..observe.loader import Loader
from ..observe.objects import replaced
from ..observe.scan import Scan
from ..observe.watch import WATCHED, Watch, debugger_is_attached
from ..observe.workers import StreamRepeats
from ..rules.contract import DeclaredBatch

_MOST_SHAPES = 128  # that are remembered
_MOST_IN_FLIGHT = 4096  # batches whose indices are remembered


@dataclass(slots=True, eq=False)
class BatchShape:
    """Shared by all batches of one structure, shape and dtype."""

    samples: int = 0
    nbytes: int = 0
    passed: bool = False  # through the model's step


class _IndexRecorder:
    """Stands in for a batch sampler while a loader starts, and notes the batches that it hands out."""

    def __init__(self, sampler: Any) -> None:
        self.sampler, self.issued = sampler, deque[Any](maxlen=_MOST_IN_FLIGHT)

    def __iter__(self) -> Iterator[Any]:
        self.issued.clear()
        return map(self._note, iter(self.sampler))

    def _note(self, batch: Any) -> Any:
        self.issued.append(batch)
        return batch

    def __len__(self) -> int:
        return len(self.sampler)


class Lane:
    """The loaders whose batches reach the step together: usually one, but all of a combined loader.

    `structure` is how the batches of several are put together.
    """

    def __init__(self, loaders: list[Loader], inspection: Inspection, structure: Any = None) -> None:
        self.loaders, self.loader, self.inspection, self.structure = loaders, loaders[0], inspection, structure
        self.running = self.loader.source  # as Lightning runs it, with its own sampler put in
        self.is_looked_at = True  # until its batches turn out to be beyond us
        self.watches = {loader: watch for loader in loaders if (watch := self._watch_for(loader))}
        self.recorder: _IndexRecorder | None = None
        self._batches = 0
        self._shapes: dict[Hashable, BatchShape] = {}
        self._last, self._last_flat = BatchShape(), list[Any]()
        self._largest = dict.fromkeys(loaders, (0, 0))
        self._repeats = [StreamRepeats(one) for one in loaders if one.stream and one.plain and one.workers > 1]

    def _watch_for(self, loader: Loader) -> Watch | None:
        """For a loader whose steps have not been seen, or whose failure could not be repeated in a sealed child."""
        scan, traces = self.inspection.scans.get(loader.name), self.inspection.needs_watching(loader)
        if traces and debugger_is_attached():
            gap = loader.gap(
                f"the run's own reads of {loader.name} samples", Why.OUT_OF_SIGHT, "a debugger is attached"
            )
            self.inspection.log.add_gap(gap)
            return None
        cannot_repeat = loader.stream or not can_seal() or (scan is not None and scan.obstacle is not None)
        return Watch(loader, traces) if scan is not None and (traces or cannot_repeat) else None

    @property
    def shapes_seen(self) -> int:
        return len(self._shapes)

    @property
    def scan(self) -> Scan:
        known = None if self.loader.combined else self.inspection.scans.get(self.loader.name)
        return known or Scan(self.loader)

    @contextlib.contextmanager
    def starting(self, running: list[Any]) -> Iterator[None]:
        """The loaders may start within this block. `running` has them as Lightning runs them."""
        loader, self.running = self.loader, running[0]
        with contextlib.ExitStack() as stack:
            with self.inspection.log.protect(f"watching the {loader.name} loader start"):
                by_index = loader.plain and loader.batched and not (loader.stream or loader.combined)
                if by_index and getattr(self.running, "in_order", True):
                    self.recorder = (
                        self.recorder if self.recorder is not None else _IndexRecorder(self.running.batch_sampler)
                    )
                    stack.enter_context(replaced(self.running, "batch_sampler", self.recorder))
                for one, source in zip(self.loaders, running):
                    if one in self.watches:
                        stack.enter_context(self.watches[one].starting(source))
            yield

    def next_indices(self) -> list[int]:
        """The samples of the batch that is due, if they are known."""
        return self.recorder.issued.popleft() if self.recorder is not None and self.recorder.issued else []

    @property
    def has_begun(self) -> bool:
        """Whether a batch of its own is under way."""
        return self._failed_watch() is not None or (self.recorder is not None and bool(self.recorder.issued))

    @property
    def is_tracing(self) -> bool:
        return any(watch.traces for watch in self.watches.values())

    def collect(self, at_end: bool = False, epoch_ended: bool = False) -> None:
        """Judge what the watches have seen: before the first step, and again once they have seen all they will."""
        self._batches += 1
        for loader, watch in self.watches.items():
            if not watch.traces:
                continue
            watch.collect()
            watch.traces = not (watch.has_enough or at_end or self._batches > WATCHED + loader.workers)
            if self._batches == 1 or not watch.traces:
                self.inspection.add_watched(loader, watch.take_good_samples(epoch_ended))

    def explain(self, error: Exception) -> None:
        failed = self._failed_watch()
        loader, seen = (failed.loader, failed.seen) if failed else (self.loader, None)
        indices = [int(index) for index in self.next_indices() if isinstance(index, Integral)]
        self.inspection.explain_failed_batch(loader, indices, seen, error)

    def _failed_watch(self) -> Watch | None:
        for watch in self.watches.values():
            watch.collect()
        return next((watch for watch in self.watches.values() if watch.seen.has_failure), None)

    def close(self) -> None:
        for watch in self.watches.values():
            watch.close()

    def shape_of(self, batch: Any) -> BatchShape:
        flat = flat_shapes(batch)
        if not flat or flat != self._last_flat:  # else it is just like the batch before
            key = signature(fields(batch))
            if key not in self._shapes:
                if len(self._shapes) >= _MOST_SHAPES:
                    self._shapes.clear()
                self._shapes[key] = self._weigh(batch)
            self._last_flat, self._last = flat or [], self._shapes[key]
        return self._last

    def judge(self, batch: Any, indices: list[int]) -> None:
        expect = self.inspection.options.expect
        if not (expect or self._repeats):
            return
        parts = dict(self._parts(batch))
        for loader, part in parts.items() if expect else ():
            self.inspection.judge_and_log([DeclaredBatch(Scan(loader), expect, fields(part), indices)])
        for repeats in self._repeats:
            if repeats.loader in parts:
                repeats.see(parts[repeats.loader])
        self.inspection.judge_and_log(self._repeats)
        self._repeats = [repeats for repeats in self._repeats if not repeats.done]

    def _parts(self, batch: Any) -> Iterator[tuple[Loader, Any]]:
        parts = [batch] if self.structure is None else _unpack(self.structure, batch)
        return ((loader, part) for loader, part in zip(self.loaders, parts) if part is not None)

    def _weigh(self, batch: Any) -> BatchShape:
        shape = BatchShape()
        for loader, part in self._parts(batch):
            size = (count_samples(part, loader.batch_size), sum(map(leaf_bytes, fields(part).values())))
            shape.samples, shape.nbytes = shape.samples + size[0], shape.nbytes + size[1]
            if size > self._largest[loader]:
                self._largest[loader] = size
                memory = self.inspection.report.memory.setdefault(loader.key, Memory())
                unforeseen = memory.batch_bytes is None
                memory.set_batch(loader, *size)
                if unforeseen:
                    self.inspection.judge_and_log(in_flight(loader, memory, self.inspection.ranks))
        return shape


def _unpack(structure: Any, batch: Any) -> Iterator[Any]:
    if isinstance(structure, Mapping) or type(structure) in (list, tuple):
        for key in structure if isinstance(structure, Mapping) else range(len(structure)):
            yield from _unpack(structure[key], batch[key])
    else:
        yield batch
