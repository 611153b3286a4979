"""Runs work in forked children, and tells how a child ended if it gave no result."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import faulthandler
import functools
import gc
import math
import mmap
import multiprocessing.util
import os
import pickle
import select
import signal
import stat
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TypeVar

import psutil
import torch

from . import file_guard
from .seal import (
    Effect,
    has_protected_memory,
    libseccomp,
    make_shared_memory_private,
    open_descriptors,
    seal,
    waits_on_a_lock,
)
from .stack import module_of, user_line

Item = TypeVar("Item")
Result = TypeVar("Result")

LONGEST_WAIT = 60.0  # seconds for one sample, unless the caller is less patient
_POLL_SECONDS = 0.05
_POLLS_TO_BE_STRANDED = 4  # a healthy lock is not seen held this many times running
_LARGEST_GROWTH = 2**30  # bytes; a child that fills its copy of a cache past this makes way for a fresh one
_GROWTH_CHECK_SECONDS = 1.0
_SENDERS = ("multiprocessing.connection", "ssl")
_CRASHES = ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGFPE", "SIGILL")  # any other signal comes from outside
_SIGNALS_FOR_THE_JOB = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")  # the parent decides what they mean


class Ending(enum.Enum):
    CRASHED = enum.auto()
    HUNG = enum.auto()  # silent for longer than the patience
    OUT_OF_TIME = enum.auto()  # still at work at the deadline
    SIGNALLED = enum.auto()  # ended from outside
    STRANDED = enum.auto()  # needs a thread, a lock or a device that stayed in the parent
    STOPPED = enum.auto()  # about to have an effect outside the child
    # In these three a read failed that would not fail in the run.
    USED_UP = enum.auto()  # by our earlier reads
    OUT_OF_ORDER = enum.auto()
    TOO_EARLY = enum.auto()  # the run adds to the dataset as it goes


@dataclass(frozen=True)
class Lost:
    """An item that gave no result."""

    ending: Ending
    detail: str = ""
    seconds: float = 0.0
    at: int | None = None  # the last value given to `heartbeat`
    effect: Effect | None = None
    unnormalized: bool = False  # the sample had passed an unfilled AutoNormalize by then

    @classmethod
    def stopped(cls, effect: Effect, line: str, at: int | None = None) -> Lost:
        detail = f"{line or 'the code'} {effect.value}"
        return cls(Ending.STOPPED, detail, at=at, effect=effect, unnormalized=file_guard.is_unnormalized())


class _Progress(ctypes.Structure):
    """The memory that a child shares with its parent."""

    _fields_ = (
        ("at", ctypes.c_int64),
        ("stop", ctypes.c_bool),
        ("overgrown", ctypes.c_bool),
        ("protected_memory", ctypes.c_bool),
        ("stopped_at", ctypes.c_char * 2048),  # a pickled `Lost`, in hexadecimal
    )


@dataclass(frozen=True)
class _Raised:
    error: BaseException


_progress: _Progress | None = None  # set in a child only


def in_child() -> bool:
    return _progress is not None


def can_seal() -> bool:
    # macOS has fork, but its system libraries do not survive one.
    return sys.platform == "linux" and not in_child() and _seal_holds()


@functools.cache
def _seal_holds() -> bool:
    """A kernel or a sandbox may refuse the seal, so it is tried once."""
    try:
        libseccomp()
        outcome = in_one_child(lambda: os.close(os.open(os.devnull, os.O_WRONLY)))
    except OSError:
        return False
    return isinstance(outcome, Lost) and outcome.effect is Effect.WRITES


def heartbeat(index: int) -> None:
    """Tell the parent which sample is next, or end here if it wants no more."""
    file_guard.next_sample()
    if _progress is not None:
        if _progress.stop:
            os._exit(0)
        _progress.at = index


def make_memory_private() -> None:
    """In a child that is not sealed."""
    assert _progress is not None
    make_shared_memory_private(ctypes.addressof(_progress))


def portable(error: BaseException) -> BaseException:
    """A copy of the exception that can cross to another process, with its traceback as a note."""
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    if error.__traceback__:
        copy.add_note("Raised at:\n" + "".join(traceback.format_tb(error.__traceback__)[-12:]).rstrip())
    return copy


def in_children(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    *,
    count: int = 1,
    sealed: bool = True,
    deadline: float = math.inf,
    patience: float = LONGEST_WAIT,
    independent: bool = True,
    only_reads: bool = False,
) -> Generator[tuple[Item, Result | Lost]]:
    """Yield each item with its result, in order, until `deadline` (on `time.monotonic`).

    Args:
        count: How many children share the items.
        sealed: If not, a child is as a loader's worker is, and always gets to finish its sample.
        patience: Seconds after which a child that is still at one sample is ended, and that item lost.
        independent: Whether a fresh child can take over at any item.
        only_reads: The work is our own and changes nothing, so it needs no seal, and can be ended at any time.
    """
    count = max(1, min(count, len(items)))
    children: list[_Child] = []

    def start(position: int) -> _Child:
        return _Child(work, items[position::count], sealed and not only_reads, independent)

    try:
        children.extend(map(start, range(min(count, len(items)))))
        for position, item in enumerate(items):
            slot = position % count
            if children[slot].has_ended:
                children[slot] = start(position)
            result = children[slot].receive(deadline, patience)
            if independent and isinstance(result, Lost) and result.ending is Ending.SIGNALLED:
                children[slot] = start(position)
                result = children[slot].receive(deadline, patience)
            if isinstance(result, _Raised):
                raise result.error
            yield item, result
            if time.monotonic() >= deadline:
                return
    finally:
        for child in children:
            child.ask_to_stop()
        for child in children:
            child.end(0 if sealed else min(patience, LONGEST_WAIT))


def in_one_child(work: Callable[[], Result], **options: Any) -> Result | Lost:
    with contextlib.closing(in_children(lambda _: work(), [None], **options)) as results:
        return next(results)[1]


class _Child:
    def __init__(self, work: Callable[[Any], Any], items: Sequence[Any], sealed: bool, independent: bool) -> None:
        self.sealed, self.has_ended = sealed, False
        self.progress = _Progress.from_buffer(mmap.mmap(-1, ctypes.sizeof(_Progress)))
        self.progress.at = -1
        self.results, sender = multiprocessing.Pipe(duplex=False)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # fork beside threads: see Ending.STRANDED
            self.pid = os.fork()
        if not self.pid:
            try:
                self.results.close()
                _serve(work, items, sender, self.progress, sealed, independent)
            finally:
                os._exit(0)  # without flushing buffers that belong to the parent
        sender.close()
        self.ready = select.poll()
        self.ready.register(self.results, select.POLLIN)

    def receive(self, deadline: float, patience: float) -> Any:
        since, at, polls_stranded = time.monotonic(), self.progress.at, 0
        while not self.ready.poll(1000 * max(0.0, min(_POLL_SECONDS, deadline - time.monotonic()))):
            now = time.monotonic()
            if self.progress.at != at:
                since, at, polls_stranded = now, self.progress.at, 0
            polls_stranded = polls_stranded + 1 if self.sealed and waits_on_a_lock(self.pid) else 0
            if now >= deadline:
                return self._lost(Ending.OUT_OF_TIME, since)
            if polls_stranded >= _POLLS_TO_BE_STRANDED:
                self.end()
                return self._lost(Ending.STRANDED, since, "it waits for a thread or a lock")
            if now - since >= patience:
                self.end()
                return self._lost(Ending.HUNG, since)
        try:
            return pickle.loads(self.results.recv_bytes())
        except (EOFError, OSError):
            return self._cause_of_death(since)

    def _cause_of_death(self, since: float) -> Lost:
        status = self.end(_POLL_SECONDS)
        if self.progress.stopped_at:
            stopped: Lost = pickle.loads(bytes.fromhex(self.progress.stopped_at.decode()))
            return stopped
        if self.progress.overgrown:
            return self._lost(Ending.SIGNALLED, since, "it needed too much memory")
        if status >= 0:
            return self._lost(Ending.CRASHED, since, f"exit status {status}")
        how = f"signal {signal.strsignal(-status)}"
        if -status == signal.SIGSYS:  # in a thread that blocks signals, so the handler could not tell which call
            return Lost.stopped(Effect.OTHER, "")
        if -status == signal.SIGSEGV and self.progress.protected_memory:
            return self._lost(Ending.STRANDED, since, "it may write to shared memory")
        crashed = -status in [getattr(signal, name) for name in _CRASHES]
        return self._lost(Ending.CRASHED if crashed else Ending.SIGNALLED, since, how)

    def _lost(self, ending: Ending, since: float, detail: str = "") -> Lost:
        return Lost(ending, detail, time.monotonic() - since, self.progress.at if self.progress.at >= 0 else None)

    def ask_to_stop(self) -> None:
        self.progress.stop = True

    def end(self, grace: float = 0.0) -> int:
        """Kill it if it has not ended within `grace` seconds. Returns its exit status, or minus a signal."""
        if self.has_ended:
            return 0
        until = time.monotonic() + grace
        try:
            # Read on, or it would block in a full pipe. The pipe closes when it ends.
            while self.ready.poll(1000 * max(0.0, until - time.monotonic())) and time.monotonic() < until:
                if not os.read(self.results.fileno(), 2**16):
                    break
        finally:
            self.has_ended = True
            self.results.close()
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        try:
            return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        except ChildProcessError:  # the program reaps all of its children itself
            return -signal.SIGKILL


def _serve(
    work: Callable[[Any], Any],
    items: Sequence[Any],
    sender: Connection,
    progress: _Progress,
    sealed: bool,
    independent: bool,
) -> None:
    try:
        _become_child(sender, progress, sealed)
    except Exception as error:
        return sender.send_bytes(pickle.dumps(_Raised(portable(error))))
    process = psutil.Process()
    size_at_start, next_check = process.memory_info().rss, time.monotonic() + _GROWTH_CHECK_SECONDS
    for item in items:
        try:
            message = pickle.dumps(work(item))  # not the Connection's pickler, which puts tensors in /dev/shm
        except Exception as error:
            message = pickle.dumps(_Raised(portable(error)))
        sender.send_bytes(message)
        if sealed and independent and time.monotonic() > next_check:
            next_check = time.monotonic() + _GROWTH_CHECK_SECONDS
            progress.overgrown = process.memory_info().rss - size_at_start > _LARGEST_GROWTH
        if progress.stop or progress.overgrown:
            return


def _become_child(sender: Connection, progress: _Progress, sealed: bool) -> None:
    import resource  # not on Windows

    global _progress
    _progress = progress
    gc.freeze()  # else a collection copies every page, and may finalize the parent's objects
    signal.set_wakeup_fd(-1)
    for name in _SIGNALS_FOR_THE_JOB:
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.disable()
    sys.settrace(None)
    torch.set_num_threads(1)  # OpenMP's threads did not come along
    warnings.simplefilter("ignore")
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in (1, 2):
        os.dup2(null, descriptor)
    sys.stdout = sys.stderr = open(1, "w", errors="replace", closefd=False)  # noqa: SIM115
    _own_file_positions(writable_too=sealed)
    if sealed:
        seal(sender.fileno(), ctypes.addressof(progress), _end_before)
        progress.protected_memory = has_protected_memory()
    else:
        multiprocessing.util._run_after_forkers()  # type: ignore[attr-defined]


def _end_before(effect: Effect) -> NoReturn:
    assert _progress is not None
    if effect is Effect.WRITES and any(module_of(frame) in _SENDERS for frame, _ in traceback.walk_stack(None)):
        effect = Effect.CONNECTS  # the system call is the same
    at = _progress.at if _progress.at >= 0 else None
    _progress.stopped_at = pickle.dumps(Lost.stopped(effect, "", at)).hex().encode()  # in case the next line fails
    _progress.stopped_at = pickle.dumps(Lost.stopped(effect, user_line(), at)).hex().encode()
    os._exit(1)


def _own_file_positions(writable_too: bool) -> None:
    """A fork shares the position and the locks of each open file with the parent."""
    import fcntl  # not on Windows

    for descriptor in open_descriptors():
        access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        if not stat.S_ISREG(os.fstat(descriptor).st_mode) or not (access == os.O_RDONLY or writable_too):
            continue
        try:
            own = os.open(f"/proc/self/fd/{descriptor}", access)
            os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        except OSError:  # it cannot be opened again, so it must not be used at all
            own = os.eventfd(0)
        os.dup2(own, descriptor)
        os.close(own)
