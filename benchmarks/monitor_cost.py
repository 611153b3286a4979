"""What the callback adds to a step and to the start of a run, beside Lightning's own monitors."""

import statistics
import time

import lightning as L
import torch
import torchvision
from common import SCRATCH, Made, StandIn, photos, side_by_side, trainer
from lightning.pytorch.callbacks import DeviceStatsMonitor, ThroughputMonitor
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from lightning_dataprof import AutoNormalize, DataProfiler, DataProfMixin, check

BLOCK = 50  # steps timed together, so that each block holds one logging point or more


class Net(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net, self.marks = net, []

    def training_step(self, batch, batch_idx):
        if batch_idx % BLOCK == 0:
            if self.device.type == "cuda":
                torch.cuda.synchronize()
            self.marks.append(time.perf_counter())
        x, y = batch if isinstance(batch, list) else (batch["x"], batch["y"])
        return torch.nn.functional.cross_entropy(self.net(x), y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


MONITORS = {
    "none": list,
    "theirs": lambda: [ThroughputMonitor(lambda batch: 8), DeviceStatsMonitor()],
    "ours": lambda: [DataProfiler(verbose=False, budget=0.2)],
}


def step_costs(title, make_net, batch, every, steps=1000, rounds=7, **options):
    """The lower quartile over all blocks of all rounds, which a busy neighbour moves least."""
    blocks = {name: [] for name in MONITORS}
    loader = DataLoader(Made(lambda i: batch, steps), batch_size=None, collate_fn=lambda ready: ready)
    for _ in range(rounds):
        for name, callbacks in MONITORS.items():
            model = Net(make_net())
            trainer(*callbacks(), logger=TensorBoardLogger(SCRATCH), log_every_n_steps=every, **options).fit(
                model, loader
            )
            blocks[name] += [(b - a) / BLOCK * 1e6 for a, b in zip(model.marks[1:], model.marks[2:])]
    bare, theirs, ours = (statistics.quantiles(blocks[name])[0] for name in MONITORS)
    print(
        f"{title}, logging every {every}: a step takes {bare:,.0f} us; theirs add {theirs - bare:,.0f} us, "
        f"ours {ours - bare:,.0f} us ({(ours - bare) / (theirs - bare):.2f} of theirs, {ours / bare - 1:+.1%})",
        flush=True,
    )


def start_costs():
    resize = T.Compose([T.Resize((224, 224)), T.ToTensor()])
    tokens = {f"field{number}": torch.randint(100, (32,)) for number in range(300)}
    tiles = torch.rand(50, 13, 64, 64)
    for title, dataset in {
        "100 rows": TensorDataset(torch.rand(100, 8), torch.arange(100) % 2),
        "5 million rows": TensorDataset(torch.rand(5_000_000, 8), torch.arange(5_000_000) % 2),
        "50,000 rows of 2,000": TensorDataset(torch.rand(50_000, 2000), torch.arange(50_000) % 2),
        "3,000 JPEG 500x375": ImageFolder(photos("usual", 3000), resize),
        "60 JPEG 4000x3000": ImageFolder(photos("large", 60, (4000, 3000)), resize),
        "100,000 13-band tiles": Made(lambda i: (tiles[i % 50] + i / 1e6, i % 2), 100_000),
        "100,000 samples of 300 fields": Made(lambda i: tokens, 100_000),
    }.items():
        train, val = torch.utils.data.random_split(dataset, [0.8, 0.2])
        loaders = DataLoader(train, 4, shuffle=True), DataLoader(val, 4)

        class Checked(DataProfMixin, L.LightningDataModule):
            fail_on = "never"

            def train_dataloader(self, loader=loaders[0]):
                return loader

        class Validated(StandIn):
            def validation_step(self, batch):
                pass

        def fit(*callbacks, loaders=loaders):
            trainer(*callbacks, max_steps=2, logger=TensorBoardLogger(SCRATCH)).fit(Validated(), *loaders)

        contenders = {
            "plain": fit,
            "ours": lambda: fit(DataProfiler(verbose=False)),
            "mixin": lambda: Checked().setup("fit"),
        }
        seconds = side_by_side(contenders)
        print(
            f"{title:<32}callback {seconds['ours'] - seconds['plain']:.2f} s, mixin {seconds['mixin']:.2f} s",
            flush=True,
        )
    folder = ImageFolder(photos("usual", 0), resize)
    normalized = DataLoader(ImageFolder(folder.root, T.Compose([resize, AutoNormalize()])), 4, shuffle=True)
    seconds = side_by_side({
        "check": lambda: check(DataLoader(folder, 32, shuffle=True)),
        "epoch": lambda: sum(1 for _ in DataLoader(folder, 32, num_workers=2)),
        "auto": lambda: trainer(DataProfiler(verbose=False), max_steps=1).fit(StandIn(), normalized),
    }, rounds=1)  # fmt: skip
    print(f"3,000 JPEG: check() {seconds['check']:.1f} s, one loader pass {seconds['epoch']:.1f} s, ", end="")
    print(f"and the start of a fit with AutoNormalize {seconds['auto']:.1f} s")


def main():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    x, y = torch.rand(8, 4), torch.arange(8) % 2
    for every in (1, 50):
        step_costs("trivial model", lambda: torch.nn.Linear(4, 2), [x, y], every)
    wide = {"x": x, "y": y} | {f"field{number}": torch.zeros(8, 32) for number in range(300)}
    step_costs("300 fields", lambda: torch.nn.Linear(4, 2), wide, 50, steps=400, rounds=3)
    torch.set_num_threads(threads)
    if torch.cuda.is_available():
        batch = [torch.rand(128, 3, 224, 224).pin_memory(), torch.arange(128).pin_memory()]
        for every in (1, 50):
            step_costs("ResNet-18 on a GPU", torchvision.models.resnet18, batch, every, 300, 3, accelerator="gpu")
    else:
        print("ResNet-18 on a GPU: not run, there is none")
    start_costs()


if __name__ == "__main__":
    main()
