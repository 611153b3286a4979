"""AutoNormalize as a step of albumentations."""

import os

import numpy as np
import pytest
import torch
from kit import Made, Pairs, alarms, assert_matches, fit, masks, pixels, reference

from lightning_dataprof import AutoNormalize, Stats, fill_stats

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks PyPI
A = pytest.importorskip("albumentations")
PICTURES = pixels()


@pytest.mark.parametrize("last", [False, True], ids=["before ToTensorV2", "after it"])
def test_in_a_run(last):
    steps = [AutoNormalize(), A.ToTensorV2()]
    chain = A.Compose([A.HorizontalFlip(), A.RandomBrightnessContrast(), *(steps[::-1] if last else steps)])
    val = Pairs(torch.from_numpy(pixels(seed=1)).permute(0, 3, 1, 2), AutoNormalize())
    report = fit(Made(lambda i: (chain(image=PICTURES[i])["image"], i % 3)), val)
    assert_matches(report.stats["default"], PICTURES, axis=-1)
    assert "RandomBrightnessContrast" in report.stats["default"].left_out and not alarms(report)
    assert "AutoNormalize" in repr(chain)


@pytest.mark.parametrize("kind", [A.Compose, A.ReplayCompose])
def test_masks_boxes_and_keypoints_are_left_alone(kind):
    step = AutoNormalize(stats=Stats([100, 110, 120], [50] * 3))
    boxes, targets = A.BboxParams("pascal_voc", ["labels"]), {"right": "image", "other_mask": "mask"}
    chain = kind([A.NoOp(), step], boxes, A.KeypointParams("xy"), additional_targets=targets)
    rest = {
        "mask": masks()[0],
        "other_mask": masks()[1],
        "bboxes": [[1, 2, 8, 9]],
        "labels": [2],
        "keypoints": [[3, 4]],
    }
    result = chain(image=PICTURES[0], right=PICTURES[1], **rest)
    np.testing.assert_allclose(
        [result["image"], result["right"]], (PICTURES[:2] - np.r_[100, 110, 120]) / 50, atol=1e-6
    )
    for key, given in rest.items():
        np.testing.assert_allclose(result[key], given, atol=1e-5)
    assert result["mask"].dtype == np.uint8 and result["image"].dtype == np.float32


@pytest.mark.parametrize(
    ("key", "data", "axis"),
    [
        ("image", PICTURES[:, :, :5, 0], None),
        ("image", pixels(channels=40, size=8), -1),
        ("images", PICTURES.reshape(12, 4, 16, 16, 3), -1),
    ],
    ids=["narrow and grey", "many bands", "frames"],
)
def test_channels_are_last(key, data, axis):
    chain = A.Compose([AutoNormalize()])
    dataset = Made(lambda i: chain(**{key: data[i]})[key], len(data))
    assert_matches(fill_stats(dataset)["default"], data, axis)
    mean, std = reference([dataset[i] for i in range(len(data))], axis)
    np.testing.assert_allclose([mean, std - 1], 0, atol=1e-5)
    assert dataset[0].shape == data[0].shape
