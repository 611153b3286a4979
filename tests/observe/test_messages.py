"""Each pattern, against the exception that the library really raises."""

import os
import signal
from pathlib import Path

import pytest
import torch
from kit import Made
from torch import nn
from torch.utils.data import DataLoader

from lightning_dataprof.observe.child import can_seal, in_one_child
from lightning_dataprof.observe.messages import Says, comes_from_forking, is_about_data


def raised(work):
    with pytest.raises(Exception) as caught:
        work()
    return caught.value


def unpack():
    _, _ = range(3)


def worker_ended_by(number):
    return lambda: list(DataLoader(Made(lambda i: os.kill(os.getpid(), number), 1), num_workers=1))


@pytest.mark.parametrize(
    ("says", "work"),
    [
        (Says.NEEDS_GRADIENTS, lambda: torch.ones(()).backward()),
        (Says.WRONG_ARITY, lambda: nn.ReLU()(1, 2)),
        (Says.WRONG_ARITY, unpack),
        (Says.CANNOT_UNPACK, unpack),
        (Says.NOT_CALLABLE, lambda: list()()),  # noqa: C408
        (Says.NOT_A_TENSOR, lambda: ("a",).to("cpu")),
        (Says.NOT_A_TENSOR, lambda: nn.Linear(1, 1)([1.0])),
        (Says.INPUT_TOO_SMALL, lambda: nn.Conv2d(1, 1, 5)(torch.ones(1, 1, 2, 2))),
        (Says.INPUT_TOO_SMALL, lambda: nn.MaxPool2d(4)(torch.ones(1, 1, 2, 2))),
        (Says.NOT_ABOUT_DATA, lambda: torch.empty(2**50)),
        (Says.NOT_ABOUT_DATA, lambda: torch.distributed.barrier()),
        (Says.ABOUT_META_TENSORS, lambda: torch.ones(1, device="meta").numpy()),
        (Says.ABOUT_META_TENSORS, lambda: setattr(torch.ones(1), "data", torch.ones(1, device="meta"))),
        (Says.WORKER_WAS_SIGNALLED, worker_ended_by(signal.SIGKILL)),
        (Says.OUT_OF_SHARED_MEMORY, lambda: Path("/dev/full").write_text("x")),
    ],
)
def test_pattern(says, work):
    error = raised(work)
    assert says.fits(f"{error} {error.__cause__}")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_missing_device_is_not_about_data():
    assert not is_about_data(raised(lambda: torch.ones(1).cuda()))


@pytest.mark.skipif(not can_seal(), reason="this platform has no seal")
def test_cuda_in_a_forked_child():
    def use_cuda():
        torch.cuda._is_in_bad_fork = lambda: True  # as after a fork of a process that has used CUDA
        torch.cuda.is_initialized = lambda: False
        try:
            torch.cuda.init()
        except RuntimeError as error:
            return comes_from_forking(error)

    assert in_one_child(use_cuda) is True


@pytest.mark.parametrize("error", [KeyError("device_id"), KeyError("out of memory"), OSError("after fork.png")])
def test_the_users_own_words_say_nothing(error):
    assert is_about_data(error) and not comes_from_forking(error)
