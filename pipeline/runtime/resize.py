"""Lets a job stop at a checkpoint, so that it loses no work when its workers are replaced by a larger group."""

import contextlib
import threading
from collections.abc import Iterator

wanted = threading.Event()  # the launcher sets it, on every worker
stopped = threading.Event()  # the launcher waits for it, on the first worker
stopped.set()


@contextlib.contextmanager
def working() -> Iterator[None]:
    """Encloses a job on a worker. One that finishes before its next checkpoint has stopped too."""
    stopped.clear()
    try:
        yield
    finally:
        stopped.set()


def stop_here() -> None:
    """Says that all work so far is saved, and waits for the launcher to end this process."""
    stopped.set()
    threading.Event().wait()
