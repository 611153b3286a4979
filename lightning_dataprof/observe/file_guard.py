"""Keeps files safe during a read that the user asked for by name, and that cannot be made in a sealed child.

It sees what Python and `torch.save` do, and not what C code does. Once it has refused one thing it refuses all, so an
`except:` that catches the refusal can do nothing with files, and the read does not count.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from .objects import replaced
from .seal import Effect
from .stack import user_line

_CLOCK_TICK = 0.02  # seconds by which the time on a new file may lag
_MOVES = ("os.rename", "os.remove", "os.rmdir", "os.truncate")
_ADDS = ("os.mkdir", "os.link", "os.symlink")
_REACHES_OUT = {"socket.connect": Effect.CONNECTS, "subprocess.Popen": Effect.STARTS, "os.system": Effect.STARTS}


class Refused(BaseException):
    pass


@dataclass
class FileGuard:
    may_write: bool  # and move or delete what it has written itself
    may_connect: bool
    began: int = field(default_factory=time.time_ns)
    refused: tuple[Effect, str] | None = None  # with the line that asked
    created: list[str] = field(default_factory=list)  # for the sample being read

    def allow(self, effect: Effect, path: Any = None) -> None:
        """Raises `Refused` unless the read may have this effect."""
        if effect is Effect.MOVES:
            allowed = not os.path.lexists(path) or (self.may_write and os.lstat(path).st_mtime_ns >= self.began)
        else:
            allowed = self.may_write and not _unnormalized if effect is Effect.WRITES else self.may_connect
        if self.refused or not allowed:
            self.refused = self.refused or (effect, user_line())
            raise Refused
        if effect is Effect.WRITES and path is not None and not os.path.lexists(path):
            self.created.append(path)

    def remove_unfinished(self) -> None:
        """A read that was ended early may have opened a cache file that it had nothing for yet."""
        with _active(None):
            for path in self.created:
                if os.path.isfile(path) and not os.path.getsize(path):
                    os.remove(path)


_guard: contextvars.ContextVar[FileGuard | None] = contextvars.ContextVar("file guard", default=None)
_unnormalized = False


def next_sample() -> None:
    global _unnormalized
    _unnormalized = False
    if guard := _guard.get():
        guard.created.clear()


def mark_unnormalized() -> None:
    """The sample being read has passed an unfilled AutoNormalize, so nothing of it may be kept."""
    global _unnormalized
    _unnormalized = True


def is_unnormalized() -> bool:
    return _unnormalized


def ended_early() -> None:
    if guard := _guard.get():
        guard.remove_unfinished()


def new_guard(may_write: bool, may_connect: bool) -> FileGuard:
    guard = FileGuard(may_write, may_connect)
    time.sleep(_CLOCK_TICK * may_write)
    return guard


@contextlib.contextmanager
def guarded(guard: FileGuard) -> Iterator[None]:
    """Swallows `Refused`; the caller must look at `guard.refused` afterwards."""
    _install_hook()
    open_archive = torch.serialization._open_zipfile_writer

    def guarded_archive(target: Any) -> Any:
        if _guard.get() is guard and isinstance(target, (str, os.PathLike)):
            guard.allow(Effect.WRITES, target)
        return open_archive(target)

    saving = replaced(torch.serialization, "_open_zipfile_writer", guarded_archive)
    with saving, replaced(sys, "dont_write_bytecode", True), _active(guard), contextlib.suppress(Refused):
        yield


@contextlib.contextmanager
def _active(guard: FileGuard | None) -> Iterator[None]:
    token = _guard.set(guard)
    try:
        yield
    finally:
        _guard.reset(token)


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_on_event)  # which cannot be taken off again


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if (guard := _guard.get()) is None:
        return
    if event == "open":
        path, _, flags = arguments
        if flags & (os.O_WRONLY | os.O_RDWR) and not isinstance(path, int) and not _is_scratch(path):
            guard.allow(Effect.WRITES, path)
    elif event in _MOVES and not isinstance(arguments[0], int):
        guard.allow(Effect.MOVES, arguments[0])
    elif event in _ADDS and not os.path.isdir(arguments[0]):
        guard.allow(Effect.WRITES)
    elif event in _REACHES_OUT:
        guard.allow(_REACHES_OUT[event])


def _is_scratch(path: Any) -> bool:
    return os.fsdecode(path) == os.devnull
