"""Keeps statistics of image folders on disk. Whatever goes wrong here only costs time."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import PIL
import torch
import torchvision

_FORMAT = 1


def digest(parts: Iterable[Any]) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(ascii(part).encode())
    return hasher.hexdigest()


def files_digest(paths: Iterable[str]) -> str:
    # The change time also catches an edit that keeps the size and restores the modification time.
    return digest((s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for s in map(os.stat, paths))


def _file(key: str) -> Path:
    name = digest([key, _FORMAT, PIL.__version__, torch.__version__, torchvision.__version__])
    return Path(torch.hub.get_dir()).parent / "lightning_dataprof" / f"{name}.json"


def load(key: str) -> dict[str, Any] | None:
    with contextlib.suppress(Exception):
        checksum, _, text = _file(key).read_text().partition("\n")
        if checksum == digest([text]):
            return json.loads(text)
    return None


def store(key: str, entry: dict[str, Any]) -> None:
    file, text = _file(key), json.dumps(entry)
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            draft = Path(folder, file.name)
            draft.write_text(f"{digest([text])}\n{text}")
            draft.replace(file)
