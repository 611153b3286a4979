"""What is asked for by name reads the data, and still neither spoils a cache nor uses anything up."""

import contextlib
import functools
import gc
import http.client
import http.server
import multiprocessing
import os
import queue
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from kit import Made, Model, Pairs, alarms, fit, profiler, tensors, trainer
from torch.utils.data import DataLoader, IterableDataset
from torchvision import transforms as T

from lightning_dataprof import AutoNormalize, DataProfError, Stats, check, compute_stats, tune_loader
from lightning_dataprof.observe import file_guard

X = tensors()
MEAN = pytest.approx(X.double().mean((0, 2, 3)).tolist(), abs=1e-6)


def cached(make, name="cache"):
    """Keeps what `make` gives in a file for each index."""
    Path(name).mkdir()

    def read(i):
        if not (path := Path(name, f"{i}.pt")).exists():
            torch.save(make(i), draft := f"{path}.{os.getpid()}")
            os.replace(draft, path)
        return torch.load(path)

    return read


def cache_contents(name="cache"):
    return {int(path.stem): torch.load(path) for path in Path(name).iterdir()}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_cache_before_autonormalize_is_filled_as_in_an_epoch(either_platform, workers):
    step, decoded = AutoNormalize(), cached(lambda i: X[i].clone())
    report = fit(Made(lambda i: (step(decoded(i)), i % 3)), num_workers=workers)
    assert report.stats["default"].mean == MEAN and not alarms(report)
    assert all(torch.equal(x, X[i]) for i, x in cache_contents().items()) and len(cache_contents()) == 48


@pytest.mark.parametrize("ask", [lambda data: compute_stats(data), check], ids=["compute_stats", "check"])
def test_a_cache_after_a_random_step_gets_it_with_the_step_on(either_platform, ask):
    crop = T.RandomCrop(8)
    ask(Made(cached(lambda i: crop(X[i]).clone())))
    assert [x.shape for x in cache_contents().values()] == [(3, 8, 8)] * 48


@pytest.mark.parametrize("first", [None, compute_stats, lambda data: tune_loader(DataLoader(data, 8), max_workers=0)])
@pytest.mark.parametrize("writes_first", [False, True])
def test_a_cache_after_autonormalize_gets_no_raw_sample(either_platform, first, writes_first):
    step = AutoNormalize()
    finished = cached(lambda i: step(X[i] + 100))
    data = Made(lambda i: (writes_first and Path("log").touch(), (finished(i), i % 3))[1])
    if first is not None:
        first(data)
    assert all(x.mean() < 5 for x in cache_contents().values())
    for path in Path("cache").iterdir():  # which would keep the samples from their AutoNormalize
        path.unlink()
    assert not fit(data).errors
    assert len(cache_contents()) == 48 and max(x.mean() for x in cache_contents().values()) < 5


def test_a_memory_map_after_autonormalize_gets_no_raw_sample(either_platform):
    class Mapped(Pairs):
        def __getitem__(self, i):
            if not self.cache[i].any():
                self.cache[i] = self.transform(self.inputs[i])
            return torch.tensor(self.cache[i]), 0

    data = Mapped(X + 100, AutoNormalize())
    data.cache = np.memmap("cache", "f4", "w+", shape=X.shape)
    compute_stats(data), tune_loader(DataLoader(data, 8), max_workers=1)
    assert not data.cache.any() and not fit(data).errors and abs(data.cache.mean()) < 1e-3


def test_an_open_hdf5_cache_stays_sound(either_platform):
    class Cached(Pairs):
        def __getitem__(self, i):
            if str(i) not in self.file:
                self.file[str(i)] = self.inputs[i].numpy()
                self.file.flush()
            return self.transform(torch.from_numpy(self.file[str(i)][:])), 0

        def __del__(self):
            self.file.close()

    data = Cached(X, AutoNormalize())
    data.file = h5py.File("cache.h5", "a")
    assert check(DataLoader(data, 8)).read == {"train": (48, 48)} and data.transform.stats.mean == MEAN
    gc.collect()
    assert not fit(data).errors
    data.file.close()
    with h5py.File("cache.h5") as file:
        assert all(np.array_equal(file[str(i)][:], X[i]) for i in range(48))


def test_a_bare_except_meets_nothing_of_ours(either_platform):
    step, aside = AutoNormalize(), Path("aside")

    def read(i):
        try:
            return step(X[i]), 0
        except:  # noqa: E722
            aside.touch()
            return read((i + 1) % 48)

    assert fit(Made(read)).stats["default"].mean == MEAN and not aside.exists()
    with pytest.raises(DataProfError, match="has no statistics"):
        trainer(profiler(fail_on="never")).test(Model(), DataLoader(Made(read), 8))
    assert not aside.exists()


def test_a_cache_file_is_not_cut_off_when_the_budget_ends():
    def slow(i):
        with open(f"{i}.raw", "wb", buffering=0) as file:
            for _ in range(4):
                file.write(time.sleep(0.1) or b"x")
        return X[i]

    check(DataLoader(Made(slow), 2, num_workers=2), budget=1)
    assert {path.read_bytes() for path in Path().glob("*.raw")} == {b"xxxx"}


