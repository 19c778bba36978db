"""Plans how many workers fit on a cluster's machines, and the resources of each."""

from dataclasses import dataclass

Machine = dict[str, float]  # Ray's resources


@dataclass(frozen=True)
class WorkerGroup:
    """So many workers, each with `threads` CPUs and perhaps a GPU. An elastic group has at least so many."""

    workers: int
    threads: int
    gpu: bool
    most: int | None = None  # of an elastic group

    def __str__(self) -> str:
        resources = "1 CPU" if self.threads == 1 else f"{self.threads} CPUs"
        if self.gpu:
            resources += " and a GPU"
        if self.most:
            return f"{self.workers} to {self.most} workers with {resources} each"
        if self.workers > 1:
            return f"{self.workers} workers with {resources} each"
        return f"1 worker with {resources}"


def total(machines: list[Machine], resource: str) -> int:
    return int(sum(machine.get(resource, 0) for machine in machines))


def plan_worker_group(
    machines: list[Machine], wanted: tuple[int, int] | None, threads: int | None, device: str
) -> WorkerGroup:
    """Returns as many workers as fit. If too few fit, asking for them makes an autoscaler add machines.

    Args:
        machines: The cluster's live machines.
        wanted: The least and the most workers. By default there is one for each GPU, or else for each machine.
        threads: The CPUs of each worker. By default they get as many as leaves room for all.
        device: --device.
    """
    gpu = device == "cuda" or (device == "auto" and total(machines, "GPU") > 0)
    least, most = wanted or (1, total(machines, "GPU") if gpu else len(machines))
    workers = max(least, min(most, _room(machines, threads or 1, gpu)))
    return WorkerGroup(workers, threads or _most_threads(machines, workers, gpu), gpu)


def _room(machines: list[Machine], threads: int, gpu: bool) -> int:
    """Counts the workers that fit, each with so many CPUs and perhaps a GPU."""
    workers = 0
    for machine in machines:
        by_cpus = int(machine["CPU"] // threads)
        workers += min(by_cpus, int(machine.get("GPU", 0))) if gpu else by_cpus
    return workers


def _most_threads(machines: list[Machine], workers: int, gpu: bool) -> int:
    """Returns the most CPUs that each of `workers` can have. One with a GPU leaves the other GPUs their share."""
    limit = 1
    for machine in machines:
        shares = max(machine.get("GPU", 1), 1) if gpu else 1
        limit = max(limit, int(machine["CPU"] // shares))
    fitting = (threads for threads in range(limit, 1, -1) if _room(machines, threads, gpu) >= workers)
    return next(fitting, 1)
