"""The time and memory that the checks add before the first step, at 1 and 10 million samples and with large models."""

import gc
import os
import threading
import time

import lightning as L
import numpy as np
import psutil
import torch
import torchvision
from common import SCRATCH, photos, trainer
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as T

from lightning_dataprof import DataProfiler

CROP = T.Compose([T.RandomResizedCrop(224), T.ToTensor()])
WINDOW = 32


class Holds(Dataset):
    def __init__(self, length, read, **held):
        self.length, self.read = length, read
        vars(self).update(held)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(self, index)


class Reached(Exception):
    pass


class Task(L.LightningModule):
    """Ends the run when its first real step begins."""

    def __init__(self, net):
        super().__init__()
        self.net, self.process = net, os.getpid()

    def training_step(self, batch):
        if os.getpid() == self.process:
            raise Reached
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def table(count):
    rows, labels = np.random.default_rng(0).random((count, 10), np.float32), np.arange(count) % 5
    return Holds(count, lambda self, i: (self.rows[i], self.labels[i]), rows=rows, labels=labels), nn.Linear(10, 5)


def records(count):
    held = [{"value": float(i % 97), "label": i % 5} for i in range(count)]
    dataset = Holds(count, lambda self, i: (torch.tensor([self.held[i]["value"]]), self.held[i]["label"]), held=held)
    return dataset, nn.Linear(1, 5)


def token_file(count):
    def read(self, i):
        return self.tokens[i * WINDOW :][:WINDOW].astype(np.int64), i % 5

    np.random.default_rng(0).integers(0, 999, count * WINDOW, np.uint16).tofile(path := SCRATCH / f"{count}.bin")
    return Holds(count, read, tokens=np.memmap(path, np.uint16, "r")), nn.EmbeddingBag(999, 5)


def pictures(count, model):
    def read(self, i):
        return CROP(Image.open(self.paths[i])), i % 5

    sources = sorted(photos("sources", 200).glob("*/*"))
    paths = [str(sources[i % len(sources)]) for i in range(count)]
    return Holds(count, read, paths=paths), torchvision.models.get_model(model, num_classes=5)


def own_memory():
    """Of this process and its children. Pages that they share count once, and mapped files not at all."""
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        try:
            with open(f"/proc/{process.pid}/smaps_rollup") as lines:
                total += next(int(line.split()[1]) for line in lines if line.startswith("Pss_Anon")) * 1024
        except (OSError, StopIteration):
            pass
    return total


def seconds_to_the_first_step(dataset, net, *callbacks):
    class Clock(L.Callback):
        def on_exception(self, *_):
            self.at = time.perf_counter()

    run, began = trainer(*callbacks, clock := Clock()), time.perf_counter()
    try:
        run.fit(Task(net), DataLoader(dataset, 32, sampler=torch.utils.data.RandomSampler(dataset, replacement=True)))
    except Reached:
        return clock.at - began
    raise AssertionError("the run did not come to its first step")


def peak_added(work):
    gc.collect()
    before, sizes, done = own_memory(), [], threading.Event()

    def sample():
        while not done.wait(0.05):
            sizes.append(own_memory())

    (watcher := threading.Thread(target=sample)).start()
    work()
    done.set()
    watcher.join()
    return max(sizes) - before


def measure(title, dataset, net):
    gc.collect()
    plain = seconds_to_the_first_step(dataset, net)
    added = seconds_to_the_first_step(dataset, net, callback := DataProfiler(verbose=False)) - plain
    peak = peak_added(lambda: seconds_to_the_first_step(dataset, net, DataProfiler(verbose=False)))
    shares = (
        (one.what[:12], one.count / one.total, one.glanced_at / one.total) for one in callback.report.swept["train"]
    )
    swept = ", ".join(f"{what} {whole:.0%} (first pass {glanced:.0%})" for what, whole, glanced in shares)
    print(
        f"{title:<34}{added:4.1f} s {peak / 2**20:4.0f} MiB; read {callback.report.read['train'][0]:,}; swept {swept}"
    )


def main():
    seconds_to_the_first_step(*table(100), DataProfiler(verbose=False))  # whatever is imported on first use
    for count in (10**6, 10**7):
        for make in (table, records, token_file):
            measure(f"{count:,} {make.__name__}", *make(count))
    for count, model in ((10**5, "resnet50"), (10**6, "vit_b_16")):
        measure(f"{count:,} JPEG, {model}", *pictures(count, model))


if __name__ == "__main__":
    main()
