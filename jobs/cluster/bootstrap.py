"""The code that Ray's processes run first. It is pickled by value, and imports none of our packages at the top.

Ray puts the driver's working directory first on a worker's path, where a user's `pipeline.py` would hide ours. So a job
arrives as pickled bytes, which are loaded only after the right packages have been imported. Messages go back as bytes
too, since the processes that pass them on have not imported those packages.
"""

from __future__ import annotations  # a function that travels by value lacks the names that only a class body uses

import contextlib
import glob
import importlib
import importlib.util
import os
import pickle
import re
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

# A worker may spend hours on a cold cache while the others wait. The driver's watch ends a wait that leads nowhere.
_COLLECTIVE_TIMEOUT_SECONDS = 24 * 3600
IDLE_POLL_SECONDS = 0.1
_RESIZE_SECONDS = 15  # how often an elastic group looks for more machines
_FAILED = "The driver has been sent this error."


@dataclass(frozen=True)
class PickledCall:
    """A function of no arguments, as bytes, with what a worker needs in order to load it."""

    function: bytes
    root: str  # where the driver has our packages, which is of use on machines that share its disk
    environment: dict[str, str]

    def open(self) -> Any:
        """Sets the environment, imports our packages from the right place, and returns the function."""
        os.environ.update(self.environment)
        self.import_packages()
        return pickle.loads(self.function)

    def import_packages(self) -> None:
        # Our packages lie beside sagepipe.py, whose name no user's module has.
        installed = importlib.util.find_spec("sagepipe")
        home = os.path.dirname(installed.origin) if installed and installed.origin else self.root
        sys.path.insert(0, home)
        try:
            for package in ("partitioning", "pipeline", "jobs"):
                importlib.import_module(package)
        finally:
            sys.path[:] = dict.fromkeys([*sys.path[1:], home])


def run_task(call: PickledCall) -> Any:
    return call.open()()


class Holder:
    """A Ray actor that holds one of our objects, and calls its methods. Their arguments may be of our classes too."""

    def __init__(self, make_object: PickledCall) -> None:
        self._object = run_task(make_object)

    def ready(self) -> None:
        """Returns as soon as the actor has started."""

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._object, method)(*arguments)


def check(modules: list[str], find_missing_file: PickledCall) -> str | None:
    """Returns what keeps this machine from working, as the end of a sentence, or None."""
    lacking = [name for name in modules if not importlib.util.find_spec(name)]
    if lacking:
        return f"lacks {', '.join(lacking)}. Install sagepipe, which brings them, on every machine."
    try:
        missing = run_task(find_missing_file)
    except ImportError as error:
        return f"cannot import sagepipe ({error}). Install this version there, or use `sagepipe submit`."
    except (OSError, ValueError) as error:
        return f"cannot read the storage: {error}"
    if missing:
        return f"does not see {missing}. Use storage that all machines share, such as S3."
    return None


def error_lines(pattern: str) -> str:
    """Returns the lines about errors near the end of a worker's log, where NCCL's watchdog says why it aborts."""
    lines = [line for path in glob.glob(pattern) for line in Path(path).read_text(errors="replace").splitlines()]
    telling = [line.strip()[:500] for line in lines[-300:] if re.search(r"(?i)error|nccl|what\(\)|\*\*\* SIG", line)]
    return "\n".join(telling[:5])


@dataclass(frozen=True)
class LaunchSpec:
    """What a group of workers is to run, and with which resources."""

    call: PickledCall
    workers: int | tuple[int, int]  # a range makes the group elastic
    threads: int
    gpu: bool
    beat_seconds: float  # how often each worker says where it is
    name: str | None  # for Ray's dashboard, on a cluster that may have one


