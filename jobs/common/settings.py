"""The settings that several jobs have: how much they log, where they run, and how they treat their output."""

import re

from partitioning.io import InputError, Location, Settings, setting

MAX_WORKERS = 4096
MAX_THREADS = 1024


class JobSettings(Settings):
    """The settings that every command has."""

    config: Location | None = setting(
        "A YAML file of settings, with the flags' names as keys, flat or in sections. Flags on the command line "
        "override it.",
        default=None,
        metavar="FILE",
    )
    verbose: bool = setting("Show every worker's log, Ray's own output, and tracebacks.", default=False)
    quiet: bool = setting("Show only warnings and errors.", default=False)


class LaunchSettings(JobSettings):
    """How many workers run, where, and for how long a job tries."""

    workers: int | str | None = setting(
        "Number of worker processes. Two or more run on Ray. With MIN:MAX, the number follows the machines available. "
        "[default: one for each GPU that speeds the job up, or else one for each machine]",
        default=None,
        low=1,
        high=MAX_WORKERS,
        metavar="N|MIN:MAX",
    )
    threads: int | None = setting(
        "CPU threads for each worker. [default: the machine's cores, divided among its workers]",
        default=None,
        low=1,
        high=MAX_THREADS,
    )
    address: str | None = setting(
        "Run on this existing Ray cluster: HOST:PORT or auto. [default: $RAY_ADDRESS]", default=None, metavar="ADDRESS"
    )
    wait_seconds: float = setting("Seconds to wait for the cluster to provide the workers.", default=600, low=1)
    stall_seconds: float = setting(
        "Restart the workers on Ray when none has made progress for this many seconds.", default=600, low=1
    )
    max_restarts: int = setting(
        "How many times a job restarts after losing a worker, before it fails.", default=3, low=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.worker_range()

    def worker_range(self) -> tuple[int, int] | None:
        """Returns the least and the most workers that --workers allows, or None if it is not given."""
        if self.workers is None:
            return None
        found = re.fullmatch(r"([0-9]+)(?::([0-9]+))?", str(self.workers))
        if found:
            least = int(found[1])
            most = int(found[2] or least)
            if 1 <= least <= most <= MAX_WORKERS:
                return least, most
        raise InputError(f"--workers must be a whole number from 1 to {MAX_WORKERS}, or MIN:MAX, not {self.workers!r}.")


class OutputSettings(Settings):
    """How a job treats what is already at its output."""

    overwrite: bool = setting("Replace an earlier result of sagepipe at the output path.", default=False)
    lock_seconds: float = setting(
        "A run locks its output. The lock expires when the run has not renewed it for this many seconds, as after a "
        "crash.",
        default=60,
        low=1,
    )
