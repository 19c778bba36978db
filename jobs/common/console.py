"""Shows the log on standard error: progress bars on a terminal, and plain lines anywhere else."""

import contextlib
import logging
import re
import sys
import time
from collections.abc import Iterator
from typing import Any

from partitioning.io import log

_SECONDS_BETWEEN_LINES = 10
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str, kept: str = "\n\t") -> str:
    """Spells out control characters, so that an id or a name in `text` cannot send commands to a terminal."""
    return _CONTROLS.sub(lambda found: found[0] if found[0] in kept else ascii(found[0])[1:-1], text)


def _text(record: logging.LogRecord) -> str:
    if hasattr(record, "verbatim"):  # another process of ours wrote it
        return record.getMessage()
    return ("Warning: " if record.levelno >= logging.WARNING else "") + printable(record.getMessage())


class Lines(logging.Handler):
    """Logs plain lines, for a file or a pipe. Progress gets a line only when nothing else has been said for a while."""

    def __init__(self) -> None:
        super().__init__()
        self._spoke_at = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        if not hasattr(record, "progress") or time.monotonic() - self._spoke_at > _SECONDS_BETWEEN_LINES:
            self._spoke_at = time.monotonic()
            stamp = "" if hasattr(record, "verbatim") else time.strftime("%H:%M:%S ")
            print(stamp + _text(record), file=sys.stderr, flush=True)


class Bars(logging.Handler):
    """Logs to a terminal, with a progress bar for each stage."""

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
        self._tasks: dict[str, Any] = {}
        self._bars.start()

    def emit(self, record: logging.LogRecord) -> None:
        if not hasattr(record, "progress"):
            self._bars.console.print(_text(record), style="yellow" if record.levelno >= logging.WARNING else None)
            return
        stage, done, total = record.progress
        if stage not in self._tasks:
            self._tasks[stage] = self._bars.add_task(stage, total=total)
        self._bars.update(self._tasks[stage], completed=done)
        if done == total:
            self._bars.remove_task(self._tasks.pop(stage))

    def close(self) -> None:
        self._bars.stop()
        super().close()


@contextlib.contextmanager
def console(quiet: bool) -> Iterator[None]:
    """Shows the log while the block runs, unless the caller has given the `sagepipe` logger a handler of its own."""
    if log.handlers:
        yield
        return
    handler, before = Bars() if sys.stderr.isatty() else Lines(), (log.level, log.propagate)
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    handler.setLevel(logging.WARNING if quiet else logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.close()
        log.setLevel(before[0])
        log.propagate = before[1]


def in_words(value: Any) -> str:
    """Formats a JSON value compactly, with rounded numbers and long lists cut short."""
    if isinstance(value, dict):
        return ", ".join(f"{key} {in_words(item)}" for key, item in value.items()) or "none"
    if isinstance(value, list):
        more = [f"and {len(value) - 20:,} more"] if len(value) > 20 else []
        return ", ".join([*map(in_words, value[:20]), *more]) or "none"
    if isinstance(value, float):
        return f"{value:.4g}"
    return "none" if value is None else f"{value:,}" if type(value) is int else str(value)
