"""Copies of the user's objects, for what they ask for by name and what cannot be done in a sealed child."""

from __future__ import annotations

import collections
import contextlib
import copy
import io
import math
import mmap
import pickle
import socket
import types
from collections.abc import Callable, Iterator
from multiprocessing import sharedctypes
from pathlib import PurePath
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import Sampler

from .child import Ending, Lost, in_one_child
from .fields import Array, leaf_bytes
from .generators import generators_kept
from .objects import LONG, is_trainer, is_user_code, references_of, walk

Thing = TypeVar("Thing")
_LARGEST_COPIED = 256 * 2**20  # bytes; a copy of more could run the machine out of memory
_CONTAINERS = (list, dict, set, collections.deque)
_immortal: dict[int, object] = {}


class SharedByCopies:
    """A copy of a pipeline keeps the very same object, as an AutoNormalize that is to be filled must be."""


def _is_handle(node: object) -> bool:
    """A lock, an open file, a connection or a generator: something that stands for what lies outside it."""
    if isinstance(node, (type, types.FunctionType, types.MethodType, dict, list, tuple)):
        return False
    try:
        node.__reduce_ex__(pickle.DEFAULT_PROTOCOL) if references_of(node) else copy.deepcopy(node)
    except Exception:
        return True
    return False


def _uncopied(root: object) -> dict[int, Any]:
    nodes = walk(root)
    return {id(n): n for n in nodes if isinstance(n, SharedByCopies) or is_trainer(n) or _is_handle(n)}


def _bulk(root: object) -> Iterator[Any]:
    """The arrays and long collections that hold the data itself."""
    for node in walk(root):
        if isinstance(node, (list, tuple, dict)) and len(node) > LONG and not references_of(node):
            yield node
        yield from (item for item in references_of(node) if isinstance(item, Array))


def copy_of(root: Thing, data_too: bool = True) -> Thing:
    """A deep copy that shares what cannot be copied, and data that is too large."""
    return _never_finalized(copy.deepcopy(root, shared_by_a_copy(root, data_too)))


def shared_by_a_copy(root: object, data_too: bool) -> dict[int, Any]:
    """The memo for `copy.deepcopy`."""
    stand_ins = _uncopied(root)
    for key, node in stand_ins.items():
        if isinstance(node, sharedctypes.SynchronizedBase):  # an mp.Value or mp.Array
            stand_ins[key] = sharedctypes.synchronized(sharedctypes.copy(node.get_obj()))
    for data in _bulk(root):
        if isinstance(data, np.memmap):
            stand_ins[id(data)] = _private_view(data)
        elif isinstance(data, Array):
            if not data_too or leaf_bytes(data) > _LARGEST_COPIED:
                stand_ins[id(data)] = data
        else:
            first = next(iter(data.values() if isinstance(data, dict) else data))
            if not data_too or _is_plain(first) or len(data) * leaf_bytes(first) > _LARGEST_COPIED:
                stand_ins[id(data)] = copy.copy(data)
    return stand_ins


def _is_plain(item: object) -> bool:
    return (
        all(map(_is_plain, item)) if isinstance(item, tuple) else isinstance(item, (str, bytes, int, float, PurePath))
    )


def _never_finalized(copied: Thing) -> Thing:
    """The `__del__` of a copy would close the files that it shares with the original."""
    _immortal.update(
        (id(node), node) for node in walk(copied) if hasattr(type(node), "__del__") and references_of(node)
    )
    return copied


def _private_view(mapped: np.memmap[Any, Any]) -> np.ndarray:
    if mapped.flags.writeable and mapped.filename and isinstance(mapped.base, mmap.mmap):
        order: Any = "C" if mapped.flags.c_contiguous else "F"
        return np.memmap(mapped.filename, mapped.dtype, "c", mapped.offset, mapped.shape, order)
    return mapped


