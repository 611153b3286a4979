"""The lists of a dataset that have one entry per sample, and which of them names its files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch


def columns(dataset: Any) -> dict[str, Any]:
    """The lists and in-memory arrays of a dataset that have one entry per sample."""
    if not hasattr(dataset, "__len__"):
        return {}
    held = dict(getattr(dataset, "__dict__", {}))
    if isinstance(tensors := held.pop("tensors", None), tuple):
        held |= {f"tensors[{number}]": tensor for number, tensor in enumerate(tensors)}
    length = len(dataset)
    return {
        name: column
        for name, column in held.items()
        if isinstance(column, (list, tuple, np.ndarray, torch.Tensor))
        and not isinstance(column, np.memmap)
        and getattr(column, "is_cpu", True)
        and getattr(column, "ndim", 1) > 0
        and len(column) == length > 0
    }


def path_in(entry: Any) -> str | None:
    """The path in one entry of a file list: the entry itself, or the first path in a pair or record."""
    if isinstance(entry, (str, PurePath)):
        return str(entry)
    items = entry.values() if isinstance(entry, dict) else entry if isinstance(entry, (list, tuple)) else [entry]
    return next((str(item) for item in items if isinstance(item, (str, os.PathLike))), None)


def file_list(dataset: Any) -> Sequence[Any] | None:
    """The dataset's list of files, to be read with `path_in`."""
    for column in columns(dataset).values():
        ends = [path_in(column[position]) for position in (0, len(column) // 2, -1)]
        if any(path and os.path.isfile(path) for path in ends):
            return column
    return None
