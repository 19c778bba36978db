"""The first half of recommending: a few hundred candidates for each source, and all that is known of those pairs.

They are its nearest embeddings, its own history, what co-occurs with that, and what is popular.

Shapes: N the rows of the catalogue, D the embeddings' width, B sources, C candidates, H the half-lives.
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from partitioning.io import track
from pipeline import kernels
from pipeline.kernels.plain_products import ProductEntries
from pipeline.runtime.ragged import Ragged
from pipeline.search.exact import TopK
from pipeline.search.interactions import HALF_LIVES, MOST_PARTNERS, Interactions, Pairs, chunks_by_edges
from pipeline.stores import HOST, Adjacency

_NEAREST = 64  # this and the next three are for each source, or k if that is more
_COOCCURRING = 64
_POPULAR = 32  # of each half-life
_FROM_HISTORY = 200
_SOURCES_AT_ONCE = 512
_VALUES_AT_ONCE = 1 << 25
_SOURCES_PER_SEARCH = 1 << 14  # for which the catalogue goes to the device once
_GATHERED_VALUES = 1 << 19  # at once, so that they stay in the CPU's cache

Search = Callable[[Tensor, Tensor, int], TopK]
"""From embeddings [B, D], the (source, row) pairs to leave out, and a number: each source's nearest rows."""


@dataclass(frozen=True)
class Catalogue:
    """The destinations that may be recommended."""

    vectors: Tensor  # [N, D]
    nodes: Tensor  # [N]: each row's node in the graph, or -1
    search: Search


@dataclass(frozen=True)
class Sources:
    """Those who get recommendations."""

    vectors: Tensor  # [B, D], with zeros for one that has no embedding
    nodes: Tensor  # [B]: in the graph, or -1
    own_rows: Tensor  # [B]: in the catalogue, or -1. Nobody is recommended to themselves.

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, rows: slice) -> "Sources":
        return Sources(self.vectors[rows], self.nodes[rows], self.own_rows[rows])


@dataclass(frozen=True)
class Candidates:
    """Each source's candidates, as [B, C] with padding."""

    rows: Tensor  # in the catalogue
    is_valid: Tensor  # false for padding
    cosines: Tensor
    two_hop: ProductEntries  # the sum of the candidate's likenesses to what the source has had
    history: Tensor  # [B, C, H + 2]: the `counts` and `ages` of `Pairs`, or zeros
    popularity: Tensor  # [B, C, H]: the candidate's share of all edges, times the number of destinations that have any
    repeat_rates: Tensor  # the share of the candidate's edges that are repeats
    activity: Tensor  # [B, H + 1]: the source's own counts, and its number of partners

    @property
    def is_linked(self) -> Tensor:
        return self.history[:, :, len(HALF_LIVES) - 1] > 0

    @property
    def is_new(self) -> Tensor:
        """Whether the candidate has no edge at all."""
        return self.popularity[:, :, -1] == 0

    def only(self, is_kept: Tensor) -> "Candidates":
        return replace(self, is_valid=self.is_valid & is_kept)


