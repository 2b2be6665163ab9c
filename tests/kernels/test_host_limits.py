import platform

import pytest

from tokenmill import host
from tokenmill.bench.machine import resident_bytes
from tokenmill.runtime.memory import release_freed

GB = 1 << 30
V1, V2 = "4:cpu,cpuacct:/pod/box\n3:memory:/pod/box\n1:name=systemd:/", "0::/pod/box"


def machine(root, cgroup, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/self/cgroup": cgroup, "proc/meminfo": f"MemTotal: 999999999 kB\nMemAvailable: {64 << 20} kB"}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("cgroup", "files", "allowed", "cores"),
    [
        (V2, {"pod/box/cpu.max": "765000 100000"}, 96, 7),
        (V2, {"pod/box/cpu.max": "765000 100000"}, 3, 3),
        (V2, {"cpu.max": "765000 100000"}, 96, 7),
        (V2, {"pod/box/cpu.max": "max 100000", "pod/cpu.max": "200000 100000"}, 96, 2),
        (V2, {"pod/box/cpu.max": "50000 100000"}, 96, 1),
        (V2, {"pod/box/cpu.max": "max 100000"}, 96, 96),
        (V1, {"cpu/pod/box/cpu.cfs_quota_us": 765000, "cpu/pod/box/cpu.cfs_period_us": 100000}, 96, 7),
        (V1, {"cpu/cpu.cfs_quota_us": 765000, "cpu/cpu.cfs_period_us": 100000}, 96, 7),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 96, 96),
        ("", {}, 96, 96),
    ],
)
def test_cores_stay_within_quota_and_affinity(tmp_path, cgroup, files, allowed, cores):
    assert host.count_cores(set(range(allowed)), machine(tmp_path, cgroup, files)) == cores


def test_sibling_threads_count_as_one_core(tmp_path):
    for cpu in range(8):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology"
        folder.mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    assert host.count_cores(set(range(8)), tmp_path) == 4
    assert host.count_cores({0, 1, 4}, tmp_path) == 2


_V2_LIMIT = {"pod/memory.max": 8 * GB, "pod/memory.current": 3 * GB}
_V1_LIMIT = {"memory/memory.limit_in_bytes": 8 * GB, "memory/memory.usage_in_bytes": 3 * GB}


@pytest.mark.parametrize(
    ("cgroup", "files", "gigabytes"),
    [
        (V2, _V2_LIMIT, 5),
        (V2, _V2_LIMIT | {"pod/memory.stat": f"anon {GB}\nactive_file {GB}\ninactive_file {GB}"}, 7),
        (V2, _V2_LIMIT | {"pod/memory.max": "max"}, 64),
        (V2, _V2_LIMIT | {"pod/memory.current": 9 * GB}, 0),
        (V1, _V1_LIMIT, 5),
        (V1, _V1_LIMIT | {"memory/memory.stat": f"inactive_file 5\ntotal_inactive_file {GB}"}, 6),
        (V1, _V1_LIMIT | {"memory/memory.limit_in_bytes": 2**63 - 4096}, 64),
    ],
)
def test_memory_stays_within_the_containers_limit(tmp_path, cgroup, files, gigabytes):
    assert host.available_memory(machine(tmp_path, cgroup, files)) == gigabytes * GB


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="about glibc's heap")
def test_freed_blocks_among_live_ones_are_given_back():
    size = 64 << 10  # too small for a mapping of its own
    blocks = [b"x" * size for _ in range(2000)]
    full = resident_bytes()
    del blocks[1::2]
    release_freed()
    assert full - resident_bytes() > 0.7 * len(blocks) * size
