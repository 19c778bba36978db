"""What a worker learns from or is asked about: its own nodes, or the rows of a targets table that name those."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from partitioning.formats.graph import ID_HASH, SPLITS, TEST, TIME, VAL, Graph, NodeSet
from partitioning.formats.id_hashes import HashIndex, hash_ids, mix
from partitioning.formats.times import Timeline
from partitioning.formats.types import NodeType
from partitioning.io import InputError, log
from partitioning.tables.targets import Targets
from partitioning.tables.times import extremes
from partitioning.tables.values import split_by_hash
from pipeline.runtime.process_group import ProcessGroup
from pipeline.runtime.quantiles import start_of_latest
from pipeline.runtime.times import TREE_KEY
from pipeline.stores import Seeds, Worker

HELD_OUT_SHARE = 0.1  # of the rows, for validation and again for test
_DAY = 86_400


@dataclass(frozen=True)
class Examples:
    """A worker's examples, numbered from `first`. Unless they are `rows`, an example's number is that of its node."""

    node_type: NodeType
    labels: pa.Array
    split: np.ndarray
    where: str  # the table that the labels are from
    first: int = 0
    rows: Seeds | None = None


def node_examples(graph: Graph, node_set: NodeSet, shards: range) -> Examples:
    labels, split = (
        node_set.read_column("label", shards).combine_chunks(),
        node_set.read_column("split", shards).to_numpy(),
    )
    return Examples(
        node_set.type, labels, split, graph.manifest.node_types[node_set.type].inputs, node_set.span(shards).start
    )


class OwnRows(NamedTuple):
    """The rows of a targets table whose nodes a worker owns, sorted by node and then by time."""

    seeds: Seeds  # with their times, if anything in the graph depends on time
    columns: pa.Table  # as in `TargetRows`
    id_hashes: np.ndarray


def own_rows(worker: Worker, targets: Targets) -> OwnRows:
    """Streams the table, and keeps this worker's rows. Refuses unknown ids and unfit times. A collective."""
    graph, node_set = worker.graph, worker.graph.node_sets[targets.node_type]
    hashes = worker.read_column(node_set, ID_HASH).numpy().view(np.uint64)
    index, tables, ends = HashIndex(hashes), [], []
    for batch, ids, columns in targets.batches():
        found = index.find(hash_ids(ids))
        if not (known := worker.group.all_reduce(torch.from_numpy(found >= 0).int())).all():
            row = int(known.argmin())
            raise batch.refuse(
                row,
                f"{graph.folder} has no {node_set.type} with the id {ids[row].as_py()!r}. Check its spelling, or drop "
                "the row, or list every node in a node table, since one without edges is otherwise unknown.",
            )
        tables.append(columns.filter(found >= 0).append_column("row", [found[found >= 0]]))
        ends += extremes(columns["seconds"].to_numpy())
    own = pa.concat_tables(tables).sort_by([("row", "ascending"), ("seconds", "ascending")])
    rows, times = (torch.tensor(own[name].to_numpy()) for name in ("row", "seconds"))
    _check_times(worker, targets, Timeline(targets.time_kind, min(ends), max(ends)), times.numpy())
    data = {TIME: times, TREE_KEY: tree_keys(hashes[rows.numpy()], times)} if graph.manifest.timeline else {}
    return OwnRows(
        Seeds(node_set.type, rows + worker.books[node_set.type].own_span.start, data), own, hashes[rows.numpy()]
    )


def tree_keys(id_hashes: np.ndarray, times: Tensor) -> Tensor:
    """Returns a `TREE_KEY` for each of some nodes at some times, which depends on nothing else."""
    return torch.from_numpy(mix(id_hashes ^ times.numpy().view(np.uint64)).view(np.int64))


def _check_times(worker: Worker, targets: Targets, asked: Timeline, own: np.ndarray) -> None:
    graph, url, timeline = worker.graph, targets.table.url, worker.graph.manifest.timeline
    if timeline:
        timeline.check_comparable(str(graph.folder), asked, url)
    if not timeline or not graph.manifest.timed:
        log.warning("The edges of %s have no times, so every target sees all of them. See --time-column.", graph.folder)
        return
    if early := worker.group.total(int((own <= timeline.earliest).sum())):
        found = (
            f"{early:,} of the {targets.table.rows:,} rows of {url}, from {asked.show(asked.earliest)} on, see no "
            f"timed edge, since the first is at {timeline.show(timeline.earliest)}"
        )
        if targets.label_type and early == targets.table.rows:
            raise InputError(f"{found}. Check that both have their times in the same unit.")
        log.warning("%s.", found)
    if timeline.kind == "date" and worker.group.total(int((own % _DAY != 0).sum())):
        log.warning(
            "An edge's date counts as midnight, so a target later that day sees it. Give the targets dates too."
        )


def target_examples(worker: Worker, targets: Targets) -> Examples:
    """Returns the worker's rows of a table with labels. A collective."""
    seeds, columns, id_hashes = own_rows(worker, targets)
    labels = columns["label"].combine_chunks()
    if targets.has_split:
        split = columns["split"].to_numpy()
    else:
        split = _split_by_time(
            columns["seconds"].to_numpy(), labels.is_valid().to_numpy(False), id_hashes, worker.group
        )
    counts = [
        worker.group.total(int(((split == code) & labels.is_valid().to_numpy(False)).sum())) for code in SPLITS.values()
    ]
    log.info(
        "Targets: {:,} train, {:,} val and {:,} test rows%s.".format(*counts),
        "" if targets.has_split else ", split by time",
    )
    return Examples(targets.node_type, labels, split, targets.table.url, rows=seeds)


def _split_by_time(times: np.ndarray, labelled: np.ndarray, id_hashes: np.ndarray, group: ProcessGroup) -> np.ndarray:
    """Makes the latest rows test, and those before them validation. With too few distinct times, the ids decide."""
    if (test_from := start_of_latest(times[labelled], HELD_OUT_SHARE, group)) is None:
        return split_by_hash(id_hashes)
    val_from = start_of_latest(times[labelled & (times < test_from)], HELD_OUT_SHARE / (1 - HELD_OUT_SHARE), group)
    if val_from is None:
        return (times >= test_from) * np.where(mix(id_hashes) % np.uint64(2), TEST, VAL)
    return np.searchsorted([val_from, test_from], times, "right")
