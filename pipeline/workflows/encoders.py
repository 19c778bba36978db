"""Prepares what a new model makes of each table: its column encoders, and any learned id vectors."""

from dataclasses import replace

import numpy as np

from partitioning.formats.encoding import Encoding
from partitioning.formats.graph import ID_HASH, NodeSet
from partitioning.formats.types import NodeType
from partitioning.formats.versions import Versions, feature_rows
from pipeline.config.registry import AGGREGATORS, resolve
from pipeline.config.train_spec import TrainSpec
from pipeline.encoders.column_encoder import FitMask, TrainingTable
from pipeline.encoders.columns import ColumnSchema
from pipeline.encoders.node_encoder import NodeEncoder, choose_node_encoding
from pipeline.encoders.table_encoder import choose_encoding
from pipeline.inference.id_files import read_id_vectors
from pipeline.nn.id_table import IdTable, new_vectors
from pipeline.stores import PartitionBook, View, Worker
from pipeline.tasks.task import Task
from pipeline.training.run import TrainingRun
from pipeline.workflows.choose_history import choose_history


def node_encoders(run: TrainingRun) -> dict[NodeType, NodeEncoder]:
    """Returns the encoders of a run's checkpoint, or else fits new ones to what training sees. A collective."""
    encoders = {}
    for node_type, nodes in run.spec.graph.manifest.node_types.items():
        schema = ColumnSchema.of_nodes(nodes, future_dates=not run.has_own_times)
        if run.checkpoint and run.checkpoint.encodings:  # a checkpoint of format version 1 has none
            encoding = run.checkpoint.encodings[node_type]
            encoders[node_type] = NodeEncoder.from_tensors(schema, encoding, node_type, run.checkpoint.tensors)
        else:
            encoders[node_type] = _fit_node_encoder(run, run.spec.graph.node_sets[node_type], schema)
    return encoders


def _fit_node_encoder(run: TrainingRun, nodes: NodeSet, schema: ColumnSchema) -> NodeEncoder:
    """Under --init-from it keeps that model's columns, but not its scale."""
    spec = run.spec
    worker = run.worker
    table = TrainingTable(
        schema=schema,
        settings=spec.settings,
        group=worker.group,
        node_set=feature_rows(nodes),
        shards=worker.own_shards(nodes),
        fit_mask=_fit_mask(worker, nodes, run.task),
        id_dim=spec.id_dim(nodes.type),
        takes_sparse_rows=_takes_sparse_rows(run, nodes),
    )
    if spec.init_from:
        encoding = spec.init_from[1].encodings[nodes.type]
    else:
        if spec.settings.history and run.has_own_times and nodes.type in run.task.types_with_history:
            table = replace(table, history=choose_history(run, nodes.type))
        has_edge_inputs = any(edge_set.repeats for edge_set in spec.graph.edges_into(nodes.type))
        encoding = choose_node_encoding(table, nodes.type, has_edge_inputs)
    encoder = NodeEncoder(schema, encoding)
    in_edges = worker.edges.held_into(nodes, run.task.split.training_view) if encoding.degrees else []
    encoder.fit_scaler(table, in_edges)
    return encoder


def _takes_sparse_rows(run: TrainingRun, nodes: NodeSet) -> bool:
    """Ages and id vectors are appended to dense rows. With times a batch has a tree for each seed, so it is large."""
    spec = run.spec
    if run.has_own_times or spec.graph.manifest.timed or nodes.timestamp_columns or spec.id_dim(nodes.type):
        return False
    return not spec.settings.layer and resolve(AGGREGATORS, spec.settings.aggregator).takes_sparse_rows


def _fit_mask(worker: Worker, nodes: NodeSet, task: Task) -> FitMask:
    """Returns which rows of features training may know of: none that is hidden, and none from after its end."""
    view = task.split.training_view
    rows_of_shard = dict(worker.shard_rows(nodes.type))
    existed = None
    if view.before is not None:  # a node that is neither a seed nor has an edge by then belongs to the future
        existed = worker.edges.has_edges(nodes, view)
        if nodes.type == task.seeds.node_type:
            existed[task.seeds.nodes - worker.books[nodes.type].own_span.start] = True
    versions = feature_rows(nodes)

    def fit_mask(shard: int) -> np.ndarray:
        mask = ~view.hidden(nodes, shard)
        if existed is not None:
            mask &= existed[rows_of_shard[shard]].numpy()
        if isinstance(versions, Versions):
            times = versions.times(shard)
            end = np.inf if view.before is None else view.before
            mask = mask[versions.node_of_each_row(shard)] & (times > -np.inf) & (times < end)
        return mask

    return fit_mask


def edge_encodings(spec: TrainSpec) -> dict[str, Encoding]:
    """Chooses the inputs of each relation whose edges have times or features."""
    if spec.init_from:
        return spec.init_from[1].edge_encodings
    encodings = {}
    for name, relation in spec.graph.manifest.relations.items():
        if relation.has_inputs:
            encodings[name] = choose_encoding(TrainingTable(ColumnSchema.of_edges(relation), spec.settings))
    return encodings


def new_id_tables(
    spec: TrainSpec, worker: Worker, view: View, encoders: dict[NodeType, NodeEncoder]
) -> dict[NodeType, IdTable]:
    """Returns the vectors of the worker's own nodes: those of --init-from, and for other ids random ones. A collective.

    A node that has no edge in `view` could learn nothing. It gets zeros, and so counts as new when it is embedded.
    """
    tables = {}
    for node_type, nodes in spec.graph.node_sets.items():
        id_dim = encoders[node_type].encoding.id_dim
        if not id_dim:
            continue
        id_hashes = worker.read_column(nodes, ID_HASH)
        vectors = new_vectors(id_hashes, id_dim, spec.settings.seed)
        vectors[~worker.edges.has_edges(nodes, view)] = 0
        if spec.init_from:
            read_id_vectors(*spec.init_from, node_type, id_hashes.numpy().view(np.uint64), vectors)
        device = worker.place(f"id vectors of {node_type}", 2 * vectors.nbytes)  # as much again is left for the graph
        book = PartitionBook(worker.books[node_type].spans, worker.group)
        tables[node_type] = IdTable(vectors.to(device), book, spec.settings.id_learning_rate)
    return tables
