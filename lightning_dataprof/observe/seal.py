"""Seals a forked child, so that nothing it does can reach outside it. Linux only, through libseccomp.

Two things could carry a change out. System calls: the kernel lets through only those listed here, and stops any other
before it takes effect. Shared memory: the child is given a private copy.
"""

from __future__ import annotations

import contextlib
import ctypes
import enum
import errno
import functools
import mmap
import os
import signal
import sqlite3
import stat
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch


class Effect(enum.Enum):
    """What code was about to do when it was stopped."""

    WRITES = "writes to a file"
    MOVES = "moves or deletes a file"
    TAKES = "takes from a pipe or a queue"
    CONNECTS = "uses a connection"
    STARTS = "starts a process"
    OTHER = "asks the system for more than reading needs"


# Names that an architecture lacks are skipped.
_HARMLESS = """
    read readv pread64 preadv preadv2 lseek _llseek close close_range dup getdents getdents64 readlink readlinkat
    stat fstat lstat newfstatat statx statfs fstatfs access faccessat faccessat2 getxattr lgetxattr fgetxattr
    getcwd chdir fchdir umask fadvise64 readahead
    brk munmap mremap mprotect madvise mincore mlock munlock mbind get_mempolicy set_mempolicy membarrier
    futex set_robust_list set_tid_address rseq arch_prctl prctl sched_yield sched_getaffinity sched_getparam
    sched_getscheduler sched_get_priority_max sched_get_priority_min getpriority getcpu
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall alarm setitimer getitimer pause
    nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday time times poll ppoll select pselect6
    getpid getppid gettid getuid geteuid getgid getegid getgroups getpgrp getrlimit getrusage getrandom uname sysinfo
    exit exit_group
""".split()  # noqa: SIM905
_READS = ("read", "readv", "dup", "fcntl")
_WRITES = ("write", "writev")
_EFFECTS = {
    Effect.WRITES: "open openat creat mkdir mkdirat link linkat symlink symlinkat write writev pwrite64 pwritev "
    "pwritev2 ftruncate fallocate fsync fdatasync msync flock mmap chmod fchmod fchmodat utimensat sendfile",
    Effect.MOVES: "rename renameat renameat2 unlink unlinkat rmdir truncate",
    Effect.TAKES: "read readv recvfrom recvmsg accept accept4 mq_timedreceive",
    Effect.CONNECTS: "socket socketpair connect sendto sendmsg getsockopt setsockopt getpeername getsockname",
    Effect.STARTS: "fork vfork clone execve pipe pipe2",
}
_ALLOW, _TRAP, _FAIL_WITH = 0x7FFF0000, 0x00030000, 0x00050000  # actions, from seccomp.h
_MASKED_EQUAL = 7  # a comparison, from seccomp.h
_INT_BITS = 0xFFFFFFFF  # the upper half of an int argument is undefined
_CLONE_THREAD, _SA_SIGINFO, _PR_SET_PDEATHSIG, _MAP_FIXED, _MAP_NORESERVE = 0x10000, 4, 1, 0x10, 0x4000
_LARGEST_COPIED_MAPPING = 64 * 2**20  # bytes; only one that has no file to map again is copied


class _Condition(ctypes.Structure):  # struct scmp_arg_cmp
    _fields_ = (("argument", ctypes.c_uint), ("how", ctypes.c_int), ("a", ctypes.c_uint64), ("b", ctypes.c_uint64))


class _SignalInfo(ctypes.Structure):  # siginfo_t, as it is filled in for SIGSYS
    _fields_ = (("head", ctypes.c_int * 3), ("address", ctypes.c_void_p), ("call", ctypes.c_int))


_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_SignalInfo), ctypes.c_void_p)


class _SignalAction(ctypes.Structure):  # struct sigaction
    _fields_ = (("handler", _Handler), ("mask", ctypes.c_char * 128), ("flags", ctypes.c_int), ("_", ctypes.c_void_p))


_kept_alive: list[object] = []


@functools.cache
def libseccomp() -> ctypes.CDLL:
    """Raises OSError if the system lacks it."""
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    return library


@functools.cache
def _libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    library.mmap.restype = ctypes.c_void_p
    library.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
    return library


def _number(call: str) -> int:
    return int(libseccomp().seccomp_syscall_resolve_name(call.encode()))


