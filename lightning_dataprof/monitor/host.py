"""Memory of this process and its loader workers, with shared pages counted once."""

from __future__ import annotations

import contextlib
import multiprocessing
import threading
import time
from collections import deque

import psutil

_TICK, _DUTY = 0.25, 0.002  # seconds; the share of one core that reading page tables may take
_HIGHS, _GROWTH_BYTES = 6, 64 * 2**20


class _Process:
    """Exact sizes take milliseconds to read. In between, the change in resident size, which is cheap, is added."""

    def __init__(self, pid: int | None = None) -> None:
        self.process = psutil.Process(pid)
        self.share = self.private = self._resident = 0
        self.highs: deque[int] = deque(maxlen=_HIGHS)
        self.first = 0

    def measure(self) -> None:
        memory = self.process.memory_full_info()
        self.share, self.private, self._resident = getattr(memory, "pss", memory.uss), memory.uss, memory.rss

    def change(self) -> int:
        return self.process.memory_info().rss - self._resident

    def growth(self, private: int) -> int:
        """How much it has grown, if it is still setting new highs; one that has levelled off sets none."""
        self.first = self.first or private
        if self.highs and private < self.highs[-1] + 2**20:
            return 0
        self.highs.append(private)
        steady = len(self.highs) == _HIGHS and private - self.highs[2] > _GROWTH_BYTES / 4
        return private - self.first if steady else 0


class HostMemory:
    """Sampled by a thread, so that a step pays for one cheap call at each point."""

    def __init__(self) -> None:
        self._own, self._workers = _Process(), list[_Process]()
        self._workers_bytes, self._next_measure = 0, 0.0
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        self.growth = 0  # bytes, while the workers keep growing

    def workers_changed(self) -> None:
        known, workers = {worker.process.pid: worker for worker in self._workers}, []
        for child in multiprocessing.active_children():  # asked in the main thread, because it also reaps
            with contextlib.suppress(psutil.Error):
                workers.append(known.get(child.pid or 0) or _Process(child.pid))
        self._workers = workers
        if self._thread is None:
            self._sample()
            self._thread = threading.Thread(target=self._keep_sampling, name="dataprof-memory", daemon=True)
            self._thread.start()

    def mib(self) -> float:
        return (self._own.share + self._own.change() + self._workers_bytes) / 2**20

    def close(self) -> None:
        self._closed.set()
        if self._thread is not None:
            self._thread.join()

    def _keep_sampling(self) -> None:
        while not self._closed.wait(_TICK):
            with contextlib.suppress(psutil.Error):
                if self._workers or time.monotonic() >= self._next_measure:
                    self._sample()

    def _sample(self) -> None:
        workers, began = self._workers, time.thread_time()
        total = grown = 0
        due = time.monotonic() >= self._next_measure or not all(worker.share for worker in workers)
        if due:
            self._own.measure()
        for worker in workers:
            try:
                if due:
                    worker.measure()
                change = worker.change()
            except psutil.Error:  # it has ended
                self._workers, self._next_measure = [other for other in self._workers if other is not worker], 0.0
            else:
                total, grown = total + max(worker.share + change, 0), grown + worker.growth(worker.private + change)
        self._workers_bytes = total
        if due:
            self._next_measure = time.monotonic() + (time.thread_time() - began) / _DUTY
        if grown > _GROWTH_BYTES:
            self.growth = grown
