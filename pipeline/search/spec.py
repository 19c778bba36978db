"""What a job asks its workers to search. It imports no torch, so that a driver starts quickly."""

import importlib.util
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from partitioning.formats.embeddings import Embeddings
from partitioning.formats.graph import Graph
from partitioning.formats.types import NodeType
from partitioning.io import Folder, InputError, log

# Either takes a GPU about as long as starting Ray and further workers would.
_SCORES_PER_GPU, _BYTES_PER_GPU = 5e11, 8e9


@dataclass(frozen=True, kw_only=True)
class SearchSpec:
    """For each of `sources`, the `k` `candidates` whose embeddings have the largest dot product with its own."""

    sources: Embeddings
    candidates: Embeddings
    k: int
    out: Folder
    relation: str | None = None
    linked_in: Graph | None = None  # the pairs that its `relation` links are left out
    only: np.ndarray | None = None  # the id hashes of the sources, if not all are wanted
    approximate: bool = False

    def __post_init__(self) -> None:
        check_approximate(self.approximate)

    def useful_gpus(self, _memory: float) -> int:
        """Returns the most GPUs that make this search faster."""
        scores = self.sources.num_nodes * self.candidates.num_nodes
        size = 4 * self.candidates.manifest.dim * (self.sources.num_nodes + self.candidates.num_nodes)
        return max(math.ceil(scores / _SCORES_PER_GPU), math.ceil(size / _BYTES_PER_GPU), 1)

    @classmethod
    def along(cls, graph: Graph, embeddings: Embeddings, relation: str | None, **fields: Any) -> Self:
        """Returns the search for new edges of a relation: the one named, or else the one that the model learnt."""
        learnt = embeddings.manifest.relation
        edge_set = graph.predicted(relation or (learnt if learnt in graph.manifest.relations else None))
        if graph.typed != bool(embeddings.manifest.types):
            raise InputError(f"Only one of {graph.folder} and {embeddings.folder} has types. Embed that graph.")
        src, _, dst = edge_set.type
        sources, candidates = (embeddings.of_type(name, f"The relation {edge_set.relation}") for name in (src, dst))
        untrained = why_not_comparable(edge_set.relation, (src, dst), embeddings.manifest.shared_space)
        if untrained and not relation:
            raise InputError(untrained)
        if untrained:
            log.warning("%s", untrained)
        return cls(sources=sources, candidates=candidates, relation=edge_set.relation, linked_in=graph, **fields)


def why_not_comparable(
    relation: str, ends: tuple[NodeType, NodeType], shared_space: Collection[NodeType]
) -> str | None:
    """Says why the cosines between a relation's two ends would mean nothing, if that is so."""
    src, dst = ends
    if src == dst or {src, dst} == set(shared_space):
        return None
    return (
        f"The model never learnt to compare {src} with {dst}, so it cannot rank them well. Train it with --objective "
        f"link --relation {relation}."
    )


def check_approximate(approximate: bool) -> None:
    if approximate and not importlib.util.find_spec("faiss"):
        raise InputError("--approximate needs faiss: pip install faiss-cpu, or sagepipe's extra 'approximate'.")
