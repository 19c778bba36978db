"""The few inner loops that decide our speed. Call them as `kernels.on(device).sum_rows(...)`.

`plain` defines and documents each kernel in plain torch. `cpu` (numba) and `gpu` (Triton) compute the same, faster.
"""

import functools
import importlib
import importlib.util
from typing import Any

import torch
from torch import Tensor

from partitioning.formats.graph import WEIGHT
from partitioning.io import log
from pipeline.kernels import plain
from pipeline.runtime.block import Block
from pipeline.runtime.sparse import Rows, SparseRows


@functools.cache
def on(device: torch.device) -> Any:
    """Returns the fastest kernels for tensors on `device`, as a module with the functions of `plain`."""
    if device.type == "cuda":
        return _for_gpu(device)
    if device.type == "cpu" and importlib.util.find_spec("numba"):
        return importlib.import_module("pipeline.kernels.cpu")
    return plain


def _for_gpu(device: torch.device) -> Any:
    """Returns the Triton kernels if one of them runs on a known input. Any later error is our bug, and is raised."""
    try:
        gpu = importlib.import_module("pipeline.kernels.gpu")
        gpu.mix(torch.zeros(1, dtype=torch.int64, device=device))
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler, its launcher and the C compiler each raise their own types
        log.warning("Triton cannot run here, so slower kernels in plain torch are used. It said: %s", error)
        return plain
    return gpu


def dense(rows: Rows) -> Tensor:
    """Returns a dense tensor, whether `rows` are sparse or dense."""
    if not isinstance(rows, SparseRows):
        return rows
    densified: Tensor = on(rows.device).densify(rows)
    return densified


def mean_coefficients(block: Block) -> Tensor:
    """Returns [N, K]: each sampled edge's share of its destination's mean, by edge weight if the block has those."""
    fanout = block.index.shape[1]
    edge_weights = block.edata.get(WEIGHT)
    coefficients: Tensor = on(block.counts.device).coefficients(block.counts, fanout, edge_weights)
    return coefficients
