"""Planted delays and sizes come back from the event file.

Time is read from a clock that only the planted delays move, so no result depends on the machine.
"""

import csv
import gc
import os
import time
import tracemalloc
import weakref
from pathlib import Path

import lightning as L
import numpy as np
import psutil
import pytest
import torch
from kit import Data, Made, Model, Pairs, fit, folder, profiler, series, tensors, trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.utils.data import DataLoader, IterableDataset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from lightning_dataprof import AutoNormalize, check, tune_loader
from lightning_dataprof.findings import Log
from lightning_dataprof.monitor import advice, forecast, tune
from lightning_dataprof.monitor.device import DeviceClock
from lightning_dataprof.monitor.meter import Meter, Totals
from lightning_dataprof.observe import machine
from lightning_dataprof.observe.loader import Loader
from lightning_dataprof.observe.scan import Scan
from lightning_dataprof.rules import judge

X = tensors(96)
BATCH_BYTES = 8 * (3 * 16 * 16 * 4 + 8)


class Clock:
    now = 0.0

    def spend(self, ms):
        self.now += ms / 1000


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    return clock


def planted(clock, shape="plain"):
    """Each batch takes 40 ms to load, 5 to move and 15 in its step; a callback takes 20 beside them."""

    def sample(i):
        return clock.spend(5) or (X[i], i % 3)

    class Stream(IterableDataset):
        def __iter__(self):
            return map(sample, range(96))

    class Slow(Model):
        def training_step(self, batch, batch_idx):
            return clock.spend(15) or super().training_step(batch, batch_idx)

        def predict_step(self, batch, batch_idx):
            return clock.spend(15)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return clock.spend(5) or batch

    class Fetching(Slow):
        def training_step(self, dataloader_iter):
            return clock.spend(5) or super().training_step(*next(dataloader_iter)[:2])

    class Beside(L.Callback):
        def on_train_batch_start(self, *_):
            clock.spend(20)

    model = Fetching() if shape == "dataloader_iter" else Slow()
    return model, DataLoader(Stream() if shape == "stream" else Made(sample, 96), 8), Beside()


def logged(run, *callbacks, **options):
    logger = TensorBoardLogger(".")
    run(trainer(*callbacks, logger=logger, **options))
    return series(logger.log_dir)


def test_each_series_with_validation_in_between(clock):
    model, loader, beside = planted(clock)
    callback, val = profiler(), DataLoader(Made(lambda i: clock.spend(100) or (X[i] / 2 + 0.2, 0), 16), 8)
    found = logged(
        lambda t: t.fit(model, loader, val), callback, beside, log_every_n_steps=5, val_check_interval=3, max_epochs=2
    )
    expected = {"wait_ms": 40, "transfer_ms": 5, "step_ms": 15, "samples_per_sec": 100, "stall_fraction": 0.5}
    for tag, value in {**expected, "batch_mib": BATCH_BYTES / 2**20, "wait_max_ms": 40}.items():
        assert found[f"data/{tag}"] == pytest.approx(dict.fromkeys([4, 9, 11, 14, 19, 23], value), rel=1e-4)
    assert set(found["data/val/wait_ms"].values()) == {800}
    assert callback.report.speed["train"].verdict.startswith(
        "Training waited for data 50% of the time. A sample costs 5 ms"
    )


@pytest.mark.parametrize(("shape", "step_ms"), [("stream", 15), ("dataloader_iter", 20)])
def test_streams_and_steps_that_fetch(clock, shape, step_ms):
    model, loader, _ = planted(clock, shape)
    found = logged(lambda t: t.fit(model, loader), profiler(), log_every_n_steps=1)
    assert found["data/wait_ms"] == pytest.approx(dict.fromkeys(range(12), 40))
    assert found["data/step_ms"] == pytest.approx(dict.fromkeys(range(12), step_ms))


def test_accumulation_stays_on_lightnings_axis(clock):
    class Logging(type(planted(clock)[0])):
        def training_step(self, batch, batch_idx):
            self.log("loss", loss := super().training_step(batch, batch_idx))
            return loss

    loader = planted(clock)[1]
    found = logged(lambda t: t.fit(Logging(), loader), profiler(), log_every_n_steps=2, accumulate_grad_batches=3)
    assert found["data/samples_per_sec"] == pytest.approx(dict.fromkeys(found["loss"], 8 / 0.06))


@pytest.mark.parametrize("run", ["validate", "test", "predict"])
def test_other_splits_have_their_own_prefix(clock, run):
    model, loader, _ = planted(clock)
    found = logged(lambda t: getattr(t, run)(model, loader), profiler(), log_every_n_steps=5)
    assert found[f"data/{run.replace('validate', 'val')}/step_ms"] == pytest.approx({4: 15, 9: 15, 11: 15})


