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
_lock = threading.Lock()
_values: dict[str, Any] = {}
_limit = _used = 0  # in bytes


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
    return _used + size < _limit


def offer(key: str, value: Any, size: int) -> None:
    """Keeps a value of `size` bytes, if they fit."""
    global _used
    with _lock:
        if has_room(size):
            _values[key] = value
            _used += size


def get(key: str | None) -> Any:
    """Returns the value that was kept under `key`, or None."""
    return _values.get(key) if key else None


def clear() -> None:
    """Frees all values. A stage calls it once it has read its inputs."""
    global _used
    with _lock:
        _values.clear()
        _used = 0
