"""The binding of threads and the nodes of weights, on described machines."""

import collections

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill import host
from tokenmill.host import Core
from tokenmill.runtime.binding import Share, describe, plan

from .machines import CPUS, NODES, big_little, intel_hybrid, quota, server, write

TWO_SOCKETS = server(2, 8, smt=2)
CLUSTERS = server(4, 4, smt=2, nodes_per_socket=2)


@pytest.fixture
def bind(tmp_path):
    def binding(files, allowed=range(32), threads=None, rank=0, ranks=1, proc_bind=""):
        root = write(tmp_path, files)
        return plan(
            host.physical_cores(set(allowed), root),
            threads or host.count_cores(set(allowed), root) // ranks,
            share=Share(rank, ranks),
            proc_bind=proc_bind,
            places_weights=len(host.memory_nodes(root)) > 1,
        )

    return binding


def cpus(binding):
    return sorted(sorted(slot.cpus) for slot in binding.slots)


def readers(binding):
    """Returns how many threads read first from each node that holds weights."""
    return collections.Counter(binding.nodes[slot.home].number for slot in binding.slots if binding.nodes)


def test_two_sockets_get_a_thread_on_each_core_and_half_the_weights(bind):
    binding = bind(TWO_SOCKETS)
    assert cpus(binding) == [[core, core + 16] for core in range(16)]
    assert all(slot.cpus <= binding.nodes[slot.home].cpus for slot in binding.slots)
    assert [slot.home for slot in binding.slots] == [0, 1] * 8
    assert describe(binding) == [
        "one thread pinned to each core, on CPUs 0-31",
        "node 0: 1/2 of the weights, read by 8 of the threads",
        "node 1: 1/2 of the weights, read by 8 of the threads",
    ]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {0: 4, 1: 4, 2: 4, 3: 4}),
        ({f"{NODES}/has_memory": "0,3"}, {0: 8, 3: 8}),
        ({"proc/self/status": "Mems_allowed:\t6\nMems_allowed_list:\t1-2"}, {1: 8, 2: 8}),
        ({f"{NODES}/has_memory": "2"}, {}),
        (
            {f"{NODES}/online": "0-4", f"{NODES}/has_memory": "0-4", f"{NODES}/node4/cpulist": ""},
            {0: 4, 1: 4, 2: 4, 3: 4},
        ),
    ],
    ids=["clusters", "nodes without memory", "cpuset.mems", "one node with memory", "a node without processors"],
)
def test_weights_go_to_the_nearest_memory(bind, changes, expected):
    binding = bind(CLUSTERS | changes)
    assert (binding.level, len(binding.slots)) == ("core", 16)
    assert readers(binding) == expected
    assert all(slot.cpus <= binding.nodes[slot.home].cpus for slot in binding.slots if expected)


def test_nodes_need_not_be_numbered_in_a_row(bind):
    files = {name.replace("node1/", "node8/"): text for name, text in TWO_SOCKETS.items()}
    assert readers(bind(files | {f"{NODES}/online": "0,8", f"{NODES}/has_memory": "0,8"})) == {0: 8, 8: 8}


@pytest.mark.parametrize(
    ("allowed", "expected", "nodes"),
    [
        ([9, 10, 25], [[9, 25], [10]], {1: 2}),
        ([6, 7, 8, 9], [[6], [7], [8], [9]], {0: 2, 1: 2}),
        (range(3, 9), [[cpu] for cpu in range(3, 9)], {0: 6}),  # one core could not read half of the weights
    ],
)
def test_a_cpuset_is_kept(bind, allowed, expected, nodes):
    binding = bind(TWO_SOCKETS, allowed)
    assert cpus(binding) == expected
    assert readers(binding) == nodes


def test_offline_processors_get_no_thread(bind):
    files = {name: text for name, text in TWO_SOCKETS.items() if "/cpu3/" not in name and "/cpu19/" not in name}
    binding = bind(files | {f"{CPUS}/online": "0-2,4-18,20-31"})
    assert cpus(binding) == [[core, core + 16] for core in range(16) if core != 3]


@pytest.mark.parametrize("limit", [{"files": TWO_SOCKETS | quota(4)}, {"files": TWO_SOCKETS, "threads": 4}])
def test_a_few_threads_on_a_large_host_are_left_to_the_system(bind, limit):
    binding = bind(**limit)
    assert cpus(binding) == [list(range(32))] * 4
    assert not binding.nodes
    assert describe(binding) == ["not pinned, on CPUs 0-31 (other processes may use the spare cores)"]


def test_a_quota_larger_than_a_node_is_spread_over_nodes_but_takes_no_core(bind):
    binding = bind(TWO_SOCKETS | quota(12))
    assert readers(binding) == {0: 6, 1: 6}
    assert all(slot.cpus == binding.nodes[slot.home].cpus and len(slot.cpus) == 16 for slot in binding.slots)


