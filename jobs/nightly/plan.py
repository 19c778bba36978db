"""Plans a night before any work: its model, tables and date, and the earlier nights that it depends on."""

import datetime
from dataclasses import dataclass, replace
from typing import Any

from jobs.commands.active import check_tables_show_activity
from jobs.commands.recommend import ranking_inputs
from jobs.nightly.settings import NightlyRequest
from jobs.nightly.tables import find_tables
from jobs.output.produce import refuse_if_different
from partitioning.construct.plan import InputTables
from partitioning.formats.manifest import FORMAT_VERSIONS, GraphManifest, ModelManifest
from partitioning.formats.nights import Night, Root
from partitioning.io import DamagedError, Folder, InputError, fingerprint, log
from partitioning.io.versions import change_times
from pipeline.config.embed_plan import check_threshold_needed, model_inputs, open_model, precision_for

_FIRST_TIME_ZONE = datetime.timezone(datetime.timedelta(hours=14))  # where each day begins first
# In `made_from`, so that a new date reuses the last night's files only if nothing has touched the tables since.
_CHANGE_TIMES = "change times"


@dataclass(frozen=True)
class EarlierNights:
    """The published nights that tonight depends on."""

    previous: Night | None = None  # the last before it, for the checks
    latest: Night | None = None  # whose space it is to be in
    same_model: Night | None = None  # whose rotation is in force
    backfill: bool = False
    has_whole_graph: bool = False  # the root has kept the graph of `latest`, and tonight's tables are the same

    @property
    def follows(self) -> Night | None:
        """The night whose feed tonight's goes on from."""
        if self.latest and not self.backfill and not self.latest.manifest.backfill:
            return self.latest
        return None


@dataclass(frozen=True)
class NightPlan:
    """All that a night is made from. `past` is filled in by `after_earlier_nights`."""

    request: NightlyRequest
    model: ModelManifest
    inputs: InputTables
    date: str
    made_from: dict[str, Any]
    past: EarlierNights
    stock: list[str] | None  # the ids of --candidates

    @property
    def night_id(self) -> str:
        earlier = [night.manifest.id if night else None for night in (self.past.previous, self.past.latest)]
        return fingerprint([self.date, self.made_from, earlier, FORMAT_VERSIONS["embeddings"]])

    @property
    def repeats(self) -> Night | None:
        """The last night, if tonight has the same tables and model, and so may copy its files."""
        last = self.past.follows
        if last and last.manifest.date != self.date and last.manifest.made_from == self.made_from:
            return last if self.past.has_whole_graph else None
        return None


def plan_night(request: NightlyRequest) -> NightPlan:
    """Refuses all that the flags, the model and the list of the tables' files show to be wrong."""
    date = request.day()
    check_threshold_needed(request, request.predictions)
    model = open_model(request, Folder(request.model))
    if date > _newest_date():
        raise InputError(f"--date {date} lies in the future. Give a day up to {_newest_date()}, or leave --date out.")
    request.check_recommend(model)
    at = request.time_for(model)
    inputs = find_tables(request, model)
    if request.predictions:
        check_tables_show_activity(model, request.model, inputs)
    root = Folder(request.root)
    inputs.refuse_overlap(root)
    if root.is_file():
        raise InputError(f"{root} is a file. Give a folder as the root.")
    made_from: dict[str, Any] = inputs.versions()
    made_from |= model_inputs(model, precision_for(request, model), request.predictions)
    made_from[_CHANGE_TIMES] = change_times(file.url for files in inputs.files.values() for file in files)
    made_from["--move-threshold"] = request.move_threshold
    if at is not None:
        made_from["--at"] = at
    stock = None
    if request.recommend:
        stock = request.stock(model, request.relation or model.relation or next(iter(model.relations)))
        made_from |= ranking_inputs(model, request.include_linked, stock)
        made_from["--recommend"] = request.recommend
        made_from["--relation"] = request.relation
        made_from["--approximate"] = request.approximate
    return NightPlan(request, model, inputs, date, made_from, EarlierNights(), stock)


def refuse_future_nights(root: Root) -> None:
    """Refuses a root with a night of a mistyped date, which would keep the pointer and count as newest for --keep."""
    for date in root.dates():
        if date > _newest_date():
            raise InputError(f"{root.folder_of(date)} lies in the future, and would stay the latest night. Delete it.")


def is_published(plan: NightPlan, root: Root) -> bool:
    """Returns whether the root has a whole night of this date. Refuses one of other inputs, without --overwrite."""
    published = _is_intact(root, plan.date)
    if plan.date in root.dates() and not plan.request.overwrite:
        before = root.open(plan.date).manifest.made_from
        refuse_if_different(root.folder_of(plan.date), before, plan.made_from, ignoring=[_CHANGE_TIMES])
    return published


def after_earlier_nights(plan: NightPlan, root: Root, replacing: bool) -> NightPlan:
    """Finds and verifies the nights that this one depends on. One of the same date counts only if `replacing` it."""
    date = plan.date
    model = plan.model.fingerprint
    dates = [other for other in root.dates() if other != date or replacing]
    before = [other for other in dates if other < date]
    is_being_mended = date in root.dates() and not replacing
    # The nights before a damaged one may be damaged too, and must not stop its mending.
    while is_being_mended and before and not _is_intact(root, before[-1]):
        dates.remove(before.pop())
    previous = root.open(before[-1]) if before else None
    latest = root.open(dates[-1]) if dates else None
    backfill = bool(dates) and date < dates[-1]
    if backfill:
        if plan.request.date is None:
            raise InputError(
                f"{root.folder_of(dates[-1])} lies in the future, so tonight could not become the latest night. "
                "Delete it, or give --date."
            )
        log.warning(
            "%s is before the latest night, %s. So it is a backfill: it gets no change feed, and does not become the "
            "latest night.",
            date,
            dates[-1],
        )
    if backfill or (is_being_mended and not latest):  # the successor of a root's only night must stay in its space
        same_model = root.newest_by_model(model)
    else:
        same_model = latest if latest and latest.manifest.model == model else None
    used = [previous] if backfill else [previous, latest]
    for night in {night.folder.url: night for night in used if night}.values():
        night.inventory.check(digests=True)
    has_whole_graph = latest is not None and latest.manifest.made_from == plan.made_from and _has_graph(root, latest)
    return replace(plan, past=EarlierNights(previous, latest, same_model, backfill, has_whole_graph))


def _has_graph(root: Root, night: Night) -> bool:
    try:
        folder, _ = root.inputs_of(night)
        GraphManifest.read(folder).inventory(folder).check(digests=True)
    except InputError:
        return False
    return True


def _is_intact(root: Root, date: str) -> bool:
    """Returns whether the night of `date` is published, with every file as it was written."""
    if date not in root.dates():
        return False
    try:
        for problem in root.open(date).inventory.check(digests=True):
            log.warning("%s", problem)
    except DamagedError as error:
        log.warning("%s So that night is not used.", error.problem)
        return False
    return True


def _newest_date() -> str:
    """Returns the latest day that has begun anywhere on earth."""
    return datetime.datetime.now(_FIRST_TIME_ZONE).date().isoformat()