class Retriever:
    """Finds candidates. All but the search for the nearest runs on the host.

    Args:
        catalogue: What may be recommended.
        interactions: The relation's known edges.
        k: The number of recommendations that each source is to get.
        include_linked: Whether a source's own history is among its candidates.
        cosine_only: Leaves out co-occurrence, for a ranking that does not read it.
    """

    def __init__(
        self, catalogue: Catalogue, interactions: Interactions, k: int, include_linked: bool, cosine_only: bool = False
    ) -> None:
        self._catalogue = catalogue
        self.interactions = interactions
        self.k = min(k, len(catalogue.nodes))
        self._include_linked = include_linked
        self._cosine_only = cosine_only
        self._cooccurrence = None if cosine_only else interactions.cooccurrence
        # The node -1 lands in one extra entry at the end, which is then reset.
        self._row_of_node = torch.full((interactions.in_edges.num_nodes + 1,), -1)
        self._row_of_node[catalogue.nodes] = torch.arange(len(catalogue.nodes))
        self._row_of_node[-1] = -1
        self._is_stocked = self._row_of_node[:-1] >= 0

        counts = interactions.of_destinations["counts"]
        is_in_graph = (catalogue.nodes >= 0)[:, None]
        shares = counts / counts.double().sum(0).clamp(min=1e-30).float() * (counts[:, -1] > 0).sum()
        self._popularity = shares[catalogue.nodes] * is_in_graph
        repeat_rates = interactions.of_destinations["repeats"] / (counts[:, -1] + 1)
        self._repeat_rates = repeat_rates[catalogue.nodes] * is_in_graph[:, 0]
        count = min(max(self.k, _POPULAR), len(self._popularity))
        self._popular_rows = self._popularity.argsort(dim=0, descending=True, stable=True)[:count].unique()

    def with_out_edges(self, out_edges: Adjacency) -> "Retriever":
        """Returns a retriever for sources that are numbered as the lists of `out_edges`, which are their history."""
        other = copy.copy(self)
        other.interactions = copy.copy(self.interactions)
        other.interactions.out_edges = out_edges
        return other

    def __call__(self, sources: Sources) -> Iterator[tuple[slice, Candidates]]:
        """Yields the candidates of some of the sources at a time."""
        widest = 2 * max(self.k, _FROM_HISTORY) + 2 * max(self.k, _NEAREST) + len(self._popular_rows)
        at_once = min(max(_VALUES_AT_ONCE // (32 * widest), 1), _SOURCES_AT_ONCE)
        degrees = self.interactions.source_degrees(sources.nodes)
        chunks = list(chunks_by_edges(degrees, _SOURCES_PER_SEARCH))
        for outer in track(chunks, "rank", len(chunks)):
            searched = sources[outer]
            nearest = self._nearest(searched)
            for inner in chunks_by_edges(degrees[outer], at_once):
                rows = slice(outer.start + inner.start, outer.start + inner.stop)
                yield rows, self._candidates(searched[inner], nearest[inner])

    def excluded_pairs(self, sources: Sources) -> Tensor:
        """Returns the (source, row) pairs that the search for the nearest leaves out, sorted by source."""
        pairs = torch.stack([torch.arange(len(sources)), sources.own_rows], 1)
        if not (self._include_linked and self._cosine_only):  # or else the history brings those, and adds to the rest
            partners = self.interactions.of_sources(sources.nodes).partners
            pairs = torch.cat([pairs, torch.stack([partners.rows(), self._row_of_node[partners.indices]], 1)])
        pairs = pairs[pairs[:, 1] >= 0]
        return pairs[pairs[:, 0].argsort(stable=True)]

    def _nearest(self, sources: Sources) -> Tensor:
        count = self.k if self._cosine_only else max(self.k, _NEAREST)
        found = self._catalogue.search(sources.vectors, self.excluded_pairs(sources), count)
        return found.candidates.where(found.scores.isfinite(), -1)

    def _candidates(self, sources: Sources, nearest: Tensor) -> Candidates:
        pairs = self.interactions.of_sources(sources.nodes)
        partners = pairs.partners
        recent = partners.largest(MOST_PARTNERS)
        recent = replace(recent, values=recent.values.sqrt())  # ten orders of one item are not ten items
        products = kernels.on(HOST)

        lists = [nearest, self._popular_rows.expand(len(sources), -1)]
        if self._cooccurrence is not None:
            count = max(self.k, _COOCCURRING)
            _, nodes = products.top_of_product(recent, self._cooccurrence, partners, self._is_stocked, count)
            lists.append(self._row_of_node[nodes])
        if self._include_linked:
            in_stock = partners.where(self._is_stocked[partners.indices])
            lists.append(self._row_of_node[in_stock.largest(max(self.k, _FROM_HISTORY)).padded()])
        rows = _distinct(torch.cat(lists, 1))
        is_valid = (rows >= 0) & (rows != sources.own_rows[:, None])
        rows = rows.clamp(min=0)

        nodes = self._catalogue.nodes[rows]
        two_hop = ProductEntries(torch.zeros(rows.shape), torch.zeros(rows.shape), torch.full_like(rows, -1))
        if self._cooccurrence is not None:
            num_nodes = len(self._is_stocked)  # which stands for any candidate that the graph lacks
            columns = nodes.where(nodes >= 0, num_nodes)
            two_hop = products.product_at(recent, self._cooccurrence, columns, num_nodes + 1)
        own_counts = torch.zeros(len(sources), len(HALF_LIVES)).index_add_(0, partners.rows(), pairs.counts)
        candidates = Candidates(
            rows=rows,
            is_valid=is_valid,
            cosines=self._cosines(sources.vectors, rows),
            two_hop=two_hop,
            history=_history_of(pairs, nodes),
            popularity=self._popularity[rows],
            repeat_rates=self._repeat_rates[rows],
            activity=torch.cat([own_counts, partners.counts()[:, None]], 1),
        )
        candidates = candidates.only(candidates.cosines.isfinite())
        return candidates if self._include_linked else candidates.only(~candidates.is_linked)

    def _cosines(self, vectors: Tensor, rows: Tensor) -> Tensor:
        step = math.ceil(_GATHERED_VALUES / (rows.shape[1] * vectors.shape[1]))
        parts = []
        for some_vectors, some_rows in zip(vectors.split(step), rows.split(step), strict=True):
            parts.append(F.embedding(some_rows, self._catalogue.vectors).mul_(some_vectors[:, None]).sum(2))
        return torch.cat(parts)


def _distinct(rows: Tensor) -> Tensor:
    """Returns each source's distinct rows, the lowest first, with as little padding of -1 as will do."""
    ordered = rows.sort().values
    is_first = ordered >= 0
    is_first[:, 1:] &= ordered[:, 1:] != ordered[:, :-1]
    found = ordered[is_first]
    return Ragged.from_counts(is_first.sum(1), found, found).padded()


def _history_of(pairs: Pairs, nodes: Tensor) -> Tensor:
    """Returns [B, C, H + 2]: the counts and ages of each source's edges to some nodes, or zeros."""
    keys = F.pad(pairs.partners.keys(), (0, 1), value=2**62)
    wanted = (torch.arange(len(nodes))[:, None] << 32) | nodes
    places = torch.searchsorted(keys, wanted)
    table = F.pad(torch.cat([pairs.counts, pairs.ages], 1), (0, 0, 0, 1))
    return F.embedding(places.where(keys[places] == wanted, len(keys) - 1), table)
