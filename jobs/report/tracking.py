"""--track: sends a training run's settings, epochs and scores to MLflow or TensorBoard."""

import contextlib
import importlib
import importlib.util
import logging
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from partitioning.formats.manifest import ModelManifest
from partitioning.io import InputError, is_local, log, redacted
from partitioning.io.machine import environment
from partitioning.io.settings import Location
from partitioning.io.storage import absolute

_MODULES = {"mlflow": "mlflow", "tensorboard": "tensorboardX"}


class Tracker(logging.Handler):
    """Takes each epoch from the log as it ends. This base sends it nowhere."""

    def __init__(self) -> None:
        super().__init__()
        self._sent, self._broken = set[int](), False

    def emit(self, record: logging.LogRecord) -> None:
        if metrics := getattr(record, "metrics", None):
            self._epoch(metrics)

    def finish(self, model: ModelManifest) -> None:
        """Sends the final scores, and any epochs that ran before a restart."""
        for number, epoch in enumerate(model.epochs, 1):
            self._epoch(epoch.as_metrics(number))
        scores = {"final_val": model.val, "test": model.test, **model.baselines}
        flat = {f"{name}_{metric}": value for name, of in scores.items() for metric, value in (of or {}).items()}
        self._send({name: value for name, value in flat.items() if value is not None}, model.best_epoch)

    def _epoch(self, metrics: dict[str, float]) -> None:
        if (number := int(metrics["epoch"])) not in self._sent:
            self._sent.add(number)
            self._send(
                {name: value for name, value in metrics.items() if name not in ("epoch", "steps", "merit")}, number
            )

    def _send(self, metrics: dict[str, float], epoch: int) -> None:
        try:
            if not self._broken:
                self.write(metrics, epoch)
        except Exception as error:  # whatever a tracking server does, the training is worth more
            self._broken = True
            log.warning("--track failed, and is given up: %s", error)

    def write(self, metrics: dict[str, float], epoch: int) -> None:
        """Sends one point of some curves."""


class _Mlflow(Tracker):
    def __init__(self, client: Any, run: str) -> None:
        super().__init__()
        self._client, self._run = client, run

    def write(self, metrics: dict[str, float], epoch: int) -> None:
        from mlflow.entities import Metric

        self._client.log_batch(self._run, [Metric(*each, int(time.time() * 1000), epoch) for each in metrics.items()])


class _TensorBoard(Tracker):
    def __init__(self, writer: Any) -> None:
        super().__init__()
        self._writer = writer

    def write(self, metrics: dict[str, float], epoch: int) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, epoch)
        self._writer.flush()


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
    """Yields the tracker of one run, which listens to the log while the block runs."""
    folder = local_track_dir(folder)
    model_url = redacted(model_url)
    with contextlib.ExitStack() as stack:
        tracker, name = Tracker(), f"{model_url.rstrip('/').rpartition('/')[2]}-{time.strftime('%Y%m%d-%H%M%S')}"
        if kind:
            stack.enter_context(environment(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_ALLOW_FILE_STORE="true"))
            try:
                library = importlib.import_module(_MODULES[kind])
            except ImportError:
                raise InputError(f"--track {kind} needs its library: pip install 'sagepipe[{kind}]'.") from None
        if kind == "mlflow":
            tracker = _start_mlflow(library, stack, folder, name, settings | {"model": model_url})
        elif kind:
            writer = stack.enter_context(library.SummaryWriter(os.path.join(os.path.abspath(folder or "runs"), name)))
            writer.add_text("settings", "".join(f"    {key}: {value}\n" for key, value in settings.items()))
            tracker = _TensorBoard(writer)
        log.addHandler(tracker)
        stack.callback(log.removeHandler, tracker)
        yield tracker


def _start_mlflow(mlflow: Any, stack: contextlib.ExitStack, folder: Location | None, name: str, params: Any) -> Tracker:
    """Starts a run, within any active one: in `folder`, where MLflow is set to track, or in ./mlruns."""
    before = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
    if folder or not before:
        mlflow.set_tracking_uri(Path(folder or "mlruns").absolute().as_uri())
        stack.callback(mlflow.set_tracking_uri, before)
    try:
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        stack.enter_context(environment(MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="true"))  # its links have any password
        run = stack.enter_context(mlflow.start_run(run_name=name, nested=bool(mlflow.active_run())))
        mlflow.log_params(params)
    except mlflow.MlflowException as error:
        raise InputError(f"--track mlflow cannot use {mlflow.get_tracking_uri()}: {error}") from None
    log.info("MLflow tracks run %s at %s.", run.info.run_id, mlflow.get_tracking_uri())
    return _Mlflow(mlflow.MlflowClient(), run.info.run_id)
