"""A linear layer whose large matrix products on a CPU take whichever route is fastest on this machine.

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
from pipeline.runtime.memory import empty
from pipeline.runtime.operand import as_operand
from pipeline.runtime.sparse import Rows, SparseRows
from pipeline.stores.worker import Worker

Route = Literal["torch", "onednn", "bfloat16"]
LARGE_ROWS = 1024  # smaller products always take torch's route
MEASURED_NODES = 50_000  # a smaller graph takes seconds, so it stays with torch's route and with float32
_WORTHWHILE = 1.08  # how much faster a route must be than the one before it
_PIECE_ROWS, _PADDED_TO = 2048, 128  # a piece's casts stay in the CPU's cache
_route: contextvars.ContextVar[Route] = contextvars.ContextVar("route", default="torch")


class Linear(nn.Linear):
    """`nn.Linear`, with the faster product and the initialisation of DGL's `SAGEConv`."""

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
    product = {"torch": _TorchProduct, "onednn": _OneDnnProduct, "bfloat16": _Bfloat16Product}[_route.get()]
    out = product.apply(rows, weight, bias)
    return out


def sum_of_linears(terms: Sequence[tuple[nn.Linear, Rows]]) -> Tensor:
    """Returns `sum(layer(rows) for layer, rows in terms)`, without a product and a result of its own for every term.

    Maps of the same rows are added up first. Dense rows that need no gradient share one product, which takes the bias
    too. Those that need one share another.
    """
    maps: dict[int, tuple[Rows, Tensor]] = {}
    for layer, rows in terms:
        weight = layer.weight + maps[id(rows)][1] if id(rows) in maps else layer.weight
        maps[id(rows)] = rows, weight
    biases: list[Tensor] = [layer.bias for layer, _ in terms if layer.bias is not None]
    bias = functools.reduce(torch.add, biases) if biases else None
    dense = [(rows, weight) for rows, weight in maps.values() if isinstance(rows, Tensor)]
    fixed = [(rows, weight) for rows, weight in dense if not rows.requires_grad]
    learnt = [(rows, weight) for rows, weight in dense if rows.requires_grad]
    factors: list[tuple[Rows, Tensor]] = [
        (rows, weight) for rows, weight in maps.values() if isinstance(rows, SparseRows)
    ]
    if learnt:
        factors.append((_joined([rows for rows, _ in learnt]), _joined([weight for _, weight in learnt])))
    if fixed:
        operand = as_operand([rows for rows, _ in fixed])
        columns = [weight for _, weight in fixed] + ([] if bias is None else [bias[:, None]])
        unused = operand.shape[1] - sum(weight.shape[1] for weight in columns)
        factors.append((operand, _joined([*columns, columns[0].new_zeros(len(columns[0]), unused)])))
        bias = None
    products = [linear(rows, weight, None if number else bias) for number, (rows, weight) in enumerate(factors)]
    return functools.reduce(torch.add, products)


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
    random, threads = torch.Generator().manual_seed(0), torch.get_num_threads()
    rows, weight, gradient = (torch.randn(shape, generator=random) for shape in ((2048, 600), (256, 600), (2048, 256)))

    def seconds(route: Route) -> float:
        with taking_route(route):
            started, out = time.thread_time(), linear(rows, weight.requires_grad_(training), None)
            if training:
                out.backward(gradient)
            return time.thread_time() - started

    torch.set_num_threads(1)
    try:
        best: np.ndarray = np.min([[seconds(route) for route in routes] for _ in range(5)], axis=0)
        return best
    finally:
        torch.set_num_threads(threads)


class _TorchProduct(torch.autograd.Function):
    """A linear map in float32 through torch's own BLAS, whose large results go into reused memory."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        out = empty(len(rows), len(weight))
        return torch.mm(rows, weight.T, out=out) if bias is None else torch.addmm(bias, rows, weight.T, out=out)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        grad_rows = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_rows = torch.mm(grad_out, weight, out=empty(*rows.shape))
        if ctx.needs_input_grad[1]:  # transposed, since MKL shares that shape out better among its threads
            grad_weight = torch.mm(rows.T, grad_out, out=empty(*weight.T.shape)).T
        if ctx.needs_input_grad[2]:
            grad_bias = grad_out.sum(0)
        return grad_rows, grad_weight, grad_bias


def _padded_bfloat16(rows: Tensor) -> Tensor:
    """Casts rows, and pads them with zeros. oneDNN compiles a kernel for each shape, and this leaves few."""
    padded = empty(-(-len(rows) // _PADDED_TO) * _PADDED_TO, rows.shape[1], dtype=torch.bfloat16)
    padded[: len(rows)], padded[len(rows) :] = rows, 0
    return padded


class _Bfloat16Product(torch.autograd.Function):
    """A linear map of float32 tensors whose products are in bfloat16, as under autocast."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        narrow, out = weight.bfloat16(), empty(len(rows), len(weight))
        pieces, narrow_bias = [], None if bias is None else bias.bfloat16()
        for piece, place in zip(rows.split(_PIECE_ROWS), out.split(_PIECE_ROWS), strict=True):
            padded = _padded_bfloat16(piece)
            place.copy_(F.linear(padded, narrow, narrow_bias)[: len(piece)])
            pieces += [padded] * context.needs_input_grad[1]
        context.save_for_backward(narrow, *pieces)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor | None]:
        (weight, *pieces), (for_rows, _, for_bias) = context.saved_tensors, context.needs_input_grad
        of_rows = gradient.new_empty(len(gradient), weight.shape[1]) if for_rows else None
        of_weight = gradient.new_zeros(weight.T.shape)  # transposed, which oneDNN computes faster
        for number, part in enumerate(gradient.split(_PIECE_ROWS)):
            padded = _padded_bfloat16(part)
            if pieces:
                of_weight += pieces[number].T @ padded
            if of_rows is not None:
                of_rows[number * _PIECE_ROWS :][: len(part)] = (padded @ weight)[: len(part)]
        return of_rows, of_weight.T, gradient.sum(0) if for_bias else None


def _onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    out: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return out


def _whole_and_rest(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Splits off a multiple of `LARGE_ROWS` for oneDNN, which would otherwise compile a kernel for every batch."""
    whole = len(rows) - len(rows) % LARGE_ROWS
    return rows[:whole], rows[whole:]


def _onednn_product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    whole, rest = _whole_and_rest(rows)
    out = _onednn_linear(whole, weight, bias)
    return torch.cat([out, F.linear(rest, weight, bias)]) if len(rest) else out


class _OneDnnProduct(torch.autograd.Function):
    """A linear map in float32, through oneDNN."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(rows, weight)
        return _onednn_product(rows, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor | None]:
        (rows, weight), (for_rows, _, for_bias) = context.saved_tensors, context.needs_input_grad
        (whole, rest), (whole_gradient, rest_gradient) = _whole_and_rest(rows), _whole_and_rest(gradient)
        of_weight = _onednn_linear(whole_gradient.t(), whole.t()).addmm_(rest_gradient.t(), rest)
        of_rows = _onednn_product(gradient, weight.t()) if for_rows else None
        return of_rows, of_weight, gradient.sum(0) if for_bias else None
