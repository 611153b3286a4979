"""Under the default checks, a run with side effects has just the effects that it has without the callback."""

import collections
import itertools
import logging
import multiprocessing
import os
import sqlite3
import tempfile
from contextlib import chdir, closing
from pathlib import Path
from unittest import mock

import h5py
import lightning as L
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from kit import Model, Pairs, alarms, profiler, same_weights, seed_all, tensors, trainer
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from lightning_dataprof import DataProfMixin
from lightning_dataprof.observe import child

X = tensors(20)


def append(name, text):
    with open(name, "a") as file:
        print(text, file=file)


class Effects:
    """Each method is a side effect that a read may have. What it returns goes into the sample."""

    def __init__(self):
        self.counter, self.tensor = multiprocessing.Value("i", 0), torch.zeros(20).share_memory_()
        self.mapped, self.queue = np.memmap("mapped", "f4", "w+", shape=20), multiprocessing.SimpleQueue()
        self.kept, self.visits, self.cycle = {}, np.zeros(20), itertools.cycle(range(7))
        self.buffer, self.generator = collections.deque(range(200)), np.random.default_rng(0)
        self.file, self.hdf5 = open("open.log", "w", buffering=1), h5py.File("cache.h5", "w")  # noqa: SIM115
        with closing(sqlite3.connect("reads.db")) as database:
            database.execute("create table reads(i)")
        Path("inbox").mkdir()
        for number in range(200):
            self.queue.put(number)
        for number in range(20):
            Path("inbox", str(number)).touch()

    def shared_counter(self, i):
        with self.counter.get_lock():
            self.counter.value += 1
            return self.counter.value

    def shared_tensor(self, i):
        return float(self.tensor[i].add_(1))

    def memory_map(self, i):
        self.mapped[i] = self.mapped[i] or np.random.rand()
        return float(self.mapped[i])

    def takes_from_a_queue(self, i):
        return self.queue.get()

    def cache_in_memory(self, i):
        return self.kept.setdefault(i, np.random.rand())

    def counts_visits(self, i):
        self.visits[i] += 1
        return self.visits[i] + next(self.cycle) + self.buffer.popleft() + self.generator.random()

    def cache_on_disk(self, i):
        if not Path(f"{i}.pt").exists():
            torch.save(torch.rand(()).item(), f"{i}.pt")
        return torch.load(f"{i}.pt")

    def cache_in_hdf5(self, i):
        if str(i) not in self.hdf5:
            self.hdf5[str(i)] = np.random.rand()
            self.hdf5.flush()
        return self.hdf5[str(i)][()]

    def appends_to_a_file(self, i):
        append("reads.log", i)

    def writes_to_an_open_file(self, i):
        logging.StreamHandler(self.file).emit(logging.makeLogRecord({"msg": str(i)}))

    def writes_to_sqlite(self, i):
        with closing(sqlite3.connect("reads.db")) as database, database:
            database.execute("insert into reads values (?)", [i])

    def moves_a_file(self, i):
        if i % 5 == 4 and Path("inbox", str(i)).exists():
            os.rename(f"inbox/{i}", f"done{i}")

    def state(self):
        cache = {key: value[()] for key, value in self.hdf5.items()}
        self.file.close(), self.hdf5.close()
        files = {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".h5"}
        files = {name: contents for name, contents in files.items() if not name.startswith("dataprof")}
        memory = (self.counter.value, self.tensor.tolist(), self.queue.get(), self.kept, self.visits.tolist())
        return files, cache, memory, len(self.buffer)


EFFECTS = [name for name in vars(Effects) if not name.startswith("_") and name != "state"]


class Rows(Dataset):
    def __init__(self, effects, names):
        self.effects, self.names = effects, names

    def __len__(self):
        return len(X)

    def __getitem__(self, i):
        return X[i] + 0.001 * sum(getattr(self.effects, name)(i) or 0 for name in self.names), i % 3


class Streamed(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[i] for i in range(len(X)))


class Rotating(Sampler):
    start = 0

    def __iter__(self):
        self.start += 3
        append("sampler.log", self.start)
        return ((self.start + i) % len(X) for i in range(len(X)))

    def __len__(self):
        return len(X)


