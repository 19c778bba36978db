"""Reads the training labels that a model with --label-inputs needs of a graph, and counts them over its edges."""

import functools
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from partitioning.formats.graph import ID_HASH, TRAIN, NodeSet
from partitioning.formats.types import EdgeType
from pipeline.heads.labels import Classes, Numbers
from pipeline.inference.grid import Grid
from pipeline.inference.scratch import Scratch
from pipeline.nn.label_inputs import LabelInputs
from pipeline.runtime.hashing import below, mix, random_key
from pipeline.runtime.process_group import ALONE, ProcessGroup
from pipeline.stores import HOST, View, Worker
from pipeline.tasks.examples import Examples
from pipeline.tasks.labels import read_labels

_FARTHEST = 10  # of a scaled number, so that one outlier does not swamp its neighbours


def known_labels(inputs: LabelInputs, nodes: NodeSet, shards: range, where: str, group: ProcessGroup = ALONE) -> Tensor:
    """Returns what `LabelInputs.summarize` takes, for the nodes of some shards. Only training labels count.

    `where` names the table that the labels are from, for errors.
    """
    if not nodes.label_type:
        return torch.zeros(len(nodes.span(shards)), inputs.width + 1)
    kind = Classes(inputs.classes, inputs.multilabel) if inputs.classes else Numbers()
    column = nodes.read_column("label", shards).combine_chunks()
    split = nodes.read_column("split", shards).to_numpy()
    labels = read_labels(Examples(nodes.type, column, split, where), kind, group)
    values = labels.values
    known = labels.split == TRAIN
    scale = inputs.label_scale
    if scale:
        scaled = (values - scale.center) / scale.scale
        values = scaled.clamp(-_FARTHEST, _FARTHEST)[:, None]
    elif not inputs.multilabel:
        known = known & (values < inputs.width)
        values = values[:, None] == torch.arange(inputs.width)
    with_count = F.pad(values[:, : inputs.width].float(), (0, 1), value=1)
    return with_count.where(known[:, None], 0)


def neighbour_labels(inputs: LabelInputs, worker: Worker, view: View, folds: int = 0) -> Tensor:
    """Returns the summary for each node that the worker owns, on the host. A collective.

    With `folds`, as training needs, a training node sees only the labels of the other folds. To take out just its
    own label is not enough there: a model that knows the node's device by its id vector learns that device's total,
    and reads the label from what is missing. All nodes of one fold on that device miss the same.
    """
    graph = worker.graph
    scratch = Scratch.of(worker, HOST)

    @functools.cache
    def grid(edge_type: EdgeType) -> Grid:
        edges = worker.edges.own(graph.edge_sets[edge_type], replace(view, pairs=True))
        return Grid(replace(edges, edata={}), worker.books[edge_type[0]], scratch, [inputs.width + 2])

    def total(edge_type: EdgeType, table: Tensor) -> Tensor:
        return grid(edge_type).aggregate(table, None, "sum")

    nodes = graph.node_sets[inputs.node_type]
    where = graph.manifest.node_types[nodes.type].inputs
    known = known_labels(inputs, nodes, worker.own_shards(nodes), where, worker.group)
    summary = inputs.summarize(known, total)
    if folds:
        fold_of_node = below(mix(worker.read_column(nodes, ID_HASH) ^ random_key("folds")), folds)
        for fold in range(folds):
            in_fold = (fold_of_node == fold) & (known[:, -1] > 0)
            others = known.masked_fill(in_fold[:, None], 0) * folds / (folds - 1)  # to count for as many as all do
            summary[in_fold] = inputs.summarize(others, total)[in_fold]
    return summary
