"""The collectives among the workers of one job."""

import functools
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any, ClassVar, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

# A worker may spend hours on a cold cache while the others wait, so no clock can tell when a collective has failed.
# The launcher ends the job as soon as a worker dies, or when none of them makes progress.
TIMEOUT = timedelta(hours=24)


@functools.cache
def _torch_groups(_world: object, purpose: str) -> tuple[Any, Any]:
    """Returns one group for tensors on a GPU, and one for those in host memory, which NCCL cannot carry.

    None is torch's default group. All purposes share its NCCL communicator, and only one thread ever uses that. With
    several communicators, two GPUs could run their operations in different orders and wait for each other for ever.
    """
    uses_nccl = dist.get_backend() != "gloo"
    if purpose == "compute" and not uses_nccl:
        return None, None
    host_group = dist.new_group(backend="gloo", timeout=TIMEOUT)
    device_group = None if uses_nccl else host_group
    return device_group, host_group


class ProcessGroup:
    """The workers of the current `torch.distributed` group, or this process alone if there is none.

    Every public method is a collective: all workers must call it, in the same order. Tensors may be on the host or a
    GPU.
    """

    # While a CUDA graph is captured, each all-reduce on the device is handed to this, since it must run outside.
    defer: ClassVar[Callable[[Callable[[], object]], None] | None] = None

    def __init__(self, purpose: Literal["compute", "graph", "features", "alone"] = "compute") -> None:
        """Each purpose has its own connections between hosts, so that threads can sample and fetch during a step.

        A group that is "alone" has only this process, even within a job.
        """
        self.rank = 0
        self.size = 1
        if purpose != "alone" and dist.is_available() and dist.is_initialized():
            self.rank = dist.get_rank()
            self.size = dist.get_world_size()
        self.bytes_sent = 0  # by `all_to_all`, to other workers
        if self.size > 1:
            self._device_group, self._host_group = _torch_groups(dist.group.WORLD, purpose)

    def _group_for(self, tensor: Tensor) -> Any:
        return self._device_group if tensor.is_cuda else self._host_group

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums a tensor over all workers, in place, and returns it."""
        if self.size == 1:
            return tensor
        if ProcessGroup.defer and tensor.is_cuda:
            ProcessGroup.defer(lambda: dist.all_reduce(tensor, group=self._device_group))
        else:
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
            dist.all_gather_object(values, value, group=self._host_group)
        return values

    def all_gather_int(self, value: int) -> list[int]:
        """Returns every worker's integer, by rank."""
        values = torch.zeros(self.size, dtype=torch.int64)
        values[self.rank] = value
        return self.all_reduce(values).tolist()

    def total(self, count: int) -> int:
        """Returns the sum of all workers' integers."""
        return sum(self.all_gather_int(count))

    def position(self, count: int) -> tuple[int, int]:
        """Returns where this worker's `count` items start in a list of all workers' by rank, and that list's length."""
        counts = self.all_gather_int(count)
        return sum(counts[: self.rank]), sum(counts)

    def pad_to_longest(self, items: Iterable[T], padding: T) -> Iterator[T]:
        """Yields `items`, and then `padding` while another worker has more, so that the loop may hold collectives."""
        for item in items:
            self.total(1)
            yield item
        while self.total(0):
            yield padding

    def all_gather(self, rows: Tensor) -> Tensor:
        """Returns the rows of all workers, concatenated by rank. Their numbers may differ."""
        if self.size == 1:
            return rows
        sizes = self.all_gather_int(len(rows))
        joined = rows.new_empty(sum(sizes), *rows.shape[1:])
        for rank, part in enumerate(joined.split(sizes)):
            if rank == self.rank:
                part.copy_(rows)
            self.broadcast(part, rank)
        return joined

    def all_gather_in_step(self, rows: Tensor) -> tuple[Tensor, slice]:
        """Like `all_gather`, but by one all-reduce, which a CUDA graph allows. It also returns where `rows` went."""
        first, total = self.position(len(rows))
        joined = rows.new_zeros(total, *rows.shape[1:])
        own_rows = slice(first, first + len(rows))
        joined[own_rows] = rows
        return self.all_reduce(joined), own_rows

    def all_to_all(self, rows: Tensor, send: list[int], receive: list[int]) -> Tensor:
        """Sends `send[r]` consecutive rows to each worker r, and returns the `receive[r]` rows from each."""
        if self.size == 1:
            return rows
        received = rows.new_empty(sum(receive), *rows.shape[1:])
        dist.all_to_all_single(received, rows.contiguous(), receive, send, group=self._group_for(rows))
        bytes_per_row = rows.shape[1:].numel() * rows.element_size()
        self.bytes_sent += (len(rows) - send[self.rank]) * bytes_per_row
        return received

    def swap(self, rows: Tensor, to: int, source: int, shape: tuple[int, ...]) -> Tensor:
        """Sends `rows` to the worker `to`, and returns the tensor of `shape` that the worker `source` sends here."""
        send = [0] * self.size
        send[to] = rows.numel()
        receive = [0] * self.size
        receive[source] = torch.Size(shape).numel()
        return self.all_to_all(rows.flatten(), send, receive).view(shape)


ALONE = ProcessGroup("alone")
