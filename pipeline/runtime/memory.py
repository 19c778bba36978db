"""Host memory that one step hands on to the next, as torch's caching allocator does on a GPU.

torch returns a large CPU tensor's memory to the system, and the next step would pay a page fault for every page of it.
"""

import contextlib
import contextvars
import math
import weakref
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

_SMALLEST = 1 << 18  # bytes; malloc reuses smaller blocks by itself
_SLACK = 1.125  # so that a block also fits the slightly larger batches that follow
_LINE = 64  # bytes in a cache line
_free_blocks: contextvars.ContextVar[list[np.ndarray] | None] = contextvars.ContextVar("free blocks", default=None)


@contextlib.contextmanager
def reusing_memory() -> Iterator[None]:
    """Makes `empty` reuse memory in this thread. That memory is given back when the block ends."""
    token = _free_blocks.set([])
    try:
        yield
    finally:
        _free_blocks.reset(token)


def empty(*shape: int, dtype: torch.dtype = torch.float32, device: torch.device | None = None) -> Tensor:
    """Returns an uninitialised tensor. Its memory is reused only once no tensor or view refers to it."""
    free, size = _free_blocks.get(), dtype.itemsize * math.prod(shape)
    if free is None or size < _SMALLEST or (device and device.type != "cpu"):
        return torch.empty(shape, dtype=dtype, device=device)
    block = _take(free, size + _LINE)
    array = np.ndarray(shape, f"i{dtype.itemsize}", block, offset=-block.ctypes.data % _LINE)
    weakref.finalize(array, free.append, block)
    return torch.from_numpy(array).view(dtype)


def _take(free: list[np.ndarray], size: int) -> np.ndarray:
    """Takes the most recently freed block that fits well, since that is likeliest to be in the CPU's cache."""
    for place in reversed(range(len(free))):
        if size <= len(free[place]) <= 2 * size:
            return free.pop(place)
    for place in range(len(free)):
        if size / 2 < len(free[place]) < size:  # outgrown
            del free[place]
            break
    return np.empty(int(size * _SLACK), np.uint8)
