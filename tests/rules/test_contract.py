"""`Spec`, on samples and on batches."""

import itertools

import pytest
import torch
from kit import (
    Data,
    Pairs,
    alarms,
    fit,
    tensors,
)
from torch.utils.data import IterableDataset

from lightning_dataprof import DataProfError, DataProfMixin, Spec

X = tensors()


class Mixed(DataProfMixin, Data):
    pass


class Late(IterableDataset):
    def __init__(self, odd):
        self.odd = odd

    def __iter__(self):
        return itertools.chain(zip(X, [0, 1, 2] * 16), [self.odd] * 8)


@pytest.mark.parametrize(
    ("expect", "words"),
    [
        ({0: Spec("B 3 H H", torch.float32, (0, 1)), "1": {"shape": "B", "classes": 3}}, None),
        ({0: Spec((None, ..., 16))}, None),
        ({0: Spec("N 3 N _")}, "with N=8"),
        ({0: Spec("3 16 16")}, "starts with the batch axis"),
        ({0: Spec(dtype="uint8")}, "is float32, not uint8"),
        ({0: Spec(range=(-1, 0.5))}, "outside -1..0.5"),
        ({1: Spec(classes=2)}, "2 classes"),
        ({"image": Spec()}, "no field 'image'"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_contracts(expect, words, stream):
    report = fit(Late((X[0], 0)) if stream else Pairs(X), expect=expect, shuffle=False)
    assert alarms(report) == [] if words is None else words in alarms(report)[0]


def test_a_contract_on_the_mixin():
    class Declared(Mixed):
        expect = {0: Spec("B 1 H W")}  # noqa: RUF012

    with pytest.raises(DataProfError, match="contract"):
        Declared(Pairs(X), collate_fn=lambda samples: torch.utils.data.default_collate(samples)).setup("fit")


@pytest.mark.parametrize("wrong", [{"shape": "B 3+1"}, {"dtype": "real"}, {"range": (1, 0)}, {"classes": 0}])
def test_a_wrong_spec_is_refused(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        Spec(**wrong)
