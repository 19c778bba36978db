"""Runners load a mini-batch and compute on it: in turn, or a batch ahead, or on a GPU in a CUDA graph.

A GPU's work is queued, and the host does not wait for it. So a batch that is loaded on a side stream is loaded while
the one before it still computes, even if loading has to wait for that side stream.
"""

import collections
import contextlib
import dataclasses
import functools
import gc
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from partitioning.formats.types import NodeType
from partitioning.io import SagepipeError, log
from pipeline.nn.model import Model
from pipeline.runtime.process_group import ProcessGroup
from pipeline.sampling.batches import Batches, LocalBatch
from pipeline.sampling.loader import NeighborLoader
from pipeline.sampling.minibatch import MiniBatch, SampledBatch, SeedBatch
from pipeline.stores import Store
from pipeline.stores.replicated import ReplicatedStore
from pipeline.tasks.task import Task

T = TypeVar("T")
Runner = Callable[[Batches | Sequence[LocalBatch], range], Iterator[T]]
"""Called with `batches` and `steps`, it yields the result on `batches[i]` for each i in `steps`. It may load ahead."""
_SAMPLED_TOGETHER = 32  # the most batches in one call of a sampler
_EDGES_SAMPLED_TOGETHER = 1 << 23
_MOST_UNROLLED_BYTES = 1 << 30
_WARM_UPS = 3


def can_capture(model: Model, task: Task, store: Store, num_seeds: int) -> bool:
    """Returns whether steps of `num_seeds` on each worker can be CUDA graphs. On a GPU, it logs why not."""
    if store.device.type != "cuda":
        return False
    loader = model.layers.loader(store)
    rows = num_seeds * _growth(loader, range(1, len(model.layers)))
    needs = {
        "id vectors that are all on one GPU": all(table.capturable for table in model.id_tables.values()),
        "a relation that is followed both ways": task.objective.capturable,
        "--aggregator mean or gcn": loader.averages_outer_hop,
        "edges without categories": not any(
            encoder.category_names for encoder in (model.edges.of_type.values() if model.edges else ())
        ),
        "--store replicated": isinstance(store, ReplicatedStore),
        "a smaller batch or fanouts": 4 * rows * model.widest_row <= _MOST_UNROLLED_BYTES,
    }
    lacking = [need for need, met in needs.items() if not met]
    if lacking:
        log.info("The step runs without a CUDA graph, which would need %s.", " and ".join(lacking))
    else:
        log.info("The step is replayed as a CUDA graph.")
    return not lacking


def _growth(loader: NeighborLoader, depths: range) -> int:
    """Returns the most nodes that one seed becomes through the hops of some layers."""
    growth = 1
    for depth in depths:
        edges_into = collections.Counter[NodeType]()
        for edge_type, fanouts in loader.fanouts.items():
            edges_into[edge_type[2]] += fanouts[depth]
        growth *= 1 + max(edges_into.values())
    return growth


def make_runner(
    loader: NeighborLoader,
    compute: Callable[[MiniBatch], T],
    group: ProcessGroup,
    *,
    capture_batch_size: int | None,
    state: Iterable[Tensor] = (),
) -> Runner[T]:
    """Returns a runner of `compute` on the mini-batches of this worker's seeds, which the device must have written.

    Args:
        loader: Makes the mini-batches.
        compute: A training step, or a forward pass.
        group: The workers that share a batch.
        capture_batch_size: If given, `compute` is captured in a CUDA graph, for global batches of up to this size. Its
            result then has rows for the padding too, and lasts only until the next one.
        state: The tensors that `compute` changes.
    """
    if capture_batch_size:
        padded_size = math.ceil(capture_batch_size / group.size)
        return CudaGraphRunner(replace(loader, padded_size=padded_size), compute, list(state))
    if loader.store.device.type == "cuda":
        return SideStreamRunner(loader, compute)
    if loader.store.partitioned and group.size > 1:
        return ThreadRunner(loader, compute)
    return SequentialRunner(loader, compute)


class SequentialRunner(Generic[T]):
    """Loads a batch, and then computes on it. On a CPU, loading ahead would only take cores from computing."""

    def __init__(self, loader: NeighborLoader, compute: Callable[[MiniBatch], T]) -> None:
        self._loader = loader
        self._compute = compute

    def __call__(self, batches: Batches | Sequence[LocalBatch], steps: range) -> Iterator[T]:
        for step in steps:
            yield self._compute(self._loader.load(batches[step]))


