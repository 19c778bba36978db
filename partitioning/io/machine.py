"""The memory and the cores that this machine, or this container, allows a process."""

import contextlib
import ctypes
import os
import platform
import re
import resource
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def machine_memory() -> int:
    """Returns the machine's memory in bytes, or the limit of a cgroup or of `ulimit -v` if that is lower."""
    limits = _cgroup_values("", "memory.max") + _cgroup_values("memory", "memory.limit_in_bytes")
    limits.append(str(resource.getrlimit(resource.RLIMIT_AS)[0]))
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(int(limit) for limit in limits if limit.isdigit())])


def return_freed_memory() -> None:
    """Hands back to the system what Arrow's allocator and glibc's have kept for reuse."""
    import pyarrow as pa

    pa.default_memory_pool().release_unused()
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim:
        trim(0)


def cores() -> int:
    """Returns the number of cores that this process may run on, or its container's CPU quota if that is lower."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Each limit is the microseconds of CPU that may be used, and in what period: in version 2 of cgroups, and in 1.
    limits = [tuple(value.split()) for value in _cgroup_values("", "cpu.max")]
    limits += zip(_cgroup_values("cpu", "cpu.cfs_quota_us"), _cgroup_values("cpu", "cpu.cfs_period_us"), strict=True)
    for quota, period in limits:
        if quota.isdigit():
            allowed = min(allowed, max(round(int(quota) / int(period)), 1))
    return allowed


def cpu_name() -> str:
    """Returns the CPU's model. Virtual machines give vague names, so its family and model numbers are added."""
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    found = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", text, re.M))
    if len(found) < 3:
        return platform.processor() or platform.machine()
    return "{model name} (family {cpu family}, model {model})".format_map(found)


def _cgroup_values(controller: str, name: str) -> list[str]:
    """Reads a file of this process's cgroup, and of each above it. The controller "" stands for cgroup version 2."""
    own = Path("/proc/self/cgroup")
    lines = [line.split(":", 2) for line in own.read_text().splitlines()] if own.exists() else []
    group = Path(next((path for _, names, path in lines if controller in names.split(",")), "/"))
    files = [_CGROUPS / controller / folder.relative_to("/") / name for folder in (group, *group.parents)]
    return [file.read_text().strip() for file in files if file.exists()]


def thread_settings() -> dict[str, str]:
    """Returns the environment variables that suit a shared machine, but for those that the user has set.

    OpenMP and OpenBLAS read them as they load. By default their idle threads spin, and so take the core from the very
    thread that they are waiting for. And they start a thread for every core of the host, whatever the quota.
    """
    settings = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "4"}
    if cores() < (os.cpu_count() or 1):
        settings["OMP_NUM_THREADS"] = str(cores())
    return {name: value for name, value in settings.items() if name not in os.environ}


@contextlib.contextmanager
def environment(**values: str) -> Iterator[None]:
    """Sets environment variables while the block runs."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
