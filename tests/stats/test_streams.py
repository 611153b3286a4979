"""A stream is read to its end; past the limit, the run goes on comparing."""

import functools
import itertools

import numpy as np
import pytest
import torch
from kit import Model, Stream, alarms, assert_matches, profiler, tensors, trainer
from torch.utils.data import DataLoader

from lightning_dataprof import AutoNormalize, DataProfError, compute_stats
from lightning_dataprof.stats import fitting
from lightning_dataprof.stats.job import Job

ROWS = np.random.default_rng(0).normal(5, 2, (1000, 3)).astype(np.float32)


@pytest.fixture
def low_limit(monkeypatch):
    monkeypatch.setattr(fitting, "Job", functools.partial(Job, max_samples=8000))


def run(make, model=None, workers=0, steps=60):
    step, callback = AutoNormalize(), profiler()
    loader = DataLoader(Stream(lambda: ((step(row), 0) for row in make())), 250, num_workers=workers)
    trainer(callback, max_steps=steps).fit(model or Model(torch.nn.Linear(3, 2)), loader)
    assert step.drift_watch is None
    return callback.report


def test_short_streams():
    x = tensors()
    assert_matches(compute_stats(Stream(lambda: iter([None, *x]))), x)
    assert_matches(compute_stats(sample for sample in x), x)


def test_a_million_samples_sorted_by_shard_are_read_whole():
    shards = [ROWS] * 900 + [ROWS + 10] * 100
    stats = compute_stats(Stream(lambda: itertools.chain(*shards)))
    assert (stats.exact, stats.samples) == (True, 10**6)
    np.testing.assert_allclose(stats.mean, ROWS.mean(0, np.float64) + 1, atol=1e-6)


def test_past_the_limit_values_are_kept_only_if_they_hold_still():
    endless = compute_stats(Stream(lambda: itertools.cycle(ROWS)), max_samples=4000)
    assert not endless.exact and endless.error is None
    assert_matches(endless, ROWS)
    with pytest.raises(DataProfError, match="neither ended nor settled"):
        compute_stats(Stream(lambda: (ROWS[0] + i for i in itertools.count())), max_samples=4000)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "later", [ROWS + np.float32([0, 3, 0]), (ROWS - 5) * np.float32([1, 5, 1]) + 5], ids=["mean", "std"]
)
def test_the_run_notices_when_the_rest_is_different(later, workers, low_limit):
    report = run(lambda: itertools.chain(*[ROWS] * 10, itertools.cycle(later)), workers=workers)
    (text,) = alarms(report)
    assert "stats-changed" in text and "channel 1" in text


def test_rare_values_and_runs_of_one_class_are_no_drift(low_limit):
    def rows():
        rng = np.random.default_rng(0)
        for block in itertools.cycle([ROWS[:500], ROWS[:500] + 10]):
            for row in block:
                yield np.float32([row[0], rng.random() < 0.002, 0])

    assert not alarms(run(lambda: itertools.cycle(list(itertools.islice(rows(), 1000))), steps=200))


def test_weights_that_go_on_with_another_stream_are_told():
    model = Model(torch.nn.Linear(3, 2))
    run(lambda: itertools.chain(*[ROWS] * 5), model)
    assert not alarms(run(lambda: itertools.chain(*[ROWS] * 5), model))
    assert "stats-changed" in alarms(run(lambda: itertools.chain(*[ROWS * 9] * 5), model))[0]
