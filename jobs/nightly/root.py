"""A root of nights. Every change to it leaves the pointer at a whole night, wherever it is cut off."""

import fnmatch
import json
import os
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jobs.lease import Lease
from jobs.output import CLAIM
from partitioning.embeddings import Embeddings
from partitioning.errors import InputError
from partitioning.manifest import MANIFEST
from partitioning.progress import log
from partitioning.storage import Folder, is_local

LATEST, METRICS, WORK, HELD = "_latest.json", "_metrics.jsonl", "_work", "_held"
NIGHT_CLAIM = {"format_version": 1, "kind": "night", "made_from": {}}
_POINTER_VERSION = 1
_OUR_WORK = re.compile(r"(removed|[0-9-]{10})-[0-9a-f]{32}")
_PART = "part-?????.parquet"
_OURS = [CLAIM, MANIFEST, _PART, f"_changes/{_PART}", f"_state/{_PART}", "_rotation.npy", "*.draft-*"]
_OURS += ["_report/report.html", "_report/metrics.jsonl"]


def open_embeddings(folder: Folder) -> Embeddings:
    """A folder of embeddings, or a root's latest night."""
    if folder.exists(HELD) and not folder.exists(LATEST):
        raise InputError(f"{folder} has no published night. Those that were held back are in {folder / HELD}.")
    return Embeddings.open(folder / f"date={folder.read_json(LATEST)['date']}" if folder.exists(LATEST) else folder)


class Root:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    def place(self, date: str) -> Folder:
        return self.folder / f"date={date}"

    def _claimed(self) -> list[str]:
        dates = [name.removeprefix("date=") for name in self.folder.names() if name.startswith("date=")]
        return [date for date in dates if _is_night(self.place(date))]

    def nights(self) -> list[str]:
        """The dates of the whole nights, in order."""
        return [date for date in self._claimed() if self.place(date).exists(MANIFEST)]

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

    def __init__(self, folder: Folder, lease: Lease) -> None:
        super().__init__(folder)
        self._lease = lease

    def settle(self) -> list[str]:
        """Finishes what a run that was cut off left: the pointer names the newest whole night. Returns their dates."""
        dates = self.nights()
        self._point_at(dates[-1] if dates else None)
        for date in set(self._claimed()) - set(dates):
            self._remove(date)
        return dates

    def refuse_foreign(self, date: str) -> None:
        if foreign := self._foreign(date):
            raise InputError(f"{self.place(date)} holds {foreign}, which `nightly` did not write. Move it away.")

    def publish(self, staged: Folder, date: str) -> None:
        dates = self.nights()
        if date in dates:
            self._point_at(max(set(dates) - {date}, default=None))
            self._remove(date)
        self._move(staged, self.place(date))
        self._point_at(max([date, *dates]))
        (self.folder / HELD).remove(date)

    def hold(self, staged: Folder, date: str) -> Folder:
        self._lease.check()
        (self.folder / HELD).remove(date)
        self._move(staged, held := self.folder / HELD / date)
        return held

    def prune(self, keep: int, but: str) -> None:
        dates = self.nights()
        for date in dates[:-keep]:
            if foreign := self._foreign(date):
                log.warning("%s is kept, because it holds %s, which is not ours.", self.place(date), foreign)
            elif date != but:
                self._remove(date)
        for date in (self.folder / HELD).names():
            if date < dates[-keep:][0] and _is_night(self.folder / HELD / date):
                (self.folder / HELD).remove(date)

    def record(self, metrics: dict[str, Any]) -> None:
        before = self.folder.read(METRICS) if self.folder.exists(METRICS) else b""
        if (line := json.dumps(metrics).encode() + b"\n") not in before:
            self.folder.write(METRICS, before, line)

    def clear_work(self, but: str | None = None) -> None:
        for name in (self.folder / WORK).names():
            if name != but and _OUR_WORK.fullmatch(name):
                self._lease.check()
                (self.folder / WORK / name).remove(CLAIM)  # without it, what is left is never resumed
                (self.folder / WORK).remove(name)

    def _foreign(self, date: str) -> str | None:
        patterns = _OURS if _is_night(self.place(date)) else []
        return next((f for f in self.place(date).files() if not any(fnmatch.fnmatch(f, p) for p in patterns)), None)

    def _point_at(self, date: str | None) -> None:
        pointer = date and {"date": date, "path": self.place(date).url, "format_version": _POINTER_VERSION}
        data = json.dumps(pointer).encode() if pointer else None
        if data != (self.folder.read(LATEST) if self.folder.exists(LATEST) else None):
            self._lease.replace(LATEST, data)

    def _move(self, source: Folder, target: Folder) -> None:
        """One rename on a local disk. Elsewhere the claim goes first and the manifest last."""
        self._lease.check()
        if is_local(source.url):
            Folder(os.path.dirname(source.url)).remove(CLAIM)  # the work has no result left to resume from
            os.makedirs(os.path.dirname(target.url), exist_ok=True)
            os.rename(source.url, target.url)
            return
        source.copy(CLAIM, target)

        def copy(name: str) -> None:
            self._lease.check()
            source.copy(name, target)

        with ThreadPoolExecutor(16) as threads:
            list(threads.map(copy, set(source.files()) - {CLAIM, MANIFEST}))
        copy(MANIFEST)

    def _remove(self, date: str) -> None:
        night = self.place(date)
        if self._foreign(date):
            return
        self._lease.check()
        if is_local(night.url):
            os.renames(night.url, f"{self.folder}/{WORK}/removed-{uuid.uuid4().hex}")
            return
        for name in sorted(night.files(), key=lambda name: (name != MANIFEST, name == CLAIM)):
            night.remove(name)


def _is_night(folder: Folder) -> bool:
    try:
        return bool(folder.read_json(CLAIM)["kind"] == NIGHT_CLAIM["kind"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return False
