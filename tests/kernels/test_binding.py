"""Pinning and NUMA placement through the real system calls. Two described nodes are mapped onto two real cores."""

import functools
import gc
import json
import mmap
import os
import re
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import typer
from typer.testing import CliRunner

from tokenmill import host, ops, runtime
from tokenmill.cli.info import info
from tokenmill.formats import QUANTIZATIONS, PackedWeight
from tokenmill.kernels.cpu import jit
from tokenmill.kernels.cpu.jit import team
from tokenmill.kernels.cpu.simd import Buffer, atomic_add, atomic_load, yield_core
from tokenmill.parallel import Launch
from tokenmill.runtime import binding, memory, numa
from tokenmill.runtime.numa import HUGE_PAGE, Node

from .machines import NODES, server, write
from .test_processes import printed, start

CORES = host.physical_cores(host.allowed_cpus())
PAIR = [min(core.cpus) for core in CORES[:2]]
HERE = Node(number=CORES[0].node, cpus=CORES[0].cpus)

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(CORES) < 2 or "OMP_PROC_BIND" in os.environ or bool(host.openmp_places()),
    reason="needs two cores to pin threads to",
)


@pytest.fixture
def two_cores(monkeypatch):
    """Runs the test on two cores, with a team of its own."""
    before = os.sched_getaffinity(0)
    host.usable_cores()  # or it would remember these two
    os.sched_setaffinity(0, PAIR)
    monkeypatch.setattr(team, "_team", team.Team())
    monkeypatch.setattr(binding, "_share", binding.Share())
    monkeypatch.setattr(binding, "_shared_out", frozenset())
    monkeypatch.setattr(binding, "_binding", functools.cache(binding._binding.__wrapped__))
    with runtime.configured(fixed_threads=2):
        yield
    os.sched_setaffinity(0, before)


@pytest.fixture
def two_nodes(two_cores, monkeypatch, tmp_path):
    files = server(2, 1) | {f"{NODES}/node{node}/cpulist": cpu for node, cpu in enumerate(PAIR)}
    root = write(tmp_path, {name: text for name, text in files.items() if name.startswith(NODES)})
    monkeypatch.setattr(binding, "physical_cores", functools.partial(host.physical_cores, root=root))
    monkeypatch.setattr(binding, "_places_weights", lambda: True)


def wake():
    """Runs a launch once the helpers rest, and returns their affinities."""
    while not all(wakeup.locked() for wakeup in team._team._wakeups[:1]):
        time.sleep(0.001)
    ops.rms_norm(torch.ones(64, 1024))
    return [os.sched_getaffinity(helper) for helper in team._team._pinner._helpers]


def test_the_helper_takes_the_core_that_the_caller_is_not_on(two_cores, monkeypatch):
    for caller, other in (PAIR, PAIR[::-1], PAIR):
        monkeypatch.setattr(binding, "_current_cpu", lambda caller=caller: caller)
        assert wake() == [{other}]
        assert os.sched_getaffinity(0) == set(PAIR)


def test_helpers_follow_changes_of_affinity_and_of_their_number(two_cores):
    assert len(wake()[0]) == 1
    for cpu in PAIR:
        os.sched_setaffinity(0, [cpu])
        assert binding._current_cpu() == cpu
        assert wake() == [{cpu}]
    os.sched_setaffinity(0, PAIR)
    with runtime.configured(fixed_threads=3):
        assert wake() == [set(PAIR)] * 2
    pinned, spare = wake()
    assert (len(pinned), spare) == (1, set(PAIR))


@pytest.mark.parametrize("system", ["refuses", "cannot"])
def test_kernels_run_where_threads_cannot_be_pinned(two_cores, monkeypatch, system):
    def refuse(thread, cpus):
        raise PermissionError

    with monkeypatch.context() as patch:
        patch.setattr(os, "sched_setaffinity", refuse)
        if system == "cannot":
            patch.delattr(os, "sched_setaffinity")
        assert wake() == [set(PAIR)]
        assert (ops.rms_norm(torch.full((64, 1024), 3.0), eps=0) == 1).all()


@pytest.mark.exhaustive
def test_openmps_variables_are_respected():
    code = """
import subprocess, threading
from tokenmill import host
from tokenmill.runtime.binding import unconfined

with runtime.configured(fixed_threads=host.usable_cores()):
    ops.rms_norm(torch.ones(64, 1024))
helper = next(thread.native_id for thread in threading.enumerate() if thread.name == "tokenmill-1")
with unconfined():
    child = subprocess.check_output([sys.executable, "-c", "import os; print(len(os.sched_getaffinity(0)))"])
print(host.usable_cores(), *os.sched_getaffinity(0), *os.sched_getaffinity(helper), int(child))
"""
    first, second = PAIR
    assert printed(start(code, OMP_PLACES=f"{{{second}}},{{{first}}}")) == f"2 {second} {first} 2"


