"""What this process may really use of the machine: cores and memory, within affinity and container limits."""

import collections
import ctypes
import functools
import math
import os
import platform
import re
import resource
import sys
from collections.abc import Callable, Iterator, Sequence, Set
from pathlib import Path
from typing import NamedTuple

_ROOT = Path("/")
_M_ARENA_MAX = -8  # in glibc's malloc.h
_CPUS = "sys/devices/system/cpu"
_NODES = "sys/devices/system/node"
_FULL_CAPACITY = 1024
# Estimates from the widths of the vector units and the clocks, against a performance core's.
_EFFICIENT_SPEED = 0.5  # Intel's E-cores
_LOW_POWER_SPEED = 0.3  # those of them outside the last-level cache, and Apple's efficiency cores


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    """Yields the folders of this process's cgroup (v1 or v2) and its ancestors, each of which may set a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _numbers(text: str) -> frozenset[int]:
    """Parses a list in the kernel's form, such as "0-3,8"."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return frozenset(number for first, last in ranges for number in range(int(first), int(last or first) + 1))


class Core(NamedTuple):
    """A physical core."""

    cpus: frozenset[int]  # those of its hardware threads that this process may use
    node: int  # the nearest NUMA node whose memory this process may use
    speed: float  # 1 for the fastest kind of core


def memory_nodes(root: Path = _ROOT) -> frozenset[int]:
    """Returns the NUMA nodes that have memory which this process may use. It is empty if the system does not say."""
    nodes = _numbers(_read(root / _NODES / "has_memory"))
    allowed = re.search(r"^Mems_allowed_list:(.*)", _read(root / "proc/self/status"), re.MULTILINE)
    return nodes & _numbers(allowed[1]) if allowed else nodes


def _nearest_memory(root: Path) -> dict[int, int]:
    """Maps each processor to its own node or, if that has no memory for us, to the nearest that has."""
    online = sorted(_numbers(_read(root / _NODES / "online")))
    usable = sorted(memory_nodes(root))
    nearest: dict[int, int] = {}
    for node in online if usable else []:
        folder = root / _NODES / f"node{node}"
        distances = dict(zip(online, map(int, re.findall(r"\d+", _read(folder / "distance"))), strict=False))
        _, home = min((0 if other == node else distances.get(other, math.inf), other) for other in usable)
        nearest |= dict.fromkeys(_numbers(_read(folder / "cpulist")), home)
    return nearest


def _speeds(cpus: Set[int], root: Path) -> dict[int, float]:
    """Estimates how fast each processor runs vector code, from the scheduler's capacities and Intel's core types."""
    capacities = {cpu: _read(root / _CPUS / f"cpu{cpu}/cpu_capacity") for cpu in cpus}
    speeds = {cpu: int(text) / _FULL_CAPACITY if text.isdigit() else 1.0 for cpu, text in capacities.items()}
    for cpu in cpus & _numbers(_read(root / "sys/devices/cpu_atom/cpus")):
        has_shared_cache = (root / _CPUS / f"cpu{cpu}/cache/index3").exists()
        speeds[cpu] = min(speeds[cpu], _EFFICIENT_SPEED if has_shared_cache else _LOW_POWER_SPEED)
    return speeds


def physical_cores(allowed: Set[int], root: Path = _ROOT) -> list[Core]:
    """Groups the `allowed` processors that are online into cores, in order of node and then of number."""
    cpus = allowed & _numbers(_read(root / _CPUS / "online")) or allowed
    siblings = collections.defaultdict(list)
    for cpu in sorted(cpus):
        siblings[_numbers(_read(root / _CPUS / f"cpu{cpu}/topology/thread_siblings_list")) or cpu].append(cpu)
    nodes = _nearest_memory(root)
    speeds = _speeds(cpus, root)
    cores = [Core(cpus=frozenset(own), node=nodes.get(own[0], 0), speed=speeds[own[0]]) for own in siblings.values()]
    return sorted(cores, key=lambda core: core.node)


def _slowest_worthwhile(speeds: Sequence[float]) -> float:
    """Returns the speed below which a core holds the others up. Each gets an equal share of most of a launch."""
    return max(sorted(set(speeds), reverse=True), key=lambda least: least * sum(speed >= least for speed in speeds))


def worthwhile_cores(cores: Sequence[Core]) -> list[Core]:
    """Leaves out the slow cores of a hybrid processor, unless there are enough of them to finish a launch sooner."""
    least = _slowest_worthwhile([core.speed for core in cores])
    return [core for core in cores if core.speed >= least]


