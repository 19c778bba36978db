"""A targets table: rows of `id`, `time` and perhaps `label` and `split`, each asking about one node at one moment."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from partitioning.formats.graph import Graph
from partitioning.formats.id_hashes import hash_ids
from partitioning.formats.layout import CLAIM
from partitioning.formats.manifest import Question, TargetsManifest, is_finished, read_stored_manifest
from partitioning.formats.time_units import is_month, months_later
from partitioning.formats.times import TimeKind, Timeline, common_kind
from partitioning.formats.types import NodeType, choose_type
from partitioning.io import Flag, Folder, InputError, fingerprint, listed
from partitioning.io.storage import absolute
from partitioning.tables.finding import has_column, time_kind
from partitioning.tables.fragments import Batch, ReadOptions, read_batches
from partitioning.tables.horizon import parse_horizon
from partitioning.tables.id_types import IdColumn, common_id_type
from partitioning.tables.labels import label_type
from partitioning.tables.listing import list_files
from partitioning.tables.splits import SplitColumns, find_split
from partitioning.tables.table import Table
from partitioning.tables.times import read_times, utc_offsets
from partitioning.tables.values import read_ids, read_labels
from partitioning.tables.zones import zone_of

FLAG = Flag("targets")
_ROWS_AT_ONCE = 1 << 18
_ROWS_FOR_THE_TYPE = 10_000
_SHARE_OF_IDS = 0.5  # that a type must have, of those that the likeliest has. A few missing ids decide nothing.


class TargetRows(NamedTuple):
    """Some rows of the table."""

    batch: Batch
    ids: pa.Array
    columns: pa.Table  # "seconds" as a graph stores times, "time" as the user wrote it, and any "label" and "split"


@dataclass(frozen=True)
class Targets:
    """An opened targets table, with its columns checked."""

    table: Table
    node_type: NodeType
    id: str
    time_kind: TimeKind
    label_type: pa.DataType | None  # None if labels are not read
    split: SplitColumns  # none if labels are not read
    timeline: Timeline  # the graph's, or if that has no times, one of the table's first row
    zone: str | None  # that its own times are written in
    horizon: float | None  # how far a label looks ahead: in seconds, or if the timeline has no unit, in its numbers
    question: Question | None = None  # if `sagepipe targets` made the table
    label_products: tuple[tuple[str, ...], ...] = ()  # the edge features that its label multiplies

    @classmethod
    def open(
        cls,
        url: str,
        graph: Graph,
        node_type: NodeType | None,
        labelled: bool,
        task: str | None = None,
        horizon: str | None = None,
    ) -> Self:
        """Opens a table, and refuses one that does not go with the graph.

        Args:
            url: Its file, folder or glob.
            graph: The graph whose nodes it asks about.
            node_type: The type of those nodes. Without it, the ids decide.
            labelled: Whether labels and the split are read.
            task: That of --task, which decides whether whole numbers are classes.
            horizon: That of --horizon, as the user wrote it.
        """
        url = absolute(url)
        made = _manifest_of(url)
        if made and labelled:
            node_type = _entity_of(made.question, graph, node_type)
            task = task or made.task
        id_names = ["id", *(nodes.tables.id_column for nodes in graph.manifest.node_types.values())]
        options = ReadOptions(
            ("id",), verbatim=("split", *id_names), others=("time",), label="label" if labelled else ""
        )
        table = Table.open(url, list_files(url), options)
        if made:
            table = replace(table, url=f"the table of question '{made.question.name}'")
        if not table.rows:
            raise InputError(f"{url} has no rows. {FLAG} needs at least one.")
        id_name = next((name for name in id_names if has_column(table, name)), "id")
        _require_columns(table, id_name, labelled)
        common_id_type([IdColumn(table, id_name, FLAG)])
        kind = time_kind(table, "time", FLAG)
        kind_of_label = None
        split = SplitColumns()
        if labelled:
            kind_of_label = label_type(table, "label", FLAG, task)
            if not kind_of_label:
                raise InputError(f"{url}: column 'label' is null in every row. Fill it.")
            named = "split" if has_column(table, "split") else None
            split = find_split([table], named, FLAG, [id_name, "time", "label"], can_be_named=False)
        first_batch = next(read_batches(table.fragments, ["time"], _ROWS_FOR_THE_TYPE))
        first_times = read_times(first_batch, "time", kind, required=True)
        timeline = graph.manifest.timeline or Timeline(kind, first_times.min(), first_times.max())
        common_kind({str(graph.folder): timeline.kind, url: kind})
        known_horizon = made.horizon if made else None
        return cls(
            table=table,
            node_type=_type_of_ids(table, id_name, graph, node_type),
            id=id_name,
            time_kind=kind,
            label_type=kind_of_label,
            split=split,
            timeline=timeline,
            zone=zone_of(table, "time"),
            horizon=known_horizon if horizon is None else parse_horizon(horizon, timeline),
            question=made.question if made else None,
            label_products=tuple(map(tuple, made.label_products)) if made else (),
        )

    @property
    def timed(self) -> bool:
        """Whether its rows have times, which only those of pairs may lack."""
        return True

    @property
    def num_rows(self) -> int:
        return self.table.rows

    @property
    def has_split(self) -> bool:
        return bool(self.split.names)

    def window_start(self, end: float) -> float:
        """Returns the time of a row whose label looks ahead until `end`."""
        return self._shifted(end, -(self.horizon or 0))

    def window_end(self, start: float) -> float:
        """Returns the time until which the label of a row at `start` looks ahead."""
        return self._shifted(start, self.horizon or 0)

    def _shifted(self, time: float, span: float) -> float:
        if span and self.timeline.unit:
            return self.timeline.shifted(time, span)
        if all(map(is_month, (self.timeline.earliest, self.timeline.latest, time))):
            return months_later(time, span)
        return time + span

    @property
    def version(self) -> str:
        """A fingerprint that changes when any of its files does."""
        files = dict.fromkeys(fragment.file for fragment in self.table.fragments)
        return fingerprint([file.identity for file in files])

    @property
    def urls(self) -> list[str]:
        """One of its files, by which to check that another machine sees it."""
        return [self.table.fragments[0].file.url]

    def batches(self) -> Iterator[TargetRows]:
        types = {fragment.type_of("time") for fragment in self.table.fragments}
        names = [self.id, "time", *self.split.names]
        if self.label_type:
            names.append("label")
        for batch in read_batches(self.table.fragments, names, _ROWS_AT_ONCE):
            seconds = read_times(batch, "time", self.time_kind, required=True)
            written = times_as_written(batch.columns["time"], types, seconds, self.time_kind)
            columns = {"seconds": self._on_the_graphs_clock(seconds), "time": written}
            if self.label_type:
                columns["label"] = read_labels(batch, "label", self.label_type)
            if self.has_split:
                columns["split"] = self.split.read(batch)
            yield TargetRows(batch, read_ids(batch, self.id), pa.table(columns))

    def _on_the_graphs_clock(self, seconds: np.ndarray) -> np.ndarray:
        """A date has no zone, so beside zoned times it takes theirs."""
        if self.time_kind == "date" and self.timeline.zone:
            return np.asarray(seconds - utc_offsets(self.timeline.zone, seconds))
        if self.timeline.kind == "date" and self.zone:
            return np.asarray(seconds + utc_offsets(self.zone, seconds))
        return seconds


def times_as_written(column: pa.Array, types: set[pa.DataType], seconds: np.ndarray, kind: TimeKind) -> pa.Array:
    """Returns a column of times for an output. If its files differ in their `types`, it is made from the `seconds`."""
    if len(types) == 1:
        return column.cast(*types)
    if kind == "number":
        return pa.array(seconds)
    microseconds = (seconds * 1e6).round().astype(np.int64)
    return pa.array(microseconds, pa.timestamp("us", "UTC" if kind == "zoned" else None))


def answers_a_question(url: str) -> bool:
    """Returns whether `sagepipe targets` made a table, which then knows the type of its ids."""
    return _manifest_of(url) is not None


def _manifest_of(url: str) -> TargetsManifest | None:
    """Returns the manifest of a folder that `sagepipe targets` wrote, once its files are found to be whole."""
    folder = Folder(url)
    if not folder.exists(CLAIM) or (is_finished(folder) and read_stored_manifest(folder)["kind"] != "targets"):
        return None
    manifest = TargetsManifest.read(folder)
    manifest.inventory(folder).check(digests=False)
    return manifest


def _entity_of(question: Question, graph: Graph, named: NodeType | None) -> NodeType | None:
    """Returns the type that a question is about. A graph that was made in another way may call it otherwise."""
    if question.entity not in graph.node_sets:
        return named
    if named not in (None, question.entity):
        raise InputError(f"The question '{question.name}' is about {question.entity}. Leave out --target-type {named}.")
    return question.entity


def _require_columns(table: Table, id_name: str, labelled: bool) -> None:
    needed = [id_name, "time", "label"] if labelled else [id_name, "time"]
    for name in needed:
        if not has_column(table, name):
            in_words = "id, time and label" if labelled else "id and time"
            raise InputError(
                f"{table.url} has no column '{name}'. It has: {listed(table.fragments[0].schema.names)}. {FLAG} needs "
                f"{in_words}: rename its columns. If its rows are pairs, give `train` --relation."
            )


def _type_of_ids(table: Table, name: str, graph: Graph, named: NodeType | None) -> NodeType:
    """Returns the type that was named, or else the only one that has more than a few of the table's first ids."""
    if named or not graph.typed:
        return choose_type(named, list(graph.node_sets), "--target-type", graph.folder)
    by_column = [node_type for node_type, nodes in graph.manifest.node_types.items() if nodes.tables.id_column == name]
    if name != "id" and len(by_column) == 1:
        return by_column[0]
    first_batch = next(table.fragments[0].batches([name], _ROWS_FOR_THE_TYPE))
    hashes = np.unique(hash_ids(read_ids(first_batch, name)))
    found = {node_type: int((nodes.find(hashes) >= 0).sum()) for node_type, nodes in graph.node_sets.items()}
    likely = [node_type for node_type, count in found.items() if count >= _SHARE_OF_IDS * max(found.values())]
    if len(likely) > 1:
        raise InputError(f"The ids of {table.url} could be of {listed(likely)}. Choose one with --target-type.")
    return likely[0]
