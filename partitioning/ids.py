"""Ids that a user names, as text, whatever their type in the graph."""

import os
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from partitioning.errors import InputError
from partitioning.graph import Graph
from partitioning.keys import KeyIndex, keys_of
from partitioning.storage import Folder, is_local
from partitioning.tables.listing import list_files
from partitioning.tables.pieces import Wanted
from partitioning.tables.table import Table
from partitioning.tables.values import read_ids


def as_json(node_id: pa.Scalar) -> Any:
    value = node_id.as_py()
    return int(value) if isinstance(value, Decimal) else value


def named_ids(given: Sequence[str], id_column: str) -> list[str]:
    """Each of `given` is a table, a .txt file with an id on each line, or ids with commas between them."""
    ids: list[str] = []
    for item in given:
        if not _is_path(item):
            ids += item.split(",")
        elif item.endswith(".txt"):
            ids += filter(None, Folder(item).read("").decode("utf-8-sig", "replace").splitlines())
        else:
            for piece in Table.open(item, list_files(item), Wanted((id_column,), ("id", "1"))).pieces:
                name = piece.find(id_column) or piece.find("id") or piece.schema.names[0]
                for batch in piece.batches([name], 1 << 16):
                    ids += read_ids(batch, name).cast(pa.string()).to_pylist()
    return sorted(set(ids))


def _is_path(item: str) -> bool:
    """Ids are often web addresses, and those are not to be fetched."""
    return os.path.exists(item) if is_local(item) else not item.lower().startswith(("http://", "https://"))


def find_nodes(graph: Graph, ids: list[str]) -> np.ndarray:
    """The nodes of distinct ids, sorted."""
    keys = keys_of(pa.array(ids, pa.string()))
    order = np.argsort(keys)
    index, nodes = KeyIndex(keys[order]), np.full(len(ids), -1)
    for shard in graph.shards:
        found = index.find(graph.read_nodes(shard, ["key"])["key"].to_numpy())
        nodes[order[found[found >= 0]]] = graph.offsets[shard] + np.flatnonzero(found >= 0)
    if not ids:
        raise InputError("--only names no ids.")
    if len(absent := np.flatnonzero(nodes < 0)):
        raise InputError(
            f"--only: {len(absent):,} of {len(ids):,} ids are not in {graph.folder}, such as {ids[absent[0]]!r}. Check "
            "their spelling, or the path if that is meant as a file."
        )
    return np.sort(nodes)
