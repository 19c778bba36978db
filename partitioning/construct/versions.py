"""Sorts the rows of a node table that holds versions, into the layout of `partitioning.formats.versions`."""

import numpy as np
import pyarrow as pa

from partitioning.formats.graph import FEATURES, ID_HASH, REMAINDERS, TIME, TIMESTAMPS, pack_remainders, pack_rows
from partitioning.formats.times import Timeline
from partitioning.io import InputError
from partitioning.tables.columns import NodeColumns


def in_time_order(table: pa.Table, columns: NodeColumns) -> pa.Table:
    """Sorts versions by id hash and then by time. Refuses two of one node at one time, since neither is the last."""
    table = table.take(np.lexsort((table[TIME].to_numpy(), table[ID_HASH].to_numpy())))
    hashes = table[ID_HASH].to_numpy()
    times = table[TIME].to_numpy()
    repeats = np.flatnonzero((hashes[1:] == hashes[:-1]) & (times[1:] == times[:-1]))
    if len(repeats):
        row = int(repeats[0])
        assert columns.time_kind
        time = Timeline(columns.time_kind, 0, 0).show(times[row])
        raise InputError(
            f"Node id {table['id'][row].as_py()!r} has two rows at {time} in column '{columns.time}' of "
            f"{table['file'][row].as_py()}. Keep one row for each id and time."
        )
    return table


def with_blank_rows(versions: pa.Table, nodes: pa.Table, columns: NodeColumns) -> pa.Table:
    """Puts a row with no features before each node's sorted versions. `nodes` has one row for each of them."""
    count = len(nodes)
    blank = {name: pa.nulls(count, nodes[name].type) for name in nodes.column_names}
    blank |= {name: nodes[name] for name in (ID_HASH, "id", "split")}
    blank[TIME] = np.full(count, -np.inf)
    if columns.width:
        blank[FEATURES] = pack_rows(np.full((count, columns.width), np.nan))
        blank[REMAINDERS] = pack_remainders(np.empty((count, 0)))
    if columns.timestamps:
        blank[TIMESTAMPS] = pack_rows(np.full((count, len(columns.timestamps)), np.nan), "<f8")
    both = pa.concat_tables([pa.table(blank, schema=nodes.schema), versions])
    return both.take(np.argsort(both[ID_HASH].to_numpy(), kind="stable"))
