"""Lists the files that a table's URL stands for.

A folder that cannot be read, or that keeps stale files, is refused.
"""

import contextlib
import fnmatch
import glob
import re
from typing import Any
from urllib.parse import unquote

from partitioning.io import InputError, filesystem, for_each, is_local
from partitioning.io.storage import absolute
from partitioning.io.versions import version_of
from partitioning.tables.files import TableFile
from partitioning.tables.lakes import DELTA_LOG, ICEBERG_METADATA, delta_files, iceberg_files

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_STALE = "whose folder keeps old files that would be read as current"
_EXPORT = f"{_STALE}. Export its current rows as Parquet, Delta or Iceberg."
_WHOLE = f"{_STALE}. Give the table's own folder, with no wildcard, and it is read by its log."
_MARKERS = {  # a name in a folder, and what that makes it
    DELTA_LOG: f"is a Delta table, {_WHOLE}",
    r"\.hoodie(_partition_metadata.*)?": f"is a Hudi table, {_EXPORT}",
    r"(base|delete_delta|delta_\d{7})_\d{7}(_.*)?|_orc_acid_version": f"is a Hive ACID table, {_EXPORT}",
    r"ducklake-[0-9a-f-]+(-delete)?\.parquet": f"is a DuckLake table, {_EXPORT}",
    "_spark_metadata": f"is a table of Spark's streaming, {_EXPORT}",
    r"_temporary|\.spark-staging.*": "is still being written by Spark, or its job failed. Wait for it.",
}

Entries = dict[str, dict[str, Any]]  # paths, and what the store tells of each


def list_files(url: str) -> list[TableFile]:
    """Lists the data files of a file, folder, glob, or Delta or Iceberg table, without markers and checksums."""
    url = absolute(url)
    fs, path = filesystem(url)
    if not fs.exists(path) and not glob.has_magic(path):
        raise InputError(f"{url} does not exist. Check the path.")
    if fs.isdir(path) and fs.exists(f"{path}/{DELTA_LOG}"):
        files = delta_files(url)
    elif url.endswith(ICEBERG_METADATA) or (fs.isdir(path) and _is_iceberg(fs, path)):
        files = iceberg_files(url)
    else:
        files = _plain_files(url)
    if not files:
        raise InputError(f"{url} holds no data files. Check the path, and that the table is not empty.")
    return files


def _plain_files(url: str) -> list[TableFile]:
    fs, path = filesystem(url)
    steps = path.rstrip("/").split("/")
    fixed = len(steps)  # the steps before any wildcard
    if not fs.exists(path):
        fixed = next(number for number, step in enumerate(steps) if glob.has_magic(step))
    root = "/".join(steps[:fixed])
    if fs.isfile(path):
        found = {path: fs.info(path)}
    else:
        _refuse_tables_above(fs, root)
        found = _walk(fs, root, steps[fixed:]) if fs.isdir(root or "/") else {}
    files = []
    for name, info in sorted(found.items()):
        file_url = name if is_local(url) else fs.unstrip_protocol(name)
        files.append(TableFile(file_url, info["size"], version_of(info), _hive_columns(name[len(root) :])))
    return files


def _hive_columns(path: str) -> tuple[tuple[str, str | None], ...]:
    """Returns the columns and values that folders such as split=train give to a file below them."""
    pairs = [step.split("=", 1) for step in path.split("/")[:-1] if "=" in step]
    return tuple((unquote(key), None if value == _HIVE_NULL else unquote(value)) for key, value in pairs)


def _walk(fs: Any, root: str, pattern: list[str]) -> Entries:
    """Finds the files that match `pattern`, or lie in a folder that does.

    fsspec's own walk omits what it cannot read.
    """
    found: Entries = {}
    level = {root: [pattern]}  # each folder, with the ways in which the pattern may go on in it
    while level:
        listings = for_each(lambda folder: _entries(fs, folder), level)
        below = {}
        for patterns, entries in zip(level.values(), listings, strict=True):
            for path, info in entries.items():
                name = path.rsplit("/", 1)[-1]
                rests = [rest for steps in patterns for rest in _after(name, steps)]
                if rests and info.get("islink"):
                    info = _followed(fs, path)
                if rests and info["type"] == "directory":
                    below[path] = rests
                elif [] in rests:
                    found[path] = info
        level = below
    return found


