"""Keeps the statistics of image folders on disk. Whatever goes wrong here only costs time."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
import PIL
import torch
import torchvision

from ..observe.datasets import as_indices
from .job import Estimate, Job
from .moments import Moments

_FORMAT = 1


def _digest(parts: Iterable[Any]) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(ascii(part).encode())
    return hasher.hexdigest()


class CacheEntry:
    """Named by the list of files and the settings. It holds only while the files that were read are unchanged."""

    def __init__(self, job: Job, settings: list[Any], order: Callable[[range], np.ndarray]) -> None:
        self.job, self.order, self.began = job, order, time.time_ns()
        versions = (_FORMAT, PIL.__version__, torch.__version__, torchvision.__version__)
        name = _digest([versions, settings, _digest(self._paths(as_indices(job.indices)))])
        self.file = Path(torch.hub.get_dir()).parent / "lightning_dataprof" / f"{name}.json"

    def _paths(self, indices: np.ndarray) -> Iterator[str]:
        for part in self.job.loader.layout.parts(indices):
            yield from (str(part.dataset.samples[position][0]) for position in as_indices(part.inner).tolist())

    def _state_of_files(self, samples: int) -> Iterator[tuple[int, ...]]:
        for state in map(os.stat, self._paths(self.order(range(samples)))):
            if state.st_ctime_ns > self.began:
                raise OSError("changed while it was being read")
            # The change time also catches an edit that keeps the size and restores the modification time.
            yield state.st_size, state.st_mtime_ns, state.st_ctime_ns, state.st_ino

    def load(self, axis: int | None) -> Estimate | None:
        with contextlib.suppress(OSError, ValueError):
            checksum, _, text = self.file.read_text().partition("\n")
            if checksum == _digest([text]):
                moments, samples, error, files = json.loads(text)
                if files == _digest(self._state_of_files(samples)):
                    return Estimate(Moments(*map(np.array, moments)), samples, len(self.job.indices), error, axis)
        return None

    def store(self, estimate: Estimate) -> None:
        with contextlib.suppress(OSError):
            moments = [column.tolist() for column in astuple(estimate.moments)]
            text = json.dumps(
                [moments, estimate.samples, estimate.error, _digest(self._state_of_files(estimate.samples))]
            )
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.file.parent) as folder:
                draft = Path(folder, self.file.name)
                draft.write_text(f"{_digest([text])}\n{text}")
                draft.replace(self.file)
