"""What a job asks its workers to search. It imports no torch, so that a driver starts quickly."""

import importlib.util
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from partitioning.formats.embeddings import Embeddings
from partitioning.formats.graph import Graph
from partitioning.formats.id_hashes import hash_ids
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.types import NodeType
from partitioning.io import Folder, InputError, log
from pipeline.config.sizing import allowed_memory, describe_allowed, room

# Either takes a GPU about as long as starting Ray and further workers would.
_SCORES_PER_GPU = 5e11
_BYTES_PER_GPU = 8e9
_BYTES_PER_RESULT = 160  # its score, rank, reason and ids, in the search and in the table that is written


@dataclass(frozen=True, kw_only=True)
class SearchSpec:
    """Asks for each source's best `k` candidates: along a relation, or else the nearest of its own type.

    Attributes:
        sources: The embeddings of the nodes that get results.
        candidates: The embeddings of the nodes that may be results.
        k: The number of results for each source.
        out: Where the results are written.
        relation: The relation whose new edges are searched for, if any.
        graph: Has that relation's known edges.
        model: The folder and the manifest of the model whose `ranking` orders the results. Without it, the cosine does.
        include_linked: Whether a source may get what it is linked to. None leaves that to whether pairs recur.
        stock: The id hashes of the candidates, if not all may be results.
        only: The id hashes of the sources, if not all are wanted.
        unknown: The ids of further sources, which have no embedding.
        approximate: Whether to search a faiss index, and not all candidates.
    """

    sources: Embeddings
    candidates: Embeddings
    k: int
    out: Folder
    relation: str | None = None
    graph: Graph | None = None
    model: tuple[Folder, ModelManifest] | None = None
    include_linked: bool | None = None
    stock: np.ndarray | None = None
    only: np.ndarray | None = None
    unknown: pa.Array | None = None
    approximate: bool = False

    def __post_init__(self) -> None:
        check_approximate(self.approximate)

    @property
    def num_sources(self) -> int:
        """The most nodes that get results."""
        if self.only is None:
            return self.sources.num_nodes
        return min(len(self.only), self.sources.num_nodes)

    def useful_gpus(self, _memory: float) -> int:
        """Returns the most GPUs that make this search faster."""
        num_scores = self.sources.num_nodes * self.candidates.num_nodes
        num_bytes = 4 * self.candidates.manifest.dim * (self.sources.num_nodes + self.candidates.num_nodes)
        return max(math.ceil(num_scores / _SCORES_PER_GPU), math.ceil(num_bytes / _BYTES_PER_GPU), 1)

    @classmethod
    def along(cls, graph: Graph, embeddings: Embeddings, relation: str | None, **fields: Any) -> Self:
        """Returns the search for new edges of a relation: the one named, or else the one that the model learnt."""
        trained_relation = embeddings.manifest.relation
        if trained_relation not in graph.manifest.relations:
            trained_relation = None
        edge_set = graph.predicted(relation or trained_relation)
        if graph.typed != bool(embeddings.manifest.types):
            raise InputError(f"Only one of {graph.folder} and {embeddings.folder} has types. Embed that graph.")
        src_type, _, dst_type = edge_set.type
        needed_by = f"The relation {edge_set.relation}"
        sources = embeddings.of_type(src_type, needed_by)
        candidates = embeddings.of_type(dst_type, needed_by)

        problem = why_not_comparable(edge_set.relation, (src_type, dst_type), embeddings.manifest.shared_space)
        if problem and not relation:
            raise InputError(problem)
        if problem:  # the user has named this relation, and may know better
            log.warning("%s", problem)
        return cls(sources=sources, candidates=candidates, relation=edge_set.relation, graph=graph, **fields)

    def ranked_by(self, folder: Folder, model: ModelManifest) -> Self:
        """Returns the search with a model's ranking, if it has one for the relation."""
        if model.fingerprint != self.sources.manifest.model:
            raise InputError(
                f"{self.sources.folder} was made by another model than {folder}, which can rank only the embeddings "
                "that it made. Give the model that made them, or embed again."
            )
        if model.ranking and model.relation == self.relation:
            return replace(self, model=(folder, model))
        log.warning(
            f"{folder} has no ranking network (pair head) for {self.relation}, so results are ordered by cosine "
            "similarity. For better recommendations, train a model with --objective link."
        )
        return self

    def in_stock(self, ids: list[str]) -> Self:
        """Returns the search among just some candidates. One that has no embedding is left out."""
        hashes = hash_ids(pa.array(ids, pa.string()))
        is_found = has_embeddings(self.candidates, hashes)
        what = f"the type {self.candidates.node_type}" if self.candidates.node_type else str(self.candidates.folder)
        if not is_found.any():
            raise InputError(f"--candidates: none of its ids is in {what}, such as {ids[0]!r}. Check its column 'id'.")
        if not is_found.all():
            log.warning(
                f"--candidates: {int((~is_found).sum()):,} of its {len(ids):,} ids have no embedding in {what}, such "
                f"as {ids[int(is_found.argmin())]!r}, and are left out. To recommend new nodes, list them with their "
                "features in a node table. A night with a past date also lacks the nodes whose first edge came after "
                "it."
            )
        return replace(self, stock=hashes[is_found])


def has_embeddings(embeddings: Embeddings, id_hashes: np.ndarray) -> np.ndarray:
    """Returns which of some ids have an embedding."""
    is_found = np.zeros(len(id_hashes), bool)
    for name in embeddings.files:
        is_found |= np.isin(id_hashes, hash_ids(embeddings.read(name, ["id"])["id"].combine_chunks()))
    return is_found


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


def check_results_fit(sources_per_file: int, k: int, num_candidates: int, memory_gb: float | None) -> None:
    """Refuses a search whose results for one file of sources would not fit in this machine's memory."""
    needed_bytes = sources_per_file * min(k, num_candidates) * _BYTES_PER_RESULT
    if needed_bytes > room(allowed_memory(memory_gb)):
        raise InputError(
            f"{k:,} results for each of the {sources_per_file:,} sources in one file need {needed_bytes / 1e9:,.1f} "
            f"GB, and {describe_allowed(memory_gb)}. Ask for fewer with --k (--top of `similar`, --recommend of "
            "`nightly`), or partition with more --parts and embed again."
        )