class ThreadRunner(Generic[T]):
    """While a batch computes, threads fetch the next one's features and sample the one after, to hide the network."""

    def __init__(self, loader: NeighborLoader, compute: Callable[[MiniBatch], T]) -> None:
        self._loader = loader
        self._compute = compute
        self._threads = ThreadPoolExecutor(2)

    def __call__(self, batches: Batches | Sequence[LocalBatch], steps: range) -> Iterator[T]:
        loaded: MiniBatch | None = None
        sampled: SampledBatch | None = None
        for step in steps:
            if loaded is None:
                loaded = self._loader.load(batches[step])
            fetching = None
            sampling = None
            if step + 1 in steps:
                if sampled is None:
                    sampled = self._sample(batches[step + 1])
                fetching = self._threads.submit(self._loader.fetch_features, sampled)
            if step + 2 in steps:
                sampling = self._threads.submit(self._sample, batches[step + 2])
            result = self._compute(loaded)
            loaded = fetching.result() if fetching else None
            sampled = sampling.result() if sampling else None
            yield result

    def _sample(self, batch: LocalBatch) -> SampledBatch:
        return self._loader.sample(self._loader.take_seeds(batch))


def _side_stream() -> torch.cuda.Stream:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())  # where the store was built
    return stream


class SideStreamRunner(Generic[T]):
    """Loads each batch on a side stream, while the GPU still computes the one before."""

    def __init__(self, loader: NeighborLoader, compute: Callable[[MiniBatch], T]) -> None:
        self._loader = loader
        self._compute = compute
        self._side = _side_stream()
        self._computed = torch.cuda.Event()
        self._computing: MiniBatch | None = None

    def __call__(self, batches: Batches | Sequence[LocalBatch], steps: range) -> Iterator[T]:
        for step in steps:
            with torch.cuda.stream(self._side):
                batch = self._loader.load(batches[step])
            torch.cuda.current_stream().wait_stream(self._side)
            # The batch before goes back to the side stream's allocator now, which may reuse it only once it was read.
            self._side.wait_event(self._computed)
            self._computing = batch
            result = self._compute(batch)
            self._computed.record()
            yield result


