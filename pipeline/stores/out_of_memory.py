"""Says what to change when a worker runs out of memory."""

import contextlib
import re
from collections.abc import Iterator

import torch

from partitioning.io import InputError, SagepipeError
from pipeline.config.sizing import Workload
from pipeline.stores.worker import Worker


@contextlib.contextmanager
def explaining_out_of_memory(worker: Worker, advice: str) -> Iterator[None]:
    """Turns running out of GPU or host memory into an error that says what to change. `advice` names the flags."""
    try:
        yield
    except torch.cuda.OutOfMemoryError as error:
        size = Workload.of(worker.graph)
        first = "Use --placement host, or" if worker.settings.placement != "host" else "Please"
        raise SagepipeError(
            f"The GPU ran out of memory. The graph's edges take {size.bytes_per_edge * size.edges / 1e9:.2f} "
            f"GB and its features {4 * size.nodes * size.in_feats / 1e9:.2f} GB in float32. {first} "
            f"{advice}. torch said: {str(error).split(' If reserved')[0]}"
        ) from None
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("can't allocate memory|std::bad_alloc", str(error)):
            raise
        raise InputError(f"This machine has too little memory for these settings. Please {advice}.") from error