class TrainerActor:
    """A Ray actor that runs one `TorchTrainer`, and keeps its workers' messages. Killing it ends the job."""

    def __init__(self) -> None:
        self._messages: list[bytes] = []
        self._calls: list[PickledCall | None] = []  # the last is the one to work on, and None stands for a rest
        self._ended = False
        self._failed = False
        self._polls = 0  # how often the driver has collected the messages
        self._run_id = ""

    def fit(self, launch: LaunchSpec) -> str | None:
        """Runs the workers until `end` is called. Returns None, or Ray's message if it has given up."""
        from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
        from ray.train.torch import TorchTrainer

        launch.call.import_packages()  # for the classes of the messages
        context = ray.get_runtime_context()
        actor = context.current_actor
        os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.2")  # Ray takes one epoch's report at each check
        os.environ.setdefault("RAY_TRAIN_ENABLE_STATE_TRACKING", "1" if launch.name else "0")
        if isinstance(launch.workers, tuple):  # after a loss, it first waits this long for the machines that it had
            os.environ.setdefault("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", str(_RESIZE_SECONDS))
        name = f"sagepipe-{launch.name}-{time.strftime('%Y%m%d-%H%M%S')}" if launch.name else None
        torch_config, on_failure = _hooks(launch, actor)
        self.assign(launch.call)
        # Checkpoints are ours, so that a run without Ray has them too. Ray Train keeps only its own notes here.
        with tempfile.TemporaryDirectory(prefix="train-", dir=context.get_temp_dir()) as notes:
            trainer = TorchTrainer(
                lambda: _work(launch, actor),
                scaling_config=ScalingConfig(
                    num_workers=launch.workers,
                    use_gpu=launch.gpu,
                    resources_per_worker={"CPU": launch.threads},
                    elastic_resize_monitor_interval_s=_RESIZE_SECONDS,
                ),
                torch_config=torch_config,
                # Ray would retry any error alike. So it gets no limit, and the driver ends the job.
                run_config=RunConfig(
                    name=name, storage_path=notes, failure_config=FailureConfig(max_failures=-1), callbacks=[on_failure]
                ),
            )
            self._run_id = trainer.train_run_context.run_id
            try:
                trainer.fit()
            except TrainingFailedError as error:
                return str(error)
        return None

    def withdraw(self) -> None:
        """Cancels the request for machines. A killed trainer's would stand for minutes, in the next one's way."""
        from ray.train.v2._internal.execution.scaling_policy import autoscaling_coordinator_client as client

        client.TrainAutoscalingCoordinatorClient(f"train-{self._run_id}").cancel_resource_request()

    def assign(self, call: PickledCall | None) -> None:
        """Gives the workers, and any that replace them, their next function. With None they rest."""
        self._calls.append(call)

    def end(self) -> None:
        self._ended = True

    def call_after(self, done: int) -> tuple[int, PickledCall | None] | None:
        """Returns the current function's number, with the function unless that number is `done`. None means the end."""
        if self._ended:
            return None
        number = len(self._calls)
        return number, self._calls[-1] if number != done else None

    def note_error(self, rank: int, text: str, pickled: bytes | None) -> None:
        """Tells the driver of a worker's error. The worker itself may have failed to import our classes."""
        from jobs.cluster.messages import Raised

        self.post(pickle.dumps(Raised(rank, text, pickled)))

    def note_failure(self, dead: dict[int, str]) -> None:
        """Tells the driver that the workers have failed, and by rank why each dead one died.

        It returns once the driver has come back for more news, and so has not given up. Until then Ray must reserve
        nothing for new workers, since nobody would free that.
        """
        from jobs.cluster.messages import GroupFailed

        self._failed = True
        self.post(pickle.dumps(GroupFailed(dead)))
        polls = self._polls
        while self._polls < polls + 2 and not self._ended:
            time.sleep(IDLE_POLL_SECONDS)

    def has_failed(self) -> bool:
        return self._failed

    def note_stop(self) -> None:
        """Tells the driver that Ray Train is ending these workers."""
        from jobs.cluster.messages import GroupStopped

        self._failed = False
        self.post(pickle.dumps(GroupStopped()))

    def post(self, message: bytes) -> None:
        self._messages.append(message)

    def collect(self) -> list[bytes]:
        """Returns the messages that have been posted since the last call."""
        self._polls += 1
        return [self._messages.pop(0) for _ in range(len(self._messages))]


def _hooks(launch: LaunchSpec, trainer: Any) -> tuple[Any, Any]:
    """Returns Ray's set-up of the process group with our steps around it, and a callback for failures."""
    from ray.train import UserCallback
    from ray.train.torch import TorchConfig

    class OnFailure(UserCallback):
        def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
            dead = {rank: str(error) for rank, error in worker_exceptions.items() if _FAILED not in str(error)}
            ray.get(trainer.note_failure.remote(dead))

    class Backend(TorchConfig().backend_cls):  # type: ignore[misc]
        def on_start(self, worker_group: Any, config: Any) -> None:
            worker_group.execute(_prepare, launch, trainer)
            super().on_start(worker_group, config)

        def on_shutdown(self, worker_group: Any, config: Any) -> None:
            """Lets healthy workers reach a checkpoint. Ray then kills them, so the process group needs no closing."""
            try:
                if not ray.get(trainer.has_failed.remote()):
                    worker_group.execute(_await_checkpoint)
            finally:
                ray.get(trainer.note_stop.remote())

    class Config(TorchConfig):
        backend_cls = Backend

    return Config(backend="nccl" if launch.gpu else "gloo", timeout_s=_COLLECTIVE_TIMEOUT_SECONDS), OnFailure()


def _await_checkpoint() -> None:
    """Asks a worker to stop at a checkpoint. On the first, it returns when that one has, or has nothing to do."""
    resize = sys.modules.get("pipeline.runtime.resize")
    if resize:
        resize.wanted.set()
        if os.environ["RANK"] == "0":
            resize.stopped.wait()


def _prepare(launch: LaunchSpec, trainer: Any) -> None:
    """Sets a worker's environment.

    CUDA, NCCL and gloo each read their variables once, so this comes before any starts.
    """
    import psutil

    address = ray.util.get_node_ip_address()
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            # gloo would bind to what the host's name resolves to, which on Debian and Ubuntu is 127.0.1.1.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if not launch.gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a GPU that Ray did not give us is another job's
        return
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    with posting_errors(trainer):
        launch.call.open()
        # This machine may have come after the driver's checks.
        importlib.import_module("pipeline.runtime.device").require_gpu()


@contextlib.contextmanager
def posting_errors(trainer: Any) -> Iterator[None]:
    """Sends an exception of the block to the driver, and raises a plain one for Ray in its place."""
    try:
        yield
    except Exception as error:
        # The error itself lets the driver tell a bad input from a lost machine. Its text serves if it does not travel.
        pickled = None
        with contextlib.suppress(Exception):
            pickled = ray.cloudpickle.dumps(error)
        rank = ray.train.get_context().get_world_rank()
        ray.get(trainer.note_error.remote(rank, f"{type(error).__name__}: {error}", pickled))
        # Ray Train's controller would import the error's class.
        raise RuntimeError(f"{_FAILED}\n{traceback.format_exc()}") from None


def _work(launch: LaunchSpec, trainer: Any) -> None:
    """Runs on each Ray Train worker."""
    with posting_errors(trainer):
        os.environ.update(launch.call.environment)
        launch.call.import_packages()
        worker = importlib.import_module("jobs.cluster.ray_worker").RayWorker(launch, trainer)
    worker.serve()