def seal(outlet: int, own_memory: int, on_effect: Callable[[Effect], NoReturn]) -> None:
    """Seal this process for good. It must be a fresh child, with one thread.

    Args:
        outlet: The one descriptor that it may write to.
        own_memory: The address of the one shared mapping that stays shared.
        on_effect: Called in place of a forbidden system call. It must end the process.
    """
    sys.dont_write_bytecode = True
    _libc().prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    make_shared_memory_private(own_memory)
    channels = _cut_channels(outlet)
    _spare_needless_writes()
    sys.addaudithook(functools.partial(_stop_at_named_pipe, on_effect))
    _handle_forbidden_calls(on_effect)
    _load_filter(_ALLOW, [_Rule(_TRAP, call, (_is(0, channel),)) for call in _READS for channel in channels])
    _load_filter(_TRAP, _allowed(outlet))


class _Rule(NamedTuple):
    action: int
    call: str
    conditions: tuple[_Condition, ...] = ()


def _is(argument: int, value: int) -> _Condition:
    return _Condition(argument, _MASKED_EQUAL, _INT_BITS, value)


def _has(argument: int, bits: int) -> _Condition:
    return _Condition(argument, _MASKED_EQUAL, bits, bits)


def _lacks(argument: int, bits: int) -> _Condition:
    return _Condition(argument, _MASKED_EQUAL, bits, 0)


def _allowed(outlet: int) -> list[_Rule]:
    import fcntl  # these two are not on Windows
    import termios

    changing = os.O_WRONLY | os.O_CREAT | os.O_TRUNC  # O_RDWR changes nothing until something is written
    queries = (termios.TCGETS, termios.TIOCGWINSZ, termios.FIOCLEX, termios.FIONCLEX)
    commands = (fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC)
    conditional: list[tuple[str, _Condition]] = [
        ("open", _lacks(1, changing)),
        ("openat", _lacks(2, changing)),
        *((call, _is(0, descriptor)) for call in _WRITES for descriptor in (1, 2, outlet)),
        ("mmap", _lacks(3, mmap.MAP_SHARED)),
        ("mmap", _has(3, mmap.MAP_ANONYMOUS)),
        ("mmap", _lacks(2, mmap.PROT_WRITE)),
        ("clone", _has(0, _CLONE_THREAD)),
        ("flock", _lacks(1, fcntl.LOCK_EX)),  # the locks that readers take, as HDF5 and SQLite do
        *(("fcntl", _is(1, command)) for command in (*commands, fcntl.F_GETLK, fcntl.F_SETLK)),
        *(("ioctl", _is(1, query)) for query in queries),
        *((call, _is(0, os.getpid())) for call in ("kill", "tgkill")),
        *((call, _is(0, 0)) for call in ("prlimit64", "sched_setaffinity")),  # 0 means this process
    ]
    return [
        *(_Rule(_ALLOW, call) for call in _HARMLESS),
        *(_Rule(_ALLOW, call, (condition,)) for call, condition in conditional),
        # A filter cannot see the arguments of these. Callers fall back on clone and openat.
        *(_Rule(_FAIL_WITH | errno.ENOSYS, call) for call in ("clone3", "openat2")),
    ]


def _load_filter(default: int, rules: Iterable[_Rule]) -> None:
    library = libseccomp()
    context = ctypes.c_void_p(library.seccomp_init(default))
    for action, call, conditions in rules:
        if (number := _number(call)) >= 0:
            array = (_Condition * len(conditions))(*conditions)
            _succeeds(library.seccomp_rule_add_array(context, action, number, len(conditions), array))
    _succeeds(library.seccomp_load(context))


def _succeeds(status: int) -> None:
    if status:
        raise OSError(-status, f"libseccomp: {os.strerror(-status)}")


def _handle_forbidden_calls(on_effect: Callable[[Effect], NoReturn]) -> None:
    """Python's own signal handlers run too late: the caller would first see its call fail, and act on that."""
    effects = {_number(call): effect for effect, calls in _EFFECTS.items() for call in calls.split()}

    def handle(_: int, info: Any, __: int) -> None:
        try:
            on_effect(effects.get(info.contents.call, Effect.OTHER))
        finally:
            os._exit(1)

    action = _SignalAction(_Handler(handle), b"", _SA_SIGINFO, None)
    _kept_alive.append(action)
    if _libc().sigaction(int(signal.SIGSYS), ctypes.byref(action), None):
        raise OSError(ctypes.get_errno(), "sigaction failed")


