"""Prepares what a new model makes of each node type: its encoders, and any learned id vectors."""

import collections
from dataclasses import replace

import numpy as np
import torch

from partitioning.formats.graph import ID_HASH, NodeSet
from partitioning.formats.manifest import Encoding
from partitioning.formats.types import NodeType
from partitioning.formats.versions import Versions, feature_rows
from pipeline.config.train_spec import TrainSpec
from pipeline.inference.id_files import read_id_vectors
from pipeline.nn.encoder import FeatureEncoder, Shown, fit_encoding
from pipeline.nn.id_table import IdTable, new_vectors
from pipeline.nn.model import Model
from pipeline.nn.quantile_codes import fit_quantiles
from pipeline.runtime.process_group import ProcessGroup
from pipeline.sampling.batches import Batches
from pipeline.stores import PartitionBook, View, Worker
from pipeline.stores.store import Store
from pipeline.tasks.task import Task, take_evenly

_FITTED_SEEDS = 2048
_FITTED_EDGES = 1 << 22  # no further batch is sampled once there are so many


def fit_encoders(spec: TrainSpec, worker: Worker, task: Task) -> dict[NodeType, FeatureEncoder]:
    """Fits the encoders to what training sees. A collective.

    Under --init-from they keep that model's columns, but not its scale.
    """
    encoders, settings, view = {}, spec.settings, task.training_view
    for name, nodes in spec.graph.node_sets.items():
        rows = feature_rows(nodes)
        shown = _shown(worker, nodes, task)
        if isinstance(rows, Versions):
            shown = _shown_versions(rows, shown, view.before)
        if spec.init_from:
            encoding = spec.init_from[1].encodings[name]
        else:
            edges_tell = any(each.repeats for each in spec.graph.edges_into(name))
            wanted = Encoding(
                settings.degree_features,
                settings.feature_transform == "log",
                quantiles=fit_quantiles(rows, worker.own_shards(nodes), shown, worker.group, settings.quantile_codes),
                ages=len(nodes.timestamp_columns),
                id_dim=spec.id_dim(name),
            )
            encoding = fit_encoding(rows, worker.own_shards(nodes), shown, worker.group, wanted, edges_tell)
        encoders[name] = FeatureEncoder.fit(encoding, worker, rows, view, shown)
    return encoders


def _shown(worker: Worker, node_set: NodeSet, task: Task) -> Shown:
    """If training ends at some time, a node that is neither a seed nor has an edge by then belongs to the future."""
    view, rows = task.training_view, dict(worker.shard_rows(node_set.type))
    if view.before is None:
        return lambda shard: ~view.hidden(node_set, shard)
    known = worker.edges.has_edges(node_set, view)
    if node_set.type == task.seeds.node_type:
        known[task.seeds.nodes - worker.books[node_set.type].own_span.start] = True
    return lambda shard: ~view.hidden(node_set, shard) & known[rows[shard]].numpy()


def _shown_versions(versions: Versions, shown: Shown, before: float | None) -> Shown:
    """Of the nodes that are `shown`, training knows the versions from `before` its end."""

    def of_shard(shard: int) -> np.ndarray:
        times = versions.times(shard)
        known = (times > -np.inf) & (times < (np.inf if before is None else before))
        mask: np.ndarray = known & shown(shard)[versions.node_of_each_row(shard)]
        return mask

    return of_shard


def fit_to_batches(model: Model, task: Task, store: Store, batch_size: int, group: ProcessGroup) -> None:
    """Fits the encoders of edges and of ages to what some training seeds sample, and so see. A collective."""
    if not model.edges and not model.age_encoders:
        return
    loader = replace(model.layers.loader(store), nodes_to_embed=task.nodes_to_embed)
    chosen = take_evenly(torch.arange(len(task.seeds)), _FITTED_SEEDS, group)
    batches = Batches(store, task.seeds[chosen], batch_size, ("fit",), shuffle=False)
    edge_types = list(model.edges.of_type) if model.edges else []
    edges, ages = collections.defaultdict(list), collections.defaultdict(list)
    num_edges = 0
    for step in range(len(batches)):
        if group.total(num_edges) > _FITTED_EDGES:
            break
        batch = loader.sample(loader.take_seeds(batches[step]))
        num_edges += sum(int(block.counts.sum()) for hop in batch.blocks for block in hop.values())
        for edge_type, block in (each for hop in batch.blocks for each in hop.items() if each[0] in edge_types):
            edges[edge_type].append({name: values[block.mask()].cpu() for name, values in block.edata.items()})
        for name, values in batch.ages.items():
            ages[name if isinstance(name, str) else name[0]].append(
                values if isinstance(name, str) else values[batch.blocks[0][name].mask()]
            )
    for edge_type, pieces in edges.items():
        assert model.edges
        model.edges.of_type[edge_type].fit(
            {name: torch.cat([each[name] for each in pieces]) for name in pieces[0]}, group
        )
    for node_type, of_type in ages.items():
        model.age_encoders[node_type].fit(torch.cat(of_type), group)


def new_id_tables(spec: TrainSpec, worker: Worker, view: View) -> dict[NodeType, IdTable]:
    """Returns the vectors of the worker's own nodes: those of --init-from, and for other ids random ones. A collective.

    A node that has no edge in `view` could learn nothing. It gets zeros, and so counts as new when it is embedded.
    """
    tables, graph = {}, spec.graph
    for name in filter(spec.id_dim, graph.node_sets):
        nodes, book = graph.node_sets[name], worker.books[name]
        vectors = new_vectors(hashes := worker.read_column(nodes, ID_HASH), spec.id_dim(name), spec.settings.seed)
        vectors[~worker.edges.has_edges(nodes, view)] = 0
        if spec.init_from:
            read_id_vectors(*spec.init_from, name, hashes.numpy().view(np.uint64), vectors)
        home = worker.place(f"id vectors of {name}", 2 * vectors.nbytes)  # as much again is left for the graph
        tables[name] = IdTable(
            vectors.to(home), PartitionBook(book.spans, worker.group), spec.settings.id_learning_rate
        )
    return tables
