"""Made-up photographs, a quiet Trainer, and a way to time alternatives side by side."""

import logging
import os
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import lightning as L
import numpy as np
import torch
from PIL import Image

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
_scratch = tempfile.TemporaryDirectory()
SCRATCH = Path(_scratch.name)
warnings.simplefilter("ignore")
logging.disable(logging.WARNING)


def photos(name, count, size=(500, 375), suffix="jpg"):
    """A class folder of noise with the 1/f spectrum of photographs, so that it compresses about as they do."""
    rng, (width, height) = np.random.default_rng(0), size
    falloff = np.hypot(*np.meshgrid(np.fft.rfftfreq(width), np.fft.fftfreq(height))).clip(1 / width) ** -1.25
    fields = np.fft.irfft2(np.fft.rfft2(rng.standard_normal((6, height, width))) * falloff, (height, width))
    fields = (fields / fields.std()).astype(np.float32)
    for number in range(count):
        (home := SCRATCH / name / f"class{number % 4}").mkdir(parents=True, exist_ok=True)
        mix = np.roll(fields[rng.permutation(6)[:4]], rng.integers(width), 2)
        picture = (mix[0] * 50 + mix[1:] * 12 + rng.uniform(80, 150, (3, 1, 1))).clip(0, 255).astype(np.uint8)
        Image.fromarray(picture.transpose(1, 2, 0)).save(home / f"{number}.{suffix}", quality=93, compress_level=1)
    return SCRATCH / name


def side_by_side(contenders, rounds=3):
    """The median seconds of each, taking turns, and with an empty statistics cache every time."""
    seconds = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            os.environ["TORCH_HOME"] = tempfile.mkdtemp(dir=SCRATCH)
            began = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - began)
    return {name: statistics.median(times) for name, times in seconds.items()}


def trainer(*callbacks, **options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    defaults = {"accelerator": "cpu", "devices": 1, "max_epochs": 1, "default_root_dir": SCRATCH}
    return L.Trainer(callbacks=list(callbacks), **quiet | defaults | options)


class StandIn(L.LightningModule):
    """Takes any batch. Its step waits, as it would for a GPU, or computes."""

    def __init__(self, waits=0.0, computes=0.0):
        super().__init__()
        self.weight, self.waits, self.computes = torch.nn.Parameter(torch.zeros(1)), waits, computes

    def training_step(self, batch):
        time.sleep(self.waits)
        spin(self.computes)
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


class Made(torch.utils.data.Dataset):
    def __init__(self, make, count):
        self.make, self.count = make, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)
