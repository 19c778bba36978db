"""The settings of a night."""

import datetime
from dataclasses import dataclass, field

from jobs.commands.embed import Embedding
from jobs.commands.partition import Tables
from partitioning.errors import InputError
from partitioning.settings import Location, about
from pipeline.nights.checks import CheckSettings


def today() -> str:
    return datetime.datetime.now(datetime.UTC).date().isoformat()


@dataclass(frozen=True, kw_only=True)
class NightlyRequest(Embedding, CheckSettings, Tables):
    model: Location = field(metadata=about("What `train` wrote. It says how to read the tables.", metavar="MODEL"))
    root: Location = field(metadata=about("Gets a folder date=... each night, and _latest.json.", metavar="DIR"))
    date: str | None = field(
        default=None,
        metadata=about("One before the latest is a backfill. [default: today, in UTC]", metavar="YYYY-MM-DD"),
    )
    keep: int | None = field(
        default=None, metadata=about("Remove all but this many nights. [default: keep all]", low=1)
    )
    force: bool = field(default=False, metadata=about("Publish even if a check fails."))
    move_threshold: float = field(
        default=0.01, metadata=about("The cosine distance beyond which the feed has a node as moved.", low=0, high=2)
    )
    max_dangling: float | None = field(
        default=None,
        metadata=about("Share of edge rows that may name unknown nodes. [default: the model's]", low=0, high=1),
    )

    def day(self) -> str:
        if self.date is None:
            return today()
        try:
            return datetime.date.fromisoformat(self.date).isoformat()
        except ValueError:
            raise InputError(f"--date must be a day such as 2026-01-31, not {self.date!r}.") from None