def test_openmps_variable_turns_it_all_off(two_nodes, monkeypatch):
    monkeypatch.setenv("OMP_PROC_BIND", "FALSE")
    assert wake() == [set(PAIR)]
    assert binding.weight_nodes(2) == ()


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_takes_its_node_and_only_a_follower_moves_there(two_nodes, rank):
    launch = Launch(rank=rank, ranks=2, local_rank=rank, local_ranks=2)
    launch.take_cores()
    assert binding.weight_nodes(1) == (Node(number=rank, cpus=frozenset([PAIR[rank]])),)
    assert os.sched_getaffinity(0) == set(PAIR[rank:])
    launch.stop_children()
    assert len(binding.weight_nodes(2)) == 2


def test_info_shows_the_placement(two_nodes, monkeypatch):
    monkeypatch.setattr(sys.modules[info.__module__], "usable_cores", lambda: 2)
    app = typer.Typer()
    app.command()(info)
    threads, *nodes = json.loads(CliRunner().invoke(app, ["--json"]).stdout)["placement"]
    assert threads.startswith("one thread pinned to each core")
    assert nodes == [f"node {node}: 1/2 of the weights, read by 1 of the threads" for node in range(2)]


def test_the_panels_of_a_packed_weight_are_split_over_the_nodes(two_nodes, monkeypatch):
    placed = []
    monkeypatch.setattr(numa, "prefer", lambda *where: not placed.append(where))
    weight = PackedWeight.zeros(QUANTIZATIONS["q8_0"], (1024, 512))
    halves = [(half, node) for part in weight.parts() for node, half in enumerate(part.chunk(2))]
    assert placed == [(half.data_ptr(), half.nbytes, node) for half, node in halves]


def _mappings(x):
    """Returns the offset in `x`, the NUMA policy and the flags of each mapping that overlaps it."""
    policies = dict(line.split()[:2] for line in Path("/proc/self/numa_maps").read_text().splitlines())
    found = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.S | re.M)
    return [
        (max(int(first, 16) - x.data_ptr(), 0), policies[first], flags.split())
        for first, stop, flags in found
        if int(first, 16) < x.data_ptr() + x.nbytes and int(stop, 16) > x.data_ptr()
    ]


@pytest.fixture
def regions(monkeypatch):
    if not (Path("/proc/self/numa_maps").exists() and Path("/sys/kernel/mm/transparent_hugepage").exists()):
        pytest.skip("this kernel lacks NUMA or huge pages")
    monkeypatch.setattr(memory, "_regions", {})


def test_mbind_sets_the_policy_and_a_freed_block_loses_it(regions):
    if not numa._system_call("mbind", 0, 0, 0, 0, 0, 0) or numa.has_memory_policy():
        pytest.skip("mbind is forbidden here, or the tests run under numactl")
    preferred = f"prefer:{HERE.number}"
    whole = memory.large_zeros((1 << 20,), torch.uint8, nodes=(HERE,))
    assert [policy for _, policy, _ in _mappings(whole)] == [preferred]
    absent = HERE._replace(number=1000)  # which mbind refuses
    x = memory.large_zeros((12 * HUGE_PAGE,), torch.uint8, nodes=(HERE, absent, HERE))
    expected = [(0, preferred), (4 * HUGE_PAGE, "default"), (8 * HUGE_PAGE, preferred)]
    assert [(offset, policy) for offset, policy, _ in _mappings(x)] == expected
    assert not x.any()
    region = torch.frombuffer(memory._regions[HERE, absent, HERE].mapping, dtype=torch.uint8)
    del x
    assert [policy for _, policy, _ in _mappings(region)] == ["default"]


def test_a_policy_of_the_users_is_noticed():
    def under_a_policy():
        set_mempolicy = {"x86_64": 238, "aarch64": 237}.get(os.uname().machine)
        local = 4  # MPOL_LOCAL, for this thread alone
        if set_mempolicy and numa._libc.syscall(set_mempolicy, local, None, None) == 0:
            noticed.append(numa.has_memory_policy())

    noticed = []
    thread = threading.Thread(target=under_a_policy)
    thread.start()
    thread.join()
    if not noticed:
        pytest.skip("memory policies are forbidden here")
    assert noticed == [True]


