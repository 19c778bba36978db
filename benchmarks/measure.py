"""Runs a command that prints one JSON object, and measures its wall time and peak memory.

Memory is counted by Linux, in a cgroup made for the command, as it would be for a container. That needs the right to
make one below our own: be root, or on cgroup v2 start under `systemd-run --user --scope -p Delegate=yes`.
"""

import contextlib
import dataclasses
import functools
import json
import math
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from partitioning.io.machine import cores, cpu_name

ROOT = Path(__file__).resolve().parent.parent
_CGROUPS = Path("/sys/fs/cgroup")
_V2 = (_CGROUPS / "cgroup.controllers").exists()
_PEAK, _CAP = ("memory.peak", "memory.max") if _V2 else ("memory.max_usage_in_bytes", "memory.limit_in_bytes")


@dataclasses.dataclass(frozen=True)
class Measurement:
    seconds: float  # infinite if the command was killed at its memory cap
    peak_bytes: int
    output: dict[str, Any]

    @property
    def peak_gib(self) -> float:
        return self.peak_bytes / 2**30


def measure(command: Sequence[object], cap_bytes: int | None = None) -> Measurement:
    """Runs `command` from the checkout's root, with at most `cap_bytes` of memory. If it fails, raises with its log.

    The peak is that of all its processes together. It includes the page cache of every file that they write, or are
    the first to read, whether or not it stays mapped. So unmapping pages does not lower it, and a file that was cached
    before does not raise it: to count sagepipe's own cache, give the command an empty one.
    """
    words = [str(word) for word in command]
    with new_cgroup(cap_bytes) as cgroup:
        inside = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', str(cgroup), *words]
        child, seconds = _run(inside)
        peak = int((cgroup / _PEAK).read_text())
    if cap_bytes and child.returncode == -signal.SIGKILL:
        return Measurement(math.inf, peak, {})
    return Measurement(seconds, peak, _output(words, child))


def timed_command(*words: object) -> tuple[dict[str, Any], float]:
    """Returns the result and the wall time of a sagepipe command. It needs no cgroup."""
    command = [sys.executable, "-m", "sagepipe", *map(str, words), "--json"]
    child, seconds = _run(command)
    return _output(command, child), seconds


def _run(words: list[str]) -> tuple[subprocess.CompletedProcess[str], float]:
    started = time.perf_counter()
    child = subprocess.run(words, capture_output=True, text=True, errors="replace", cwd=ROOT)
    return child, time.perf_counter() - started


def _output(words: list[str], child: subprocess.CompletedProcess[str]) -> dict[str, Any]:
    if child.returncode:
        raise RuntimeError(f"`{shlex.join(words)}` exited with {child.returncode}:\n{child.stderr[-4000:]}")
    output: dict[str, Any] = json.loads(child.stdout.strip() or "{}")
    return output


@contextlib.contextmanager
def new_cgroup(cap_bytes: int | None) -> Iterator[Path]:
    try:
        cgroup = Path(tempfile.mkdtemp(prefix="sagepipe-", dir=_own_cgroup()))
    except OSError as error:
        sys.exit(f"No cgroup can be made ({error}).\n\n{__doc__}")
    try:
        if cap_bytes:
            (cgroup / _CAP).write_text(str(cap_bytes))
        yield cgroup
    finally:
        cgroup.rmdir()


def join_cgroup(cgroup: Path) -> None:
    """Moves this process. Only the memory that it takes from now on counts there."""
    (cgroup / "cgroup.procs").write_text(str(os.getpid()))


@functools.cache
def _own_cgroup() -> Path:
    paths = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    if not _V2:
        return Path(f"{_CGROUPS}/memory{paths['memory']}")
    # Version 2 counts memory in the children only of a cgroup that has no process itself.
    own = Path(f"{_CGROUPS}{paths['']}")
    (own / "benchmark").mkdir(exist_ok=True)
    (own / "benchmark" / "cgroup.procs").write_text(str(os.getpid()))
    (own / "cgroup.subtree_control").write_text("+memory")
    return own


def machine() -> str:
    """The hardware, in words to print beside a figure."""
    return f"{cpu_name()}, {cores()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB"
