"""One night from start to end: take the root's lease, make the night, check it, then publish it or hold it back."""

import dataclasses

from jobs.cluster.launcher import Launcher
from jobs.nightly.builder import NightBuilder
from jobs.nightly.kept_inputs import keep_inputs, remove_older_inputs, stage_copy
from jobs.nightly.plan import NightPlan, after_earlier_nights, is_published, refuse_future_nights
from jobs.nightly.publisher import HELD_BACK, Publisher
from jobs.nightly.report import write_report
from jobs.output.lease import Lease
from jobs.output.staging import clear_staging, staging_area, tidy
from partitioning.formats.manifest import NightManifest
from partitioning.formats.nights import NIGHT_CLAIM
from partitioning.io import Folder, HeldBackError, log
from pipeline.nights.advice import advice
from pipeline.nights.checks import run_checks


def run_night(plan: NightPlan) -> tuple[Folder, NightManifest]:
    """Returns the published night's folder and manifest. Raises `HeldBackError` if it fails its checks."""
    request = plan.request
    date = plan.date
    with Lease(Folder(request.root), request.lock_seconds) as lease:
        root = Publisher(lease)
        refuse_future_nights(root)
        root.recover(except_date=date)
        published = is_published(plan, root)
        if published and not request.overwrite:
            log.info("%s is already published.", root.folder_of(date))
            clear_staging(lease)
            root.repair()
        else:
            root.refuse_foreign(date)
            _make_and_publish(root, after_earlier_nights(plan, root, replacing=published))
        manifest = root.open(date).manifest
        root.record(manifest)
        remove_older_inputs(lease)
        if request.keep:
            root.prune(request.keep, except_date=date)
        tidy(lease)
    return root.folder_of(date), manifest


def _make_and_publish(root: Publisher, plan: NightPlan) -> None:
    request = plan.request
    date = plan.date
    previous = plan.past.previous.manifest if plan.past.previous else None
    with staging_area(root.lease, plan.night_id) as staging:
        root.repair(except_date=date)
        with Launcher(request) as launcher:
            builder = NightBuilder(**vars(plan), staging=staging, launcher=launcher)
            night, projection = builder.build()
        undirected = [name for name, relation in plan.model.relations.items() if relation.undirected]
        checks = run_checks(night, previous, request, request.given, root.history(date), undirected)
        problems = "; ".join(f"{name}: {check['problem']}" for name, check in checks.items() if not check["passed"])
        status = "passed"
        if problems:
            status = "forced" if request.force else HELD_BACK
        night = dataclasses.replace(night, checks=checks, status=status, stage_seconds=builder.clock.laps)
        with staging.staged.recording() as reports:
            write_report(staging.staged, night, plan.model, projection)
        if status != HELD_BACK and not plan.past.backfill:
            stage_copy(Folder(request.model), staging, "model")
            keep_inputs(root.lease, staging, night.id)
        manifest = staging.seal(dataclasses.replace(night, contents=night.contents | reports), NIGHT_CLAIM)
        if status != HELD_BACK:
            if problems:
                log.warning("--force publishes a night that failed its checks. %s.", problems)
            root.publish(staging, manifest)
            return
        held = root.hold(staging, manifest)
    tidy(root.lease)
    raise HeldBackError(
        f"{date} is held back by its checks, and was not published. {problems}. The result is in {held}, with a "
        f"report. {advice(checks)} Then run the same command again. If the change is real, add --force, and later "
        "nights are compared with this one."
    )