def _after(name: str, pattern: list[str]) -> list[list[str]]:
    """Matches `name` against the pattern's first step, and returns each way in which the pattern can go on below it."""
    if (name.startswith(("_", ".")) and "=" not in name) or name.endswith("$folder$"):
        return []
    if not pattern:
        return [[]]
    if pattern[0] == "**":
        return [pattern, *_after(name, pattern[1:])]
    return [pattern[1:]] if fnmatch.fnmatchcase(name, pattern[0]) else []


def _followed(fs: Any, link: str) -> dict[str, Any]:
    try:
        return dict(fs.info(link))
    except FileNotFoundError:
        raise InputError(f"{link} is a broken link, so rows may be missing. Fix it, or remove it.") from None


def _entries(fs: Any, folder: str) -> Entries:
    """Lists one folder, and refuses it if its names show a table format that cannot be read as plain files."""
    listed = {info["name"].rstrip("/"): info for info in fs.ls(folder + "/", detail=True)}
    listed.pop(folder, None)  # some stores list a folder's own marker
    names = {path.rsplit("/", 1)[-1] for path in listed}
    for marker, problem in _MARKERS.items():
        if any(map(re.compile(marker).fullmatch, names)):
            raise _refusal(fs, folder, problem)
    if "metadata" in names and _is_iceberg(fs, folder):
        raise _refusal(fs, folder, f"is an Iceberg table, {_WHOLE}")
    if {"snapshot", "manifest", "schema"} <= names:
        raise _refusal(fs, folder, f"is a Paimon table, {_EXPORT}")
    _refuse_uncommitted(fs, folder, names)
    return listed


def _refuse_uncommitted(fs: Any, folder: str, names: set[str]) -> None:
    """Refuses files of Databricks that are not committed, or were replaced.

    It writes _started_N before a job's files, and after them _committed_N, which lists those that the job replaces.
    """
    for name in sorted(names):
        if name.startswith("_started_") and name.replace("_started_", "_committed_") not in names:
            raise _refusal(fs, folder, f"has {name}, but Databricks has not committed that job. Wait, or VACUUM it.")
        if name.startswith("_committed_"):
            commit = fs.cat_file(f"{folder}/{name}").decode(errors="replace")
            removed = re.search(r'"removed"\s*:\s*\[(.*?)\]', commit, re.S)
            if removed and names & set(re.findall(r'"(.*?)"', removed[1])):
                raise _refusal(fs, folder, f"still has files that Databricks replaced in {name}. VACUUM it.")


def _refuse_tables_above(fs: Any, folder: str) -> None:
    """Refuses a folder that is a partition of a Delta, Hudi or Iceberg table, whose markers are further up."""
    parent, _, name = folder.rpartition("/")
    if not parent or name.startswith(("_", ".")):
        return
    with contextlib.suppress(PermissionError):  # a role may see only its own prefix
        if fs.exists(f"{parent}/{DELTA_LOG}"):
            raise _refusal(fs, parent, f"is a Delta table, {_WHOLE}")
        if fs.exists(f"{parent}/.hoodie"):
            raise _refusal(fs, parent, f"is a Hudi table, {_EXPORT}")
        if name == "data" and _is_iceberg(fs, parent):
            raise _refusal(fs, parent, f"is an Iceberg table, {_WHOLE}")
        _refuse_tables_above(fs, parent)


def _is_iceberg(fs: Any, folder: str) -> bool:
    metadata = f"{folder}/metadata"
    return fs.isdir(metadata) and any(name.endswith(ICEBERG_METADATA) for name in fs.ls(metadata, detail=False))


def _refusal(fs: Any, folder: str, problem: str) -> InputError:
    return InputError(f"{fs.unstrip_protocol(folder).removeprefix('file://')} {problem}")
