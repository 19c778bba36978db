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


class Triton:
    """Calls the Triton kernels in `gpu` until one fails to load or compile, and from then on those in `plain`.

    The plain kernel repeats the call that failed. So no function of `gpu` may change its arguments before its last
    launch.
    """

    def __init__(self) -> None:
        self.failed = False

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._call, name)

    def _call(self, name: str, *arguments: Any) -> Any:
        if not self.failed:
            try:
                return getattr(importlib.import_module("pipeline.kernels.gpu"), name)(*arguments)
            except torch.cuda.OutOfMemoryError:
                raise
            except Exception as error:  # its compiler, its launcher and the C compiler each have their own kinds
                self.failed = True
                log.warning("Triton cannot run here, so slower kernels in plain torch do. It said: %s", error)
        return getattr(plain, name)(*arguments)


@functools.cache
def on(device: torch.device) -> Any:
    """Returns the fastest kernels for tensors on `device`, as an object with the functions of `plain`."""
    if device.type == "cuda":
        return Triton()
    compiled = device.type == "cpu" and importlib.util.find_spec("numba")
    return importlib.import_module("pipeline.kernels.cpu") if compiled else plain


def mean_coefficients(block: Block) -> Tensor:
    """Returns [N, K]: each sampled edge's part in its node's mean, by edge weight if the block has that attribute."""
    out: Tensor = on(block.counts.device).coefficients(block.counts, block.index.shape[1], block.edata.get(WEIGHT))
    return out