def _stop_at_named_pipe(on_effect: Callable[[Effect], NoReturn], event: str, arguments: tuple[Any, ...]) -> None:
    """To a filter, opening one looks like opening a file."""
    if event == "open" and not isinstance(arguments[0], int):
        with contextlib.suppress(OSError, ValueError):
            if stat.S_ISFIFO(os.stat(arguments[0]).st_mode):
                on_effect(Effect.TAKES)


def _cut_channels(outlet: int) -> list[int]:
    """Point inherited pipes, sockets and devices at /dev/null, and return their descriptors."""
    channels = []
    for descriptor in open_descriptors():
        kind = stat.S_IFMT(os.fstat(descriptor).st_mode)
        stateless = kind in (stat.S_IFREG, stat.S_IFDIR) or _target(descriptor) in ("/dev/urandom", os.devnull)
        if not stateless and descriptor != outlet:
            channels.append(descriptor)
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in channels:
        os.dup2(null, descriptor)
    return channels


def open_descriptors() -> list[int]:
    listed = map(int, os.listdir("/proc/self/fd"))
    return [descriptor for descriptor in listed if os.path.lexists(f"/proc/self/fd/{descriptor}")]


def _target(descriptor: int) -> str:
    return os.readlink(f"/proc/self/fd/{descriptor}")


def make_shared_memory_private(own_memory: int) -> None:
    """Counters, locks, memory maps and shared tensors go on working, on a copy."""
    descriptors = {(_target(number), os.fstat(number).st_ino): number for number in open_descriptors()}
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        if " rw-s " not in line and " rwxs " not in line:
            continue
        span, _, offset, _, inode, *name = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in span.split("-"))
        if start != own_memory:
            _remap(start, end - start, "".join(name), descriptors.get(("".join(name), int(inode))), int(offset, 16))


def _remap(start: int, size: int, name: str, descriptor: int | None, offset: int) -> None:
    def map_over(flags: int, source: int, at: int) -> bool:
        flags |= mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
        return bool(_libc().mmap(start, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, source, at) == start)

    is_device = name.startswith("/dev/") and not name.startswith(("/dev/shm/", "/dev/zero"))
    if not is_device:
        if descriptor is None and os.path.isfile(name):
            descriptor = os.open(name, os.O_RDONLY)
        if descriptor is not None and map_over(0, descriptor, offset):  # the kernel copies each page that is written
            return
        if size <= _LARGEST_COPIED_MAPPING:
            with contextlib.suppress(OSError), open("/proc/self/mem", "rb", buffering=0) as memory:
                contents = os.pread(memory.fileno(), size, start)  # a plain read past the file's end would crash
                if map_over(mmap.MAP_ANONYMOUS, -1, 0):
                    ctypes.memmove(start, contents, len(contents))
                    return
    if _libc().mprotect(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.PROT_READ):
        raise OSError(ctypes.get_errno(), f"cannot protect {name}")
    if not is_device:
        _protected.append(name)


_protected: list[str] = []


def has_protected_memory() -> bool:
    """Whether some shared memory could only be made read-only, so that a crash may be a write to it."""
    return bool(_protected)


def _spare_needless_writes() -> None:
    """Two libraries ask for more than their caller needs, which would stop code that only reads."""
    connect: Any = sqlite3.connect

    def connect_without_creating(database: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(database, (str, os.PathLike)) and os.path.isfile(database):
            return connect(f"{Path(database).absolute().as_uri()}?mode=rw", *args, **kwargs | {"uri": True})
        return connect(database, *args, **kwargs)

    for module in (sqlite3, sqlite3.dbapi2):
        vars(module)["connect"] = connect_without_creating
    # In what it takes for a worker, default_collate stacks into shared memory.
    storage: Any = torch.UntypedStorage
    storage._new_shared = lambda size, device="cpu": storage(size)


def waits_on_a_lock(pid: int) -> bool:
    """Whether every thread of a child is waiting for another. What it waits for has stayed in the parent."""
    try:
        calls = [(task / "syscall").read_text().split()[0] for task in Path(f"/proc/{pid}/task").iterdir()]
    except (OSError, IndexError):
        return False
    return all(call == str(_number("futex")) for call in calls)
