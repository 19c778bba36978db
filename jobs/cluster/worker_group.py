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
        each = f"{self.threads} CPU{'s' * (self.threads > 1)}" + " and a GPU" * self.gpu
        count, several = (
            f"{self.workers} to {self.most}" if self.most else self.workers,
            (self.most or self.workers) > 1,
        )
        return f"{count} worker{'s' * several} with {each}" + " each" * several


def total(machines: list[Machine], resource: str) -> int:
    return int(sum(machine.get(resource, 0) for machine in machines))


def plan_worker_group(
    machines: list[Machine], wanted: tuple[int, int] | None, threads: int | None, device: str
) -> WorkerGroup:
    """Returns as many workers as fit, within `wanted`.

    If too few fit, asking for them makes an autoscaler add machines.
    """
    gpu = device == "cuda" or (device == "auto" and total(machines, "GPU") > 0)

    def room(threads: int) -> int:
        slots = (machine["CPU"] // threads for machine in machines)
        return int(sum(min(n, m.get("GPU", 0)) if gpu else n for n, m in zip(slots, machines, strict=True)))

    low, high = wanted or (1, total(machines, "GPU") if gpu else len(machines))
    workers = max(low, min(high, room(threads or 1)))
    most = int(max((machine["CPU"] // max(machine.get("GPU", 1) if gpu else 1, 1) for machine in machines), default=1))
    return WorkerGroup(workers, threads or next((n for n in range(most, 1, -1) if room(n) >= workers), 1), gpu)
