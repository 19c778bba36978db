"""Times the backends for a CPU's large matrix multiplications, and selects the fastest on this machine.

torch's default, MKL, is the faster in float32 on Intel, and oneDNN on AMD. Where the CPU multiplies in bfloat16, that
beats both. The backends round differently, so a run keeps the one that it began with.
"""

import contextlib
import contextvars
import functools
import time
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from partitioning.io.machine import cpu_name
from pipeline.nn.matmul import Bfloat16Linear, OneDnnLinear, TorchLinear
from pipeline.stores.cache import Cache
from pipeline.stores.worker import Worker

MatmulBackend = Literal["torch", "onednn", "bfloat16"]
MEASURED_NODES = 50_000  # a smaller graph takes seconds, so it stays with torch's backend and with float32
_MEASURED_PAIRS = 100_000_000
_WORTHWHILE = 1.08  # how much faster a backend must be than the one before it
_FUNCTIONS: dict[MatmulBackend, Any] = {"torch": TorchLinear, "onednn": OneDnnLinear, "bfloat16": Bfloat16Linear}
_backend: contextvars.ContextVar[MatmulBackend] = contextvars.ContextVar("backend", default="torch")


def backend_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns `F.linear(rows, weight, bias)` for a matrix on the CPU, on the selected backend."""
    out: Tensor = _FUNCTIONS[_backend.get()].apply(rows, weight, bias)
    return out


@contextlib.contextmanager
def using_backend(backend: MatmulBackend) -> Iterator[None]:
    """Makes `linear` use `backend` in this thread, if this CPU has it. A resumed run may be on another CPU."""
    token = _backend.set(backend if backend in _backends() else "torch")
    try:
        yield
    finally:
        _backend.reset(token)


def fastest_backend(worker: Worker, training: bool, bfloat16: bool = False) -> MatmulBackend:
    """Returns the fastest backend for training or for inference. It is measured once on a machine, and cached there."""
    if worker.device.type != "cpu" or worker.graph.manifest.nodes < MEASURED_NODES:
        return "torch"
    return _measured_backend(worker.cache, training, bfloat16)


def backend_for_pairs(num_pairs: int, cache: Cache, bfloat16: bool = False) -> MatmulBackend:
    """Does the same for work that grows with the pairs of a source and a destination, as a search does."""
    return _measured_backend(cache, False, bfloat16) if num_pairs >= _MEASURED_PAIRS else "torch"


def _measured_backend(cache: Cache, training: bool, bfloat16: bool) -> MatmulBackend:
    backends = [backend for backend in _backends() if bfloat16 or backend != "bfloat16"]
    cache_key = ["routes", cpu_name(), torch.__version__, backends, training]  # caches on disk have this key
    seconds = cache.get(cache_key, 0, lambda: [{"seconds": _time(backends, training)}])["seconds"]
    return backends[int((seconds * _WORTHWHILE ** torch.arange(len(backends))).argmin())]


@functools.cache
def _backends() -> list[MatmulBackend]:
    if not torch.backends.mkldnn.is_available():
        return ["torch"]
    return ["torch", "onednn", "bfloat16"] if torch.ops.mkldnn._is_mkldnn_bf16_supported() else ["torch", "onednn"]


@torch.enable_grad()
def _time(backends: list[MatmulBackend], training: bool) -> np.ndarray:
    """Returns each backend's best of several timings, in one thread's CPU time, which other load does not change."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(2048, 600, generator=generator)
    weight = torch.randn(256, 600, generator=generator)
    gradient = torch.randn(2048, 256, generator=generator)
    threads = torch.get_num_threads()

    def seconds(backend: MatmulBackend) -> float:
        with using_backend(backend):
            started = time.thread_time()
            out = backend_linear(rows, weight.requires_grad_(training), None)
            if training:
                out.backward(gradient)
            return time.thread_time() - started

    torch.set_num_threads(1)
    try:
        best: np.ndarray = np.min([[seconds(backend) for backend in backends] for _ in range(5)], axis=0)
        return best
    finally:
        torch.set_num_threads(threads)
