"""A checkpoint remembers how its input was prepared."""

import pytest
import torch
from kit import Data, Model, Pairs, alarms, convnet, profiler, tensors, trainer
from torchvision import transforms as T

from lightning_dataprof import AutoNormalize, DataProfMixin, compute_stats

X, TEST = tensors(), tensors(seed=1)
TABLE = torch.randn(96, 3, generator=torch.Generator().manual_seed(0)) * 2 + 7
OWN, HALVES = compute_stats(X).normalize(), T.Normalize([0.5] * 3, [0.5] * 3)


def after_training(train, test, make=Model, how="test", batch_size=8):
    (run := trainer(profiler())).fit(make(), datamodule=Data(train, batch_size=batch_size))
    run.save_checkpoint("a.ckpt", weights_only=True)
    data = test if isinstance(test, Data) else Data(test=test, batch_size=batch_size)
    getattr(trainer(callback := profiler()), how)(make(), datamodule=data, ckpt_path="a.ckpt")
    return callback.report


class Hooked(Data):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return self.step(batch[0]), batch[1]


def hooked(step, dataset):
    (data := Hooked(test=dataset)).step = step
    return data


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize("how", ["test", "predict"])
@pytest.mark.parametrize(
    ("make", "other", "words"),
    [
        (AutoNormalize, None, "add AutoNormalize()"),
        (lambda: OWN, None, "layer net.0 (Conv2d) gets values in"),
        (lambda: OWN, HALVES, "were trained with Normalize"),
        (lambda: None, OWN, "was trained on"),
        (lambda: None, lambda x: x * 255, "was trained on"),
        (lambda: None, lambda x: x.flip(0), "BGR"),
    ],
)
def test_other_preprocessing_is_a_warning_and_the_same_is_none(make, other, words, how, batch_size):
    options = {"how": how, "batch_size": batch_size}
    (text,) = alarms(after_training(Pairs(X, make()), Pairs(TEST, other), **options))
    assert "split-preprocessing" in text and words in text
    assert not alarms(after_training(Pairs(X, make()), Pairs(TEST, make()), **options))


def test_a_raw_table():
    report = after_training(Pairs(TABLE[:48], AutoNormalize()), Pairs(TABLE[48:]), lambda: Model(torch.nn.Linear(3, 3)))
    assert len(alarms(report)) == 1


def test_a_transfer_hook_that_rescales():
    assert len(alarms(after_training(Pairs(X), hooked(lambda x: x * 255, Pairs(TEST))))) == 1


@pytest.mark.parametrize(
    "test",
    [
        Pairs(TEST, OWN),
        Pairs(TEST, lambda x: (x - 0.44) / 0.15),
        Pairs(TEST * 255, T.Normalize([255 * one for one in OWN.mean], [255 * one for one in OWN.std])),
        Pairs(TEST[:1] * 0.2, OWN),
        hooked(OWN, Pairs(TEST)),
    ],
    ids=["a plain Normalize", "by hand", "on bytes", "one dark picture", "in a transfer hook"],
)
def test_the_same_preprocessing_written_otherwise_is_healthy(test):
    report = after_training(Pairs(X, AutoNormalize()), test)
    assert not alarms(report) and not report.stats and "mean=" not in str(report)


def test_statistics_that_a_dataset_holds_and_does_not_apply_are_not_shown():
    (test := Pairs(TEST)).for_training = AutoNormalize()
    report = after_training(Pairs(X, AutoNormalize()), test)
    assert not report.stats and len(alarms(report)) == 1


def test_the_mixin_alone_compares_the_samples():
    class Mixed(DataProfMixin, Data):
        pass

    trainer().fit(model := Model(convnet()), datamodule=Mixed(Pairs(X, AutoNormalize())))
    trainer().test(model, datamodule=(data := Mixed(test=Pairs(TEST))))
    assert len(alarms(data.report)) == 1 and not data.report.stats and data.stats.samples == 48