def test_more_threads_than_cores_are_not_pinned(bind):
    assert cpus(bind(TWO_SOCKETS, threads=32)) == [list(range(32))] * 32


@pytest.mark.parametrize(
    ("files", "count", "used"),
    [
        (intel_hybrid(8, 16), 32, range(32)),
        (intel_hybrid(8, 4), 20, range(16)),
        (intel_hybrid(2, 8), 12, range(12)),
        (intel_hybrid(6, 8, 2), 22, range(20)),
        (big_little(*[414] * 4, *[1024] * 4), 8, range(4, 8)),
        (big_little(*[380] * 4, *[870] * 3, 1024), 8, range(4, 8)),
        (big_little(*[720] * 10, *[1024] * 10), 20, range(20)),
    ],
)
def test_slow_cores_are_used_only_if_they_help(bind, files, count, used):
    binding = bind(files, range(count))
    assert binding.level == "core"
    assert sorted(cpu for slot in binding.slots for cpu in slot.cpus) == list(used)


def test_slow_cores_are_used_if_the_user_says_so(bind):
    files = big_little(300, 300, 1024, 1024)
    assert cpus(bind(files, range(4), threads=4)) == [[0], [1], [2], [3]]
    assert cpus(bind(files, [0, 1])) == [[0], [1]]


@pytest.mark.parametrize(("levels", "cores"), [([4, 4], 4), ([12, 4], 12), ([2, 12], 14), ([8], 8), ([], 6)])
def test_a_mac_counts_its_performance_cores(levels, cores):
    values = {f"hw.perflevel{level}.physicalcpu": count for level, count in enumerate(levels)}
    values |= {"hw.nperflevels": len(levels), "hw.physicalcpu": sum(levels) or 6}
    assert host.count_mac_cores(lambda name: values.get(name, 0)) == cores


@pytest.mark.parametrize("damage", [None, "", "junk"])
@pytest.mark.parametrize("name", ["online", "has_memory", "cpulist", "distance", "thread_siblings_list", ""])
def test_missing_or_senseless_files_leave_a_binding_that_works(bind, name, damage):
    files = {path: damage if path.endswith(name) else text for path, text in server(2, 2, smt=2).items()}
    binding = bind({path: text for path, text in files.items() if text is not None}, range(8))
    assert sorted(cpu for slot in binding.slots for cpu in slot.cpus) == list(range(8))
    assert len(binding.slots) in (4, 8)


@pytest.mark.parametrize(
    ("ranks", "nodes"), [(2, [[0, 1], [2, 3]]), (4, [[0], [1], [2], [3]]), (8, [[node // 2] for node in range(8)])]
)
def test_ranks_get_cores_and_nodes_of_their_own(bind, ranks, nodes):
    bindings = [bind(CLUSTERS, rank=rank, ranks=ranks) for rank in range(ranks)]
    assert [core for binding in bindings for core in cpus(binding)] == [[core, core + 16] for core in range(16)]
    assert [[node.number for node in binding.nodes] for binding in bindings] == nodes


def test_ranks_under_a_quota_keep_to_a_node_each(bind):
    binding = bind(TWO_SOCKETS | quota(4), rank=1, ranks=2)
    assert cpus(binding) == [[*range(8, 16), *range(24, 32)]] * 2
    assert readers(binding) == {1: 2}


@pytest.mark.parametrize(
    ("proc_bind", "expected"),
    [("close", [[0], [1]]), ("true", [[0], [1]]), ("spread", [[0], [4]]), ("false", [list(range(8))] * 2)],
)
def test_openmps_policy_is_followed(bind, proc_bind, expected):
    assert cpus(bind(server(2, 4), range(8), threads=2, proc_bind=proc_bind)) == expected


@given(
    st.lists(st.tuples(st.integers(0, 3), st.sampled_from([0.3, 0.5, 1.0])), min_size=1, max_size=20),
    st.integers(1, 24),
    st.integers(1, 5),
    st.sampled_from(["", "close", "spread", "false"]),
)
def test_no_core_is_given_twice_on_any_machine(kinds, threads, ranks, proc_bind):
    cores = [Core(frozenset([cpu]), node, speed) for cpu, (node, speed) in enumerate(sorted(kinds))]
    taken = []
    for rank in range(ranks):
        binding = plan(cores, threads, share=Share(rank, ranks), proc_bind=proc_bind, places_weights=True)
        assert len(binding.slots) == threads
        assert all(slot.cpus and slot.cpus <= set(range(len(cores))) for slot in binding.slots)
        assert all(readers(binding)[node.number] for node in binding.nodes)
        taken += [slot.cpus for slot in binding.slots if binding.level == "core"]
    assert len(set(taken)) == len(taken)
