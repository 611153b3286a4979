"""The summary of one value."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from lightning_dataprof.observe.values import describe


@example(96, 3, True)
@given(side=st.integers(32, 400), channels=st.integers(2, 6), last=st.booleans())
def test_every_channel_counts_at_any_size(side, channels, last):
    image = np.zeros((channels, side, side), np.float32)
    image[0] = 1
    value = describe(np.moveaxis(image, 0, -1).copy() if last else image, detail=True)
    assert (value.mean, value.std) == pytest.approx((image.mean(), image.std()), abs=0.01)
    assert value.channel_spans == ((1, 1), *[(0, 0)] * (channels - 1))
