"""Keeps files safe during a read that the user asked for by name, and that cannot be made in a sealed child.

It sees what Python, SQLite and `torch.save` do, and not what other C code does. Once it has refused one thing it
refuses all, so an `except:` that catches the refusal can do nothing with files, and the read does not count.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import re
import sqlite3
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from .objects import replaced
from .seal import Effect
from .stack import user_line, would_be_caught

_CLOCK_TICK = 0.02  # seconds by which the time on a new file may lag
_MOVES = ("os.rename", "os.remove", "os.rmdir", "os.truncate")
_ADDS = ("os.mkdir", "os.link", "os.symlink")
_REACHES_OUT = {"socket.connect": Effect.CONNECTS, "subprocess.Popen": Effect.STARTS, "os.system": Effect.STARTS}
_DELETING_COMMAND = re.compile(r"""(^|[\s'";&|(/])(rm|mv|unlink|shred|del|move)(['"]|\s)""")
_SQL_EFFECTS = {
    sqlite3.SQLITE_INSERT: Effect.WRITES,
    sqlite3.SQLITE_UPDATE: Effect.WRITES,
    sqlite3.SQLITE_DELETE: Effect.MOVES,
}


class Refused(BaseException):
    pass


class ReadEnds(BaseException):
    """Ends the read of one sample at an AutoNormalize. It is raised only where no `except` would catch it."""


@dataclass
class FileGuard:
    may_write: bool  # and move or delete what it has written itself
    may_connect: bool
    ends_reads: bool = False  # at an unfilled AutoNormalize, which a stream would not survive
    may_pass_unnormalized: bool = True  # where the read cannot be ended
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
            self.refuse(effect)
        if effect is Effect.WRITES and path is not None and not os.path.lexists(path):
            self.created.append(path)

    def refuse(self, effect: Effect) -> NoReturn:
        self.refused = self.refused or (effect, user_line())
        raise Refused

    def authorize_sql(self, action: int, table: str | None, *_: object) -> int:
        try:
            if _guard.get() is self and (effect := _SQL_EFFECTS.get(action)) and not str(table).startswith("sqlite_"):
                self.refuse(effect) if effect is Effect.MOVES else self.allow(effect)
        except Refused:
            return sqlite3.SQLITE_DENY
        return sqlite3.SQLITE_OK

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


def before_passing_unnormalized() -> None:
    """The sample being read is at an unfilled AutoNormalize, so nothing of it may be kept from here on.

    A sealed child can keep nothing. Elsewhere there are more ways than can be guarded, so the read ends if it can.
    """
    global _unnormalized
    guard = _guard.get()
    if guard is not None and guard.ends_reads and not would_be_caught(ReadEnds):
        raise ReadEnds
    _unnormalized = True
    if guard is not None and not guard.may_pass_unnormalized:
        guard.allow(Effect.WRITES)


def is_unnormalized() -> bool:
    return _unnormalized


def ended_early() -> None:
    if guard := _guard.get():
        guard.remove_unfinished()


def new_guard(may_write: bool, may_connect: bool) -> FileGuard:
    guard = FileGuard(may_write, may_connect)
    if may_write:
        time.sleep(_CLOCK_TICK)
    return guard


@contextlib.contextmanager
def guarded(guard: FileGuard, databases: Iterable[sqlite3.Connection] = ()) -> Iterator[None]:
    """Swallows `Refused`; the caller must look at `guard.refused` afterwards."""
    _install_hook()
    open_archive, connect = torch.serialization._open_zipfile_writer, sqlite3.connect

    def guarded_archive(target: Any) -> Any:
        if _guard.get() is guard and isinstance(target, (str, os.PathLike)):
            guard.allow(Effect.WRITES, target)
        return open_archive(target)

    def guarded_connect(*args: Any, **kwargs: Any) -> sqlite3.Connection:
        database: sqlite3.Connection = connect(*args, **kwargs)
        database.set_authorizer(guard.authorize_sql)
        return database

    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(torch.serialization, "_open_zipfile_writer", guarded_archive))
        stack.enter_context(replaced(sqlite3, "connect", guarded_connect))
        stack.enter_context(replaced(sys, "dont_write_bytecode", True))
        for database in databases:
            with contextlib.suppress(sqlite3.ProgrammingError):  # closed, or another thread's
                database.set_authorizer(guard.authorize_sql)
        stack.enter_context(_active(guard))
        try:
            yield
        except ReadEnds:  # where nothing was ready for that
            guard.refused = guard.refused or (Effect.OTHER, user_line())
        except Refused:
            pass


@contextlib.contextmanager
def _active(guard: FileGuard | None) -> Iterator[None]:
    token = _guard.set(guard)
    try:
        yield
    finally:
        _guard.reset(token)


@functools.cache
def _install_hook() -> None:
    """It cannot be taken off again, and is still called when Python, at exit, has cleared this module's names."""
    current_guard = _guard.get

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if (guard := current_guard()) is not None:
            _on_event(guard, event, arguments)

    sys.addaudithook(hook)


def _on_event(guard: FileGuard, event: str, arguments: tuple[Any, ...]) -> None:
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
        command = arguments[1] if event == "subprocess.Popen" else arguments[0]
        if _REACHES_OUT[event] is Effect.STARTS and _DELETING_COMMAND.search(str(command)):
            guard.refuse(Effect.MOVES)


def _is_scratch(path: Any) -> bool:
    return os.fsdecode(path) == os.devnull