def count_cores(allowed: Set[int], root: Path = _ROOT) -> int:
    """Counts the worthwhile cores among the `allowed` processors, or fewer if a cgroup's CPU quota says so."""
    cores = len(worthwhile_cores(physical_cores(allowed, root)))
    for group in _control_groups("cpu", root):
        limit = _read(group / "cpu.max").split() or [
            _read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        if all(word.isdigit() for word in limit):
            cores = min(cores, int(limit[0]) // int(limit[1]))
    return max(cores, 1)


def read_sysctl(name: str) -> int:
    """Returns an integer setting of macOS, or 0 if there is none."""
    value = ctypes.c_int()
    size = ctypes.c_size_t(ctypes.sizeof(value))
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def count_mac_cores(sysctl: Callable[[str], int] = read_sysctl) -> int:
    """Counts the worthwhile cores of a Mac, or returns 0 if the system does not say."""
    speeds = []
    for level in range(sysctl("hw.nperflevels")):
        is_last_of_several = 0 < level == sysctl("hw.nperflevels") - 1
        speeds += [_LOW_POWER_SPEED if is_last_of_several else 1.0] * sysctl(f"hw.perflevel{level}.physicalcpu")
    if not speeds:
        return sysctl("hw.physicalcpu")
    return sum(speed >= _slowest_worthwhile(speeds) for speed in speeds)


@functools.cache
def openmp_places() -> frozenset[int]:
    """Returns the processors to which the user has told OpenMP to bind threads, or none."""
    if not any(map(os.environ.get, ("OMP_PLACES", "OMP_PROC_BIND", "GOMP_CPU_AFFINITY"))):
        return frozenset()
    import torch

    openmp = ctypes.CDLL(torch._C.__file__)  # a lookup through torch's library finds the OpenMP that torch uses
    cpus: set[int] = set()
    for place in range(openmp.omp_get_num_places() if hasattr(openmp, "omp_get_num_places") else 0):
        members = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, members)
        cpus.update(members)
    return frozenset(cpus)


def allowed_cpus() -> frozenset[int]:
    """Returns the processors that the user allows.

    OpenMP confines the thread that imports torch to its first place, so where it has places, they are the answer.
    """
    affinity = getattr(os, "sched_getaffinity", None)
    return openmp_places() or frozenset(affinity(0) if affinity else range(os.cpu_count() or 1))


@functools.cache
def usable_cores() -> int:
    return (sys.platform == "darwin" and count_mac_cores()) or count_cores(allowed_cpus())


def _statistic(file: Path, name: str) -> int | None:
    rows = (line.replace(":", " ").split() for line in _read(file).splitlines())
    return next((int(row[1]) for row in rows if row[0] == name), None)


def _kilobytes(file: Path, name: str) -> int:
    """Returns a figure of /proc that is given in kB, as bytes. It is 0 where the system has none."""
    return 1024 * (_statistic(file, name) or 0)


def _physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _within_containers(available: int, root: Path) -> int:
    """Lowers `available` bytes to what the memory limits of this process's cgroups leave."""
    for group in _control_groups("memory", root):
        for limit, usage, prefix in (("max", "current", ""), ("limit_in_bytes", "usage_in_bytes", "total_")):
            allowed = _read(group / f"memory.{limit}")
            used = _read(group / f"memory.{usage}")
            if allowed.isdigit() and used.isdigit():
                files = sum(
                    _statistic(group / "memory.stat", f"{prefix}{age}_file") or 0 for age in ("active", "inactive")
                )
                available = min(available, int(allowed) - int(used) + files)
    return max(available, 0)


def available_memory(root: Path = _ROOT) -> int:
    """Returns the bytes that this process could still take. Page cache that the system can drop counts as free."""
    return _within_containers(_kilobytes(root / "proc/meminfo", "MemAvailable") or _physical_memory() // 2, root)


def attainable_memory(root: Path = _ROOT) -> int:
    """Returns the most bytes that this process could keep resident, if the system swapped other programs out."""
    info = root / "proc/meminfo"
    if not (available := _kilobytes(info, "MemAvailable")):
        return _physical_memory()
    return _within_containers(min(available + _kilobytes(info, "SwapFree"), _kilobytes(info, "MemTotal")), root)


def free_address_space(root: Path = _ROOT) -> int | None:
    """Returns the bytes that this process may still map, touched or not, or None if nothing limits that.

    `ulimit -v`, `ulimit -d` and Linux's strict overcommit mode each set such a limit.
    """
    headrooms = []
    for kind, usage in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            headrooms.append(limit - _kilobytes(root / "proc/self/status", usage))
    if _read(root / "proc/sys/vm/overcommit_memory") == "2":
        info = root / "proc/meminfo"
        headrooms.append(_kilobytes(info, "CommitLimit") - _kilobytes(info, "Committed_AS"))
    return max(min(headrooms), 0) if headrooms else None


def max_mappings(root: Path = _ROOT) -> int:
    """Returns how many mappings the system allows a process."""
    return int(_read(root / "proc/sys/vm/max_map_count") or 65530)


def spare_address_space() -> None:
    """Where address space is limited, keeps glibc from reserving 64 MB of it for each new thread's heap."""
    if free_address_space() is not None and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)


def processor_name() -> str:
    for line in _read(_ROOT / "proc/cpuinfo").splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def processor_flags() -> set[str]:
    """Returns the features that Linux lists for every core of an Arm processor."""
    lines = _read(_ROOT / "proc/cpuinfo").splitlines()
    cores = [set(line.partition(":")[2].split()) for line in lines if line.startswith("Features")]
    return set.intersection(*cores) if cores else set()
