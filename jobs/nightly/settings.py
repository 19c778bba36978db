"""The settings of a night."""

import datetime

from jobs.commands.dry_run import DryRunSettings
from jobs.commands.embed import EmbedSettings
from jobs.commands.partition import TableInputs
from jobs.commands.recommend import RecommendStageSettings
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.types import known_name
from partitioning.io import InputError, Location, setting
from pipeline.config.settings import RelationSettings
from pipeline.nights.check_settings import CheckSettings


def today() -> str:
    return datetime.datetime.now(datetime.UTC).date().isoformat()


class NightlyRequest(
    DryRunSettings, EmbedSettings, RecommendStageSettings, RelationSettings, CheckSettings, TableInputs
):
    model: Location = setting(
        "The model folder that `train` wrote. The tables are read with the settings saved in it.", metavar="MODEL"
    )
    root: Location = setting(
        "The folder to publish in. Each night adds a folder date=YYYY-MM-DD, and _latest.json names the newest.",
        metavar="DIR",
    )
    date: str | None = setting(
        "The date to publish. A date before the latest published one is a backfill. [default: today, in UTC]",
        default=None,
        metavar="YYYY-MM-DD",
    )
    keep: int | None = setting(
        "Keep this many of the newest nights, and delete older ones. [default: keep all]", default=None, low=1
    )
    force: bool = setting("Publish even if a check fails.", default=False)
    move_threshold: float = setting(
        "The change feed lists a node as moved when its embedding has changed by more than this cosine distance.",
        default=0.01,
        low=0,
        high=2,
    )
    max_dangling: float | None = setting(
        "Fraction of edge rows that may have an unknown or missing node id. [default: as when the model was trained]",
        default=None,
        low=0,
        high=1,
    )

    def check_recommend(self, model: ModelManifest) -> None:
        """Refuses, before any work, recommendations that could not be made."""
        from pipeline.search.spec import why_not_comparable

        self.check_recommend_is_given()
        if self.relation and not self.recommend:
            raise InputError("--relation is for --recommend. Give that too, or leave it out.")
        if self.relation:
            known_name(self.relation, list(model.relations), "--relation", self.model)
        elif self.recommend and not model.relation and len(model.relations) > 1:
            raise InputError(
                f"{self.model} was not trained to predict any of its relations, so --recommend needs --relation."
            )
        elif self.recommend and not model.relation:
            ((name, relation),) = model.relations.items()
            untrained = why_not_comparable(name, relation.ends, model.shared_space)
            if untrained:
                raise InputError(untrained)

    def time_for(self, model: ModelManifest) -> str | None:
        """Returns what a night takes for --at: the flag, or else the start of its date."""
        timeline = model.timeline
        if not timeline:
            if self.at is not None:
                raise InputError(f"--at needs times, and {self.model} was trained without. Leave it out.")
            return None
        if self.at is not None:
            return timeline.show(timeline.parse(str(self.at), "--at", self.model))
        if timeline.unit:
            return self.day()
        yesterday = datetime.date.fromisoformat(today()) - datetime.timedelta(days=1)
        if self.day() < yesterday.isoformat():
            raise InputError(
                f"The times are plain numbers, such as {timeline.show(timeline.latest)}, so nothing says which edges "
                f"came after {self.day()}. Give the time at which that day began with --at."
            )
        return None

    def day(self) -> str:
        """Returns --date, or else today in UTC, as YYYY-MM-DD."""
        if self.date is None:
            return today()
        try:
            return datetime.date.fromisoformat(self.date).isoformat()
        except ValueError:
            raise InputError(f"--date must be a day such as 2026-01-31, not {self.date!r}.") from None
