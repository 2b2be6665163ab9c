"""What this process may really use of the machine: cores and memory, within affinity and container limits."""

import ctypes
import functools
import os
import platform
import resource
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")
_M_ARENA_MAX = -8  # in glibc's malloc.h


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


def count_cores(allowed: set[int], root: Path = _ROOT) -> int:
    """Counts the physical cores among the `allowed` processors, or fewer if a cgroup's CPU quota says so."""
    topology = root / "sys/devices/system/cpu"
    cores = len({_read(topology / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in allowed})
    for group in _control_groups("cpu", root):
        limit = _read(group / "cpu.max").split() or [
            _read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        if all(word.isdigit() for word in limit):
            cores = min(cores, int(limit[0]) // int(limit[1]))
    return max(cores, 1)


@functools.cache
def usable_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return count_cores(affinity(0) if affinity else set(range(os.cpu_count() or 1)))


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


def spare_address_space() -> None:
    """Where address space is limited, keeps glibc from reserving 64 MB of it for each new thread's heap."""
    if free_address_space() is not None and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)


def processor_name() -> str:
    for line in _read(_ROOT / "proc/cpuinfo").splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
