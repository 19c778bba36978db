"""The few loops that decide our speed. `plain` defines them in torch; the other modules compute the same, faster."""

import functools
import importlib
import importlib.util
from typing import Any

import torch


@functools.cache
def on(device: torch.device) -> Any:
    """The fastest module of kernels for tensors on `device`."""
    compiled = device.type == "cpu" and importlib.util.find_spec("numba")
    return importlib.import_module("pipeline.kernels.cpu" if compiled else "pipeline.kernels.plain")
