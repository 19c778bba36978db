"""The current snapshot of a Delta or Iceberg table, as Parquet files with what its log says of each.

The formats' own libraries read the logs. We read the data, as we do any Parquet, so only the driver needs them.
"""

import contextlib
import json
import os
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partitioning.io import Folder, InputError, SagepipeError, filesystem, for_each, is_local, log, redacted
from partitioning.io.storage import absolute, is_store_fault, reading_parquet
from partitioning.io.versions import version_of
from partitioning.tables.files import LakeColumn, SnapshotEntry, TableFile

DELTA_LOG = "_delta_log"
ICEBERG_METADATA = ".metadata.json"
_DELTA_FEATURES = {  # that a reader must know. Those that we do not handle here leave the Parquet as it would be read
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
}


class _DataFile(NamedTuple):
    size: int  # in bytes, as the log has it
    constants: dict[str, Any]  # its partition's columns
    deleted: list[np.ndarray]  # its rows


def delta_files(url: str) -> list[TableFile]:
    """Lists the files of a Delta table's current version, each with its deleted rows and its partition's values."""
    with _reading(url, "Delta"):
        from deltalake import DeltaTable

        on_http = os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://")  # which s3fs takes as it is given
        table = DeltaTable(url, storage_options={"allow_http": "true"} if on_http else None)
        unknown = set(table.protocol().reader_features or ()) - _DELTA_FEATURES
        if unknown:
            raise NotImplementedError(f"it uses {', '.join(sorted(unknown))}")
        needed = ["path", "size_bytes"]
        if table.metadata().partition_columns:
            needed.append("partition")
        added = pa.table(table.get_add_actions()).select(needed)
        files = {
            _within(url, unquote(add["path"])): _DataFile(add["size_bytes"], add.get("partition", {}), [])
            for add in added.to_pylist()
        }
        for batch in map(pa.record_batch, table.deletion_vectors()):
            for path, kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
                path = _within(url, unquote(path.removeprefix(table.table_uri.rstrip("/") + "/")))
                files[path].deleted.append(np.flatnonzero(~kept.values.to_numpy(zero_copy_only=False)))
        return _table_files(url, files, _delta_columns(table), {"format": "delta", "version": table.version()})


def _delta_columns(table: Any) -> list[LakeColumn]:
    mode = table.metadata().configuration.get("delta.columnMapping.mode")
    types = pa.schema(table.schema().to_arrow())
    columns = []
    for field in json.loads(table.schema().to_json())["fields"]:
        name = field["name"]
        mapping = field["metadata"] if mode in ("name", "id") else {}
        field_id = mapping.get("delta.columnMapping.id") if mode == "id" else None
        stored_name = mapping.get("delta.columnMapping.physicalName", name)
        columns.append(LakeColumn(name, types.field(name).type, field_id, [stored_name]))
    return columns


def iceberg_files(url: str) -> list[TableFile]:
    """Lists the files of an Iceberg table's current snapshot. `url` is its folder, or one of its metadata files."""
    with _reading(url, "Iceberg"):
        from pyiceberg.catalog.noop import NoopCatalog
        from pyiceberg.io.fsspec import FsspecInputFile
        from pyiceberg.serializers import FromInputFile
        from pyiceberg.table import StaticTable

        newest = url if url.endswith(ICEBERG_METADATA) else _newest_metadata(Folder(url) / "metadata")
        metadata = FromInputFile.table_metadata(FsspecInputFile(*reversed(filesystem(newest))))
        root = newest.rsplit("/", 2)[0]

        def place(location: str) -> str:
            """Moves one of the table's absolute paths to where the table is now, so that a copy reads its own files."""
            return _within(root, location.removeprefix(metadata.location.rstrip("/") + "/"))

        class ThroughFsspec:
            def new_input(self, location: str) -> FsspecInputFile:
                return FsspecInputFile(*reversed(filesystem(place(location))))

        table = StaticTable(("table",), metadata, newest, ThroughFsspec(), NoopCatalog("none"))
        files = {}
        deletes: dict[str, dict[str, np.ndarray]] = {}  # for each delete file, the deleted rows of each data file
        for task in table.scan().plan_files():
            if task.file.file_format != "PARQUET":
                raise NotImplementedError(f"its data files are {task.file.file_format.value}")
            deleted = []
            for delete_file in {delete.file_path for delete in task.delete_files}:
                if delete_file not in deletes:
                    deletes[delete_file] = _iceberg_deletes(place(delete_file))
                if task.file.file_path in deletes[delete_file]:
                    deleted.append(deletes[delete_file][task.file.file_path])
            constants = _iceberg_constants(table, task.file)
            files[place(task.file.file_path)] = _DataFile(task.file.file_size_in_bytes, constants, deleted)
        snapshot = {"format": "iceberg", "snapshot_id": metadata.current_snapshot_id, "metadata": redacted(newest)}
        return _table_files(url, files, _iceberg_columns(table), snapshot)


def _iceberg_constants(table: Any, data_file: Any) -> dict[str, Any]:
    """Returns the columns whose value is that of a file's partition."""
    constants = {}
    for position, field in enumerate(table.specs()[data_file.spec_id].fields):
        name = table.schema().find_column_name(field.source_id)
        if name and str(field.transform) == "identity":
            constants[name] = data_file.partition[position]
    return constants


