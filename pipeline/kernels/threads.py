"""How the CPU's kernels are compiled and run: by numba, on as many threads as torch has.

Each compiled function takes a range of rows and releases the GIL. Our own threads take such ranges in turn and sleep
when there are none, so a core that another process is using holds nothing up.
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

LINE = 64  # bytes in a cache line
_VALUES_PER_RANGE = 1 << 19  # the least work that is worth waking a thread for
_RANGES_PER_THREAD = 8

_OPTIONS = {"cache": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
kernel = numba.njit(**_OPTIONS)
reordering_kernel = numba.njit(**_OPTIONS, fastmath={"reassoc", "contract"})  # so that a row's sum is vectorised


@functools.cache
def _pool(_process: int, threads: int) -> ThreadPoolExecutor:
    """Returns this process's helper threads. A forked process has none of its parent's."""
    return ThreadPoolExecutor(threads)


def run(compiled: Callable[..., None], count: int, values: int, *arguments: Any) -> None:
    """Calls `compiled(start, stop, *arguments)` on ranges that cover `count` rows. `values` measures all their work."""
    threads = torch.get_num_threads()
    ranges = max(min(values // _VALUES_PER_RANGE, _RANGES_PER_THREAD * threads, count), 1)
    numbers = iter(range(ranges))

    def work() -> None:
        for number in numbers:
            compiled(count * number // ranges, count * (number + 1) // ranges, *arguments)

    helpers = [_pool(os.getpid(), threads - 1).submit(work) for _ in range(min(threads, ranges) - 1)]
    try:
        work()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()


def as_array(tensor: Tensor) -> np.ndarray:
    """Returns a tensor as the contiguous NumPy array that a kernel takes, with float16 as uint16."""
    array = tensor.detach().contiguous().numpy()
    return array.view(np.uint16) if tensor.dtype == torch.float16 else array
