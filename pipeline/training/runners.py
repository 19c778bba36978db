"""Runners load a mini-batch and compute on it: in turn, or a batch ahead, or on a GPU in a CUDA graph.

A GPU's work is queued, and the host does not wait for it. So a batch that is loaded on a side stream is loaded while
the one before it still computes, even if loading has to wait for that side stream.
"""

import contextlib
import dataclasses
import functools
import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from partitioning.io import SagepipeError, log
from pipeline.nn.model import Model
from pipeline.runtime.process_group import ProcessGroup
from pipeline.sampling.batches import LocalBatch
from pipeline.sampling.loader import MiniBatch, NeighborLoader, SampledBatch
from pipeline.stores import Store
from pipeline.stores.replicated import ReplicatedStore
from pipeline.tasks.task import Task

T = TypeVar("T")
Runner = Callable[[LocalBatch, Sequence[LocalBatch]], T]
"""Computes on a batch. The second argument has the batches of the next two calls, or of as many as there will be."""
_MOST_UNROLLED_BYTES = 1 << 30
_WARM_UPS = 3


def can_capture(model: Model, task: Task, store: Store, num_seeds: int) -> bool:
    """Returns whether steps of `num_seeds` on each worker can be CUDA graphs. On a GPU, it logs why not."""
    if store.device.type != "cuda":
        return False
    loader, rows = model.layers.loader(store), num_seeds
    for depth in range(1, len(model.layers)):
        rows *= 1 + max(
            sum(of[depth] for each, of in loader.fanouts.items() if each[2] == name) for name in store.books
        )
    needs = {
        "--id-embeddings off": not model.id_tables,
        "a relation that is followed both ways": task.capturable,
        "--aggregator mean or gcn": loader.averages_outer_hop,
        "edges without categories": not any(
            len(each.words) for each in (model.edges.of_type.values() if model.edges else ())
        ),
        "--store replicated": isinstance(store, ReplicatedStore),
        "a smaller batch or fanouts": 4 * rows * model.widest_row <= _MOST_UNROLLED_BYTES,
    }
    if lacking := [need for need, met in needs.items() if not met]:
        log.info("The step runs without a CUDA graph, which would need %s.", " and ".join(lacking))
    else:
        log.info("The step is replayed as a CUDA graph.")
    return not lacking


