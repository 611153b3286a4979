"""A failure that comes from our way of reading is never the user's, and one that does not is never let off."""

import os
import threading
from pathlib import Path

import pytest
import torch
from kit import Made, Model, Pairs, alarms, files, fit, folder, only, pixels, tensors
from torch.utils.data import DataLoader, IterableDataset, default_collate
from torchvision import transforms as T

from lightning_dataprof import AutoNormalize, DataProfWarning, check, compute_stats

X = tensors()


class Shards(Pairs):
    """Loads a shard when the index comes to its start."""

    def __getitem__(self, i):
        if i % 8 == 0:
            self.shard = {k: self.inputs[k] for k in range(i, i + 8)}
        return self.transform(self.shard[i]), i % 3


def test_a_dataset_that_must_be_read_in_order(either_platform):
    mean = pytest.approx(X.mean((0, 2, 3)).tolist(), abs=1e-6)
    report = fit(Shards(X, AutoNormalize()), shuffle=False)
    assert not alarms(report) and report.stats["default"].mean == mean and report.steps["train"]
    assert compute_stats(Shards(X, torch.clone)).mean == mean
    report = check(DataLoader(Shards(X, torch.clone), 8), Model())
    assert not alarms(report) and report.read == {"train": (48, 48)}


def test_a_thread_that_stays_in_the_parent():
    thread = threading.Thread(target=(done := threading.Event()).wait, daemon=True)
    thread.start()

    def read(i):
        assert thread.is_alive()
        return X[i], i % 3

    assert not alarms(fit(Made(read))) and not alarms(check(Made(read)))
    done.set()


def test_a_buffer_that_the_run_fills():
    buffer = dict(enumerate(X[:8]))

    class Playing(Model):
        def on_train_batch_end(self, *_):
            self.play()

        def play(self):
            buffer.update(enumerate(X[: len(buffer) + 8]))

    report = fit(Made(lambda i: (buffer[i], i % 3)), model=Playing(), shuffle=False)
    assert not alarms(report) and any("the run may yet add" in gap for gap in report.not_checked)


def test_a_transform_that_a_start_hook_replaces_is_judged_as_it_will_be():
    data = Pairs(X, T.Normalize(0.5, 0.5))

    class Progressive(Model):
        def on_train_epoch_start(self):
            data.transform = T.Compose([T.Normalize(0.5, 0.25)] * 2)

    only(fit(data, model=Progressive()), "normalized-twice")


def test_a_collate_fn_that_trips_on_one_value():
    def collate(samples):
        return default_collate([(x, {"cat": 0}[name]) for x, name in samples])

    data = Made(lambda i: (X[i], "cow" if i == 37 else "cat"))
    only(check(DataLoader(data, 8, collate_fn=collate)), "error[cannot-collate]", "sample 37", "KeyError")


def test_a_getitems_that_fails_where_getitem_does_not():
    class Batched(Pairs):
        def __getitems__(self, indices):
            return [self[i // (i != 37)] for i in indices]

    only(check(DataLoader(Batched(X), 8)), "error", "sample 37", "ZeroDivisionError")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_that_fails_on_its_way(either_platform, workers):
    class Rows(IterableDataset):
        def __iter__(self):
            yield from map(T.ToTensor(), pixels())
            raise OSError("a damaged shard")

    only(check(DataLoader(Rows(), 8, num_workers=workers)), "error[loader-fails]", "a damaged shard")


def test_the_file_that_is_named_is_not_the_log():
    (folder() / "fox" / "047.png").write_bytes(b"no image")
    photos = files(Path("photos"))

    def log(i, path):
        with open(path, "a") as file:
            print(i, file=file)

    only(check(Made(lambda i: log(i, "reads.csv") or photos[i])), "unreadable-file", "fox/047.png")


def test_samples_on_a_device_are_watched_instead(monkeypatch, recwarn):
    parent, to_numpy = os.getpid(), torch.Tensor.numpy

    def only_in_the_parent(tensor, **options):
        if os.getpid() != parent:
            raise RuntimeError("CUDA error: initialization error")
        return to_numpy(tensor, **options)

    monkeypatch.setattr(torch.Tensor, "numpy", only_in_the_parent)
    report = fit(Pairs(X))
    assert report.steps["train"] and alarms(report) == []
    assert not [warning for warning in recwarn if warning.category is DataProfWarning]
