"""Arrays in memory-mapped files: viewing them as tensors, and giving their pages back to the system."""

import mmap
import warnings
import weakref

import numpy as np
import torch
from torch import Tensor

_mappings_by_address: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()


def as_tensor(array: np.ndarray) -> Tensor:
    """Returns a tensor over the memory of a NumPy array that may be read-only. It must not be written to."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def releasable(mapping: mmap.mmap) -> np.ndarray:
    """Returns the bytes of a mapped file as an array that `release` works on."""
    array = np.frombuffer(mapping, np.uint8)
    _mappings_by_address[array.ctypes.data] = mapping
    return array


def release(rows: Tensor) -> None:
    """Drops the pages of some mapped rows from this process, to keep its memory small. They can still be read again.

    It does nothing to a tensor that is not in a `releasable` mapping.
    """
    if not rows.is_cpu or not rows.nbytes:
        return
    for address, mapping in list(_mappings_by_address.items()):
        start = rows.data_ptr() - address
        if 0 <= start < len(mapping):
            offset_in_page = start % mmap.PAGESIZE  # madvise must start at a page boundary
            mapping.madvise(mmap.MADV_DONTNEED, start - offset_in_page, rows.nbytes + offset_in_page)
