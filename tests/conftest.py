import gc
import logging
import multiprocessing

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", max_examples=30, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
torch.set_num_threads(1)
logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch_home"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for leftover in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(leftover, "0")
        monkeypatch.delenv(leftover)
    monkeypatch.setattr("lightning_dataprof.DataProfMixin.budget", 60)  # a busy machine must read as much
    torch.manual_seed(0)


@pytest.fixture(params=["forked", "in process"])
def either_isolation(request, monkeypatch):
    """Also run as on macOS and Windows, where samples are read without a fork."""
    if request.param == "in process":
        monkeypatch.setattr("lightning_dataprof.pipeline.isolation.FORK_IS_SAFE", False)


@pytest.fixture
def new_children():
    """The processes started since the test began. A loader that crashed in an earlier test may still have workers."""
    gc.collect()
    before = set(multiprocessing.active_children())
    return lambda: set(multiprocessing.active_children()) - before
