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
    if torch.version.hip:  # AMD's architectures have other names
        return None
    architectures = torch.cuda.get_arch_list()
    for gpu in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(gpu)
        if not any(_runs_on(architecture, 10 * major + minor) for architecture in architectures):
            return (
                f"has no kernels for the {torch.cuda.get_device_name(gpu)} (sm_{major}{minor}), only for "
                f"{', '.join(architectures)}: install a build that has, such as one for an older CUDA if the GPU is old"
            )
    return None


def _runs_on(architecture: str, capability: int) -> bool:
    """Returns whether code for `architecture` runs on a GPU.

    sm_80 serves its own generation, and compute_80 all later ones.
    """
    kind, _, version = architecture.partition("_")
    built_for = int(version.rstrip("af"))
    same_generation = built_for // 10 == capability // 10
    return built_for <= capability and (kind == "compute" or same_generation)


def require_gpu() -> None:
    """Refuses a machine whose GPUs this torch cannot use."""
    obstacle = gpu_obstacle()
    if obstacle:
        raise InputError(f"torch {torch.__version__} on {socket.gethostname()} {obstacle}. Or use --device cpu.")


def choose_device(wanted: str) -> torch.device:
    """Resolves --device. auto takes this process's GPU if it has a usable one."""
    if wanted == "cuda":
        require_gpu()
        return torch.device("cuda", torch.cuda.current_device())
    if wanted == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    obstacle = gpu_obstacle()
    if obstacle:
        log.warning("This runs on the CPU, because torch %s.", obstacle)
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def has_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def autocast(device: torch.device, enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """Returns a context for mixed precision in bfloat16.

    Its cache of cast weights is off: it would go stale in a CUDA graph.
    """
    if not enabled:
        return contextlib.nullcontext()
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


def to_device(rows: Tensor, device: torch.device) -> Tensor:
    """Queues a copy to a GPU on the current stream, through pinned memory, and does not wait for it."""
    if rows.is_cpu and device.type == "cuda":
        return rows.pin_memory().to(device, non_blocking=True)
    return rows


def to_host_later(rows: Tensor) -> Callable[[], Tensor]:
    """Returns a function, for any thread, that copies `rows` to the host on a side stream while the GPU computes on."""
    if rows.is_cpu:
        return lambda: rows
    computed = torch.cuda.current_stream(rows.device).record_event()

    def copy() -> Tensor:
        torch.cuda.set_device(rows.device)  # a new thread starts on GPU 0, which may be another worker's
        stream = torch.cuda.Stream(rows.device)
        with torch.cuda.stream(stream):
            stream.wait_event(computed)
            return torch.empty(rows.shape, dtype=rows.dtype, pin_memory=True).copy_(rows)

    return copy