def make_runner(
    loader: NeighborLoader,
    compute: Callable[[MiniBatch], T],
    group: ProcessGroup,
    batch_size: int | None,
    state: Iterable[Tensor] = (),
) -> Runner[T]:
    """Returns a function from this worker's seeds to `compute` of their mini-batch.

    The device must have finished writing the seeds. With a `batch_size`, `compute` is captured for batches of up to
    that size. Its result then has rows for the padding too, and lasts only until the next call. `state` are the tensors
    that it changes.
    """
    if batch_size:
        return CudaGraphRunner(replace(loader, padded_size=-(-batch_size // group.size)), compute, list(state))
    if loader.store.device.type == "cuda":
        return SideStreamRunner(loader, compute)
    if loader.store.partitioned and group.size > 1:
        return ThreadRunner(loader, compute)
    return lambda batch, _following: compute(loader.load(batch))  # loading would only take cores from computing


class ThreadRunner(Generic[T]):
    """While a batch computes, threads fetch the next one's features and sample the one after, to hide the network."""

    def __init__(self, loader: NeighborLoader, compute: Callable[[MiniBatch], T]) -> None:
        self._loader, self._compute, self._threads = loader, compute, ThreadPoolExecutor(2)
        self._loaded: MiniBatch | None = None
        self._sampled: SampledBatch | None = None

    def __call__(self, batch: LocalBatch, following: Sequence[LocalBatch]) -> T:
        loaded, fetching, sampling = self._loaded or self._loader.load(batch), None, None
        if following:
            fetching = self._threads.submit(self._loader.fetch_features, self._sampled or self._sample(following[0]))
        if following[1:]:
            sampling = self._threads.submit(self._sample, following[1])
        result = self._compute(loaded)
        self._loaded, self._sampled = fetching.result() if fetching else None, sampling.result() if sampling else None
        return result

    def _sample(self, batch: LocalBatch) -> SampledBatch:
        return self._loader.sample(self._loader.take_seeds(batch))


def _side_stream() -> torch.cuda.Stream:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())  # where the store was built
    return stream


class SideStreamRunner(Generic[T]):
    """Loads each batch on a side stream, while the GPU still computes the one before."""

    def __init__(self, loader: NeighborLoader, compute: Callable[[MiniBatch], T]) -> None:
        self._loader, self._compute = loader, compute
        self._side, self._computed = _side_stream(), torch.cuda.Event()
        self._computing: MiniBatch | None = None

    def __call__(self, local: LocalBatch, _following: Sequence[LocalBatch]) -> T:
        with torch.cuda.stream(self._side):
            batch = self._loader.load(local)
        torch.cuda.current_stream().wait_stream(self._side)
        # The batch before goes back to the side stream's allocator now, which may reuse it only once it has been read.
        self._side.wait_event(self._computed)
        self._computing = batch
        result = self._compute(batch)
        self._computed.record()
        return result


class CudaGraphRunner(Generic[T]):
    """Replays `compute` as a CUDA graph, together with every stage of the loader that does not need the host.

    The other stages run ahead on a side stream, and their results are copied into the graph's fixed input buffers.
    """

    def __init__(self, loader: NeighborLoader, compute: Callable[[MiniBatch], T], state: list[Tensor]) -> None:
        stages: list[Callable[[Any], Any]] = [loader.sample, loader.fetch_features, compute]
        features_on_host = any(table.rows.is_cpu for table in loader.store.features.values())
        ahead = 2 if features_on_host else 0 if all(each.capturable for each in loader.store.samplers.values()) else 1
        self._take_seeds, self._ahead, self._inside = loader.take_seeds, stages[:ahead], stages[ahead:]
        self._state = state
        self._side, self._computed = _side_stream(), torch.cuda.Event()
        self._buffers: list[Tensor] = []
        self._recording: CudaGraphRecording[T] | None = None

    def __call__(self, local: LocalBatch, _following: Sequence[LocalBatch]) -> T:
        with torch.cuda.stream(self._side):
            inputs = _run_stages(self._ahead, self._take_seeds(local))  # padding copies, so no buffer is the caller's
            if self._recording is None:
                self._buffers = list(_tensors(inputs))
            else:
                self._side.wait_event(self._computed)
                for buffer, tensor in zip(self._buffers, _tensors(inputs), strict=True):
                    buffer.copy_(tensor)
        torch.cuda.current_stream().wait_stream(self._side)
        if self._recording is None:
            self._recording = CudaGraphRecording(functools.partial(_run_stages, self._inside, inputs), self._state)
        result = self._recording.replay()
        self._computed.record()
        return result


def _run_stages(stages: list[Callable[[Any], Any]], value: Any) -> Any:
    for stage in stages:
        value = stage(value)
    return value


def _tensors(value: Any) -> Iterator[Tensor]:
    """Yields the tensors inside nested dataclasses, lists and dicts, in a fixed order."""
    if isinstance(value, Tensor):
        yield value
    value = vars(value) if dataclasses.is_dataclass(value) else value
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _tensors(part)


class CudaGraphRecording(Generic[T]):
    """A function's CUDA graphs, with its all-reduces between them, so that NCCL is never captured."""

    def __init__(self, function: Callable[[], T], state: list[Tensor]) -> None:
        """Warms `function` up and captures it. A collective.

        It must have fixed shapes, and never wait for the host. The tensors in `state`, which it changes, are put back.
        """
        self._pieces: list[Callable[[], object]] = []
        main, side, before = torch.cuda.current_stream(), torch.cuda.Stream(), [tensor.clone() for tensor in state]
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
        pool, capturing = torch.cuda.graph_pool_handle(), contextlib.ExitStack()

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
            causes = "; before that: ".join(str(each).strip() for each in (error, error.__context__) if each)
            raise SagepipeError(
                f"The step could not be captured in a CUDA graph. Run again with --no-cuda-graph. torch said: {causes}"
            ) from error
        finally:
            ProcessGroup.defer = None
