"""Work on a Ray cluster that we are connected to: independent tasks, or a gang of Ray Train workers."""

import collections
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from jobs.cluster import shipped
from partitioning.errors import SagepipeError
from partitioning.progress import log

_POLL_SECONDS = 0.1
_COLLECTIVE_TIMEOUT_SECONDS = 24 * 3600

ray.cloudpickle.register_pickle_by_value(shipped)


@dataclass(frozen=True)
class Gang:
    workers: int
    threads: int
    gpu: bool

    def __str__(self) -> str:
        each = f"{self.threads} CPU{'s' * (self.threads > 1)}" + " and a GPU" * self.gpu
        return f"{self.workers} worker{'s' * (self.workers > 1)} with {each}" + " each" * (self.workers > 1)


def machines() -> list[dict[str, float]]:
    """The resources of each live machine that can work."""
    return [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]


def _parcel(function: Callable[[], Any], environment: dict[str, str]) -> shipped.Parcel:
    return shipped.Parcel(pickle.dumps(function), str(Path(__file__).parents[2]), environment)


def run_tasks(tasks: Sequence[Callable[[], Any]], at_once: int, environment: dict[str, str]) -> Iterator[Any]:
    """Yields the results in order, with at most `at_once` tasks running."""
    remote = ray.remote(num_cpus=1)(shipped.run_task)
    waiting = collections.deque(tasks)
    running: list[Any] = []
    started: collections.deque[Any] = collections.deque()
    try:
        while waiting or started:
            while waiting and len(running) < at_once:
                started.append(remote.remote(_parcel(waiting.popleft(), environment)))
                running.append(started[-1])
            _, running = ray.wait(running, timeout=1)
            while started and started[0] not in running:
                yield ray.get(started.popleft())
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    finally:
        for task in running:  # so that none writes to an output that is being cleared
            ray.cancel(task, force=True)
        if running:
            ray.wait(running, num_returns=len(running), timeout=30)


def run_gang(function: Callable[[], Any], gang: Gang, wait_seconds: float, environment: dict[str, str]) -> Any:
    """Runs `function` on every worker of one `torch.distributed` group, and returns the first's result."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    foreman = ray.remote(num_cpus=0, max_concurrency=4, scheduling_strategy=here)(shipped.Foreman).remote()
    log.info("Starting %s.", gang)
    deadline = time.monotonic() + wait_seconds
    seen: dict[str, list[Any]] = collections.defaultdict(list)
    try:
        parcel = _parcel(function, environment)
        fit = foreman.fit.remote(parcel, gang.workers, gang.threads, gang.gpu, _COLLECTIVE_TIMEOUT_SECONDS)
        ended = False
        while not ended:
            ended = bool(ray.wait([fit], timeout=_POLL_SECONDS)[0])
            for kind, content in ray.get(foreman.collect.remote()):
                if kind == "log":
                    log.log(content[0], "%s", content[1], extra=content[2])
                else:
                    seen[kind].append(content)
            for error in seen["error"]:
                if isinstance(error, SagepipeError | OSError):
                    raise error
            if not seen["started"] and time.monotonic() > deadline:
                raise SagepipeError(f"The cluster did not provide {gang} within {wait_seconds:g} s (--wait-seconds).")
        ray.get(fit)
        return seen["result"][0]
    finally:
        ray.kill(foreman)
