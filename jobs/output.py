"""A job's output folder: finished, to be resumed, to be replaced, or not ours to touch."""

import fnmatch
from collections.abc import Callable
from typing import Any

from jobs.lease import LOCK, Lease
from jobs.settings import OutputSettings
from partitioning.errors import InputError
from partitioning.manifest import MANIFEST, read_manifest, write_manifest
from partitioning.progress import log
from partitioning.storage import Folder, is_local

CLAIM = "_job.json"
_CLAIM_VERSION = 1
_WORKING = ["_scratch", "_checkpoints", ".draft-*"]
_OURS = {
    "tables": ["nodes", "edges"],
    "graph": ["nodes", "edges"],
    "model": ["model.safetensors", "report.html", "metrics.jsonl"],
    "embeddings": ["part-?????.parquet", "_rotation.npy"],
}


def produce(
    out: Folder, kind: str, made_from: dict[str, Any], settings: OutputSettings, make: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """The manifest of `out`. If that is not finished, `make` first fills it and returns the manifest's content.

    `made_from` is all that decides the result, by the names that a user knows it by.
    """
    if _state(out, kind, made_from, settings.overwrite) == "finished":
        log.info("%s is already finished.", out)
        return read_manifest(out, kind)
    with Lease(out, settings.lock_seconds) as lease:
        state = _state(out, kind, made_from, settings.overwrite)  # it may have changed before we held it
        if state == "finished":
            return read_manifest(out, kind)
        if state == "new":
            _remove(out, [MANIFEST, *_WORKING, *_OURS[kind]])
            out.write_json(CLAIM, {"format_version": _CLAIM_VERSION, "kind": kind, "made_from": made_from})
        try:
            content = make()
        except InputError:
            # The input will change, so this work is of no use, and must not stand in the way of the next try.
            if not out.exists("_checkpoints"):
                lease.check()
                _remove(out, [*_WORKING, *_OURS[kind], CLAIM])
            raise
        lease.check()
        manifest = write_manifest(out, kind, content)
        _remove(out, _WORKING)
        return manifest


def shared(out: Folder, *inputs: Folder) -> list[str]:
    """Files that show whether another machine sees a job's folders, while `produce` holds `out`."""
    return [f"{out}/{CLAIM}", f"{out}/{LOCK}", *(f"{folder}/{MANIFEST}" for folder in inputs)]


def _remove(out: Folder, patterns: list[str]) -> None:
    names = out.names()
    for pattern in patterns:  # in order, so that a manifest is gone before what it describes
        for name in fnmatch.filter(names, pattern):
            out.remove(name)


def _state(out: Folder, kind: str, made_from: dict[str, Any], overwrite: bool) -> str:
    if out.is_file():
        raise InputError(f"{out} is a file. Give a folder as the output.")
    names = [name for name in out.names() if name != LOCK and not name.startswith(".")]
    if CLAIM not in names and not is_local(out.url):
        names = [name for name in names if (out / name).files()]  # some stores go on listing an emptied folder
    if not names:
        return "new"
    if CLAIM not in names:
        raise InputError(
            f"{out} holds files that this job did not write, such as {names[0]}. Give a new or empty folder."
        )
    try:
        claim = out.read_json(CLAIM)
        found, before = claim["kind"], dict(claim["made_from"])
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{out}/{CLAIM} is damaged. Give another folder, or remove this one.") from None
    if found != kind:
        raise InputError(f"{out} holds {found} files. Give the {kind} a folder of its own.")
    if overwrite:
        return "new"
    refuse_if_different(out, before, made_from)
    return "finished" if MANIFEST in names else "cut off"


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
