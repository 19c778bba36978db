"""--track: sends a training run's settings, epochs and scores to MLflow or TensorBoard."""

import contextlib
import importlib.util
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from partitioning.formats.manifest import Epoch, ModelManifest
from partitioning.io import InputError, is_local, log, redacted
from partitioning.io.events import listening
from partitioning.io.machine import environment
from partitioning.io.settings import Location
from partitioning.io.storage import absolute
from pipeline.training.events import EpochEnded

_MODULES = {"mlflow": "mlflow", "tensorboard": "tensorboardX"}

Writer = Callable[[dict[str, float], int], None]
"""Sends one point of some curves: their values by name, and the epoch."""


class Tracker:
    """Sends each epoch once, as it ends, and then the final scores. Without a writer it sends nothing."""

    def __init__(self, write: Writer | None) -> None:
        self._write = write
        self._sent_epochs: set[int] = set()

    def on_epoch(self, ended: EpochEnded) -> None:
        self._send_epoch(ended.number, ended.epoch)

    def finish(self, model: ModelManifest) -> None:
        """Sends the final scores, and any epochs that ran before a restart."""
        for number, epoch in enumerate(model.epochs, 1):
            self._send_epoch(number, epoch)
        final: dict[str, float] = {}
        for name, scores in {"final_val": model.val, "test": model.test, **model.baselines}.items():
            final |= {f"{name}_{metric}": value for metric, value in (scores or {}).items() if value is not None}
        self._send(final, model.best_epoch)

    def _send_epoch(self, number: int, epoch: Epoch) -> None:
        if number not in self._sent_epochs:
            self._sent_epochs.add(number)
            self._send({name: value for name, value in epoch.as_metrics(number).items() if name != "epoch"}, number)

    def _send(self, metrics: dict[str, float], epoch: int) -> None:
        try:
            if self._write:
                self._write(metrics, epoch)
        except Exception as error:  # whatever a tracking server does, the training is worth more
            self._write = None
            log.warning("--track failed, and is given up: %s", error)


def check_tracking(kind: str | None, folder: Location | None) -> None:
    """Refuses a --track or --track-dir that cannot work. It imports and writes nothing."""
    local_track_dir(folder)
    if kind and not importlib.util.find_spec(_MODULES[kind]):
        raise InputError(f"--track {kind} needs its library: pip install 'sagepipe[{kind}]'.")


def local_track_dir(folder: Location | None) -> str | None:
    """Returns --track-dir as an absolute path. Refuses a URL, which both libraries would take for a folder's name."""
    if folder is None:
        return None
    if not is_local(str(folder)):
        raise InputError(
            f"--track-dir {folder} is a URL, and must be a local folder. For an MLflow server or database, leave it "
            "out and set MLFLOW_TRACKING_URI. For TensorBoard, copy the folder to that store afterwards."
        )
    return absolute(str(folder))


@contextlib.contextmanager
def tracking(kind: str | None, folder: Location | None, model_url: str, settings: dict[str, Any]) -> Iterator[Tracker]:
    """Yields the tracker of one run, which listens to its epochs while the block runs.

    Args:
        kind: --track.
        folder: --track-dir.
        model_url: Where the model will be. The run is named after it.
        settings: What is recorded as the run's parameters.
    """
    check_tracking(kind, folder)
    folder = local_track_dir(folder)
    model_url = redacted(model_url)
    name = f"{model_url.rstrip('/').rpartition('/')[2]}-{time.strftime('%Y%m%d-%H%M%S')}"
    with contextlib.ExitStack() as stack:
        write = None
        if kind == "mlflow":
            write = _start_mlflow(stack, folder, name, settings | {"model": model_url})
        elif kind == "tensorboard":
            write = _start_tensorboard(stack, folder, name, settings)
        tracker = Tracker(write)
        stack.enter_context(listening(EpochEnded, tracker.on_epoch))
        yield tracker


def _start_tensorboard(stack: contextlib.ExitStack, folder: str | None, name: str, settings: dict[str, Any]) -> Writer:
    from tensorboardX import SummaryWriter

    writer = stack.enter_context(SummaryWriter(os.path.join(os.path.abspath(folder or "runs"), name)))
    writer.add_text("settings", "".join(f"    {key}: {value}\n" for key, value in settings.items()))

    def write(metrics: dict[str, float], epoch: int) -> None:
        for metric, value in metrics.items():
            writer.add_scalar(metric, value, epoch)
        writer.flush()

    return write


def _start_mlflow(stack: contextlib.ExitStack, folder: str | None, name: str, settings: dict[str, Any]) -> Writer:
    """Starts a run, within any active one: in `folder`, where MLflow is set to track, or in ./mlruns."""
    stack.enter_context(environment(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_ALLOW_FILE_STORE="true"))
    import mlflow
    from mlflow.entities import Metric

    before = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
    if folder or not before:
        mlflow.set_tracking_uri(Path(folder or "mlruns").absolute().as_uri())
        stack.callback(mlflow.set_tracking_uri, before)
    try:
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        stack.enter_context(environment(MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="true"))  # its links have any password
        run = stack.enter_context(mlflow.start_run(run_name=name, nested=bool(mlflow.active_run())))
        mlflow.log_params(settings)
    except mlflow.MlflowException as error:
        raise InputError(f"--track mlflow cannot use {mlflow.get_tracking_uri()}: {error}") from None
    log.info("MLflow tracks run %s at %s.", run.info.run_id, mlflow.get_tracking_uri())
    client = mlflow.MlflowClient()

    def write(metrics: dict[str, float], epoch: int) -> None:
        milliseconds = int(time.time() * 1000)
        points = [Metric(metric, value, milliseconds, epoch) for metric, value in metrics.items()]
        client.log_batch(run.info.run_id, points)

    return write
