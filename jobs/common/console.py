"""Shows the log and the progress on standard error: with bars on a terminal, and as plain lines anywhere else."""

import contextlib
import logging
import re
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from partitioning.io import log
from partitioning.io.events import listening
from partitioning.io.progress import Progress

_SECONDS_BETWEEN_LINES = 10
_MOST_ITEMS_SHOWN = 20
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str, kept: str = "\n\t") -> str:
    """Spells out control characters, so that an id or a name in `text` cannot send commands to a terminal."""
    return _CONTROLS.sub(lambda found: found[0] if found[0] in kept else ascii(found[0])[1:-1], text)


def in_words(value: Any) -> str:
    """Formats a JSON value compactly, with rounded numbers and long lists cut short."""
    if isinstance(value, dict):
        return ", ".join(f"{key} {in_words(item)}" for key, item in value.items()) or "none"
    if isinstance(value, list):
        words = [in_words(item) for item in value[:_MOST_ITEMS_SHOWN]]
        if len(value) > _MOST_ITEMS_SHOWN:
            words.append(f"and {len(value) - _MOST_ITEMS_SHOWN:,} more")
        return ", ".join(words) or "none"
    if isinstance(value, float):
        return f"{value:.4g}"
    if type(value) is int:
        return f"{value:,}"
    return "none" if value is None else str(value)


@contextlib.contextmanager
def console(quiet: bool) -> Iterator[None]:
    """Shows the log and the progress while the block runs. With `quiet`, it shows only warnings.

    A caller that has given the `sagepipe` logger a handler of its own gets both through that.
    """
    if log.handlers:
        with _progress_in_the_log():
            yield
    elif sys.stderr.isatty():
        bars = _Bars()
        with _logging_to(bars, quiet), contextlib.nullcontext() if quiet else listening(Progress, bars.show):
            yield
    else:
        with _logging_to(_Lines(), quiet), _progress_in_the_log():
            yield


@contextlib.contextmanager
def _logging_to(handler: logging.Handler, quiet: bool) -> Iterator[None]:
    level = log.level
    propagate = log.propagate
    handler.setLevel(logging.WARNING if quiet else logging.INFO)
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.close()
        log.setLevel(level)
        log.propagate = propagate


@contextlib.contextmanager
def _progress_in_the_log() -> Iterator[None]:
    """Logs the progress whenever nothing else has been logged for a while."""
    logged_at = time.monotonic()

    def note_record(_record: logging.LogRecord) -> bool:
        nonlocal logged_at
        logged_at = time.monotonic()
        return True

    def show(progress: Progress) -> None:
        if time.monotonic() - logged_at > _SECONDS_BETWEEN_LINES:
            log.info("%s", progress)

    log.addFilter(note_record)
    try:
        with listening(Progress, show):
            yield
    finally:
        log.removeFilter(note_record)


def _text(record: logging.LogRecord) -> str:
    if hasattr(record, "verbatim"):  # another process of ours has formatted it
        return record.getMessage()
    text = printable(record.getMessage())
    return f"Warning: {text}" if record.levelno >= logging.WARNING else text


class _Lines(logging.Handler):
    """Logs plain lines, for a file or a pipe."""

    def emit(self, record: logging.LogRecord) -> None:
        stamp = "" if hasattr(record, "verbatim") else time.strftime("%H:%M:%S ")
        print(stamp + _text(record), file=sys.stderr, flush=True)


class _Bars(logging.Handler):
    """Logs to a terminal, above a progress bar for each stage."""

    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        super().__init__()
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True),
            transient=True,
            redirect_stdout=False,
        )
        self._tasks: dict[str, Any] = {}  # rich's id of each stage's bar
        self._tasks_lock = threading.Lock()
        self._bars.start()

    def emit(self, record: logging.LogRecord) -> None:
        self._bars.console.print(_text(record), style="yellow" if record.levelno >= logging.WARNING else None)

    def show(self, progress: Progress) -> None:
        with self._tasks_lock:
            if progress.stage not in self._tasks:
                self._tasks[progress.stage] = self._bars.add_task(progress.stage, total=progress.total)
            self._bars.update(self._tasks[progress.stage], completed=progress.done)
            if progress.done == progress.total:
                self._bars.remove_task(self._tasks.pop(progress.stage))

    def close(self) -> None:
        self._bars.stop()
        super().close()
