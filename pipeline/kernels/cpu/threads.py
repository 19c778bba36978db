"""How the CPU kernels are compiled and run: by numba, on as many threads as torch has.

A kernel's first two arguments are a range of rows, `start` and `stop`, and it releases the GIL. Our own threads take
such ranges from a shared queue, and sleep when it is empty. So a core that is busy with another process delays nothing.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

CACHE_LINE_BYTES = 64
FLOATS_PER_CACHE_LINE = CACHE_LINE_BYTES // 4
_MIN_WORK_PER_RANGE = 1 << 19  # less is not worth waking a thread for
_RANGES_PER_THREAD = 8

_OPTIONS = {"cache": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
kernel = numba.njit(**_OPTIONS)
# This one may reorder additions, so that the sum over a row can be vectorised.
reordering_kernel = numba.njit(**_OPTIONS, fastmath={"reassoc", "contract"})


@functools.cache
def _thread_pool(_process_id: int, num_threads: int) -> ThreadPoolExecutor:
    """Returns this process's extra threads. A forked process has none of its parent's, and so needs its own."""
    return ThreadPoolExecutor(num_threads)


def run(compiled: Callable[..., None], num_rows: int, work: int, *arguments: Any) -> None:
    """Calls `compiled(start, stop, *arguments)` in parallel, on ranges that together cover `num_rows` rows.

    Args:
        compiled: A kernel.
        num_rows: How many rows there are to divide among the threads.
        work: About how many values the kernel touches in all. It decides how many threads are worth using.
        arguments: NumPy arrays and scalars, the same for every range.
    """
    num_threads = torch.get_num_threads()
    num_ranges = max(min(work // _MIN_WORK_PER_RANGE, _RANGES_PER_THREAD * num_threads, num_rows), 1)
    queue = iter(range(num_ranges))

    def drain_queue() -> None:
        for number in queue:
            start = num_rows * number // num_ranges
            stop = num_rows * (number + 1) // num_ranges
            compiled(start, stop, *arguments)

    extra_threads = min(num_threads, num_ranges) - 1
    futures = [_thread_pool(os.getpid(), num_threads - 1).submit(drain_queue) for _ in range(extra_threads)]
    try:
        drain_queue()
    finally:
        for future in futures:
            if not future.cancel():
                future.result()


def as_array(tensor: Tensor) -> np.ndarray:
    """Returns a tensor as the contiguous NumPy array that a kernel reads. numba has no float16, so that is uint16."""
    array = tensor.detach().contiguous().numpy()
    return array.view(np.uint16) if tensor.dtype == torch.float16 else array


def as_arrays(*tensors: Tensor) -> tuple[np.ndarray, ...]:
    return tuple(map(as_array, tensors))