def _iceberg_columns(table: Any) -> list[LakeColumn]:
    from pyiceberg.io.pyarrow import schema_to_pyarrow

    # Files that were written without field ids go by the names of the table's name mapping.
    mapped = {name: field.field_id for field in table.name_mapping() or () for name in field.names}
    columns = []
    for field in table.schema().fields:
        if field.initial_default is not None:
            raise NotImplementedError("a column was added with a default value")
        stored_names = [name for name, field_id in mapped.items() if field_id == field.field_id]
        columns.append(LakeColumn(field.name, schema_to_pyarrow(field.field_type), field.field_id, stored_names))
    return columns


def _newest_metadata(folder: Folder) -> str:
    """Returns the metadata file with the highest number, unless a catalog beside the table names an earlier one.

    A commit that the catalog did not accept leaves such a file behind. Where two compete, that is refused.
    """
    names = [name for name in folder.names() if name.endswith(ICEBERG_METADATA)]
    numbers = {name: _metadata_number(name) for name in names}
    highest = max(numbers.values(), default=0)
    newest = [name for name in names if numbers[name] == highest]
    first = [name for name in names if numbers[name] == 0]
    if len(first) > 1:  # the table was dropped, and created again
        newest = first
    if len(newest) > 1:
        raise InputError(
            f"{folder} has {' and '.join(newest[:2])}, and only the table's catalog knows which is current. Give the "
            "current metadata file as the table."
        )
    committed = [name for name in _in_local_catalogs(folder) if name in names]
    return folder.url_of(max(committed or newest, key=numbers.__getitem__))


def _metadata_number(name: str) -> int:
    found = re.match(r"v?([0-9]+)[-.]", name)
    return int(found[1]) if found else -1


def _in_local_catalogs(folder: Folder) -> list[str]:
    """Lists the current metadata files of the tables in any SQLite catalog in the warehouse of a `metadata` folder."""
    if not is_local(folder.url):
        return []
    names = []
    for parent in Path(folder.url).parents[1:3]:  # warehouse/namespace/table/metadata
        for path in [*parent.glob("*.db"), *parent.glob("*.sqlite")]:
            with (
                contextlib.suppress(sqlite3.Error),
                contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as catalog,
            ):
                locations = catalog.execute("SELECT metadata_location FROM iceberg_tables").fetchall()
                names += [str(location).rsplit("/", 1)[-1] for (location,) in locations]
    return names


def _iceberg_deletes(url: str) -> dict[str, np.ndarray]:
    """Reads a file of positions or of deletion vectors, and returns the deleted rows of each data file."""
    if Folder(url).read("", 0, 4) == b"PFA1":
        from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
        from pyiceberg.table.puffin import PuffinFile

        vectors = deletion_vectors_from_puffin_file(PuffinFile(Folder(url).read("")))
        return {vector.referenced_data_file: vector.to_vector().to_numpy() for vector in vectors}
    with reading_parquet(url, "Restore it.") as file:
        rows = file.read(["file_path", "pos"])
    paths = rows["file_path"].unique().to_pylist()
    return {path: rows["pos"].filter(pc.equal(rows["file_path"], path)).to_numpy() for path in paths}


def _within(root: str, location: str) -> str:
    """Returns the URL of a file that a log names. A log may not lead to a store that the user did not give."""
    if not re.match(r"[a-z0-9]+:/|/", location):
        return f"{root}/{location}"
    if is_local(root) != is_local(location) or (not is_local(root) and urlsplit(root)[1] != urlsplit(location)[1]):
        raise NotImplementedError(f"it has files in another store, such as {location}")
    return absolute(location)


def _table_files(
    url: str, files: dict[str, _DataFile], columns: list[LakeColumn], snapshot: dict[str, Any]
) -> list[TableFile]:
    types = {column.name: column.type for column in columns}

    def table_file(file_url: str) -> TableFile:
        size, constants, deleted = files[file_url]
        fs, path = filesystem(file_url)
        info = fs.info(path)
        if info["size"] != size:
            raise InputError(f"{file_url} has {info['size']:,} bytes, and the table's log says {size:,}. Restore it.")
        values = {name: pa.scalar(value, types[name]) for name, value in constants.items() if name in types}
        deleted_rows = np.unique(np.concatenate([[], *deleted]).astype(np.int64))
        snapshot_entry = SnapshotEntry(snapshot, columns, values, deleted_rows)
        return TableFile(file_url, info["size"], version_of(info), (), snapshot_entry)

    version = ", ".join(f"{key} {value}" for key, value in snapshot.items() if key != "format")
    log.info("%s is read at %s.", url, version)
    return for_each(table_file, sorted(files))


@contextlib.contextmanager
def _reading(url: str, name: str) -> Iterator[None]:
    """Turns a missing library, or its failure on the table's log, into an input error."""
    try:
        yield
    except ImportError as error:
        raise InputError(
            f"{url} is a table in {name}'s format, which needs sagepipe's extra '{name.lower()}' ({error}): "
            f"pip install 'sagepipe[{name.lower()}]'."
        ) from None
    except SagepipeError:
        raise
    except Exception as error:  # each library has kinds of its own
        if isinstance(error, OSError) or is_store_fault(error):
            raise
        raise InputError(
            f"The {name} table {url} cannot be read: {str(error)[:500]}. Compact it, or export it as Parquet."
        ) from error
