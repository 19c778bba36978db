"""Lets a job stop at a checkpoint, so that it loses no work when its workers are replaced by a larger group."""

import threading

wanted = threading.Event()  # the launcher sets it, on every worker
stopped = threading.Event()  # the launcher waits for it, on the first worker


def stop_here() -> None:
    """Says that all work so far is saved, and waits for the launcher to end this process."""
    stopped.set()
    threading.Event().wait()