class Inbox(IterableDataset):
    def __init__(self):
        self.step = AutoNormalize()
        Path("inbox").mkdir()
        for i in range(16):
            torch.save(X[i].clone(), f"inbox/{i}")

    def __iter__(self):
        for path in sorted(Path("inbox").iterdir()):
            x = torch.load(path)
            path.unlink()
            yield self.step(x), 0


def test_a_stream_that_deletes_its_files_is_refused(either_platform):
    stream = Inbox()
    assert "moves or deletes a file" in str(fit(stream, shuffle=False).errors[0])
    with pytest.raises(DataProfError, match="could use the data up"):
        compute_stats(stream)
    assert any(
        "moves or deletes" in gap
        for gap in check(DataLoader(stream, 8)).not_checked + list(map(str, check(stream).errors))
    )
    assert len(list(Path("inbox").iterdir())) == 16


@pytest.mark.parametrize("kind", [multiprocessing.Queue, queue.Queue])
def test_a_dataset_on_a_queue_loses_nothing(either_platform, kind):
    rollouts = kind()
    for i in range(48):
        rollouts.put(i)
    data = Made(lambda _: (X[rollouts.get(timeout=5)], 0))
    assert not check(DataLoader(data, 8)).errors
    with contextlib.suppress(DataProfError):
        compute_stats(data)
    assert [rollouts.get(timeout=5) for _ in range(48)] == list(range(48))


def test_a_thread_pool_is_used_where_it_lives():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        data = Made(lambda i: (pool.submit(X.__getitem__, i).result(), i % 3))
        report = check(DataLoader(data, 8, shuffle=True), Model())
        assert report.read == {"train": (48, 48)} and report.findings == [] and report.not_checked == []
        assert compute_stats(data).mean == MEAN


def test_a_kept_connection_is_not_cut():
    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self):
            body = X[int(self.path[1:])].numpy().tobytes()
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    def read(i):
        try:
            connection.request("GET", f"/{i}")
            return torch.frombuffer(bytearray(connection.getresponse().read()), dtype=torch.float32).view(3, 16, 16)
        except Exception:
            return torch.zeros(3, 16, 16)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with contextlib.closing(connection := http.client.HTTPConnection(*server.server_address)):
            connection.connect()
            assert compute_stats(Made(read)).mean == MEAN
        server.shutdown()


def test_without_a_seal_the_datasets_own_state_is_left_alone(without_seal):
    class Counting(Pairs):
        def __getitem__(self, i):
            self.visits[i] += 1
            self.order.append(i)
            return super().__getitem__(i)

    data = Counting(X.clone(), T.Normalize(0.5, 0.5, inplace=True))
    data.visits, data.order = np.zeros(48), []
    assert check(data).read == {"train": (48, 48)} and compute_stats(data).samples == 48
    assert not data.visits.any() and not data.order and torch.equal(data.inputs, X)


@pytest.mark.parametrize(
    "ask", [compute_stats, check, fit, lambda data: tune_loader(DataLoader(data, 8), max_workers=0)]
)
@pytest.mark.parametrize("kind", ["manager", "shared tensor", "sqlite", "lru_cache"])
def test_no_other_kind_of_cache_gets_a_raw_sample(either_platform, kind, ask):
    step, shared = AutoNormalize(), torch.zeros(48).share_memory_()

    def finished(i):
        return step(X[i] + 100).mean().item()

    def in_sqlite(i):
        with contextlib.closing(sqlite3.connect("cache.db")) as database, database:
            database.execute("create table if not exists kept(i primary key, x)")
            if not database.execute("select x from kept where i = ?", [i]).fetchall():
                database.execute("insert into kept values (?, ?)", [i, finished(i)])
            return database.execute("select x from kept where i = ?", [i]).fetchone()[0]

    with multiprocessing.get_context("fork").Manager() as manager:
        kept = manager.dict()
        read = {
            "manager": lambda i: kept[i] if i in kept else kept.setdefault(i, finished(i)),
            "shared tensor": lambda i: shared[i].item() or shared[i].fill_(finished(i)).item(),
            "sqlite": in_sqlite,
            "lru_cache": functools.lru_cache(finished),
        }[kind]
        ask(Made(lambda i: (X[i] + read(i), i % 3)))
        step.stats = Stats([100.5] * 3, [0.2] * 3)
        assert max(map(read, range(48))) < 5


@pytest.mark.parametrize("how", ["sqlite", "command"])
def test_other_ways_of_deleting_are_refused_too(either_platform, how):
    database = sqlite3.connect("jobs.db", isolation_level=None)
    database.executescript("create table jobs(i); insert into jobs values (0)")
    Path("0").touch()
    delete = {"sqlite": lambda i: database.execute("delete from jobs"), "command": lambda i: os.system(f"rm -f {i}")}
    report = check(DataLoader(Made(lambda i: (delete[how](i), X[i])[1]), 8))
    assert not alarms(report) and any("could use the data up" in gap for gap in report.not_checked)
    assert Path("0").exists() and database.execute("delete from jobs").rowcount == 1


def test_files_can_be_opened_while_python_exits(without_seal, monkeypatch):
    compute_stats(Made(lambda i: X[i]))
    with monkeypatch.context() as exiting:
        exiting.setattr(file_guard, "_guard", None)
        Path("last words").write_text("kept")
    assert Path("last words").read_text() == "kept"
