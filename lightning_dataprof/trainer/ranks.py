"""Talks to the other ranks through the store. A collective would not do: they may be inside one, or never come."""

from __future__ import annotations

import contextlib
import pickle
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import timedelta
from typing import TypeVar

import torch.distributed
from lightning.pytorch import Trainer

from ..findings import DataProfError, Finding
from ..observe.machine import ALONE, Ranks

Shared = TypeVar("Shared")
_LISTENING_SECONDS, _WAITING_SECONDS = 0.25, 0.02  # between two looks at the store
_GRACE_SECONDS = 2.0  # that a rank waits for the others
_UNUSED_TAG = 0xDA7A


@contextlib.contextmanager
def roll_call(trainer: Trainer, kind: str) -> Iterator[Callable[[], Ranks]]:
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
    """The other ranks. Until `join`, there are none."""

    def __init__(self) -> None:
        self.ranks = ALONE
        self.findings: list[Finding] = []  # that have stopped another rank
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def join(self, ranks: Ranks) -> None:
        """Every rank must call this."""
        if ranks.size > 1:
            self.ranks, self._key = ranks, f"lightning_dataprof/{ranks.gather(uuid.uuid4().hex)[0]}"
            self._store = torch.distributed.distributed_c10d._get_default_store()
            self._thread = threading.Thread(target=self._listen, name="dataprof-peers", daemon=True)
            self._thread.start()

    def announce(self, error: DataProfError) -> None:
        """Return once all ranks have stopped, or else after cutting the connections that they are waiting on."""
        if self.ranks.size == 1:
            return
        self._closed.set()
        told = [replace(f, place=f"rank {self.ranks.rank}, {f.place}", cause=None) for f in error.findings]
        with contextlib.suppress(RuntimeError):
            self._store.compare_set(self._key, "", pickle.dumps(told).hex())
            self._store.add(f"{self._key}/stopped", 1)
            if not self._all_arrive(f"{self._key}/stopped") and torch.distributed.get_backend() == "gloo":
                # Gloo has no abort, but closes every connection when a receive times out.
                neighbour = (self.ranks.rank + 1) % self.ranks.size
                nothing = torch.distributed.irecv(torch.zeros(1), neighbour, tag=_UNUSED_TAG)
                nothing.wait(timedelta(milliseconds=1))  # type: ignore[union-attr]

    def explain(self, error: BaseException | None) -> DataProfError | None:
        """The error that stopped another rank, if this one is only the broken connection that it left."""
        is_ours = isinstance(error, DataProfError)
        if self.ranks.size > 1 and isinstance(error, Exception) and not is_ours and self._poll():
            return DataProfError(self.findings)
        return None

    def exchange(self, mine: Shared) -> dict[int, Shared]:
        """The values of the ranks that have ended by now, or do so soon. Nobody waits for one that works on."""
        everyone = {self.ranks.rank: mine}
        if self.ranks.size > 1:
            with contextlib.suppress(RuntimeError):  # the store's host has gone
                self._store.set(f"{self._key}/{self.ranks.rank}", pickle.dumps(mine).hex())
                self._store.add(f"{self._key}/ended", 1)
                self._all_arrive(f"{self._key}/ended")
                for rank in range(self.ranks.size):
                    if self._store.check([f"{self._key}/{rank}"]):
                        everyone[rank] = pickle.loads(bytes.fromhex(self._store.get(f"{self._key}/{rank}").decode()))
                self._store.add(f"{self._key}/read", 1)
                if self.ranks.rank == 0 and len(everyone) == self.ranks.size:  # the store may end with this process
                    self._all_arrive(f"{self._key}/read")
        return everyone

    def close(self) -> None:
        self._closed.set()
        if self._thread is not None:
            self._thread.join(_GRACE_SECONDS)

    def _all_arrive(self, counter: str) -> bool:
        deadline = time.monotonic() + _GRACE_SECONDS
        while self._store.add(counter, 0) < self.ranks.size:
            if time.monotonic() > deadline:
                return False
            time.sleep(_WAITING_SECONDS)
        return True

    def _poll(self) -> list[Finding]:
        with contextlib.suppress(RuntimeError):  # the store's host has gone
            if not self.findings and self._store.check([self._key]):
                self.findings = pickle.loads(bytes.fromhex(self._store.get(self._key).decode()))
        return self.findings

    def _listen(self) -> None:
        while not self._poll():
            if self._closed.wait(_LISTENING_SECONDS):
                return
        with contextlib.suppress(RuntimeError):
            if not self._closed.wait(2 * _GRACE_SECONDS):  # stuck in a collective that the other rank will never join
                print(DataProfError(self.findings), file=sys.stderr, flush=True)
                torch.distributed.distributed_c10d._abort_process_group()
