"""One night from start to end: hold the root, make the night, check it, then publish it or hold it back."""

import dataclasses
from typing import Any

from jobs.cluster.launcher import Launcher
from jobs.lease import Lease
from jobs.nightly.making import Making, Past
from jobs.nightly.root import HELD_BACK, NIGHT_CLAIM, Publisher
from jobs.nightly.settings import NightlyRequest, today
from jobs.output import refuse_if_different
from jobs.report.night import write_report
from jobs.work import clear_work, tidy, working
from partitioning.build.plan import Inputs
from partitioning.errors import HeldBackError, InputError
from partitioning.manifest import fingerprint, read_manifest
from partitioning.progress import log
from partitioning.storage import Folder
from pipeline.nights.checks import run_checks


def run_night(request: NightlyRequest) -> tuple[Folder, dict[str, Any]]:
    """The published night, and its manifest."""
    date, folder, model = request.day(), Folder(request.root), read_manifest(Folder(request.model), "model")
    request.check_model(Folder(request.model), model)
    if date > today():
        log.warning("--date %s lies in the future. Until then, every night will be a backfill.", date)
    inputs = request.find()
    inputs.refuse_overlap(folder)
    if folder.is_file():
        raise InputError(f"{folder} is a file. Give a folder as the root.")
    made_from = inputs.versions() | {"model": model["fingerprint"], "--predictions": request.predictions}
    made_from["--move-threshold"] = request.move_threshold
    with Lease(folder, request.lock_seconds) as lease:
        root = Publisher(lease)
        root.recover(but=date)
        published = root.whole(date)
        if date in root.nights() and not request.overwrite:
            refuse_if_different(root.place(date), root.open(date).manifest["made_from"], made_from)
        if published and not request.overwrite:
            log.info("%s is already published.", root.place(date))
            clear_work(lease)
            root.settle()
        else:
            _make_and_publish(root, date, request, model, inputs, made_from, replacing=published)
        manifest = root.open(date).manifest
        root.record(manifest)
        if request.keep:
            root.prune(request.keep, but=date)
        tidy(lease)
    return root.place(date), manifest


def _past(root: Publisher, date: str, model: str, date_given: bool, replacing: bool) -> Past:
    """A night of this very date counts only if we are `replacing` a whole one."""
    dates = [other for other in root.nights() if other != date or replacing]
    before = [other for other in dates if other < date]
    if date in root.nights() and not replacing:
        # It is being mended. The nights before it may be links to the same damaged files, and must not stop that.
        while before and not root.whole(before[-1]):
            dates.remove(before.pop())
    baseline, latest = (root.open(some[-1]) if some else None for some in (before, dates))
    if backfill := bool(dates and date < dates[-1]):
        if not date_given:
            raise InputError(
                f"{root.place(dates[-1])} lies in the future, and keeps the pointer. Delete it, or give --date."
            )
        log.warning("%s is before the latest night, %s. So it is a backfill, with no feed.", date, dates[-1])
    unchanged = latest if latest and latest.manifest["model"] == model else None
    past = Past(baseline, latest, root.aligned(model) if backfill else unchanged, backfill)
    if not latest and date in root.nights():  # the only night is damaged, and its successor must stay in its space
        past = dataclasses.replace(past, same_model=root.aligned(model))
    for night in {night.folder.url: night for night in (baseline, None if backfill else latest) if night}.values():
        night.inventory.check(digests=True)
    return past


def _make_and_publish(
    root: Publisher,
    date: str,
    request: NightlyRequest,
    model: dict[str, Any],
    inputs: Inputs,
    made_from: dict[str, Any],
    replacing: bool,
) -> None:
    root.refuse_foreign(date)
    past = _past(root, date, model["fingerprint"], request.date is not None, replacing)
    night_id = fingerprint(
        [date, made_from, [night and night.manifest["id"] for night in (past.baseline, past.latest)]]
    )
    follows = past.follows
    with working(root.lease, night_id) as work:
        root.settle(but=date)
        with Launcher(request) as launcher:
            making = Making(request, model, past, work, launcher)
            if follows and follows.manifest["date"] != date and follows.manifest["made_from"] == made_from:
                content, embedded = making.repeat(follows), None
            else:
                content, embedded = making.compute(inputs)
        content |= {"date": date, "id": night_id, "made_from": made_from, "backfill": past.backfill}
        content |= {"snapshots": inputs.snapshots()}
        content |= {"follows": follows and follows.manifest["date"], "follows_id": follows and follows.manifest["id"]}
        checks = run_checks(content, past.baseline.manifest if past.baseline else None, request)
        problems = "; ".join(f"{name}: {check['problem']}" for name, check in checks.items() if not check["passed"])
        status = "passed" if not problems else "forced" if request.force else HELD_BACK
        content |= {"checks": checks, "status": status, "stage_seconds": making.clock.laps}
        with work.staged.recording() as reports:
            write_report(work.staged, content, model, embedded)
        manifest = work.seal("embeddings", content | {"contents": content["contents"] | reports}, NIGHT_CLAIM)
        if status != HELD_BACK:
            if problems:
                log.warning("--force publishes a night that failed its checks. %s.", problems)
            root.publish(work, manifest)
            return
        held = root.hold(work, manifest)
    tidy(root.lease)
    raise HeldBackError(f"{date} is held back by its checks. {problems}. It is in {held}; --force publishes anyway.")
