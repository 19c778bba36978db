"""Scratch space for layer-wise inference: on the device or in memory while its tables fit, and in files after that."""

import math
import mmap
import os
import tempfile
import weakref
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from partitioning.io import log
from partitioning.io.machine import machine_memory
from partitioning.io.private import make_private_folder
from partitioning.io.storage import disk_errors_named
from pipeline.config.sizing import FRACTION_FOR_LAYERS
from pipeline.stores import HOST, Worker
from pipeline.stores.mapped_arrays import releasable

_LINE = 64  # bytes in a cache line


class Scratch:
    """Allocates tables, and counts the host memory that the living ones take."""

    def __init__(self, folder: Path | None, memory: int, device: torch.device) -> None:
        """Tables live on `device`. On the CPU, those beyond `memory` bytes go to files in `folder`, if there is one."""
        self.memory = memory
        self.device = device
        self._folder = folder
        self._used = 0
        self._spilled = False

    @classmethod
    def of(cls, worker: Worker, device: torch.device) -> "Scratch":
        """Returns a worker's scratch space, which spills to its cache folder."""
        return cls(worker.cache.folder, int(FRACTION_FOR_LAYERS * worker.memory), device)

    @classmethod
    def in_memory(cls) -> "Scratch":
        """Returns scratch space on the CPU that never writes to disk."""
        return cls(None, int(FRACTION_FOR_LAYERS * machine_memory()), HOST)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns a table of zeros. Its memory is given back when the last reference to it goes."""
        size = dtype.itemsize * math.prod(shape)
        if self.device.type != "cpu" or not size:
            return torch.zeros(shape, dtype=dtype, device=self.device)
        if self._used + size <= self.memory or self._folder is None:
            # NumPy asks for huge pages, and we start on a cache line. Both speed up reading rows at random.
            array = np.zeros(size + _LINE, np.uint8)
            self._used += size
            weakref.finalize(array, self._release, size)
            return torch.from_numpy(array[-array.ctypes.data % _LINE :][:size]).view(dtype).view(shape)
        if not self._spilled:
            self._spilled = True
            log.info("The layers do not fit in memory, and spill to %s.", self._folder)
        return self.mapped_zeros(*shape, dtype=dtype)

    def mapped_zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Returns a table of zeros that on a CPU is in a file, so that `release` can free parts of it."""
        size = dtype.itemsize * math.prod(shape)
        if self.device.type != "cpu" or not size or self._folder is None:
            return torch.zeros(shape, dtype=dtype, device=self.device)
        make_private_folder(self._folder)  # the cache may have been deleted
        # The file has no name, so no crash can leave it behind.
        with disk_errors_named(self._folder), tempfile.TemporaryFile(dir=self._folder) as file:
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)  # a full disk fails here, and not as a signal later
            return torch.from_numpy(releasable(mmap.mmap(file.fileno(), size))).view(dtype).view(shape)

    def _release(self, size: int) -> None:
        self._used -= size
