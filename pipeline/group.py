"""The workers of one job: the current `torch.distributed` group, or this process alone.

Every method is a collective: all workers call it, in the same order.
"""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

# A worker may spend hours on a cold cache while the others wait, so no clock can tell when a collective has failed.
# The launcher ends the job as soon as a worker dies, or when none of them makes progress.
TIMEOUT = timedelta(hours=24)


class Group:
    def __init__(self) -> None:
        joined = dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        self.bytes_sent = 0  # by `exchange`, to other workers
        # While a CUDA graph is recorded, this is handed each all-reduce on the device, which must stay outside it.
        self.defer: Callable[[Callable[[], object]], None] | None = None
        # NCCL cannot carry tensors that are in host memory.
        on_gpus = self.size > 1 and dist.get_backend() != "gloo"
        self._host = dist.new_group(backend="gloo", timeout=TIMEOUT) if on_gpus else None

    def _for(self, tensor: Tensor) -> Any:
        return None if tensor.is_cuda else self._host

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.size > 1 and self.defer and tensor.is_cuda:
            self.defer(lambda: dist.all_reduce(tensor))
        elif self.size > 1:
            dist.all_reduce(tensor, group=self._for(tensor))
        return tensor

    def broadcast_(self, tensor: Tensor, source: int) -> Tensor:
        if self.size > 1 and tensor.numel():
            dist.broadcast(tensor, source, group=self._for(tensor))
        return tensor

    def objects(self, value: T) -> list[T]:
        """Every worker's small value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._host)
        return values

    def sizes(self, size: int) -> list[int]:
        sizes = torch.zeros(self.size, dtype=torch.int64)
        sizes[self.rank] = size
        return self.sum_(sizes).tolist()

    def concat(self, rows: Tensor) -> Tensor:
        """Every worker's rows, however many each has, by rank."""
        if self.size == 1:
            return rows
        sizes = self.sizes(len(rows))
        joined = rows.new_empty(sum(sizes), *rows.shape[1:])
        for rank, place in enumerate(joined.split(sizes)):
            self.broadcast_(place.copy_(rows) if rank == self.rank else place, rank)
        return joined

    def exchange(self, rows: Tensor, send: list[int], receive: list[int]) -> Tensor:
        """Sends `send[r]` consecutive rows to each worker r, and returns the `receive[r]` rows from each."""
        if self.size == 1:
            return rows
        received = rows.new_empty(sum(receive), *rows.shape[1:])
        dist.all_to_all_single(received, rows.contiguous(), receive, send, group=self._for(rows))
        self.bytes_sent += (len(rows) - send[self.rank]) * rows.shape[1:].numel() * rows.element_size()
        return received