class Module(L.LightningDataModule):
    def __init__(self, rows, reading, workers, calls):
        super().__init__()
        self.rows, self.reading, self.workers, self.calls = rows, reading, workers, calls

    def train_dataloader(self):
        self.calls.append(("train", self.trainer and self.trainer.current_epoch, torch.rand(()).item()))
        if self.reading == "stream":
            return DataLoader(Streamed(self.rows), 8, num_workers=self.workers)
        order = {"sampler": Rotating()} if self.reading == "own sampler" else {"shuffle": True}
        return DataLoader(self.rows, 8, num_workers=self.workers, **order)

    def val_dataloader(self):
        self.calls.append(("val", self.trainer and self.trainer.current_epoch, torch.rand(()).item()))
        return DataLoader(Pairs(tensors(8, seed=1)), 8)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.calls.append("transfer")
        return batch


class Mixed(DataProfMixin, Module):
    pass


class Logging(Model):
    def training_step(self, batch, batch_idx):
        append("steps.log", len(batch[0]))
        return super().training_step(batch, batch_idx)


def outcome(way, names, reading, workers, model, options):
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder, chdir(folder):
        seed_all()
        effects, calls, model = Effects(), [], model()
        data = (Mixed if way == "mixin" else Module)(Rows(effects, names), reading, workers, calls)
        callback = profiler()
        trainer(*[callback] * (way == "callback"), max_epochs=2, **options).fit(model, datamodule=data)
        report = data.report if way == "mixin" else callback.report
        assert not alarms(report) and not [gap for gap in report.not_checked if "failed with" in gap]
        return model, calls, effects.state()


def every_effect_once(test):
    for name, sealed in itertools.product(EFFECTS, [True, False]):
        test = example([name], "shuffled", 0, Model, "callback", sealed, {})(test)
    return test


@settings(max_examples=25)
@every_effect_once
@given(
    names=st.lists(st.sampled_from(EFFECTS), max_size=3, unique=True),
    reading=st.sampled_from(["shuffled", "own sampler", "stream"]),
    workers=st.sampled_from([0, 0, 1]),
    model=st.sampled_from([Model, Logging]),
    way=st.sampled_from(["callback", "callback", "mixin"]),
    sealed=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "num_sanity_val_steps": st.sampled_from([0, 2]),
            "check_val_every_n_epoch": st.sampled_from([1, 2, 3]),
            "reload_dataloaders_every_n_epochs": st.sampled_from([0, 1]),
        }
    ),
)
def test_same_files_memory_hook_calls_and_weights(names, reading, workers, model, way, sealed, options):
    names = [name for name in names if not (workers and name == "cache_in_hdf5")]  # which no worker can share
    if workers:  # on a reload Lightning starts them twice, and how far the first ones get is chance
        options = options | {"reload_dataloaders_every_n_epochs": 0}
    plain = outcome("plain", names, reading, workers, model, options)
    with mock.patch.object(child, "_seal_holds", child._seal_holds if sealed else lambda: False):
        watched = outcome(way, names, reading, workers, model, options)
    assert watched[1:] == plain[1:] and same_weights(watched[0], plain[0])


def test_predictions_are_written_once():
    class Writing(Model):
        def predict_step(self, batch, batch_idx):
            for row in self.net(batch[0]):
                append("predictions", row.tolist())

    trainer(callback := profiler()).predict(Writing(), DataLoader(Pairs(X), 8))
    assert len(Path("predictions").read_text().splitlines()) == len(X)
    assert any("the last predict batch" in gap and "writes to a file" in gap for gap in callback.report.not_checked)


@pytest.mark.parametrize("where", ["method", "global"])
def test_compiled_code_is_compiled_as_often(where):
    graphs = []
    compiled = torch.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
    loss = compiled(lambda out, y: torch.nn.functional.cross_entropy(out, y))

    class Compiling(Model):
        forward = compiled(lambda self, x: self.net(x)) if where == "method" else lambda self, x: self.net(x)

        def training_step(self, batch, batch_idx):
            return (loss if where == "global" else self.loss)(self(batch[0]), batch[1])

    counts = []
    for callbacks in ([], [profiler()]):
        torch.compiler.reset(), graphs.clear()
        trainer(*callbacks).fit(Compiling(), DataLoader(Pairs(X[:16]), 8))
        counts.append(len(graphs))
    assert counts == [1, 1]
