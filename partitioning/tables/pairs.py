"""Tables whose rows ask about pairs of nodes: a targets table of `src` and `dst`, or a graph's own labelled edges."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from partitioning.formats.graph import Graph
from partitioning.formats.inventory import Inventory
from partitioning.formats.layout import edge_label_table, shard_file
from partitioning.formats.times import Timeline, common_kind
from partitioning.formats.types import NodeType
from partitioning.io import InputError, TableSettings, listed
from partitioning.io.storage import absolute
from partitioning.tables.finding import has_column, time_kind
from partitioning.tables.fragments import ReadOptions, read_batches
from partitioning.tables.horizon import parse_horizon
from partitioning.tables.id_types import IdColumn, common_id_type
from partitioning.tables.labels import label_type
from partitioning.tables.listing import list_files
from partitioning.tables.splits import SplitColumns, find_split
from partitioning.tables.table import Table
from partitioning.tables.targets import FLAG, TargetRows, Targets, times_as_written
from partitioning.tables.times import read_times
from partitioning.tables.values import read_ids, read_labels
from partitioning.tables.zones import zone_of

_ROWS_AT_ONCE = 1 << 18
_NO_TIMES = Timeline("number", 0, 0)
_CLASS_TYPES = [pa.int64(), pa.string(), pa.bool_()]
_LABEL_TYPES = {str(kind): kind for kind in [pa.float64(), *_CLASS_TYPES, *map(pa.list_, _CLASS_TYPES)]}


@dataclass(frozen=True, kw_only=True)
class PairTargets(Targets):
    """A targets table of pairs. `node_type` and `id` are those of the sources."""

    relation: str  # whose two ends the pairs are of
    dst_type: NodeType
    dst: str
    time: str | None
    label: str

    @property
    def timed(self) -> bool:
        return self.time is not None

    def batches(self) -> Iterator[TargetRows]:
        """The columns are "src", "dst", and any "seconds", "time", "label" and "split"."""
        fragments = self.table.fragments
        names = [self.id, self.dst, *self.split.names]
        if self.time:
            names.append(self.time)
        if self.label_type:
            names.append(self.label)
        for batch in read_batches(fragments, names, _ROWS_AT_ONCE):
            columns = {"src": read_ids(batch, self.id), "dst": read_ids(batch, self.dst)}
            if self.time:
                seconds = read_times(batch, self.time, self.time_kind, required=True)
                types = {fragment.type_of(self.time) for fragment in fragments}
                columns["seconds"] = self._on_the_graphs_clock(seconds)
                columns["time"] = times_as_written(batch.columns[self.time], types, seconds, self.time_kind)
            if self.label_type:
                columns["label"] = read_labels(batch, self.label, self.label_type)
            if self.has_split:
                columns["split"] = self.split.read(batch)
            yield TargetRows(batch, columns["src"], pa.table(columns))

    def tables(self) -> Iterator[pa.Table]:
        """Streams the columns of `batches`. There is at least one table."""
        return (rows.columns for rows in self.batches())


@dataclass(frozen=True, kw_only=True)
class EdgeRows(PairTargets):
    """The rows of an edge table that had an --edge-label-column, as a graph keeps them. Its `table` is only a name.

    With `new_from`, it has just the rows that a night scores: those before `until` that are new or lack a label.
    """

    inventory: Inventory
    files: list[str]
    fingerprint: str  # of the graph
    rows: int
    new_from: float | None = None
    until: float = np.inf

    @property
    def num_rows(self) -> int:
        return self.rows

    @property
    def version(self) -> str:
        return self.fingerprint

    @property
    def urls(self) -> list[str]:
        return [self.inventory.folder.url_of(self.files[0])]

    def tables(self) -> Iterator[pa.Table]:
        for name in self.files:
            with self.inventory.parquet(name, whole=True) as file:
                for batch in file.iter_batches(_ROWS_AT_ONCE):
                    yield self._chosen(pa.Table.from_batches([batch]))

    def _chosen(self, table: pa.Table) -> pa.Table:
        if self.new_from is None:
            return table
        seconds = table["seconds"].to_numpy()
        is_wanted = seconds >= self.new_from
        if "labelled" in table.column_names:
            is_wanted |= ~table["labelled"].to_numpy()
        return table.filter(is_wanted & (seconds < self.until))


def edge_rows(graph: Graph, relation: str, horizon: str | None = None) -> EdgeRows:
    """Returns the rows of a relation that was partitioned with --edge-label-column. It reads none of them yet."""
    stats = graph.manifest.relations[relation]
    tables = stats.tables
    timeline = graph.manifest.timeline or _NO_TIMES
    _refuse_needless_horizon(horizon, tables.time_column, stats.inputs)
    rows = EdgeRows(
        table=Table(stats.inputs, [], {}, {}, {}),
        node_type=stats.ends[0],
        dst_type=stats.ends[1],
        relation=relation,
        id=tables.src_column,
        dst=tables.dst_column,
        time=tables.time_column or None,
        label=str(tables.edge_label_column),
        time_kind=timeline.kind,
        label_type=_LABEL_TYPES[stats.label_type] if stats.label_type else None,
        split=SplitColumns(words=tables.edge_split_column or None),
        timeline=timeline,
        zone=timeline.zone,
        horizon=0 if horizon is None else parse_horizon(horizon, timeline),
        inventory=graph.manifest.inventory(graph.folder),
        files=[shard_file(edge_label_table(relation), shard) for shard in range(stats.label_shards)],
        fingerprint=graph.manifest.fingerprint,
        rows=stats.label_rows,
    )
    features = {name.casefold() for name in [*stats.feature_columns, *stats.categorical_columns]}
    if rows.horizon and rows.label.casefold() in features:
        raise InputError(
            f"By --horizon, the label '{rows.label}' of {stats.inputs} is known only some time after its edge. It is "
            "also an edge feature, which later edges would see too early. Take it out of the edge features."
        )
    return rows


def open_pairs(
    url: str, graph: Graph, relation: str | None, labelled: bool, task: str | None = None, horizon: str | None = None
) -> PairTargets:
    """Opens a targets table of pairs, and refuses one that does not go with the graph.

    Its columns may also have the names that they have in the relation's own table. The arguments are as for
    `Targets.open`, with the `relation` of --relation.
    """
    edge_set = graph.predicted(relation)
    own = graph.manifest.relations[edge_set.relation].tables
    table = _open_table(url, own, labelled)
    src = _column(table, "src", own.src_column)
    dst = _column(table, "dst", own.dst_column)
    label = _column(table, "label", own.edge_label_column) if labelled else "label"
    time = None
    if edge_set.timed or has_column(table, "time"):
        time = _column(table, "time", own.time_column)
    for end in (src, dst):
        common_id_type([IdColumn(table, end, FLAG)])
    _refuse_needless_horizon(horizon, time, table.url)

    kind_of_label = None
    split = SplitColumns()
    if labelled:
        kind_of_label = label_type(table, label, FLAG, task)
        if not kind_of_label:
            raise InputError(f"{table.url}: column '{label}' is null in every row. Fill it.")
        named = "split" if has_column(table, "split") else None
        split = find_split([table], named, FLAG, [src, dst, time or "time", label], can_be_named=False)

    timeline = graph.manifest.timeline or _NO_TIMES
    kind = timeline.kind
    span = None if time else 0.0
    if time:
        kind = time_kind(table, time, FLAG)
        first_times = read_times(next(read_batches(table.fragments, [time], 10_000)), time, kind, required=True)
        timeline = graph.manifest.timeline or Timeline(kind, first_times.min(), first_times.max())
        common_kind({str(graph.folder): timeline.kind, table.url: kind})
    return PairTargets(
        table=table,
        node_type=edge_set.src.type,
        dst_type=edge_set.dst.type,
        relation=edge_set.relation,
        id=src,
        dst=dst,
        time=time,
        label=label,
        time_kind=kind,
        label_type=kind_of_label,
        split=split,
        timeline=timeline,
        zone=zone_of(table, time) if time else None,
        horizon=span if horizon is None else parse_horizon(horizon, timeline),
    )


def _open_table(url: str, own: TableSettings, labelled: bool) -> Table:
    url = absolute(url)
    files = list_files(url)
    others = tuple(filter(None, ["time", own.time_column, own.edge_label_column]))
    verbatim = ("split", own.src_column, own.dst_column)
    label = "label" if labelled else ""
    table = Table.open(url, files, ReadOptions(("src", "dst"), verbatim, others, label))
    if labelled and own.edge_label_column and not has_column(table, label):  # text labels are counted while opening
        table = Table.open(url, files, ReadOptions(("src", "dst"), verbatim, others, own.edge_label_column))
    if not table.rows:
        raise InputError(f"{url} has no rows. {FLAG} needs at least one.")
    return table


def _column(table: Table, name: str, in_edge_table: str | None) -> str:
    """Returns which of a column's two possible names the table has."""
    for candidate in (name, in_edge_table):
        if candidate and has_column(table, candidate):
            return candidate
    raise InputError(
        f"{table.url} has no column '{name}'. It has: {listed(table.fragments[0].schema.names)}. For pairs, {FLAG} "
        "needs src and dst, time if the edges have times, and label to train on: rename its columns. For nodes, leave "
        "out --relation."
    )


def _refuse_needless_horizon(horizon: str | None, time_column: str | None, url: str) -> None:
    if horizon is not None and not time_column:
        raise InputError(f"--horizon is for labels with times, and {url} has none. Leave it out.")
