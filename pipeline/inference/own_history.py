"""Reads the history of a worker's own nodes, from the edges that it holds of them in either store."""

from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from partitioning.formats.history import History
from partitioning.formats.types import EdgeType
from pipeline.nn.model import Model
from pipeline.stores import Adjacency, Seeds, View, Worker
from pipeline.stores.history import read_history
from pipeline.stores.pair_history import read_pair_history
from pipeline.stores.seeds import PairSeeds

SeedsType = TypeVar("SeedsType", bound=Seeds)


class OwnHistory:
    """One type's history in a view. Making one is a collective, and `read` is none."""

    def __init__(self, history: History, worker: Worker, view: View) -> None:
        self._history = history
        self._delays = worker.graph.delays
        self._at = view.time(worker.graph) or 0.0
        self._edges: dict[EdgeType, Adjacency] = {}
        for edges in history.edges:
            src, relation, dst = edges.edge_type
            self._edges[src, relation, dst] = worker.edges.held(worker.graph.edge_sets[src, relation, dst], view)

    def read(self, nodes: Tensor, times: Tensor | None = None) -> Tensor:
        """Returns [nodes, sums] on the host, for nodes that the worker holds, at their `times` or else the view's."""
        if times is None:
            times = torch.full(nodes.shape, self._at, dtype=torch.float64)
        return read_history(self._history, self._edges, self._delays, nodes, times)


def with_history(model: Model, worker: Worker, view: View, seeds: SeedsType) -> SeedsType:
    """Gives a worker's own seeds, which are on the host, their history if the model reads any. A collective."""
    if isinstance(seeds, PairSeeds):
        seeds = seeds.with_columns(_of_destinations_and_pairs(model, worker, view, seeds))
    history = model.encoders[seeds.node_type].encoding.history
    if history is None:
        return seeds
    return replace(seeds, history=OwnHistory(history, worker, view).read(seeds.nodes, seeds.times))


def _of_destinations_and_pairs(model: Model, worker: Worker, view: View, pairs: PairSeeds) -> dict[str, Tensor]:
    """Returns the columns "dst_history" and "pair_history", if the model reads them. A collective.

    The edges from a source to a destination are in the destination's list, so its owner is asked for both.
    """
    history = model.encoders[pairs.dst_type].encoding.history
    if history is None:
        return {}
    assert model.pairs is not None and pairs.times is not None
    of_destinations = OwnHistory(history, worker, view)
    sums = model.pairs.sums
    edge_set = worker.graph.edge_sets[model.pairs.edge_type]
    adjacency = worker.edges.held(edge_set, view)
    pair_times = pairs.times.minimum(pairs.dst_times)  # they differ only where one end is new

    def serve(question: list[Tensor]) -> list[list[Tensor]]:
        dst, src, dst_times, times = question
        reply = [of_destinations.read(dst.long(), dst_times)]
        if sums:
            reply.append(read_pair_history(sums, adjacency, edge_set.delay, src, dst.long(), times))
        return [reply]

    book = worker.books[pairs.dst_type]
    question = book.to_owners(pairs.dst_nodes)
    question.columns.extend([pairs.nodes, pairs.dst_times, pair_times])
    (reply,) = book.exchange.request([question], serve)
    if not sums:
        return {"dst_history": reply[0]}
    directions = [reply[1]]
    if pairs.dst_type == pairs.node_type:
        directions.append(read_pair_history(sums, adjacency, edge_set.delay, pairs.dst_nodes, pairs.nodes, pair_times))
    return {"dst_history": reply[0], "pair_history": torch.cat(directions, 1)}
