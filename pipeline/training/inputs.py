"""Prepares what a new model makes of each node type: its feature encoder, and any learned id vectors."""

import numpy as np

from partitioning.formats.graph import ID_HASH
from partitioning.formats.manifest import Encoding
from partitioning.formats.types import NodeType
from pipeline.inference.id_files import read_id_vectors
from pipeline.nn.encoder import FeatureEncoder, fit_encoding
from pipeline.nn.id_table import IdTable, new_vectors
from pipeline.stores import PartitionBook, View, Worker, total_degrees
from pipeline.training.spec import TrainSpec


def fit_encoders(spec: TrainSpec, worker: Worker, view: View) -> dict[NodeType, FeatureEncoder]:
    """Fits the encoders to what training sees. A collective.

    Under --init-from they keep that model's columns, but not its scale.
    """
    encoders, settings = {}, spec.settings
    for name, nodes in spec.graph.node_sets.items():
        if spec.init_from:
            encoding = spec.init_from[1].encodings[name]
        else:
            wanted = Encoding(settings.degree_features, settings.feature_transform == "log", id_dim=spec.id_dim(name))
            encoding = fit_encoding(nodes, worker.own_shards(nodes), view, worker.group, wanted)
        encoders[name] = FeatureEncoder.fit(encoding, worker, nodes, view)
    return encoders


def new_id_tables(spec: TrainSpec, worker: Worker, view: View) -> dict[NodeType, IdTable]:
    """Returns the vectors of the worker's own nodes: those of --init-from, and for other ids random ones. A collective.

    A node that has no edge in `view` could learn nothing. It gets zeros, and so counts as new when it is embedded.
    """
    tables, graph = {}, spec.graph
    for name in filter(spec.id_dim, graph.node_sets):
        nodes, book = graph.node_sets[name], worker.books[name]
        degrees = total_degrees(worker.load_in_edges(nodes, view), book.own_span)
        degrees += sum(worker.out_degrees(each, view) for each in graph.edges_into(name) if not each.reverse)
        vectors = new_vectors(hashes := worker.read_column(nodes, ID_HASH), spec.id_dim(name), spec.settings.seed)
        vectors[degrees == 0] = 0
        if spec.init_from:
            read_id_vectors(*spec.init_from, name, hashes.numpy().view(np.uint64), vectors)
        home = worker.place(f"id vectors of {name}", 2 * vectors.nbytes)  # as much again is left for the graph
        tables[name] = IdTable(
            vectors.to(home), PartitionBook(book.spans, worker.group), spec.settings.id_learning_rate
        )
    return tables
