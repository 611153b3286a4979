"""Unusual pipelines with nothing wrong in them. None may raise a warning, or change the weights."""

import copy
import random
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from kit import (
    Data,
    Made,
    Model,
    Pairs,
    alarms,
    convnet,
    folder,
    masks,
    pixels,
    profiler,
    same_weights,
    seed_all,
    tensors,
    trainer,
)
from PIL import Image
from torch import nn
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    IterableDataset,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

X, V, IDS = tensors(), tensors(24, seed=1), torch.tensor(masks()).long()
IMAGENET = T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
CASES = {}


def case(build):
    CASES[build.__name__] = build


def stepping(net, step):
    return Model(net, step=step)


def rows(n, seed=0, width=6):
    return torch.randn(n, width, generator=torch.Generator().manual_seed(seed))


@case
def unnormalized_by_design():
    return Model(), Data(Pairs(X), Pairs(V))


@case
def raw_bytes_into_batch_norm():
    return Model(nn.Sequential(nn.BatchNorm2d(3), convnet())), Data(Pairs(X * 255), Pairs(V * 255))


@case
def caffe_style_centring():
    step = T.Normalize((120, 110, 95), (1, 1, 1))
    return Model(), Data(Pairs(X * 255, step), Pairs(V * 255, step))


@case
def pretrained_constants_on_dark_pictures():
    return Model(), Data(Pairs(X * 0.15, IMAGENET), Pairs(V * 0.15, IMAGENET))


@case
def scaling_written_as_a_normalize():
    step = T.Compose([T.Normalize(0, 255), T.Normalize(0.5, 0.5)])
    return Model(), Data(Pairs(X * 255, step), Pairs(V * 255, step))


@case
def heavy_class_imbalance():
    labels = [0] * 46 + [1, 2]
    sampler = WeightedRandomSampler([1] * 46 + [20, 20], 48)
    return Model(), Data(Pairs(X, targets=labels), Pairs(V, targets=[0] * 24), sampler=sampler, shuffle=False)


@case
def sparse_masks_with_void_pixels():
    sparse = torch.zeros_like(IDS)
    sparse[5, :2, :2], sparse[:, -1] = 1, 255
    return Model(nn.Conv2d(3, 2, 1), nn.CrossEntropyLoss(ignore_index=255)), Data(Pairs(X, targets=sparse))


@case
def mostly_black_background():
    dark = torch.zeros(48, 1, 16, 16)
    dark[:, :, 7:9, 7:9] = X[:, :1, 7:9, 7:9]
    return Model(convnet(1)), Data(Pairs(dark, T.Normalize(dark.mean(), dark.std())))


@case
def masked_nan_in_targets():
    targets = rows(48, 1, 2)
    targets[::5, 0] = float("nan")

    def loss(out, y):
        return F.mse_loss(out[~y.isnan()], y[~y.isnan()])

    return Model(nn.Linear(6, 2), loss), Data(Pairs(rows(48), targets=targets))


@case
def nan_inputs_filled_in_the_step():
    x = rows(48)
    x[::3, 2] = float("nan")
    return stepping(nn.Linear(6, 3), lambda net, b: F.cross_entropy(net(b[0].nan_to_num()), b[1])), Data(Pairs(x))


@case
def test_time_augmentation():
    flip = T.RandomHorizontalFlip()

    def step(net, batch):
        return F.cross_entropy(net(batch[0].flatten(0, -4)).view(len(batch[1]), -1, 3).mean(1), batch[1])

    return stepping(convnet(), step), Data(Pairs(X, flip), Pairs(V, lambda x: torch.stack([flip(x) for _ in range(4)])))


@case
def denoising_autoencoder():
    noise = v2.GaussianNoise()
    pairs = [Made(lambda i, x=x: (noise(x[i]), x[i]), len(x)) for x in (X, V)]
    return Model(nn.Conv2d(3, 3, 1), F.mse_loss), Data(*pairs)


@case
def duplicate_rows_in_a_table():
    return Model(nn.Linear(3, 3)), Data(*(Pairs((rows(n, n, 3) > 0).float()) for n in (96, 48)))


