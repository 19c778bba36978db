"""What the workers of a group, and the actor that runs them, send to the driver."""

from dataclasses import dataclass
from typing import Any

from partitioning.io.events import Event


@dataclass(frozen=True)
class Started:
    """A worker has joined its group."""

    rank: int
    group_size: int
    host: str
    node: str = ""  # Ray's id of its machine
    log_files: str = ""  # a pattern for Ray's logs of its process, on that machine
    placement_group: Any = None  # Ray's reservation of all workers' CPUs and GPUs


@dataclass(frozen=True)
class Heartbeat:
    """Where a worker is. From these the driver tells a slow worker from a stuck one."""

    rank: int
    activity: int  # grows while it logs, emits events or calls functions
    stack: list[str]  # from the inside out


@dataclass(frozen=True)
class Logged:
    """A line of a worker's log."""

    rank: int
    level: int
    text: str


@dataclass(frozen=True)
class Raised:
    """A worker's function has raised an error."""

    rank: int
    text: str
    pickled: bytes | None  # the error itself, if it can be pickled


@dataclass(frozen=True)
class Returned:
    """A worker's function has returned. Only the first worker sends its result."""

    rank: int
    result: Any = None


@dataclass(frozen=True)
class GroupFailed:
    """Ray Train has seen the workers fail, and is about to replace them."""

    dead: dict[int, str]  # by rank, what Ray knows of each worker that ended without sending an error


@dataclass(frozen=True)
class GroupStopped:
    """Ray Train is ending the workers, after a failure or to resize the group."""


Message = Started | Heartbeat | Logged | Raised | Returned | GroupFailed | GroupStopped | Event
