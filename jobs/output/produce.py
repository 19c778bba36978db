"""Produces a job's output folder: reuses a finished result, resumes or replaces one, or refuses a foreign folder."""

import contextlib
import functools
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, Literal, TypeVar

from jobs.common import OutputSettings
from jobs.output.lease import Lease
from jobs.output.removal import refuse_in_the_way
from jobs.output.staging import StagingArea, earlier_staging, staging_area, tidy
from partitioning.formats.checkpoint import is_checkpoint_file
from partitioning.formats.layout import CHECKPOINTS, CLAIM, LOCK, MANIFEST, WORK
from partitioning.formats.manifest import FORMAT_VERSIONS, Claim, Manifest, is_finished
from partitioning.formats.ownership import claim_with_files, split_files
from partitioning.io import BusyError, DamagedError, Folder, InputError, fingerprint, is_local, log
from partitioning.io.storage import DRAFT_NAMES

M = TypeVar("M", bound=Manifest)


def produce(
    out: Folder,
    manifest_class: type[M],
    made_from: dict[str, Any],
    settings: OutputSettings,
    make: Callable[[StagingArea], M],
    only_validates: Collection[str] = (),
) -> M:
    """Returns the manifest of `out`. Unless that is finished and whole, `make` first stages a result to replace it.

    Args:
        out: The output.
        manifest_class: The kind of result.
        made_from: All that decides the result, under the names that a user knows it by.
        settings: Whether to overwrite, and the length of the lease.
        make: Writes the result to the staging area, and returns its manifest. Files that it writes in other threads or
            processes must be in that manifest's `contents`.
        only_validates: The entries of `made_from` that decide just whether the input is refused. Work that was done
            under other values of them is resumed.
    """
    kind = manifest_class.kind
    deciding = {name: value for name, value in made_from.items() if name not in only_validates}
    job = fingerprint([kind, FORMAT_VERSIONS[kind], deciding])  # work in an older format is not taken over
    reusable = functools.partial(_reusable, out, manifest_class, made_from, settings, only_validates)
    manifest = reusable()
    if manifest:
        _tidy_if_free(out, job, settings)
        return manifest
    try:
        with Lease(out, settings.lock_seconds) as lease:
            _finish_publishing(lease, kind)
            manifest = reusable()  # it may have changed meanwhile
            if not manifest:
                with staging_area(lease, job) as staging:
                    claim = Claim(kind, made_from)
                    manifest = staging.seal(_make(lease, claim, staging, make), claim)
                    staging.publish(lease, manifest)
            tidy(lease, _left_over(out))
            return manifest
    except BusyError:
        _tidy_if_free(out, job, settings)  # this run may have gone on writing checkpoints
        raise


def output_state(
    out: Folder,
    manifest_class: type[Manifest],
    made_from: dict[str, Any] | None,
    settings: OutputSettings,
    only_validates: Collection[str] = (),
) -> Literal["new", "resumed", "finished", "replaced"]:
    """Returns what `produce` would find at `out`, and refuses what it would refuse. It writes nothing.

    It takes the arguments of `produce`. With None for `made_from`, which may not be known yet, any result of the right
    kind is taken for this job's. Digests are not checked.
    """
    before = _made_from(out, manifest_class.kind)
    if before is None:
        return "new"
    if settings.overwrite:
        return "replaced"
    finished = is_finished(out)
    if made_from is not None:
        refuse_if_different(out, before, made_from, ignoring=() if finished else only_validates)
    return "finished" if finished else "resumed"


def shared_files(staging: StagingArea, *inputs: Folder) -> list[str]:
    """Returns files by which to check that another machine sees the job's staging area and its inputs."""
    return [staging.marker, *(folder.url_of(MANIFEST) for folder in inputs)]


def _make(lease: Lease, claim: Claim, staging: StagingArea, make: Callable[[StagingArea], M]) -> M:
    """Claims an unfinished output, runs `make`, and completes the manifest that it returns."""
    out = lease.out
    ours, foreign = split_files(out)
    refuse_in_the_way(out, foreign)
    if is_finished(out):
        lease.require_deleting()  # now, and not after the work
    else:
        lease.write_json(CLAIM, claim_with_files(claim, ours))
    try:
        with staging.staged.recording() as files:
            manifest = make(staging)
    except InputError:
        # The work is kept. But the input may well change, and the claim must not stand in the way of the next try.
        if _visible_names(out) == [CLAIM]:
            with contextlib.suppress(InputError):  # a role that may not delete
                lease.remove(CLAIM)
        raise
    return replace(manifest, contents=manifest.contents | files, made_from=claim.made_from)


