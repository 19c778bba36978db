"""How working code says what it is doing: sentences go to the log, and counts are `Progress` events."""

import contextlib
import contextvars
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from partitioning.io.events import Event, emit
from partitioning.io.redaction import redacted

T = TypeVar("T")

log = logging.getLogger("sagepipe")
_SECONDS_BETWEEN_EVENTS = 0.25
_is_muted = contextvars.ContextVar("is muted", default=False)


def _redact(record: logging.LogRecord) -> bool:
    """Hides the secrets in a record before any handler, be it the user's, sees it."""
    record.msg = redacted(record.getMessage())
    record.args = ()
    return True


log.addFilter(lambda _record: not _is_muted.get())
log.addFilter(_redact)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Drops what this thread logs while the block runs."""
    token = _is_muted.set(True)
    try:
        yield
    finally:
        _is_muted.reset(token)


@dataclass(frozen=True)
class Progress(Event):
    """A stage has done so many of its items. It is over when `done` is `total`."""

    stage: str
    done: int
    total: int
    note: str = ""  # the end of its line, such as the time that is left

    def __str__(self) -> str:
        return f"{self.stage}: {self.done}/{self.total}{self.note}"


def track(items: Iterable[T], stage: str, total: int, done: int = 0, note: Callable[[], str] = str) -> Iterator[T]:
    """Yields `items`, and emits their `Progress` a few times a second.

    Args:
        items: The work.
        stage: What the user is shown as its name.
        total: How many items the stage has in all.
        done: How many of those came before `items`, in a run that was cut off.
        note: Returns an event's note.
    """
    emitted_at = 0.0
    for item in items:
        if time.monotonic() - emitted_at > _SECONDS_BETWEEN_EVENTS:
            emitted_at = time.monotonic()
            emit(Progress(stage, done, total, note()))
        yield item
        done += 1
    emit(Progress(stage, total, total))


class Stopwatch:
    """Records the seconds that each stage of a job took, for its report."""

    def __init__(self) -> None:
        self.laps: dict[str, float] = {}
        self._since = time.monotonic()

    def lap(self, stage: str) -> None:
        """Ends a stage, which began when the one before it ended."""
        now = time.monotonic()
        self.laps[stage] = round(now - self._since, 3)
        self._since = now