class CudaGraphRunner(Generic[T]):
    """Replays `compute` as a CUDA graph, together with every stage of the loader that does not need the host.

    The other stages run ahead on a side stream, and their results are copied into the graph's fixed input buffers.
    """

    def __init__(self, loader: NeighborLoader, compute: Callable[[MiniBatch], T], state: list[Tensor]) -> None:
        self._loader = loader
        self._compute = compute
        self._state = state
        samplers = loader.store.samplers.values()
        self._fetches_ahead = any(table.rows.device != table.device for table in loader.store.features.values())
        self._samples_ahead = self._fetches_ahead or not all(sampler.capturable for sampler in samplers)
        self._together = 1
        if all(sampler.draws_afresh for sampler in samplers):  # DGL's, which waits for the host in every call
            edges = loader.padded_size * _growth(loader, range(loader.num_layers))
            self._together = min(max(_EDGES_SAMPLED_TOGETHER // edges, 1), _SAMPLED_TOGETHER)
        self._side = _side_stream()
        self._computed = torch.cuda.Event()
        self._buffers: list[Tensor] = []
        self._recording: CudaGraphRecording[T] | None = None

    def __call__(self, batches: Batches | Sequence[LocalBatch], steps: range) -> Iterator[T]:
        if not self._samples_ahead:  # then a step is a few copies and the replay, all on one stream
            for step in steps:
                seeds = self._loader.take_seeds(batches[step])
                self._into_buffers(seeds)
                yield self._replay(seeds)
            return
        loading = self._load_ahead(batches, steps)
        for _ in steps:
            with torch.cuda.stream(self._side):
                inputs = next(loading)
                self._side.wait_event(self._computed)
                self._into_buffers(inputs)
            torch.cuda.current_stream().wait_stream(self._side)
            result = self._replay(inputs)
            self._computed.record()
            yield result

    def _load_ahead(self, batches: Batches | Sequence[LocalBatch], steps: range) -> Iterator[SampledBatch]:
        """Samples groups of batches that are counted from step 0, so that a resumed run takes the same samples."""
        loader = self._loader
        for first in range(steps.start - steps.start % self._together, steps.stop, self._together):
            group = range(first, min(first + self._together, steps.stop))
            sampled = loader.sample_together([loader.take_seeds(batches[step]) for step in group])
            for batch in sampled[max(steps.start - first, 0) :]:
                yield loader.fetch_features(batch) if self._fetches_ahead else batch

    def _into_buffers(self, inputs: SeedBatch) -> None:
        """The first batch's tensors become the buffers. Padding has copied its seeds, so none is the caller's."""
        if self._recording is None:
            self._buffers = list(_tensors(inputs))
            return
        by_type: dict[torch.dtype, dict[Tensor, Tensor]] = collections.defaultdict(dict)
        for buffer, tensor in zip(self._buffers, _tensors(inputs), strict=True):
            by_type[buffer.dtype][buffer] = tensor
        for copies in by_type.values():  # one launch for all tensors of a type
            torch._foreach_copy_(list(copies), list(copies.values()))

    def _replay(self, inputs: SeedBatch) -> T:
        if self._recording is None:
            self._recording = CudaGraphRecording(functools.partial(self._remaining_stages, inputs), self._state)
        return self._recording.replay()

    def _remaining_stages(self, batch: SeedBatch) -> T:
        if not isinstance(batch, SampledBatch):
            batch = self._loader.sample(batch)
        if not isinstance(batch, MiniBatch):
            batch = self._loader.fetch_features(batch)
        return self._compute(batch)


def _tensors(value: Any) -> Iterator[Tensor]:
    """Yields the tensors inside nested dataclasses, lists and dicts, in a fixed order."""
    if isinstance(value, Tensor):
        yield value
    elif dataclasses.is_dataclass(value):
        yield from _tensors(vars(value))
    elif isinstance(value, dict):
        yield from _tensors(list(value.values()))
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _tensors(part)


class CudaGraphRecording(Generic[T]):
    """A function's CUDA graphs, with its all-reduces between them, so that NCCL is never captured."""

    def __init__(self, function: Callable[[], T], state: list[Tensor]) -> None:
        """Warms `function` up and captures it. A collective.

        It must have fixed shapes, and never wait for the host. The tensors in `state`, which it changes, are put back.
        """
        self._pieces: list[Callable[[], object]] = []
        main = torch.cuda.current_stream()
        side = torch.cuda.Stream()
        before = [tensor.clone() for tensor in state]
        side.wait_stream(main)
        with torch.cuda.stream(side):  # which also brings the main stream back if the capture fails
            for _ in range(_WARM_UPS):  # Triton compiles and cuBLAS sets itself up, as neither may while captured
                function()
            self._result = self._record(function, side)
        main.wait_stream(side)
        for tensor, values in zip(state, before, strict=True):
            tensor.copy_(values)

    def replay(self) -> T:
        """Runs the function again. It returns the same tensors each time, with new values."""
        for piece in self._pieces:
            piece()
        return self._result

    def _record(self, function: Callable[[], T], stream: torch.cuda.Stream) -> T:
        pool = torch.cuda.graph_pool_handle()
        capturing = contextlib.ExitStack()

        def begin() -> None:
            graph = torch.cuda.CUDAGraph()
            capturing.enter_context(torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"))
            self._pieces.append(graph.replay)

        def interrupt(collective: Callable[[], object]) -> None:
            capturing.close()
            self._pieces.append(collective)
            begin()

        gc.collect()  # freeing an earlier run's graph during the capture would break it
        ProcessGroup.defer = interrupt
        try:
            with capturing:
                begin()
                return function()
        except torch.cuda.OutOfMemoryError:
            raise
        except RuntimeError as error:
            # On torch 2.4, a failed capture leaves the allocator and the random generator capturing: no going on.
            causes = "; before that: ".join(str(cause).strip() for cause in (error, error.__context__) if cause)
            raise SagepipeError(
                f"The step could not be captured in a CUDA graph. Run again with --no-cuda-graph. torch said: {causes}"
            ) from error
        finally:
            ProcessGroup.defer = None
