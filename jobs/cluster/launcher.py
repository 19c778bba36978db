"""Decides where work runs. One worker without a cluster is this process, and anything more is Ray."""

import contextlib
import functools
import importlib
import os
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from jobs.cluster.connect import already_connected, attached, private_cluster
from jobs.cluster.trials import Pool, SerialPool, TrialPool
from jobs.cluster.worker_group import Machine, WorkerGroup, plan_worker_group, total
from jobs.common import LaunchSettings
from partitioning.io import InputError, SagepipeError, handover, log
from partitioning.io.machine import cores, machine_memory
from partitioning.io.tasks import RunTasks, in_threads
from pipeline.config.settings import DeviceSettings, WorkerSettings

if TYPE_CHECKING:
    from jobs.cluster.remote import RayWorkers
    from pipeline.config.resources import Hardware

_MAX_TASK_THREADS = 16  # each holds a few hundred megabytes
_THREADS_PER_CORE = 4
_TASKS_NEED = ["numpy", "pyarrow", "fsspec", "click", "psutil"]
_WORKERS_NEED = [*_TASKS_NEED, "torch", "safetensors"]

UsefulGpus = Callable[[float], int | None]
"""From a machine's memory to the most GPUs that a job gains from, or None if it gains from all."""


class Launcher(contextlib.ExitStack):
    """Runs a command's tasks and worker groups. It connects to Ray when first needed, and disconnects on exit."""

    def __init__(self, settings: LaunchSettings) -> None:
        super().__init__()
        self._settings = settings
        self.device: str = settings.device if isinstance(settings, DeviceSettings) else "cpu"
        self._address = settings.address or os.environ.get("RAY_ADDRESS")
        self.on_cluster = bool(self._address) or already_connected()
        self._environment: dict[str, str] | None = None
        self._wanted = settings.worker_range()
        self._workers: RayWorkers | None = None
        self._said_spare: set[str] = set()
        self._importing: threading.Thread | None = None
        self.restarts = 0
        most_threads = max(_THREADS_PER_CORE * cores(), 64)
        if not self.on_cluster and (settings.threads or 0) > most_threads:
            raise InputError(f"--threads must be at most {most_threads} on this machine, which has {cores()} cores.")

    def runs_here(self, device: str) -> bool:
        """Returns whether the flags alone show that the work will run in this process, without Ray."""
        if self.on_cluster:
            return False
        return self._wanted[1] == 1 if self._wanted else device == "cpu"

    def check_device(self, device: str) -> None:
        """Refuses at once flags that need more GPUs than this machine has. Only those make it import torch."""
        several = self._wanted is not None and self._wanted[0] > 1
        if not self.on_cluster and (device == "cuda" or several):
            self._local_workers(device)

    def hardware(self, machine: WorkerSettings) -> "Hardware":
        """Says where a job would run. It asks torch about this machine, but does not connect to a cluster."""
        from pipeline.config.resources import Hardware

        if not self.on_cluster:
            workers = self._local_workers(machine.device)
            return replace(this_process(machine), workers=workers, workers_named=bool(self._wanted))
        exact = self._wanted[0] if self._wanted and self._wanted[0] == self._wanted[1] else None
        return Hardware(
            on_cluster=True,
            device=None if machine.device == "auto" else machine.device,
            workers=exact,
            workers_named=bool(self._wanted),
            memory=None if machine.memory_gb is None else machine.memory_gb * 1e9,
        )

    def import_ahead(self, *modules: str) -> None:
        """Starts to import a worker's modules, and with them torch, if this process is likely to be that worker."""
        if self.on_cluster or (self._wanted and self._wanted[0] > 1):
            return

        def load() -> None:
            with contextlib.suppress(Exception):  # the worker's own import will say what is wrong
                for module in modules:
                    importlib.import_module(module)

        self._importing = threading.Thread(target=load)
        self._importing.start()
        self.callback(self._importing.join)

    def wait_for_imports(self) -> None:
        """Waits for `import_ahead`, since two threads must not import torch at once."""
        if self._importing:
            self._importing.join()

    def task_runner(self, urls: list[str]) -> RunTasks:
        """Returns a runner of independent tasks, in threads or on Ray. `urls` are files that every machine must see."""
        settings = self._settings
        workers = self._wanted[1] if self._wanted else 1
        if not self.on_cluster:  # threads do on one machine what Ray's processes would, and start at once
            return in_threads(workers * settings.threads if settings.threads else min(cores(), _MAX_TASK_THREADS))
        environment = self._connect(workers)
        from jobs.cluster import remote

        self.release_workers()  # they may hold every CPU
        remote.check_machines(_TASKS_NEED, urls, environment)
        return functools.partial(remote.run_tasks, workers=workers, settings=settings, environment=environment)

    def run_on_workers(
        self,
        function: Callable[[], Any],
        device: str,
        urls: list[str],
        name: str,
        useful_gpus: UsefulGpus | None = None,
    ) -> Any:
        """Runs `function` on all workers at once, and returns the first one's result.

        If workers are lost, it runs again.

        Args:
            function: A worker's whole part in the job.
            device: As --device has it.
            urls: Files that every machine must see.
            name: The job's, for messages and Ray's dashboard.
            useful_gpus: Limits the default number of workers.
        """
        settings = self._settings
        wanted = self._wanted
        if wanted:
            useful_gpus = None
        self.wait_for_imports()
        if not self.on_cluster:
            workers = self._local_workers(device)
            device = "cuda" if _local_gpus(device) else "cpu"
            if device == "cuda":
                workers = self._worth_taking(name, workers, useful_gpus, machine_memory())
            if workers == 1:
                return run_here(function, settings.threads)
            wanted = workers, workers
        handover.clear()  # other processes cannot use it
        environment = self._connect(wanted[1] if wanted else 1)
        from jobs.cluster import remote

        if self.on_cluster:
            remote.check_machines(_WORKERS_NEED, urls, environment)
            device = remote.check_gpus(device, environment)

        plan_group = functools.partial(self._plan_group, wanted, device, name, useful_gpus)
        on_loss = functools.partial(self._count_restart, self.restarts)
        if not self._workers:
            self._workers = remote.RayWorkers(settings, environment)
            self.callback(self._workers.close)
        return self._workers.run(function, plan_group, name if self.on_cluster else None, on_loss)

    def release_workers(self) -> None:
        """Ends any idle workers, which otherwise keep their GPUs for the command's next stage."""
        if self._workers:
            self._workers.close()

    def serial_pool(self, device: str, urls: list[str], useful_gpus: UsefulGpus | None = None) -> SerialPool:
        """Returns a runner of trials, each on all the workers that `train` would have."""
        return SerialPool(lambda function: self.run_on_workers(function, device, urls, "train", useful_gpus))

    def trial_pool(self, device: str, urls: list[str]) -> Pool:
        """Returns a runner of trials, each on one worker.

        By default there is one for each GPU, or for each two cores. A single one is this process.
        """
        if not self.on_cluster:
            most_workers = self._wanted[1] if self._wanted else _local_gpus(device)
            if most_workers == 1:
                return self.serial_pool(device, urls)
        settings = self._settings
        environment = self._connect(self._wanted[1] if self._wanted else 1)
        from jobs.cluster import remote

        if self.on_cluster:
            remote.check_machines(_WORKERS_NEED, urls, environment)
            device = remote.check_gpus(device, environment)
        machines = remote.machines()
        on_gpus = device == "cuda" or (device == "auto" and total(machines, "GPU"))
        wanted = self._wanted
        if not wanted and not on_gpus:
            wanted = 1, max(total(machines, "CPU") // (settings.threads or 2), 2)
        group = plan_worker_group(machines, wanted, settings.threads, device)
        return TrialPool(
            group.workers,
            group.threads,
            group.gpu,
            environment,
            settings.max_restarts,
            settings.verbose,
            settings.wait_seconds,
        )

    def _plan_group(
        self,
        wanted: tuple[int, int] | None,
        device: str,
        name: str,
        useful_gpus: UsefulGpus | None,
        machines: list[Machine],
        started: WorkerGroup | None,
    ) -> WorkerGroup:
        """Returns the workers to start on the `machines` that are there now, perhaps in place of those `started`."""
        threads = self._settings.threads
        if started:  # other threads, or another device, would round differently
            threads = started.threads
            device = "cuda" if started.gpu else "cpu"
        group = plan_worker_group(machines, wanted, threads, device)
        if wanted and wanted[0] < wanted[1]:
            return replace(group, workers=wanted[0], most=wanted[1])
        if wanted or not group.gpu or group.workers == 1:
            return group
        memory = min(machine.get("memory", 0) for machine in machines if machine.get("GPU"))
        most = self._worth_taking(name, group.workers, useful_gpus, memory)
        return plan_worker_group(machines, (1, most), threads, device)

    def _count_restart(self, before_this_job: int, cause: str) -> None:
        """Notes that workers were lost, or ends the job if that has happened too often."""
        restarts = self.restarts - before_this_job + 1
        allowed = self._settings.max_restarts
        if restarts > allowed:
            raise SagepipeError(
                f"The workers failed {restarts} times, which is more than --max-restarts allows. The same "
                f"command resumes. The last failure: {cause}"
            )
        log.warning("%s Resuming from what was saved (restart %d of %d).", cause, restarts, allowed)
        self.restarts += 1

    def _worth_taking(self, name: str, gpus: int, useful_gpus: UsefulGpus | None, memory: float) -> int:
        """Returns how many of `gpus` make the job faster, and says once if that leaves some idle."""
        limit = useful_gpus(memory) if useful_gpus else None
        useful = min(gpus, limit or gpus)
        if useful < gpus and name not in self._said_spare:
            self._said_spare.add(name)
            flag = "--batch-size-per-worker 512" if name == "train" else f"--workers {gpus}"
            log.info(
                f"`{name}` takes {useful} of the {gpus} GPUs, since more would not make it faster. "
                f"To use them all, give {flag}."
            )
        return useful

    def _local_workers(self, device: str) -> int:
        gpus = _local_gpus(device)
        low, high = self._wanted or (1, gpus or 1)
        if low > gpus > 0:
            raise InputError(f"--workers {low} needs a GPU for each, and this machine has {gpus}. Or use --device cpu.")
        return max(low, min(high, gpus or cores() // (self._settings.threads or 1)))

    def _connect(self, workers: int) -> dict[str, str]:
        """Connects to Ray, or starts it, and returns the variables that its workers must set."""
        if self._environment is None:
            verbose = self._settings.verbose
            if already_connected():
                self._environment = {}
            elif self._address:
                self._environment = self.enter_context(attached(self._address, verbose))
            else:
                cpus = max(cores(), workers * (self._settings.threads or 1))
                self._environment = self.enter_context(private_cluster(cpus, verbose, _local_gpus(self.device)))
        return self._environment


def this_process(machine: WorkerSettings) -> "Hardware":
    """Returns the hardware of a job that runs as one worker, here. It imports torch."""
    from pipeline.config.resources import Hardware

    return Hardware(
        on_cluster=False,
        device="cuda" if _local_gpus(machine.device) else "cpu",
        workers=1,
        workers_named=False,
        memory=machine_memory() if machine.memory_gb is None else machine.memory_gb * 1e9,
    )


def _local_gpus(device: str) -> int:
    """Counts the GPUs that torch can use on this machine, whatever Ray would count."""
    if device == "cpu":
        return 0
    import torch

    from pipeline.runtime.device import gpu_obstacle, require_gpu

    if device == "cuda":
        require_gpu()
    return 0 if gpu_obstacle() else torch.cuda.device_count()


def run_here(function: Callable[[], Any], threads: int | None) -> Any:
    """Runs a worker's function in this process, on so many threads."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(threads or min(before, cores()))
    try:
        return function()
    finally:
        torch.set_num_threads(before)
        torch.cuda.empty_cache()  # the next job's workers may need this GPU
