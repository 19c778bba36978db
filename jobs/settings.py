"""The settings that jobs share: how they talk, where they run, and how they treat their output."""

import re
from dataclasses import dataclass, field
from typing import ClassVar

from partitioning.errors import InputError
from partitioning.settings import Location, Settings, about

MAX_WORKERS, MAX_THREADS = 4096, 1024


@dataclass(frozen=True, kw_only=True)
class JobSettings(Settings):
    given: ClassVar[frozenset[str]] = (
        frozenset()
    )  # on a request: the settings that the user named, even at their defaults
    config: Location | None = field(
        default=None, metadata=about("A YAML file of settings, by the flags' names. Flags win.", metavar="FILE")
    )
    verbose: bool = field(default=False, metadata=about("Show every worker's log, Ray's own output, and tracebacks."))
    quiet: bool = field(default=False, metadata=about("Show only warnings and errors."))


@dataclass(frozen=True, kw_only=True)
class LaunchSettings(JobSettings):
    workers: int | str | None = field(
        default=None,
        metadata=about(
            "More than one run on Ray; MIN:MAX takes what there is. [default: one a useful GPU, or one a machine]",
            low=1,
            high=MAX_WORKERS,
            metavar="N|MIN:MAX",
        ),
    )
    threads: int | None = field(
        default=None,
        metadata=about("CPU threads of each worker. [default: its share of the cores]", low=1, high=MAX_THREADS),
    )
    address: str | None = field(
        default=None,
        metadata=about("A running Ray cluster: HOST:PORT or auto. [default: $RAY_ADDRESS]", metavar="ADDRESS"),
    )
    wait_seconds: float = field(default=600, metadata=about("How long a cluster gets to provide the workers.", low=1))
    stall_seconds: float = field(
        default=600, metadata=about("Workers on Ray are restarted when none has made progress for this long.", low=1)
    )
    max_restarts: int = field(default=3, metadata=about("How often a job goes on after losing a worker.", low=0))

    def __post_init__(self) -> None:
        super().__post_init__()
        self.worker_range()

    def worker_range(self) -> tuple[int, int] | None:
        if self.workers is None:
            return None
        found = re.fullmatch(r"([0-9]+)(?::([0-9]+))?", str(self.workers))
        if not found or not 1 <= int(found[1]) <= int(found[2] or found[1]) <= MAX_WORKERS:
            raise InputError(
                f"--workers must be a whole number from 1 to {MAX_WORKERS}, or MIN:MAX, not {self.workers!r}."
            )
        return int(found[1]), int(found[2] or found[1])


@dataclass(frozen=True, kw_only=True)
class OutputSettings(Settings):
    overwrite: bool = field(default=False, metadata=about("Replace what sagepipe wrote at the output before."))
    lock_seconds: float = field(
        default=60, metadata=about("A run that is silent for this long loses its hold on the output.", low=1)
    )
