"""What each field is taken for."""

import pytest
import torch
from kit import Made, masks, tensors
from torchvision import tv_tensors

from lightning_dataprof.observe.ahead import read_anyhow
from lightning_dataprof.observe.loader import Loader
from lightning_dataprof.observe.roles import Role
from lightning_dataprof.observe.values import describe

X, IDS = tensors(), torch.tensor(masks())
BOXES = tv_tensors.BoundingBoxes(torch.rand(9, 4), format="XYWH", canvas_size=(16, 20))


@pytest.mark.parametrize(
    ("make", "roles"),
    [
        (lambda i: (X[i], i % 3), [Role.IMAGE, Role.LABEL]),
        (lambda i: (X[i], IDS[i]), [Role.IMAGE, Role.MASK]),
        (lambda i: (X[i], IDS[i] / 255), [Role.IMAGE, Role.MASK]),
        (lambda i: (X[i], X[i, :1]), [Role.IMAGE, Role.IMAGE]),
        (lambda i: (X[i], BOXES, torch.rand(9, 4)), [Role.IMAGE, Role.BOXES, Role.BOXES]),
        (lambda i: (X[i], torch.rand(5, 17, 2)), [Role.IMAGE, Role.KEYPOINTS]),
        (lambda i: (torch.rand(96, 12), 0.5), [Role.SIGNAL, Role.UNKNOWN]),
        (lambda i: (torch.rand(12), "name"), [Role.TABLE_ROW, Role.UNKNOWN]),
        (lambda i: {"ids": torch.arange(12), "seen": torch.ones(12).long()}, [Role.TOKENS, Role.ATTENTION_MASK]),
    ],
)
def test_roles(make, roles):
    assert list(read_anyhow(Loader.of(Made(make, 16)), 10).roles.values()) == roles


def test_boxes_keep_their_format_and_canvas():
    value = describe(BOXES)
    assert (value.box_format, value.canvas, value.chw) == ("XYWH", (16, 20), None)
