"""The structure of batches."""

import numpy as np
import pytest
import torch

from lightning_dataprof.observe.fields import count_samples


@pytest.mark.parametrize(
    ("batch", "hint", "samples"),
    [
        ((torch.zeros(5, 3), torch.zeros(5)), 8, 5),
        (([torch.zeros(8, 3)] * 2, torch.zeros(8), ["a"] * 8), None, 8),
        ({"image": torch.zeros(6, 1, 2, 2), "label": torch.zeros(6, 1, 2, 2)}, 2, 6),
        (
            ([torch.zeros(3, 4, 4), torch.zeros(3, 5, 5)], [{"boxes": np.zeros((7, 4))}, {"boxes": np.zeros((1, 4))}]),
            4,
            2,
        ),
        ((torch.zeros(35, 20), torch.zeros(35, 20)), 20, 20),
        ((torch.zeros(91), torch.zeros(4), torch.zeros(4)), None, 4),
    ],
    ids=["short", "two views", "several crops", "ragged", "time first", "flat tokens with offsets"],
)
def test_counting_samples(batch, hint, samples):
    assert count_samples(batch, hint) == samples
