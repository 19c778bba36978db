"""The collectives among the workers of one job."""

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


class ProcessGroup:
    """The current `torch.distributed` group, or this process alone if there is none.

    Every public method is a collective: all workers must call it, in the same order. Tensors may be on the host or a
    GPU.
    """

    def __init__(self) -> None:
        joined = dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        self.bytes_sent = 0  # by `all_to_all`, to other workers
        # While a CUDA graph is recorded, this is handed each all-reduce on the device, which must stay outside it.
        self.defer: Callable[[Callable[[], object]], None] | None = None
        # NCCL cannot carry tensors that are in host memory.
        on_gpus = self.size > 1 and dist.get_backend() != "gloo"
        self._host = dist.new_group(backend="gloo", timeout=TIMEOUT) if on_gpus else None

    def _group_for(self, tensor: Tensor) -> Any:
        return None if tensor.is_cuda else self._host

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums a tensor over all workers, in place, and returns it."""
        if self.size > 1 and self.defer and tensor.is_cuda:
            self.defer(lambda: dist.all_reduce(tensor))
        elif self.size > 1:
            dist.all_reduce(tensor, group=self._group_for(tensor))
        return tensor

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        """Overwrites a tensor with that of the worker `source`, and returns it."""
        if self.size > 1 and tensor.numel():
            dist.broadcast(tensor, source, group=self._group_for(tensor))
        return tensor

    def all_gather_object(self, value: T) -> list[T]:
        """Returns every worker's small Python value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._host)
        return values

    def all_gather_int(self, value: int) -> list[int]:
        """Returns every worker's integer, by rank."""
        values = torch.zeros(self.size, dtype=torch.int64)
        values[self.rank] = value
        return self.all_reduce(values).tolist()

    def all_gather(self, rows: Tensor) -> Tensor:
        """Returns the rows of all workers, concatenated by rank. Each may have another number of them."""
        if self.size == 1:
            return rows
        sizes = self.all_gather_int(len(rows))
        joined = rows.new_empty(sum(sizes), *rows.shape[1:])
        for rank, place in enumerate(joined.split(sizes)):
            self.broadcast(place.copy_(rows) if rank == self.rank else place, rank)
        return joined

    def all_to_all(self, rows: Tensor, send: list[int], receive: list[int]) -> Tensor:
        """Sends `send[r]` consecutive rows to each worker r, and returns the `receive[r]` rows from each."""
        if self.size == 1:
            return rows
        received = rows.new_empty(sum(receive), *rows.shape[1:])
        dist.all_to_all_single(received, rows.contiguous(), receive, send, group=self._group_for(rows))
        self.bytes_sent += (len(rows) - send[self.rank]) * rows.shape[1:].numel() * rows.element_size()
        return received
