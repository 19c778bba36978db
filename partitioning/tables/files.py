"""Which files a URL means, and whether they have changed since."""

import contextlib
import glob
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from urllib.parse import unquote

from partitioning.errors import InputError
from partitioning.storage import absolute, filesystem, is_local

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_ICEBERG = "metadata/*.metadata.json"
_FORMATS = {"_delta_log": "a Delta", _ICEBERG: "an Iceberg", ".hoodie": "a Hudi"}


@dataclass(frozen=True)
class TableFile:
    url: str
    size: int
    version: str
    hive: tuple[tuple[str, str | None], ...]  # columns that folder names such as split=train give

    def check_unchanged(self) -> None:
        fs, path = filesystem(self.url)
        try:
            same = _version(fs.info(path)) == self.version
        except FileNotFoundError:
            same = False
        if not same:
            raise changed_mid_job(self.url)


def changed_mid_job(url: str) -> InputError:
    return InputError(f"{url} changed while it was being read. Wait until its writer has finished, then run again.")


def list_files(url: str) -> list[TableFile]:
    """The data files of a file, folder or glob, without markers and checksums."""
    url = absolute(url)
    fs, path = filesystem(url)
    if fs.exists(path):
        root, matches = path, [path]
    elif glob.has_magic(path):
        root, matches = _before_pattern(path), fs.glob(path)
    else:
        raise InputError(f"{url} does not exist. Check the path.")
    if fs.isdir(root):
        _refuse_managed(fs, root.rstrip("/"), url)
    files = []
    for name, info in sorted(_files_under(fs, matches).items()):
        steps = name[len(root) :].strip("/").split("/")
        _refuse_marked(steps[:-1], url)
        if any(step.startswith(("_", ".")) and "=" not in step for step in steps) or name.endswith(("/", "$folder$")):
            continue
        pairs = [step.split("=", 1) for step in steps[:-1] if "=" in step]
        hive = tuple((unquote(key), None if value == _HIVE_NULL else unquote(value)) for key, value in pairs)
        files.append(
            TableFile(name if is_local(url) else fs.unstrip_protocol(name), info["size"], _version(info), hive)
        )
    if not files:
        raise InputError(f"{url} holds no data files. Check the path.")
    return files


def _refuse_managed(fs: Any, folder: str, url: str) -> None:
    """Looks in `folder`, and above it for as long as it may be a part of a table."""
    names = [name.rstrip("/").rsplit("/", 1)[-1] for name in fs.ls(folder or "/", detail=False)]
    if "metadata" in names and any(name.endswith(".metadata.json") for name in fs.find(f"{folder}/metadata")):
        names.append(_ICEBERG)
    _refuse_marked(names, url)
    parent, _, name = folder.rpartition("/")
    if parent and ("=" in name or name == "data"):
        with contextlib.suppress(PermissionError):
            _refuse_managed(fs, parent, url)


def _refuse_marked(names: list[str], url: str) -> None:
    for name in names:
        if name in _FORMATS:
            raise InputError(
                f"{url} is {_FORMATS[name]} table, whose folder keeps old files that would be read as current. Export "
                "its current rows as plain Parquet."
            )
        if name == "_temporary" or name.startswith(".spark-staging"):
            raise InputError(f"{url} is still being written by Spark, or its job failed: it has {name}. Wait for it.")


def _before_pattern(path: str) -> str:
    steps = path.split("/")
    return "/".join(steps[: next(i for i, step in enumerate(steps) if glob.has_magic(step))])


def _files_under(fs: Any, paths: list[str]) -> dict[str, dict[str, Any]]:
    found = {}
    for path in paths:
        listing = fs.find(path, detail=True) if fs.isdir(path) else {path: fs.info(path)}
        for name, info in listing.items():
            if info.get("islink") and fs.isdir(name):
                found.update(_files_under(fs, fs.ls(name + "/", detail=False)))
            else:
                found[name] = fs.info(name) if info.get("islink") else info
    return found


def _version(info: dict[str, Any]) -> str:
    """What a store tells of a file's content without reading it. Each store has its own word for that."""
    stamps = (info[key] for key in ("ETag", "etag", "generation", "mtime", "created") if info.get(key))
    stamp = next(stamps, "")  # a listing and a look-up may give one time in two forms
    return f"{info['size']}:{stamp.timestamp() if isinstance(stamp, datetime) else stamp}"
