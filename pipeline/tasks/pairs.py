"""Labels of pairs: a worker's rows of them, their split, and what the model may see of the graph.

The rest is the supervised task's, since a pair has one embedding as a node does: see `pipeline/nn/pairs.py`.

An edge never sees its own row. If the relation has times, a row sees only the edges before its own time. If it has
none, all edges between the row's two nodes are left out of the row's neighbourhood.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from partitioning.formats.graph import ID_HASH, TEST, TRAIN, VAL, Graph
from partitioning.formats.id_hashes import HashIndex, hash_ids, mix
from partitioning.formats.times import Timeline
from partitioning.formats.types import NodeType
from partitioning.io import InputError, log
from partitioning.tables.pairs import EdgeRows, PairTargets
from partitioning.tables.times import extremes
from pipeline.runtime.process_group import ProcessGroup
from pipeline.stores import WHOLE_GRAPH, View, Worker
from pipeline.stores.edge_splits import pair_hashes
from pipeline.stores.seeds import PairSeeds
from pipeline.tasks.examples import Examples, check_times, tree_keys
from pipeline.tasks.target_split import TargetSplitter
from pipeline.tasks.task import Task

_HELD_OUT_FRACTION = 0.2  # of the pairs without times, for validation and test together


class OwnPairs(NamedTuple):
    """The rows whose sources a worker owns, sorted by source and then by time."""

    seeds: PairSeeds
    columns: pa.Table  # as in `PairTargets.batches`
    hashes: np.ndarray  # of a row's two ids, the same in both directions


@dataclass(frozen=True, kw_only=True)
class PairExamples(Examples):
    """A worker's labelled pairs. `node_type` is that of their sources."""

    relation: str
    held_out_by_hash: bool = False  # training must not see the edges of the pairs that their hashes hold out

    @property
    def trained_name(self) -> str:
        return f"pairs/{self.relation}"


def own_pairs(worker: Worker, targets: PairTargets, time: float | None) -> OwnPairs:
    """Streams the table, and keeps this worker's rows. Those without times are asked about at `time`. A collective."""
    graph = worker.graph
    ends = {"src": targets.node_type, "dst": targets.dst_type}
    indexes = {}
    for node_type in dict.fromkeys(ends.values()):
        id_hashes = worker.read_column(graph.node_sets[node_type], ID_HASH).numpy().view(np.uint64)
        indexes[node_type] = HashIndex(id_hashes)
    own_span = worker.books[targets.node_type].own_span
    tables = []
    extreme_times = []
    for table in targets.tables():
        for end, node_type in ends.items():
            table = _with_nodes(table, end, node_type, indexes[node_type], worker, targets)
        if targets.timed:
            extreme_times += extremes(table["seconds"].to_numpy())
        else:
            table = table.append_column("seconds", [np.full(len(table), time or 0.0)])
        src = table["src_node"].to_numpy().clip(min=0)
        tables.append(table.filter((src >= own_span.start) & (src < own_span.stop)))
    own = pa.concat_tables(tables, promote_options="permissive")
    own = own.sort_by([(name, "ascending") for name in ("src_node", "seconds", "src_hash", "dst_hash")])
    if targets.timed and not isinstance(targets, EdgeRows):
        asked = Timeline(targets.time_kind, min(extreme_times), max(extreme_times))
        check_times(worker, targets, asked, own["seconds"].to_numpy())

    src_hashes = own["src_hash"].to_numpy()
    dst_hashes = own["dst_hash"].to_numpy()
    times = torch.tensor(own["seconds"].to_numpy())
    src = torch.tensor(own["src_node"].to_numpy())
    dst = torch.tensor(own["dst_node"].to_numpy())
    # A new node is asked about as node 0 was before the first edge: then no node had anything that set it apart.
    beginning = graph.manifest.timeline.earliest if graph.manifest.timeline else 0.0
    edge_set = graph.predicted(targets.relation)
    seeds = PairSeeds(
        targets.node_type,
        src.clamp(min=0),
        times=times.where(src >= 0, beginning),
        tree_keys=tree_keys(mix(src_hashes) + dst_hashes, times),
        dst_type=targets.dst_type,
        dst_nodes=dst.clamp(min=0),
        dst_times=times.where(dst >= 0, beginning),
        exclude=() if edge_set.timed else edge_set.both_directions,
    )
    return OwnPairs(seeds, own, pair_hashes(src_hashes, dst_hashes))


