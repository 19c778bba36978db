"""Scores embeddings and the baselines on one graph's test labels, in this process."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from partitioning.formats.embeddings import Embeddings, as_rows
from partitioning.formats.graph import ID_HASH, TEST, Graph, NodeSet
from partitioning.formats.id_hashes import HashIndex, hash_ids
from partitioning.formats.manifest import Scores
from partitioning.io import InputError, log, track
from pipeline.config.settings import TrainSettings
from pipeline.encoders.column_encoder import TrainingTable
from pipeline.encoders.columns import ColumnSchema
from pipeline.encoders.node_encoder import NodeEncoder, choose_node_encoding
from pipeline.heads.labels import Classes, Numbers
from pipeline.reports.deepwalk import DeepWalk, homogeneous
from pipeline.reports.probe import probe_of
from pipeline.reports.raw_features import raw_features
from pipeline.stores import Cache
from pipeline.tasks.examples import Examples, node_examples
from pipeline.tasks.labels import fit_label_kind, read_labels


def evaluate(
    graph: Graph,
    node_set: NodeSet,
    embeddings: Embeddings,
    most: int,
    deepwalk: bool,
    seed: int,
    cache: Cache,
    head: str,
) -> dict[str, Scores]:
    """Returns a linear probe's test scores on the embeddings and on each baseline, by name.

    Args:
        graph: It has the labels, the split and the raw features.
        node_set: Its labelled nodes.
        embeddings: Those of that type, which are matched by id.
        most: The nodes that are taken of each split.
        deepwalk: Whether DeepWalk is among the baselines.
        seed: Of the random baseline and the walks.
        cache: Where DeepWalk keeps the decoded edges.
        head: A name in `HEADS`, which says whether the labels are classes or numbers.
    """
    if embeddings.manifest.graph != graph.manifest.fingerprint:
        log.warning("%s was made from another graph than %s. Nodes are matched by id.", embeddings.folder, graph.folder)
    walker = DeepWalk(seed) if deepwalk else None
    examples = node_examples(graph, node_set, node_set.shards)
    kind = fit_label_kind(examples, head, embeddings.manifest.positive_class)
    labels = read_labels(examples, kind)
    nodes, probe = probe_of(labels, most)
    if len(nodes) < (labels.split >= 0).sum():
        log.info("Scoring on %d nodes: at most %d of each split (--max-nodes).", len(nodes), most)
    if not probe.possible:
        raise InputError(
            f"{graph.folder} needs labelled test nodes, and training nodes of two classes. Check its split."
        )
    features = raw_features(graph, node_set, nodes, _default_encoder(graph, node_set))
    vectors = {"embeddings": _rows_of(embeddings, "embedding", node_set, nodes), "raw_features": features.dense}
    words = dict.fromkeys(["raw_features", "deepwalk_features"], features.sparse)
    if walker:
        adjacency, firsts = homogeneous(graph, cache)
        walker.fit(adjacency, torch.arange(adjacency.num_nodes))
        walked = walker.vectors(nodes + firsts[node_set.type])
        vectors |= {"deepwalk": walked, "deepwalk_features": np.hstack([walked, features.dense])}
    scores = {}
    for name in track(list(vectors), "fit", len(vectors)):
        scores[name] = probe.score_vectors(vectors[name], words.get(name))
    own_scores = _own_predictions(examples, node_set, embeddings, nodes[probe.split == TEST])
    return own_scores | scores | probe.score_guesses(seed)


def _default_encoder(graph: Graph, node_set: NodeSet) -> NodeEncoder:
    """Returns the unscaled encoder that default settings would give the nodes."""
    schema = ColumnSchema.of_nodes(graph.manifest.node_types[node_set.type])
    schema = replace(schema, ages=[])  # a probe has no time to take them at
    table = TrainingTable(
        schema,
        TrainSettings(),
        node_set=node_set,
        shards=node_set.shards,
        fit_mask=lambda shard: np.ones(node_set.shard_sizes[shard], bool),
    )
    return NodeEncoder(schema, choose_node_encoding(table, node_set.type))


def _own_predictions(examples: Examples, node_set: NodeSet, embeddings: Embeddings, test: Tensor) -> dict[str, Scores]:
    """Scores the predictions that `embed` wrote, if it wrote any. That needs no training label of this graph."""
    manifest = embeddings.manifest
    if embeddings.node_type != manifest.target_type or not (manifest.regression or manifest.classes):
        return {}
    kind = Numbers() if manifest.regression else Classes.from_manifest(manifest)
    if isinstance(kind, Classes) and not kind.match(node_set.label_type):
        log.warning("The predictions are not scored: their classes are of another type than this graph's labels.")
        return {}
    truth = read_labels(examples, kind).values[test].numpy()
    predictions = _rows_of(embeddings, "prediction" if manifest.regression else "probabilities", node_set, test)
    return {"predictions": kind.scores(predictions, truth)}


def _rows_of(embeddings: Embeddings, column: str, node_set: NodeSet, nodes: Tensor) -> np.ndarray:
    """Reads a column of the embeddings for some of the graph's nodes, which are matched by id."""
    index = HashIndex(node_set.take(nodes.numpy(), ID_HASH).to_numpy())
    places = []
    rows = []
    for batch in embeddings.batches(["id", column]):
        found = index.find(hash_ids(batch["id"]))
        values = batch[column].to_numpy() if column == "prediction" else as_rows(batch[column])
        places.append(found[found >= 0])
        rows.append(values[found >= 0])
    num_missing = len(nodes) - sum(map(len, places))
    if num_missing:
        raise InputError(
            f"{embeddings.folder} lacks {num_missing:,} of the labelled nodes of {node_set.inventory.folder}. "
            "Embed that graph."
        )
    return np.concatenate(rows)[np.argsort(np.concatenate(places))]