def made_in_a_child(make: Callable[[], Thing], holder: object, seconds: float = math.inf) -> Thing | Lost:
    """What `make` returns in a sealed child, copied back. Data and handles that `holder` has are not copied."""
    named = (node for node in walk(holder) if isinstance(node, (type, types.FunctionType)))
    known = _uncopied(holder) | {id(node): node for node in (*named, *_bulk(holder))}

    class Pickler(pickle.Pickler):
        def persistent_id(self, node: object) -> int | None:
            if id(node) in known:  # after a fork, an object has the same id in both
                return id(node)
            if isinstance(node, np.memmap) or (isinstance(node, Array) and leaf_bytes(node) > _LARGEST_COPIED):
                raise pickle.PicklingError("too large")
            return None

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: int) -> Any:
            return known[key]

    def make_and_pack() -> bytes | Lost:
        made, packed = make(), io.BytesIO()
        try:
            Pickler(packed).dump(made)
        except Exception:  # such as a lambda that was made there
            return Lost(Ending.STRANDED, "what it makes cannot be pickled")
        return packed.getvalue()

    packed = in_one_child(make_and_pack, patience=seconds)
    return packed if isinstance(packed, Lost) else _never_finalized(Unpickler(io.BytesIO(packed)).load())


def can_be_used_up(*roots: object) -> str:
    """The type of a queue, pipe or running generator that the objects hold, if any."""
    for node in walk(*roots):
        is_channel = any(hasattr(type(node), method) for method in ("put", "recv_bytes")) and (
            hasattr(type(node), "empty") or hasattr(type(node), "poll")
        )
        is_pipe = isinstance(node, io.IOBase) and not node.closed and node.readable() and not node.seekable()
        if (
            is_channel
            or (is_pipe and not isinstance(getattr(node, "raw", node), socket.SocketIO))
            or isinstance(node, types.GeneratorType)
        ):
            return type(node).__name__
    return ""


def shares_state_with_copies(*roots: object) -> bool:
    """Whether a copy could keep a sample where the original would find it, in a way that is not undone."""
    for node in walk(*roots):
        is_cache = hasattr(node, "cache_clear") and not isinstance(node, type)
        is_shared_memory = any(_is_shared_memory(item) for item in references_of(node)) and _is_code(node)
        if is_cache or is_shared_memory or (_is_handle(node) and not _is_read_only(node) and not is_trainer(node)):
            return True
    return False


def _is_shared_memory(item: object) -> bool:
    return (isinstance(item, np.memmap) and item.flags.writeable) or (
        isinstance(item, torch.Tensor) and item.is_shared()
    )


def _is_read_only(handle: object) -> bool:
    return getattr(getattr(handle, "file", handle), "mode", None) in ("r", "rb")


def holds_writable_file(*roots: object) -> bool:
    """Writes to a file that is open already cannot be guarded, so it counts as being written to."""
    modes = (getattr(getattr(node, "file", node), "mode", "r") for node in _uncopied(roots).values())
    return any(isinstance(mode, str) and set(mode) & set("wax+") for mode in modes)


@contextlib.contextmanager
def shared_parts_kept(*roots: object) -> Iterator[None]:
    """Undo what reading a copy does to all that it shares: generators, file positions, closures and globals."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(generators_kept(*roots))
        for node in walk(*roots):
            if isinstance(node, io.IOBase):
                with contextlib.suppress(OSError, ValueError):  # closed, or no file on disk
                    if not node.writable():
                        undo.callback(_seek, node, node.tell())
            elif _is_code(node):
                for item in references_of(node):
                    if type(item) in _CONTAINERS:
                        undo.callback(_refill, item, item.copy())
                    elif _is_pipeline_part(item):
                        undo.callback(_refill, vars(item), vars(item).copy())
        yield


def _is_code(node: object) -> bool:
    """Functions and classes are never copied, so what they refer to is shared."""
    return isinstance(node, type) or (isinstance(node, types.FunctionType) and is_user_code(node.__code__))


def _is_pipeline_part(node: object) -> bool:
    if isinstance(node, (type, types.FunctionType, types.MethodType, torch.Tensor, SharedByCopies)):
        return False
    methods = ("__call__", "__getitem__", "setup")
    is_part = isinstance(node, Sampler) or any(hasattr(type(node), name) for name in methods)
    return is_part and hasattr(node, "__dict__")


def _seek(file: io.IOBase, position: int) -> None:
    if not file.closed:
        file.seek(position)


def _refill(holder: Any, contents: Any) -> None:
    def items(container: Any) -> list[int]:
        return list(map(id, container.values() if isinstance(container, dict) else container))

    if items(holder) != items(contents):
        holder.clear()
        (holder.update if isinstance(holder, (dict, set)) else holder.extend)(contents)
