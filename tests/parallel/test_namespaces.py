"""Two machines under torchrun, as two network namespaces that a virtual cable joins. They reach nothing else."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest

from tokenmill import LLM, SamplingParams

from ..engine.families import write_family
from ..engine.tiny import random_ids
from ..server.process import wait_until
from .test_processes import children_of, is_gone

pytestmark = pytest.mark.exhaustive

PROMPTS = [random_ids(length, length) for length in (200, 9, 33)]
PARAMS = {"max_tokens": 8, "seed": 1, "ignore_eos": True, "logprobs": True}
SCRIPT = """
import json, sys
from tokenmill import LLM, SamplingParams

folder, options, prompts, params = json.loads(sys.argv[1])
llm = LLM(folder, threads=1, **options)
outputs = llm.generate(prompts, SamplingParams(**params))
print(json.dumps([[out.token_ids, out.logprobs] for out in outputs]), flush=True)
input()
try:
    llm.generate([prompt[::-1] for prompt in prompts])  # new ones, which need the other rank
    print("no error", flush=True)
except ConnectionError as error:
    print(error, flush=True)
"""


def inside(holder):
    return ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]


@contextlib.contextmanager
def running(command, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(command, **pipes, **options) as process:
        try:
            yield process
        finally:
            for pid in children_of(process.pid) if process.poll() is None else ():
                os.kill(pid, signal.SIGKILL)
            process.kill()  # torchrun would wait 5 minutes for the other machine's


@pytest.fixture
def machines():
    """Yields the command prefix for each of the two, which have the addresses 10.0.0.1 and 10.0.0.2."""
    hold = ["sh", "-c", "echo ready; exec cat"]
    with running(["unshare", "--map-root-user", "--net", *hold]) as first:
        if not first.stdout.readline():
            pytest.skip("this user may not make network namespaces")
        with running([*inside(first), "unshare", "--net", *hold]) as second:
            second.stdout.readline()
            commands = [(first, f"link add cable type veth peer name cable netns {second.pid}")]
            for number, holder in enumerate([first, second], 1):
                for words in (f"address add 10.0.0.{number}/24 dev cable", "link set cable up", "link set lo up"):
                    commands.append((holder, words))
            for holder, words in commands:
                subprocess.run([*inside(holder), "ip", *words.split()], check=True)
            yield inside(first), inside(second)


@pytest.mark.parametrize("options", [{}, {"expert_parallel": 2}, {"prefill_ranks": 1}], ids=str)
def test_two_machines_give_the_bits_of_one_and_a_killed_rank_is_an_error(tmp_path, machines, options):
    folder = write_family(tmp_path / "model", "mixtral")
    (script := tmp_path / "script.py").write_text(SCRIPT, "utf-8")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=10.0.0.1"]
    job = [script, json.dumps([str(folder), {"data_parallel": 2, **options}, PROMPTS, PARAMS])]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "cable"}
    with (
        running([*machines[0], *torchrun, "--node-rank=0", *job], env=environment) as leader,
        running([*machines[1], *torchrun, "--node-rank=1", *job], env=environment) as follower,
    ):
        expected = LLM(folder).generate(PROMPTS, SamplingParams(**PARAMS))
        assert leader.stdout.readline().strip() == json.dumps([[out.token_ids, out.logprobs] for out in expected])
        [rank] = wait_until(lambda: children_of(follower.pid))
        os.kill(rank, signal.SIGKILL)
        print(file=leader.stdin, flush=True)
        assert "ranks are lost" in leader.stdout.readline()
        wait_until(lambda: all(map(is_gone, children_of(leader.pid))))
