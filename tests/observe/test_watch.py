"""The run's own reads show the steps of data that is never read ahead."""

import sys
from pathlib import Path

import pytest
import torch
from kit import Made, Model, Pairs, alarms, files, fit, folder, only, pixels, profiler, tensors, trainer
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate, get_worker_info
from torchvision import transforms as T

PIXELS = pixels()
ONCE = T.Compose([T.ToTensor(), T.Normalize(0.5, 0.25)])
TWICE = T.Compose([T.ToTensor(), T.Normalize(0.5, 0.25), T.Normalize(0.5, 0.25)])


class Stream(IterableDataset):
    def __init__(self, transform):
        self.transform = transform

    def __iter__(self):
        worker = get_worker_info()
        own = PIXELS if worker is None else PIXELS[worker.id :: worker.num_workers]
        return ((self.transform(picture), 0) for picture in own)


class Writing(Pairs):
    def __getitem__(self, index):
        Path("last").write_text(str(index))
        return super().__getitem__(index)


class Batched(Stream):
    def __iter__(self):
        samples = super().__iter__()
        return (default_collate([next(samples) for _ in range(8)]) for _ in range(6))


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


SOURCES = {
    "a stream": lambda steps: DataLoader(Stream(steps), 8),
    "a stream in workers": lambda steps: DataLoader(Stream(steps), 8, num_workers=2),
    "a stream that batches itself": lambda steps: DataLoader(Batched(steps), None),
    "a wrapper around a loader": lambda steps: Wrapper(DataLoader(Stream(steps), 8, num_workers=1)),
    "an iterable with no loader": Batched,
    "a dataset that writes": lambda steps: DataLoader(Subset(Writing(PIXELS, steps), range(40)), 8, True),
    "one that writes, in workers": lambda steps: DataLoader(Writing(PIXELS, steps), 8, True, num_workers=2),
}


def watched(loader):
    trainer(callback := profiler()).fit(Model(), loader)
    return callback.report


@pytest.mark.parametrize("name", SOURCES)
def test_it_gets_the_step_table_and_the_rules(name):
    report = watched(SOURCES[name](ONCE))
    assert [row.name for row in report.steps["train"]] == ["(input)", "ToTensor", "Normalize"] and not alarms(report)
    only(watched(SOURCES[name](TWICE)), "normalized-twice", "step 3 of 3")


def test_in_spawned_workers(without_seal):
    loader = DataLoader(Pairs(PIXELS, TWICE), 8, True, num_workers=1, multiprocessing_context="spawn")
    only(watched(loader), "normalized-twice")


def test_the_report_names_the_line_that_writes():
    (gap, *_) = fit(Writing(PIXELS, ONCE)).not_checked
    assert "16 of 48 train samples" in gap and 'Path("last").write_text' in gap and "writes to a file" in gap


@pytest.mark.parametrize("workers", [0, 2])
def test_a_late_failure_is_named_without_reading_again(without_seal, workers):
    (folder() / "fox" / "047.png").write_bytes(b"no image")
    only(fit(files(Path("photos")), shuffle=False, num_workers=workers), "unreadable-file", "sample 47", "fox/047.png")


def test_a_batch_that_cannot_be_collated_is_named(without_seal):
    Image.new("L", (16, 16)).save(folder() / "fox" / "047.png")
    only(fit(files(Path("photos")), shuffle=False), "cannot-collate", "sample 47", "[1, 16, 16]")


def test_a_step_that_changes_the_stored_data(without_seal):
    assert [f.code for f in fit(Pairs(tensors(), T.Normalize(0.5, 0.5, inplace=True))).warnings] == [
        "stored-data-changed"
    ]


def test_an_opened_picture_is_not_decoded_early(without_seal):
    paths, sizes = sorted(folder(size=64, suffix="jpg").glob("*/*")), set()

    def at_a_quarter(image):
        image.draft("RGB", (16, 16))
        sizes.add(image.size)
        return image

    steps = T.Compose([at_a_quarter, T.ToTensor()])
    fit(Made(lambda i: (steps(Image.open(paths[i])), i % 3)))
    assert sizes == {(16, 16)}


def test_a_debugger_keeps_its_place(without_seal):
    tracers, before = set(), sys.gettrace()

    def debugger(*_):
        pass

    sys.settrace(debugger)
    try:
        report = fit(Made(lambda i: (tracers.add(sys.gettrace()) or torch.rand(3, 8, 8), 0)))
    finally:
        sys.settrace(before)
    assert tracers == {debugger} and any("a debugger is attached" in gap for gap in report.not_checked)
