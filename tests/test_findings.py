"""Findings, and the log that keeps them."""

import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import (
    Data,
    Model,
    Pairs,
    profiler,
    tensors,
    trainer,
)
from torchvision import transforms as T

from lightning_dataprof import DataProfError, DataProfWarning, Finding

X = tensors()


TO_TENSOR = T.ToTensor()


def test_fail_on_and_ignore():
    suspicious, broken = Data(Pairs(X * 255), Pairs(tensors(seed=1) * 255)), Data(Pairs(X, TO_TENSOR))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer(profiler(), max_epochs=2).fit(Model(), datamodule=suspicious)
        trainer(profiler(fail_on="warning", ignore=["input-scale"])).fit(Model(), datamodule=suspicious)
    assert [warning.category for warning in caught].count(DataProfWarning) == 1
    with pytest.raises(DataProfError, match="input-scale"):
        trainer(profiler(fail_on="warning")).fit(Model(), datamodule=suspicious)
    with pytest.raises(TypeError, match="pic should be"), pytest.warns(DataProfWarning, match="transform-input"):
        trainer(profiler(fail_on="never")).fit(Model(), datamodule=broken)
    for options in ({"fail_on": "off"}, {"ignore": ["no-such-code"]}, {"budget": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            profiler(**options)


@given(st.lists(st.text(max_size=3000), min_size=4, max_size=4))
def test_a_finding_is_short_and_cannot_steer_a_terminal(texts):
    text = str(Finding("code", "error", *(text * 5 for text in texts)))
    assert len(text) < 900 and text.replace("\n", "").isprintable()