def _with_nodes(
    table: pa.Table, end: str, node_type: NodeType, index: HashIndex, worker: Worker, targets: PairTargets
) -> pa.Table:
    """Adds the hashes of one end's ids, and their nodes, with -1 for a new one. A collective."""
    ids = table[end].combine_chunks()
    hashes = hash_ids(ids)
    found = index.find(hashes).astype(np.int64)
    own_numbers = np.where(found >= 0, found + worker.books[node_type].own_span.start + 1, 0)
    nodes = worker.group.all_reduce(torch.from_numpy(own_numbers)).numpy() - 1
    table = table.append_column(f"{end}_hash", [hashes]).append_column(f"{end}_node", [nodes])
    if isinstance(targets, EdgeRows):  # partitioning has counted these rows as dangling
        return table.filter(nodes >= 0)
    if (nodes < 0).any() and not is_known_by_timed_edges_alone(worker.graph, node_type):
        raise InputError(
            f"{targets.table.url}: column '{targets.id if end == 'src' else targets.dst}' has the id "
            f"{ids[int(nodes.argmin())].as_py()!r}, and {worker.graph.folder} has no such {node_type}. Check its "
            "spelling, or drop the row, or list every node in a node table."
        )
    num_new = len(np.unique(hashes[nodes < 0]))
    if num_new:
        example = ids[int(nodes.argmin())].as_py()
        log.info(f"{num_new:,} ids in '{end}', such as {example!r}, have no edge at all, and count as new nodes.")
    return table


def is_known_by_timed_edges_alone(graph: Graph, node_type: NodeType) -> bool:
    """Returns whether an id that the graph lacks is as good as a node whose edges are yet to come."""
    has_table = bool(graph.manifest.node_types[node_type].column_names)
    return graph.manifest.timed and not has_table and all(edges.timed for edges in graph.edges_into(node_type))


def pair_examples(worker: Worker, targets: PairTargets) -> PairExamples:
    """Returns the worker's pairs, with their labels and their split. A collective."""
    seeds, columns, hashes = own_pairs(worker, targets, View().time(worker.graph))
    labels = columns["label"].combine_chunks()
    is_labelled = labels.is_valid().to_numpy(False)
    given = columns["split"].to_numpy() if targets.has_split else None
    times = None
    record = None
    if targets.timed:
        times = columns["seconds"].to_numpy()
        split, record = TargetSplitter(targets, times, is_labelled, hashes, worker.group).split(given)
    else:
        split = split_without_times(given, hashes, worker.group)
        counts = [worker.group.total(int((is_labelled & (split == code)).sum())) for code in (TRAIN, VAL, TEST)]
        log.info("Labelled pairs: {:,} train, {:,} val and {:,} test rows.".format(*counts))
    return PairExamples(
        targets.node_type,
        labels,
        split,
        targets.table.url,
        rows=seeds,
        times=times,
        id_hashes=hashes,
        target_split=record,
        relation=targets.relation,
        held_out_by_hash=not targets.timed and (given is None or isinstance(targets, EdgeRows)),
    )


def split_without_times(given: np.ndarray | None, hashes: np.ndarray, group: ProcessGroup) -> np.ndarray:
    """Holds out pairs by their hashes, as a `View` holds out edges, unless the user marks some val. A collective."""
    split = np.full(len(hashes), TRAIN, np.int8) if given is None else given.copy()
    if group.total(int((split == VAL).sum())):
        return split
    has_test = group.total(int((split == TEST).sum()))
    is_held_out = (split == TRAIN) & (hashes < np.uint64(_HELD_OUT_FRACTION * 2**64))
    split[is_held_out] = VAL if has_test else np.where(hashes[is_held_out] % 2, TEST, VAL)
    return split


def with_pair_views(task: Task, examples: PairExamples) -> Task:
    """Hides the held-out edges from training alone. Scores are of the whole graph, which is what `embed` reads."""
    split = task.split
    training_view = split.training_view
    if examples.held_out_by_hash:
        training_view = replace(training_view, holds_out=examples.relation, fraction=_HELD_OUT_FRACTION)
    split = replace(
        split,
        training_view=training_view,
        evaluation_view=WHOLE_GRAPH,
        validation=split.validation._replace(view=WHOLE_GRAPH) if split.validation else None,
        final=[evaluation._replace(view=WHOLE_GRAPH) for evaluation in split.final],
    )
    return replace(task, split=split, labelled_relation=examples.relation)
