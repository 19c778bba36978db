"""What a worker learns from or is asked about: its own nodes, or the rows of a targets table that name those."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from partitioning.formats.graph import ID_HASH, Graph, NodeSet
from partitioning.formats.id_hashes import HashIndex, hash_ids, mix
from partitioning.formats.manifest import TargetSplit
from partitioning.formats.times import Timeline, different_units
from partitioning.formats.types import NodeType
from partitioning.io import InputError, log
from partitioning.tables.targets import Targets
from partitioning.tables.times import extremes
from pipeline.config.settings import TrainSettings
from pipeline.stores import Seeds, Worker
from pipeline.tasks.target_split import TargetSplitter


@dataclass(frozen=True)
class Examples:
    """A worker's examples, numbered from `first`. Unless they are `rows`, an example's number is that of its node."""

    node_type: NodeType
    labels: pa.Array
    split: np.ndarray
    where: str  # the table that the labels are from
    first: int = 0
    rows: Seeds | None = None
    # The rest are set for the rows of a targets table.
    times: np.ndarray | None = None
    id_hashes: np.ndarray | None = None
    target_split: TargetSplit | None = None

    @property
    def trained_name(self) -> str:
        """The name under which a model lists those of them that it was trained on."""
        return f"nodes/{self.node_type}"


def labelled_nodes(worker: Worker, settings: TrainSettings) -> Examples:
    """Returns the worker's nodes of the labelled type."""
    graph = worker.graph
    nodes = graph.labelled(settings.target_type)
    assert nodes and nodes.label_type  # the plan has refused any other graph
    return node_examples(graph, nodes, worker.own_shards(nodes))


def node_examples(graph: Graph, node_set: NodeSet, shards: range) -> Examples:
    """Returns the nodes of some shards, with their labels and splits."""
    return Examples(
        node_type=node_set.type,
        labels=node_set.read_column("label", shards).combine_chunks(),
        split=node_set.read_column("split", shards).to_numpy(),
        where=graph.manifest.node_types[node_set.type].inputs,
        first=node_set.span(shards).start,
    )


class OwnRows(NamedTuple):
    """The rows of a targets table whose nodes a worker owns, sorted by node and then by time."""

    seeds: Seeds  # with their times, if anything in the graph depends on time
    columns: pa.Table  # as in `TargetRows`
    id_hashes: np.ndarray


def own_rows(worker: Worker, targets: Targets) -> OwnRows:
    """Streams the table, and keeps this worker's rows. Refuses unknown ids and unfit times. A collective."""
    graph = worker.graph
    node_set = graph.node_sets[targets.node_type]
    hashes = worker.read_column(node_set, ID_HASH).numpy().view(np.uint64)
    index = HashIndex(hashes)
    tables = []
    extreme_times = []
    for batch, ids, columns in targets.batches():
        found = index.find(hash_ids(ids))
        known = worker.group.all_reduce(torch.from_numpy(found >= 0).int())
        if not known.all():
            row = int(known.argmin())
            raise batch.refuse(
                row,
                f"{graph.folder} has no {node_set.type} with the id {ids[row].as_py()!r}. Check its spelling, or drop "
                "the row, or list every node in a node table, since one without edges is otherwise unknown.",
            )
        tables.append(columns.filter(found >= 0).append_column("row", [found[found >= 0]]))
        extreme_times += extremes(columns["seconds"].to_numpy())
    own = pa.concat_tables(tables).sort_by([("row", "ascending"), ("seconds", "ascending")])
    rows = torch.tensor(own["row"].to_numpy())
    times = torch.tensor(own["seconds"].to_numpy())
    check_times(worker, targets, Timeline(targets.time_kind, min(extreme_times), max(extreme_times)), times.numpy())
    seeds = Seeds(node_set.type, rows + worker.books[node_set.type].own_span.start)
    if graph.manifest.timeline:
        seeds = replace(seeds, times=times, tree_keys=tree_keys(hashes[rows.numpy()], times))
    return OwnRows(seeds, own, hashes[rows.numpy()])