def test_without_mbind_each_part_is_first_touched_from_its_node(two_nodes, regions, monkeypatch):
    def memset(start, value, size, memset=numa.ctypes.memset):
        touched[start] = size, os.sched_getaffinity(0)
        memset(start, value, size)

    touched = {}
    monkeypatch.setattr(numa, "_SYSTEM_CALLS", {})
    monkeypatch.setattr(numa.ctypes, "memset", memset)
    half = 5 * HUGE_PAGE // 2
    x = memory.weight_zeros((2, half), torch.uint8)
    assert touched == {part.data_ptr(): (half, {cpu}) for part, cpu in zip(x, PAIR, strict=True)}
    assert os.sched_getaffinity(0) == set(PAIR)
    huge = [(offset // HUGE_PAGE, "hg" in flags) for offset, _, flags in _mappings(x)]
    assert huge == [(0, True), (2, False), (3, True)]  # only the page that the parts share is split
    (arena,) = memory._regions.values()
    del x
    assert len(_mappings(torch.frombuffer(arena.mapping, dtype=torch.uint8))) == 1


def test_placement_stops_before_mappings_run_out(regions, monkeypatch):
    monkeypatch.setattr(numa, "_SYSTEM_CALLS", {})
    gc.collect()
    live = len(numa._parts)
    monkeypatch.setattr(numa, "_max_parts", functools.partial(int, sum(numa._parts.values()) + 4))
    blocks = [memory.large_zeros((16 * mmap.PAGESIZE,), torch.uint8, nodes=(HERE, HERE)) for _ in range(3)]
    assert [block.data_ptr() in numa._parts for block in blocks] == [True, True, False]
    blocks.clear()
    assert len(numa._parts) == live


class _Claims(NamedTuple):
    tasks: int
    arrived: Buffer
    first_nodes: Buffer  # of each task
    claimed: Buffer  # [nodes, 100]


@jit.Kernel
def claim_by_node(a, task, scratch):
    atomic_add(a.arrived, 1)
    while atomic_load(a.arrived) % a.tasks:  # so that each task has a thread of its own
        yield_core()
    a.first_nodes[task] = jit.node_in_turn(scratch, 0, 2)
    for turn in range(2):
        node = jit.node_in_turn(scratch, turn, 2)
        piece = jit.claim_on(scratch, node)
        while piece < 100:
            atomic_add(a.claimed + node * 100 + piece, 1)
            piece = jit.claim_on(scratch, node)
    jit.finish_claims(jit.claim(a), a.tasks, scratch, 2)


@pytest.mark.parametrize("caller", [0, 1])
def test_threads_start_on_their_own_node_and_then_steal(two_nodes, monkeypatch, caller):
    monkeypatch.setattr(binding, "_current_cpu", lambda: PAIR[caller])
    wake()
    for tasks, first_nodes in ((1, [caller]), (2, [0, 1]), (1, [caller])):
        zeros = [torch.zeros(size, dtype=torch.int64) for size in (1, tasks, 200)]
        arguments = _Claims(tasks, *zeros)
        for _ in range(20):
            wake()
            claim_by_node.launch(tasks, arguments)
        assert sorted(arguments.first_nodes.tolist()) == first_nodes
        assert (arguments.claimed == 20).all()


@pytest.mark.parametrize("nodes", [2, pytest.param(3, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("kind", ["dense", "experts", pytest.param("gated", marks=pytest.mark.exhaustive)])
def test_matmuls_by_node_have_the_same_bits(two_nodes, monkeypatch, kind, nodes):
    def products():
        torch.manual_seed(0)
        for rows, columns in ((1, 4096), (1, 1000), (3, 145), (37, 530), (600, 200)):
            x = torch.randn(rows, 512)
            if kind == "experts":
                offsets = torch.tensor([0, *sorted(torch.randint(rows + 1, (4,)).tolist()), rows])
                call = functools.partial(
                    ops.grouped_linear, x, ops.pack_experts(torch.randn(5, columns, 512), "q8_0"), offsets.int()
                )
            else:
                weight, gate = (ops.pack_weight(torch.randn(columns, 512), "q8_0") for _ in range(2))
                gating = {"gate": gate, "activation": "silu"} if kind == "gated" else {}
                call = functools.partial(ops.linear, x, weight, **gating)
            with runtime.record() as recording:
                out = call()
            for _ in range(2):
                out.fill_(torch.nan)
                recording.replay()
            kernels.update(recording.kernels)
            yield out

    kernels = set()
    if nodes == 3:
        real = binding._binding
        monkeypatch.setattr(binding, "_binding", functools.cache(lambda *key: real(*key)._replace(nodes=(HERE,) * 3)))
    by_node = list(products())
    assert any("by_node" in kernel for kernel in kernels)
    monkeypatch.setattr(binding, "_places_weights", lambda: False)
    for ours, expected in zip(by_node, products(), strict=True):
        assert torch.equal(ours, expected)
