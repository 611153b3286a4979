"""The channel axis is right, or asked for."""

import numpy as np
import pytest
import torch
from kit import Pairs, assert_matches, pixels, tensors

from lightning_dataprof import AutoNormalize, ChannelStats, DataProfError, Stats, compute_stats

MEAN, STD = torch.tensor([1000, 15, 0.5, 0, 70, 3, 180.0]), torch.tensor([10, 8, 0.1, 1, 15, 2, 90.0])


def windows(*shape):
    return torch.randn(*shape, 7) * STD + MEAN


@pytest.mark.parametrize("leading", [(1,), (2,), (3,), (7,), (10,), (24,), (96,), (3, 24), (12, 50), (1, 96)], ids=str)
def test_the_values_tell_features_from_time(leading):
    data = windows(100, *leading)
    assert_matches(compute_stats(Pairs(data)), data, axis=-1)
    assert_matches(compute_stats(data.movedim(-1, 1)), data, axis=-1)


def test_features_that_differ_mildly_in_windows_shaped_like_a_picture():
    data = torch.randn(100, 30, 20) + torch.randn(20)
    assert_matches(compute_stats(data), data, axis=-1)


@pytest.mark.parametrize("shape", [(30, 20), (3, 24)])
def test_features_that_differ_by_degrees(shape):
    data = torch.randn(100, *shape) * torch.logspace(0, 2, shape[1])
    assert_matches(compute_stats(data), data, axis=-1)


def test_windows_of_several_lengths():
    data = [windows(length) for length in (5, 9, 3, 30) * 10]
    assert_matches(compute_stats(data), data, axis=-1)


def test_a_first_batch_as_large_as_the_features():
    metric = ChannelStats()
    metric.update(data := windows(7, 24))
    assert_matches(metric.compute(), data, axis=-1)


def digits():
    """Bright strokes in the middle of a blank square."""
    return np.pad(pixels(100, 8, channels=1)[..., 0], ((0, 0), (3, 3), (3, 3)))


@pytest.mark.parametrize("make", [digits, lambda: pixels(100, 32)[:, :20, :, 0], lambda: torch.rand(5, 28, 28)])
def test_grey_pictures_are_one_channel(make):
    assert_matches(compute_stats(data := make()), data, axis=None)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(50, 24, 7),
        lambda: torch.randn(9, 40, 16, 16),
        lambda: torch.randn(50, 4, 100) + torch.randn(100) * 5,
        lambda: torch.randn(50, 20, 20) + torch.randn(20) * 5,
        lambda: torch.randn(50, 5, 6) + torch.randn(6) * 5 + torch.randn(5, 1) * 5,
    ],
    ids=["alike on both axes", "a volume", "values against shape", "square", "unlike on both axes"],
)
def test_where_nothing_tells_it_asks(make):
    with pytest.raises(DataProfError, match=r"cannot tell the channel axis[\s\S]*channel_axis="):
        compute_stats(data := make())
    assert_matches(compute_stats(data, channel_axis=-1), data, axis=-1)


@pytest.mark.parametrize("stated", ["auto", -1])
@pytest.mark.parametrize("leading", [(), (7,), (32,), (32, 96), (7, 96), (7, 7), (7, 7, 7)], ids=str)
def test_pinned_values_find_their_axis_in_a_batch_of_any_size(leading, stated):
    data = windows(*leading)
    step = AutoNormalize(stats=Stats(MEAN, STD), channel_axis=stated)
    torch.testing.assert_close(step(data), (data - MEAN) / STD)


def test_an_axis_stated_for_a_sample_is_not_the_batchs():
    rows, signals = windows(7), windows(7, 50).transpose(1, 2)
    for step in (
        AutoNormalize(stats=Stats(MEAN, STD), channel_axis=0),
        AutoNormalize(stats=Stats(MEAN, STD, channel_axis=0)),
    ):
        torch.testing.assert_close(step(rows), (rows - MEAN) / STD)
        torch.testing.assert_close(step(signals), (signals - MEAN[:, None]) / STD[:, None])


def test_pinned_values_ask_if_nothing_tells_and_go_by_earlier_batches_if_those_did():
    step, mean = AutoNormalize(stats=Stats(torch.arange(7) / 10, [1] * 7)), torch.arange(7) / 10
    short = torch.randn(7, 96, 7)
    with pytest.raises(DataProfError, match="cannot tell which axis"):
        step(short)
    step(torch.randn(32, 96, 7))
    torch.testing.assert_close(step(short), short - mean)


def test_three_pictures_are_a_batch():
    step, mean = AutoNormalize(stats=Stats([0.1, 0.2, 0.3], [1] * 3)), torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)
    torch.testing.assert_close(step(tensors(3)), tensors(3) - mean)
    with pytest.raises(DataProfError, match="normalize-channels"):
        step(tensors(3, channels=1))


def test_values_computed_channels_last_can_be_pinned_on_channels_first():
    step = AutoNormalize(stats=compute_stats(pixels() / 255))
    assert step(tensors()).mean((0, 2, 3)).abs().max() < 1e-5


def test_float16_far_from_zero_stays_finite():
    data = torch.tensor([[-60_000.0], [60_000], [60_000], [60_000]]).half()
    result = AutoNormalize(stats=compute_stats(data))(data)
    torch.testing.assert_close(result, torch.tensor([[-(3**0.5)], *[[3**-0.5]] * 3]).half())
