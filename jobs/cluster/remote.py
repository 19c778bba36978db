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
from jobs.cluster.messages import Started
from jobs.cluster.monitor import WorkerMonitor
from jobs.cluster.worker_group import Machine, WorkerGroup, total
from jobs.common import LaunchSettings
from partitioning.io import InputError, SagepipeError, log
from partitioning.io.storage import first_missing

_POLL_SECONDS = 0.1
_CHECK_SECONDS = 120
_LOG_SECONDS = 10
_CLOSE_SECONDS = 30

ray.cloudpickle.register_pickle_by_value(bootstrap)


class _TrainerLost(Exception):
    """Ray Train cannot restart the workers itself: they hang, or it has ended."""


def _nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]


def machines() -> list[Machine]:
    """Returns the resources of each live machine that has a CPU."""
    return [node["Resources"] for node in _nodes()]


def pickled(function: Callable[[], Any], environment: dict[str, str]) -> bootstrap.PickledCall:
    return bootstrap.PickledCall(pickle.dumps(function), str(Path(__file__).parents[2]), environment)


def this_machine() -> NodeAffinitySchedulingStrategy:
    """Returns the scheduling strategy for an actor that must last as long as the driver."""
    return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)


def start_actor(make_object: Callable[[], Any], environment: dict[str, str], **options: Any) -> Any:
    """Starts a `bootstrap.Holder` of the object that a function makes. `options` are Ray's."""
    return ray.remote(**options)(bootstrap.Holder).remote(pickled(make_object, environment))


def _ask_each(
    nodes: list[dict[str, Any]], function: Any, *arguments: Any, seconds: float = _CHECK_SECONDS
) -> dict[str, Any]:
    """Runs a remote function on each machine, and returns the results by address. One that has just died gives none."""
    if not nodes:
        return {}
    addresses = {}  # by Ray's future of each answer
    for node in nodes:
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        addresses[function.options(scheduling_strategy=there).remote(*arguments)] = node["NodeManagerAddress"]
    answered, _ = ray.wait(list(addresses), num_returns=len(addresses), timeout=seconds)
    answers: dict[str, Any] = {}
    for future in answered:
        address = addresses[future]
        with contextlib.suppress(ray.exceptions.RayError):
            answers[address] = ray.get(future) or answers.get(address)  # several of Ray's nodes may share a machine
    return answers


def check_machines(modules: list[str], urls: list[str], environment: dict[str, str]) -> None:
    """Refuses a cluster on which a machine lacks a dependency or cannot see the storage."""
    check = ray.remote(num_cpus=0)(bootstrap.check)
    call = pickled(functools.partial(first_missing, urls), environment)
    for address, problem in _ask_each(_nodes(), check, modules, call).items():
        if problem:
            raise InputError(f"The cluster's machine {address} {problem}")


def check_gpus(device: str, environment: dict[str, str]) -> str:
    """Returns `device`, or cpu in place of auto if Ray counts GPUs of which torch can use none."""
    nodes = [node for node in _nodes() if node["Resources"].get("GPU") and device != "cpu"]
    # In a process of its own, since CUDA keeps the first CUDA_VISIBLE_DEVICES that it sees.
    probe = ray.remote(num_cpus=0, max_calls=1)(bootstrap.run_task)
    answers = _ask_each(nodes, probe, pickled(_gpu_obstacle, environment))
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
            cpus = total(machines(), "CPU")
            if cpus:
                seen_cpus = time.monotonic()
            elif time.monotonic() - seen_cpus > settings.wait_seconds:
                raise not_provided("a CPU", settings.wait_seconds)
            while waiting and len(running) < max(cpus, workers):
                started.append(remote.remote(pickled(waiting.popleft(), environment)))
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


