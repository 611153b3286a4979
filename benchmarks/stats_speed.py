"""Normalization statistics against the DataLoader loop that people paste, and against the limits."""

import contextlib
import multiprocessing
import threading
import tracemalloc

import numpy as np
import psutil
import torch
from common import CORES, Made, photos, side_by_side
from PIL import Image
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import transforms as T
from torchvision.datasets import CIFAR10, MNIST, ImageFolder

from lightning_dataprof import ChannelStats, compute_stats


def loop(dataset, workers):
    total = squares = count = 0
    for x, _ in DataLoader(dataset, 64, num_workers=workers):
        axes = (0, *range(2, x.ndim))
        total, squares = total + x.sum(axes).double(), squares + (x * x).sum(axes).double()
        count += x[:, 0].numel()
    return total / count, (squares / count - (total / count) ** 2).sqrt()


def decode(path):
    Image.open(path).load()


def decode_all(folder):
    with multiprocessing.Pool(CORES) as pool:
        pool.map(decode, [path for path, _ in folder.samples], 16)


def compare(title, dataset, rounds=3, workers=(0, CORES), **others):
    results = {}
    contenders = {"ours": lambda: results.update(ours=compute_stats(dataset, 0))}
    contenders |= {count: lambda count=count: results.update(loop=loop(dataset, count)) for count in workers}
    seconds = side_by_side(contenders | others, rounds)
    gap = np.abs(np.array([results["ours"].mean, results["ours"].std]) - np.array(results["loop"])).max()
    ratios = [f"{seconds[count] / seconds['ours']:.1f}x the loop with {count} workers" for count in workers]
    ratios += [f"{seconds[name] / seconds['ours']:.2f}x {name.replace('_', ' ')}" for name in others]
    print(f"{title:<42}{seconds['ours']:7.3f} s   {', '.join(ratios)}; they differ by {gap:.0e}", flush=True)


def stored(kind, data):
    dataset = object.__new__(kind)
    vars(dataset).update(data=data, targets=[0] * len(data), transform=T.ToTensor(), target_transform=None)
    return dataset


def peak_memory(work):
    """Bytes that Python allocates in this process, and bytes that its children do not share with it."""
    sizes, done = [0], threading.Event()

    def sample():
        while not done.wait(0.05):
            with contextlib.suppress(psutil.NoSuchProcess):
                sizes.append(sum(child.memory_full_info().uss for child in psutil.Process().children()))

    threading.Thread(target=sample).start()
    tracemalloc.start()
    work()
    here = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    done.set()
    return here, max(sizes)


def main():
    resize = T.Compose([T.Resize((224, 224)), T.ToTensor()])
    for title, root in {
        "3,000 JPEG 500x375, Resize(224, 224)": photos("usual", 3000),
        "100 JPEG 500x375": photos("few", 100),
        "60 JPEG 4000x3000": photos("large", 60, (4000, 3000)),
        "600 PNG 500x375": photos("png", 600, suffix="png"),
    }.items():
        folder = ImageFolder(root, resize)
        compare(title, folder, workers=(CORES,), decoding_alone=lambda folder=folder: decode_all(folder))
    rng = np.random.default_rng(0)
    cifar, mnist = (
        rng.integers(0, 256, (50_000, 32, 32, 3), np.uint8),
        torch.randint(256, (60_000, 28, 28), dtype=torch.uint8),
    )
    chosen = rng.permutation(50_000)[:45_000]
    compare(
        "CIFAR-like, 50,000",
        stored(CIFAR10, cifar),
        std_mean=lambda: torch.std_mean(torch.from_numpy(cifar).float(), (0, 1, 2)),
    )
    compare(
        "CIFAR-like under Subset, 45,000",
        Subset(stored(CIFAR10, cifar), chosen.tolist()),
        std_mean=lambda: torch.std_mean(torch.from_numpy(cifar[chosen]).float(), (0, 1, 2)),
    )
    compare("MNIST-like, 60,000", stored(MNIST, mnist), std_mean=lambda: torch.std_mean(mnist.float()))
    tiles, table = torch.rand(2000, 13, 64, 64), torch.rand(50_000, 1000)
    compare(
        "13-band tiles in a TensorDataset, 2,000",
        TensorDataset(tiles, torch.zeros(2000)),
        std_mean=lambda: torch.std_mean(tiles, (0, 2, 3)),
    )
    compare(
        "table 50,000 x 1,000 in a TensorDataset",
        TensorDataset(table, torch.zeros(50_000)),
        std_mean=lambda: torch.std_mean(table, 0),
    )
    files = ImageFolder(photos("usual", 0)).samples[:1000]
    compare("own __getitem__: 1,000 JPEG", Made(lambda i: (resize(Image.open(files[i][0])), 0), 1000))
    compare("own __getitem__: 20,000 CIFAR-like", Made(lambda i: (T.functional.to_tensor(cifar[i]), 0), 20_000))
    compare("own __getitem__: 2,000 13-band tiles", Made(lambda i: (tiles[i], 0), 2000))
    compare("own __getitem__: 50,000 rows of 20", Made(lambda i: (table[i, :20], 0), 50_000))
    compare("own __getitem__: 200 rows of 20", Made(lambda i: (table[i, :20], 0), 200), rounds=9)

    batch, metric = torch.rand(64, 3, 224, 224), ChannelStats()
    seconds = side_by_side(
        {"ours": lambda: metric.update(batch), "theirs": lambda: torch.std_mean(batch, (0, 2, 3))}, 9
    )
    ours, theirs = seconds.values()
    print(f"{'ChannelStats, one batch 64x3x224x224':<42}{ours:7.3f} s   {theirs / ours:.2f}x std mean")

    means, noise = rng.normal(0, 0.5, (1_280_000, 3, 1, 1)), rng.normal(0, 0.75**0.5, (997, 3, 16, 16))
    stats = compute_stats(Made(lambda i: means[i] + noise[i % 997], len(means)))
    print(f"1.28 million images, default settings: {stats.provenance}")
    for count in (20_000, 400_000):
        tiny = Made(lambda i: noise[i % 997, :, :4, :4], count)
        here, in_children = peak_memory(lambda tiny=tiny: compute_stats(tiny, 0, workers=1, channel_axis=0))
        print(f"peak MiB for {count:,} samples: {here / 2**20:.1f} here, {in_children / 2**20:.0f} in the child")


if __name__ == "__main__":
    main()