def test_any_logger_and_worker_start_up_on_its_own():
    logger = CSVLogger(".")
    trainer(profiler(), logger=logger, max_epochs=2, log_every_n_steps=6).fit(
        Model(), datamodule=Data(Pairs(X), num_workers=1)
    )
    rows = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))
    assert [(row["step"], bool(row["data/startup_ms"])) for row in rows] == [("5", 1), ("11", 0), ("17", 1), ("23", 0)]
    assert {path.name for path in Path(logger.log_dir, "dataprof").iterdir()} == {
        "report.json",
        "train_batch.png",
        "train_steps.png",
    }


def test_host_memory_follows_an_allocation_and_counts_shared_pages_once():
    held = []

    class Allocating(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            held.extend([np.ones(300 * 2**20, np.uint8)] if batch_idx == 6 else [])

    alone = psutil.Process().memory_info().rss / 2**20
    data = Data(Pairs(X), num_workers=2, persistent_workers=True)
    found = logged(lambda t: t.fit(Model(), datamodule=data), profiler(), Allocating(), log_every_n_steps=1)
    memory = found["data/host_memory_mib"]
    assert memory[6] - memory[5] == pytest.approx(300, rel=0.15) and memory[5] < alone + 200


def test_what_an_image_folder_weighs():
    root = folder(n=96, size=64, suffix="jpg")
    steps = T.Compose([T.Resize((224, 224)), T.ToTensor(), AutoNormalize()])
    report = check(DataLoader(ImageFolder(root, steps), 8, shuffle=True, num_workers=2, prefetch_factor=3))
    memory, sample = report.memory["train"], 3 * 224 * 224 * 4 + 8
    assert (memory.batch_size, memory.sample_bytes, memory.batch_bytes) == (8, sample, 8 * sample)
    assert (memory.in_flight_bytes, memory.epoch_bytes) == (7 * 8 * sample, 96 * sample)
    assert memory.disk_bytes == sum(map(os.path.getsize, root.glob("*/*")))
    assert all(text in str(report) for text in ("588 KiB", "4.6 MiB (8)", "32.2 MiB (2 workers x 3)", "55.1 MiB"))


@pytest.mark.parametrize("label", [0, {"name": "nested"}])
def test_no_batch_outlives_its_step(label):
    batches = []

    def step(net, batch):
        batches.append(weakref.ref(batch[0]))
        assert sum(earlier() is not None for earlier in batches) == 1
        return net(batch[0]).sum()

    gc.disable()
    try:
        callback = profiler(expect={0: {"range": (0, 1)}})
        trainer(callback, log_every_n_steps=2).fit(Model(step=step), DataLoader(Pairs(X, None, [label] * 96), 8))
    finally:
        gc.enable()
    assert len(batches) == 12


def test_a_small_dev_shm_is_foreseen_with_a_setting_that_fits(monkeypatch):
    monkeypatch.setattr(forecast, "free_shared_memory", lambda: 6 * BATCH_BYTES)
    (finding,) = fit(Pairs(X), num_workers=2, prefetch_factor=4).warnings
    assert "/dev/shm" in finding.message and "num_workers=2, prefetch_factor=2 fits" in finding.fix
    loader, memory = Loader("train", DataLoader(Pairs(X), 8, num_workers=2)), forecast.Memory()
    memory.set_batch(loader, 8, BATCH_BYTES)
    assert [len(judge(forecast.in_flight(loader, memory, machine.Ranks(0, n, n)), Log())) for n in (1, 2)] == [0, 1]


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "50000 100000", "memory.max": "1000", "memory.stat": "anon 300\nfile 600\nshmem 100"},
        {
            "cpu/cpu.cfs_quota_us": "100000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "1000",
            "memory/memory.stat": "total_rss 400",
        },
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limits(files, monkeypatch):
    monkeypatch.setattr(machine, "CGROUP", Path("cgroup"))
    for name, text in files.items():
        Path("cgroup", name).parent.mkdir(parents=True, exist_ok=True)
        Path("cgroup", name).write_text(text)
    assert (machine.cores(), machine.free_memory()) == (1, 600)


@pytest.mark.parametrize(
    ("cores", "wait", "cpu", "workers", "gain"),
    [(16, 0.2, 25, 4, 4.5), (2, 0.2, 25, 2, 1.9), (1, 0.2, 25, None, None), (16, 0.001, 5, None, None)],
)
def test_advice_respects_the_cores(cores, wait, cpu, workers, gain, monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: cores)
    wall = 100 * (wait + 0.05)
    totals = Totals(100, 800, 100, wall, cpu, 100, 100 * wait, timed=100, step=5, stalled=100 * wait, span=wall)
    scan = Scan(Loader("train", DataLoader(range(800), 8)))
    speed = advice.summarize(scan, totals, forecast.Memory(), machine.ALONE, on_device=False)
    assert (speed.settings.get("num_workers"), speed.expected_gain) == (workers, gain and pytest.approx(gain, rel=0.1))
    assert workers or "nothing" in speed.verdict


