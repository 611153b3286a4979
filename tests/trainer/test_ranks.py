"""Two ranks on gloo, over loopback, through Lightning's own strategies."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from kit import ROOT, folder

SCRIPT = str(Path(__file__).with_name("ranks_script.py"))
HEALTHY = {"stats": True, "same weights": True, "read": [101, 101], "slowest": 1, "alarms": 0}
SHARED = dict.fromkeys(
    [
        "sampled",
        "own shards",
        "shared cache",
        "own cache",
        "half a cache",
        "metric",
        "rank zero only",
        "no last collective",
        "shared disk cache",
    ],
    True,
)


def commands(launcher):
    if launcher != "torchrun":
        return [[sys.executable, SCRIPT, launcher, "2", "1"]]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master_addr=127.0.0.1",
        f"--master_port={port}",
    ]
    return [[*torchrun, f"--node_rank={node}", SCRIPT, "ddp", "1", "2"] for node in (0, 1)]


@pytest.mark.parametrize("launcher", ["ddp", "ddp_spawn", "torchrun"])
def test_every_rank_ends_as_one_process_would(launcher):
    folder()
    environment = (
        os.environ
        | {"PYTHONPATH": str(ROOT / "tests")}
        | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    )
    processes = [subprocess.Popen(command, env=environment, stderr=subprocess.STDOUT) for command in commands(launcher)]
    try:
        assert [process.wait(timeout=240) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
    ranks = [json.loads(path.read_text()) for path in sorted(Path().glob("rank*.json"))]
    assert len(ranks) == (1 if launcher == "ddp_spawn" else 2) and not list(Path().glob("*.alone"))
    assert len(list(Path("lightning_logs").glob("**/report.json"))) == 1
    for outcomes in ranks:
        if launcher != "ddp_spawn":
            assert "sample 77" in outcomes.pop("bad sample") and "holds the label 9" in outcomes.pop("bad label")
        assert outcomes == (HEALTHY if launcher == "ddp_spawn" else HEALTHY | SHARED)
