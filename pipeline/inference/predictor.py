"""The one way to ask a trained model: `Predictor(model, source).predict(query)`.

There are three sources. `ShardedSource` is a worker's part of a stored graph, for many nodes. `LocalSource` is for a
few, in one process: a stored graph, rows in memory, or such rows laid over such a graph. `ResidentSource` adds every
layer's stored outputs to that, for a server. A node gets the same answer from all.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pipeline.nn.model import Model
from pipeline.sampling.query import Query
from pipeline.stores import Seeds

_ALL_ROWS = slice(None)


class Piece(NamedTuple):
    """The embeddings of some consecutive rows of one list of seeds."""

    end_index: int  # which of the `ends`
    seeds: Seeds  # those rows with all their columns, on the host or on the device
    embeddings: Tensor  # [seeds, dim], on the device


Embed = Callable[[Sequence[Seeds]], Iterator[Piece]]
"""Embeds some lists of seeds. The pieces of each list come in order. It has at least one, though that may be empty."""


class Source(Protocol):
    """Where a predictor finds the graph."""

    def prepare(self, model: Model, ends: Sequence[Seeds], time: float | None) -> Embed:
        """Does the work that all rows of `ends` share, and returns a function that embeds any of those rows."""


@dataclass(frozen=True)
class Prediction:
    """The answer to some queries. Embeddings are computed when they are read, and are not kept.

    With a `ShardedSource`, the hidden layers are ready, and a read computes the last layer of its rows. So a large
    answer is never whole in memory. With a `LocalSource`, every read loads its subgraph and runs all layers again.

    With several workers, reading is a collective unless all ends are a worker's own nodes, sorted and without times.

    Attributes:
        ends: The lists of nodes of all the queries, in order. A query has one list, or two for the ends of edges.
    """

    ends: list[Seeds]
    _embed: Embed

    @torch.no_grad()
    def embeddings(self, rows: slice = _ALL_ROWS, end_index: int = 0) -> Tensor:
        """Returns the [rows, dim] embeddings of some rows of `ends[end_index]`, on the device."""
        seeds = self.ends[end_index][rows]
        embeddings = None
        filled = 0
        for piece in self._embed([seeds]):
            if embeddings is None and len(piece.seeds) == len(seeds):
                embeddings = piece.embeddings
            elif len(piece.seeds):
                if embeddings is None:
                    embeddings = piece.embeddings.new_empty(len(seeds), piece.embeddings.shape[1])
                embeddings[filled : filled + len(piece.seeds)] = piece.embeddings
            filled += len(piece.seeds)
        assert embeddings is not None
        return embeddings

    @torch.no_grad()
    def pieces(self) -> Iterator[Piece]:
        """Yields all embeddings, a bounded number at a time. A node that is in several ends is computed once."""
        yield from self._embed(self.ends)


@dataclass(frozen=True)
class Predictor:
    """A trained model over a graph. Its answers are deterministic.

    A node reads all its neighbours, except with timed edges or the LSTM aggregator, where it reads up to the fanout.
    """

    model: Model
    source: Source

    @torch.no_grad()
    def predict(self, *queries: Query) -> Prediction:
        """Answers a query, or several about the same time, which then share one pass over the graph.

        With several workers this is a collective, in which all give ends of the same types, even empty ones.

        Args:
            queries: What to embed, by the source's node numbers. Nodes may come in any order, and may repeat.
        """
        times = {query.time for query in queries}
        assert len(times) == 1, f"Queries that share a pass over the graph must have one time, not {times}."
        time = queries[0].time
        if any(query.exclude for query in queries):
            raise ValueError("Inference cannot leave out an edge for each row. Give the rows times instead.")
        ends = [end for query in queries for end in query.ends]
        return Prediction(ends, self.source.prepare(self.model, ends, time))
