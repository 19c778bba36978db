"""Which files of an output sagepipe wrote. Only those may be deleted or replaced: a name alone proves nothing.

A finished folder's manifest lists them. Its claim lists them too, for while it has no manifest that can be read.
"""

import contextlib
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from partitioning.formats.layout import (
    CHANGES,
    CLAIM,
    MANIFEST,
    NIGHT_REPORT,
    REPORT,
    REPORT_METRICS,
    TRIALS,
    TUNED_SETTINGS,
)
from partitioning.formats.manifest import Claim, Manifest, read_stored_manifest
from partitioning.io import Folder, InputError

_EDITABLE = {TUNED_SETTINGS, TRIALS}  # once the user has changed one of these, it is theirs


def claim_with_files(claim: Claim, files: Iterable[str]) -> dict[str, Any]:
    """Returns the JSON of a claim that lists `files` as ours."""
    return asdict(claim) | {"files": sorted(files)}


def split_files(folder: Folder) -> tuple[set[str], set[str]]:
    """Returns the folder's files that sagepipe wrote, and all others. The manifest and the claim are in neither."""
    present = set(folder.files()) - {CLAIM, MANIFEST}
    try:
        manifest = Manifest.read(folder)
        stored = read_stored_manifest(folder)
    except InputError:
        listed = _listed_in_claim(folder)
    else:
        listed = set(manifest.contents)
        if stored["format_version"] == 1:
            listed |= _unlisted_in_version_1(stored)
        editable = _EDITABLE & listed & present
        listed -= {name for name in editable if folder.digest(name) != manifest.contents[name]}
    return present & listed, present - listed


def _listed_in_claim(folder: Folder) -> set[str]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return set(folder.read_json(CLAIM)["files"])
    return set()


def _unlisted_in_version_1(stored: dict[str, Any]) -> set[str]:
    """Returns the files that format version 1 wrote without naming them in the manifest."""
    if stored["kind"] == "model":
        return {REPORT, REPORT_METRICS}
    if "date" in stored:  # a night
        reports = {f"{NIGHT_REPORT}/{name}" for name in (REPORT, REPORT_METRICS)}
        return reports | {f"{CHANGES}/{name}" for name in stored["files"]}
    return set()