@case
def a_table_in_raw_units():
    units = torch.tensor([1, 10, 30, 0.01, 5, 80])
    return Model(nn.Linear(6, 3)), Data(Pairs(rows(48).abs() * units), Pairs(rows(24, 1).abs() * units))


@case
def soft_labels_from_mixup_in_collate():
    mixup = v2.MixUp(num_classes=3)
    return Model(), Data(Pairs(X), collate_fn=lambda samples: mixup(*default_collate(samples)))


@case
def collate_drops_bad_samples():
    data = Made(lambda i: None if i % 11 == 0 else (X[i], i % 3))
    return Model(), Data(data, collate_fn=lambda samples: default_collate([s for s in samples if s is not None]))


@case
def labels_shifted_and_filtered_in_the_step():
    def step(net, batch):
        keep = batch[1] > 0
        return F.cross_entropy(net(batch[0])[keep], batch[1][keep] - 1)

    return stepping(convnet(), step), Data(Pairs(X, targets=[1, 2, 3, 1, 2, -1] * 8))


@case
def a_step_that_skips_what_it_cannot_take():
    def step(net, batch):
        try:
            return F.cross_entropy(net(batch[0]), batch[1])
        except IndexError:
            return None

    return stepping(convnet(), step), Data(Pairs(X, targets=[0, 1] * 23 + [9, 0]))


@case
def ragged_detection_targets():
    data = Made(lambda i: (tensors(1, 12 + i % 4, i)[0], {"boxes": torch.rand(i % 3, 4), "note": None}))
    model = stepping(convnet(), lambda net, b: sum(net(x[None]).square().mean() for x in b[0]))
    return model, Data(data, collate_fn=lambda samples: tuple(zip(*samples)))


