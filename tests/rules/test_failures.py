"""What is said of samples that cannot be read or collated."""

import lightning as L
import pytest
from kit import (
    Made,
    Model,
    Pairs,
    files,
    fit,
    folder,
    only,
    pixels,
    profiler,
    tensors,
    trainer,
    write_mnist,
)
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision import transforms as T
from torchvision.datasets import MNIST, ImageFolder
from torchvision.transforms import v2

from lightning_dataprof import DataProfError, check

X = tensors()


TO_TENSOR = T.ToTensor()


def test_totensor_given_a_tensor_and_its_usual_workaround(either_platform):
    steps = T.Compose([T.ToTensor(), T.Normalize(0.5, 0.25)])
    nested = Subset(ConcatDataset([Pairs(pixels(), steps), Pairs(X, steps)]), range(40, 60))
    only(
        fit(nested),
        "train data, sample 8," if either_platform == "sealed" else "train data, sample",
        "step 1 of 2 (ToTensor)",
        "already a tensor",
        "needs a PIL",
        "remove ToTensor",
    )
    model = Model(step=lambda net, batch: net(batch[0].float()).mean())
    only(fit(Pairs(pixels().astype(float), steps), model=model), "(ToTensor) did not rescale", "0..255")


@pytest.mark.parametrize("version", [T, v2])
@pytest.mark.parametrize(
    ("mistake", "words"),
    [("three means", "3 means but the image has 1 channel"), ("from .data", "0..255 scale"), ("axis", "extra axis")],
)
def test_mnist_breaks_after_normalize(version, mistake, words):
    digits = MNIST(write_mnist("."))
    raw = digits.data.float()
    values = {"three means": [[0.5] * 3] * 2, "from .data": [[raw.mean()], [raw.std()]]}.get(mistake, [[0.5], [0.5]])
    digits.transform = version.Compose([T.ToTensor(), version.Normalize(*values)])
    digits.data = digits.data.unsqueeze(1) if mistake == "axis" else digits.data
    only(check(DataLoader(digits, 8)), words, "squeeze()" if mistake == "axis" else "AutoNormalize()")


def test_a_transform_applied_twice_through_a_wrapper():
    inner = Pairs(pixels(), TO_TENSOR)
    only(check(Made(lambda i: TO_TENSOR(inner[i][0]))), "applied twice", "of Pairs")


def test_a_step_of_the_users_own_is_diagnosed_by_trying_it():
    def sharpen(image):
        return image.convert("RGB")

    only(
        check(Pairs(pixels(), T.Compose([sharpen, TO_TENSOR]))), "step 1 of 2 (sharpen)", "ndarray", "needs a PIL image"
    )


def test_a_rare_file_names_both_samples_and_the_mode():
    root = folder()
    Image.fromarray(pixels()[0]).convert("L").save(root / "dog" / "010.png")
    only(fit(files(root)), "dog/010.png", "[1, 16, 16]", "[3, 16, 16] in sample", "greyscale", ".convert('RGB')")


def test_check_lists_every_bad_file_by_cause():
    root = folder()
    for name in ("cat/003.png", "fox/044.png"):
        (root / name).write_bytes(b"no image")
    Image.new("RGB", (9, 9), "red").save(root / "dog" / "small.png")
    report = check(DataLoader(ImageFolder(root, T.Compose([T.RandomCrop(12), TO_TENSOR])), 8, shuffle=True))
    assert {f.code: len(f.samples) for f in report.errors} == {"unreadable-file": 2, "transform-input": 1}
    assert report.read == {"train": (49, 49)}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_file_damaged_during_the_run_is_named(workers):
    photos = ImageFolder(folder(), TO_TENSOR)

    class Damage(L.Callback):
        def on_train_epoch_end(self, *_):
            open("photos/dog/022.png", "w").close()

    with pytest.raises(DataProfError, match=r"unreadable-file[\s\S]*dog/022\.png") as caught:
        trainer(profiler(), Damage(), max_epochs=2).fit(Model(), DataLoader(photos, 4, True, num_workers=workers))
    assert "cannot identify" in str(caught.value.__cause__)
