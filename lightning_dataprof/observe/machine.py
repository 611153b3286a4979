"""What this process really has: cores, memory, and the other ranks of its job."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch.distributed

Shared = TypeVar("Shared")
CGROUP, SHARED_MEMORY = Path("/sys/fs/cgroup"), Path("/dev/shm")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    per_node: int = 1

    def gather(self, mine: Shared) -> list[Shared]:
        """Every rank's value. All ranks must call this, in the same order."""
        if self.size == 1:
            return [mine]
        everyone: list[Any] = [None] * self.size
        with torch.inference_mode(False):  # gloo cannot write into inference tensors
            torch.distributed.all_gather_object(everyone, mine)
        return everyone

    @property
    def cores(self) -> int:
        return max(1, cores() // self.per_node)


ALONE = Ranks()


def cores() -> int:
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [_numbers(folder / "cpu.max") for folder in _cgroups()]
    quotas.append(_numbers(CGROUP / "cpu/cpu.cfs_quota_us") + _numbers(CGROUP / "cpu/cpu.cfs_period_us"))
    return min([visible, *(math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2)])


def free_memory() -> int:
    """Bytes that can still be allocated, under the tightest cgroup limit."""
    free = psutil.virtual_memory().available
    limits = [folder / "memory.max" for folder in _cgroups()] + [CGROUP / "memory/memory.limit_in_bytes"]
    for file in limits:
        for limit in _numbers(file):
            # Usage as the kernel counts it includes the page cache, which gives way.
            usage = dict(line.split()[:2] for line in _text(file.with_name("memory.stat")).splitlines())
            free = min(free, limit - sum(int(usage.get(key, 0)) for key in ("anon", "shmem", "total_rss")))
    return max(free, 0)


def free_shared_memory() -> int | None:
    return shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else None


def _cgroups() -> list[Path]:
    """This process's version 2 cgroup and those above it: a scheduler sets its limit on any of them."""
    own = Path(_text(Path("/proc/self/cgroup")).rpartition("0::/")[2].strip())
    return [CGROUP / folder for folder in (own, *own.parents)]


def _text(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text()
    return ""


def _numbers(file: Path) -> list[int]:
    return [int(word) for word in _text(file).split() if word.isdigit()]
