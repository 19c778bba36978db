"""Inference as of a time. A model that was trained on a node's latest edges must be given those, and not all.

So in a graph with timed edges, each layer reads up to its fanout of every relation: the latest, or where training drew
uniformly, evenly spaced ones. Nothing is random, and both ways to compute it give the same:

- For all nodes at one time, `edges_by_layer` cuts those edges out, and layer-wise inference runs on them.
- For nodes that each have their own time, `TreeInference` runs the model on each one's tree, as training does.
"""

import collections
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from partitioning.formats.times import visible_before
from partitioning.formats.types import EdgeType
from pipeline.config.sizing import room
from pipeline.nn.footprint import sample_in_pieces
from pipeline.nn.graphsage import GraphSAGE
from pipeline.nn.model import Model
from pipeline.runtime.times import When
from pipeline.sampling.samplers import KeyedSampler, SamplerChoice
from pipeline.stores import Adjacency, Seeds, View, Worker, open_store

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
        by_fanout = {fanout: _as_of(edges, before, fanout, layers.recent) for fanout in set(fanouts)}
        for of_layer, fanout in zip(by_layer, fanouts, strict=True):
            of_layer[edge_type] = by_fanout[fanout]
    return list(by_layer)


def _as_of(edges: Adjacency, at: float, fanout: int, recent: bool) -> Adjacency:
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


class TreeInference:
    """Embeds seeds that each have a time. Making one, and `run`, are collectives."""

    def __init__(self, worker: Worker, model: Model, view: View) -> None:
        store = open_store(worker, view, model.encoders, SamplerChoice("keyed", "").new_sampler, torch.float32)
        self._model = model.to(worker.device).eval()
        self._worker = worker
        self._loader = replace(model.layers.loader(store), random=False)

    @torch.no_grad()
    def run(self, seeds: Seeds) -> Iterator[tuple[Seeds, Tensor]]:
        """Yields the worker's own `seeds` on the device, some at a time and perhaps none, with their embeddings."""
        memory = room(self._worker.memory)
        for sampled in sample_in_pieces(self._model, self._loader, seeds, "inference", memory, self._worker.group):
            batch = self._loader.fetch_features(sampled)
            yield batch.seeds, self._model(batch)
