"""Fails, by name, when a private part of Lightning or torch that the package relies on has moved."""

import inspect
import operator

import lightning as L
import pytest
import torch
from kit import Data, Model, Pairs, tensors, trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.utilities import CombinedLoader
from lightning_dataprof.run import _lightning


@pytest.mark.parametrize(("run", "splits"), [("fit", ["train", "val"]), ("test", ["test"]), ("predict", ["predict"])])
def test_lightning_calls_what_is_hooked_in_this_order(run, splits):
    calls, main = [], splits[0]

    class Spy(L.Callback):
        def setup(self, trainer, module, stage):
            sources = _lightning.loader_sources(trainer)
            assert list(sources) == splits
            targets = {
                "restore": _lightning.restoring(trainer),
                "stage": _lightning.whole_stage(trainer),
                "request": (sources[main], "dataloader"),
                "after request": _lightning.after_request(trainer),
                "epoch": _lightning.epoch_start(trainer, main),
                "step": _lightning.optimization(trainer)[0] if run == "fit" else (trainer.strategy, f"{main}_step"),
                "last": _lightning.last_call(trainer),
            }
            for name, target in targets.items():
                setattr(
                    *target, _lightning.Hook(lambda name, f, *a: calls.append(name) or f(*a), name, getattr(*target))
                )

    getattr(trainer(Spy(), num_sanity_val_steps=0), run)(Model(), datamodule=Data(*[Pairs(tensors(8))] * 3))
    assert calls[calls.index("request") + 1] == "after request"
    assert [name for name in dict.fromkeys(calls) if name != "after request"] == [
        "restore", "stage", "request", "epoch", "step", "last",
    ]  # fmt: skip


def test_private_values():
    (run := trainer(accumulate_grad_batches=2)).fit(Model(), datamodule=Data(Pairs(tensors())))
    assert (_lightning.logged_step(run), _lightning.accumulating(run), _lightning.injects_sampler(run)) == (
        3,
        False,
        False,
    )
    assert _lightning.restored_checkpoint(run) == {} and _lightning.is_sequential(CombinedLoader([[1]], "sequential"))
    assert _lightning.tensorboard_prefix(TensorBoardLogger(".", prefix="a")) == "a-"
    with _lightning.in_stage(run, "val"):
        assert run.validating
    assert "trainer" in inspect.signature(_MultiProcessingLauncher.launch).parameters
    assert hasattr(_MultiProcessingLauncher, "get_extra_results")


@pytest.mark.parametrize(
    "name",
    [
        "_C.DisableTorchFunction",
        "distributed.distributed_c10d._get_default_store",
        "distributed.distributed_c10d._abort_process_group",
        "utils.data._utils.worker._worker_info",
        "utils.tensorboard.SummaryWriter._get_file_writer",
        "serialization._open_zipfile_writer",
        "nn.Module._compiled_call_impl",
    ],
)
def test_private_torch_names(name):
    __import__("torch.utils.tensorboard")
    assert callable(found := operator.attrgetter(name)(torch)) or found is None
