"""The store for a graph that is too large for one machine.

Each hop after the first takes one request to the owners. All of a batch's features take one more request, or two if
they are sparse.

Shapes: N bags, one for each destination node; K the fanout; R remote edges, whose source another worker owns; P pairs
of a bag and another worker that owns some of its sources.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from partitioning.formats.types import EdgeType, NodeType
from pipeline.runtime.block import Block
from pipeline.runtime.exchange import Addressed, Exchange
from pipeline.runtime.process_group import ProcessGroup
from pipeline.runtime.sparse import Rows, SparseTable
from pipeline.runtime.times import When
from pipeline.stores.book import PartitionBook
from pipeline.stores.features import Bags, FeatureTable, SparseFeatureTable
from pipeline.stores.seeds import Seeds
from pipeline.stores.store import Store

Reply = Literal["auto", "rows", "sums"]


class _RemoteSums(NamedTuple):
    """The pairs for which the owner sends one partial sum, in place of the rows that go into it."""

    bags: Tensor  # [pairs] the bag that each partial sum is added to
    owners: Tensor  # [pairs] the worker that computes it
    sizes: Tensor  # [pairs] its number of edges
    edges: tuple[Tensor, Tensor]  # the bag and the slot of each of those edges, pair after pair


@dataclass
class PartitionedStore(Store):
    """Each worker holds only the nodes that it owns, and asks the other owners about the rest, as in DistDGL.

    Attributes:
        reply: Whether an owner sends its sources' "rows", or their partial "sums". "auto" takes whichever is fewer
            bytes, for each pair.
        feature_exchange: Has connections of its own, so that one thread can fetch features while another samples.
    """

    partitioned = True
    reply: Reply = "auto"
    feature_exchange: Exchange = field(default_factory=lambda: Exchange(ProcessGroup("features")))

    def assign(self, seeds: Seeds, positions: Tensor, batch_sizes: Tensor) -> Tensor:
        """Leaves each seed with its owner. With a good partition, most of its neighbours are local too."""
        return self.books[seeds.node_type].owners(seeds.nodes)

    def sample(
        self,
        edge_type: EdgeType,
        nodes: Tensor,
        fanout: int,
        key: Tensor,
        nodes_are_seeds: bool = False,
        when: When | None = None,
    ) -> Block:
        sampler = self.samplers[edge_type]
        if nodes_are_seeds:  # this worker owns its seeds
            return sampler(nodes, fanout, key, when).to(self.device)

        _, _, dst_type = edge_type
        book = self.books[dst_type]
        question = book.to_owners(nodes)
        if when:
            question.columns.append(when.times)
            if when.keys is not None:
                question.columns.append(when.keys)
        attribute_names: list[str] = []  # the same on all workers, so each learns them from the block that it serves

        def serve(columns: list[Tensor]) -> list[list[Tensor]]:
            wanted_when = None
            if when:
                keys = None if when.keys is None else columns[2]
                wanted_when = When(columns[1], keys, when.recent)
            block = sampler(columns[0].long(), fanout, key, wanted_when).to(self.device)
            attribute_names.extend(block.edata)
            return [[block.index.int(), block.counts.int(), *block.edata.values()]]

        (reply,) = book.exchange.request([question], serve, topic=(edge_type, fanout))
        index, counts, *attributes = reply
        return Block(index.long(), counts.long(), dict(zip(attribute_names, attributes, strict=True)))

    def read(self, node_type: NodeType, nodes: Tensor, bags: Bags | None) -> tuple[Rows, Rows | None]:
        table = self.features[node_type]
        if isinstance(table, SparseFeatureTable):
            return self._read_sparse(node_type, table.rows, nodes, bags)
        if bags is not None:
            return self._read_dense(node_type, table, nodes, bags)
        no_bags = Bags(nodes.new_zeros(0, 1), torch.zeros(0, 1, device=self.device))
        features, _ = self._read_dense(node_type, table, nodes, no_bags)
        return features, None

    def _read_dense(self, node_type: NodeType, table: FeatureTable, nodes: Tensor, bags: Bags) -> tuple[Tensor, Tensor]:
        """Adds up each bag from three parts: local rows, fetched rows, and partial sums that their owners computed."""
        book = self.feature_book(node_type)
        sources, coefficients = bags
        owners = book.owners(sources)
        is_remote = (coefficients != 0) & (owners != book.group.rank)
        remote_sums = self._choose_remote_sums(table, sources, owners, is_remote, book.group.size)
        is_fetched = is_remote.index_put(remote_sums.edges, is_remote.new_zeros(()))
        # A row is fetched once, however many nodes and bags need it.
        wanted_nodes, fetched_row_of = torch.cat([nodes, sources[is_fetched]]).unique(return_inverse=True)

        def serve(
            row_question: list[Tensor], sum_question: list[Tensor], sum_edges: list[Tensor]
        ) -> list[list[Tensor]]:
            own_rows = (row_question[0] - book.own_span.start).to(table.rows.device)
            rows = table.rows.index_select(0, own_rows).to(self.device)
            (sizes,) = sum_question
            edge_sources, edge_coefficients = sum_edges
            asked_bags = _pad_to_bags(sizes, edge_sources, edge_coefficients, fanout=sources.shape[1])
            return [[rows], [_sum_own_rows(book, table, asked_bags)], []]

        summed = remote_sums.edges
        questions = [
            book.to_owners(wanted_nodes),
            Addressed(remote_sums.owners, [remote_sums.sizes.int()]),
            Addressed(owners[summed], [sources[summed].int(), coefficients[summed]]),
        ]
        (fetched_rows,), (partial_sums,), _ = self.feature_exchange.request(questions, serve, topic=node_type)

        features = fetched_rows.index_select(0, fetched_row_of[: len(nodes)]).float()
        if not len(sources):
            return features, features.new_zeros(0, features.shape[1])
        sums = _sum_own_rows(book, table, Bags(sources, coefficients * ~is_remote))
        if len(fetched_rows):
            fetched_index = torch.zeros_like(sources).masked_scatter_(is_fetched, fetched_row_of[len(nodes) :])
            sums += FeatureTable(fetched_rows, self.device).sum(fetched_index, coefficients * is_fetched)
        return features, sums.index_add_(0, remote_sums.bags, partial_sums)

    def _choose_remote_sums(
        self, table: FeatureTable, sources: Tensor, owners: Tensor, is_remote: Tensor, num_workers: int
    ) -> _RemoteSums:
        """Groups the remote edges into pairs, and picks the pairs to ask for as sums. All tensors are [N, K]."""
        bag, slot = is_remote.nonzero().unbind(1)
        pair_ids, order = (bag * num_workers + owners[bag, slot]).sort(stable=True)
        bag = bag[order]
        slot = slot[order]
        pair_ids, pair_of_edge, pair_sizes = pair_ids.unique_consecutive(return_inverse=True, return_counts=True)

        if self.reply == "auto":
            pair_is_summed = _is_smaller_as_sum(table, sources[bag, slot], pair_of_edge, pair_sizes)
        else:
            pair_is_summed = torch.full_like(pair_sizes, self.reply == "sums", dtype=torch.bool)
        edge_is_summed = pair_is_summed[pair_of_edge]
        pair_ids = pair_ids[pair_is_summed]
        return _RemoteSums(
            bags=pair_ids // num_workers,
            owners=pair_ids % num_workers,
            sizes=pair_sizes[pair_is_summed],
            edges=(bag[edge_is_summed], slot[edge_is_summed]),
        )

    def _read_sparse(
        self, node_type: NodeType, own: SparseTable, nodes: Tensor, bags: Bags | None
    ) -> tuple[Rows, Rows | None]:
        """Fetches each needed row once, into a small sparse table, and reads from that."""
        sources, coefficients = bags or Bags.of_one(nodes[:0])
        is_edge = coefficients != 0
        wanted_nodes, fetched_row_of = torch.cat([nodes, sources[is_edge]]).unique(return_inverse=True)
        fetched = SparseFeatureTable(self._fetch_sparse_rows(node_type, own, wanted_nodes), self.device)
        fetched_bags = None
        if bags is not None:
            fetched_index = torch.zeros_like(sources).masked_scatter_(is_edge, fetched_row_of[len(nodes) :])
            fetched_bags = Bags(fetched_index, coefficients)
        return fetched.read(fetched_row_of[: len(nodes)], fetched_bags)

    def _fetch_sparse_rows(self, node_type: NodeType, own: SparseTable, nodes: Tensor) -> SparseTable:
        """Returns the rows of `nodes`. One request finds where each row's values are, and a second fetches those."""
        book = self.feature_book(node_type)

        def serve_extents(question: list[Tensor]) -> list[list[Tensor]]:
            rows = (question[0] - book.own_span.start).to(own.device)
            starts = own.indptr[rows]
            lengths = own.indptr[rows + 1] - starts
            return [[starts.to(self.device), lengths.to(self.device)]]

        def serve_values(question: list[Tensor]) -> list[list[Tensor]]:
            entries = question[0].to(own.device)
            return [[own.columns[entries].to(self.device), own.values[entries].to(self.device)]]

        (reply,) = self.feature_exchange.request([book.to_owners(nodes)], serve_extents, topic=(node_type, "extents"))
        remote_starts, lengths = reply
        row_of_entry = torch.repeat_interleave(lengths)
        local_starts = lengths.cumsum(0) - lengths
        local_entries = torch.arange(len(row_of_entry), device=self.device)
        remote_entries = (remote_starts - local_starts)[row_of_entry] + local_entries

        question = Addressed(book.owners(nodes)[row_of_entry], [remote_entries])
        (reply,) = self.feature_exchange.request([question], serve_values, topic=(node_type, "values"))
        columns, values = reply
        lengths = F.pad(lengths, (0, 1))  # an empty row, so that padding has one to point at
        return SparseTable.of_lengths(lengths, columns, values, own.background.to(self.device))


