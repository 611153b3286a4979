"""Talks to the other ranks through the store. A collective would not do: they may be inside one, or never come."""

from __future__ import annotations

import contextlib
import json
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch.distributed

from ..findings import DataProfError, Finding
from ..pipeline.machine import ALONE, Ranks

_POLL_SECONDS, _GRACE_SECONDS, _UNUSED_TAG = 0.25, 2.0, 0xDA7A


@contextlib.contextmanager
def roll_call(trainer: Any, kind: str) -> Iterator[Callable[[], Ranks]]:
    """Sign in during setup. After Lightning's next barrier, the function yielded says who can be worked with.

    Some scripts add callbacks on rank zero only, and a collective would then wait for ever.
    """
    if trainer.world_size == 1 or not torch.distributed.is_initialized():
        yield lambda: ALONE
        return
    store = torch.distributed.distributed_c10d._get_default_store()
    keys = [f"lightning_dataprof/{kind}/{rank}" for rank in range(trainer.world_size)]
    store.set(keys[trainer.global_rank], "here")
    try:
        yield lambda: Ranks(trainer.global_rank, len(keys), trainer.num_devices) if store.check(keys) else ALONE
    finally:
        with contextlib.suppress(RuntimeError):  # the store's host has gone
            store.delete_key(keys[trainer.global_rank])


class Peers:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.findings = ranks, list[Finding]()
        self._key = f"lightning_dataprof/{ranks.gather(uuid.uuid4().hex)[0]}"
        self._store = torch.distributed.distributed_c10d._get_default_store()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="dataprof-peers", daemon=True)
        self._thread.start()

    def announce(self, error: DataProfError) -> None:
        """Return once all ranks have stopped, or else after cutting the connections that they are waiting on."""
        self._closed.set()
        told = [
            [f.code, f.severity, f"rank {self.ranks.rank}, {f.place}", f.message, f.fix, f.note] for f in error.findings
        ]
        with contextlib.suppress(RuntimeError):
            self._store.compare_set(self._key, "", json.dumps(told))
            stopped, deadline = self._store.add(f"{self._key}/stopped", 1), time.monotonic() + _GRACE_SECONDS
            while stopped < self.ranks.size and time.monotonic() < deadline:
                time.sleep(0.05)
                stopped = self._store.add(f"{self._key}/stopped", 0)
            if stopped < self.ranks.size and torch.distributed.get_backend() == "gloo":
                # Gloo has no abort, but closes every connection when a receive times out.
                nothing = torch.distributed.irecv(
                    torch.zeros(1), (self.ranks.rank + 1) % self.ranks.size, tag=_UNUSED_TAG
                )
                nothing.wait(timedelta(milliseconds=1))  # type: ignore[union-attr]

    def poll(self) -> list[Finding]:
        with contextlib.suppress(RuntimeError):  # the store's host has gone
            if not self.findings and self._store.check([self._key]):
                self.findings = [Finding(*told) for told in json.loads(self._store.get(self._key))]
        return self.findings

    def _listen(self) -> None:
        while not self.poll():
            if self._closed.wait(_POLL_SECONDS):
                return
        with contextlib.suppress(RuntimeError):
            if not self._closed.wait(2 * _GRACE_SECONDS):  # stuck in a collective that the other rank will never join
                print(DataProfError(self.findings), file=sys.stderr, flush=True)
                torch.distributed.distributed_c10d._abort_process_group()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(1.0)
