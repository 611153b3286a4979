"""Time and memory on an accelerator. Nothing here synchronizes, or touches a peak counter."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch


class Timing(NamedTuple):
    transfer: float
    step: float
    stalled: float
    span: float


class DeviceClock:
    """Puts events into the CUDA stream, and reads those that the device has passed by the time of a point.

    An event is stamped when the device reaches it. So the gap from the end of one step to the arrival of the next
    batch is zero while work is still queued, however long the host waits.
    """

    def __init__(self, new_event: Callable[[], Any] = lambda: torch.cuda.Event(enable_timing=True)) -> None:
        self._new_event = new_event
        self._marks: list[Any] = []
        self._last_end: Any = None
        self._pending: deque[tuple[Any, Any, Any, Any, float]] = deque(maxlen=4096)

    def _recorded(self) -> Any:
        event = self._new_event()
        event.record()
        return event

    def mark(self) -> None:
        """Call when a batch has arrived, and again when its step begins."""
        self._marks.append(self._recorded())

    def interrupt(self) -> None:
        self._last_end = None

    def discard(self) -> None:
        self._pending.clear()

    def close(self) -> None:
        """An event that is left as garbage aborts any forked worker that collects it."""
        self._pending.clear()
        self._marks, self._last_end = [], None

    def stepped(self, host_wait: float) -> None:
        end, marks = self._recorded(), self._marks
        if marks:
            self._pending.append((self._last_end, marks[0], marks[-1], end, host_wait))
        self._marks, self._last_end = [], end

    def finished(self) -> Iterator[Timing]:
        while self._pending and self._pending[0][3].query():
            previous, arrived, began, end, host_wait = self._pending.popleft()
            transfer, step = arrived.elapsed_time(began) / 1000, began.elapsed_time(end) / 1000
            gap = host_wait if previous is None else previous.elapsed_time(arrived) / 1000
            # The device also idles for logging and checkpoints, which is not for want of data.
            yield Timing(transfer, step, min(gap, host_wait), gap + transfer + step)


def clock_for(device: torch.device) -> DeviceClock | None:
    return DeviceClock() if device.type == "cuda" else None


def device_memory(device: torch.device) -> dict[str, float]:
    if device.type == "cuda":
        stats = torch.cuda.memory_stats_as_nested_dict(device)
        allocated, reserved = (
            stats.get(key, {}).get("all", {}).get("current", 0) for key in ("allocated_bytes", "reserved_bytes")
        )
    elif device.type == "mps":
        allocated, reserved = torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory()
    else:
        return {}
    return {"gpu_memory_mib": allocated / 2**20, "gpu_reserved_mib": reserved / 2**20}
