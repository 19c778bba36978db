"""The few loops that decide our speed. `plain` defines them in torch, and `cpu` and `gpu` compute the same, faster."""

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
    compiled = device.type == "cpu" and importlib.util.find_spec("numba")
    return importlib.import_module("pipeline.kernels.cpu") if compiled else plain


def _for_gpu(device: torch.device) -> Any:
    """Returns the Triton kernels if one of them runs on a known input. Any later error is ours, and is raised."""
    try:
        gpu = importlib.import_module("pipeline.kernels.gpu")
        gpu.mix(torch.zeros(1, dtype=torch.int64, device=device))
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:  # its compiler, its launcher and the C compiler each have their own kinds
        log.warning("Triton cannot run here, so slower kernels in plain torch do. It said: %s", error)
        return plain
    return gpu


def dense(rows: Rows) -> Tensor:
    """Returns rows as a tensor, be they sparse or not."""
    out: Tensor = on(rows.device).densify(rows) if isinstance(rows, SparseRows) else rows
    return out


def mean_coefficients(block: Block) -> Tensor:
    """Returns [N, K]: each sampled edge's part in its node's mean, by edge weight if the block has that attribute."""
    out: Tensor = on(block.counts.device).coefficients(block.counts, block.index.shape[1], block.edata.get(WEIGHT))
    return out
