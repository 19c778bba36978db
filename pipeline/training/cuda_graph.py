"""Records a function's kernels once, so that they can all be launched again in one call, on the same memory."""

import contextlib
import gc
from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

from partitioning.errors import SagepipeError
from pipeline.group import Group

T = TypeVar("T")
_WARM_UPS = 3


class Recording(Generic[T]):
    """CUDA graphs with the all-reduces between them, so that NCCL is never captured. Making one is a collective."""

    def __init__(self, function: Callable[[], T], group: Group, state: list[Tensor]) -> None:
        """`function` must have fixed shapes and never wait for the host. `state` is left as it was."""
        self._pieces: list[Callable[[], object]] = []
        main, side, before = torch.cuda.current_stream(), torch.cuda.Stream(), [tensor.clone() for tensor in state]
        side.wait_stream(main)
        with torch.cuda.stream(side):  # which also brings the main stream back if the capture fails
            for _ in range(_WARM_UPS):  # Triton compiles and cuBLAS sets itself up, as neither may while captured
                function()
            self._result = self._record(function, group, side)
        main.wait_stream(side)
        for tensor, values in zip(state, before, strict=True):
            tensor.copy_(values)

    def replay(self) -> T:
        """Returns the same tensors each time, with new values."""
        for piece in self._pieces:
            piece()
        return self._result

    def _record(self, function: Callable[[], T], group: Group, stream: torch.cuda.Stream) -> T:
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
        group.defer = interrupt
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
            group.defer = None
