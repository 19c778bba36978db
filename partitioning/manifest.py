"""`_manifest.json`: written last, it says that a folder is finished, what it holds and in which format."""

import hashlib
import json
from typing import Any

from partitioning.errors import DamagedError, InputError
from partitioning.storage import Folder

MANIFEST = "_manifest.json"
# Version 2 has `contents`, and its models may have a --layer. docs/formats.md says how version 1 is read.
FORMAT_VERSIONS = {"graph": 2, "model": 2, "embeddings": 2, "tables": 2}
_MADE_BY = {"graph": "partition", "model": "train", "embeddings": "embed", "tables": "dataset"}
_CHECKSUM = "checksum"


def fingerprint(value: Any) -> str:
    """A short digest of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def is_finished(folder: Folder) -> bool:
    return folder.has_json(MANIFEST)


def write_manifest(folder: Folder, kind: str, content: dict[str, Any]) -> dict[str, Any]:
    manifest = {"kind": kind, "format_version": FORMAT_VERSIONS[kind], **content}
    manifest = json.loads(json.dumps(manifest))
    folder.write_json(MANIFEST, {**manifest, _CHECKSUM: fingerprint(manifest)})
    return manifest


def read_manifest(folder: Folder, kind: str | None = None) -> dict[str, Any]:
    """The manifest of a finished folder, which must be of `kind` if that is given."""
    try:
        manifest: dict[str, Any] = folder.read_json(MANIFEST)
        found, version = manifest["kind"], manifest["format_version"]
        newer = version > FORMAT_VERSIONS[found]
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(_why_absent(folder, kind)) from None
    except (ValueError, KeyError, TypeError):
        raise DamagedError(
            f"{folder}/{MANIFEST} is damaged or is not sagepipe's. Restore it, or make it again with --overwrite."
        ) from None
    if kind not in (None, found):
        raise InputError(f"{folder} holds {found} files, where the {kind} folder is needed. Check the path.")
    if newer:
        raise InputError(
            f"{folder} is in {found} format version {version}, and this sagepipe reads up to version "
            f"{FORMAT_VERSIONS[found]}. Upgrade sagepipe."
        )
    if manifest.pop(_CHECKSUM, None) != fingerprint(manifest):
        raise DamagedError(
            f"{folder}/{MANIFEST} is damaged or was edited. Restore it, or make it again with --overwrite."
        )
    return manifest


def _why_absent(folder: Folder, kind: str | None) -> str:
    if not folder.exists():
        return f"{folder} does not exist. Check the path."
    if folder.is_file():
        return f"{folder} is a file. Give the folder that holds it."
    if folder.exists("_job.json"):
        return f"{folder} has no {MANIFEST}: its job is running or was cut off. The same command finishes it."
    if kind is None:
        return f"{folder} holds no finished graph, model or embeddings: it has no {MANIFEST}."
    if is_finished(folder / kind):
        return f"{folder} is not itself the {kind} folder. Give {folder / kind}."
    return f"{folder} holds no finished {kind}: it has no {MANIFEST}. Run `sagepipe {_MADE_BY[kind]}` to make one."
