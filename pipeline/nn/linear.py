"""A linear layer whose large matrix multiplications on a CPU take whichever route is fastest on this machine.

torch's default, MKL, is the faster in float32 on Intel, and oneDNN on AMD. Where the CPU multiplies in bfloat16, that
beats both. The routes round differently, so a run keeps the one that it began with.
"""

import contextlib
import contextvars
import functools
import time
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from partitioning.io.machine import cpu_name
from pipeline import kernels
from pipeline.nn.matmul import LARGE_ROWS, Bfloat16Linear, OneDnnLinear, TorchLinear
from pipeline.runtime.operand import as_operand
from pipeline.runtime.sparse import Rows, SparseRows
from pipeline.stores.worker import Worker

Route = Literal["torch", "onednn", "bfloat16"]
MEASURED_NODES = 50_000  # a smaller graph takes seconds, so it stays with torch's route and with float32
_WORTHWHILE = 1.08  # how much faster a route must be than the one before it
_FUNCTIONS: dict[Route, Any] = {"torch": TorchLinear, "onednn": OneDnnLinear, "bfloat16": Bfloat16Linear}
_route: contextvars.ContextVar[Route] = contextvars.ContextVar("route", default="torch")


class Linear(nn.Linear):
    """`nn.Linear`, with the faster matrix multiplication and the initialisation of DGL's `SAGEConv`."""

    def reset_parameters(self) -> None:
        """Initialises the weight by Xavier's rule, with ReLU's gain."""
        super().reset_parameters()
        nn.init.xavier_uniform_(self.weight, gain=nn.init.calculate_gain("relu"))

    def forward(self, rows: Rows) -> Tensor:
        return linear(rows, self.weight, self.bias)


def linear(rows: Rows, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns `F.linear(rows, weight, bias)`, by the route of the enclosing `taking_route`."""
    out: Tensor
    if isinstance(rows, SparseRows):
        out = kernels.on(rows.device).sparse_linear(rows, weight)
        return out if bias is None else out + bias
    if not rows.is_cpu or rows.dim() != 2 or len(rows) < LARGE_ROWS:
        return F.linear(rows, weight, bias)
    out = _FUNCTIONS[_route.get()].apply(rows, weight, bias)
    return out


def sum_of_linears(terms: Sequence[tuple[nn.Linear, Rows]]) -> Tensor:
    """Returns `sum(layer(rows) for layer, rows in terms)` in few matrix multiplications, by [x, y] @ [W; V] = xW + yV.

    The weights of terms that have the same rows are added up first. Then the dense rows that need a gradient are put
    side by side, and so are those that need none. Sparse rows stay apart.
    """
    by_rows: dict[int, tuple[Rows, Tensor]] = {}
    for layer, rows in terms:
        weight: Tensor = layer.weight
        if id(rows) in by_rows:
            weight = weight + by_rows[id(rows)][1]
        by_rows[id(rows)] = (rows, weight)
    biases: list[Tensor] = [layer.bias for layer, _ in terms if layer.bias is not None]
    bias = functools.reduce(torch.add, biases) if biases else None

    factors: list[tuple[Rows, Tensor]] = []
    hidden: list[tuple[Tensor, Tensor]] = []
    features: list[tuple[Tensor, Tensor]] = []
    for rows, weight in by_rows.values():
        if isinstance(rows, SparseRows):
            factors.append((rows, weight))
        elif rows.requires_grad:
            hidden.append((rows, weight))
        else:
            features.append((rows, weight))
    if hidden:
        factors.append((_joined([rows for rows, _ in hidden]), _joined([weight for _, weight in hidden])))
    if features:
        operand = as_operand([rows for rows, _ in features])  # which has a column of ones, and so takes the bias too
        columns = [weight for _, weight in features]
        if bias is not None:
            columns.append(bias[:, None])
            bias = None
        num_padding = operand.shape[1] - sum(weight.shape[1] for weight in columns)
        columns.append(columns[0].new_zeros(len(columns[0]), num_padding))
        factors.append((operand, _joined(columns)))

    outputs = [linear(*factors[0], bias)]
    outputs += [linear(rows, weight, None) for rows, weight in factors[1:]]
    return functools.reduce(torch.add, outputs)


def _joined(matrices: list[Tensor]) -> Tensor:
    return torch.cat(matrices, 1) if len(matrices) > 1 else matrices[0]


@contextlib.contextmanager
def taking_route(route: Route) -> Iterator[None]:
    """Makes `linear` take `route` in this thread, if this CPU has it. A resumed run may be on another CPU."""
    token = _route.set(route if route in _routes() else "torch")
    try:
        yield
    finally:
        _route.reset(token)


def fastest_route(worker: Worker, training: bool, bfloat16: bool = False) -> Route:
    """Returns the fastest route for training or for inference. It is measured once on a machine, and cached there."""
    if worker.device.type != "cpu" or worker.graph.manifest.nodes < MEASURED_NODES:
        return "torch"
    routes = [route for route in _routes() if bfloat16 or route != "bfloat16"]
    cache_key = ["routes", cpu_name(), torch.__version__, routes, training]
    seconds = worker.cache.get(cache_key, 0, lambda: [{"seconds": _time(routes, training)}])["seconds"]
    return routes[int((seconds * _WORTHWHILE ** torch.arange(len(routes))).argmin())]


@functools.cache
def _routes() -> list[Route]:
    if not torch.backends.mkldnn.is_available():
        return ["torch"]
    return ["torch", "onednn", "bfloat16"] if torch.ops.mkldnn._is_mkldnn_bf16_supported() else ["torch", "onednn"]


@torch.enable_grad()
def _time(routes: list[Route], training: bool) -> np.ndarray:
    """Returns each route's best time of several turns, in one thread's CPU time, which a busy machine leaves be."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(2048, 600, generator=generator)
    weight = torch.randn(256, 600, generator=generator)
    gradient = torch.randn(2048, 256, generator=generator)
    threads = torch.get_num_threads()

    def seconds(route: Route) -> float:
        with taking_route(route):
            started = time.thread_time()
            out = linear(rows, weight.requires_grad_(training), None)
            if training:
                out.backward(gradient)
            return time.thread_time() - started

    torch.set_num_threads(1)
    try:
        best: np.ndarray = np.min([[seconds(route) for route in routes] for _ in range(5)], axis=0)
        return best
    finally:
        torch.set_num_threads(threads)