def test_a_device_stalls_only_when_its_queue_is_empty():
    class Event:
        def record(self):
            self.at = next(stamps)

        def query(self):
            return self.at <= reached

        def elapsed_time(self, later):
            return later.at - self.at

    # Arrival, start of the step and its end, in ms of device time. The host waits 30 ms for each batch.
    stamps, reached = iter([30, 32, 52, 52, 54, 74, 84, 86, 106]), 80
    meter = Meter(clock := DeviceClock(Event))
    meter.resume(time.perf_counter())
    for _ in range(3):
        clock.mark(), clock.mark()
        meter.blocked = 0.03
        meter.batch(8, 1, 0.03, False), meter.step(0, 0)
    point = meter.point(1)
    assert (point["transfer_ms"], point["step_ms"], point["stall_fraction"]) == pytest.approx((2, 20, 30 / 74))
    reached = 110
    meter.batch(8, 1, 0.03, False)
    assert meter.point(1)["stall_fraction"] == pytest.approx(10 / 32)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_cuda_nothing_synchronizes_or_resets_a_peak(monkeypatch):
    torch.empty(2**26, device="cuda")
    peak = torch.cuda.max_memory_allocated()
    monkeypatch.setattr(torch.cuda, "synchronize", pytest.fail)
    monkeypatch.setattr(torch.cuda.Event, "synchronize", pytest.fail)
    options = {"accelerator": "gpu", "devices": 1, "log_every_n_steps": 4}
    found = logged(lambda t: t.fit(Model(), datamodule=Data(Pairs(X, AutoNormalize()))), profiler(), **options)
    assert {"data/gpu_memory_mib", "data/step_ms", "data/stall_fraction"} <= found.keys()
    assert torch.cuda.max_memory_allocated() >= peak


def test_memory_stays_flat_while_shapes_keep_changing():
    held = {}

    class Measuring(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if batch_idx in (300, 1200):
                gc.collect()
                ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*lightning_dataprof*")])
                held[batch_idx] = sum(trace.size for trace in ours.traces)
            if batch_idx == 0:
                tracemalloc.start()

    model = Model(torch.nn.Linear(1, 1), step=lambda net, batch: net(batch[0][:, :1]).sum())
    trainer(profiler(budget=1), Measuring(), log_every_n_steps=1).fit(
        model, DataLoader(Made(lambda i: [torch.rand(i + 1)], 1201))
    )
    tracemalloc.stop()
    assert held[1200] < held[300] + 50_000


@pytest.mark.parametrize(
    ("rate", "busy", "expected"),
    [
        (lambda workers: 1000 if workers == 0 else 600, 1, [0]),
        (lambda workers: 100 * min(max(workers, 1), 4), 1, [4]),
        (lambda workers: 100 * min(max(workers, 1), 12), 0.01, [12, 13]),
    ],
    ids=["in memory", "bound by four cores", "slow storage"],
)
def test_tuning_picks_the_cheapest_good_setting_in_few_trials(rate, busy, expected, clock, monkeypatch):
    monkeypatch.setattr(tune, "cores", lambda: 4)
    monkeypatch.setattr(time, "thread_time", lambda: clock.now * busy)
    monkeypatch.setattr(tune._Search, "_measure", lambda self, workers, prefetch: clock.spend(500) or rate(workers))
    tuning = tune_loader(DataLoader(Pairs(X), 2))
    assert tuning.settings["num_workers"] in expected and len(tuning.trials) <= 8


def test_tuning_changes_nothing_and_gives_valid_settings():
    loader = DataLoader(Pairs(X, T.RandomHorizontalFlip()), 8, shuffle=True, generator=torch.Generator())
    before = torch.get_rng_state(), loader.generator.get_state()
    tuning = tune_loader(loader, max_workers=2)
    assert torch.equal(before[0], torch.get_rng_state()) and torch.equal(before[1], loader.generator.get_state())
    assert len(list(DataLoader(loader.dataset, 8, **tuning.settings))) == 12 and "num_workers=" in str(tuning)
    with pytest.raises(TypeError, match="map-style"):
        tune_loader(planted(Clock(), "stream")[1])


def test_slow_storage_is_not_waited_for(monkeypatch):
    root, asked, size_of = folder(n=96), [], os.path.getsize
    monkeypatch.setattr(os.path, "getsize", lambda path: (asked.append(path), time.sleep(0.1), size_of(path))[2])
    report = fit(ImageFolder(root, T.ToTensor()))
    assert report.memory["train"].disk_bytes is None and 0 < len(asked) <= 3