def _finish_publishing(lease: Lease, kind: str) -> None:
    """Publishes the result of a run that died while publishing, since that run has withdrawn the old result."""
    if is_finished(lease.out):
        return
    for staging in earlier_staging(lease):
        manifest = staging.sealed()
        if manifest and manifest.kind == kind:
            staging.publish(lease, manifest)
            return


def _tidy_if_free(out: Folder, job: str, settings: OutputSettings) -> None:
    """Removes what a late or killed run left in a finished folder, but not the work of an --overwrite to be resumed."""
    if (WORK in out.names() or _left_over(out)) and is_finished(out):
        with contextlib.suppress(BusyError, InputError, OSError), Lease(out, settings.lock_seconds) as lease:
            if is_finished(out) and all(staging.job() in (job, None) for staging in earlier_staging(lease)):
                tidy(lease, _left_over(out))


def _left_over(out: Folder) -> list[str]:
    """Lists the checkpoints and the drafts in an output, which are of no use once it is finished."""
    checkpoints = [f"{CHECKPOINTS}/{name}" for name in (out / CHECKPOINTS).files() if is_checkpoint_file(name)]
    return checkpoints + [name for name in out.names() if DRAFT_NAMES.fullmatch(name)]


def _visible_names(out: Folder) -> list[str]:
    """Lists what lies in an output, but for the lease, the staging areas and hidden files."""
    return [name for name in out.names() if name not in (LOCK, WORK) and not name.startswith(".")]


def _reusable(
    out: Folder,
    manifest_class: type[M],
    made_from: dict[str, Any],
    settings: OutputSettings,
    only_validates: Collection[str],
) -> M | None:
    """Returns the manifest of `out` if that is this very job's finished result.

    Refuses a folder that may not be written.
    """
    if output_state(out, manifest_class, made_from, settings, only_validates) != "finished":
        return None
    manifest = manifest_class.read(out)
    try:
        for problem in manifest.inventory(out).check(digests=True):
            log.warning("%s", problem)
    except DamagedError as error:
        if manifest.kind == "model":  # training again need not give the weights that embeddings were made with
            raise
        log.warning("%s So it is made again.", error.problem)
        return None
    log.info("%s is already finished.", out)
    return manifest


def _made_from(out: Folder, kind: str) -> dict[str, Any] | None:
    """Returns what the folder's files were made from, or None if it has none."""
    if out.is_file():
        raise InputError(f"{out} is a file. Give a folder as the output.")
    names = _visible_names(out)
    if CLAIM not in names and not is_local(out.url):
        names = [name for name in names if (out / name).files()]  # some stores go on listing an emptied folder
    if not names or (names == [CLAIM] and not out.has_json(CLAIM)):
        return None
    claim = Claim.read(out)
    if claim:
        if claim.kind != kind:
            raise InputError(f"{out} holds {claim.kind} files. Give the {kind} a folder of its own.")
        return claim.made_from
    if CLAIM in names:
        raise InputError(f"{out}/{CLAIM} is damaged. Give another folder, or remove this one.")
    raise InputError(f"{out} holds files that this job did not write, such as {names[0]}. Give a new or empty folder.")


def refuse_if_different(
    out: Folder, before: dict[str, Any], made_from: dict[str, Any], ignoring: Collection[str] = ()
) -> None:
    """Refuses an output that was made from other inputs or settings, and names those that differ."""
    names_used = sorted({*before, *made_from} - set(ignoring))
    changed = [
        _change(name, before.get(name), made_from.get(name))
        for name in names_used
        if before.get(name) != made_from.get(name)
    ]
    if changed:
        raise InputError(
            f"{out} was made from other inputs or settings ({'; '.join(changed)}). Add --overwrite to replace "
            "it, or write somewhere else."
        )


def _change(name: str, before: Any, now: Any) -> str:
    if not name.startswith("--"):
        return f"another {name}"
    before, now = ("the default" if value is None else value for value in (before, now))
    return f"{name} was {before}, and is now {now}"
