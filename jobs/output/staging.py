"""Staging areas: each run makes its result in a folder of its own under `_work/`, and publishes it once it is whole.

A run never writes in another's area. It resumes by copying what a run of the same job left, and then removes the areas
of all earlier runs. Whatever one of those still writes is never read, and it has nothing left to publish from.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from jobs.output.lease import Lease
from jobs.output.removal import refuse_in_the_way, withdraw
from partitioning.formats.layout import CLAIM, MANIFEST, WORK
from partitioning.formats.manifest import STAGING_NAMES, Claim, Manifest
from partitioning.formats.ownership import claim_with_files, split_files
from partitioning.io import BusyError, Folder, InputError, for_each, log
from partitioning.io.storage import DRAFT, SCRATCH

M = TypeVar("M", bound=Manifest)
_STAGED = "out"
_NOT_TAKEN_OVER = {CLAIM, f"{_STAGED}/{MANIFEST}"}


@dataclass(frozen=True)
class StagingArea:
    """One run's folder. Its `_job.json` names the job, and is the first file to go when the area is removed."""

    folder: Folder

    @property
    def staged(self) -> Folder:
        """The folder in which the result is made."""
        return self.folder / _STAGED

    @property
    def marker(self) -> str:
        """The URL of a file that another machine sees only if it sees this area."""
        return self.folder.url_of(CLAIM)

    def job(self) -> str | None:
        """Returns the fingerprint of the job that this area belongs to, or None if the area is being removed."""
        try:
            return str(self.folder.read_json(CLAIM)["job"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    def seal(self, manifest: M, claim: Claim) -> M:
        """Stages the claim and then the manifest, which it returns. If this run dies now, the next one publishes it."""
        files = {name: digest for name, digest in manifest.contents.items() if not name.startswith(f"{SCRATCH}/")}
        manifest = replace(manifest, contents=dict(sorted(files.items())))
        manifest.inventory(self.staged).check(digests=False)
        self.staged.write_json(CLAIM, claim_with_files(claim, files))
        manifest.write(self.staged)
        return manifest

    def sealed(self) -> Manifest | None:
        """Returns the staged manifest, if there is one and every file that it names is whole."""
        try:
            manifest = Manifest.read(self.staged)
            damaged = manifest.inventory(self.staged).check(digests=True)
        except InputError:
            return None
        return manifest if self.job() and not damaged else None

    def publish(self, lease: Lease, manifest: Manifest, to: str = "") -> None:
        """Copies the sealed result to the output, or its folder `to`, in place of what sagepipe wrote there before."""
        target = lease.out / to
        names = list(manifest.contents)
        _, foreign = split_files(target)
        refuse_in_the_way(target, foreign, names)
        if to and not foreign and lease.swap_folder(self.staged, [CLAIM, *names, MANIFEST], to):
            return
        withdraw(lease, to)  # all old files go before a new one comes, so that a reader never finds some of each
        lease.copy(self.staged, [CLAIM], to)
        lease.copy(self.staged, names, to)
        lease.copy(self.staged, [MANIFEST], to)

    def remove(self) -> None:
        self.folder.remove(CLAIM)
        self.folder.remove()


def earlier_staging(lease: Lease) -> list[StagingArea]:
    """Lists the staging areas that other runs have left at the output."""
    folder = Folder(lease.out.url_of(WORK), staged=True)
    names = [name for name in folder.names() if STAGING_NAMES.fullmatch(name)]
    lease.check()  # so none of them is a later run's
    return [StagingArea(folder / name) for name in names]


def clear_staging(lease: Lease) -> None:
    for staging in earlier_staging(lease):
        staging.remove()
    (lease.out / WORK).remove_if_empty()


def tidy(lease: Lease, left_over: Sequence[str] = ()) -> None:
    """Removes all staging areas, and the files `left_over`. The result stands even if that fails."""
    try:
        lease.remove(*left_over)
        clear_staging(lease)
    except (OSError, InputError) as error:
        log.warning("%s is finished, but its temporary files could not be removed (%s).", lease.out, error)
    except BusyError:
        pass  # the run that took over does it


@contextlib.contextmanager
def staging_area(lease: Lease, job: str) -> Iterator[StagingArea]:
    """Yields this run's area, with what an earlier run of the same `job` has done.

    It is kept, for the next to take over.
    """
    earlier = earlier_staging(lease)
    staging = StagingArea(Folder(lease.out.url_of(WORK), staged=True) / lease.token)
    if earlier:
        lease.require_deleting()
    try:
        source = next((other.folder for other in earlier if other.job() == job), None)
        if source:
            names = [name for name in source.files() if DRAFT not in name]
            for_each(lambda name: _copy_if_there(source, name, staging.folder), set(names) - _NOT_TAKEN_OVER)
        staging.folder.write_json(CLAIM, {"job": job})
        lease.check()
        for other in earlier:
            other.remove()
        yield staging
    except Exception:
        with contextlib.suppress(Exception):
            if not staging.job():  # the next run has removed the folder, and this one went on writing
                staging.remove()
                (lease.out / WORK).remove_if_empty()
        raise


def _copy_if_there(source: Folder, name: str, target: Folder) -> None:
    with contextlib.suppress(FileNotFoundError):  # its receipt will show that it is missing
        source.link(name, target)
