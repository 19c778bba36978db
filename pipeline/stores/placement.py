"""What lives on the GPU and what stays in host memory, and what to say when either is full after all."""

import contextlib
import re
from collections.abc import Iterator

import torch

from partitioning.errors import InputError, SagepipeError
from partitioning.progress import log
from pipeline.worker import Worker

HOST = torch.device("cpu")
_SHARE_FOR_GRAPH = 0.7  # of the free memory; the rest is for a batch, or for the chunks of a layer


def free_memory(device: torch.device) -> float:
    if device.type != "cuda":
        return torch.inf
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def fits(worker: Worker, what: str, size: int) -> bool:
    """A collective: whether `size` more bytes go on the device, which is the same answer for every worker."""
    wanted, free = worker.settings.placement, free_memory(worker.device)
    if wanted != "auto":
        return wanted == "device"
    if all(worker.group.objects(size <= _SHARE_FOR_GRAPH * free)):
        return True
    log.info("The %s (%.1f GB) stay in host memory: the GPU has %.1f GB free.", what, size / 1e9, free / 1e9)
    return False


@contextlib.contextmanager
def explaining_out_of_memory(worker: Worker, others: str) -> Iterator[None]:
    """`others` names the settings that would help, beside --placement."""
    try:
        yield
    except torch.cuda.OutOfMemoryError as error:
        graph, advice = worker.graph, "Use --placement host, or " if worker.settings.placement != "host" else "Please "
        raise SagepipeError(
            f"The GPU ran out of memory. The graph's edges take {(4 + 4 * graph.weighted) * graph.edges / 1e9:.2f} GB "
            f"and its features {4 * graph.nodes * graph.features / 1e9:.2f} GB in float32. {advice}{others}. "
            f"torch said: {str(error).split(' If reserved')[0]}"
        ) from None
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("can't allocate memory|std::bad_alloc", str(error)):
            raise
        raise InputError(f"This machine has too little memory for these settings. Please {others}.") from error
