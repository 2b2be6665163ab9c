"""Real ranks: how they start, and how they end."""

import gc
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tokenmill import LLM, SamplingParams

from ..engine.families import write_family
from ..engine.tiny import SMOL, write_model
from ..server.process import COMPLETIONS, serving, wait_until
from .test_models import PARAMS, PROMPTS, assert_like_one_process


def children_of(pid):
    return [
        int(child) for task in Path(f"/proc/{pid}/task").iterdir() for child in (task / "children").read_text().split()
    ]


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
    except OSError:
        return True


def ranks_of(llm):
    return [child.pid for child in llm._loaded.engine.ranks.coordinator.launch.children]


@pytest.mark.exhaustive
def test_a_real_model_with_uneven_heads():
    whole, llm = LLM(SMOL, kv_cache="f32"), LLM(SMOL, kv_cache="f32", tensor_parallel=2)
    prompts = ["The three longest rivers of Europe are", "def fibonacci(n):\n" * 12]
    assert_like_one_process(llm.generate(prompts, PARAMS), whole.generate(prompts, PARAMS))
    assert 0.4 < llm._loaded.weight_bytes / whole._loaded.weight_bytes <= 0.6  # the other rank has the rest
    [child] = ranks_of(llm)
    del llm
    gc.collect()
    assert is_gone(child)


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("deepseek_v3", 4),
        *(pytest.param(*p, marks=pytest.mark.exhaustive) for p in [("deepseek_v3", 2), ("mixtral", 4)]),
    ],
)
def test_tiny_models_and_a_rank_that_dies_in_a_request(tmp_path, family, ranks):
    folder = write_family(tmp_path, family)
    llm = LLM(folder, kv_cache="f32", tensor_parallel=ranks, expert_parallel=ranks, redundant_experts=3)
    assert_like_one_process(llm.generate(PROMPTS, PARAMS), LLM(folder, kv_cache="f32").generate(PROMPTS, PARAMS))

    children, stream = ranks_of(llm), llm.stream([[5]], SamplingParams(max_tokens=900, ignore_eos=True))
    next(stream)
    os.kill(children[-1], signal.SIGKILL)
    with pytest.raises(ConnectionError, match=f"rank {ranks - 1} was ended by signal 9"):
        list(stream)
    with pytest.raises(ConnectionError, match="ranks are lost"):
        llm.generate([[5]], PARAMS)
    assert all(map(is_gone, children))


@pytest.mark.parametrize("blow", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.exhaustive)])
def test_a_server_reports_a_lost_rank(tmp_path, blow):
    request = {"model": "any", "prompt": "a", "max_tokens": 4}
    with serving(write_family(tmp_path, "mixtral"), "--tensor-parallel", 2, "--speculate", "ngram") as server:
        assert server.http.post(COMPLETIONS, json=request).status_code == 200
        [child] = children_of(server.process.pid)
        os.kill(child, blow)
        if blow == signal.SIGSTOP:  # a rank that says nothing, as when its machine is cut off
            assert server.http.post(COMPLETIONS, json=request).status_code == 503
        wait_until(lambda: server.http.get("/health").status_code == 503)
        assert "ranks are lost" in server.http.post(COMPLETIONS, json=request).json()["error"]["message"]
        assert is_gone(child)
        server.process.terminate()
        assert server.process.wait(60) == 0


def test_ranks_end_with_a_leader_that_is_killed(tmp_path):
    script = f"from tokenmill import LLM; llm = LLM({str(write_model(tmp_path))!r}, tensor_parallel=2); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as leader:
        [child] = wait_until(lambda: children_of(leader.pid))
        time.sleep(0.1)
        leader.kill()
    wait_until(lambda: is_gone(child))


@pytest.mark.exhaustive
def test_under_torchrun(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    folder, torchrun = write_model(tmp_path), ["torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
    command = ["-m", "tokenmill", "generate", "one two", "--model", folder, "--max-tokens=9", "--temperature=0"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    one, two = (
        subprocess.run(
            [sys.executable, *arguments], capture_output=True, env=environment, timeout=300, check=True
        ).stdout
        for arguments in (command, ["-m", *torchrun, "--master-addr=127.0.0.1", *command, "--tensor-parallel=2"])
    )
    assert one == two
