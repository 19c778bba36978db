"""Scores embeddings and the baselines on one graph's test labels, in this process."""

import numpy as np
import torch
from torch import Tensor

from partitioning.embeddings import Embeddings, as_rows
from partitioning.errors import InputError
from partitioning.graph import TEST, TRAIN, VAL, Graph
from partitioning.keys import KeyIndex, keys_of
from partitioning.progress import log, track
from pipeline.evaluation.deepwalk import DeepWalk
from pipeline.evaluation.probe import Probe
from pipeline.group import Group
from pipeline.stores.adjacency import load_adjacency
from pipeline.stores.cache import Cache
from pipeline.stores.encoding import Encoding, fit_encoding
from pipeline.stores.view import View
from pipeline.training.labels import Classes, Labels, read_labels
from pipeline.training.scores import Scores, classification_scores


def evaluate(
    graph: Graph, embeddings: Embeddings, most: int, deepwalk: bool, seed: int, cache: Cache
) -> dict[str, Scores]:
    if not graph.labelled:
        raise InputError(f"{graph.folder} has no labels to score against. Partition it with --label-column.")
    if embeddings.manifest["graph"] != graph.fingerprint:
        log.warning("%s was made from another graph than %s. Nodes are matched by id.", embeddings.folder, graph.folder)
    walker = DeepWalk(seed) if deepwalk else None
    nodes, probe = probe_of(labels := read_labels(graph, graph.shards, Group()), most)
    if len(nodes) < (labels.split >= 0).sum():
        log.info("Scoring on %d nodes: at most %d of each split (--max-nodes).", len(nodes), most)
    if not probe.possible:
        raise InputError(
            f"{graph.folder} needs labelled test nodes, and training nodes of two classes. Check its split."
        )
    features = raw_features(graph, nodes, fit_encoding(graph, graph.shards, None, Group()), cache)
    vectors = {"embeddings": _rows_of(embeddings, "embedding", graph, nodes), "raw_features": features}
    if walker:
        walker.learn(load_adjacency(graph, graph.shards, View(), cache), torch.arange(graph.nodes))
        vectors |= {
            "deepwalk": walker.vectors(nodes),
            "deepwalk_features": np.hstack([walker.vectors(nodes), features]),
        }
    scores = {name: probe.score_vectors(vectors[name]) for name in track(list(vectors), "fit", len(vectors))}
    return (
        _own_predictions(graph, embeddings, nodes[probe.split == TEST]) | scores | {"random": probe.score_random(seed)}
    )


def probe_of(labels: Labels, most: int) -> tuple[Tensor, Probe]:
    """Up to `most` labelled nodes of each split, sorted."""
    splits = [labels.nodes(split) for split in (TRAIN, VAL, TEST)]
    nodes = torch.cat([part[torch.arange(min(len(part), most)) * max(len(part), most) // most] for part in splits])
    nodes = nodes.sort().values
    return nodes, Probe(labels.classes, labels.values[nodes].numpy(), labels.split[nodes].numpy())


def raw_features(graph: Graph, nodes: Tensor, encoding: Encoding, cache: Cache) -> np.ndarray:
    """Those of sorted `nodes`."""
    adjacency = load_adjacency(graph, graph.shards, View(), cache) if encoding.degrees else None
    parts = []
    for shard, rows in graph.by_shard(nodes.numpy()):
        degrees = adjacency.of(graph.span(range(shard, shard + 1))).degrees() if adjacency else None
        parts.append(encoding.reader(graph, shard, degrees)(rows).numpy())
    return np.concatenate(parts)


def _own_predictions(graph: Graph, embeddings: Embeddings, test: Tensor) -> dict[str, Scores]:
    """What the model itself predicted, which needs no training label of this graph."""
    if not embeddings.manifest["classes"]:
        return {}
    classes = Classes.of_model(embeddings.manifest)
    if not classes.suit(graph):
        log.warning("The predictions are not scored: their classes are of another type than this graph's labels.")
        return {}
    truth = read_labels(graph, graph.shards, Group(), classes).values[test].numpy()
    chances = _rows_of(embeddings, "probabilities", graph, test)
    confidence = chances[:, classes.positive or 0]
    return {"predictions": classification_scores(truth, classes.decide(chances), classes.positive, confidence)}


def _rows_of(embeddings: Embeddings, column: str, graph: Graph, nodes: Tensor) -> np.ndarray:
    keys = graph.take(nodes.numpy(), "key").to_numpy()
    order = np.argsort(keys)
    index, places, rows = KeyIndex(keys[order]), [], []
    for batch in embeddings.batches(["id", column]):
        found = index.find(keys_of(batch["id"]))
        places.append(order[found[found >= 0]])
        rows.append(as_rows(batch[column])[found >= 0])
    if missing := len(nodes) - sum(map(len, places)):
        raise InputError(
            f"{embeddings.folder} lacks {missing:,} of the labelled nodes of {graph.folder}. Embed that graph."
        )
    return np.concatenate(rows)[np.argsort(np.concatenate(places))]
