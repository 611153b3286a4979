"""What any release has stored opens whole. tests/formats holds a sample of every format, as that release wrote it."""

import json

import lightning as L
import pytest
import torch
from kit import ROOT, Data, Model, Pairs, alarms, convnet, profiler, tensors, trainer

from lightning_dataprof import AutoNormalize, Report, Stats, compute_stats
from lightning_dataprof.report import report
from lightning_dataprof.stats import result

FORMATS = ROOT / "tests/formats"
X = tensors()
EXPECTED = pytest.approx(compute_stats(X).mean)
CHECKPOINTS = range(1, result.FORMAT + 1)


class Inside(Model):
    def __init__(self):
        super().__init__(torch.nn.Sequential(AutoNormalize(), convnet()))


def stored(name):
    return json.loads((FORMATS / f"{name}.json").read_text())


def checkpoint(number, model):
    """With no state of an AutoNormalize, as in format 1."""
    weights = {key: value for key, value in model.state_dict().items() if "_extra_state" not in key}
    state = {"state_dict": weights, "pytorch-lightning_version": L.__version__}
    torch.save(state | stored(f"checkpoint_{number}"), "old.ckpt")
    return "old.ckpt"


def found(how, model, data, **options):
    getattr(trainer(callback := profiler()), how)(model, datamodule=data, **options)
    return callback.report


@pytest.mark.parametrize("number", CHECKPOINTS)
def test_a_checkpoint_gives_its_statistics_and_notices_other_data(number):
    path = checkpoint(number, Model())
    same = found("test", Model(), Data(test=Pairs(X, AutoNormalize())), ckpt_path=path)
    assert same.stats["default"] == Stats.from_checkpoint(path) and same.stats["default"].mean == EXPECTED
    assert not alarms(same) and len(alarms(found("test", Model(), Data(test=Pairs(X)), ckpt_path=path))) == 1
    for train, warnings in ((X, 0), (X * 0.9, 1)):
        assert (
            len(alarms(found("fit", Model.load_from_checkpoint(path), Data(Pairs(train, AutoNormalize()))))) == warnings
        )


@pytest.mark.parametrize("number", CHECKPOINTS)
def test_a_model_that_holds_the_step_loads_strictly_with_its_values(number):
    path = checkpoint(number, Inside())
    assert Inside.load_from_checkpoint(path, strict=True).net[0].mean == EXPECTED
    assert not alarms(found("test", model := Inside(), Data(test=Pairs(X)), ckpt_path=path))
    assert model.net[0].mean == EXPECTED


def test_the_newest_sample_has_all_that_is_written_today():
    def outline(node):
        return {key: outline(item) for key, item in node.items()} if isinstance(node, dict) else None

    (run := trainer(profiler())).fit(Model(), datamodule=Data(Pairs(X, AutoNormalize())))
    run.save_checkpoint("new.ckpt")
    written = torch.load("new.ckpt", weights_only=True)["lightning_dataprof"]
    assert outline(written) == outline(stored(f"checkpoint_{result.FORMAT}")["lightning_dataprof"])


def test_the_state_of_a_step():
    sample, step = stored("step_state_1"), AutoNormalize()
    state = torch.zeros(sample["shape"])
    state[:, : len(sample["first_columns"][0])] = torch.tensor(sample["first_columns"])
    step.load_state_dict({"_extra_state": state})
    assert step.mean == EXPECTED and step.stats.channel_axis == -3
    assert torch.equal(step.state_dict()["_extra_state"], state)


def test_objects_that_were_pickled_whole_before_the_step_had_a_state():
    attributes = {"name": "default", "channel_axis": "auto", "nodata": None, "tolerance": 0.01, "pinned": False}
    step = object.__new__(AutoNormalize)
    step.__setstate__(vars(torch.nn.Module()) | attributes | {"stats": compute_stats(X)})
    assert step(X).mean().abs() < 1e-5
    (model := Model())._dataprof_stats = stored("checkpoint_1")["lightning_dataprof"]["stats"]
    assert found("test", model, Data(test=Pairs(X, AutoNormalize()))).stats["default"].mean == EXPECTED


@pytest.mark.parametrize("number", range(1, report.FORMAT + 1))
def test_a_report(number):
    saved, opened = stored(f"report_{number}"), json.loads(Report.load(FORMATS / f"report_{number}.json").to_json())
    assert opened == {"swept": {}} | saved | {"format": report.FORMAT}
