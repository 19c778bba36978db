"""Decides where work runs. One worker with no cluster is this process; anything more is Ray, started when needed."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

from jobs.cluster.connect import already_connected, attached, private_cluster
from jobs.settings import LaunchSettings
from partitioning.build.tasks import RunTasks, in_threads
from partitioning.errors import InputError

_MAX_PARTITION_THREADS = 16  # each holds a few hundred megabytes


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Launcher(contextlib.ExitStack):
    def __init__(self, settings: LaunchSettings) -> None:
        super().__init__()
        self._settings = settings
        self._address = settings.address or os.environ.get("RAY_ADDRESS")
        self._on_cluster = bool(self._address) or already_connected()
        self._environment: dict[str, str] | None = None

    def check(self, device: str) -> None:
        """Refuses at once a device that a later job would."""
        if device == "cuda" and not self._on_cluster:
            _local_gpus(device, self._settings.workers)

    def tasks(self) -> RunTasks:
        settings = self._settings
        if not self._on_cluster and (settings.workers or 1) == 1:
            return in_threads(settings.threads or min(cores(), _MAX_PARTITION_THREADS))
        environment = self._connect(settings.workers or 1)
        from jobs.cluster import remote

        at_once = max(int(sum(machine["CPU"] for machine in remote.machines())), settings.workers or 1)
        return functools.partial(remote.run_tasks, at_once=at_once, environment=environment)

    def gang(self, function: Callable[[], Any], device: str) -> Any:
        """Runs `function` on all workers at once, and returns the first's result."""
        settings = self._settings
        workers, gpus = settings.workers, 0
        if not self._on_cluster:
            gpus = _local_gpus(device, workers)
            workers = workers or gpus or 1
            if workers == 1:
                return _run_here(function, settings.threads)
        environment = self._connect(workers or 1)
        from jobs.cluster import remote

        machines = remote.machines()
        if self._on_cluster and device != "cpu":
            gpus = int(sum(machine.get("GPU", 0) for machine in machines))
        workers = workers or gpus or max(len(machines), 1)
        gpu = bool(gpus) or device == "cuda"
        threads = settings.threads or _threads(machines, workers, gpu)
        return remote.run_gang(function, remote.Gang(workers, threads, gpu), settings.wait_seconds, environment)

    def _connect(self, workers: int) -> dict[str, str]:
        if self._environment is None:
            verbose = self._settings.verbose
            if already_connected():
                self._environment = {}
            elif self._address:
                self._environment = self.enter_context(attached(self._address, verbose))
            else:
                cpus = max(cores(), workers * (self._settings.threads or 1))
                self._environment = self.enter_context(private_cluster(cpus, verbose))
        return self._environment


def _local_gpus(device: str, workers: int | None) -> int:
    if device == "cpu":
        return 0
    import torch

    from pipeline.device import choose_device

    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not gpus:
        choose_device(device)  # which refuses cuda
    elif (workers or 1) > gpus:
        raise InputError(f"--workers {workers} needs a GPU for each, and this machine has {gpus}. Or use --device cpu.")
    return gpus


def _run_here(function: Callable[[], Any], threads: int | None) -> Any:
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        return function()
    finally:
        torch.set_num_threads(before)


def _threads(machines: list[dict[str, float]], workers: int, gpu: bool) -> int:
    """The most CPUs a worker at which all the workers still fit."""

    def room(threads: int) -> float:
        return sum(min(machine["CPU"] // threads, machine.get("GPU", 0) if gpu else workers) for machine in machines)

    most = int(max((machine["CPU"] // max(machine.get("GPU", 1) if gpu else 1, 1) for machine in machines), default=1))
    return next((threads for threads in range(most, 1, -1) if room(threads) >= workers), 1)
