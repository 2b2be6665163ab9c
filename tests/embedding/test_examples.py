"""The click model, and the benchmark."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


def python(*arguments, **options):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_click_model_learns(tmp_path):
    output = python(ROOT / "examples" / "click_model.py", tmp_path, "--steps", 45)
    assert float(re.search(r"loss ([\d.]+)", output)[1]) < 0.62
    assert "the same predictions" in output


@pytest.mark.exhaustive
def test_the_click_model_learns_alike_under_torchrun(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    example = ROOT / "examples" / "click_model.py", tmp_path, "--steps", 45
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    one, two = (list(map(float, re.findall(r"\d[\d.]*", python(*start, *example)))) for start in ((), torchrun))
    assert one == pytest.approx(two, abs=0.005)


def test_the_benchmark_has_its_peer():
    from tokenmill.bench.embedding import measure

    report = measure(1000, 8, 64, 1.0, torch.get_num_threads(), 1, True)
    names = [result["table"] for result in report["results"]]
    assert names[:3] == ["tokenmill Adam", "nn.Embedding + SparseAdam", "tokenmill + SparseAdam"]
