"""Workers for the scaling benchmarks: lasting processes in one gloo group, as Ray's are once they have started."""

import contextlib
import gc
import multiprocessing
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch

from jobs.cluster.launcher import Launcher
from partitioning.io.machine import return_freed_memory

Setup = Callable[[], object]


class Workers(contextlib.ExitStack):
    """Within it, `train` and `embed` run on these workers, with one thread each. Each first calls its own `setups`."""

    def __init__(self, count: int, setups: Sequence[Setup] | None = None) -> None:
        super().__init__()
        folder, spawn = self.enter_context(tempfile.TemporaryDirectory()), multiprocessing.get_context("spawn")
        self._pools = [
            self.enter_context(ProcessPoolExecutor(1, spawn, _join, (rank, count, folder, setup)))
            for rank, setup in enumerate(setups or [int] * count)
        ]
        self.peaks: list[int] = []  # of the last job: each worker's resident bytes, above those before it
        self.scratch = 0  # of the last job: the most bytes that a worker had in files without a name
        self.traffic = 0  # of the last job: the bytes that went over the loopback interface
        self.enter_context(mock.patch.object(Launcher, "run_on_workers", self._run_job))

    def run(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Returns every worker's result."""
        return [future.result() for future in self._start(function, *arguments)]

    def _start(self, function: Callable[..., Any], *arguments: Any) -> list[Future[Any]]:
        return [pool.submit(function, *arguments) for pool in self._pools]

    def _run_job(self, function: Callable[[], Any], *_: Any) -> Any:
        processes, self.scratch = self.run(os.getpid), 0
        with counting_loopback() as sent:
            futures = self._start(_with_peak, function)
            while wait(futures, 0.5).not_done:
                self.scratch = max(self.scratch, *map(_nameless_file_bytes, processes))
        results, peaks = zip(*(future.result() for future in futures), strict=True)
        self.peaks, self.traffic = list(peaks), sent()
        return results[0]


@contextlib.contextmanager
def counting_loopback() -> Iterator[Callable[[], int]]:
    """Yields a function that, after the block, returns the bytes that Linux has seen on the loopback interface."""
    counts = [psutil.net_io_counters(pernic=True)["lo"].bytes_sent]
    yield lambda: counts[1] - counts[0]
    counts.append(psutil.net_io_counters(pernic=True)["lo"].bytes_sent)


def resident_bytes(which: str = "VmRSS") -> int:
    """Returns this process's resident size, mapped files included, or with VmHWM its peak."""
    return 1024 * int(re.findall(rf"{which}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _nameless_file_bytes(process: int) -> int:
    total = 0
    for descriptor in os.listdir(folder := f"/proc/{process}/fd"):
        with contextlib.suppress(FileNotFoundError):  # it has been closed meanwhile
            facts = os.stat(f"{folder}/{descriptor}")
            total += facts.st_size * (facts.st_nlink == 0)
    return total


def _join(rank: int, count: int, folder: str, setup: Setup) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    setup()
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/group", rank=rank, world_size=count)


def _with_peak(function: Callable[[], Any]) -> tuple[Any, int]:
    """Gives back the memory that earlier jobs have freed, so that the process is idle, and then runs the job."""
    gc.collect()
    return_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    idle = resident_bytes()
    return function(), resident_bytes("VmHWM") - idle
