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
    """The folders of this process's group and its ancestors, for both versions of cgroups. Each may set a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def count_cores(allowed: set[int], root: Path = _ROOT) -> int:
    """Physical cores among the `allowed` processors, or fewer if a quota says so."""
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
    """A figure of /proc that is given in kB, as bytes. It is 0 where the system has none."""
    return 1024 * (_statistic(file, name) or 0)


def _physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _within_containers(available: int, root: Path) -> int:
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
    """Bytes that this process could still take. File pages that the system can drop count as available."""
    return _within_containers(_kilobytes(root / "proc/meminfo", "MemAvailable") or _physical_memory() // 2, root)


def attainable_memory(root: Path = _ROOT) -> int:
    """The most bytes that this process could keep resident, if the system swapped other programs out for it."""
    info = root / "proc/meminfo"
    if not (available := _kilobytes(info, "MemAvailable")):
        return _physical_memory()
    return _within_containers(min(available + _kilobytes(info, "SwapFree"), _kilobytes(info, "MemTotal")), root)


def free_address_space(root: Path = _ROOT) -> int | None:
    """Bytes that this process may still map, touched or not. None if nothing limits that.

    `ulimit -v`, `ulimit -d` and Linux's strict overcommit mode each set such a limit.
    """
    rooms = []
    for kind, usage in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            rooms.append(limit - _kilobytes(root / "proc/self/status", usage))
    if _read(root / "proc/sys/vm/overcommit_memory") == "2":
        info = root / "proc/meminfo"
        rooms.append(_kilobytes(info, "CommitLimit") - _kilobytes(info, "Committed_AS"))
    return max(min(rooms), 0) if rooms else None


def spare_address_space() -> None:
    """Where address space is limited, keeps glibc from reserving 64 MB of it for each new thread's heap."""
    if free_address_space() is not None and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)


def processor_name() -> str:
    for line in _read(_ROOT / "proc/cpuinfo").splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
