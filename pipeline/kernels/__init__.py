"""The few loops that decide our speed. `plain` defines them in torch; the other modules compute the same, faster."""

import functools
import importlib
import importlib.util
from typing import Any

import torch

from partitioning.progress import log
from pipeline.kernels import plain


class Triton:
    """Triton's kernels, until one of them fails to load or compile. From then on, the plain ones.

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
    """The fastest kernels for tensors on `device`."""
    if device.type == "cuda":
        return Triton()
    compiled = device.type == "cpu" and importlib.util.find_spec("numba")
    return importlib.import_module("pipeline.kernels.cpu") if compiled else plain
