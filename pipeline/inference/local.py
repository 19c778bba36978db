"""The source for a few nodes: this process reads just their neighbourhood, and needs no worker and no cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from partitioning.construct.overlay import Overlay
from partitioning.formats.graph import Graph
from partitioning.formats.lookup import GraphLookup
from partitioning.formats.types import NodeType
from pipeline.inference.id_files import SavedIdVectors
from pipeline.inference.predictor import Embed, Piece
from pipeline.inference.scratch import Scratch
from pipeline.inference.subgraph import Subgraph
from pipeline.nn.model import Model
from pipeline.stores import HOST, Seeds


@dataclass(frozen=True)
class LocalSource:
    """Embeds seeds layer by layer, over the subgraph that they depend on.

    Args:
        graph: A stored graph, rows in memory, or both. Its `find` gives the numbers of nodes.
        id_vectors: The learned id vectors of the model that is to be asked.
        scratch: Where the layers' tables live. By default they never leave memory.
        device: The device on which the layers compute.
    """

    graph: Overlay
    id_vectors: SavedIdVectors
    scratch: Scratch = field(default_factory=Scratch.in_memory)
    device: torch.device = HOST

    @classmethod
    def of_stored(
        cls, graph: Graph, id_vectors: SavedIdVectors, scratch: Scratch, device: torch.device = HOST
    ) -> "LocalSource":
        """Returns the source of a stored graph as it is, in which nodes keep their numbers."""
        return cls(Overlay(GraphLookup(graph, scratch.memory // 2)), id_vectors, scratch, device)

    def subgraph(self, model: Model, wanted: dict[NodeType, np.ndarray], time: float | None) -> Subgraph:
        """Reads all that the embeddings of some sorted nodes depend on, as of a time or else of the graph's end."""
        timeline = self.graph.schema.timeline
        if time is None and timeline:
            time = timeline.end
        return Subgraph.around(wanted, self.graph, model, self.id_vectors, self.scratch, time)

    def prepare(self, model: Model, ends: Sequence[Seeds], time: float | None) -> Embed:
        """Nothing is computed ahead, since each call reads only what its own seeds need."""

        def embed(lists: Sequence[Seeds]) -> Iterator[Piece]:
            for end_index, seeds in enumerate(lists):
                yield Piece(end_index, seeds, self._embed_seeds(model, seeds, time))

        return embed

    def _embed_seeds(self, model: Model, seeds: Seeds, time: float | None) -> Tensor:
        if len(seeds) and seeds.times is None:
            return self._embed_nodes(model, seeds, time)
        embeddings = torch.empty(len(seeds), model.layers.dim, device=self.device)
        if seeds.times is not None:
            for own_time in seeds.times.unique().tolist():
                rows = seeds.times == own_time
                embeddings[rows] = self._embed_nodes(model, seeds[rows], own_time)
        return embeddings

    def _embed_nodes(self, model: Model, seeds: Seeds, time: float | None) -> Tensor:
        nodes, places = np.unique(seeds.nodes.numpy(), return_inverse=True)
        subgraph = self.subgraph(model, {seeds.node_type: nodes}, time)
        return subgraph.embed(seeds.node_type, nodes, self.device)[places]
