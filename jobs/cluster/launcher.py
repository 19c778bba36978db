"""Decides where work runs. One worker with no cluster is this process; anything more is Ray, started when needed."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

from jobs.cluster.connect import already_connected, attached, private_cluster
from jobs.cluster.gang import plan_gang
from jobs.settings import LaunchSettings
from partitioning.build.tasks import RunTasks, in_threads
from partitioning.errors import InputError, SagepipeError
from partitioning.machine import cores
from partitioning.progress import log

_MAX_PARTITION_THREADS = 16  # each holds a few hundred megabytes
_TASKS_NEED = ["numpy", "pyarrow", "fsspec", "click", "psutil"]
_GANGS_NEED = [*_TASKS_NEED, "torch", "safetensors"]


class Launcher(contextlib.ExitStack):
    def __init__(self, settings: LaunchSettings) -> None:
        super().__init__()
        self._settings = settings
        self._address = settings.address or os.environ.get("RAY_ADDRESS")
        self._on_cluster = bool(self._address) or already_connected()
        self._environment: dict[str, str] | None = None
        self._wanted = settings.worker_range()
        self.restarts = 0

    def check(self, device: str) -> None:
        """Refuses at once a device that a later job would."""
        if device == "cuda" and not self._on_cluster:
            self._local_workers(device)

    def tasks(self, urls: list[str]) -> RunTasks:
        """`urls` are files that every machine must see."""
        settings, workers = self._settings, self._wanted[1] if self._wanted else 1
        if not self._on_cluster and workers == 1:
            return in_threads(settings.threads or min(cores(), _MAX_PARTITION_THREADS))
        environment = self._connect(workers)
        from jobs.cluster import remote

        if self._on_cluster:
            remote.check_machines(_TASKS_NEED, urls, environment)
        return functools.partial(remote.run_tasks, workers=workers, settings=settings, environment=environment)

    def gang(self, function: Callable[[], Any], device: str, urls: list[str]) -> Any:
        """Runs `function` on all workers at once, and returns the first's result. After a loss, it runs again."""
        settings, wanted, threads = self._settings, self._wanted, self._settings.threads
        if not self._on_cluster:
            wanted = (workers := self._local_workers(device), workers)
            if workers == 1:
                return run_here(function, threads)
        environment = self._connect(wanted[1] if wanted else 1)
        from jobs.cluster import remote

        if self._on_cluster:
            remote.check_machines(_GANGS_NEED, urls, environment)
        restarts = 0
        while True:
            plan = functools.partial(plan_gang, wanted=wanted, threads=threads, device=device)
            try:
                return remote.run_gang(function, plan, settings.wait_seconds, environment)
            except remote.GangLost as lost:
                restarts += 1
                if restarts > settings.max_restarts:
                    raise SagepipeError(
                        f"The workers failed {restarts} times, which is more than --max-restarts allows. The same "
                        f"command resumes. The last failure: {lost}"
                    ) from lost
                log.warning(
                    "%s Going on from what was saved (restart %d of %d).", lost, restarts, settings.max_restarts
                )
                # Other threads or another device would round differently.
                threads, device = lost.gang.threads, "cuda" if lost.gang.gpu else "cpu"
                self.restarts += 1

    def _local_workers(self, device: str) -> int:
        gpus = _local_gpus(device)
        low, high = self._wanted or (1, gpus or 1)
        if low > gpus > 0:
            raise InputError(f"--workers {low} needs a GPU for each, and this machine has {gpus}. Or use --device cpu.")
        return max(low, min(high, gpus or cores() // (self._settings.threads or 1)))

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


def _local_gpus(device: str) -> int:
    if device == "cpu":
        return 0
    import torch

    from pipeline.device import choose_device

    return torch.cuda.device_count() if choose_device(device).type == "cuda" else 0


def run_here(function: Callable[[], Any], threads: int | None) -> Any:
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        return function()
    finally:
        torch.set_num_threads(before)
