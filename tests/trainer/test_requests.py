"""Loader hooks are called as Lightning alone calls them, and may return anything that it takes."""

from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from kit import Data, Model, Pairs, alarms, profiler, tensors, trainer
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from lightning_dataprof import AutoNormalize, DataProfMixin, check

X, V = tensors(), tensors(20, seed=1)
CALLS = []


class Shards(L.LightningDataModule):
    shard = 0

    def __init__(self, step=None, collate=None):
        super().__init__()
        self.step, self.collate, self.calls = step, collate, []

    def setup(self, stage):
        pass

    def note(self, split):
        CALLS.append(call := (split, self.trainer and self.trainer.current_epoch))
        self.calls.append(call)

    def train_dataloader(self):
        self.note("train")
        self.shard += 1
        collate = {"collate_fn": lambda samples: self.collate(samples)} if self.collate else {}
        return DataLoader(Pairs(X[16 * (self.shard - 1) :][:16], self.step), 8, **collate)

    def val_dataloader(self):
        self.note("val")
        return DataLoader(Pairs(V, self.step), 8)


class Mixed(DataProfMixin, Shards):
    pass


def calls_in(data, *callbacks, **options):
    trainer(*callbacks, max_epochs=3, reload_dataloaders_every_n_epochs=1, **options).fit(Model(), datamodule=data)
    assert data.calls == CALLS and data.shard == 3
    CALLS.clear()
    return data.calls


@pytest.mark.parametrize("options", [{}, {"num_sanity_val_steps": 0}, {"check_val_every_n_epoch": 2}], ids=str)
def test_also_when_the_sanity_check_needs_statistics(options):
    assert calls_in(Shards(AutoNormalize()), profiler(), **options) == calls_in(Shards(), **options)


@pytest.mark.parametrize("collate", [None, torch.utils.data.default_collate], ids=["picklable", "with a lambda"])
@pytest.mark.parametrize("by_hand", [lambda data: data.setup("fit"), check], ids=["setup", "check"])
def test_a_look_by_hand_is_no_call(either_platform, by_hand, collate):
    by_hand(data := Mixed(AutoNormalize(), collate))
    assert data.step.stats.mean == pytest.approx(X[:16].mean((0, 2, 3)).tolist(), abs=1e-6)
    assert calls_in(data) == calls_in(Shards())


def test_setup_by_hand_leaves_a_hook_that_writes_alone(either_platform):
    class Writing(Mixed):
        def note(self, split):
            Path(split).touch()

    (data := Writing()).setup("fit")
    assert not list(Path().iterdir()) and any("writes to a file" in gap for gap in data.report.not_checked)


def test_a_split_that_the_run_never_asks_for_is_said_to_be_unchecked():
    trainer(callback := profiler(), num_sanity_val_steps=0, check_val_every_n_epoch=5).fit(
        Model(), datamodule=Data(Pairs(X), Pairs(V))
    )
    assert callback.report.not_checked == ["val data: the run ended before it asked for them"]


@pytest.mark.parametrize("mode", ["min_size", "max_size_cycle", "max_size", "sequential"])
@pytest.mark.parametrize("sanity", [0, 2])
def test_validation_on_a_combined_loader(mode, sanity):
    class Both(Model):
        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            for x, y in filter(None, [batch] if mode == "sequential" else [batch["a"], batch["b"]]):
                seen.append(len(y))
                F.cross_entropy(self.net(x), y)

    def val():
        return CombinedLoader({"a": DataLoader(Pairs(V), 8), "b": DataLoader(Pairs(tensors(9, seed=2)), 4)}, mode)

    runs = []
    for callbacks in ([], [callback := profiler()]):
        runs.append(seen := [])
        trainer(*callbacks, num_sanity_val_steps=sanity).fit(Both(), DataLoader(Pairs(X), 8), val())
        trainer(*callbacks).validate(Both(), val())
    assert runs[0] == runs[1] and not alarms(callback.report) and callback.report.memory["val[1]"].batch_size == 4
    assert not [gap for gap in callback.report.not_checked if "failed with" in gap]
    assert not alarms(check({"train": DataLoader(Pairs(X), 8), "val": val()}, Both()))
