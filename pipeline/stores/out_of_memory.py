"""Says what to change when a worker runs out of memory."""

import contextlib
import re
from collections.abc import Iterator

import torch

from partitioning.io import InputError
from partitioning.io.errors import UnfitSettingsError
from pipeline.config.sizing import Workload
from pipeline.stores.worker import Worker


@contextlib.contextmanager
def explaining_out_of_memory(worker: Worker, advice: str) -> Iterator[None]:
    """Turns running out of GPU or host memory into an error that says what to change. `advice` names the flags."""
    try:
        yield
    except torch.cuda.OutOfMemoryError as error:
        workload = Workload.of(worker.graph)
        edges_gb = workload.bytes_per_edge * workload.edges / 1e9
        features_gb = 4 * workload.nodes * workload.in_feats / 1e9
        opening = "Please" if worker.settings.placement == "host" else "Use --placement host, or"
        torch_message = str(error).split(" If reserved")[0]  # without its advice on the allocator
        raise UnfitSettingsError(
            f"The GPU ran out of memory. The graph's edges take {edges_gb:.2f} GB and its features {features_gb:.2f} "
            f"GB in float32. {opening} {advice}. torch said: {torch_message}"
        ) from None
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("can't allocate memory|std::bad_alloc", str(error)):
            raise
        raise InputError(f"This machine has too little memory for these settings. Please {advice}.") from error
