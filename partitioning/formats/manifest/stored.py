"""A manifest as the JSON in its file: its kind, format version and checksum."""

from typing import Any

from partitioning.formats.layout import CLAIM, MANIFEST
from partitioning.io import DamagedError, Folder, InputError, fingerprint

# Version 2 has `contents` and `made_from`, and its models may have a --layer. Version 3 has types and times.
# Version 4 has versions of nodes, edges that show from the next day, and models that read future dates.
FORMAT_VERSIONS = {"graph": 4, "model": 4, "embeddings": 4, "recommendations": 3, "tables": 2, "targets": 4}
WRITTEN_BY = {
    "graph": "partition",
    "model": "train",
    "embeddings": "embed",
    "recommendations": "recommend",
    "tables": "dataset",
    "targets": "targets",
}
_CHECKSUM = "checksum"
_MEND = "Restore it, or make it again with --overwrite."


def is_finished(folder: Folder) -> bool:
    """Returns whether the folder has a manifest, be it damaged or not."""
    return folder.has_json(MANIFEST)


def exact_kind(stored: dict[str, Any]) -> str:
    """Returns a manifest's `kind`, or "night" for the embeddings that `nightly` wrote."""
    return "night" if "date" in stored else str(stored["kind"])


def write_stored_manifest(folder: Folder, kind: str, fields: dict[str, Any]) -> None:
    stored = {"kind": kind, "format_version": FORMAT_VERSIONS[kind], **fields}
    folder.write_json(MANIFEST, stored | {_CHECKSUM: fingerprint(stored)})


def read_stored_manifest(folder: Folder, kind: str | None = None) -> dict[str, Any]:
    """Returns a manifest's JSON as it was written, once its checksum, its version and any given `kind` are right."""
    try:
        stored: dict[str, Any] = folder.read_json(MANIFEST)
        found_kind = stored["kind"]
        is_newer = stored["format_version"] > FORMAT_VERSIONS[found_kind]
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(_why_absent(folder, kind)) from None
    except (ValueError, KeyError, TypeError):
        raise DamagedError(f"{folder}/{MANIFEST} is damaged or is not sagepipe's.", advice=_MEND) from None
    if kind not in (None, found_kind):
        raise InputError(f"{folder} holds {found_kind} files, where the {kind} folder is needed. Check the path.")
    if is_newer:
        raise InputError(
            f"{folder} is in {found_kind} format version {stored['format_version']}, and this sagepipe reads up to "
            f"version {FORMAT_VERSIONS[found_kind]}. Upgrade sagepipe."
        )
    checksum = stored.pop(_CHECKSUM, None)
    if checksum != fingerprint(stored):
        raise DamagedError(f"{folder}/{MANIFEST} is damaged or was edited.", advice=_MEND)
    return stored


def _why_absent(folder: Folder, kind: str | None) -> str:
    if not folder.exists():
        return f"{folder} does not exist. Check the path."
    if folder.is_file():
        return f"{folder} is a file. Give the folder that holds it."
    if folder.exists(CLAIM):
        return f"{folder} has no {MANIFEST}: its job is running or was cut off. The same command finishes it."
    if kind is None:
        return f"{folder} holds no finished graph, model or embeddings: it has no {MANIFEST}."
    if is_finished(folder / kind):
        return f"{folder} is not itself the {kind} folder. Give {folder / kind}."
    return f"{folder} holds no finished {kind}: it has no {MANIFEST}. Run `sagepipe {WRITTEN_BY[kind]}` to make one."
