"""The settings of a night."""

import datetime

from jobs.commands.embed import EmbedSettings
from jobs.commands.partition import TableInputs
from partitioning.io import InputError, Location, setting
from pipeline.analysis.nights.checks import CheckSettings


def today() -> str:
    return datetime.datetime.now(datetime.UTC).date().isoformat()


class NightlyRequest(EmbedSettings, CheckSettings, TableInputs):
    model: Location = setting("What `train` wrote. It says how to read the tables.", metavar="MODEL")
    root: Location = setting("Gets a folder date=... each night, and _latest.json.", metavar="DIR")
    date: str | None = setting(
        "One before the latest is a backfill. [default: today, in UTC]", default=None, metavar="YYYY-MM-DD"
    )
    keep: int | None = setting("Remove all but this many nights. [default: keep all]", default=None, low=1)
    force: bool = setting("Publish even if a check fails.", default=False)
    move_threshold: float = setting(
        "The cosine distance beyond which the feed has a node as moved.", default=0.01, low=0, high=2
    )
    max_dangling: float | None = setting(
        "Share of edge rows that may name unknown nodes. [default: the model's]", default=None, low=0, high=1
    )

    def day(self) -> str:
        """Returns --date, or else today in UTC, as YYYY-MM-DD."""
        if self.date is None:
            return today()
        try:
            return datetime.date.fromisoformat(self.date).isoformat()
        except ValueError:
            raise InputError(f"--date must be a day such as 2026-01-31, not {self.date!r}.") from None
