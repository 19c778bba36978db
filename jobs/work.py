"""A run's own folder under its output's `_work/`, where the result is staged until it is whole and can be published.

A run never writes in another's folder. It resumes by copying what a run of the same job left, and then removes the
folders of all earlier runs. Whatever one of those still writes is never read, and it has nothing left to publish from.
"""

import contextlib
import fnmatch
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jobs.lease import Lease
from partitioning.errors import BusyError, InputError
from partitioning.inventory import Inventory
from partitioning.manifest import MANIFEST, is_finished, read_manifest, write_manifest
from partitioning.progress import log
from partitioning.receipts import SCRATCH
from partitioning.storage import DRAFT, Folder, for_each

WORK = "_work"
CLAIM = "_job.json"
"""In an output, it says what that is made from. In a work folder, it names the job, and is the first file to go."""
_STAGED = "out"
_NOT_TAKEN_OVER = {CLAIM, f"{_STAGED}/{MANIFEST}"}
_RUNS = re.compile(rf"({re.escape(DRAFT)}|removed-|[0-9-]{{11}})?[0-9a-f]{{32}}")  # as any release has named them


@dataclass(frozen=True)
class Work:
    folder: Folder

    @property
    def staged(self) -> Folder:
        """Where the result is made."""
        return self.folder / _STAGED

    @property
    def marker(self) -> str:
        """A file that another machine sees only if it sees this folder."""
        return self.folder.url_of(CLAIM)

    def job(self) -> str | None:
        try:
            return str(self.folder.read_json(CLAIM)["job"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    def seal(self, kind: str, content: dict[str, Any], claim: dict[str, Any]) -> dict[str, Any]:
        """Stages the claim and then the manifest, which it returns. From here on, the next run would publish for us."""
        files = {name: digest for name, digest in content["contents"].items() if not name.startswith(f"{SCRATCH}/")}
        content = content | {"contents": dict(sorted(files.items()))}
        Inventory.of(self.staged, kind, content).check(digests=False)
        self.staged.write_json(CLAIM, claim)
        return write_manifest(self.staged, kind, content)

    def sealed(self) -> dict[str, Any] | None:
        """The staged manifest, if all that it names is whole."""
        try:
            manifest = read_manifest(self.staged)
            damaged = Inventory.of(self.staged, manifest["kind"], manifest).check(digests=True)
        except InputError:
            return None
        return manifest if self.job() and not damaged else None

    def publish(self, lease: Lease, manifest: dict[str, Any], ours: Sequence[str], to: str = "") -> None:
        """Copies the sealed result to the output, or its folder `to`. The files there that match `ours` go first."""
        target, names, at = lease.out / to, list(manifest["contents"]), f"{to}/" * bool(to)
        if to and lease.swap_folder(self.staged, [CLAIM, *names, MANIFEST], to):
            return
        if is_finished(target):
            lease.remove(at + MANIFEST)
        lease.copy(self.staged, [CLAIM], to)
        # All old files go before a new one comes, so that a reader never finds some of each.
        lease.remove(*(at + name for name in matching(target, ours)))
        lease.copy(self.staged, names, to)
        lease.copy(self.staged, [MANIFEST], to)

    def remove(self) -> None:
        self.folder.remove(CLAIM)
        self.folder.remove()


def matching(folder: Folder, patterns: Sequence[str]) -> list[str]:
    """The files that have one of the patterns, each of which is a name or a folder and a name."""
    found = []
    for pattern in patterns:
        inner, slash, name = pattern.rpartition("/")
        found += [inner + slash + each for each in fnmatch.filter((folder / inner).names(), name)]
    return found


def earlier_work(lease: Lease) -> list[Work]:
    """What other runs have left at the output."""
    folder = Folder(lease.out.url_of(WORK), staged=True)
    names = [name for name in folder.names() if _RUNS.fullmatch(name)]
    lease.check()  # so none of them is a later run's
    return [Work(folder / name) for name in names]


def clear_work(lease: Lease) -> None:
    for work in earlier_work(lease):
        work.remove()
    (lease.out / WORK).remove_if_empty()


def tidy(lease: Lease, left_over: Sequence[str] = ()) -> None:
    """Removes all work, and what else matches `left_over`. The result stands even if that fails."""
    try:
        lease.remove(*matching(lease.out, left_over))
        clear_work(lease)
    except (OSError, InputError) as error:
        log.warning("%s is finished, but the files of its making could not be removed (%s).", lease.out, error)
    except BusyError:
        pass  # the run that took over does it


@contextlib.contextmanager
def working(lease: Lease, job: str) -> Iterator[Work]:
    """This run's folder, with what an earlier run of the same `job` has done. It stays, for the next to take over."""
    earlier, work = earlier_work(lease), Work(Folder(lease.out.url_of(WORK), staged=True) / lease.token)
    if earlier:
        lease.require_deleting()
    try:
        if source := next((other.folder for other in earlier if other.job() == job), None):
            names = [name for name in source.files() if DRAFT not in name]
            for_each(lambda name: _copy_if_there(source, name, work.folder), set(names) - _NOT_TAKEN_OVER)
        work.folder.write_json(CLAIM, {"job": job})
        lease.check()
        for other in earlier:
            other.remove()
        yield work
    except Exception:
        with contextlib.suppress(Exception):
            if not work.job():  # the next run has removed the folder, and this one went on writing
                work.remove()
                (lease.out / WORK).remove_if_empty()
        raise


def _copy_if_there(source: Folder, name: str, target: Folder) -> None:
    with contextlib.suppress(FileNotFoundError):  # its receipt will show that it is missing
        source.copy(name, target)
