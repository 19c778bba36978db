"""Tells the user of an edge table's dangling rows, and refuses more of them than --max-dangling allows."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from partitioning.construct.dropped import DroppedEdges
from partitioning.construct.plan import BuildPlan, RelationPlan
from partitioning.formats.id_hashes import hash_ids
from partitioning.formats.types import NodeType
from partitioning.io import Flag, InputError, log
from partitioning.tables.files import changed_mid_job
from partitioning.tables.fragments import read_batches
from partitioning.tables.values import NO_ID_HASHES, hash_ends, read_ids

_Message = list[str | Flag]


def check_dropped(
    plan: BuildPlan, relation: RelationPlan, dropped: DroppedEdges, where_nodes_are: Callable[[NodeType], str]
) -> None:
    """Warns of dangling rows, or refuses them if there are more than --max-dangling allows.

    `where_nodes_are` names, for messages, the tables that have the nodes of a type.
    """
    rows = relation.table.rows
    if dropped.zero_weight:
        log.info(
            f"{dropped.zero_weight:,} of {rows:,} edge rows have a weight of 0, which means no edge. They are dropped."
        )
    if relation.source.table and dropped.no_id:  # in a database, that is a row without this link
        log.info(
            f"{dropped.no_id:,} of {rows:,} rows of '{relation.source.table}' have an empty reference, and so make no "
            f"edge of the relation {relation.name}. That is allowed, whatever --max-dangling is."
        )
        dropped = replace(dropped, no_id=0, no_id_example=None)
    if not dropped.dangling:
        return
    if dropped.unknown_example:
        _check_row_numbers(plan, relation, *dropped.unknown_example)
    allowed = relation.source.settings.max_dangling
    is_all = plan.typed and dropped.dangling == rows
    refused = is_all or dropped.dangling / rows > allowed
    message: _Message = []
    if dropped.unknown_example:
        end, id_hash = dropped.unknown_example
        where = where_nodes_are(relation.schema.ends[end])
        message.append(f"{_share(dropped.unknown, relation)} name a node that is not in {where}")
        if refused:
            message += _unknown_example(relation, end, id_hash, plan.typed)
        message.append(". ")
    if dropped.no_id_example:
        end, id_hash = dropped.no_id_example
        message += [*_about_no_id(relation, dropped.no_id, end, id_hash, in_full=refused), " "]
    if not refused:
        log.warning("%sThey are dropped.", "".join(map(str, message)))
        return
    if is_all:
        raise InputError(*message, "No edge would be left.")
    enough = math.ceil(100 * dropped.dangling / rows) / 100
    raise InputError(*message, "To drop those rows, raise ", Flag("max_dangling"), f" from {allowed} to {enough}.")


def _share(count: int, relation: RelationPlan) -> str:
    return f"{count:,} of {relation.table.rows:,} edge rows ({count / relation.table.rows:.2%})"


def _unknown_example(relation: RelationPlan, end: int, id_hash: int, typed: bool) -> _Message:
    column = relation.columns.names[end]
    node_id, url, _ = _locate(relation, column, id_hash)
    message: _Message = [
        f", such as {node_id!r} in column '{column}' of {url}. Check that both tables are complete and spell ids alike"
    ]
    if typed:
        message += [", and that ", Flag("dst_type" if end else "src_type"), f" is really {relation.schema.ends[end]}"]
    return message


def _about_no_id(relation: RelationPlan, count: int, end: int, id_hash: int, in_full: bool) -> _Message:
    column = relation.columns.names[end]
    word = NO_ID_HASHES[id_hash]
    found = f"{_share(count, relation)} have no id at one end, as a guest's order has none, and so count as dangling."
    if in_full:
        _, url, row = _locate(relation, column, id_hash)
        found += f" One is in {url}, row {row + 1}:"
    else:
        found += f" For example, in {relation.table.url}"
    if not word:
        return [f"{found} column '{column}' is null or empty."]
    return [
        f"{found} column '{column}' is {word!r}, which stands for a missing value. If that is a node's id, list the "
        "nodes in a table and give it with ",
        Flag("nodes"),
        ".",
    ]


def _check_row_numbers(plan: BuildPlan, relation: RelationPlan, end: int, id_hash: int) -> None:
    """Refuses edges that count the rows of a node table from 1 where it counts from 0, or the other way round."""
    nodes = plan.nodes.get(relation.schema.ends[end])
    if not nodes or not nodes.source.settings.row_number_ids:
        return
    first = nodes.source.settings.first_row_number
    last = first + nodes.tables[0].rows - 1
    beyond = 0 if first else last + 1
    if id_hash == hash_ids(pa.array([beyond]))[0]:
        raise InputError(
            f"An edge names node {beyond}, and the rows are numbered from {first} to {last}. If the edges count from "
            f"{1 - first}, give ",
            Flag("first_row_number"),
            f" {1 - first}.",
        )


def _locate(relation: RelationPlan, column: str, id_hash: int) -> tuple[object, str, int]:
    """Returns an id that has `id_hash`, its file, and its row there."""
    for batch in read_batches(relation.table.fragments, [column], 1 << 19):
        rows = np.flatnonzero(hash_ends(batch, column) == np.uint64(id_hash))
        if len(rows):
            return read_ids(batch, column, required=False)[rows[0]].as_py(), *batch.locate(rows[0])
    raise changed_mid_job(relation.table.url)
