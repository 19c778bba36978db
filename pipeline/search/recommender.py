"""Recommends along a relation of a stored graph: it retrieves, ranks, and gives the reasons."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F

from partitioning.formats.graph import Graph
from partitioning.formats.layout import PAIR_HEAD
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.times import visible_before
from partitioning.io import Folder
from pipeline.search.interactions import Interactions
from pipeline.search.pair_head import PairHead
from pipeline.search.ranker import COSINE, REASONS, Ranker, TopList, default_ranking, pairs_recur
from pipeline.search.retrieval import Catalogue, Retriever, Sources
from pipeline.stores import WHOLE_GRAPH, Cache


class Recommender:
    """Knows the edges of all splits, up to the time that the embeddings are as of.

    Args:
        graph: Has the known edges.
        relation: Along which it recommends.
        at: The time of the embeddings.
        model: As in `SearchSpec`, as is `include_linked`.
        cache: This machine's cache.

    Attributes:
        include_linked: Whether a source may get what it is linked to.
        rule: What orders the results.
    """

    def __init__(
        self,
        graph: Graph,
        relation: str | None,
        at: float | None,
        model: tuple[Folder, ModelManifest] | None,
        include_linked: bool | None,
        cache: Cache,
    ) -> None:
        edge_set = graph.predicted(relation)
        view = WHOLE_GRAPH
        if at is not None and edge_set.timed:
            view = replace(view, before=visible_before(at, edge_set.delay))

        ranking = None
        head = None
        if model:
            folder, manifest = model
            ranking = manifest.ranking
            if PAIR_HEAD in manifest.contents:
                head = PairHead.from_bytes(manifest.inventory(folder).read(PAIR_HEAD))
        self._interactions = Interactions(graph, edge_set, view, cache, ranking.span if ranking else None)
        ranking = ranking or default_ranking(self._interactions)
        self._ranker = Ranker(ranking, head, edge_set.timed, places_new=graph.describes_without(edge_set))
        self._has_model = model is not None
        # Without times, the embeddings know the links by heart, and the cosine alone would list little else.
        self.include_linked = pairs_recur(ranking) and (self._has_model or edge_set.timed)
        if include_linked is not None:
            self.include_linked = include_linked
        self.rule = self._ranker.rule(self.include_linked)

    def retriever(self, catalogue: Catalogue, k: int) -> Retriever:
        """Returns what finds the candidates for lists of `k`."""
        return Retriever(catalogue, self._interactions, k, self.include_linked, self.rule == COSINE)

    def top_k(self, retriever: Retriever, sources: Sources, is_embedded: bool) -> TopList:
        """Returns the results of some sources, all or none of which have an embedding."""
        is_cold = torch.full((len(sources),), not is_embedded)
        if self._has_model:  # its ranking was chosen on sources with edges
            is_cold |= retriever.interactions.source_degrees(sources.nodes) == 0
        parts = []
        for rows, candidates in retriever(sources):
            top = self._ranker.top_k(candidates, retriever.k, self.include_linked, is_cold[rows])
            padding = (0, retriever.k - top.rows.shape[1])
            parts.append(
                top._replace(
                    rows=F.pad(top.rows, padding),
                    scores=F.pad(top.scores, padding, value=-math.inf),
                    reasons=F.pad(top.reasons, padding),
                    reason_nodes=F.pad(top.reason_nodes, padding),
                )
            )
        return TopList(*map(torch.cat, zip(*parts, strict=True)))

    def reason_columns(self, top: TopList) -> dict[str, Any]:
        """Returns the columns that say why, with a row for each result."""
        is_result = top.scores.isfinite()
        nodes = top.reason_nodes[is_result].numpy()
        distinct_nodes = np.unique(nodes[nodes >= 0])
        ids = self._interactions.edge_set.dst.take(distinct_nodes, "id")
        return {
            "reason": pa.array(REASONS).take(top.reasons[is_result].numpy()),
            "reason_item": ids.take(pa.array(np.searchsorted(distinct_nodes, nodes), mask=nodes < 0)),
            "cold_start": top.is_cold[:, None].expand_as(is_result)[is_result].numpy(),
        }
