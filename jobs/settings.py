"""The settings that jobs share: how they talk, where they run, and how they treat their output."""

from dataclasses import dataclass, field

from partitioning.settings import Location, Settings, about


@dataclass(frozen=True, kw_only=True)
class JobSettings(Settings):
    config: Location | None = field(
        default=None, metadata=about("A YAML file of settings, by the flags' names. Flags win.", metavar="FILE")
    )
    verbose: bool = field(default=False, metadata=about("Show Ray's own output, and tracebacks."))
    quiet: bool = field(default=False, metadata=about("Show only warnings and errors."))


@dataclass(frozen=True, kw_only=True)
class LaunchSettings(JobSettings):
    workers: int | None = field(
        default=None,
        metadata=about("More than one run on Ray. [default: one a GPU; with no GPU, one a machine]", low=1, high=4096),
    )
    threads: int | None = field(
        default=None, metadata=about("CPU threads of each worker. [default: its share of the cores]", low=1)
    )
    address: str | None = field(
        default=None,
        metadata=about("A running Ray cluster: HOST:PORT or auto. [default: $RAY_ADDRESS]", metavar="ADDRESS"),
    )
    wait_seconds: float = field(default=600, metadata=about("How long a cluster gets to provide the workers.", low=1))


@dataclass(frozen=True, kw_only=True)
class OutputSettings(Settings):
    overwrite: bool = field(default=False, metadata=about("Replace what sagepipe wrote at the output before."))
    lock_seconds: float = field(
        default=60, metadata=about("A run that is silent for this long loses its hold on the output.", low=1)
    )