def tree_keys(id_hashes: np.ndarray, times: Tensor) -> Tensor:
    """Returns a tree key for each of some nodes at some times, which depends on nothing else."""
    return torch.from_numpy(mix(id_hashes ^ times.numpy().view(np.uint64)).view(np.int64))


def check_times(worker: Worker, targets: Targets, asked: Timeline, own: np.ndarray) -> None:
    """Refuses times that cannot be compared with the graph's. `own` are this worker's. A collective."""
    graph = worker.graph
    url = targets.table.url
    timeline = graph.manifest.timeline
    if timeline:
        timeline.check_comparable(str(graph.folder), asked, url)
    if not timeline or not graph.manifest.has_history:
        return
    early = worker.group.total(int((own <= timeline.earliest).sum()))
    if early:
        found = (
            f"{early:,} of the {targets.table.rows:,} rows of {url}, from {asked.show(asked.earliest)} on, see no "
            f"timed edge, since the first is at {timeline.show(timeline.earliest)}"
        )
        if targets.label_type and early == targets.table.rows:
            raise InputError(f"{found}. Check that both have their times in the same unit.")
        log.warning("%s.", found)
    if targets.label_type and not timeline.unit and _on_another_scale(asked, timeline):
        raise different_units(timeline, str(graph.folder), asked, url)


def _on_another_scale(asked: Timeline, edges: Timeline) -> bool:
    """Returns whether training rows lie far beyond all edges, or within the very first. Plain numbers name no unit."""
    span = edges.latest - edges.earliest
    beyond = asked.earliest > edges.latest and asked.latest > edges.latest + 5 * span
    return bool(span) and (beyond or asked.latest < edges.earliest + span / 20)


def target_examples(worker: Worker, targets: Targets) -> Examples:
    """Returns the worker's rows of a table with labels. A collective."""
    seeds, columns, id_hashes = _distinct(own_rows(worker, targets), targets, worker)
    labels = columns["label"].combine_chunks()
    times = columns["seconds"].to_numpy()
    splitter = TargetSplitter(targets, times, labels.is_valid().to_numpy(False), id_hashes, worker.group)
    split, record = splitter.split(columns["split"].to_numpy() if targets.has_split else None)
    return Examples(
        targets.node_type,
        labels,
        split,
        targets.table.url,
        rows=seeds,
        times=times,
        id_hashes=id_hashes,
        target_split=record,
    )


def _distinct(rows: OwnRows, targets: Targets, worker: Worker) -> OwnRows:
    """Keeps one of the rows that have the same id and time, and refuses them if they disagree. A collective."""
    times = rows.columns["seconds"].to_numpy()
    repeats = 1 + np.flatnonzero((np.diff(rows.seeds.nodes.numpy()) == 0) & (np.diff(times) == 0))
    answers = rows.columns.select(["label", "split"] if targets.has_split else ["label"])
    pairs = zip(repeats, answers.take(repeats - 1).to_pylist(), answers.take(repeats).to_pylist(), strict=True)
    clashes = [row for row, first, second in pairs if first != second]
    example = None
    if clashes:
        node_id = worker.graph.node_sets[targets.node_type].take(rows.seeds.nodes.numpy()[clashes[:1]], "id")[0]
        example = f"the id {node_id.as_py()!r} at {targets.timeline.show(times[clashes[0]])}"
    examples = list(filter(None, worker.group.all_gather_object(example)))
    count = worker.group.total(len(repeats))
    if examples:
        raise InputError(
            f"{targets.table.url} has {count:,} rows that repeat another's id and time, some with another label or "
            f"split, such as {examples[0]}. Keep one row for each id and time."
        )
    if count:
        log.info(f"{count:,} rows of the targets repeat another, and are left out.")
    kept = np.delete(np.arange(len(times)), repeats)
    return OwnRows(rows.seeds[torch.from_numpy(kept)], rows.columns.take(kept), rows.id_hashes[kept])
