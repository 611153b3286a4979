"""Sums up the batches of one split into points. Its memory does not grow with the run."""

from __future__ import annotations

import time
from dataclasses import dataclass, fields

from .device import DeviceClock

MIB = 2**20


@dataclass(slots=True)
class Totals:
    """Sums over some batches, in seconds and bytes."""

    batches: int = 0
    samples: int = 0
    nbytes: int = 0
    wall: float = 0.0
    cpu: float = 0.0  # of this process
    waits: int = 0  # batches whose wait is not worker start-up
    wait: float = 0.0
    startups: int = 0
    startup: float = 0.0
    timed: int = 0  # batches behind the next four, which a device reports late
    transfer: float = 0.0
    step: float = 0.0
    stalled: float = 0.0
    span: float = 0.0  # the time that `stalled` is a share of

    def add(self, other: Totals) -> None:
        for name in _SUMS:
            setattr(self, name, getattr(self, name) + getattr(other, name))

    def series(self, ranks: int) -> dict[str, float]:
        values = {
            "batch_mib": self.nbytes / self.batches / MIB,
            "samples_per_sec": ranks * self.samples / self.wall,
            "wait_ms": 1000 * self.wait / max(self.waits, 1),
        }
        if self.timed:
            values["transfer_ms"] = 1000 * self.transfer / self.timed
            values["step_ms"] = 1000 * self.step / self.timed
            values["stall_fraction"] = min(1.0, self.stalled / max(self.span, 1e-9))
        if self.startups:
            values["startup_ms"] = 1000 * self.startup / self.startups
        return values


_SUMS = [field.name for field in fields(Totals)]


class Meter:
    def __init__(self, clock: DeviceClock | None = None) -> None:
        self.clock, self.total, self.window = clock, Totals(), Totals()
        self.since: float | None = None  # None while the wall clock is stopped
        self.blocked = 0.0  # in the loader, since the last step ended
        self._cpu_since = self._worst_wait = 0.0
        self._largest = 0

    def resume(self, now: float) -> None:
        self.since, self._cpu_since = now, time.process_time()

    def pause(self) -> None:
        if self.since is not None:
            self._lap()
            self.since = None
            if self.clock is not None:
                self.clock.interrupt()

    def _lap(self) -> None:
        now, cpu = time.perf_counter(), time.process_time()
        if self.since is not None:
            self.window.wall += now - self.since
            self.window.cpu += cpu - self._cpu_since
            self.since, self._cpu_since = now, cpu

    def started_workers(self, seconds: float) -> None:
        """Happens while the wall clock is stopped, but it is time that the run spends waiting for data."""
        self.window.startups += 1
        self.window.startup += seconds
        self.window.wall += seconds
        self.blocked += seconds

    def batch(self, samples: int, nbytes: int, wait: float, starting: bool) -> None:
        window = self.window
        window.batches += 1
        window.samples += samples
        window.nbytes += nbytes
        if nbytes > self._largest:
            self._largest = nbytes
        if starting:
            window.startup += wait
        else:
            window.waits += 1
            window.wait += wait
            if wait > self._worst_wait:
                self._worst_wait = wait

    def step(self, transfer: float, step: float) -> None:
        if self.clock is None:
            window = self.window
            window.timed += 1
            window.transfer += transfer
            window.step += step
            window.stalled += self.blocked
        else:
            self.clock.stepped(self.blocked)
        self.blocked = 0.0

    def discard(self) -> None:
        self.window, self._worst_wait, self._largest = Totals(), 0.0, 0
        if self.clock is not None:
            self.clock.discard()

    def point(self, ranks: int) -> dict[str, float]:
        """The series for the batches since the last point; empty if there were none."""
        self._lap()
        window = self.window
        if not window.batches:
            return {}
        if self.clock is None:
            window.span = window.wall
        else:
            for timing in self.clock.finished():
                window.timed += 1
                window.transfer += timing.transfer
                window.step += timing.step
                window.stalled += timing.stalled
                window.span += timing.span
        values = window.series(ranks)
        values["wait_max_ms"], values["batch_max_mib"] = 1000 * self._worst_wait, self._largest / MIB
        self.total.add(window)
        self.window, self._worst_wait, self._largest = Totals(), 0.0, 0
        return values
