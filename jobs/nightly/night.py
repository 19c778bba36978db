"""One night from start to end: take the root's lease, make the night, check it, then publish it or hold it back."""

import dataclasses
import datetime
from typing import Any

from jobs.cluster.launcher import Launcher
from jobs.nightly.builder import EarlierNights, NightBuilder, NightPlan
from jobs.nightly.publisher import HELD_BACK, Publisher
from jobs.nightly.report import write_report
from jobs.nightly.settings import NightlyRequest
from jobs.nightly.tables import find_tables
from jobs.output.lease import Lease
from jobs.output.produce import refuse_if_different
from jobs.output.staging import clear_staging, staging_area, tidy
from partitioning.formats.manifest import ModelManifest, NightManifest
from partitioning.formats.nights import NIGHT_CLAIM
from partitioning.io import Folder, HeldBackError, InputError, log
from partitioning.io.versions import change_times
from pipeline.config.settings import ThresholdSettings
from pipeline.nights.checks import advice, run_checks

_FIRST_TIME_ZONE = datetime.timezone(datetime.timedelta(hours=14))  # where each day begins first
# In `made_from`, so that a new date reuses the last night's files only if nothing has touched the tables since.
_CHANGE_TIMES = "change times"


def run_night(request: NightlyRequest) -> tuple[Folder, NightManifest]:
    """Returns the published night's folder and manifest. Raises `HeldBackError` if it fails its checks."""
    date, folder, model = request.day(), Folder(request.root), ModelManifest.read(Folder(request.model))
    request.check_model(Folder(request.model), model)
    for flag in () if request.predictions else request.changed(ThresholdSettings):
        raise InputError(f"{flag} needs --predictions.")
    model = request.with_threshold(model)
    if date > _newest_date():
        raise InputError(f"--date {date} lies in the future. Give a day up to {_newest_date()}, or leave --date out.")
    request.check_recommend(model)
    inputs = find_tables(request, model)
    inputs.refuse_overlap(folder)
    if folder.is_file():
        raise InputError(f"{folder} is a file. Give a folder as the root.")
    made_from: dict[str, Any] = inputs.versions() | {"model": model.fingerprint, "--predictions": request.predictions}
    made_from[_CHANGE_TIMES] = change_times(file.url for files in inputs.files.values() for file in files)
    made_from |= {"--move-threshold": request.move_threshold} | request.precision_change(model)
    if request.predictions and model.threshold is not None:
        made_from["--threshold"] = model.threshold
    if (at := request.time_for(model)) is not None:
        made_from["--at"] = at
    if request.recommend:
        made_from |= {
            "--recommend": request.recommend,
            "--relation": request.relation,
            "--approximate": request.approximate,
        }
    with Lease(folder, request.lock_seconds) as lease:
        root = Publisher(lease)
        _refuse_future_nights(root)
        root.recover(except_date=date)
        published = root.is_intact(date)
        if date in root.dates() and not request.overwrite:
            before = root.open(date).manifest.made_from
            refuse_if_different(root.folder_of(date), before, made_from, ignoring=[_CHANGE_TIMES])
        if published and not request.overwrite:
            log.info("%s is already published.", root.folder_of(date))
            clear_staging(lease)
            root.repair()
        else:
            root.refuse_foreign(date)
            past = _earlier_nights(root, date, model.fingerprint, request.date is not None, replacing=published)
            _make_and_publish(root, NightPlan(request, model, inputs, past, date, made_from))
        manifest = root.open(date).manifest
        root.record(manifest)
        if request.keep:
            root.prune(request.keep, except_date=date)
        tidy(lease)
    return root.folder_of(date), manifest


def _newest_date() -> str:
    """Returns the latest day that has begun anywhere on earth."""
    return datetime.datetime.now(_FIRST_TIME_ZONE).date().isoformat()


def _refuse_future_nights(root: Publisher) -> None:
    """Refuses a root with a night of a mistyped date, which would keep the pointer and count as newest for --keep."""
    for date in root.dates():
        if date > _newest_date():
            raise InputError(f"{root.folder_of(date)} lies in the future, and would stay the latest night. Delete it.")


def _earlier_nights(root: Publisher, date: str, model: str, date_given: bool, replacing: bool) -> EarlierNights:
    """Finds and verifies the nights that this one depends on. One of the same date counts only if `replacing` it."""
    dates = [other for other in root.dates() if other != date or replacing]
    before = [other for other in dates if other < date]
    if date in root.dates() and not replacing:
        # It is being mended. The nights before it may be damaged too, and must not stop that.
        while before and not root.is_intact(before[-1]):
            dates.remove(before.pop())
    previous, latest = (root.open(some[-1]) if some else None for some in (before, dates))
    if backfill := bool(dates and date < dates[-1]):
        if not date_given:
            raise InputError(
                f"{root.folder_of(dates[-1])} lies in the future, and keeps the pointer. Delete it, or give --date."
            )
        log.warning("%s is before the latest night, %s. So it is a backfill, with no feed.", date, dates[-1])
    unchanged = latest if latest and latest.manifest.model == model else None
    past = EarlierNights(previous, latest, root.newest_by_model(model) if backfill else unchanged, backfill)
    if not latest and date in root.dates():  # the only night is damaged, and its successor must stay in its space
        past = dataclasses.replace(past, same_model=root.newest_by_model(model))
    for night in {night.folder.url: night for night in (previous, None if backfill else latest) if night}.values():
        night.inventory.check(digests=True)
    return past


def _make_and_publish(root: Publisher, plan: NightPlan) -> None:
    request, past, date = plan.request, plan.past, plan.date
    with staging_area(root.lease, plan.night_id) as staging:
        root.repair(except_date=date)
        with Launcher(request) as launcher:
            builder = NightBuilder(**vars(plan), staging=staging, launcher=launcher)
            night, projection = builder.build()
        checks = run_checks(
            night, past.previous.manifest if past.previous else None, request, request.given, root.history(date)
        )
        problems = "; ".join(f"{name}: {check['problem']}" for name, check in checks.items() if not check["passed"])
        status = "passed" if not problems else "forced" if request.force else HELD_BACK
        night = dataclasses.replace(night, checks=checks, status=status, stage_seconds=builder.clock.laps)
        with staging.staged.recording() as reports:
            write_report(staging.staged, night, plan.model, projection)
        manifest = staging.seal(dataclasses.replace(night, contents=night.contents | reports), NIGHT_CLAIM)
        if status != HELD_BACK:
            if problems:
                log.warning("--force publishes a night that failed its checks. %s.", problems)
            root.publish(staging, manifest)
            return
        held = root.hold(staging, manifest)
    tidy(root.lease)
    raise HeldBackError(
        f"{date} is held back by its checks. {problems}. It is in {held}, with a report. {advice(checks)} Then run the "
        "same command again. If the change is real, add --force, and later nights are compared with this one."
    )
