"""Keeps in a root the graph and the model of its latest night, for `serve` and `explain --root`."""

import re
from dataclasses import replace

from jobs.output.lease import Lease
from jobs.output.removal import remove_result
from jobs.output.staging import StagingArea
from partitioning.formats.layout import CLAIM, INPUTS, MANIFEST, REPORT, REPORT_METRICS
from partitioning.formats.manifest import Claim, Manifest
from partitioning.formats.nights import INPUT_KINDS, Root
from partitioning.formats.ownership import claim_with_files
from partitioning.io import Folder, InputError, for_each, log

_NIGHT_ID = re.compile("[0-9a-f]{32}")


def staged_input(staging: StagingArea, kind: str) -> StagingArea:
    """Returns the part of a night's staging area that has its graph, or its model."""
    return StagingArea(staging.folder / kind)


def stage_copy(source: Folder, staging: StagingArea, kind: str) -> None:
    """Copies the last night's graph, or a model that may be on another store, into a night's staging area."""
    staged = staged_input(staging, kind).staged
    manifest = Manifest.read(source)
    inventory = manifest.inventory(source)

    def copy(name: str) -> None:
        if kind == "graph":  # it comes from the root itself, and may be large
            source.copy(name, staged)
        elif name not in (REPORT, REPORT_METRICS):
            staged.write(name, inventory.read(name))
        elif source.exists(name):  # no job needs it, so it may have been changed or removed
            staged.write(name, source.read(name))

    for_each(copy, manifest.contents)
    staged.write(MANIFEST, source.read(MANIFEST))


def keep_inputs(lease: Lease, staging: StagingArea, night_id: str) -> None:
    """Moves the staged graph and model into the root. That comes before their night, which a server may then load."""
    for kind in INPUT_KINDS:
        area = staged_input(staging, kind)
        manifest = Manifest.read(area.staged)
        present = set(area.staged.files())
        contents = {name: digest for name, digest in manifest.contents.items() if name in present}
        area.staged.write_json(CLAIM, claim_with_files(Claim(kind, {}), contents))
        area.publish(lease, replace(manifest, contents=contents), f"{INPUTS}/{night_id}/{kind}")


def remove_older_inputs(lease: Lease) -> None:
    """Removes the inputs of all nights but the latest. That night stands even if this fails."""
    root = Root(lease.out)
    try:
        latest_id = root.latest().manifest.id
        for night_id in (lease.out / INPUTS).names():
            for kind in INPUT_KINDS if night_id != latest_id and _NIGHT_ID.fullmatch(night_id) else ():
                folder = root.input_folder(night_id, kind)
                if folder.exists(CLAIM) or folder.exists(MANIFEST):
                    remove_result(lease, f"{INPUTS}/{night_id}/{kind}")
    except (OSError, InputError) as error:
        log.warning("The graph and the model of an earlier night could not be removed from %s (%s).", lease.out, error)
