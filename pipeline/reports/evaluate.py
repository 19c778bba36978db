"""Scores embeddings and the baselines on one graph's test labels, in this process."""

import numpy as np
import torch
from torch import Tensor

from partitioning.formats.embeddings import Embeddings, as_rows
from partitioning.formats.graph import ID_HASH, TEST, TRAIN, VAL, Graph, NodeSet
from partitioning.formats.id_hashes import HashIndex, hash_ids
from partitioning.formats.manifest import Encoding, Scores
from partitioning.io import InputError, log, track
from partitioning.io.tasks import read_ahead
from pipeline.nn.encoder import fit_encoding, unscaled_reader
from pipeline.reports.deepwalk import DeepWalk, homogeneous
from pipeline.reports.probe import NumberProbe, Probe
from pipeline.reports.thinning import thin_by_class
from pipeline.runtime.process_group import ALONE
from pipeline.stores import Cache, View
from pipeline.tasks.examples import Examples, node_examples
from pipeline.tasks.labels import NUMBERS, Classes, Labels, are_numbers, read_labels
from pipeline.tasks.metrics import classification_scores, regression_scores
from pipeline.tasks.task import take_evenly

_READERS = 2  # of shards


def evaluate(
    graph: Graph,
    node_set: NodeSet,
    embeddings: Embeddings,
    most: int,
    deepwalk: bool,
    seed: int,
    cache: Cache,
    task: str | None,
) -> dict[str, Scores]:
    """Returns a linear probe's test scores on the embeddings and each baseline, from `most` nodes of a split."""
    if embeddings.manifest.graph != graph.manifest.fingerprint:
        log.warning("%s was made from another graph than %s. Nodes are matched by id.", embeddings.folder, graph.folder)
    walker = DeepWalk(seed) if deepwalk else None
    examples = node_examples(graph, node_set, node_set.shards)
    numbers = are_numbers(examples, task or ("regression" if embeddings.manifest.regression else None))
    labels = read_labels(examples, ALONE, NUMBERS if numbers else None, embeddings.manifest.positive_class)
    nodes, probe = probe_of(labels, most)
    if len(nodes) < (labels.split >= 0).sum():
        log.info("Scoring on %d nodes: at most %d of each split (--max-nodes).", len(nodes), most)
    if not probe.possible:
        raise InputError(
            f"{graph.folder} needs labelled test nodes, and training nodes of two classes. Check its split."
        )
    encoding = fit_encoding(node_set, node_set.shards, lambda shard: ~View().hidden(node_set, shard), ALONE, Encoding())
    features = raw_features(graph, node_set, nodes, encoding)
    vectors = {"embeddings": _rows_of(embeddings, "embedding", node_set, nodes), "raw_features": features}
    if walker:
        adjacency, firsts = homogeneous(graph, cache)
        walker.fit(adjacency, torch.arange(adjacency.num_nodes))
        walked = walker.vectors(nodes + firsts[node_set.type])
        vectors |= {"deepwalk": walked, "deepwalk_features": np.hstack([walked, features])}
    scores = {name: probe.score_vectors(vectors[name]) for name in track(list(vectors), "fit", len(vectors))}
    return (
        _own_predictions(examples, node_set, embeddings, nodes[probe.split == TEST])
        | scores
        | probe.score_guesses(seed)
    )


def probe_of(labels: Labels, most: int, most_tested: int | None = None) -> tuple[Tensor, Probe]:
    """Takes up to `most` labelled nodes of each split. Returns the worker's own, sorted, and a probe of all of them.

    The test nodes keep their classes' shares, so for a rare class they may need a higher limit, `most_tested`.
    """
    group = labels.group
    splits = [take_evenly(labels.of_split(TEST), most_tested or most, group)]
    class_factors = {}
    for code in (TRAIN, VAL):
        numbers = labels.of_split(code)
        thinned = thin_by_class(labels.values[numbers - labels.first], labels.classes, most, group)
        splits.append(numbers[thinned.places])
        class_factors[code] = thinned.class_factors
    chosen = torch.cat(splits).sort().values
    values = group.all_gather(labels.values[chosen - labels.first]).numpy()
    split = group.all_gather(labels.split[chosen - labels.first]).numpy()
    kind = NumberProbe if labels.classes == NUMBERS else Probe
    return labels.seeds(chosen).nodes, kind(labels.classes, values, split, class_factors[TRAIN])


def raw_features(graph: Graph, node_set: NodeSet, nodes: Tensor, encoding: Encoding) -> np.ndarray:
    """Returns the encoded but unscaled features of sorted `nodes`."""
    shards = list(node_set.by_shard(nodes.numpy()))

    def read(number: int) -> np.ndarray:
        shard, rows = shards[number]
        degrees = torch.from_numpy(graph.in_degrees(node_set.type, shard)) if encoding.degrees else None
        return unscaled_reader(encoding, node_set, shard, degrees)(rows).numpy()

    no_rows = np.empty((0, encoding.width(node_set.num_features)), np.float32)
    return np.concatenate([no_rows, *read_ahead(read, range(len(shards)), _READERS)])


def _own_predictions(examples: Examples, node_set: NodeSet, embeddings: Embeddings, test: Tensor) -> dict[str, Scores]:
    """Scores the predictions that `embed` wrote, if it wrote any. That needs no training label of this graph."""
    if embeddings.node_type != embeddings.manifest.target_type:
        return {}
    if embeddings.manifest.regression:
        truth = read_labels(examples, ALONE, NUMBERS).values[test].numpy()
        return {"predictions": regression_scores(truth, _rows_of(embeddings, "prediction", node_set, test))}
    if not embeddings.manifest.classes:
        return {}
    classes = Classes.from_manifest(embeddings.manifest)
    if not classes.match(node_set.label_type):
        log.warning("The predictions are not scored: their classes are of another type than this graph's labels.")
        return {}
    truth = read_labels(examples, ALONE, classes).values[test].numpy()
    probabilities = _rows_of(embeddings, "probabilities", node_set, test)
    confidence = probabilities[:, classes.positive or 0]
    return {"predictions": classification_scores(truth, classes.decide(probabilities), classes.positive, confidence)}


def _rows_of(embeddings: Embeddings, column: str, node_set: NodeSet, nodes: Tensor) -> np.ndarray:
    """Reads a column of the embeddings for some of the graph's nodes, which are matched by id."""
    id_hashes = node_set.take(nodes.numpy(), ID_HASH).to_numpy()
    index, places, rows = HashIndex(id_hashes), [], []
    for batch in embeddings.batches(["id", column]):
        found = index.find(hash_ids(batch["id"]))
        places.append(found[found >= 0])
        rows.append((batch[column].to_numpy() if column == "prediction" else as_rows(batch[column]))[found >= 0])
    if missing := len(nodes) - sum(map(len, places)):
        graph = node_set.inventory.folder
        raise InputError(f"{embeddings.folder} lacks {missing:,} of the labelled nodes of {graph}. Embed that graph.")
    return np.concatenate(rows)[np.argsort(np.concatenate(places))]
