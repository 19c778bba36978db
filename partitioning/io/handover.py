"""What one stage of a command has in memory and the next would read back or compute again, kept if there is room.

Nothing depends on it: a stage that finds nothing here, as on another process, does the work. A key names a content, as
a file's digest does, and nobody may change a value.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from partitioning.io.machine import machine_memory

_SHARE_OF_MEMORY = 0.1
_lock = threading.RLock()
_values: dict[str, Any] = {}
_sizes: dict[str, int] = {}
_limit = 0  # in bytes


@contextlib.contextmanager
def keeping(memory_gb: float | None) -> Iterator[None]:
    """Keeps what is offered during the block, in up to a tenth of `memory_gb` or else of the machine's memory."""
    global _limit
    _limit = int(_SHARE_OF_MEMORY * (machine_memory() if memory_gb is None else memory_gb * 1e9))
    try:
        yield
    finally:
        _limit = 0
        clear()


def has_room(size: int) -> bool:
    with _lock:
        return sum(_sizes.values()) + size < _limit


def offer(key: str, value: Any, size: int) -> None:
    """Keeps a value of `size` bytes, if they fit."""
    with _lock:
        if has_room(size):
            _values[key] = value
            _sizes[key] = size


def get(key: str) -> Any:
    """Returns the value that was kept under `key`, or None."""
    return _values.get(key)


def take(key: str) -> Any:
    """Returns what `get` does, and frees its room."""
    with _lock:
        _sizes.pop(key, None)
        return _values.pop(key, None)


def clear() -> None:
    """Frees all values. A stage calls it once it has read its inputs."""
    with _lock:
        _values.clear()
        _sizes.clear()
