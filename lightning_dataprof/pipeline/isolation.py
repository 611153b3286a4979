"""Runs user code where it cannot change the run, hang it or kill it: in forked children."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import math
import mmap
import multiprocessing
import os
import pickle
import select
import signal
import stat
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch

from .objects import preserved

FORK_IS_SAFE = sys.platform == "linux"  # macOS has fork, but its system libraries do not survive one
Item = TypeVar("Item")
Result = TypeVar("Result")
_AT, _STOP, _KILLABLE = range(3)
_WAIT_SECONDS, _GRACE_SECONDS = 0.2, 10.0
_stragglers: list[tuple[_Child, threading.Timer]] = []
_progress: memoryview | None = None  # set in a child only


@dataclass(frozen=True)
class Lost:
    """An item that gave no result, because its child died or did not answer in time."""

    died: str  # how, or "" if it was still at work
    seconds: float
    at: int | None  # the last value given to `heartbeat`


@dataclass(frozen=True)
class _Raised:
    error: BaseException


def can_fork() -> bool:

    return FORK_IS_SAFE and not multiprocessing.current_process().daemon


def in_child() -> bool:
    return _progress is not None


def heartbeat(index: int) -> None:
    """Tell the parent which sample is next, or end here if it wants no more."""
    if _progress is not None:
        if _progress[_STOP]:
            os._exit(0)
        _progress[_AT] = index


@contextlib.contextmanager
def killable() -> Iterator[None]:
    """No dataset code runs in here, so the child need not be given time to finish."""
    if _progress is not None:
        _progress[_KILLABLE] = True
    try:
        yield
    finally:
        if _progress is not None:
            _progress[_KILLABLE] = False


def kill_stragglers() -> None:
    while _stragglers:
        with contextlib.suppress(IndexError):  # its timer was quicker
            child, timer = _stragglers.pop()
            timer.cancel()
            child.kill()


def portable(error: BaseException) -> BaseException:
    """A copy of the exception that can cross to another process, with its traceback as a note."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    if error.__traceback__:
        copy.add_note("Raised at:\n" + "".join(traceback.format_tb(error.__traceback__)[-12:]).rstrip())
    return copy


def isolated_map(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    *,
    uses: Any,
    workers: int = 1,
    fork: bool = True,
    deadline: float = math.inf,
    patience: float = 60.0,
) -> Generator[tuple[Item, Result | Lost]]:
    """Yield each item with its result, in order, until `deadline` (on `time.monotonic`).

    A child that dies, or is silent for `patience` seconds, loses that one item. Without fork the work is done here,
    and the state of the objects in `uses` is put back afterwards.
    """
    if not (fork and can_fork()):
        with preserved(uses):
            for item in items:
                if time.monotonic() >= deadline:
                    return
                yield item, work(item)
        return
    workers = max(1, min(workers, len(items)))
    children: list[_Child] = []
    try:
        children.extend(_Child(work, items[start::workers]) for start in range(min(workers, len(items))))
        for position, item in enumerate(items):
            slot = position % workers
            result = children[slot].receive(deadline, patience)
            if isinstance(result, _Raised):
                raise result.error
            yield item, result
            if time.monotonic() >= deadline:
                return
            if isinstance(result, Lost) and position + workers < len(items):
                children[slot].kill()
                children[slot] = _Child(work, items[position + workers :: workers])
    finally:
        for child in children:
            child.ask_to_stop()
        until = time.monotonic() + _WAIT_SECONDS
        for child in children:
            child.end(until)


def isolated(work: Callable[[], Result], **options: Any) -> Result | Lost:
    with contextlib.closing(isolated_map(lambda _: work(), [None], **options)) as results:
        return next(results, (None, Lost("", 0.0, None)))[1]


class _Child:
    def __init__(self, work: Callable[[Any], Any], items: Sequence[Any]) -> None:
        context = multiprocessing.get_context("fork")
        self.results, sender = context.Pipe(duplex=False)
        self.progress = memoryview(mmap.mmap(-1, 24)).cast("q")
        self.progress[_AT] = -1
        self.process = context.Process(target=_serve, args=(work, items, sender, self.progress), daemon=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # fork beside threads: a stuck child is killed
            self.process.start()
        sender.close()
        self.hangs = False
        self.ready = select.poll()
        self.ready.register(self.results, select.POLLIN)

    def receive(self, deadline: float, patience: float) -> Any:
        since, at = time.monotonic(), self.progress[_AT]
        while not self.ready.poll(1000 * min(0.25, max(0.0, deadline - time.monotonic()))):
            now = time.monotonic()
            if self.progress[_AT] != at:
                since, at = now, self.progress[_AT]
            if now >= deadline or now - since >= patience:
                self.hangs = now - since >= patience
                return Lost("", now - since, at if at >= 0 else None)
        try:
            return pickle.loads(self.results.recv_bytes())
        except (EOFError, OSError):
            self.kill()
            code, at = self.process.exitcode or 0, self.progress[_AT]
            how = f"signal {signal.strsignal(-code)}" if code < 0 else f"exit status {code}"
            return Lost(how, time.monotonic() - since, at if at >= 0 else None)

    def ask_to_stop(self) -> None:
        """Killed inside `__getitem__`, a child could leave a lock held or a cache file half written."""
        self.progress[_STOP] = True
        self.results.close()

    def end(self, until: float) -> None:
        while self.process.is_alive() and not (self.hangs or self.progress[_KILLABLE]):
            if time.monotonic() > until:  # it finishes its sample beside the run
                timer = threading.Timer(_GRACE_SECONDS, kill_stragglers)
                timer.daemon = True
                _stragglers.append((self, timer))
                return timer.start()
            time.sleep(0.002)
        self.kill()

    def kill(self) -> None:
        self.process.kill()
        self.process.join()
        self.results.close()


def _serve(work: Callable[[Any], Any], items: Sequence[Any], sender: Connection, progress: memoryview) -> None:
    global _progress
    _progress = progress
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    faulthandler.disable()
    _stragglers.clear()
    gc.freeze()  # else a collection copies every page, and may finalize the parent's objects
    torch.set_num_threads(1)  # OpenMP's threads did not come along
    warnings.simplefilter("ignore")
    _unshare_descriptors(keep=sender.fileno())
    for item in items:
        try:
            message = pickle.dumps(work(item))  # not the Connection's pickler, which puts tensors in /dev/shm
        except Exception as error:
            message = pickle.dumps(_Raised(portable(error)))
        try:
            sender.send_bytes(message)
        except OSError:  # the parent has what it needs, or has gone
            break
        if progress[_STOP]:
            break
    os._exit(0)  # without flushing buffers that belong to the parent


def _unshare_descriptors(keep: int) -> None:
    """Give files their own position and cut pipes and sockets, so that nothing is read away from the parent."""
    import fcntl  # not on Windows

    null = os.open(os.devnull, os.O_RDWR)
    sys.stdout = sys.stderr = open(null, "w", closefd=False)  # noqa: SIM115
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            mode, flags = os.fstat(descriptor).st_mode, fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if descriptor != keep and (descriptor in (1, 2) or stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode)):
                os.dup2(null, descriptor)
            elif stat.S_ISREG(mode) and flags & os.O_ACCMODE != os.O_WRONLY:
                own = os.open(f"/proc/self/fd/{descriptor}", flags & (os.O_ACCMODE | os.O_APPEND))
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, descriptor)
                os.close(own)