@case
def buckets_of_equal_length():
    data = Made(lambda i: (torch.randint(20, (5 + i // 8,)), i % 3))
    buckets = [list(range(start, start + 8)) for start in range(0, 48, 8)]
    return Model(nn.EmbeddingBag(20, 3)), Data(DataLoader(data, batch_sampler=buckets))


@case
def sizes_vary_with_batches_of_one():
    return Model(), Data(Made(lambda i: (tensors(1, 10 + i % 5, i)[0], i % 3), 20), batch_size=1)


@case
def a_bad_sample_that_drop_last_never_reaches():
    return Model(), Data(Made(lambda i: (X[i], i % 3), 49), shuffle=False, drop_last=True)


@dataclass
class Record:
    image: torch.Tensor
    label: torch.Tensor
    extra: None = None


@case
def dataclass_batches():
    model = stepping(convnet(), lambda net, b: F.cross_entropy(net(b.image), b.label))
    return model, Data(Pairs(X), collate_fn=lambda samples: Record(*default_collate(samples)))


@case
def named_tuples_of_thirteen_bands():
    Tile, bands = namedtuple("Tile", "bands label"), tensors(channels=13) * 4000
    return Model(convnet(13)), Data(Made(lambda i: Tile(T.Normalize(1800, 600)(bands[i]), i % 3)))


@case
def volumes():
    net = nn.Sequential(nn.Conv3d(1, 3, 3), nn.AdaptiveAvgPool3d(1), nn.Flatten())
    return Model(net), Data(Pairs(torch.randn(24, 1, 6, 8, 8)))


@case
def quiet_and_loud_audio():
    net = nn.Sequential(nn.Conv1d(1, 3, 9), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    loudness = torch.tensor([0.001, 0.3]).repeat(24).view(48, 1, 1)
    return Model(net), Data(Pairs(torch.randn(48, 1, 400) * loudness))


@case
def time_first_sequences():
    def collate(samples):
        return torch.stack([x for x, _ in samples], 1), torch.tensor([y for _, y in samples])

    model = stepping(nn.GRU(4, 3), lambda net, b: F.cross_entropy(net(b[0])[0][-1], b[1]))
    return model, Data(Pairs(torch.randn(48, 8, 4)), collate_fn=collate)


@case
def pairwise_differences_on_purpose():
    def step(net, batch):
        scores = net(batch[0]).squeeze(1)
        return ((scores[:, None] - scores[None]) - (batch[1][:, None] - batch[1][None])).square().mean()

    return stepping(nn.Linear(6, 1), step), Data(TensorDataset(rows(48), rows(48, 1)[:, 0]))


@case
def image_and_mask_under_one_seed():
    flip = T.RandomHorizontalFlip()

    def scene(i):
        state = torch.get_rng_state()
        image = flip(X[i])
        torch.set_rng_state(state)
        return image, flip(IDS[i])

    return Model(nn.Conv2d(3, 3, 1)), Data(Made(scene))


@case
def joint_v2_transforms():
    joint = v2.Compose([v2.RandomResizedCrop(12), v2.RandomRotation(10), v2.Normalize([0.5], [0.5])])
    return Model(nn.Conv2d(3, 3, 1)), Data(Made(lambda i: joint(tv_tensors.Image(X[i]), tv_tensors.Mask(IDS[i]))))


@case
def random_masks_for_inpainting():
    flip = T.RandomHorizontalFlip()
    data = Made(lambda i: (flip(X[i]), (torch.rand(1, 16, 16) > 0.5).float()))
    return stepping(nn.Conv2d(3, 3, 1), lambda net, b: F.mse_loss(net(b[0] * b[1]), b[0])), Data(data)


@case
def members_with_statistics_of_their_own():
    return Model(), Data(ConcatDataset([Pairs(X, T.Normalize(0.45, 0.15)), Pairs(V * 0.5, T.Normalize(0.22, 0.07))]))


@case
def grey_and_palette_files_converted():
    root = folder()
    Image.fromarray(pixels(1, seed=5)[0]).convert("P").save(root / "cat" / "palette.png")
    Image.fromarray(pixels(1, seed=6)[0]).convert("L").save(root / "dog" / "grey.png")
    return Model(), Data(ImageFolder(root, T.ToTensor()))


@case
def train_is_normalized_on_the_device():
    class OnDevice(Data):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return (IMAGENET(batch[0]), batch[1]) if self.trainer.training else batch

    return Model(), OnDevice(Pairs(X), Pairs(V, IMAGENET))


@case
def a_dataset_that_a_start_hook_completes():
    data = Pairs([None] * 48)

    class Filling(Model):
        def on_train_epoch_start(self):
            data.inputs = X

    return Filling(), Data(data, Pairs(V))


@case
def a_dataset_that_needs_its_worker():
    def start(worker):
        get_worker_info().dataset.inputs = X

    return Model(), Data(Pairs([None] * 48), num_workers=2, worker_init_fn=start)


@case
def a_generator_reseeded_in_each_worker():
    class Noisy(Pairs):
        rng = np.random.default_rng(0)

        def __getitem__(self, i):
            return X[i] + 0.01 * self.rng.random(), i % 3

    def start(worker):
        get_worker_info().dataset.rng = np.random.default_rng(get_worker_info().seed)

    return Model(), Data(Noisy(X), num_workers=2, worker_init_fn=start)


@case
def a_stream_drawn_with_replacement():
    class Drawn(IterableDataset):
        def __iter__(self):
            return ((X[i], i % 3) for i in random.choices(range(48), k=120))

    return Model(), Data(Drawn(), shuffle=False, num_workers=2)


@case
def a_dataset_that_reads_whole_batches():
    class Batched(Made):
        def __getitem__(self, index):
            raise NotImplementedError

        def __getitems__(self, indices):
            return X[indices], torch.tensor(indices) % 3

    return Model(), Data(Batched(None), collate_fn=copy.copy)


@pytest.mark.parametrize("name", CASES)
def test_healthy(name, recwarn):
    models = []
    for callbacks in ([], [callback := profiler()]):
        seed_all()
        model, data = CASES[name]()
        trainer(*callbacks).fit(model, datamodule=data)
        models.append(model)
    assert not alarms(callback.report)
    assert not [warning for warning in recwarn if warning.category.__name__ == "DataProfWarning"]
    assert same_weights(*models)
