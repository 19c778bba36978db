"""Changes a root of nights. Wherever a change is cut off, `_latest.json` still points at a whole night."""

import datetime
import json
from typing import Any

from jobs.output.lease import Lease
from jobs.output.removal import remove_result
from jobs.output.staging import StagingArea, earlier_staging
from partitioning.formats.layout import HELD, LATEST, METRICS
from partitioning.formats.manifest import CLAIM, MANIFEST, NightManifest
from partitioning.formats.nights import Root, is_night
from partitioning.formats.ownership import split_files
from partitioning.io import DamagedError, Folder, InputError, log, redacted

HELD_BACK = "held back"
_POINTER_VERSION = 1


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
        except DamagedError:
            if not self.claimed_dates():
                raise InputError(
                    f"{self.folder} holds {LATEST}, which `nightly` did not write. Move it, or give another --root."
                ) from None
            pointed = None  # it is written anew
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

    def repair(self, except_date: str | None = None) -> None:
        """Points at the newest night, and warns of any but that of `except_date` that has no manifest."""
        dates = self.dates()
        self._point_at(dates[-1] if dates else None)
        for date in sorted(set(self.claimed_dates()) - {*dates, except_date}):
            log.warning(
                f"{self.folder_of(date)} has no {MANIFEST}, so it does not count as a published night. Restore that "
                f"file, or make the night again with --date {date}, or delete its folder."
            )

    def refuse_foreign(self, date: str) -> None:
        """Refuses a date whose folder holds a file that `nightly` did not write."""
        foreign = self._foreign(date)
        if foreign:
            raise InputError(
                f"{self.folder_of(date)} holds {foreign}, which no night's manifest lists, so `nightly` did not write "
                "it as far as it can tell. Move it away."
            )

    def publish(self, staging: StagingArea, night: NightManifest) -> None:
        """Moves a sealed night into the root. If it replaces one, the pointer leaves that one first."""
        date = night.date
        dates = self.dates()
        self.refuse_foreign(date)
        if date in dates:
            self.lease.require_deleting()
            self._point_at(max(set(dates) - {date}, default=None))
        staging.publish(self.lease, night, f"date={date}")
        self._point_at(max([date, *dates]))
        self.record(night)
        self._remove_held(date)

    def hold(self, staging: StagingArea, night: NightManifest) -> Folder:
        """Moves a night that failed its checks to where readers of the root do not see it, and returns that folder."""
        name = f"{HELD}/{night.date}"
        folder = self.folder / name
        if not is_night(folder) and (folder.has_json(MANIFEST) or folder.has_json(CLAIM)):
            raise InputError(f"{folder} holds files that `nightly` did not write. Move them away.")
        staging.publish(self.lease, night, name)
        self.record(night)
        return folder

    def prune(self, keep: int, except_date: str) -> None:
        """Removes the nights before the newest `keep`, but not that of `except_date`. Held-back ones go too."""
        oldest_kept = self.dates()[-keep:][0]
        for date in self.claimed_dates():  # with any whose removal was cut off
            if date >= oldest_kept or date == except_date:
                continue
            foreign = self._foreign(date)
            if foreign:
                log.warning("%s is kept, because no manifest lists its %s.", self.folder_of(date), foreign)
            else:
                log.info("--keep %d removes %s.", keep, self.folder_of(date))
                remove_result(self.lease, f"date={date}")
        for date in self.held_dates():
            if date < oldest_kept:
                self._remove_held(date)

    def record(self, night: NightManifest) -> None:
        """Appends the night's line to the root's metrics, unless it is there."""
        from jobs.nightly.report import metrics_of

        before = self._metrics()
        line = json.dumps(metrics_of(night)).encode() + b"\n"
        if line not in before:
            self.lease.write(METRICS, before + line)

    def history(self, before: str) -> list[dict[str, Any]]:
        """Returns the metrics of the nights that were published before a date, in order, those since removed too."""
        by_date = {}
        for line in self._metrics().splitlines():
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
                log.warning(
                    "A line of %s/%s is damaged, so it is not used to adapt the checks' limits.", self.folder, METRICS
                )
        return [by_date[date] for date in sorted(by_date)]

    def _metrics(self) -> bytes:
        return self.folder.read(METRICS) if self.folder.exists(METRICS) else b""

    def _foreign(self, date: str) -> str | None:
        """Returns one of the files in a date's folder that `nightly` did not write, if it has any."""
        folder = self.folder_of(date)
        return min(split_files(folder)[1] if is_night(folder) else folder.files(), default=None)

    def _point_at(self, date: str | None) -> None:
        if not date:
            self.lease.remove(LATEST)
            return
        path = redacted(self.folder_of(date).url)
        data = json.dumps({"date": date, "path": path, "format_version": _POINTER_VERSION}).encode()
        if not self.folder.exists(LATEST) or data != self.folder.read(LATEST):
            self.lease.write(LATEST, data)

    def _remove_held(self, date: str) -> None:
        if is_night(self.folder / HELD / date):
            remove_result(self.lease, f"{HELD}/{date}")
