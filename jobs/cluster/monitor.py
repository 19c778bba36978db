"""The driver's view of a running worker group: its log, and why it failed or where it is stuck."""

import collections
import contextlib
import errno
import logging
import pickle
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from partitioning.io import SagepipeError, log

_BEATS_PER_STALL = 20
_FRAMES_SHOWN = 4
_WORKERS_SHOWN = 3
_LONGEST_ERROR = 2000


@dataclass
class WorkerState:
    """What the driver last heard from one worker."""

    host: str
    node: str  # Ray's id of its machine
    error_file: str  # a pattern for Ray's logs of its process, on that machine
    heard_at: float = field(default_factory=time.monotonic)
    position: tuple[int, list[str]] = (0, [])  # a count that grows while it works, and its stack from the inside out
    finished: bool = False


class WorkerMonitor:
    """Follows the messages and heartbeats of one trainer's workers, through its restarts."""

    def __init__(self, stall_seconds: float, verbose: bool, last_errors: Callable[[WorkerState], str]) -> None:
        """`last_errors` reads what a dead worker wrote to its log."""
        self.beat_seconds = stall_seconds / _BEATS_PER_STALL
        self.workers: dict[int, WorkerState] = {}  # those that have started, by rank
        self.finished = False  # the first worker has returned its `result`, which it does after the last collective
        self.result: Any = None
        self.placement_group: Any = None  # Ray's reservation of all workers' CPUs and GPUs
        self._size, self._last_errors = 0, last_errors
        self._stall_seconds, self._verbose = stall_seconds, verbose
        self._moved_at = time.monotonic()
        self._errors: list[tuple[int, str]] = []
        self._warnings: set[str] = set()

    def expect_more(self) -> None:
        """Notes that the workers have been given another function."""
        self._moved_at, self.finished = time.monotonic(), False
        for worker in self.workers.values():
            worker.finished = False

    def take(self, messages: Iterable[tuple[str, int, Any]]) -> list[str]:
        """Handles new messages, and returns the cause of each failure after which Ray Train restarts the workers.

        It raises a worker's error at once if a restart would only repeat it.
        """
        causes = []
        for kind, rank, content in messages:
            worker = self.workers.get(rank)  # there is none if it has been replaced
            if kind != "beat" or (worker and content != worker.position):
                self._moved_at = time.monotonic()
            if kind == "started":
                self._start(rank, *content)
            elif kind == "error":
                self._errors.append((rank, content[0]))
                _raise_if_lasting(content[1])
            elif kind == "log":
                self._show(rank, *content)
            elif kind in ("failed", "stopped") and self.workers:
                causes += [self.why_lost("They failed.", content)] if kind == "failed" else []
                self.workers = {}
            elif kind == "beat" and worker:
                worker.position, worker.heard_at = content, time.monotonic()
            elif kind == "result" and worker:
                worker.finished = True
                if rank == 0:
                    self.finished, self.result = True, content
        return causes

    def _start(self, rank: int, where: tuple[str, str, str], size: int, placement_group: Any) -> None:
        if not self.workers:
            self._errors.clear()
        if self._size not in (0, size):
            log.info("The number of workers changes from %d to %d.", self._size, size)
        self.workers[rank], self._size, self.placement_group = WorkerState(*where), size, placement_group

    def _show(self, rank: int, level: int, text: str, extra: dict[str, Any]) -> None:
        """Logs a worker's record.

        Workers mostly say the same, so the first speaks for all, but any warning is shown once.
        """
        warning = level >= logging.WARNING
        if self._verbose or (text not in self._warnings if warning else rank == 0):
            log.log(level, "%s", f"{text} ({self._name(rank)})" if rank else text, extra=extra)
        if warning:
            self._warnings.add(text)

    def stall(self) -> str | None:
        """Describes where the workers are, if for --stall-seconds none has logged or left the call that it is in."""
        now = time.monotonic()
        if not self.workers or now - self._moved_at < self._stall_seconds:
            return None
        ranks = collections.defaultdict(list)
        for rank, worker in sorted(self.workers.items()):
            place = "is in " + " < ".join(worker.position[1][:_FRAMES_SHOWN])
            silent = now - worker.heard_at > self._stall_seconds / 2
            ranks["has finished" if worker.finished else "does not answer" if silent else place].append(rank)
        # The odd one out comes first: the others are likely to be waiting for it.
        places = [
            self._name(alike[0]) + (f", like {len(alike) - 1} more," if alike[1:] else "") + f" {place}"
            for place, alike in sorted(ranks.items(), key=lambda item: len(item[1]))[:_WORKERS_SHOWN]
        ]
        return f"No worker has made progress for {self._stall_seconds:g} s (--stall-seconds): {'; '.join(places)}."

    def why_lost(self, message: str, dead: dict[int, str]) -> str:
        """Names the first cause of a failure: a dead worker, or else the first error. Later errors only follow from it.

        `message` is Ray's, and `dead` has what Ray knows of each worker that ended without sending an error.
        """
        if dead:
            rank = min(dead)
            cause = "Ray ended it, since its machine was short of memory." if "low on memory" in dead[rank] else ""
            if not cause and rank in self.workers and (lines := self._last_errors(self.workers[rank])):
                cause = f"Its log ends with:\n{lines}"
            others = f", with {len(dead) - 1} more" if len(dead) > 1 else ""
            return f"The process or the machine of {self._name(rank)} died{others}. {cause}".strip()
        if self._errors:
            rank, text = self._errors[0]
            return f"The first error was on {self._name(rank)}: {text.strip()[:_LONGEST_ERROR]}"
        return f"The workers could not start. Ray said: {message.strip()[-_LONGEST_ERROR:]}"

    def _name(self, rank: int) -> str:
        return f"worker {rank}" + (f" on {self.workers[rank].host}" if rank in self.workers else "")


def _raise_if_lasting(pickled: bytes | None) -> None:
    """Raises a worker's error if it is one that a restart cannot mend, such as bad input or a full disk."""
    error = None
    with contextlib.suppress(Exception):  # a library's error may not unpickle, and is then none of these
        error = pickle.loads(pickled or b"")
    full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
    if error and (full or isinstance(error, SagepipeError | PermissionError)):
        raise error
