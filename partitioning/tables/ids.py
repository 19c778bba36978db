"""Finds the nodes whose ids a user names as text, whatever type the ids have in the graph."""

import os
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from partitioning.formats.id_hashes import hash_ids
from partitioning.io import Folder, InputError, is_local, listed
from partitioning.tables.cells import CellStats, convert, without_point_zero
from partitioning.tables.fragments import Batch, Origin, ReadOptions
from partitioning.tables.listing import list_files
from partitioning.tables.table import Table
from partitioning.tables.types import is_text, may_be_id
from partitioning.tables.values import read_ids


def as_json(node_id: pa.Scalar) -> Any:
    """Returns an id as a JSON value."""
    value = node_id.as_py()
    return int(value) if isinstance(value, Decimal) else value


def named_ids(given: Sequence[str], id_column: str) -> list[str]:
    """Returns the distinct ids of --only.

    Each item is a table, a .txt file with an id a line, or ids between commas.
    """
    ids: list[str] = []
    for item in given:
        if not _is_path(item):
            ids += item.split(",")
        elif item.endswith(".txt"):
            ids += filter(None, Folder(item).read("").decode("utf-8-sig", "replace").splitlines())
        else:
            options = ReadOptions((id_column,), verbatim=("id", "1"))
            for fragment in Table.open(item, list_files(item), options).fragments:
                name = fragment.find(id_column) or fragment.find("id") or fragment.schema.names[0]
                for batch in fragment.batches([name], 1 << 16):
                    ids += read_ids(batch, name).cast(pa.string()).to_pylist()
    return _distinct(ids)


def listed_ids(url: str, id_column: str, flag: str) -> list[str]:
    """Returns the distinct ids of a table's column `id`, or else of `id_column`, or of its only column."""
    ids: list[str] = []
    options = ReadOptions(("id",), verbatim=(id_column, "1"))
    for fragment in Table.open(url, list_files(url), options).fragments:
        names = fragment.schema.names
        name = fragment.find("id") or fragment.find(id_column) or (names[0] if len(names) == 1 else None)
        if name is None:
            raise InputError(f"{flag}: {url} has no column 'id' or '{id_column}'. It has: {listed(names)}.")
        for batch in fragment.batches([name], 1 << 16):
            ids += read_ids(batch, name, required=False).drop_null().cast(pa.string()).to_pylist()
    if not ids:
        raise InputError(f"{flag}: {url} lists no ids.")
    return _distinct(ids)


def _distinct(ids: list[str]) -> list[str]:
    cells = pa.array(ids, pa.string())
    if CellStats.of(cells).integral:
        ids = without_point_zero(cells).to_pylist()
    return sorted(set(ids))


def _is_path(item: str) -> bool:
    """Returns whether an item names a file. Ids are often web addresses, and those must not be fetched."""
    return os.path.exists(item) if is_local(item) else not item.lower().startswith(("http://", "https://"))


def ids_in_frame(frame: pa.Table, name: str, argument: str) -> pa.Array:
    """Returns a frame's column of ids as a graph reads it, in which 17850.0 is an integer. It may have nulls."""
    ids = frame[name].combine_chunks()
    if is_text(ids.type):
        stats = CellStats.of(ids)
        ids = convert(ids, pa.int64()) if stats.as_float and stats.integral else ids
    elif not may_be_id(ids.type) and not pa.types.is_null(ids.type):
        raise InputError(f"{argument}: column '{name}' is {ids.type}, and must hold integers or strings. Convert it.")
    return read_ids(Batch([Origin(argument, 0, len(ids))], {name: ids}), name, required=False)


def hash_named(ids: list[str]) -> np.ndarray:
    """Returns the hashes of the ids of --only."""
    if not ids:
        raise InputError("--only names no ids.")
    return hash_ids(pa.array(ids, pa.string()))


def refuse_absent(ids: list[str], found: np.ndarray, where: object) -> None:
    """Refuses the ids of --only unless all of them are `found`."""
    absent = np.flatnonzero(~found)
    if len(absent):
        raise InputError(
            f"--only: {len(absent):,} of {len(ids):,} ids are not in {where}, such as {ids[absent[0]]!r}. Check "
            "their spelling, or the path if that is meant as a file."
        )