def _is_smaller_as_sum(table: FeatureTable, sources: Tensor, pair_of_edge: Tensor, pair_sizes: Tensor) -> Tensor:
    """Returns [P] booleans: whether a pair takes fewer bytes as one partial sum than as rows.

    Args:
        table: The features, which may be in float16. A sum is always in float32.
        sources: [R] the source of each remote edge.
        pair_of_edge: [R] the pair that it belongs to.
        pair_sizes: [P] the number of edges in each pair.
    """
    width = table.rows.shape[1]
    bytes_per_row = table.rows.element_size() * width + 4  # with the node's number in the question
    _, source_of_edge, edges_per_source = sources.unique(return_inverse=True, return_counts=True)
    bytes_per_edge = bytes_per_row // edges_per_source[source_of_edge]  # the edges that need a row share its cost
    bytes_as_rows = torch.zeros_like(pair_sizes).index_add_(0, pair_of_edge, bytes_per_edge)
    bytes_as_sum = 4 * width + 4 + 8 * pair_sizes  # with its size, and each edge's source and coefficient
    return bytes_as_rows > bytes_as_sum


def _pad_to_bags(sizes: Tensor, sources: Tensor, coefficients: Tensor, fanout: int) -> Bags:
    """Turns a list of edges, of which bag i has the next `sizes[i]`, into padded bags."""
    is_edge = torch.arange(fanout, device=sizes.device) < sizes[:, None]
    padded_sources = sources.new_zeros(is_edge.shape).masked_scatter_(is_edge, sources)
    padded_coefficients = coefficients.new_zeros(is_edge.shape).masked_scatter_(is_edge, coefficients)
    return Bags(padded_sources, padded_coefficients)


def _sum_own_rows(book: PartitionBook, table: FeatureTable, bags: Bags) -> Tensor:
    """Sums this worker's own rows. Where a bag has another worker's node, its coefficient must be zero."""
    span = book.own_span
    if not span:
        return bags.coefficients.new_zeros(len(bags.nodes), table.rows.shape[1])
    rows = (bags.nodes.long() - span.start).clamp_(0, len(span) - 1)
    return table.sum(rows, bags.coefficients)
