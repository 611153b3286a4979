"""Small data, small models and a one-line fit, for the tests and the examples in docs/findings.md."""

import contextlib
import random
import struct
from collections import defaultdict
from pathlib import Path

import lightning as L
import numpy as np
import stand_in_device
import torch
import torch.nn.functional as F
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchvision import transforms as T

from lightning_dataprof import DataProfError, DataProfiler

ROOT = Path(__file__).parent.parent
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def pixels(n=48, size=16, seed=0, channels=3):
    """Smooth uint8 pictures, (n, H, W, C), a little more red than blue."""
    rng = np.random.default_rng(seed)
    coarse = torch.tensor(rng.uniform(0, 1, (n, 1, 4, 4)) * 0.7 + rng.uniform(0, 0.3, (n, channels, 4, 4)))
    smooth = F.interpolate(coarse, size, mode="bilinear").permute(0, 2, 3, 1).numpy()
    return (smooth * np.linspace(255, 190, channels)).astype(np.uint8)


def tensors(n=48, size=16, seed=0, channels=3):
    """The same, as float32 (n, C, H, W) in 0..1."""
    return torch.from_numpy(pixels(n, size, seed, channels)).permute(0, 3, 1, 2).contiguous() / 255


def masks(n=48, size=16, classes=3):
    """uint8 (n, H, W) class ids, in blocks."""
    return np.random.default_rng(1).integers(0, classes, (n, 4, 4), np.uint8).repeat(size // 4, 1).repeat(size // 4, 2)


def folder(name="photos", n=48, size=16, seed=0, classes=("cat", "dog", "fox"), suffix="png"):
    for number, picture in enumerate(pixels(n, size, seed)):
        (home := Path(name, classes[number % len(classes)])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(home / f"{number:03}.{suffix}")
    return Path(name)


def write_mnist(root, n=96, name="MNIST"):
    (raw := Path(root, name, "raw")).mkdir(parents=True, exist_ok=True)
    for prefix, count, seed in (("train", n, 0), ("t10k", 24, 1)):
        digits = pixels(count, 28, seed, channels=1)
        (raw / f"{prefix}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, count, 28, 28) + digits.tobytes())
        labels = bytes(number % 3 for number in range(count))
        (raw / f"{prefix}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, count) + labels)
    return root


class Pairs(Dataset):
    """Inputs and targets in memory. The targets default to three classes in turn."""

    def __init__(self, inputs, transform=None, targets=None, target_transform=None):
        self.inputs, self.transform, self.target_transform = inputs, transform, target_transform
        self.targets = [number % 3 for number in range(len(inputs))] if targets is None else targets

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        x, y = self.inputs[index], self.targets[index]
        x = x if self.transform is None else self.transform(x)
        return x, y if self.target_transform is None else self.target_transform(y)


class Made(Dataset):
    """Samples from a function of the index."""

    def __init__(self, make, n=48):
        self.make, self.n = make, n

    def __len__(self):
        return self.n

    def __getitem__(self, index):
        return self.make(index)


class Stream(IterableDataset):
    """Samples from a function that gives an iterator."""

    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return self.make()


def reference(samples, axis=0):
    """The mean and std per channel in float64, each sample weighing the same. An axis of None pools all values."""
    arrays = [np.asarray(x, np.float64) for x in samples]
    rows = [x.reshape(1, -1) if axis is None else np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1) for x in arrays]
    mean = np.mean([np.nanmean(row, 1) for row in rows], 0)
    return mean, np.mean([np.nanmean((row - mean[:, None]) ** 2, 1) for row in rows], 0) ** 0.5


def assert_matches(stats, samples, axis=0, atol=1e-7):
    np.testing.assert_allclose([stats.mean, stats.std], reference(samples, axis), atol=atol, rtol=1e-9)


def files(root, mode=None, transform=None):
    """The files of a class folder, opened as they are unless `mode` is given."""
    paths, transform = sorted(root.glob("*/*")), transform or T.ToTensor()
    return Made(
        lambda i: (transform(Image.open(paths[i]).convert(mode) if mode else Image.open(paths[i])), i % 3), len(paths)
    )


def convnet(channels=3, classes=3):
    return nn.Sequential(
        nn.Conv2d(channels, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, classes)
    )


class Model(L.LightningModule):
    """`loss(net(x), y)` on (x, y) batches, or `step(net, batch)` on any."""

    def __init__(self, net=None, loss=F.cross_entropy, step=None):
        super().__init__()
        self.net, self.loss, self.step = convnet() if net is None else net, loss, step

    def training_step(self, batch, batch_idx):
        if self.step is not None:
            return self.step(self.net, batch)
        x, y = batch
        return self.loss(self.net(x), y)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("loss", self.training_step(batch, batch_idx), batch_size=1)

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


class Data(L.LightningDataModule):
    def __init__(self, train=None, val=None, test=None, batch_size=8, **options):
        super().__init__()
        self.train_set, self.val_set, self.test_set = train, val, test
        self.batch_size, self.options = batch_size, options

    def loader(self, dataset, **options):
        return (
            dataset if isinstance(dataset, DataLoader) else DataLoader(dataset, batch_size=self.batch_size, **options)
        )

    def train_dataloader(self):
        return self.loader(self.train_set, **{"shuffle": True, **self.options})

    def val_dataloader(self):
        shared = {key: value for key, value in self.options.items() if key not in ("shuffle", "sampler", "drop_last")}
        return [] if self.val_set is None else self.loader(self.val_set, **shared)

    def test_dataloader(self):
        return self.loader(self.test_set)

    predict_dataloader = test_dataloader


def profiler(**options):
    return DataProfiler(**{"verbose": False, **options})


def trainer(*callbacks, **options):
    where = {"accelerator": "cpu"}
    if stand_in_device.is_default and not options.keys() & {"accelerator", "strategy"}:
        where = {"strategy": stand_in_device.strategy()}
    return L.Trainer(**{**QUIET, "max_epochs": 1, **where, **options}, callbacks=list(callbacks))


def fit(train, val=None, model=None, expect=None, **loader):
    """Train for an epoch under the callback, and return its report, also if it stopped the run."""
    callback = profiler(expect=expect)
    data = train if isinstance(train, L.LightningDataModule) else Data(train, val, **loader)
    with contextlib.suppress(DataProfError):
        trainer(callback).fit(model or Model(), datamodule=data)
    return callback.report


def alarms(report):
    return [str(finding) for finding in report.findings if finding.severity != "note"]


def seed_all():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def same_weights(a, b):
    return all(torch.equal(x, y) for x, y in zip(a.state_dict().values(), b.state_dict().values(), strict=True))


def events(log_dir):
    return EventAccumulator(str(log_dir), {"scalars": 0, "images": 0, "histograms": 0, "tensors": 0}).Reload()


def series(log_dir):
    """Each scalar tag's values, by step."""
    found, accumulator = defaultdict(dict), events(log_dir)
    for tag in accumulator.Tags()["scalars"]:
        found[tag] = {event.step: event.value for event in accumulator.Scalars(tag)}
    return dict(found)


def only(report, *words):
    (text,) = alarms(report)
    assert [word for word in words if word not in text] == [], text