class RayWorkers:
    """The Ray Train workers of one `torch.distributed` group.

    Ray Train replaces those that fail, and resizes an elastic group. This adds what it lacks: it names the cause, does
    not retry bad input, and notices a hang. Workers take many seconds to start, so they stay until `close`.
    """

    def __init__(self, settings: LaunchSettings, environment: dict[str, str]) -> None:
        self._settings = settings
        self._environment = environment
        self._group: WorkerGroup | None = None  # while there is a trainer
        self._trainer: Any = None
        self._fit: Any = None
        self._monitor = self._new_monitor()
        self._named = False

    def run(
        self,
        function: Callable[[], Any],
        plan: Callable[[list[Machine], WorkerGroup | None], WorkerGroup],
        name: str | None,
        on_loss: Callable[[str], None],
    ) -> Any:
        """Runs `function` on every worker, again after each loss or resize, and returns the first one's result.

        While no workers run, machines may come and go, and `plan` is asked again, with any group that ran before.
        `on_loss` gets the cause of each loss, and raises to give up. With a `name`, a new group and its epochs are
        reported to Ray Train's dashboard.
        """
        call = pickled(function, self._environment)
        started = None
        seen_workers_at = time.monotonic()
        while True:
            group = plan(machines(), started)
            finished = False
            try:
                self._assign(call, group, name)
                while self._monitor.workers or plan(machines(), started) == group:
                    finished = self._poll(on_loss)
                    if finished:
                        ray.get(self._trainer.assign.remote(None))
                        return self._monitor.result
                    if self._monitor.workers:
                        started = group
                        seen_workers_at = time.monotonic()
                    elif time.monotonic() - seen_workers_at > self._settings.wait_seconds:
                        raise not_provided(str(group), self._settings.wait_seconds)
            except _TrainerLost as lost:
                on_loss(str(lost))
            except ray.exceptions.RayError as error:
                finished = False
                on_loss(f"Ray lost the process that runs the workers ({error}).")
            finally:
                if not finished:
                    self._kill()

    def close(self) -> None:
        """Ends idle workers. A run on a dashboard gets time to be shown as finished."""
        try:
            if self._group and self._named:
                self._trainer.end.remote()
                ray.wait([self._fit], timeout=_CLOSE_SECONDS)
        finally:
            self._kill()

    def _assign(self, call: bootstrap.PickledCall, group: WorkerGroup, name: str | None) -> None:
        if group == self._group:
            self._monitor.expect_more()
            self._trainer.assign.remote(call)
            return
        self.close()
        log.info("Starting %s.", group)
        actor = ray.remote(num_cpus=0, max_concurrency=4, scheduling_strategy=this_machine())(bootstrap.TrainerActor)
        self._trainer = actor.remote()
        self._group = group
        self._named = bool(name)
        self._monitor = self._new_monitor()
        size = (group.workers, group.most) if group.most else group.workers
        launch = bootstrap.LaunchSpec(call, size, group.threads, group.gpu, self._monitor.beat_seconds, name)
        self._fit = self._trainer.fit.remote(launch)

    def _new_monitor(self) -> WorkerMonitor:
        return WorkerMonitor(self._settings.stall_seconds, self._settings.verbose, _last_errors)

    def _poll(self, on_loss: Callable[[str], None]) -> bool:
        """Waits a moment, and returns whether all workers have finished."""
        monitor = self._monitor
        ended, _ = ray.wait([self._fit], timeout=_POLL_SECONDS)
        for cause in monitor.take(map(pickle.loads, ray.get(self._trainer.collect.remote()))):
            on_loss(cause)
        if monitor.finished:
            return True
        if ended:
            raise _TrainerLost(monitor.why_lost(ray.get(self._fit) or "They ended too soon.", {}))
        stall = monitor.stall()
        if stall:
            raise _TrainerLost(stall)
        return False

    def _kill(self) -> None:
        if self._group:
            self._group = None
            ray.wait([self._trainer.withdraw.remote()], timeout=_LOG_SECONDS)
            ray.kill(self._trainer)
            # Ray Train frees it only where a dashboard runs. Elsewhere, the next workers would wait for it for ever.
            if self._monitor.placement_group:
                ray.util.remove_placement_group(self._monitor.placement_group)


def _last_errors(worker: Started) -> str:
    """Returns what a dead worker wrote to standard error, if its machine still lives."""
    nodes = [node for node in _nodes() if node["NodeID"] == worker.node]
    read = ray.remote(num_cpus=0)(bootstrap.error_lines)
    return "".join(filter(None, _ask_each(nodes, read, worker.log_files, seconds=_LOG_SECONDS).values()))


def not_provided(wanted: str, seconds: float) -> SagepipeError:
    """Returns the error for a cluster that has kept a job waiting too long."""
    found = machines()
    free = ray.available_resources()
    return SagepipeError(
        f"The cluster did not provide {wanted} within {seconds:g} s (--wait-seconds). Its {len(found)} machines have "
        f"{total(found, 'CPU')} CPUs and {total(found, 'GPU')} GPUs, of which {free.get('CPU', 0):g} and "
        f"{free.get('GPU', 0):g} are free. Add machines, check the autoscaler's limits, or ask for fewer --workers."
    )
