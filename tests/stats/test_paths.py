"""Every way to the statistics gives what float64 gives, on generated shapes, dtypes and orders."""

import multiprocessing
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import Pairs, Stream, reference
from torch.utils.data import DataLoader

from lightning_dataprof import AutoNormalize, ChannelStats, compute_stats, fill_stats
from lightning_dataprof.findings import Log
from lightning_dataprof.observe.loader import Loader
from lightning_dataprof.observe.machine import Ranks
from lightning_dataprof.stats import indexed
from lightning_dataprof.stats.ownership import NothingPastLoader, Statistics

LAYOUTS = [
    ((6,), 0),
    ((3, 7), 1),
    ((24, 7), 1),
    ((7, 24), 0),
    ((2, 200), 0),
    ((1, 5, 7), 0),
    ((3, 8, 8), 0),
    ((9, 9, 3), 2),
    ((13, 6, 6), 0),
    ((2, 5, 6, 7), 0),
]


@st.composite
def arrays(draw):
    """Samples whose channels lie apart, with the axis of those."""
    (shape, axis), count = draw(st.sampled_from(LAYOUTS)), draw(st.integers(16, 60))
    dtype = draw(st.sampled_from(["uint8", "int16", "uint16", "int64", "float16", "float32", "float64"]))
    offset = draw(
        st.sampled_from([0, {"uint8": 0, "int16": -30_000, "uint16": 65_000, "float16": 900}.get(dtype, 1e6)])
    )
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    levels = rng.permutation(np.linspace(20, 230, shape[axis])).reshape(-1, *[1] * (len(shape) - axis - 1))
    data = (rng.uniform(-5, 5, (count, *shape)) + rng.uniform(-3, 3, (count, *[1] * len(shape))) + levels) + offset
    ascending = np.argsort(data.reshape(count, -1).mean(1))
    order = draw(st.sampled_from([np.arange(count), ascending, ascending[::-1]]))
    return data[order].astype(dtype), axis


@dataclass(frozen=True)
class TwoRanks(Ranks):
    other: Any = None

    def gather(self, mine):
        if self.rank == 0:
            self.other.send(mine)
            return [mine, self.other.recv()]
        theirs = self.other.recv()
        self.other.send(mine)
        return [theirs, mine]


def on_two_ranks(shares):
    def work(rank):
        step = AutoNormalize()
        ranks = TwoRanks(rank, 2, 2, ends[rank])
        Statistics(Log(), NothingPastLoader()).fill([Loader.of(Pairs(shares[rank], step))], ranks)
        return step.stats

    ends = multiprocessing.Pipe()
    other = multiprocessing.get_context("fork").Process(target=lambda: ends[1].send(work(1)))
    other.start()
    own, theirs = work(0), ends[0].recv()
    other.join()
    assert own == theirs
    return own


def through_a_step(data):
    step = AutoNormalize()
    return fill_stats(Stream(lambda: map(step, data)))["default"]


@settings(max_examples=15)
@given(arrays())
def test_every_path_agrees_with_float64(drawn):
    array, axis = drawn
    data, metric = torch.from_numpy(array), ChannelStats()
    for batch in data.split(16):
        metric.update(batch)
    with mock.patch.object(indexed, "_LARGEST_CHUNK", 7):
        found = {
            "fast": compute_stats(array),
            "plain": compute_stats(Pairs(data)),
            "stream": compute_stats(Stream(lambda: iter(data))),
            "stream of batches": compute_stats(DataLoader(Stream(lambda: iter(data.split(5))), None)),
            "step in a stream": through_a_step(data),
            "ranks that share the data": on_two_ranks([data, data]),
            "ranks with their own": on_two_ranks([data[:8], data[8:]]),
            "metric": metric.compute(),
        }
        with mock.patch("lightning_dataprof.observe.child._seal_holds", lambda: False):
            found["no fork"] = fill_stats(Pairs(data, AutoNormalize()))["default"]
            found["stream with no fork"] = through_a_step(data)
    mean, std = reference(array, axis)
    for path, stats in found.items():
        np.testing.assert_allclose([stats.mean, stats.std], [mean, std], rtol=1e-9, err_msg=path)
        assert (stats.samples, stats.exact, stats.error) == (len(data), True, 0), path
        assert (min(stats.min), max(stats.max)) == (array.min(), array.max()), path


@settings(max_examples=15)
@given(arrays())
def test_what_comes_out_is_standardized_in_any_dtype(drawn):
    array, axis = drawn
    step = AutoNormalize()
    fill_stats(Pairs(array, step))
    for result in (step(torch.from_numpy(array)), [step(sample) for sample in array]):
        mean, std = reference(result, axis)
        np.testing.assert_allclose([mean, std - 1], 0, atol=1e-3)
