"""Data frames as input. Each is saved as Parquet, so that it is read and checked as any other table is."""

import base64
import contextlib
import dataclasses
import hashlib
import os
import re
import tempfile
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from partitioning.formats.manifest import GraphManifest, ModelManifest, TableSchema, is_finished
from partitioning.io import Folder, TableSettings
from partitioning.io.private import FILE_MODE, FOLDER_MODE, make_private_folder
from partitioning.schema.files import read_schema
from partitioning.tables.features import holds_times
from partitioning.tables.fragments import named_positions
from partitioning.tables.frame_columns import FrameColumn, frame_columns
from partitioning.tables.parquet import ALL_COLUMNS
from partitioning.tables.splits import SAMPLED_ROWS, has_split_words, split_of_flag
from partitioning.tables.typed import are_distinct_integers
from partitioning.tables.types import UNNAMED_INDEX, is_text, may_be_id

_KEPT_SECONDS = 7 * 86_400
_OUR_TIME = 1  # of every file that is saved here, by which it is told from the user's own
_OUR_FOLDER = re.compile("[0-9a-f]{16}")
_READ_BY_DEFAULT = {
    "nodes": ["features", "label", "split"],
    "targets": ["id", "src", "dst", "time", "label", "split"],
    "only": ["id"],
}


def as_table(frame: Any, name: str) -> pa.Table:
    """Converts a frame of pandas, Polars, Arrow or DuckDB, given as `name`. A pandas index becomes a column."""
    return _table([column.converted() for column in frame_columns(frame, name)])


def _table(columns: list[tuple[pa.Field, pa.ChunkedArray]]) -> pa.Table:
    return pa.table([values for _, values in columns], pa.schema(field for field, _ in columns))


def save_frame(frame: Any, name: str, cache_folder: Path, arguments: dict[str, Any]) -> str:
    """Returns the path of a private file with the columns that a job reads of a frame. `arguments` are the job's.

    Equal frames get the same file, so a job on them resumes. Files that have not been asked for in a week are removed.
    """
    index_may_be_id = name == "nodes" and arguments.get("id_column", "id") == "id"
    table = _used_columns(frame_columns(frame, name), _names_read(name, arguments), index_may_be_id)
    frames = cache_folder / "frames"
    make_private_folder(frames)
    with tempfile.TemporaryDirectory(dir=frames) as draft:
        written = Path(draft, f"{name}.parquet")
        pq.write_table(table, written)
        written.chmod(FILE_MODE)
        with written.open("rb") as file:
            folder = frames / hashlib.file_digest(file, "sha256").hexdigest()[:16]
        make_private_folder(folder)
        os.utime(written, (0, _OUR_TIME))
        path = written.replace(folder / written.name)
    _tidy(frames)
    return str(path)


def _names_read(argument: str, arguments: dict[str, Any]) -> set[str]:
    """Returns the names, patterns and positions of the columns that a job may read of the frame in `argument`."""
    known = {field.name for field in dataclasses.fields(TableSettings)}
    flags = TableSettings(**{name: value for name, value in arguments.items() if name in known})
    settings = [flags]
    names = set(_READ_BY_DEFAULT.get(argument, []))
    stored: TableSchema | None = None
    if arguments.get("graph") and is_finished(Folder(arguments["graph"])):
        stored = GraphManifest.read(Folder(arguments["graph"]))
    elif arguments.get("model"):
        stored = ModelManifest.read(Folder(arguments["model"]))
    if stored:
        settings += [nodes.tables for nodes in stored.node_types.values()]
        settings += [relation.tables for relation in stored.relations.values()]
        pinned = [relation.column_names for relation in stored.relations.values()]
        pinned += [table for nodes in stored.node_types.values() for table in nodes.column_names]
        names.update(name for positions in pinned for name in positions.values())
    elif arguments.get("schema"):
        schema = read_schema(str(arguments["schema"]), flags)
        settings += [source.settings for source in [*schema.nodes.values(), *schema.edges.values()]]
    if argument not in ("nodes", "edges"):
        names = {*_READ_BY_DEFAULT.get(argument, []), *(tables.id_column for tables in settings)}
        if argument == "candidates":
            names = {"id", *(tables.dst_column for tables in settings)}
        for tables in settings if argument == "targets" else ():  # pairs may have the columns of the edge table
            names.update(
                filter(None, [tables.src_column, tables.dst_column, tables.time_column, tables.edge_label_column])
            )
        return names
    for tables in settings:
        for setting, value in vars(tables).items():
            if setting.endswith("_column") and value:
                names.add(value)
            elif setting.endswith("_columns") and value:
                names.update(value)
    return names


def _used_columns(columns: list[FrameColumn], names: Collection[str], index_may_be_id: bool) -> pa.Table:
    """Returns the columns that are read. Its metadata has the names and types of all, for positions and messages."""
    # Without any, --only reads the first, and a file that had no column would not know its rows.
    used = named_positions([column.name for column in columns], names) or {1}
    if index_may_be_id and not any(column.name.casefold() == "id" for column in columns):
        used |= {position for position, column in enumerate(columns, 1) if column.mark == UNNAMED_INDEX}
    kept = []
    fields = []
    for position, column in enumerate(columns, 1):
        if position not in used:
            field, first_rows = column.converted(SAMPLED_ROWS)
            cells = first_rows.combine_chunks()
            if split_of_flag(column.name) is None and not has_split_words(cells):
                fields.append(field.with_type(_type_by_content(cells)))
                continue
        kept.append(column.converted())
        fields.append(kept[-1][0])
    all_columns = base64.b64encode(pa.schema(fields).serialize())
    return _table(kept).replace_schema_metadata({ALL_COLUMNS: all_columns})


def _type_by_content(cells: pa.Array) -> pa.DataType:
    """Returns a type for a column that is not saved, by which the checks still know times and possible ids."""
    if is_text(cells.type):
        return pa.timestamp("us") if holds_times(cells) else cells.type
    return pa.int64() if may_be_id(cells.type) and are_distinct_integers(cells) else cells.type


def _tidy(frames: Path) -> None:
    """Removes the files that were saved over a week ago, and makes the others private. The folder may hold more."""
    for folder in frames.iterdir():
        if not _OUR_FOLDER.fullmatch(folder.name) or folder.is_symlink():
            continue
        with contextlib.suppress(OSError):  # another job may be tidying too, or the folder is another user's
            ours = [path for path in folder.glob("*.parquet") if path.lstat().st_mtime == _OUR_TIME]
            if ours and folder.stat().st_mtime < time.time() - _KEPT_SECONDS:
                for path in ours:
                    path.unlink()
                folder.rmdir()
            elif ours:
                folder.chmod(FOLDER_MODE)
