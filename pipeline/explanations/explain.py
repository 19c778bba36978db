"""Explains the prediction for one node or pair, from its own neighbourhood and in this process."""

import collections
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from partitioning.formats.graph import Graph
from partitioning.formats.manifest import ModelManifest
from partitioning.io import InputError, log
from partitioning.tables.ids import as_json
from pipeline import kernels
from pipeline.explanations.attribution import Attribution, integrate
from pipeline.heads.head import head_of
from pipeline.inference.local import LocalSource
from pipeline.inference.subgraph import Subgraph
from pipeline.inference.subgraph_trees import pairs_in_subgraph, seeds_in, tree_loader
from pipeline.nn.footprint import Footprint
from pipeline.nn.model import Model
from pipeline.runtime.process_group import ALONE
from pipeline.sampling.batches import LocalBatch
from pipeline.sampling.loader import NeighborLoader
from pipeline.sampling.minibatch import MiniBatch
from pipeline.sampling.query import Query
from pipeline.stores import Seeds

_STEPS = (32, 128, 512)  # of the integral, tried in turn
_TOLERANCE = 0.02  # by which the contributions may miss the change in the output
_MOST_BYTES = 1 << 29  # of the node's tree


@torch.no_grad()
def explain_node(
    model: Model, manifest: ModelManifest, source: LocalSource, graph: Graph, node: int, time: float | None, top: int
) -> dict[str, Any]:
    """Returns the result of `sagepipe explain`.

    Args:
        model: A model that has learnt from labels.
        manifest: The model's manifest.
        source: Where the node's neighbourhood is read.
        graph: The stored graph of that source, for the names of its columns.
        node: The node to explain, of the model's target type and in the source's numbers.
        time: The time as of which it is explained, if anything depends on time.
        top: How many of each list to keep.
    """
    name = manifest.target_type
    # A `Predictor` takes these same two steps, but does not keep the subgraph, which is needed again below.
    near = source.subgraph(model, {name: np.array([node])}, time)
    embedding = near.embed(name, np.array([node]), source.device)
    outputs = head_of(model)(embedding)
    seeds = seeds_in(near, name, np.array([node]))
    return _explain(near, manifest, graph, tree_loader(near, manifest.timed), seeds, outputs, top)


@torch.no_grad()
def explain_pair(
    model: Model,
    manifest: ModelManifest,
    source: LocalSource,
    graph: Graph,
    pair: tuple[int, int],
    time: float | None,
    top: int,
) -> dict[str, Any]:
    """Does as `explain_node`, for the source and the destination of a `pair` and a model of such."""
    near, seeds = pairs_in_subgraph(model, source, np.array(pair[:1]), np.array(pair[1:]), time)
    loader = tree_loader(near, samples=True)
    outputs = head_of(model)(model.eval()(loader.load(LocalBatch(seeds, 1, 0))))
    return _explain(near, manifest, graph, loader, seeds, outputs, top)


def _explain(
    near: Subgraph,
    manifest: ModelManifest,
    graph: Graph,
    loader: NeighborLoader,
    seeds: Seeds,
    outputs: torch.Tensor,
    top: int,
) -> dict[str, Any]:
    """Attributes the head's `outputs` for one seed, which is numbered as in `near`."""
    model = near.model
    head = head_of(model)
    (predicted,) = pa.table(head.columns(head.predict(outputs).numpy())).to_pylist()
    batch = model.with_all_inputs(_load_tree(model, loader, seeds))
    for steps in _STEPS:  # until the contributions add up
        found = integrate(graph, model, batch, manifest.references, steps)
        change = float(found.output - found.baseline)
        total = sum(float(values.sum()) for _, values, _ in found.contributions())
        if abs(total - change) <= _TOLERANCE * abs(change):
            break
    own_columns, neighbour_columns = found.by_column()
    predicted |= head.describe(outputs)
    return predicted | {
        "unit": head.unit,
        "baseline": float(found.baseline),
        "output": float(found.output),
        "features": _top_features(own_columns, top),
        "neighbour_features": _top_features(neighbour_columns, top),
        "neighbours": [
            _neighbour(near, code) | {"contribution": value}
            for code, value in _largest(_by_neighbour(found, loader), top)
        ],
    }


def _load_tree(model: Model, loader: NeighborLoader, seeds: Seeds) -> MiniBatch:
    """Loads the tree of one seed. If that is too large, it takes a sample, with the largest fanouts cut first."""
    wanted = [max(of_layer) for of_layer in zip(*loader.fanouts.values(), strict=True)]
    caps = list(wanted)
    while True:
        fanouts = {edge_type: tuple(map(min, of_type, caps)) for edge_type, of_type in loader.fanouts.items()}
        footprint = Footprint(model, replace(loader, fanouts=fanouts), "attribution", _MOST_BYTES)
        sampled = footprint.measure(LocalBatch(seeds, 1, 0), ALONE)
        if sampled:
            break
        largest = max(caps)
        if largest == 1:
            raise InputError(
                f"Through {len(caps)} layers, the node's tree of neighbours is too large to explain, even with one "
                "neighbour from each relation. Train a model with fewer layers, which --fanouts sets."
            )
        caps = [min(cap, largest * 3 // 4) for cap in caps]
    if caps != wanted:
        log.info("The neighbourhood is large, so the contributions are those of a sample of it.")
    return loader.fetch_features(sampled)


def _by_neighbour(found: Attribution, loader: NeighborLoader) -> Iterable[tuple[int, float]]:
    """Returns what each direct neighbour contributes, with all that reaches the seed through it."""
    types = list(found.graph.node_sets)
    end_types = [end.node_type for end in Query.of(found.batch.seeds).ends]
    totals = collections.defaultdict[int, float](float)
    for key, values, (_, neighbours) in found.contributions():
        shares = values.sum(1)
        num_ends = end_types.count(key[1][2]) if key[0] == "means" else 0
        # The first rows are the means of the seed's own ends, which are split among their neighbours.
        for row in (neighbours[:num_ends] < 0).nonzero().flatten().tolist():
            edge_type = key[1]
            src = edge_type[0]
            block = found.batch.blocks[0][edge_type]
            of_sources = kernels.dense(loader.store.gather(src, block.index[row])[0]) @ found.gradients[key][row]
            shares = torch.cat([shares, of_sources * kernels.mean_coefficients(block)[row]])
            neighbours = torch.cat([neighbours, block.index[row] * len(types) + types.index(src)])
        codes, places = neighbours.unique(return_inverse=True)
        for code, total in zip(codes.tolist(), places.bincount(shares).tolist(), strict=True):
            totals[code] += total
    return ((code, total) for code, total in totals.items() if code >= 0)


def _neighbour(near: Subgraph, code: int) -> dict[str, Any]:
    row, number = divmod(code, len(near.nodes))
    name = list(near.node_sets)[number]
    node_id = as_json(near.node_sets[name].read_column("id")[row])
    return {"id": node_id} | ({"type": name} if near.graph.schema.typed else {})


def _top_features(columns: Mapping[str, np.ndarray], top: int) -> list[dict[str, Any]]:
    contributions = ((name, float(values[0])) for name, values in columns.items())
    return [{"name": name, "contribution": value} for name, value in _largest(contributions, top)]


def _largest(contributions: Iterable[tuple[Any, float]], top: int) -> list[tuple[Any, float]]:
    nonzero = [(name, value) for name, value in contributions if value]
    return sorted(nonzero, key=lambda pair: -abs(pair[1]))[:top]
