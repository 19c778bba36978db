"""A job's output folder: finished, to be resumed, to be mended or replaced, or not ours to touch."""

import contextlib
from collections.abc import Callable, Collection
from typing import Any

from jobs.lease import LOCK, Lease
from jobs.settings import OutputSettings
from jobs.work import CLAIM, WORK, Work, earlier_work, matching, tidy, working
from partitioning.errors import BusyError, DamagedError, InputError
from partitioning.inventory import CHECKPOINTS, Inventory
from partitioning.manifest import MANIFEST, fingerprint, is_finished, read_manifest
from partitioning.progress import log
from partitioning.receipts import SCRATCH
from partitioning.storage import DRAFT, Folder, is_local

_CLAIM_VERSION = 1
_LEFT_OVER = [CHECKPOINTS, SCRATCH, f"{DRAFT}*"]
_OURS = {
    "tables": ["nodes/*", "edges/*"],
    "graph": ["nodes/*", "edges/*"],
    "model": ["model.safetensors", "report.html", "metrics.jsonl"],
    "embeddings": ["part-?????.parquet", "_rotation.npy"],
}


def produce(
    out: Folder,
    kind: str,
    made_from: dict[str, Any],
    settings: OutputSettings,
    make: Callable[[Work], dict[str, Any]],
    only_judges: Collection[str] = (),
) -> dict[str, Any]:
    """The manifest of `out`. Unless that is finished and whole, `make` first stages a result, which then replaces it.

    `made_from` is all that decides the result, by the names that a user knows it by. Those named in `only_judges`
    decide just whether the input is refused, so work that was done under other values of them is resumed.
    `make` returns the manifest's content, whose `contents` must have the files that it had written by other threads.
    """
    job = fingerprint([kind, {name: value for name, value in made_from.items() if name not in only_judges}])
    claim = {"format_version": _CLAIM_VERSION, "kind": kind, "made_from": made_from}
    if manifest := _reusable(out, kind, made_from, settings.overwrite):
        _tidy_if_free(out, job, settings)
        return manifest
    try:
        with Lease(out, settings.lock_seconds) as lease:
            _finish_publishing(lease, kind)
            manifest = _reusable(out, kind, made_from, settings.overwrite)  # it may have changed before we held it
            if not manifest:
                with working(lease, job) as work:
                    manifest = work.seal(kind, _make(lease, claim, work, make) | {"made_from": made_from}, claim)
                    work.publish(lease, manifest, _OURS[kind])
            tidy(lease, _LEFT_OVER)
            return manifest
    except BusyError:
        _tidy_if_free(out, job, settings)  # this run may have gone on writing checkpoints
        raise


def shared(work: Work, *inputs: Folder) -> list[str]:
    """Files that show whether another machine sees a job's folders."""
    return [work.marker, *(folder.url_of(MANIFEST) for folder in inputs)]


def _make(lease: Lease, claim: dict[str, Any], work: Work, make: Callable[[Work], dict[str, Any]]) -> dict[str, Any]:
    out = lease.out
    if replacing := is_finished(out):
        lease.require_deleting()  # now, and not after the work
    else:
        lease.write_json(CLAIM, claim)
    try:
        with work.staged.recording() as files:
            content = make(work)
    except InputError:
        # The work is kept. But the input may well change, and the claim must not stand in the way of the next try.
        if not replacing and not matching(out, [CHECKPOINTS, *_OURS[claim["kind"]]]):
            with contextlib.suppress(InputError):  # a role that may not delete
                lease.remove(CLAIM)
        raise
    return content | {"contents": content.get("contents", {}) | files}


def _finish_publishing(lease: Lease, kind: str) -> None:
    """A run that was cut off while it published has withdrawn the old result. So its own must not be lost."""
    for work in () if is_finished(lease.out) else earlier_work(lease):
        if (manifest := work.sealed()) and manifest["kind"] == kind:
            work.publish(lease, manifest, _OURS[kind])
            return


def _tidy_if_free(out: Folder, job: str, settings: OutputSettings) -> None:
    """Removes what a late or killed run left in a finished folder, but not the work of an --overwrite to be resumed."""
    if matching(out, [WORK, *_LEFT_OVER]) and is_finished(out):
        with contextlib.suppress(BusyError, InputError, OSError), Lease(out, settings.lock_seconds) as lease:
            if is_finished(out) and all(work.job() in (job, None) for work in earlier_work(lease)):
                tidy(lease, _LEFT_OVER)


def _reusable(out: Folder, kind: str, made_from: dict[str, Any], overwrite: bool) -> dict[str, Any] | None:
    """The manifest of `out`, if that is this very job's finished result. Refuses a folder that we may not write."""
    before = _made_from(out, kind)
    if before is None or overwrite:
        return None
    refuse_if_different(out, before, made_from)
    if not is_finished(out):
        return None
    manifest = read_manifest(out, kind)
    try:
        for problem in Inventory.of(out, kind, manifest).check(digests=True):
            log.warning("%s", problem)
    except DamagedError as error:
        if kind == "model":  # training again need not give the weights that embeddings were made with
            raise
        log.warning("%s So it is made again.", error.problem)
        return None
    log.info("%s is already finished.", out)
    return manifest


def _made_from(out: Folder, kind: str) -> dict[str, Any] | None:
    """What the folder's files were made from, or None if it has none."""
    if out.is_file():
        raise InputError(f"{out} is a file. Give a folder as the output.")
    names = [name for name in out.names() if name not in (LOCK, WORK) and not name.startswith(".")]
    if CLAIM not in names and not is_local(out.url):
        names = [name for name in names if (out / name).files()]  # some stores go on listing an emptied folder
    if not names or (names == [CLAIM] and not out.has_json(CLAIM)):
        return None
    for read in (read_manifest, lambda folder: folder.read_json(CLAIM)):  # a manifest of version 1 does not say
        try:
            claim = read(out)
            found, before = "night" if "date" in claim else claim["kind"], dict(claim["made_from"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            continue
        if found != kind:
            raise InputError(f"{out} holds {found} files. Give the {kind} a folder of its own.")
        return before
    if CLAIM in names:
        raise InputError(f"{out}/{CLAIM} is damaged. Give another folder, or remove this one.")
    raise InputError(f"{out} holds files that this job did not write, such as {names[0]}. Give a new or empty folder.")


def refuse_if_different(out: Folder, before: dict[str, Any], made_from: dict[str, Any]) -> None:
    names_used = sorted(before.keys() | made_from.keys())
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
    return (
        f"{name} was {'the default' if before is None else before}, and is now {'the default' if now is None else now}"
    )
