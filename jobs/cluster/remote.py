"""Runs work on a Ray cluster that is already connected: independent tasks, or a group of Ray Train workers."""

import collections
import contextlib
import functools
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from jobs.cluster import bootstrap
from jobs.cluster.monitor import WorkerMonitor, WorkerState
from jobs.cluster.worker_group import Machine, WorkerGroup, total
from jobs.common import LaunchSettings
from partitioning.io import InputError, SagepipeError, log
from partitioning.io.storage import first_missing

_POLL_SECONDS = 0.1
_CHECK_SECONDS = 120
_LOG_SECONDS = 10

ray.cloudpickle.register_pickle_by_value(bootstrap)


class WorkersLost(Exception):
    """The workers ended in a way that a restart may mend."""

    def __init__(self, message: str, group: WorkerGroup) -> None:
        super().__init__(message)
        self.group = group


def _nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]


def machines() -> list[Machine]:
    """Returns the resources of each live machine that has a CPU."""
    return [node["Resources"] for node in _nodes()]


def _pickled(function: Callable[[], Any], environment: dict[str, str]) -> bootstrap.PickledCall:
    return bootstrap.PickledCall(pickle.dumps(function), str(Path(__file__).parents[2]), environment)


def _ask_each(
    nodes: list[dict[str, Any]], function: Any, *arguments: Any, seconds: float = _CHECK_SECONDS
) -> dict[str, Any]:
    """Runs a remote function on each machine, and returns the results by address. One that has just died gives none."""
    asked = {
        function.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote(
            *arguments
        ): node["NodeManagerAddress"]
        for node in nodes
    }
    answers: dict[str, Any] = {}
    for done in ray.wait(list(asked), num_returns=len(asked), timeout=seconds)[0] if asked else ():
        with contextlib.suppress(ray.exceptions.RayError):
            answers[asked[done]] = ray.get(done) or answers.get(asked[done])
    return answers


def check_machines(modules: list[str], urls: list[str], environment: dict[str, str]) -> None:
    """Refuses a cluster on which a machine lacks a dependency or cannot see the storage."""
    check, call = ray.remote(num_cpus=0)(bootstrap.check), _pickled(functools.partial(first_missing, urls), environment)
    for address, problem in _ask_each(_nodes(), check, modules, call).items():
        if problem:
            raise InputError(f"The cluster's machine {address} {problem}")


def check_gpus(device: str, environment: dict[str, str]) -> str:
    """Returns `device`, or cpu in place of auto if Ray counts GPUs of which torch can use none."""
    nodes = [node for node in _nodes() if node["Resources"].get("GPU") and device != "cpu"]
    # In a process of its own, since CUDA keeps the first CUDA_VISIBLE_DEVICES that it sees.
    probe = ray.remote(num_cpus=0, max_calls=1)(bootstrap.run_task)
    answers = _ask_each(nodes, probe, _pickled(_gpu_obstacle, environment))
    for address, obstacle in answers.items():
        if obstacle:
            reason = f"Ray counts GPUs on {address}, but torch there {obstacle}"
            if device == "cuda" or not all(answers.values()):
                raise InputError(f"{reason}. Or use --device cpu.")
            log.warning("This runs on CPUs. %s.", reason)
            return "cpu"
    return device


def _gpu_obstacle() -> str | None:
    from pipeline.runtime.device import gpu_obstacle

    return gpu_obstacle()


def run_tasks(
    tasks: Sequence[Callable[[], Any]], workers: int, settings: LaunchSettings, environment: dict[str, str]
) -> Iterator[Any]:
    """Runs tasks on the cluster, and yields their results in order.

    Ray runs one again if its process or machine is lost.
    """
    remote = ray.remote(num_cpus=1, max_retries=settings.max_restarts)(bootstrap.run_task)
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
                started.append(remote.remote(_pickled(waiting.popleft(), environment)))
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


def run_worker_group(
    function: Callable[[], Any],
    plan: Callable[[list[Machine]], WorkerGroup],
    settings: LaunchSettings,
    environment: dict[str, str],
    name: str | None,
) -> Any:
    """Runs `function` on every worker of one `torch.distributed` group, and returns the first one's result.

    Until the workers have started, machines may come and go, and `plan` is asked again. With a `name`, the run and its
    epochs are reported to Ray Train's dashboard.
    """
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    deadline, call = time.monotonic() + settings.wait_seconds, _pickled(function, environment)
    while True:
        log.info("Starting %s.", group := plan(machines()))
        trainer = ray.remote(num_cpus=0, max_concurrency=4, scheduling_strategy=here)(bootstrap.TrainerActor).remote()
        monitor = WorkerMonitor(settings.stall_seconds, settings.verbose)
        try:
            fit = trainer.fit.remote(
                bootstrap.LaunchSpec(call, group.workers, group.threads, group.gpu, monitor.beat_seconds, name)
            )
            while monitor.workers or plan(machines()) == group:
                ended = bool(ray.wait([fit], timeout=_POLL_SECONDS)[0])
                monitor.take(map(pickle.loads, ray.get(trainer.collect.remote())))
                if ended and (failure := ray.get(fit)):
                    raise WorkersLost(monitor.why_lost(failure[0], failure[1], _last_errors), group)
                if ended:
                    return monitor.result
                if stall := monitor.stall():
                    raise WorkersLost(stall, group)
                if not monitor.workers and time.monotonic() > deadline:
                    raise _not_provided(str(group), settings.wait_seconds)
        except ray.exceptions.RayError as error:
            raise WorkersLost(f"Ray lost the process that runs the workers ({error}).", group) from error
        finally:
            ray.kill(trainer)


def _last_errors(worker: WorkerState) -> str:
    """Returns what a dead worker wrote to standard error, if its machine still lives."""
    nodes = [node for node in _nodes() if node["NodeID"] == worker.node]
    read = ray.remote(num_cpus=0)(bootstrap.error_lines)
    return "".join(filter(None, _ask_each(nodes, read, worker.error_file, seconds=_LOG_SECONDS).values()))


def _not_provided(what: str, seconds: float) -> SagepipeError:
    found, free = machines(), ray.available_resources()
    return SagepipeError(
        f"The cluster did not provide {what} within {seconds:g} s (--wait-seconds). Its {len(found)} machines have "
        f"{total(found, 'CPU')} CPUs and {total(found, 'GPU')} GPUs, of which {free.get('CPU', 0):g} and "
        f"{free.get('GPU', 0):g} are free. Add machines, check the autoscaler's limits, or ask for fewer --workers."
    )
