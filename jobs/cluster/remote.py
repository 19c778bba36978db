"""Work on a Ray cluster that we are connected to: independent tasks, or a gang of Ray Train workers."""

import collections
import errno
import functools
import pickle
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from jobs.cluster import shipped
from jobs.cluster.gang import Gang, Machine, total
from jobs.settings import LaunchSettings
from partitioning.errors import InputError, SagepipeError
from partitioning.progress import log
from partitioning.storage import first_missing

_POLL_SECONDS = 0.1
_CHECK_SECONDS = 120
_COLLECTIVE_TIMEOUT_SECONDS = 24 * 3600

ray.cloudpickle.register_pickle_by_value(shipped)


class GangLost(Exception):
    """The workers ended in a way that need not repeat."""

    def __init__(self, message: str, gang: Gang) -> None:
        super().__init__(message)
        self.gang = gang


def _nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]


def machines() -> list[Machine]:
    """The resources of each live machine that can work."""
    return [node["Resources"] for node in _nodes()]


def _parcel(function: Callable[[], Any], environment: dict[str, str]) -> shipped.Parcel:
    return shipped.Parcel(pickle.dumps(function), str(Path(__file__).parents[2]), environment)


def check_machines(modules: list[str], urls: list[str], environment: dict[str, str]) -> None:
    """Refuses a cluster on which a machine lacks a dependency or cannot see the storage."""
    check, parcel = ray.remote(num_cpus=0)(shipped.check), _parcel(functools.partial(first_missing, urls), environment)
    checks = {
        check.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote(
            modules, parcel
        ): node["NodeManagerAddress"]
        for node in _nodes()
    }
    for done in ray.wait(list(checks), num_returns=len(checks), timeout=_CHECK_SECONDS)[0] if checks else ():
        try:
            problem = ray.get(done)
        except ray.exceptions.RayError:  # it has just died, which the job itself deals with
            continue
        if problem:
            raise InputError(f"The cluster's machine {checks[done]} {problem}")


def run_tasks(
    tasks: Sequence[Callable[[], Any]], workers: int, settings: LaunchSettings, environment: dict[str, str]
) -> Iterator[Any]:
    """Yields the results in order. Ray runs a task again if its process or machine is lost."""
    remote = ray.remote(num_cpus=1, max_retries=settings.max_restarts)(shipped.run_task)
    waiting = collections.deque(tasks)
    running: list[Any] = []
    started: collections.deque[Any] = collections.deque()
    seen_cpus = time.monotonic()
    try:
        while waiting or started:
            if cpus := total(machines(), "CPU"):
                seen_cpus = time.monotonic()
            elif time.monotonic() - seen_cpus > settings.wait_seconds:
                raise _not_provided("a CPU", settings.wait_seconds)
            while waiting and len(running) < max(cpus, workers):
                started.append(remote.remote(_parcel(waiting.popleft(), environment)))
                running.append(started[-1])
            _, running = ray.wait(running, timeout=1)
            while started and started[0] not in running:
                yield ray.get(started.popleft())
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayError as error:
        raise SagepipeError(
            f"A task was lost more often than --max-restarts allows. The same command resumes. Ray said: {error}"
        ) from error
    finally:
        for task in running:  # so that none writes to an output that is being cleared
            ray.cancel(task, force=True)
        if running:
            ray.wait(running, num_returns=len(running), timeout=30)


def run_gang(
    function: Callable[[], Any], plan: Callable[[list[Machine]], Gang], wait_seconds: float, environment: dict[str, str]
) -> Any:
    """Runs `function` on every worker of one `torch.distributed` group, and returns the first's result.

    Until the workers have started, machines may come and go, and the plan with them.
    """
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    deadline = time.monotonic() + wait_seconds
    while True:
        log.info("Starting %s.", gang := plan(machines()))
        foreman = ray.remote(num_cpus=0, max_concurrency=4, scheduling_strategy=here)(shipped.Foreman).remote()
        seen: dict[str, list[Any]] = collections.defaultdict(list)
        try:
            parcel = _parcel(function, environment)
            fit = foreman.fit.remote(parcel, gang.workers, gang.threads, gang.gpu, _COLLECTIVE_TIMEOUT_SECONDS)
            while seen["started"] or plan(machines()).workers == gang.workers:
                ended = bool(ray.wait([fit], timeout=_POLL_SECONDS)[0])
                _take_messages(foreman, seen)
                if ended:
                    ray.get(fit)
                    return seen["result"][0]
                if not seen["started"] and time.monotonic() > deadline:
                    raise _not_provided(str(gang), wait_seconds)
        except ray.exceptions.RayError as error:
            raise GangLost(_why_lost(seen["error"]), gang) from error
        finally:
            ray.kill(foreman)


def _take_messages(foreman: Any, seen: dict[str, list[Any]]) -> None:
    """Shows the log, and raises a worker's error if it would only repeat."""
    for kind, content in map(pickle.loads, ray.get(foreman.collect.remote())):
        if kind == "log":
            log.log(content[0], "%s", content[1], extra=content[2])
        else:
            seen[kind].append(content)
    for error in seen["error"]:
        lasting = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
        if lasting or isinstance(error, SagepipeError | PermissionError):
            raise error


def _why_lost(errors: list[Exception]) -> str:
    """The others' collectives fail when one worker dies, which is no news."""
    own = [error for error in errors if not re.search("gloo|nccl", str(error), re.IGNORECASE)]
    if not own:
        return "A worker or its machine died."
    return f"A worker failed ({type(own[0]).__name__}: {str(own[0]).partition(chr(10))[0][:200]})."


def _not_provided(what: str, seconds: float) -> SagepipeError:
    found, free = machines(), ray.available_resources()
    return SagepipeError(
        f"The cluster did not provide {what} within {seconds:g} s (--wait-seconds). Its {len(found)} machines have "
        f"{total(found, 'CPU')} CPUs and {total(found, 'GPU')} GPUs, of which {free.get('CPU', 0):g} and "
        f"{free.get('GPU', 0):g} are free. Add machines, check the autoscaler's limits, or ask for fewer --workers."
    )
