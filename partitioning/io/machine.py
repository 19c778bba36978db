"""The memory and the cores that this machine, or this container, allows a process."""

import os
import resource
from pathlib import Path

_CGROUP_LIMITS = {"": "/sys/fs/cgroup{}/memory.max", "memory": "/sys/fs/cgroup/memory{}/memory.limit_in_bytes"}


def machine_memory() -> int:
    """Returns the machine's memory in bytes, or the limit of a cgroup or of `ulimit -v` if that is lower."""
    limits = [path.read_text().strip() for path in _limit_files() if path.exists()]
    limits.append(str(resource.getrlimit(resource.RLIMIT_AS)[0]))
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(int(limit) for limit in limits if limit.isdigit())])


def _limit_files() -> list[Path]:
    """Lists the memory limit files of this process's cgroup, and of all cgroups above it."""
    own, files = Path("/proc/self/cgroup"), []
    groups = dict(line.split(":", 2)[1:] for line in own.read_text().splitlines()) if own.exists() else {}
    for controller, pattern in _CGROUP_LIMITS.items():
        group = Path(groups.get(controller, "/"))
        files += [Path(pattern.format(folder)) for folder in (group, *group.parents)]
    return files


def cores() -> int:
    """Returns the number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
