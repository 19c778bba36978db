"""The driver's view of a running worker group: its log, and why it failed or where it is stuck."""

import collections
import contextlib
import errno
import logging
import pickle
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from jobs.cluster.messages import GroupFailed, GroupStopped, Heartbeat, Logged, Message, Raised, Returned, Started
from partitioning.io import InputError, SagepipeError, log
from partitioning.io.events import Event, emit

_BEATS_PER_STALL = 20
_FRAMES_SHOWN = 4
_WORKERS_SHOWN = 3
_LONGEST_ERROR = 2000


@dataclass
class WorkerState:
    """What the driver last heard from one worker."""

    started: Started
    heard_at: float
    heartbeat: Heartbeat | None = None
    finished: bool = False


class WorkerMonitor:
    """Follows the messages and heartbeats of one trainer's workers, through its restarts."""

    def __init__(self, stall_seconds: float, verbose: bool, last_errors: Callable[[Started], str]) -> None:
        """`last_errors` reads what a dead worker wrote to its log."""
        self.beat_seconds = stall_seconds / _BEATS_PER_STALL
        self.workers: dict[int, WorkerState] = {}  # those that have started, by rank
        self.finished = False  # the first worker has returned its `result`, which it does after the last collective
        self.result: Any = None
        self.placement_group: Any = None  # Ray's reservation of all workers' CPUs and GPUs
        self._group_size = 0
        self._last_errors = last_errors
        self._stall_seconds = stall_seconds
        self._verbose = verbose
        self._moved_at = time.monotonic()
        self._errors: list[Raised] = []
        self._warnings: set[str] = set()

    def expect_more(self) -> None:
        """Notes that the workers have been given another function."""
        self._moved_at = time.monotonic()
        self.finished = False
        for worker in self.workers.values():
            worker.finished = False

    def take(self, messages: Iterable[Message]) -> list[str]:
        """Handles new messages, and returns the cause of each failure after which Ray Train restarts the workers.

        It raises a worker's error at once if a restart would only repeat it.
        """
        causes = []
        for message in messages:
            if not isinstance(message, Heartbeat):
                self._moved_at = time.monotonic()
            # A message may come from a worker that has been replaced since. Some then match no case.
            match message:
                case Started():
                    self._on_start(message)
                case Heartbeat() if message.rank in self.workers:
                    self._on_heartbeat(message)
                case Logged():
                    self._show(message)
                case Event():
                    emit(message)
                case Raised():
                    self._errors.append(message)
                    _raise_if_lasting(message)
                case Returned() if message.rank in self.workers:
                    self._on_return(message)
                case GroupFailed() if self.workers:
                    causes.append(self.why_lost("They failed.", message.dead))
                    self.workers = {}
                case GroupStopped():
                    self.workers = {}
        return causes

    def _on_start(self, started: Started) -> None:
        if not self.workers:
            self._errors.clear()
        if self._group_size not in (0, started.group_size):
            log.info("The number of workers changes from %d to %d.", self._group_size, started.group_size)
        self.workers[started.rank] = WorkerState(started, heard_at=time.monotonic())
        self._group_size = started.group_size
        self.placement_group = started.placement_group

    def _on_heartbeat(self, heartbeat: Heartbeat) -> None:
        worker = self.workers[heartbeat.rank]
        worker.heard_at = time.monotonic()
        if heartbeat != worker.heartbeat:
            self._moved_at = time.monotonic()
        worker.heartbeat = heartbeat

    def _on_return(self, returned: Returned) -> None:
        self.workers[returned.rank].finished = True
        if returned.rank == 0:
            self.finished = True
            self.result = returned.result

    def _show(self, line: Logged) -> None:
        """Logs a worker's line.

        Workers mostly say the same, so the first speaks for all, but any warning is shown once.
        """
        if line.level >= logging.WARNING:
            is_news = line.text not in self._warnings
            self._warnings.add(line.text)
        else:
            is_news = line.rank == 0
        if is_news or self._verbose:
            log.log(line.level, "%s", f"{line.text} ({self._name(line.rank)})" if line.rank else line.text)

    def stall(self) -> str | None:
        """Describes where the workers are, if for --stall-seconds none has logged or left the call that it is in."""
        if not self.workers or time.monotonic() - self._moved_at < self._stall_seconds:
            return None
        ranks_by_place = collections.defaultdict(list)
        for rank, worker in sorted(self.workers.items()):
            ranks_by_place[self._place(worker)].append(rank)
        places = []
        # The odd one out comes first: the others are likely to be waiting for it.
        for place, ranks in sorted(ranks_by_place.items(), key=lambda item: len(item[1]))[:_WORKERS_SHOWN]:
            others = f", like {len(ranks) - 1} more," if len(ranks) > 1 else ""
            places.append(f"{self._name(ranks[0])}{others} {place}")
        return f"No worker has made progress for {self._stall_seconds:g} s (--stall-seconds): {'; '.join(places)}."

    def _place(self, worker: WorkerState) -> str:
        if worker.finished:
            return "has finished"
        if not worker.heartbeat or time.monotonic() - worker.heard_at > self._stall_seconds / 2:
            return "does not answer"
        return "is in " + " < ".join(worker.heartbeat.stack[:_FRAMES_SHOWN])

    def why_lost(self, message: str, dead: dict[int, str]) -> str:
        """Names the first cause of a failure: a dead worker, or else the first error. Later errors only follow from it.

        `message` is Ray's, and `dead` has what Ray knows of each worker that ended without sending an error.
        """
        if dead:
            rank = min(dead)
            others = f", with {len(dead) - 1} more" if len(dead) > 1 else ""
            cause = self._why_dead(rank, dead[rank])
            return f"The process or the machine of {self._name(rank)} died{others}. {cause}".strip()
        if self._errors:
            first = self._errors[0]
            return f"The first error was on {self._name(first.rank)}: {first.text.strip()[:_LONGEST_ERROR]}"
        return f"The workers could not start. Ray said: {message.strip()[-_LONGEST_ERROR:]}"

    def _why_dead(self, rank: int, rays_reason: str) -> str:
        if "low on memory" in rays_reason:
            return "Ray ended it, since its machine was short of memory."
        lines = self._last_errors(self.workers[rank].started) if rank in self.workers else ""
        return f"Its log ends with:\n{lines}" if lines else ""

    def _name(self, rank: int) -> str:
        return f"worker {rank} on {self.workers[rank].started.host}" if rank in self.workers else f"worker {rank}"


def _raise_if_lasting(raised: Raised) -> None:
    """Raises a worker's error if it is one that a restart cannot mend, such as bad input or a full disk."""
    error = None
    with contextlib.suppress(Exception):  # a library's error may not unpickle, and is then none of these
        error = pickle.loads(raised.pickled or b"")
    if isinstance(error, ImportError):  # its machine may have come after the driver's checks
        raise InputError(
            f"Worker {raised.rank} cannot import its code ({error}). Install this sagepipe on every machine."
        )
    if isinstance(error, SagepipeError | PermissionError):
        raise error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
        raise error
