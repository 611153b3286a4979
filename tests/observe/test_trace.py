"""Which steps the tracer sees."""

from pathlib import Path

import pytest
import torch
from kit import (
    Made,
    Pairs,
    only,
    tensors,
)
from torchvision import transforms as T

from lightning_dataprof import check

X = tensors()


TO_TENSOR = T.ToTensor()


@pytest.mark.parametrize(
    "make", [lambda i: TO_TENSOR(X[i]), lambda i: T.Compose([T.ToTensor()])(X[i])], ids=["global", "made on the spot"]
)
def test_steps_are_found_wherever_they_are_kept(make):
    only(check(Made(make)), "ToTensor was given what is already a tensor")


def test_a_builtin_step_is_named():
    only(check(Pairs(X, T.Compose([T.CenterCrop(8), torch.from_numpy]))), "step 2 of 2 (from_numpy)")


def test_an_installed_librarys_workings_are_not_steps(monkeypatch):
    Path("site/tables-1.0.dist-info").mkdir(parents=True)
    Path("site/tables_library.py").write_text("def row(table, index):\n    return table[index] + 0")
    monkeypatch.syspath_prepend(Path("site").resolve())
    row = __import__("tables_library").row
    assert [step.name for step in check(Made(lambda i: row(X, i))).steps["train"]] == ["(sample)"]
