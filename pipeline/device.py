"""Choosing a device, and moving rows to and from it. On a CPU, streams and events do nothing."""

import contextlib
import socket
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from partitioning.errors import InputError


def choose_device(wanted: str) -> torch.device:
    if wanted != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if wanted == "cuda":
        raise InputError(
            f"--device cuda: torch {torch.__version__} finds no GPU on {socket.gethostname()}. "
            "Run `sagepipe doctor` for the fix, or use --device cpu."
        )
    return torch.device("cpu")


def runtime(device: torch.device) -> Any:
    """The module that has the device's streams and events."""
    return torch.cuda if device.type == "cuda" else torch.cpu


def has_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def narrowed(device: torch.device, enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """Matrix products in bfloat16. Autocast's cache of narrowed weights would go stale in a CUDA graph."""
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False) if enabled else contextlib.nullcontext()


def to_device(rows: Tensor, device: torch.device) -> Tensor:
    """Queues the copy on the current stream, and does not wait for it."""
    return rows.pin_memory().to(device, non_blocking=True) if rows.is_cpu and device.type == "cuda" else rows


def to_host_later(rows: Tensor) -> Callable[[], Tensor]:
    """A function, for any thread, that copies `rows` on a stream of its own while the device computes on."""
    if rows.is_cpu:
        return lambda: rows
    computed = torch.cuda.current_stream(rows.device).record_event()

    def copy() -> Tensor:
        with torch.cuda.stream(stream := torch.cuda.Stream(rows.device)):
            stream.wait_event(computed)
            return torch.empty(rows.shape, dtype=rows.dtype, pin_memory=True).copy_(rows)

    return copy
