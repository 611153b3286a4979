"""`check`."""

import random

import torch
from kit import (
    Data,
    Model,
    Pairs,
    convnet,
    only,
    tensors,
)
from torch import nn

from lightning_dataprof import check

X = tensors()


def test_check_tries_the_model_and_leaves_it_alone():
    model = Model(nn.Sequential(nn.BatchNorm2d(3), convnet(classes=2)))
    state = random.getstate(), torch.get_rng_state()
    only(check(Data(Pairs(X)), model), "label 2")
    only(check(Pairs(X), convnet(channels=1)), "expects 1 channel")
    assert model.net[0].num_batches_tracked == 0 and random.getstate() == state[0]
