"""How batches get to a computation: in turn on a CPU, and on a GPU a batch ahead, into a CUDA graph where it can be.

A GPU's work is queued, and the host does not wait for it. So a batch that is loaded on a stream of its own is loaded
while the one before still computes, even if loading has to wait for that stream.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from partitioning.progress import log
from pipeline.group import Group
from pipeline.model.sage import Sage
from pipeline.stores.replicated import ReplicatedStore
from pipeline.stores.store import Store
from pipeline.training.cuda_graph import Recording
from pipeline.training.loader import Loaded, Loader

T = TypeVar("T")
_MOST_UNROLLED_BYTES = 1 << 30


def can_capture(network: Sage, store: Store, seeds: int) -> bool:
    """Whether steps of `seeds` on each worker can be CUDA graphs. On a GPU, the log says why not."""
    if store.device.type != "cuda":
        return False
    recipe = network.recipe(store.max_degree)
    rows = seeds * math.prod(1 + fanout for fanout in recipe.fanouts[1:])
    needs = {
        "--aggregator mean or gcn": recipe.means_suffice,
        "--store replicated": isinstance(store, ReplicatedStore),
        "a smaller batch or fanouts": 4 * rows * max(store.table.rows.shape[1], network.dim) <= _MOST_UNROLLED_BYTES,
    }
    if lacking := [need for need, met in needs.items() if not met]:
        log.info("The step runs without a CUDA graph, which would need %s.", " and ".join(lacking))
    else:
        log.info("The step is replayed as a CUDA graph.")
    return not lacking


def make_runner(
    loader: Loader, compute: Callable[[Loaded], T], group: Group, batch_size: int | None, state: Iterable[Tensor] = ()
) -> Callable[[Tensor, int], T]:
    """A function from a global batch, which the device has finished writing, and its key to `compute`'s result.

    With `batch_size`, `compute` is captured for batches of up to that size. Its result then has rows for the padding
    too, and lasts only until the next call. `state` are the tensors that it changes.
    """
    if batch_size:
        return Captured(loader.with_fixed_shapes(-(-batch_size // group.size)), compute, group, list(state))
    if loader.store.device.type == "cuda":
        return Prefetched(loader, compute)
    return lambda batch, key: compute(loader.load(batch, key))


def _side_stream() -> torch.cuda.Stream:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())  # where the store was built
    return stream


class Prefetched(Generic[T]):
    def __init__(self, loader: Loader, compute: Callable[[Loaded], T]) -> None:
        self._loader, self._compute = loader, compute
        self._side, self._computed = _side_stream(), torch.cuda.Event()
        self._computing: Loaded | None = None

    def __call__(self, batch: Tensor, key: int) -> T:
        with torch.cuda.stream(self._side):
            loaded = self._loader.load(batch, key)
        torch.cuda.current_stream().wait_stream(self._side)
        # The batch before goes back to the side stream's allocator now, which may reuse it only once it has been read.
        self._side.wait_event(self._computed)
        self._computing = loaded
        result = self._compute(loaded)
        self._computed.record()
        return result


class Captured(Generic[T]):
    """The loader's stages that need the host run ahead, into fixed buffers. The graph holds the rest, and `compute`."""

    def __init__(self, loader: Loader, compute: Callable[[Loaded], T], group: Group, state: list[Tensor]) -> None:
        store = loader.store
        assert isinstance(store, ReplicatedStore)
        stages: list[Callable[[Any], Any]] = [loader.sample, loader.read, compute]
        ahead = 2 if store.table.rows.is_cpu else 0 if store.sampler.capturable else 1
        self._share, self._ahead, self._inside = loader.share, stages[:ahead], stages[ahead:]
        self._group, self._state = group, state
        self._side, self._computed = _side_stream(), torch.cuda.Event()
        self._buffers: list[Tensor] = []
        self._recording: Recording[T] | None = None

    def __call__(self, batch: Tensor, key: int) -> T:
        with torch.cuda.stream(self._side):
            inputs = _through(self._ahead, self._share(batch.clone(), key))  # no buffer may be the caller's
            if self._recording is None:
                self._buffers = list(_tensors(inputs))
            else:
                self._side.wait_event(self._computed)
                for buffer, tensor in zip(self._buffers, _tensors(inputs), strict=True):
                    buffer.copy_(tensor)
        torch.cuda.current_stream().wait_stream(self._side)
        if self._recording is None:
            self._recording = Recording(functools.partial(_through, self._inside, inputs), self._group, self._state)
        result = self._recording.replay()
        self._computed.record()
        return result


def _through(stages: list[Callable[[Any], Any]], value: Any) -> Any:
    for stage in stages:
        value = stage(value)
    return value


def _tensors(value: Any) -> Iterator[Tensor]:
    """Those inside nested dataclasses and lists, in a fixed order."""
    if isinstance(value, Tensor):
        yield value
    for part in vars(value).values() if dataclasses.is_dataclass(value) else value if isinstance(value, list) else ():
        yield from _tensors(part)
