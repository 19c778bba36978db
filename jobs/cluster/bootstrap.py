"""The code that Ray's processes run first. It is pickled by value, and imports none of our packages at the top.

Ray puts the driver's working directory first on a worker's path, where a user's `pipeline.py` would hide ours. So a job
arrives as pickled bytes, which are loaded only after the right packages have been imported. Messages go back as bytes
too, since the processes that pass them on have not imported those packages.
"""

from __future__ import annotations  # a function that travels by value lacks the names that only a class body uses

import contextlib
import gc
import glob
import importlib
import importlib.util
import logging
import os
import pickle
import queue
import re
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

# A worker may spend hours on a cold cache while the others wait. The driver's watch ends a wait that leads nowhere.
_COLLECTIVE_TIMEOUT_SECONDS = 24 * 3600
_IDLE_POLL_SECONDS = 0.1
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
        # Our packages lie beside sagepipe.py, whose name no user's module has.
        installed = importlib.util.find_spec("sagepipe")
        sys.path.insert(0, home := os.path.dirname(installed.origin) if installed and installed.origin else self.root)
        try:
            for package in ("partitioning", "pipeline", "jobs"):
                importlib.import_module(package)
        finally:
            sys.path[:] = dict.fromkeys([*sys.path[1:], home])
        return pickle.loads(self.function)


def run_task(call: PickledCall) -> Any:
    return call.open()()


