"""A root of nights. Every change to it leaves the pointer at a whole night, wherever it is cut off."""

import contextlib
import datetime
import fnmatch
import json
from typing import Any

from jobs.lease import Lease
from jobs.work import CLAIM, Work, earlier_work
from partitioning.embeddings import Embeddings
from partitioning.errors import DamagedError, InputError
from partitioning.manifest import MANIFEST, is_finished
from partitioning.progress import log
from partitioning.storage import Folder, is_local

LATEST, METRICS, HELD = "_latest.json", "_metrics.jsonl", "_held"
HELD_BACK = "held back"
NIGHT_CLAIM = {"format_version": 1, "kind": "night", "made_from": {}}
_POINTER_VERSION = 1
_PART = "part-?????.parquet"
_DATA = [_PART, f"_changes/{_PART}", f"_state/{_PART}", "_rotation.npy", "_report/report.html", "_report/metrics.jsonl"]
_OURS = [CLAIM, MANIFEST, *_DATA, "*.draft-*"]
_UNREADABLE = FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError


def open_embeddings(folder: Folder) -> Embeddings:
    """A folder of embeddings, or a root's latest night."""
    root = Root(folder)
    if date := root.pointed_at():
        return root.open(date)
    if folder.exists(HELD):
        raise InputError(f"{folder} has no published night. Those that were held back are in {folder / HELD}.")
    return Embeddings.open(folder)


class Root:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    def place(self, date: str) -> Folder:
        return self.folder / f"date={date}"

    def pointed_at(self) -> str | None:
        """The date in `_latest.json`, if there is that file."""
        try:
            return datetime.date.fromisoformat(self.folder.read_json(LATEST)["date"]).isoformat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, KeyError, TypeError):
            raise DamagedError(
                f"{self.folder}/{LATEST} is cut off or damaged. Restore it, or run `sagepipe nightly` for the latest "
                "date again, which writes it anew."
            ) from None

    def _claimed(self) -> list[str]:
        dates = [name.removeprefix("date=") for name in self.folder.names() if name.startswith("date=")]
        return [date for date in dates if _is_night(self.place(date))]

    def nights(self) -> list[str]:
        """The dates of the published nights, in order."""
        return [date for date in self._claimed() if is_finished(self.place(date))]

    def open(self, date: str) -> Embeddings:
        return Embeddings.open(self.place(date))

    def aligned(self, model: str) -> Embeddings | None:
        """The newest night that `model` made in the current space."""
        space = None
        for night in map(self.open, reversed(self.nights())):
            space = space or night.manifest["space"]
            if (night.manifest["model"], night.manifest["space"]) == (model, space):
                return night
        return None


class Publisher(Root):
    """A root whose lease we hold."""

    def __init__(self, lease: Lease) -> None:
        super().__init__(lease.out)
        self.lease = lease

    def recover(self, but: str) -> None:
        """Publishes a night that was cut off on its way out, and refuses to go on from one that has lost its manifest.

        `but` is the date that is about to be made.
        """
        try:
            pointed = self.pointed_at()
        except DamagedError:  # it is written anew
            pointed = None
        if pointed and pointed not in (but, *self.nights()) and self.place(pointed).files():
            raise DamagedError(
                f"The latest night, {self.place(pointed)}, has lost its {MANIFEST}, so tonight cannot be checked "
                f"against it. Restore it, or make that night again with --date {pointed}, or delete its folder."
            )
        for work in earlier_work(self.lease):
            night = work.sealed()
            if night and night["status"] != HELD_BACK and night["date"] not in self.nights():
                self.refuse_foreign(night["date"])
                self.publish(work, night)

    def whole(self, date: str) -> bool:
        """Whether that night is published, with every file as it was written."""
        if date not in self.nights():
            return False
        try:
            for problem in self.open(date).inventory.check(digests=True):
                log.warning("%s", problem)
        except DamagedError as error:
            log.warning("%s So that night is not used.", error.problem)
            return False
        return True

    def settle(self, but: str | None = None) -> None:
        """Mends what a run that was cut off left: the pointer names the newest night, and half nights are gone."""
        dates = self.nights()
        self._point_at(dates[-1] if dates else None)
        for date in set(self._claimed()) - {*dates, but}:
            self._remove(date)

    def refuse_foreign(self, date: str) -> None:
        if foreign := self._foreign(date):
            raise InputError(f"{self.place(date)} holds {foreign}, which `nightly` did not write. Move it away.")

    def publish(self, work: Work, night: dict[str, Any]) -> None:
        date, dates = night["date"], self.nights()
        self.refuse_foreign(date)
        if date in dates:
            self.lease.require_deleting()
            self._point_at(max(set(dates) - {date}, default=None))
        work.publish(self.lease, night, _DATA, f"date={date}")
        self._point_at(max([date, *dates]))
        self.record(night)
        self.lease.remove(f"{HELD}/{date}")

    def hold(self, work: Work, night: dict[str, Any]) -> Folder:
        work.publish(self.lease, night, _DATA, place := f"{HELD}/{night['date']}")
        self.record(night)
        return self.folder / place

    def prune(self, keep: int, but: str) -> None:
        dates = self.nights()
        for date in dates[:-keep]:
            if foreign := self._foreign(date):
                log.warning("%s is kept, because it holds %s, which is not ours.", self.place(date), foreign)
            elif date != but:
                self._remove(date)
        for date in (self.folder / HELD).names():
            if date < dates[-keep:][0] and _is_night(self.folder / HELD / date):
                self.lease.remove(f"{HELD}/{date}")

    def record(self, night: dict[str, Any]) -> None:
        from jobs.report.night import metrics_of

        before = self.folder.read(METRICS) if self.folder.exists(METRICS) else b""
        if (line := json.dumps(metrics_of(night)).encode() + b"\n") not in before:
            self.lease.write(METRICS, before + line)

    def _foreign(self, date: str) -> str | None:
        patterns = _OURS if _is_night(self.place(date)) else []
        return next((f for f in self.place(date).files() if not any(fnmatch.fnmatch(f, p) for p in patterns)), None)

    def _point_at(self, date: str | None) -> None:
        if not date:
            self.lease.remove(LATEST)
            return
        data = json.dumps({"date": date, "path": self.place(date).url, "format_version": _POINTER_VERSION}).encode()
        if not self.folder.exists(LATEST) or data != self.folder.read(LATEST):
            self.lease.write(LATEST, data)

    def _remove(self, date: str) -> None:
        """One rename on a local disk. Elsewhere the manifest goes first and the claim last."""
        night, name = self.place(date), f"date={date}"
        if self._foreign(date):
            return
        if not is_local(night.url):
            self.lease.remove(f"{name}/{MANIFEST}")
            self.lease.remove(*(f"{name}/{inner}" for inner in night.names() if inner != CLAIM))
        self.lease.remove(name)


def _is_night(folder: Folder) -> bool:
    """Either file will do, so that damage to one does not hide a night from the checks of the next."""
    with contextlib.suppress(*_UNREADABLE):
        if folder.read_json(CLAIM)["kind"] == NIGHT_CLAIM["kind"]:
            return True
    with contextlib.suppress(*_UNREADABLE):
        return "measured" in folder.read_json(MANIFEST)
    return _is_being_removed(folder)


def _is_being_removed(folder: Folder) -> bool:
    return not is_local(folder.url) and folder.files() == [CLAIM] and not folder.has_json(CLAIM)
