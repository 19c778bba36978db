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

_MIN_BYTES = 1 << 18  # malloc reuses smaller buffers by itself
_HEADROOM = 1.125  # so that a buffer also fits the slightly larger batches that follow
_ALIGNMENT = 64  # bytes in a cache line
_free_buffers: contextvars.ContextVar[list[np.ndarray] | None] = contextvars.ContextVar("free buffers", default=None)


@contextlib.contextmanager
def reusing_memory() -> Iterator[None]:
    """Makes `empty` reuse memory in this thread. That memory is given back when the `with` statement ends."""
    token = _free_buffers.set([])
    try:
        yield
    finally:
        _free_buffers.reset(token)


def empty(*shape: int, dtype: torch.dtype = torch.float32, device: torch.device | None = None) -> Tensor:
    """Returns an uninitialised tensor. Its memory is reused only once no tensor or view refers to it."""
    free_buffers = _free_buffers.get()
    num_bytes = dtype.itemsize * math.prod(shape)
    is_on_host = device is None or device.type == "cpu"
    if free_buffers is None or num_bytes < _MIN_BYTES or not is_on_host:
        return torch.empty(shape, dtype=dtype, device=device)
    buffer = _take_buffer(free_buffers, num_bytes + _ALIGNMENT)
    aligned_start = -buffer.ctypes.data % _ALIGNMENT
    array = np.ndarray(shape, f"i{dtype.itemsize}", buffer, offset=aligned_start)  # integers: NumPy has no bfloat16
    weakref.finalize(array, free_buffers.append, buffer)
    return torch.from_numpy(array).view(dtype)


def _take_buffer(free_buffers: list[np.ndarray], num_bytes: int) -> np.ndarray:
    """Takes the most recently freed buffer that fits well, since that is likeliest to be in the CPU's cache."""
    for position in reversed(range(len(free_buffers))):
        if num_bytes <= len(free_buffers[position]) <= 2 * num_bytes:
            return free_buffers.pop(position)
    # The new buffer probably replaces one that has become slightly too small, so that one is given back.
    for position in range(len(free_buffers)):
        if num_bytes / 2 < len(free_buffers[position]) < num_bytes:
            del free_buffers[position]
            break
    return np.empty(int(num_bytes * _HEADROOM), np.uint8)
