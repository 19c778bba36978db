"""Inference as of a time. A model that was trained on a node's latest edges must be given those, and not all.

So in a graph with timed edges, each layer reads up to its fanout of every relation: the latest, or where training drew
uniformly, evenly spaced ones. Nothing is random, and both ways to compute it give the same:

- For all nodes at one time, `edges_by_layer` cuts those edges out, and layer-wise inference runs on them.
- For nodes that each have their own time, `tree_inference.py` runs the model on each one's tree, as training does.
"""

import collections
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from partitioning.formats.times import visible_before
from partitioning.formats.types import EdgeType
from pipeline.nn.graphsage import GraphSAGE
from pipeline.runtime.times import When
from pipeline.sampling.samplers import KeyedSampler
from pipeline.stores import Adjacency

_EDGES_AT_ONCE = 1 << 18


def edges_by_layer(
    own: Mapping[EdgeType, Adjacency], layers: GraphSAGE, at: float | None, delays: Mapping[EdgeType, float]
) -> list[Mapping[EdgeType, Adjacency]]:
    """Returns the edges that each layer reads: all, unless some edge types have times, and so `delays`."""
    if at is None or not delays:
        return [own] * len(layers)
    by_layer: list[dict[EdgeType, Adjacency]] = [{} for _ in range(len(layers))]
    for edge_type, edges in own.items():
        before = visible_before(at, delays.get(edge_type, 0))
        fanouts = layers.fanouts[edge_type]
        by_fanout = {fanout: edges_as_of(edges, before, fanout, layers.recent) for fanout in set(fanouts)}
        for of_layer, fanout in zip(by_layer, fanouts, strict=True):
            of_layer[edge_type] = by_fanout[fanout]
    return list(by_layer)


def edges_as_of(edges: Adjacency, at: float, fanout: int, recent: bool) -> Adjacency:
    """Returns the edges that the sampler takes at one time, with each list sorted by source."""
    sampler = KeyedSampler(edges)
    fanout = min(fanout, max(edges.max_degree(), 1))
    degrees = edges.degrees()
    rows = degrees.nonzero().flatten()  # with many relations, few nodes have edges in each
    counts = []
    sources = []
    edata: dict[str, list[Tensor]] = collections.defaultdict(list)
    for nodes in (rows + edges.first).split(max(_EDGES_AT_ONCE // fanout, 1)):
        times = torch.full(nodes.shape, at, dtype=torch.float64)
        block = sampler(nodes, fanout, torch.tensor(0), When(times, None, recent))
        mask = block.mask()
        block = block.sorted_by_source()
        counts.append(block.counts)
        sources.append(block.index[mask].int())
        for name, values in block.edata.items():
            edata[name].append(values[mask])
    new_degrees = torch.zeros_like(degrees).index_copy_(0, rows, torch.cat(counts))
    indptr = F.pad(new_degrees.cumsum(0), (1, 0))
    return Adjacency(edges.first, indptr, torch.cat(sources), {name: torch.cat(parts) for name, parts in edata.items()})
