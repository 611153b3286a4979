"""Faults in the package itself, and a disk that takes no writes."""

import errno
import os
from pathlib import Path

import pytest
from kit import Data, Model, Pairs, folder, profiler, same_weights, seed_all, tensors, trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from lightning_dataprof import AutoNormalize, DataProfError, DataProfMixin, DataProfWarning

X = tensors()


PARTS = [
    "audit.scan_feed",
    "audit.forecast",
    "audit.step_rows",
    "audit.sample_cost",
    "checks.transforms.step_rules",
    "checks.splits.overlap",
    "observe.sample.describe",
    "pipeline.scan.isolated_map",
    "pipeline.trace.Tracer._classify",
    "pipeline.guard.Guard.__init__",
    "pipeline.guard.Guard._operation",
    "pipeline.guard.Guard._pass_on",
    "checks.model.StepCheck._judge",
    "checks.model.StepCheck._settle_scale",
    "checks.model.StepCheck.judge_result",
    "run.run.feeds_of",
    "run.run.is_used",
    "run.statistics.find_normalizers",
    "run.profiled.ModelWatch",
    "run.profiled.summarize",
    "run.profiled.device_memory",
    "run.steps.run_trials",
    "run.steps.ModelWatch.screen",
    "run.flow.Lane.__init__",
    "run.flow.Lane.measure",
    "run.flow._Recorder.__init__",
    "monitor.meter.Meter.batch",
    "monitor.meter.Meter.point",
    "monitor.meter.Meter.pause",
    "monitor.meter.Meter.started_workers",
    "monitor.host.HostMemory._sample",
    "monitor.host.HostMemory.mib",
    "report.tensorboard.write_scalars",
    "report.pictures.steps_picture",
    "report.terminal.show",
    "report.report.Report.to_json",
]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_no_writes_costs_one_warning(code, monkeypatch, recwarn):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    data = Data(ImageFolder(folder(), T.Compose([T.ToTensor(), AutoNormalize()])))
    monkeypatch.setattr("fsspec.implementations.local.LocalFileOpener._open", refuse)
    monkeypatch.setattr(Path, "write_text", refuse)
    (run := trainer(profiler())).fit(Model(), datamodule=data)
    (warning,) = [str(warning.message) for warning in recwarn if warning.category is DataProfWarning]
    assert run.global_step == 6 and os.strerror(code) in warning


@pytest.mark.parametrize("part", PARTS)
def test_a_fault_in_any_part_costs_at_most_one_warning(part, monkeypatch, recwarn):
    def broken(*_, **__):
        raise RuntimeError("planted")

    models = []
    for callbacks in ([], [profiler(verbose=True)]):
        seed_all()
        models.append(Model())
        data = Data(Pairs(X[:44], T.RandomHorizontalFlip()), Pairs(tensors(seed=1)), num_workers=int("workers" in part))
        trainer(*callbacks, logger=TensorBoardLogger("."), log_every_n_steps=2).fit(models[-1], datamodule=data)
        monkeypatch.setattr(f"lightning_dataprof.{part}", broken)
    assert same_weights(*models) and [warning.category for warning in recwarn].count(DataProfWarning) <= 1


def test_a_fault_of_ours_does_not_break_the_mixins_setup(monkeypatch):
    class Mixed(DataProfMixin, Data):
        pass

    monkeypatch.setattr("lightning_dataprof.audit.scan_feed", None)
    with pytest.warns(DataProfWarning, match="the run goes on"):
        Mixed(Pairs(X)).setup("fit")


def test_a_fault_in_the_statistics_stops_the_run(monkeypatch):
    monkeypatch.setattr("lightning_dataprof.stats.fitting.estimate", None)
    with pytest.raises(DataProfError, match="stats-unavailable"):
        trainer(profiler()).fit(Model(), datamodule=Data(Pairs(X, AutoNormalize())))
