"""What a dataset gives in place of a sample counts only if the run would get it too."""

import contextlib
import os

import pytest
import torch
from kit import Made, Stream, assert_matches, tensors
from torch.utils.data import DataLoader, get_worker_info
from torchvision import transforms as T

from lightning_dataprof import AutoNormalize, DataProfError, compute_stats, fill_stats

X = tensors()
BLANK = torch.zeros(3, 16, 16)


def or_blank(read):
    def tolerant(index):
        try:
            return read(index)
        except Exception:
            return BLANK

    return tolerant


def test_a_read_that_fails_only_in_a_fork():
    handles = {os.getpid(): X}
    assert_matches(compute_stats(Made(or_blank(lambda i: handles[os.getpid()][i]))), X)


def test_one_such_read_among_many_behind_suppress():
    home = os.getpid()

    def read(index):
        with contextlib.suppress(ZeroDivisionError):
            return X[index] / (1 // (index != 17 or os.getpid() == home))
        return BLANK

    assert_matches(compute_stats(Made(read)), X)


def test_a_read_that_needs_its_random_crop(either_platform):
    crop = T.RandomCrop(8)
    stats = compute_stats(Made(or_blank(lambda i: crop(X[i]).reshape(3, 8, 8))))
    assert stats.left_out == () and min(stats.min) > 0


def test_a_read_that_needs_its_order():
    class Shards(Made):
        def __getitem__(self, index):
            if index % 12 == 0:
                self.shard = dict(enumerate(X[index : index + 12], index))
            try:
                return self.shard[index]
            except KeyError:
                return BLANK

    assert_matches(compute_stats(Shards(None)), X)


@pytest.mark.parametrize("how", [fill_stats, compute_stats])
def test_a_read_that_rejects_what_is_not_normalized_yet(how):
    step = AutoNormalize()

    def read(index):
        try:
            x = step(X[index])
            assert x.min() < 0
        except AssertionError:
            return step(BLANK)
        return x

    stats = how(Made(read))
    assert_matches(stats["default"] if how is fill_stats else stats, X)


def test_a_stream_that_needs_its_worker_is_refused():
    read = or_blank(lambda i: X[i + get_worker_info().id])
    with pytest.raises(DataProfError, match="blank sample"):
        compute_stats(DataLoader(Stream(lambda: map(read, range(40))), 8, num_workers=1))


def test_a_fallback_that_the_run_gets_too_is_counted(either_platform):
    def read(index):
        if index == 17:
            raise FileNotFoundError
        return X[index]

    assert_matches(compute_stats(Made(or_blank(read))), [BLANK if i == 17 else x for i, x in enumerate(X)])


def test_a_cache_that_is_filled_on_a_miss_is_no_fallback(either_platform):
    cache = {}

    def read(index):
        try:
            return cache[index]
        except KeyError:
            return cache.setdefault(index, X[index])

    assert_matches(compute_stats(Made(read)), X)
    assert not cache
