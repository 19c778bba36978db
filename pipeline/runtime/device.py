"""Choosing a device, mixed precision, and copying tensors between the host and a GPU."""

import contextlib
import socket
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from partitioning.io import InputError, log


def gpu_obstacle() -> str | None:
    """Returns why this torch cannot use this machine's GPUs, with the fix, or None if it can."""
    if not torch.cuda.is_available():
        if torch.version.cuda:
            return "finds no GPU: check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
        return "is a CPU build and finds no GPU: install a CUDA build, as https://pytorch.org/get-started shows"
    built = torch.cuda.get_arch_list()
    for number in range(0 if torch.version.hip else torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(number)
        if not any(_runs_on(architecture, 10 * major + minor) for architecture in built):
            return (
                f"has no kernels for the {torch.cuda.get_device_name(number)} (sm_{major}{minor}), only for "
                f"{', '.join(built)}: install a build that has, such as one for an older CUDA if the GPU is old"
            )
    return None


def _runs_on(architecture: str, capability: int) -> bool:
    """Returns whether code for `architecture` runs on a GPU.

    sm_80 serves its own generation, and compute_80 all later ones.
    """
    kind, _, version = architecture.partition("_")
    number = int(version.rstrip("af"))
    return number <= capability and (kind == "compute" or number // 10 == capability // 10)


def require_gpu() -> None:
    """Refuses a machine whose GPUs this torch cannot use."""
    if obstacle := gpu_obstacle():
        raise InputError(f"torch {torch.__version__} on {socket.gethostname()} {obstacle}. Or use --device cpu.")


def choose_device(wanted: str) -> torch.device:
    """Resolves --device. auto takes this process's GPU if it has a usable one."""
    if wanted == "cuda":
        require_gpu()
    elif wanted == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    elif obstacle := gpu_obstacle():
        log.warning("This runs on the CPU, because torch %s.", obstacle)
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def has_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def autocast(device: torch.device, enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """Returns a context for mixed precision in bfloat16.

    Its cache of cast weights is off: it would go stale in a CUDA graph.
    """
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False) if enabled else contextlib.nullcontext()


def to_device(rows: Tensor, device: torch.device) -> Tensor:
    """Queues a copy to a GPU on the current stream, through pinned memory, and does not wait for it."""
    return rows.pin_memory().to(device, non_blocking=True) if rows.is_cpu and device.type == "cuda" else rows


def to_host_later(rows: Tensor) -> Callable[[], Tensor]:
    """Returns a function, for any thread, that copies `rows` to the host on a side stream while the GPU computes on."""
    if rows.is_cpu:
        return lambda: rows
    computed = torch.cuda.current_stream(rows.device).record_event()

    def copy() -> Tensor:
        torch.cuda.set_device(rows.device)  # a new thread starts on GPU 0, which may be another worker's
        with torch.cuda.stream(stream := torch.cuda.Stream(rows.device)):
            stream.wait_event(computed)
            return torch.empty(rows.shape, dtype=rows.dtype, pin_memory=True).copy_(rows)

    return copy
