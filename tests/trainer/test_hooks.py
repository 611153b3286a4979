"""Fails, by name, when a private part of Lightning or torch that the package relies on has moved."""

import contextlib
import inspect
import operator

import lightning as L
import pytest
import pytorch_lightning
import torch
from kit import Data, Model, Pairs, tensors, trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.utilities import CombinedLoader

from lightning_dataprof.trainer import hooks


@pytest.mark.parametrize(("run", "splits"), [("fit", ["train", "val"]), ("test", ["test"]), ("predict", ["predict"])])
def test_lightning_calls_what_is_patched_in_this_order(run, splits):
    calls, patches = [], ["restore", "request", "transfer", *["optimization"] * (run == "fit"), "step", "teardown"]

    def noting(name):
        return lambda original, *args, **kwargs: calls.append(name) or original(*args, **kwargs)

    class Spy(L.Callback):
        def setup(self, trainer, module, stage):
            assert hooks.splits_of(trainer) == splits and hooks.will_request(trainer, splits[0])
            for name in patches:
                undo.enter_context(hooks.patched(trainer, name, noting(name), splits[0]))

    with contextlib.ExitStack() as undo:
        getattr(trainer(Spy(), num_sanity_val_steps=0), run)(Model(), datamodule=Data(*[Pairs(tensors(8))] * 3))
    assert list(dict.fromkeys(calls)) == patches
    assert hooks.PATCHES.keys() == {*patches, "optimization", "save", "results"}


@pytest.mark.parametrize("package", [L.pytorch, pytorch_lightning])
@pytest.mark.parametrize("patch", hooks.PATCHES_FOR_GOOD.values(), ids=hooks.PATCHES_FOR_GOOD)
def test_the_patches_for_good_are_on(package, patch):
    assert operator.attrgetter(".".join(patch))(package).__code__.co_name == "routed"


def test_private_values():
    (run := trainer(accumulate_grad_batches=2)).fit(Model(), datamodule=Data(Pairs(tensors())))
    assert (hooks.logged_step(run), hooks.is_accumulating(run), hooks.injects_sampler(run)) == (
        3,
        False,
        False,
    )
    assert hooks.training_batches_done(run) == 6
    assert hooks.restored_checkpoint(run) == {} and hooks.is_sequential(CombinedLoader([[1]], "sequential"))
    assert hooks.tensorboard_prefix(TensorBoardLogger(".", prefix="a")) == "a-"
    with hooks.in_stage(run, "val"):
        assert run.validating
    assert {"trainer", "args"} <= inspect.signature(_MultiProcessingLauncher.launch).parameters.keys()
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
        "utils.data._DatasetKind.create_fetcher",
        "UntypedStorage._new_shared",
        "nn.Module._compiled_call_impl",
    ],
)
def test_private_torch_names(name):
    __import__("torch.utils.tensorboard")
    assert callable(found := operator.attrgetter(name)(torch)) or found is None
