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
    history = model.encoders[seeds.node_type].encoding.history
    if history is None:
        return seeds
    return replace(seeds, history=OwnHistory(history, worker, view).read(seeds.nodes, seeds.times))
