"""Memory of this process and its loader workers, with shared pages counted once."""

from __future__ import annotations

import contextlib
import multiprocessing
import threading
import time
from collections import deque

import psutil

from ..findings import Finding, in_bytes
from ..pipeline.machine import free_memory

_DUTY = 0.02  # of one core that sampling may take
_GROWTH_SAMPLES, _GROWTH_BYTES = 6, 64 * 2**20


class HostMemory:
    """Proportional set sizes take milliseconds to read, so a thread samples them.

    Between samples, the change in this process's resident size, which is cheap, keeps the figure current.
    """

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._workers: list[psutil.Process] = []
        self._offset: int | None = None  # the sampled total, less the resident size at that time
        self._wake, self._closed = threading.Event(), False
        self._thread: threading.Thread | None = None
        self._private: dict[int, deque[int]] = {}  # by worker, a few samples of the memory that it alone holds
        self._first: dict[int, int] = {}
        self.growth: Finding | None = None

    def workers_changed(self) -> None:
        # Asked in the main thread, because `active_children` also reaps.
        self._workers = []
        for child in multiprocessing.active_children():
            with contextlib.suppress(psutil.Error):
                self._workers.append(psutil.Process(child.pid))
        if self._thread is None:
            self._sample()
            self._thread = threading.Thread(target=self._keep_sampling, name="dataprof-memory", daemon=True)
            self._thread.start()
        elif self._workers:
            self._wake.set()

    def mib(self) -> float:
        return (self._process.memory_info().rss + (self._offset or 0)) / 2**20

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        if self._thread is not None:
            self._thread.join()

    def _keep_sampling(self) -> None:
        cost = 0.0
        while not self._closed:
            self._wake.wait(max(0.25, cost / _DUTY) if self._workers else max(5.0, cost / _DUTY))
            self._wake.clear()
            began = time.thread_time()
            if not self._closed:
                with contextlib.suppress(psutil.Error):
                    self._sample()
            cost = time.thread_time() - began

    def _sample(self) -> None:
        own, total, private = self._process.memory_full_info(), 0, {}
        for worker in self._workers:
            with contextlib.suppress(psutil.Error):  # it has ended
                memory = worker.memory_full_info()
                total += getattr(memory, "pss", memory.uss)  # only Linux has it
                private[worker.pid] = memory.uss
        self._offset = total + getattr(own, "pss", own.rss) - own.rss
        self._note_growth(private)

    def _note_growth(self, private: dict[int, int]) -> None:
        self._private = {pid: self._private.get(pid) or deque(maxlen=_GROWTH_SAMPLES) for pid in private}
        self._first = {pid: self._first.get(pid, size) for pid, size in private.items()}
        grown = 0
        for pid, size in private.items():
            history = self._private[pid]
            if not history or size > history[-1] + 2**20:  # a new high: a worker that has levelled off sets none
                history.append(size)
                if len(history) == _GROWTH_SAMPLES and size - history[1] > _GROWTH_BYTES / 2:
                    grown += size - self._first[pid]
        if grown > _GROWTH_BYTES:
            message = f"the loader workers' memory keeps growing: by {in_bytes(grown)} so far"
            fix = (
                "look for a cache or a leak in __getitem__; keep long lists in NumPy arrays, which workers do not copy"
            )
            pressing = grown > free_memory() / 4
            self.growth = Finding("memory-growth", "warning" if pressing else "note", "loader workers", message, fix)