def run_trial(config: dict[str, Any]) -> None:
    """Runs a function for Ray Tune, and reports each epoch that it logs.

    That report does not return if it is to stop.
    """
    import torch
    from ray import tune

    class Report(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if metrics := getattr(record, "metrics", None):
                tune.report({"metrics": metrics, "steps": metrics["steps"], "merit": metrics["merit"]})

    log, error = logging.getLogger("sagepipe"), None
    log.handlers, log.propagate = [Report()], False
    log.setLevel(logging.INFO)
    torch.set_num_threads(int(ray.get_runtime_context().get_assigned_resources()["CPU"]))
    try:
        run_task(config["call"])
    except Exception as raised:
        error = raised
    tune.report({"end": pickle.dumps(error).hex()})


def check(modules: list[str], find_missing_file: PickledCall) -> str | None:
    """Returns what keeps this machine from working, as the end of a sentence, or None."""
    if lacking := [name for name in modules if not importlib.util.find_spec(name)]:
        return f"lacks {', '.join(lacking)}. Install sagepipe, which brings them, on every machine."
    try:
        missing = run_task(find_missing_file)
    except ImportError as error:
        return f"cannot import sagepipe ({error}). Install this version there, or use `sagepipe submit`."
    except (OSError, ValueError) as error:
        return f"cannot read the storage: {error}"
    return missing and f"does not see {missing}. Use storage that all machines share, such as S3."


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
        self._ended, self._failed, self._polls, self._run_id = False, False, 0, ""

    def fit(self, launch: LaunchSpec) -> str | None:
        """Runs the workers until `end` is called. Returns None, or Ray's message if it has given up."""
        from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
        from ray.train.torch import TorchTrainer

        context = ray.get_runtime_context()
        actor, resources = context.current_actor, {"CPU": launch.threads}
        os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.2")  # Ray takes one epoch's report at each check
        os.environ.setdefault("RAY_TRAIN_ENABLE_STATE_TRACKING", "1" if launch.name else "0")
        if isinstance(launch.workers, tuple):  # after a loss, it first waits this long for the machines that it had
            os.environ.setdefault("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", str(_RESIZE_SECONDS))
        name = launch.name and f"sagepipe-{launch.name}-{time.strftime('%Y%m%d-%H%M%S')}"
        torch_config, on_failure = _hooks(launch, actor)
        self.assign(launch.call)
        # Checkpoints are ours, so that a run without Ray has them too. Ray Train keeps only its own notes here.
        with tempfile.TemporaryDirectory(prefix="train-", dir=context.get_temp_dir()) as notes:
            trainer = TorchTrainer(
                lambda: _work(launch, actor),
                scaling_config=ScalingConfig(
                    num_workers=launch.workers,
                    use_gpu=launch.gpu,
                    resources_per_worker=resources,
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
        return None if self._ended else (len(self._calls), None if len(self._calls) == done else self._calls[-1])

    def note_failure(self, dead: dict[int, str]) -> None:
        """Tells the driver that the workers have failed, and by rank why each dead one died.

        It returns once the driver has come back for more news, and so has not given up. Until then Ray must reserve
        nothing for new workers, since nobody would free that.
        """
        self._failed = True
        self.post(pickle.dumps(("failed", 0, dead)))
        polls = self._polls
        while self._polls < polls + 2 and not self._ended:
            time.sleep(_IDLE_POLL_SECONDS)

    def has_failed(self) -> bool:
        return self._failed

    def note_stop(self) -> None:
        """Tells the driver that Ray Train is ending these workers."""
        self._failed = False
        self.post(pickle.dumps(("stopped", 0, None)))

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
    if resize := sys.modules.get("pipeline.runtime.resize"):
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
    with _posting_errors(trainer):
        launch.call.open()
        importlib.import_module(
            "pipeline.runtime.device"
        ).require_gpu()  # this machine may have come after the driver's checks


def _post(trainer: Any, kind: str, content: Any = None) -> None:
    ray.get(trainer.post.remote(ray.cloudpickle.dumps((kind, ray.train.get_context().get_world_rank(), content))))


@contextlib.contextmanager
def _posting_errors(trainer: Any) -> Iterator[None]:
    """Sends an exception of the block to the driver, and raises a plain one for Ray in its place."""
    try:
        yield
    except Exception as error:
        # The error itself lets the driver tell a bad input from a lost machine. Its text serves if it does not travel.
        itself = None
        with contextlib.suppress(Exception):
            itself = ray.cloudpickle.dumps(error)
        _post(trainer, "error", (f"{type(error).__name__}: {error}", itself))
        # Ray Train's controller would import the error's class.
        raise RuntimeError(f"{_FAILED}\n{traceback.format_exc()}") from None


class _Forward(logging.Handler):
    """Sends a worker's log to the driver, and its epochs to Ray Train."""

    def __init__(self, trainer: Any, first: bool, report: bool) -> None:
        super().__init__()
        self._trainer, self._first, self._report = trainer, first, report
        self.records = 0
        self.epochs: queue.Queue[dict[str, float]] = queue.Queue()
        threading.Thread(target=self._report_epochs, daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        self.records += 1
        extra = {name: getattr(record, name) for name in ("progress", "metrics") if hasattr(record, name)}
        if self._first or "progress" not in extra:
            _post(self._trainer, "log", (record.levelno, record.getMessage(), extra))
        if self._report and hasattr(record, "metrics"):
            self.epochs.put(record.metrics)

    def _report_epochs(self) -> None:
        """Reports epochs to Ray Train. It has its own thread, because a report waits for all workers."""
        while True:
            with contextlib.suppress(ray.exceptions.RayError):  # the job is ending, and has its own error to tell
                ray.train.report(self.epochs.get())
            self.records += 1
            self.epochs.task_done()


def _beat(trainer: Any, seconds: float, thread: int, forward: _Forward, ended: threading.Event) -> None:
    """Sends heartbeats with the working `thread`'s stack, and a count that grows while it logs or calls functions.

    From those the driver tells a slow worker from a stuck one.
    """
    calls = 0
    while not ended.wait(seconds):
        innermost = sys._current_frames()[thread]
        # Each call has a new frame, on which this flag is set. Keeping the frame to compare would keep its tensors too.
        calls, innermost.f_trace_lines = calls + innermost.f_trace_lines, False
        stack = reversed(traceback.extract_stack(innermost))
        del innermost
        places = [f"{frame.name} ({os.path.basename(frame.filename)}:{frame.lineno})" for frame in stack]
        _post(trainer, "beat", (forward.records + calls, places))


def _work(launch: LaunchSpec, trainer: Any) -> None:
    """Runs on each Ray Train worker: it forwards the log, starts the heartbeat, and calls each function in turn."""
    import torch

    context, first = ray.get_runtime_context(), torch.distributed.get_rank() == 0
    forward, ended = _Forward(trainer, first, bool(launch.name)), threading.Event()
    log = logging.getLogger("sagepipe")
    log.handlers = [forward]
    log.setLevel(logging.INFO)
    log.propagate = False
    torch.set_num_threads(launch.threads)
    logs = glob.escape(os.path.join(context.get_temp_dir(), context.get_session_name(), "logs"))
    where = socket.gethostname(), context.get_node_id(), f"{logs}/worker-{context.get_worker_id()}-*"
    _post(trainer, "started", (where, torch.distributed.get_world_size(), ray.util.get_current_placement_group()))
    beating = trainer, launch.beat_seconds, threading.get_ident(), forward, ended
    threading.Thread(target=_beat, args=beating, daemon=True).start()
    done = 0
    try:
        while current := ray.get(trainer.call_after.remote(done)):
            done, call = current
            if not call:
                time.sleep(_IDLE_POLL_SECONDS)
                continue
            with _posting_errors(trainer):
                function = call.open()
            with importlib.import_module("pipeline.runtime.resize").working():
                with _posting_errors(trainer):
                    result = function()
                _post(trainer, "result", result if first else None)
            gc.collect()  # the next function may need this one's memory
        forward.epochs.join()
    finally:
        ended.set()
