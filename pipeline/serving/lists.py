"""A request's lists: the nearest nodes, and recommendations.

The nodes that are asked about are up to date, with the request's rows. What is listed is as in the stored graph: its
embeddings, its popularity, and what it co-occurs with.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from partitioning.construct.overlay import Overlay
from partitioning.formats.graph import TIME, Edges
from partitioning.formats.lookup import ResidentGraph
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.times import visible_before
from partitioning.formats.types import NodeType
from partitioning.io import Folder
from partitioning.tables.ids import as_json
from pipeline.inference.layer_tables import LayerTables
from pipeline.inference.subgraph import neighbour_lists
from pipeline.runtime.ragged import entries_of_rows
from pipeline.search.exact import exact_top_k
from pipeline.search.ranker import REASONS
from pipeline.search.recommender import Recommender
from pipeline.search.retrieval import Catalogue, Sources
from pipeline.stores import HOST, WHOLE_GRAPH, Adjacency, Cache
from pipeline.stores.cached_edges import load_both_directions

_USUAL_K = 10


@dataclass(frozen=True)
class ListSettings:
    """How to recommend. The fields are those of a `SearchSpec`."""

    relation: str
    model: tuple[Folder, ModelManifest] | None
    include_linked: bool | None = None
    stock: np.ndarray | None = None


def nearest_nodes(
    embeddings: Tensor, own_nodes: np.ndarray, table: Tensor, ids: pa.Array, absent: np.ndarray | None, k: int
) -> list[list[dict[str, Any]]]:
    """Returns for each embedding the nearest rows of a `table` with their `ids`, but for its own and the `absent`."""
    lists = []
    for embedding, own_node in zip(embeddings, own_nodes.tolist(), strict=True):
        cosines = (table @ embedding).nan_to_num_(-torch.inf)
        if own_node >= 0:
            cosines[own_node] = -torch.inf
        if absent is not None:
            cosines[absent] = -torch.inf
        best, nodes = cosines.topk(min(k, len(cosines)))
        found = zip(ids.take(nodes[best.isfinite()].numpy()), best.tolist(), strict=False)
        lists.append([{"id": as_json(node_id), "similarity": cosine} for node_id, cosine in found])
    return lists


class ServedLists:
    """Recommends as `sagepipe recommend` does, for sources whose edges a request may add to."""

    def __init__(
        self,
        settings: ListSettings,
        stored: ResidentGraph,
        tables: LayerTables,
        absent: dict[NodeType, np.ndarray],
        cache: Cache,
    ) -> None:
        graph = stored.graph
        self._edge_set = graph.predicted(settings.relation)
        self.source_type, _, dst_type = self._edge_set.type
        self._ids = stored.ids[dst_type]
        self._out_edges, _ = load_both_directions(graph, self._edge_set, WHOLE_GRAPH, cache)

        nodes = np.arange(len(self._ids))
        if settings.stock is not None:
            in_stock, is_found = stored.locate(dst_type, settings.stock)
            nodes = np.unique(in_stock[is_found])
        self._nodes = np.setdiff1d(nodes, absent.get(dst_type, nodes[:0]))
        vectors = tables.embeddings(dst_type)[self._nodes]

        def search(sources: Tensor, excluded_pairs: Tensor, count: int) -> Any:
            return exact_top_k(sources, vectors, excluded_pairs, count, HOST)

        catalogue = Catalogue(vectors, torch.from_numpy(self._nodes), search)
        self._recommender = Recommender(
            graph, settings.relation, tables.at, settings.model, settings.include_linked, cache
        )
        self._retriever = functools.lru_cache(4)(functools.partial(self._recommender.retriever, catalogue))
        self.top_k(Overlay(stored), np.zeros(1, np.int64), vectors[:1], tables.at, _USUAL_K)  # this compiles kernels

    def top_k(
        self, graph: Overlay, nodes: np.ndarray, embeddings: Tensor, time: float | None, k: int
    ) -> list[dict[str, Any]]:
        """Returns `cold_start` and the `items` of each of some nodes of `graph`, or of -1 for an unknown one."""
        lists: list[dict[str, Any]] = [{} for _ in nodes]
        for is_known in (True, False):
            places = np.flatnonzero((nodes >= 0) == is_known)
            if not len(places):
                continue
            distinct, list_of_source = np.unique(nodes[places], return_inverse=True)
            retriever = self._retriever(k).with_out_edges(self._edges_from(graph, distinct, time))
            sources = Sources(
                embeddings[places], torch.from_numpy(list_of_source), self._own_rows(graph, nodes[places])
            )
            top = self._recommender.top_k(retriever, sources, is_known)
            for row, place in enumerate(places):
                items = []
                for column in top.scores[row].isfinite().nonzero().flatten().tolist():
                    reason_node = int(top.reason_nodes[row, column])
                    items.append(
                        {
                            "id": as_json(self._ids[self._nodes[top.rows[row, column]]]),
                            "score": float(top.scores[row, column]),
                            "reason": REASONS[top.reasons[row, column]],
                            "reason_item": as_json(self._ids[reason_node]) if reason_node >= 0 else None,
                        }
                    )
                lists[place] = {"cold_start": bool(top.is_cold[row]), "items": items}
        return lists

    def _own_rows(self, graph: Overlay, nodes: np.ndarray) -> Tensor:
        """Returns each source's row in the catalogue, or -1."""
        rows = np.full(len(nodes), -1)
        if self.source_type == self._edge_set.dst.type:
            stored_nodes, is_stored = graph.numberings[self.source_type].to_stored(nodes)
            places = self._nodes.searchsorted(stored_nodes)
            rows[is_stored] = np.where(self._nodes.take(places, mode="clip") == stored_nodes, places, -1)
        return torch.from_numpy(rows)

    def _edges_from(self, graph: Overlay, nodes: np.ndarray, time: float | None) -> Adjacency:
        """Returns a list for each of some sorted sources: its edges before `time`, to stored nodes by their numbers."""
        edge_set = self._edge_set
        stored_nodes, is_stored = graph.numberings[self.source_type].to_stored(nodes[nodes >= 0])
        positions, degrees = entries_of_rows(self._out_edges.indptr, torch.from_numpy(stored_nodes))
        edata = {name: values[positions].numpy() for name, values in self._out_edges.edata.items()}
        sources = np.repeat(nodes[nodes >= 0][is_stored], degrees.numpy())
        stored = Edges(sources, self._out_edges.indices[positions].numpy(), edata)

        own = graph.own_edges[edge_set.type]
        own = own.where(np.isin(own.src, nodes))
        destinations, is_listed = graph.numberings[edge_set.dst.type].to_stored(own.dst)
        own = own.where(is_listed)
        edges = Edges.joined([stored, Edges(own.src, destinations, {name: own.edata[name] for name in edata})])
        if edge_set.timed and time is not None:
            edges = edges.where(edges.edata[TIME] < visible_before(time, edge_set.delay))
        if edge_set.repeats:
            order = edges.dst.argsort(kind="stable")
        else:
            _, order = np.unique(edges.dst << 32 | edges.src, return_index=True)
        return neighbour_lists(edges.where(order), nodes)
