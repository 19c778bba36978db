"""Messages and progress travel as log records, so that the working code knows nothing of terminals or Ray."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from partitioning.io.redaction import redacted

T = TypeVar("T")

log = logging.getLogger("sagepipe")
_SECONDS_BETWEEN_RECORDS = 0.25


def _redact(record: logging.LogRecord) -> bool:
    """Hides the secrets in a record before any handler, be it the user's, sees it."""
    record.msg = redacted(record.getMessage())
    record.args = ()
    return True


log.addFilter(_redact)


def track(items: Iterable[T], stage: str, total: int, done: int = 0, note: Callable[[], str] = str) -> Iterator[T]:
    """Yields `items`, and a few times a second logs a record whose `progress` attribute is (stage, done, total).

    `note` gives the end of that record's message.
    """
    last = 0.0
    for item in items:
        if time.monotonic() - last > _SECONDS_BETWEEN_RECORDS:
            last = time.monotonic()
            log.info("%s: %d/%d%s", stage, done, total, note(), extra={"progress": (stage, done, total)})
        yield item
        done += 1
    log.info("%s: done", stage, extra={"progress": (stage, total, total)})


class Stopwatch:
    """Records the seconds that each stage of a job took, for its report."""

    def __init__(self) -> None:
        self.laps: dict[str, float] = {}
        self._since = time.monotonic()

    def lap(self, stage: str) -> None:
        """Ends a stage, which began when the one before it ended."""
        self.laps[stage], self._since = round(time.monotonic() - self._since, 3), time.monotonic()
