"""Reading samples that crash, hang or are too large."""

import collections
import ctypes
import itertools
import multiprocessing
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from kit import Made, Model, Pairs, alarms, fit, folder, profiler, tensors, trainer
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from lightning_dataprof import AutoNormalize, check
from lightning_dataprof.observe import ahead
from lightning_dataprof.observe.child import in_child

X = tensors()


@pytest.mark.parametrize("die", [lambda: os._exit(3), lambda: ctypes.string_at(0)], ids=["exit", "segfault"])
def test_a_sample_that_kills_its_process(die):
    (text,) = alarms(report := fit(Made(lambda i: die() if i == 30 else (X[i], 0))))
    assert "error" in text and "sample 30" in text and "killed its process" in text and report.read["train"] == (47, 48)


def test_a_sample_that_hangs(monkeypatch, new_children):
    monkeypatch.setattr("lightning_dataprof.observe.ahead.PATIENCE", 2)
    monkeypatch.setattr("lightning_dataprof.rules.failures.PATIENCE", 2)
    (text,) = alarms(check(Made(lambda i: time.sleep(1000) if i == 30 else X[i])))
    assert "sample 30" in text and "hangs" in text and not new_children()


def test_a_child_is_not_killed_while_it_holds_a_lock(new_children):
    lock = multiprocessing.Lock()

    def slow(i):
        assert lock.acquire(timeout=20)
        time.sleep(0.4)
        lock.release()
        return X[i], 0

    (run := trainer(profiler(budget=1), max_steps=1)).fit(Model(), DataLoader(Made(slow), 2, shuffle=True))
    assert run.global_step == 1 and not new_children()


def test_statistics_name_a_sample_that_kills_its_process():
    step = AutoNormalize()
    (text,) = alarms(fit(Made(lambda i: os._exit(3) if i == 30 else (step(X[i]), 0))))
    assert "sample 30" in text and "killed its process" in text


def test_a_dataset_that_works_only_in_this_process_is_still_checked():
    home, step = os.getpid(), AutoNormalize()
    report = fit(Made(lambda i: (step(X[i]), i % 3) if os.getpid() == home else 1 / 0))
    assert not alarms(report) and report.read["train"] == (32, 48) and report.stats["default"].exact


def test_an_open_file_keeps_its_position(either_platform):
    Path("rows").write_bytes(bytes(range(48)))
    with open("rows", "rb", buffering=0) as file:
        seen = []
        model = Model(step=lambda net, batch: seen.extend(batch[1].tolist()) or net(batch[0]).sum())
        fit(Made(lambda i: (X[i], ord(file.read(1) or b"\0"))), model=model, shuffle=False)
    assert seen[-48:] == list(range(48))


def test_an_endless_stream():
    class Endless(IterableDataset):
        def __iter__(self):
            return itertools.cycle(zip(X, [0] * 48))

    run = trainer(profiler(), max_steps=20)
    run.fit(Model(), DataLoader(Endless(), 8))
    assert (
        run.global_step == 20
        and "train samples past the first 256: a stream is not read through"
        in check(DataLoader(Endless(), 8)).not_checked
    )


@pytest.mark.parametrize("depth", [None, 200], ids=["cyclic", "deep"])
def test_a_batch_too_complex_to_look_into(depth):
    def tangle(samples):
        batch = inner = {"x": torch.stack([x for x, _ in samples])}
        for _ in range(depth or 0):
            inner["next"] = inner = {}
        inner["next"] = None if depth else batch
        return batch

    class Untouched(Model):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch

    run = trainer(callback := profiler(), barebones=True)
    run.precision_plugin.convert_input = lambda batch: batch
    run.fit(Untouched(step=lambda net, batch: net(batch["x"]).sum()), DataLoader(Pairs(X), 8, collate_fn=tangle))
    assert run.global_step == 6 and any("cyclic, nested more than" in gap for gap in callback.report.not_checked)


def test_a_huge_image_is_refused_by_name():
    Image.new("1", (20_000, 20_000)).save(folder() / "cat" / "huge.png")
    (text,) = alarms(fit(ImageFolder("photos", T.Compose([T.Resize((8, 8)), T.ToTensor()]))))
    assert "huge.png" in text and "exceeds limit" in text


@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL", "SIGHUP"])
@pytest.mark.parametrize("step", [torch.clone, AutoNormalize()], ids=["checks", "statistics"])
def test_a_signal_is_blamed_on_no_sample(name, step):
    def read(i):
        if i == 30 and in_child():
            os.kill(os.getpid(), getattr(signal, name))
        return step(X[i]), i % 3

    report = fit(Made(read))
    assert not [finding for finding in report.findings if "sample" in finding.place]
    assert name != "SIGKILL" or "ended from outside" in str(report)


def test_what_runs_out_through_our_own_reads_is_not_blamed():
    slots = collections.deque(range(48))
    report = fit(Made(lambda _: (X[slots.popleft()], 0)))
    assert not alarms(report) and any("only after other reads" in gap for gap in report.not_checked)


def test_cuda_in_a_child_is_not_blamed():
    def read(i):
        if i % 7 == 3 and in_child():
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        return X[i], i % 3

    report = fit(Made(read))
    assert not alarms(report) and any("does not work in a child process" in gap for gap in report.not_checked)


@pytest.mark.parametrize("samples", [1, 2, 3, 5, 8, 13, 21, 34])
def test_however_few_samples_are_read_alike_splits_give_no_warning(samples, monkeypatch):
    def clips(seed):
        gains = 10 ** np.random.default_rng(seed).uniform(-3, 0, 200)
        return Made(lambda i: (torch.randn(1, 400) * float(gains[i]), i % 3), 200)

    read = ahead.read_sealed
    monkeypatch.setattr(
        ahead, "read_sealed", lambda loader, seconds, *_, most=None: read(loader, seconds, most=samples)
    )
    net = torch.nn.Sequential(torch.nn.Conv1d(1, 3, 400), torch.nn.Flatten())
    for seed in range(0, 6, 2):
        report = fit(clips(seed), clips(seed + 1), Model(net), batch_size=50)
        assert not alarms(report) and any("train samples" in gap for gap in report.not_checked)
