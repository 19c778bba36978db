"""Removes what sagepipe wrote to an output, and nothing else. A user's file stays, or the job is refused."""

import fnmatch
import posixpath
from collections.abc import Collection
from pathlib import PurePosixPath

from jobs.output.lease import Lease
from partitioning.formats.layout import CLAIM, MANIFEST, PARTS, type_folder
from partitioning.formats.manifest import Claim
from partitioning.formats.ownership import claim_with_files, split_files
from partitioning.io import Folder, InputError, is_local


def refuse_in_the_way(folder: Folder, foreign: set[str], names: Collection[str] = ()) -> None:
    """Refuses a `foreign` file that writing `names` would replace, or that readers would take for our data."""
    needed = {*names, *(str(parent) for name in names for parent in PurePosixPath(name).parents)}
    for file in sorted(foreign):
        path = PurePosixPath(file)
        is_part = fnmatch.fnmatch(file, PARTS) or fnmatch.fnmatch(file, f"{type_folder('*')}/{PARTS}")
        if is_part or file in needed or any(str(parent) in names for parent in path.parents):
            raise InputError(
                f"{folder.url_of(file)} is in the way of the result. No manifest lists it as a file that sagepipe "
                "wrote, so it is not replaced. Move it away and run the same command again, or write somewhere else."
            )


def withdraw(lease: Lease, name: str = "") -> None:
    """Removes the manifest of the output, or of its folder `name`, and then the files that it listed.

    The claim lists them first, so that if this run is cut off, the next one still knows which are ours.
    """
    folder = lease.out / name
    ours, _ = split_files(folder)
    claim = Claim.read(folder)
    if ours and claim:
        lease.write_json(posixpath.join(name, CLAIM), claim_with_files(claim, ours))
    lease.remove(posixpath.join(name, MANIFEST))
    lease.remove(*(posixpath.join(name, file) for file in sorted(ours)))


def remove_result(lease: Lease, name: str) -> None:
    """Removes the result in the output's folder `name`: in one step where it can be, and otherwise the claim last."""
    folder = lease.out / name
    _, foreign = split_files(folder)
    if is_local(folder.url) and not foreign:
        lease.remove(name)
    else:
        withdraw(lease, name)
        lease.remove(f"{name}/{CLAIM}")
