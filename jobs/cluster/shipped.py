"""What Ray's processes run first. It travels by value and imports none of our packages.

Ray puts the driver's working directory first on a worker's path, where a user's `pipeline.py` would hide ours. So our
code arrives as bytes, which are opened only after `import sagepipe` has claimed the right packages. Messages go back
as bytes too, since the processes that pass them on have made no such claim.
"""

import importlib
import importlib.util
import logging
import os
import pickle
import sys
import tempfile
import traceback
from dataclasses import dataclass
from typing import Any

import ray


@dataclass(frozen=True)
class Parcel:
    function: bytes
    root: str  # where the driver has our packages, which is of use on machines that share its disk
    environment: dict[str, str]

    def open(self) -> Any:
        os.environ.update(self.environment)
        if self.root not in sys.path:
            sys.path.append(self.root)
        importlib.import_module("sagepipe")
        return pickle.loads(self.function)


def run_task(parcel: Parcel) -> Any:
    return parcel.open()()


def check(modules: list[str], find_missing_file: Parcel) -> str | None:
    """What is wrong with this machine, as the end of a sentence."""
    if lacking := [name for name in modules if not importlib.util.find_spec(name)]:
        return f"lacks {', '.join(lacking)}. Install sagepipe, which brings them, on every machine."
    try:
        missing = run_task(find_missing_file)
    except ImportError as error:
        return f"cannot import sagepipe ({error}). Install this version there, or use `sagepipe submit`."
    except (OSError, ValueError) as error:
        return f"cannot read the storage: {error}"
    return missing and f"does not see {missing}. Use storage that all machines share, such as S3."


class Foreman:
    """An actor that runs one Ray Train job and keeps its workers' messages. Killing it ends the job."""

    def __init__(self) -> None:
        self._messages: list[bytes] = []

    def fit(self, parcel: Parcel, workers: int, threads: int, gpu: bool, timeout: int) -> None:
        from ray.train import RunConfig, ScalingConfig
        from ray.train.torch import TorchConfig, TorchTrainer

        foreman = ray.get_runtime_context().current_actor
        os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.25")
        # Checkpoints are ours, so that a run without Ray has them too. Ray Train keeps only its own notes here.
        with tempfile.TemporaryDirectory(prefix="train-", dir=ray.get_runtime_context().get_temp_dir()) as notes:
            TorchTrainer(
                lambda: _work(parcel, foreman, threads, gpu),
                scaling_config=ScalingConfig(num_workers=workers, use_gpu=gpu, resources_per_worker={"CPU": threads}),
                torch_config=TorchConfig(backend="nccl" if gpu else "gloo", timeout_s=timeout),
                run_config=RunConfig(storage_path=notes),
            ).fit()

    def post(self, message: bytes) -> None:
        self._messages.append(message)

    def collect(self) -> list[bytes]:
        return [self._messages.pop(0) for _ in range(len(self._messages))]


def _post(foreman: Any, kind: str, content: Any = None) -> None:
    ray.get(foreman.post.remote(ray.cloudpickle.dumps((kind, content))))


class _Forward(logging.Handler):
    def __init__(self, foreman: Any) -> None:
        super().__init__()
        self._foreman = foreman

    def emit(self, record: logging.LogRecord) -> None:
        extra = {"progress": record.progress} if hasattr(record, "progress") else {}
        _post(self._foreman, "log", (record.levelno, record.getMessage(), extra))


def _work(parcel: Parcel, foreman: Any, threads: int, gpu: bool) -> None:
    import torch
    from ray.train.torch import get_device

    if gpu:
        torch.cuda.set_device(get_device())
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a GPU that Ray did not give us is another job's

    first = torch.distributed.get_rank() == 0
    log = logging.getLogger("sagepipe")
    log.handlers = [_Forward(foreman) if first else logging.NullHandler()]
    log.setLevel(logging.INFO)
    log.propagate = False
    torch.set_num_threads(threads)
    _post(foreman, "started")
    try:
        result = parcel.open()()
    except Exception as error:
        # As the error itself, so that the driver can tell a bad input from a lost machine.
        _post(foreman, "error", error)
        raise RuntimeError(traceback.format_exc()) from None  # Ray Train's controller would import its class
    if first:
        _post(foreman, "result", result)
