"""Tells the other ranks why this one stops, without a collective: they may be inside one of their own."""

from __future__ import annotations

import contextlib
import json
import sys
import threading
import time
import uuid

import torch.distributed

from ..findings import DataProfError, Finding
from ..pipeline.machine import Ranks

_POLL_SECONDS, _GRACE_SECONDS = 0.25, 3.0


class Peers:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.findings = ranks, list[Finding]()
        self._key = f"lightning_dataprof/{ranks.gather(uuid.uuid4().hex)[0]}"
        self._store = torch.distributed.distributed_c10d._get_default_store()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="dataprof-peers", daemon=True)
        self._thread.start()

    def announce(self, error: DataProfError) -> None:
        """Return once the others have read it, because this process may be the one that hosts the store."""
        told = [
            [f.code, f.severity, f"rank {self.ranks.rank}, {f.place}", f.message, f.fix, f.note] for f in error.findings
        ]
        with contextlib.suppress(RuntimeError):
            self._store.compare_set(self._key, "", json.dumps(told))
            deadline = time.monotonic() + _GRACE_SECONDS
            while self._store.add(f"{self._key}/read", 0) < self.ranks.size and time.monotonic() < deadline:
                time.sleep(0.05)

    def _listen(self) -> None:
        with contextlib.suppress(RuntimeError):  # the store's host has gone
            while not self._store.check([self._key]):
                if self._closed.wait(_POLL_SECONDS):
                    return
            self.findings = [Finding(*told) for told in json.loads(self._store.get(self._key))]
            self._store.add(f"{self._key}/read", 1)
            if not self._closed.wait(_GRACE_SECONDS):  # stuck in a collective that the other rank will never join
                print(DataProfError(self.findings), file=sys.stderr, flush=True)
                torch.distributed.distributed_c10d._abort_process_group()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(1.0)
