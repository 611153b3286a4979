"""Finds the objects that a pipeline is made of, and puts them back as they were."""

from __future__ import annotations

import contextlib
import dis
import functools
import glob
import io
import random
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, Sampler

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_DATA = (str, bytes, int, float, type(None), torch.Tensor, np.ndarray, np.generic, Image.Image, types.ModuleType)
_LIBRARY_FOLDERS = tuple({sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<frozen"})
_LONG = 64  # a longer collection is taken to hold data, unless it starts with a dataset or a callable
_MOST_OBJECTS = 200_000
_ABSENT = object()


def library_of(thing: Any) -> str:
    owner = thing if isinstance(thing, (type, types.FunctionType)) else type(thing)
    return str(owner.__module__).partition(".")[0]


def is_user_code(code: types.CodeType) -> bool:
    return not _is_installed(code.co_filename)


@functools.lru_cache(maxsize=4096)
def _is_installed(file: str) -> bool:
    if file.startswith(_LIBRARY_FOLDERS) or "site-packages" in file:
        return True
    homes = (folder for folder in sys.path if folder and file.startswith(folder))  # as after `pip install --target`
    return any(next(glob.iglob("*.dist-info", root_dir=folder), None) for folder in homes)


def walk(*roots: Any) -> Iterator[Any]:
    """Every object that the roots can use: attributes, items, and the closures and globals of the user's functions."""
    seen: dict[int, Any] = {}  # holds the objects, so that no id is used twice
    stack = list(roots[::-1])
    while stack and len(seen) < _MOST_OBJECTS:
        node = stack.pop()
        if id(node) in seen:
            continue
        try:
            references = None if isinstance(node, _DATA) else _references(node)
        except Exception:  # a lazy proxy may raise even when asked for its class
            continue
        if references is not None:
            seen[id(node)] = node
            yield node
            stack += references[::-1]


def _references(node: Any) -> list[Any]:
    if isinstance(node, (dict, list, tuple)):
        items = node.values() if isinstance(node, dict) else node
        first = next(iter(items), None)
        return list(items) if len(items) <= _LONG or callable(first) or isinstance(first, Dataset) else []
    if isinstance(node, types.MethodType):
        return [node.__self__, node.__func__]
    if isinstance(node, functools.partial):
        return [node.func, *node.args, *node.keywords.values()]
    if isinstance(node, types.FunctionType):
        cells = []
        for cell in node.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                cells.append(cell.cell_contents)
        names = _global_names(node.__code__) if is_user_code(node.__code__) else ()
        return [*cells, *(node.__defaults__ or ()), *map(node.__globals__.get, names)]
    library = library_of(node)
    if isinstance(node, type):
        if library in sys.stdlib_module_names or library in ("torch", "torchvision", "lightning", "lightning_dataprof"):
            return []
        return [*(member for name, member in vars(node).items() if name != "__init__"), *node.__bases__]
    if library in sys.stdlib_module_names and library not in ("types", "argparse", "collections"):
        return []
    attributes = getattr(node, "__dict__", None)
    if not isinstance(attributes, dict) or "fit_loop" in attributes:  # a Trainer leads to everything
        return []
    return [*attributes.values(), type(node)]


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    own = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    inner = [name for const in code.co_consts if isinstance(const, types.CodeType) for name in _global_names(const)]
    return (*own, *inner)


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Shadow an attribute on one object, past any `__setattr__` of its own."""
    attributes = vars(owner)
    before = attributes.get(name, _ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            attributes.pop(name, None)
        else:
            attributes[name] = before


def generator_state(generator: Any) -> Any:
    """A plain value that compares equal for equal states."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return _plain(generator.bit_generator.state)
    if isinstance(generator, random.SystemRandom):
        return None
    return generator.getstate() if hasattr(generator, "getstate") else _plain(generator.get_state(legacy=False))


def _plain(state: Any) -> Any:
    if isinstance(state, Mapping):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif state is not None:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


class RandomState:
    """The state of the global generators, and of those that some objects hold."""

    def __init__(self, *holders: Any) -> None:
        own = [node for node in walk(*holders) if isinstance(node, GENERATORS)]
        self.generators = [random, np.random, torch.default_generator, *torch.cuda.default_generators, *own]
        self.states = list(map(generator_state, self.generators))

    @property
    def current(self) -> bool:
        return self.states == list(map(generator_state, self.generators))

    def restore(self) -> None:
        for generator, state in zip(self.generators, self.states):
            set_generator_state(generator, state)


@contextlib.contextmanager
def generators_kept(*holders: Any) -> Iterator[None]:
    before = RandomState(*holders)
    try:
        yield
    finally:
        before.restore()


def reseed(seed: int, private: list[Any] | None = None) -> None:
    """Seed the global generators on the host, and any of the user's own."""
    seed %= 2**32
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    for generator in private or ():
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(seed)


@contextlib.contextmanager
def preserved(*roots: Any) -> Iterator[None]:
    """Undo what reading samples in this process does: to generators, file positions, counters and small caches."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(generators_kept(*roots))
        for node in walk(*roots):
            if isinstance(node, io.IOBase):
                with contextlib.suppress(OSError, ValueError):  # closed, or no file on disk
                    if not node.writable():
                        undo.callback(_seek, node, node.tell())
            elif _holds_state(node):
                for holder in (vars(node), *vars(node).values()):
                    if type(holder) in (dict, list) and (holder is vars(node) or len(holder) <= _LONG):
                        undo.callback(_refill, holder, holder.copy())
        yield


def _holds_state(node: Any) -> bool:
    part = isinstance(node, Sampler) or any(hasattr(type(node), name) for name in ("__call__", "__getitem__", "setup"))
    return part and not isinstance(node, (type, types.FunctionType, types.MethodType)) and hasattr(node, "__dict__")


def _seek(file: io.IOBase, position: int) -> None:
    if not file.closed:
        file.seek(position)


def _refill(holder: Any, contents: Any) -> None:
    if isinstance(holder, list):
        holder[:] = contents
    else:
        holder.clear()
        holder.update(contents)
