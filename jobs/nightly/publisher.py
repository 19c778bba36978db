"""Changes a root of nights. Wherever a change is cut off, `_latest.json` still points at a whole night."""

import datetime
import fnmatch
import json
from typing import Any

from jobs.output.lease import Lease
from jobs.output.staging import StagingArea, earlier_staging
from partitioning.formats.inventory import PARTS, ROTATION, type_folder
from partitioning.formats.manifest import CLAIM, MANIFEST, NightManifest
from partitioning.formats.nights import (
    CHANGES,
    EDGE_SAMPLE,
    HELD,
    LATEST,
    METRICS,
    RECOMMENDATIONS,
    STATE,
    Root,
    is_night,
)
from partitioning.io import DamagedError, Folder, InputError, is_local, log

HELD_BACK = "held back"
_POINTER_VERSION = 1
_DATA = [
    PARTS,
    ROTATION,
    type_folder("*"),
    CHANGES,
    STATE,
    RECOMMENDATIONS,
    EDGE_SAMPLE,
    "_report",
]  # at the top of a night
_OF_A_TYPE = [PARTS, ROTATION, f"{type_folder('*')}/{PARTS}", f"{type_folder('*')}/{ROTATION}"]
_OURS = [CLAIM, MANIFEST, f"{RECOMMENDATIONS}/{PARTS}", "_report/report.html", "_report/metrics.jsonl", "*.draft-*"]
_OURS += [f"{EDGE_SAMPLE}/*.parquet"]
_OURS += [folder + name for folder in ("", f"{CHANGES}/", f"{STATE}/") for name in _OF_A_TYPE]


class Publisher(Root):
    """A root whose lease this run holds, and which it may therefore change."""

    def __init__(self, lease: Lease) -> None:
        super().__init__(lease.out)
        self.lease = lease

    def recover(self, except_date: str) -> None:
        """Publishes a night that was cut off on its way out, and refuses to go on from one that has lost its manifest.

        `except_date` is the date that is about to be made.
        """
        try:
            pointed = self.latest_date()
        except DamagedError:  # it is written anew
            pointed = None
        if pointed and pointed not in (except_date, *self.dates()) and self.folder_of(pointed).files():
            raise DamagedError(
                f"The latest night, {self.folder_of(pointed)}, has lost its {MANIFEST}, so tonight cannot be checked "
                f"against it. Restore it, or make that night again with --date {pointed}, or delete its folder."
            )
        for staging in earlier_staging(self.lease):
            night = staging.sealed()
            if isinstance(night, NightManifest) and night.status != HELD_BACK and night.date not in self.dates():
                self.refuse_foreign(night.date)
                self.publish(staging, night)

    def is_intact(self, date: str) -> bool:
        """Returns whether the night of `date` is published, with every file as it was written."""
        if date not in self.dates():
            return False
        try:
            for problem in self.open(date).inventory.check(digests=True):
                log.warning("%s", problem)
        except DamagedError as error:
            log.warning("%s So that night is not used.", error.problem)
            return False
        return True

    def repair(self, except_date: str | None = None) -> None:
        """Mends what an interrupted run left.

        It points at the newest night, and removes half-made ones, but not that of `except_date`.
        """
        dates = self.dates()
        self._point_at(dates[-1] if dates else None)
        for date in set(self.claimed_dates()) - {*dates, except_date}:
            self._remove(date)

    def refuse_foreign(self, date: str) -> None:
        """Refuses a date whose folder holds a file that `nightly` did not write."""
        if foreign := self._foreign(date):
            raise InputError(f"{self.folder_of(date)} holds {foreign}, which `nightly` did not write. Move it away.")

    def publish(self, staging: StagingArea, night: NightManifest) -> None:
        """Moves a sealed night into the root. If it replaces one, the pointer leaves that one first."""
        date, dates = night.date, self.dates()
        self.refuse_foreign(date)
        if date in dates:
            self.lease.require_deleting()
            self._point_at(max(set(dates) - {date}, default=None))
        staging.publish(self.lease, night, _DATA, f"date={date}")
        self._point_at(max([date, *dates]))
        self.record(night)
        self.lease.remove(f"{HELD}/{date}")

    def hold(self, staging: StagingArea, night: NightManifest) -> Folder:
        """Moves a night that failed its checks to where readers of the root do not see it, and returns that folder."""
        staging.publish(self.lease, night, _DATA, folder_of := f"{HELD}/{night.date}")
        self.record(night)
        return self.folder / folder_of

    def prune(self, keep: int, except_date: str) -> None:
        """Removes all but the newest `keep` nights and that of `except_date`, and the held-back nights before them."""
        dates = self.dates()
        for date in dates[:-keep]:
            if foreign := self._foreign(date):
                log.warning("%s is kept, because it holds %s, which is not ours.", self.folder_of(date), foreign)
            elif date != except_date:
                self._remove(date)
        for date in (self.folder / HELD).names():
            if date < dates[-keep:][0] and is_night(self.folder / HELD / date):
                self.lease.remove(f"{HELD}/{date}")

    def record(self, night: NightManifest) -> None:
        """Appends the night's line to the root's metrics, unless it is there."""
        from jobs.nightly.report import metrics_of

        before = self.folder.read(METRICS) if self.folder.exists(METRICS) else b""
        if (line := json.dumps(metrics_of(night)).encode() + b"\n") not in before:
            self.lease.write(METRICS, before + line)

    def history(self, before: str) -> list[dict[str, Any]]:
        """Returns the metrics of the nights that were published before a date, in order, those since removed too."""
        by_date = {}
        for line in (self.folder.read(METRICS) if self.folder.exists(METRICS) else b"").splitlines():
            try:
                night = json.loads(line)
                if (
                    night["status"] != HELD_BACK
                    and not night["backfill"]
                    and night["date"] < before
                    and night["checks"]
                ):
                    by_date[datetime.date.fromisoformat(night["date"])] = night
            except (ValueError, KeyError, TypeError):
                log.warning("A line of %s/%s is damaged, so the checks learn nothing from it.", self.folder, METRICS)
        return [by_date[date] for date in sorted(by_date)]

    def _foreign(self, date: str) -> str | None:
        patterns = _OURS if is_night(self.folder_of(date)) else []
        return next((f for f in self.folder_of(date).files() if not any(fnmatch.fnmatch(f, p) for p in patterns)), None)

    def _point_at(self, date: str | None) -> None:
        if not date:
            self.lease.remove(LATEST)
            return
        data = json.dumps({"date": date, "path": self.folder_of(date).url, "format_version": _POINTER_VERSION}).encode()
        if not self.folder.exists(LATEST) or data != self.folder.read(LATEST):
            self.lease.write(LATEST, data)

    def _remove(self, date: str) -> None:
        """Removes a night: by one rename on a local disk, and elsewhere the manifest first and the claim last."""
        night, name = self.folder_of(date), f"date={date}"
        if self._foreign(date):
            return
        if not is_local(night.url):
            self.lease.remove(f"{name}/{MANIFEST}")
            self.lease.remove(*(f"{name}/{inner}" for inner in night.names() if inner != CLAIM))
        self.lease.remove(name)
