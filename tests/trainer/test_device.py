"""What only shows with the model on a device. These run on the stand-in: `scripts/test --stand-in-device`."""

import tracemalloc

import numpy as np
import pytest
import stand_in_device
import torch
import torch.nn.functional as F
from kit import Data, Model, Pairs, alarms, convnet, fit, only, profiler, tensors, trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dataprof import AutoNormalize, DataProfError
from lightning_dataprof.observe import stand_in

pytestmark = pytest.mark.on_a_device
X = tensors(51)


@pytest.fixture
def too_large_to_copy(monkeypatch):
    monkeypatch.setattr(stand_in, "LARGEST_COPY", 0)


def test_the_model_is_on_it_and_is_timed_by_its_events():
    class Placed(Model):
        def on_train_batch_end(self, loss, batch, batch_idx):
            assert not (batch[0].is_cpu or self.net[0].weight.is_cpu)

    report = fit(Pairs(X), model=Placed())
    assert report.speed["train"].step_ms > 0 and not report.not_checked
    assert not stand_in_device.living_events


def test_a_step_that_moves_things_there_itself_is_tried_and_healthy():
    def cutmix(net, batch):
        other = torch.randperm(len(batch[0])).cuda() if np.random.rand() < 0.5 else torch.arange(len(batch[0]))
        return F.cross_entropy(net(batch[0] + batch[0][other]), batch[1])

    report = fit(Pairs(X), model=Model(step=cutmix))
    assert not alarms(report) and not report.not_checked


def test_a_model_of_any_size_is_tried(too_large_to_copy):
    model = Model(nn.Sequential(convnet(), nn.BatchNorm1d(3)))
    only(fit(Pairs(tensors(49)), model=model), "odd-batch", "last train batch")
    assert model.global_step == 0


def test_a_step_that_needs_values_gets_a_copy_if_that_is_small(monkeypatch):
    def step(net, batch):
        scores = net(batch[0])
        return scores[scores > -99].view(8, 3).square().mean()

    only(fit(Pairs(X), model=Model(step=step)), "odd-batch", "last train batch")
    monkeypatch.setattr(stand_in, "LARGEST_COPY", 0)
    assert any("too large" in gap for gap in fit(Pairs(X[:48]), model=Model(step=step)).not_checked)


def test_autonormalize_in_a_model_of_any_size(too_large_to_copy):
    report = fit(Pairs(X), model=Model(nn.Sequential(AutoNormalize(), convnet())))
    assert report.stats["default"].mean == pytest.approx(X.mean((0, 2, 3)).tolist())


def test_data_that_the_model_holds_is_not_copied():
    (model := Model()).held = Pairs(np.zeros((2**16, 3, 16, 16), np.float32), targets=[0])
    tracemalloc.start()
    fit(Pairs(X), model=model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < model.held.inputs.nbytes / 4


@pytest.mark.parametrize(
    "text",
    [
        "nll_loss_out does not have a deterministic implementation",
        "BCELoss are unsafe to autocast",
        "Could not run 'aten::nll",
    ],
)
def test_errors_of_its_kernels_are_not_blamed_on_the_data(text):
    stand_in_device.failing[torch.ops.aten.nll_loss_forward.default] = text
    with pytest.raises(RuntimeError, match=text) as raised:
        trainer(profiler()).fit(Model(), datamodule=Data(Pairs(X)))
    assert not isinstance(raised.value, DataProfError)


def test_a_kernel_that_fails_later_is_not_blamed_on_the_package(recwarn):
    class Asserts(Model):
        def on_after_backward(self):
            stand_in_device.Event.error = "CUDA error: device-side assert triggered" * (self.global_step > 2)

    with pytest.raises(RuntimeError, match="device-side assert"):
        trainer(profiler()).fit(Asserts(), datamodule=Data(Pairs(X)))
    assert not [warning for warning in recwarn if "lightning_dataprof failed" in str(warning.message)]


def test_a_compiled_model_is_tried_and_left_as_it_was():
    model = torch.compile(Model(nn.Sequential(convnet(), nn.BatchNorm1d(3))), backend="eager")
    with pytest.raises(DataProfError, match="odd-batch"):
        trainer(profiler()).fit(model, datamodule=Data(Pairs(tensors(49))))
    assert model.net[1].num_batches_tracked == 0


@pytest.mark.parametrize("where", ["host", "device"])
def test_there_is_no_sync_in_each_step(where):
    def count(samples):
        x, y = tensors(samples), torch.arange(samples) % 3
        stand_in_device.syncs.clear()
        fit(DataLoader(TensorDataset(*((x, y) if where == "host" else (x.cuda(), y.cuda()))), 8, shuffle=True))
        return len(stand_in_device.syncs)

    assert count(1600) == count(800)


def test_labels_that_are_on_it_already_are_swept():
    labels = torch.arange(800) % 3
    labels[777] = 5
    callback = profiler()
    loader = DataLoader(TensorDataset(tensors(800).cuda(), labels.cuda()), 8, shuffle=True)
    trainer(callback, max_steps=1).fit(Model(), loader)
    only(callback.report, "label 5", "sample 777")
