"""Run by test_distributed.py, under each launcher. Every process writes down what it ended with."""

import argparse
import contextlib
import json
import os
import time
from pathlib import Path
from unittest import mock

import torch
from kit import Data, Made, Model, Pairs, profiler, seed_all, tensors, trainer
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, IterableDataset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from lightning_dataprof import AutoNormalize, ChannelStats, DataProfError, DataProfMixin, compute_stats

X = tensors(101)
MANY = torch.randn(40_000, 3, 5, 5, generator=torch.Generator().manual_seed(0)) * 0.2


def rank():
    return torch.distributed.get_rank()


class Mixed(DataProfMixin, Data):
    pass


class SlowOnRankOne(Pairs):
    def __getitem__(self, index):
        time.sleep(0.01 * rank())
        return super().__getitem__(index)


class BadOnRankOne(IterableDataset):
    def __iter__(self):
        return ((X[i], 9 if i == 40 and rank() == 1 else 0) for i in range(96))


def fit(options, data, model=None, callback=True, **more):
    seed_all()
    callback, model = profiler() if callback else None, model or Model()
    run = trainer(
        *filter(None, [callback]), strategy=options.strategy, devices=options.devices, num_nodes=options.nodes, **more
    )
    try:
        run.fit(model, datamodule=data)
    except DataProfError as error:
        return str(error)
    return run, model, callback and callback.report


def healthy(options):
    data = Mixed(SlowOnRankOne(X, AutoNormalize()), Pairs(tensors(seed=1), AutoNormalize()), Pairs(X, AutoNormalize()))
    run, model, report = fit(options, data, logger=CSVLogger(".", version=0))
    plain = fit(options, Data(Pairs(X, data.stats.normalize())), callback=False)[1]
    run.test(model, datamodule=data, verbose=False)
    speed = report.speed["train"]
    return {
        "stats": data.stats == compute_stats(Pairs(X)),
        "same weights": all(map(torch.equal, model.parameters(), plain.parameters())),
        "read": report.read["train"],
        "slowest": speed.slowest_rank,
        "alarms": len(report.warnings),
    }


def shared_work(options):
    outcomes, step = {}, AutoNormalize(tolerance=0.03)

    def row(i):
        return step(MANY[i]), 0

    report = fit(options, Data(Made(row, len(MANY))), max_steps=1)[2]
    alone = compute_stats(Made(MANY.__getitem__, len(MANY)), 0.03)
    outcomes["sampled"] = report.stats["default"] == alone and not alone.exact
    own = Data(DataLoader(Pairs(X[:40] if rank() else X[40:80] * 0.5, AutoNormalize()), 8))
    expected = red_mean(torch.cat([X[:40], X[40:80] * 0.5]))
    outcomes["own shards"] = (
        abs(fit(options, own, use_distributed_sampler=False)[2].stats["default"].mean[0] - expected) < 1e-6
    )
    for name, home in (("shared cache", "home"), ("own cache", f"home{rank()}"), ("half a cache", f"home{2 * rank()}")):
        os.environ["TORCH_HOME"] = home
        photos = ImageFolder("photos", T.Compose([T.ToTensor(), AutoNormalize()]))
        means = [fit(options, Data(photos), max_steps=1)[2].stats["default"].mean for _ in range(2)]
        outcomes[name] = means[0] == means[1] and len(list(Path(home, "lightning_dataprof").glob("*.json"))) == 1
    metric = ChannelStats(3)
    metric.update(X if rank() else X[:0])
    outcomes["metric"] = abs(metric.compute().mean[0] - red_mean(X)) < 1e-9
    outcomes["rank zero only"] = fit(options, Data(Pairs(X)), callback=rank() == 0)[0].global_step == 7
    outcomes["no last collective"] = collectives_after_the_end(options) == []
    outcomes["shared disk cache"] = shares_a_cache(options)
    outcomes["bad sample"] = fit(options, Data(Made(lambda i: (X[i], 0 // (i - 77)), 101)))
    outcomes["bad label"] = fit(options, Data(BadOnRankOne(), shuffle=False))
    return outcomes


def collectives_after_the_end(options):
    """Rank zero may work in `on_train_end` for longer than the others would wait in one."""
    made = []

    class Ending(Model):
        def on_train_end(self):
            patches.enter_context(mock.patch("torch.distributed.all_gather_object", lambda *args: made.append(args)))
            time.sleep(3 * (rank() == 0))

    with contextlib.ExitStack() as patches:
        fit(options, Data(Pairs(X)), Ending())
    return made


def shares_a_cache(options):
    step = AutoNormalize()

    def read(i):
        if not Path(f"{i}.pt").exists():
            torch.save(X[i].clone(), f"{i}.pt")
        return step(torch.load(f"{i}.pt")), 0

    stats = fit(options, Data(Made(read, len(X))), max_steps=1)[2].stats["default"]
    return abs(stats.mean[0] - red_mean(X)) < 1e-6


def red_mean(x):
    return x[:, 0].double().mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("strategy")
    parser.add_argument("devices", type=int)
    parser.add_argument("nodes", type=int)
    options = parser.parse_args()
    outcomes = healthy(options)
    name = f"rank{os.environ.get('RANK') or os.environ.get('LOCAL_RANK', 0)}.json"
    if options.strategy == "ddp":
        outcomes |= shared_work(options)
    Path(name).write_text(json.dumps(outcomes))
    deadline = time.monotonic() + 30  # a rank that has failed stays alive, as in a notebook or a sweep
    while options.strategy == "ddp" and len(list(Path().glob("rank*.json"))) < 2 and time.monotonic() < deadline:
        time.sleep(0.1)
    Path(f"{name}.alone" if time.monotonic() > deadline else f"{name}.together").touch()
