"""python -m benchmarks.measure COMMAND...

Run a command that prints one JSON object, and report its wall time and peak memory. The benchmarks share this.
"""

import contextlib
import dataclasses
import json
import os
import platform
import resource
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from partitioning.machine import cores

ROOT = Path(__file__).resolve().parent.parent
POLL_SECONDS = 0.1
MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


@dataclasses.dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_bytes: int
    output: dict[str, Any]

    @property
    def peak_gib(self) -> float:
        return self.peak_bytes / 2**30


def measure(command: Sequence[object], env: Mapping[str, str] | None = None) -> Measurement:
    """Run `command` from the checkout's root, with `env` added to ours; if it fails, raise with the end of its log.

    Memory is resident memory summed over the process tree. That errs high: it counts the touched pages of mapped
    files, which the system could drop, and counts a shared page once for each process.
    """
    words = [str(word) for word in command]
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        start = time.perf_counter()
        child = subprocess.Popen(words, stdout=stdout, stderr=stderr, cwd=ROOT, env={**os.environ, **(env or {})})
        samples, finished = [0], threading.Event()
        watcher = threading.Thread(target=_watch, args=(psutil.Process(child.pid), samples, finished))
        watcher.start()
        try:
            _, status, usage = os.wait4(child.pid, 0)
            seconds = time.perf_counter() - start
            child.returncode = os.waitstatus_to_exitcode(status)
        finally:
            finished.set()
            watcher.join()
            if child.returncode is None:
                child.terminate()
                child.wait()
        if child.returncode:
            stderr.seek(0)
            log = stderr.read()[-4000:].decode(errors="replace")
            raise RuntimeError(f"`{shlex.join(words)}` exited with {child.returncode}:\n{log}")
        stdout.seek(0)
        output = json.loads(stdout.read().strip() or "{}")

    # The kernel's high-water mark catches a spike between two polls. A child starts with its parent's mark, though,
    # so it says something about the child only when it is above ours.
    if usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:
        samples.append(usage.ru_maxrss * MAXRSS_UNIT)
    return Measurement(seconds, max(samples), output)


def _watch(root: psutil.Process, samples: list[int], finished: threading.Event) -> None:
    while not finished.wait(POLL_SECONDS):
        total = 0
        with contextlib.suppress(psutil.Error):
            for process in [root, *root.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    total += process.memory_info().rss
        samples.append(total)


def machine() -> str:
    """The hardware, in words to print beside a figure."""
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), name)
    return f"{name}, {cores()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB"


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    print(json.dumps(dataclasses.asdict(measure(sys.argv[1:]))))
