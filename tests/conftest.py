import gc
import logging

import psutil
import pytest
import stand_in_device
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", max_examples=30, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
torch.set_num_threads(1)
logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)


def pytest_addoption(parser):
    parser.addoption("--stand-in-device", action="store_true", help="train on the stand-in for a GPU")


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """Tests that are marked `on_a_device` run only with the option, because torch keeps a backend for good."""
    if request.config.getoption("--stand-in-device"):
        stand_in_device.make_default(monkeypatch)
    elif request.node.get_closest_marker("on_a_device"):
        pytest.skip("needs --stand-in-device")


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch_home"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for leftover in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(leftover, "0")
        monkeypatch.delenv(leftover)
    torch.manual_seed(0)


@pytest.fixture
def without_seal(monkeypatch):
    """As on macOS and Windows."""
    monkeypatch.setattr("lightning_dataprof.observe.child._seal_holds", lambda: False)


@pytest.fixture(params=["sealed", "without a seal"])
def either_platform(request):
    if request.param != "sealed":
        request.getfixturevalue("without_seal")
    return request.param


@pytest.fixture
def new_children():
    """The processes started since the test began. A loader that crashed in an earlier test may still have workers."""
    gc.collect()
    before = set(psutil.Process().children())
    return lambda: set(psutil.Process().children()) - before
