"""Described machines: the files of sysfs and procfs from which the topology is read."""

from pathlib import Path

CPUS = "sys/devices/system/cpu"
NODES = "sys/devices/system/node"


def listed(numbers):
    return ",".join(map(str, numbers))


def write(root: Path, files: dict[str, object]) -> Path:
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def server(nodes, cores, smt=1, nodes_per_socket=1):
    """`cores` on each node. As on x86, the second hardware threads are numbered after all the first."""
    total = nodes * cores
    files = {f"{CPUS}/online": f"0-{total * smt - 1}"}
    files |= {f"{NODES}/online": f"0-{nodes - 1}", f"{NODES}/has_memory": f"0-{nodes - 1}"}
    for cpu in range(total * smt):
        files[f"{CPUS}/cpu{cpu}/topology/thread_siblings_list"] = listed(range(cpu % total, total * smt, total))
    for node in range(nodes):
        starts = range(node * cores, total * smt, total)
        files[f"{NODES}/node{node}/cpulist"] = listed(f"{start}-{start + cores - 1}" for start in starts)
        near = (other for other in range(nodes) if other // nodes_per_socket == node // nodes_per_socket)
        distances = dict.fromkeys(range(nodes), 21) | dict.fromkeys(near, 12) | {node: 10}
        files[f"{NODES}/node{node}/distance"] = " ".join(map(str, distances.values()))
    return files


def intel_hybrid(performance, efficient, low_power=0):
    """P-cores come first, with their two hardware threads side by side. The low-power cores have no L3 cache."""
    first = 2 * performance
    total = first + efficient + low_power
    files = server(1, total) | {"sys/devices/cpu_atom/cpus": f"{first}-{total - 1}"}
    for cpu in range(first):
        files[f"{CPUS}/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu & ~1}-{cpu | 1}"
    files |= {f"{CPUS}/cpu{cpu}/cpu_capacity": 1024 for cpu in range(total)}  # as Linux has it where there is SMT
    return files | {f"{CPUS}/cpu{cpu}/cache/index3/level": 3 for cpu in range(first + efficient)}


def big_little(*capacities):
    return server(1, len(capacities)) | {f"{CPUS}/cpu{cpu}/cpu_capacity": one for cpu, one in enumerate(capacities)}


def quota(cores):
    return {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": f"{cores * 100000} 100000"}
