"""A sealed child is ended before it changes anything outside itself, and code that only reads is left alone."""

import contextlib
import fcntl
import logging
import multiprocessing
import os
import shutil
import socket
import sqlite3
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import shared_memory
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

from lightning_dataprof.observe import child
from lightning_dataprof.observe.child import Ending, Lost, can_seal, in_one_child
from lightning_dataprof.observe.seal import Effect

pytestmark = pytest.mark.skipif(not can_seal(), reason="this platform has no seal")


@pytest.fixture
def world():
    """Things outside the child, and `state()` to see whether any of them has changed."""
    np.save("a.npy", np.ones(4))
    Image.new("RGB", (8, 8)).save("a.jpg")
    os.mkfifo("fifo")
    with h5py.File("read.h5", "w") as file:
        file["x"] = [1]
    with contextlib.closing(sqlite3.connect("a.db")) as database:
        database.executescript("create table t(x); insert into t values (1)")
    with contextlib.ExitStack() as stack:
        world = SimpleNamespace(
            counter=multiprocessing.Value("i", 0),
            lock=multiprocessing.Lock(),
            queue=multiprocessing.SimpleQueue(),
            mapped=np.memmap("mapped", "f4", "w+", shape=4),
            tensor=torch.zeros(4).share_memory_(),
            block=shared_memory.SharedMemory(create=True, size=8),
            log=stack.enter_context(open("log", "w")),
            cache=stack.enter_context(h5py.File("cache.h5", "a")),
            database=stack.enter_context(contextlib.closing(sqlite3.connect("a.db"))),
            sockets=[stack.enter_context(end) for end in socket.socketpair()],
        )
        stack.callback(world.block.unlink)
        world.queue.put(1)
        world.sockets[0].send(b"x")

        def state():
            files = {path: path.is_file() and path.read_bytes() for path in Path().iterdir()}
            memory = (world.counter.value, world.tensor.tolist(), bytes(world.block.buf), repr(world.lock))
            return files, memory, world.queue.empty(), world.sockets[1].recv(9, socket.MSG_PEEK | socket.MSG_DONTWAIT)

        world.state = state
        yield world


def in_a_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def swallowing(work):
    try:
        work()
    except:  # noqa: E722
        return "caught"


EFFECTS = {
    "a new file": (Effect.WRITES, lambda w: np.save("b.npy", np.ones(4))),
    "a file written from C++": (Effect.WRITES, lambda w: torch.save(torch.ones(4), "b.pt")),
    "a file opened to append": (Effect.WRITES, lambda w: open("a.npy", "a")),  # noqa: SIM115
    "a file changed in place": (Effect.WRITES, lambda w: os.write(os.open("a.npy", os.O_RDWR), b"x")),
    "a file that is open already": (Effect.WRITES, lambda w: print("row", file=w.log, flush=True)),
    "a log": (Effect.WRITES, lambda w: logging.StreamHandler(w.log).emit(logging.makeLogRecord({}))),
    "an open HDF5 file": (Effect.WRITES, lambda w: (w.cache.create_dataset("x", data=[1]), w.cache.flush())),
    "a new memory map": (Effect.WRITES, lambda w: np.memmap("mapped", "f4", "r+").fill(1)),
    "a row in SQLite": (Effect.WRITES, lambda w: sqlite3.connect("a.db").executescript("delete from t")),
    "a row in open SQLite": (Effect.WRITES, lambda w: w.database.executescript("delete from t")),
    "a folder": (Effect.WRITES, lambda w: os.mkdir("new")),
    "a file lock": (Effect.WRITES, lambda w: fcntl.flock(os.open("a.npy", os.O_RDONLY), fcntl.LOCK_EX)),
    "from a thread": (Effect.WRITES, lambda w: in_a_thread(Path("b").touch)),
    "a move": (Effect.MOVES, lambda w: shutil.move("a.npy", "b.npy")),
    "under a bare except": (Effect.MOVES, lambda w: swallowing(lambda: os.remove("a.npy"))),
    "a queue": (Effect.TAKES, lambda w: w.queue.get()),
    "a socket": (Effect.TAKES, lambda w: w.sockets[1].recv(1)),
    "a named pipe": (Effect.TAKES, lambda w: Path("fifo").read_bytes()),
    "a message": (Effect.CONNECTS, lambda w: w.sockets[0].send(b"y")),
    "a new connection": (Effect.CONNECTS, lambda w: socket.socket()),
    "a process": (Effect.STARTS, lambda w: subprocess.run(["touch", "b"])),
    "a signal to the parent": (Effect.OTHER, lambda w: os.kill(os.getppid(), 0)),
}


@pytest.mark.parametrize("name", EFFECTS)
def test_an_effect_ends_the_child_first(name, world):
    before, (effect, work) = world.state(), EFFECTS[name]
    lost = in_one_child(lambda: work(world))
    assert (lost.ending, lost.effect) == (Ending.STOPPED, effect) and world.state() == before
    assert name == "from a thread" or "test_seal.py" in lost.detail


def count(world):
    with world.counter.get_lock():
        world.counter.value += 1
    return world.counter.value


HARMLESS = {
    "an array": (4, lambda w: np.load("a.npy").sum()),
    "a read-only memory map": (4, lambda w: np.load("a.npy", mmap_mode="r").sum()),
    "a picture": ((8, 8), lambda w: Image.open("a.jpg").convert("L").size),
    "HDF5": (1, lambda w: h5py.File("read.h5")["x"][0]),
    "SQLite, opened for each read": ([(1,)], lambda w: sqlite3.connect("a.db").execute("select * from t").fetchall()),
    "open SQLite": ([(1,)], lambda w: w.database.execute("select * from t").fetchall()),
    "printing": (None, lambda w: print("text", flush=True)),
    "threads of its own": (True, lambda w: in_a_thread(threading.get_ident) != threading.get_ident()),
    "a shared counter": (1, count),
    "a shared lock that is kept": (True, lambda w: w.lock.acquire()),
    "a memory map": (4, lambda w: w.mapped.fill(1) or float(w.mapped.sum())),
    "a shared tensor": (4, lambda w: w.tensor.add_(1).sum().item()),
    "a block of shared memory": (None, lambda w: w.block.buf.__setitem__(0, 1)),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_stays_inside_the_child_works(name, world):
    before, (expected, work) = world.state(), HARMLESS[name]
    assert in_one_child(lambda: work(world)) == expected and world.state() == before


def test_a_child_that_waits_for_the_parents_thread_is_stranded_not_hung():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        lost = in_one_child(lambda: pool.submit(int).result())
    assert isinstance(lost, Lost) and lost.ending is Ending.STRANDED


@pytest.mark.parametrize("refusal", ["libseccomp", "seal"])
def test_a_system_that_refuses_the_seal_is_a_platform_without_one(refusal, monkeypatch):
    def refuse(*_):
        raise OSError("not here")

    monkeypatch.setattr(child, refusal, refuse)
    assert not child._seal_holds.__wrapped__()
