"""Planted delays, forecasts, advice and tuning, each against what then really happens."""

import gc
import itertools
import shutil
import statistics
import time

import lightning as L
import torch
from common import CORES, Made, StandIn, photos, spin, trainer
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from lightning_dataprof import DataProfiler, tune_loader

SMALL = torch.rand(3, 32, 32)


def run(loader, model, *callbacks, **options):
    callback = DataProfiler(verbose=False, fail_on="never")
    trainer(callback, *callbacks, **options).fit(model, loader)
    return callback.report


def off(value, truth):
    return f"{value / truth - 1:+.1%}"


def planted():
    speed = run(DataLoader(Made(lambda i: spin(0.005) or SMALL, 320), 8), StandIn(computes=0.06)).speed["train"]
    print(f"planted 40 ms wait and 60 ms step: wait {off(speed.wait_ms, 40)}, step {off(speed.step_ms, 60)}, ", end="")
    print(f"stall {off(speed.stall_fraction, 0.4)}, samples per second {off(speed.samples_per_sec, 80)}")
    if torch.cuda.is_available():

        class Queued(StandIn):
            def training_step(self, batch):
                torch.cuda._sleep(50_000_000)  # queues some tens of ms, and returns at once
                return self.weight.sum()

        for wait in (0.002, 0.1):
            loader = DataLoader(Made(lambda i, wait=wait: time.sleep(wait) or SMALL, 100), pin_memory=True)
            speed = run(loader, Queued(), accelerator="gpu").speed["train"]
            truth = max(0, 1 - speed.step_ms / 1000 * speed.samples_per_sec)
            print(f"GPU, {wait} s waits: stall {speed.stall_fraction:.2f}, idle by throughput {truth:.2f}")


def forecasts():
    root = photos("usual", 1200)
    folder = ImageFolder(root, T.Compose([T.Resize((224, 224)), T.ToTensor()]))

    def pad(rows):
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)

    for title, loader in {
        "photographs, 2 workers x 2": DataLoader(folder, 16, True, num_workers=2),
        "photographs, 1 worker x 4": DataLoader(folder, 32, True, num_workers=1, prefetch_factor=4),
        "13-band tiles, 3 workers x 3": DataLoader(
            Made(lambda i: torch.rand(13, 64, 64), 2000), 32, num_workers=3, prefetch_factor=3
        ),
        "padded sequences, 2 workers x 2": DataLoader(
            Made(lambda i: torch.rand(200 + i * 37 % 200, 80), 2000), 32, True, num_workers=2, collate_fn=pad
        ),
    }.items():
        gc.collect()
        before, used = shutil.disk_usage("/dev/shm").used, []

        class Weigh(L.Callback):
            def on_train_batch_end(self, *_, used=used):
                used.append(shutil.disk_usage("/dev/shm").used)

        memory = run(loader, StandIn(waits=0.4), Weigh(), max_steps=8).memory["train"]
        line = f"{title:<34}in flight {off(memory.in_flight_bytes, statistics.median(used[2:]) - before)}"
        on_disk = sum(path.stat().st_size for path in root.glob("*/*"))
        print(line + (f", on disk {off(memory.disk_bytes, on_disk)}" if memory.disk_bytes else ""), flush=True)


def pipelines():
    """Each is a dataset, a batch size and a model."""
    jitter = T.Compose([T.RandomResizedCrop(160), T.ColorJitter(0.3, 0.3, 0.3), T.ToTensor()])
    return {
        "JPEG and ColorJitter": (ImageFolder(photos("usual", 1200), jitter), 16, StandIn(waits=0.04)),
        "slow storage": (Made(lambda i: time.sleep(0.01) or SMALL, 1200), 8, StandIn(waits=0.015)),
        "storage and decoding": (
            Made(lambda i: time.sleep(0.004) or spin(0.002) or SMALL, 1600),
            8,
            StandIn(waits=0.01),
        ),
        "heavy Python": (Made(lambda i: spin(0.004) or SMALL, 1600), 16, StandIn(waits=0.01)),
        "model on the CPU too": (Made(lambda i: spin(0.002) or SMALL, 2000), 16, StandIn(computes=0.03)),
    }


def advice():
    cases = [(title, *case, 0, 1) for title, case in pipelines().items()]
    cases.append(("slow storage, from 2 workers", *pipelines()["slow storage"], 2, 1))
    cases.append(("short epochs, from 2 workers", Made(lambda i: SMALL, 64), 8, StandIn(waits=0.005), 2, 30))
    for title, dataset, size, model, workers, epochs in cases:
        before = run(DataLoader(dataset, size, True, num_workers=workers), model, max_epochs=epochs).speed["train"]
        settings = {"num_workers": workers} | before.settings
        after = run(DataLoader(dataset, size, True, **settings), model, max_epochs=epochs).speed["train"]
        gain, expected = after.samples_per_sec / before.samples_per_sec, before.expected_gain or 1
        print(
            f"{title:<30}{before.settings}: predicted {expected:.2f}x, got {gain:.2f}x ({off(expected, gain)})",
            flush=True,
        )


def rate(dataset, size, seconds=1.0, **settings):
    batches = iter(DataLoader(dataset, size, sampler=itertools.cycle(range(len(dataset))), **settings))
    turn = max(settings["num_workers"], 1)
    list(itertools.islice(batches, turn))
    began, count = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        count += size * len(list(itertools.islice(batches, turn)))
    return count / (time.perf_counter() - began)


def tuning():
    cases = {title: case[:2] for title, case in pipelines().items() if title != "model on the CPU too"}
    for title, (dataset, size) in (cases | {"in memory": (Made(lambda i: SMALL, 5000), 64)}).items():
        began = time.perf_counter()
        settings = tune_loader(DataLoader(dataset, size, True), max_workers=8 * CORES).settings
        tuned, began = time.perf_counter() - began, time.perf_counter()
        counts = sorted({1, 2, 3, 4, CORES, *(CORES * factor for factor in (2, 3, 4, 6, 8))})
        grid = [{"num_workers": 0}, *({"num_workers": n, "prefetch_factor": p} for n in counts for p in (2, 4))]
        best = max(grid, key=lambda option: rate(dataset, size, **option))
        swept = time.perf_counter() - began
        ours, theirs = map(
            statistics.median, zip(*([rate(dataset, size, **s) for s in (settings, best)] for _ in range(3)))
        )
        line = f"{title:<24}{settings['num_workers']} workers reach {ours / theirs:.0%} of the sweep's best "
        print(f"{line}({best['num_workers']} workers), in {tuned / swept:.0%} of its time", flush=True)


def main():
    torch.set_num_threads(1)
    for section in (planted, forecasts, advice, tuning):
        section()


if __name__ == "__main__":
    main()
