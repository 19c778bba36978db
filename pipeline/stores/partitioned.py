"""The store for a graph that is too large for one machine.

Each hop after the first takes one request to the owners, and all of a batch's features take one more, or two if
they are sparse.

Shapes: N destination nodes, K the fanout, P pairs of a destination node and another worker that owns some of its
sources.
"""

from dataclasses import dataclass, field
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from partitioning.formats.types import EdgeType, NodeType
from pipeline.runtime.block import Block
from pipeline.runtime.exchange import Addressed, Exchange
from pipeline.runtime.process_group import ProcessGroup
from pipeline.runtime.sparse import Rows, SparseTable
from pipeline.runtime.times import When
from pipeline.stores import Seeds, Store
from pipeline.stores.book import PartitionBook
from pipeline.stores.features import Bags, FeatureTable, SparseFeatureTable

Reply = Literal["auto", "rows", "sums"]


@dataclass
class PartitionedStore(Store):
    """Each worker holds only the nodes that it owns, and asks the other owners about the rest, as in DistDGL."""

    partitioned = True
    reply: Reply = "auto"  # how the owners send their part of a bag; auto takes the smaller for each pair
    feature_exchange: Exchange = field(default_factory=lambda: Exchange(ProcessGroup("features")))

    def assign(self, seeds: Seeds, places: Tensor, batch_sizes: Tensor) -> Tensor:
        """Leaves each seed with its owner. With a good partition, most of its neighbours are local too."""
        return self.books[seeds.node_type].owners(seeds.nodes)

    def sample(
        self,
        edge_type: EdgeType,
        nodes: Tensor,
        fanout: int,
        key: Tensor,
        assigned: bool = False,
        when: When | None = None,
    ) -> Block:
        book, sampler, attributes = self.books[edge_type[2]], self.samplers[edge_type], list[str]()
        if assigned:
            return sampler(nodes, fanout, key, when).to(self.device)

        def serve(wanted: list[Tensor]) -> list[list[Tensor]]:
            asked = when and When(wanted[1], wanted[2] if wanted[2:] else None, when.recent)
            block = sampler(wanted[0].long(), fanout, key, asked).to(self.device)
            attributes.extend(block.edata)
            return [[block.index.int(), block.counts.int(), *block.edata.values()]]

        question = book.to_owners(nodes)
        question.columns.extend(column for column in (when[:2] if when else ()) if column is not None)
        ((index, counts, *edata),) = book.exchange.request([question], serve, (edge_type, fanout))
        return Block(index.long(), counts.long(), dict(zip(attributes, edata, strict=True)))

    def read(self, node_type: NodeType, nodes: Tensor, bags: Bags | None) -> tuple[Rows, Rows | None]:
        """Fetches a remote source's row once for all bags, or has its owner send one partial sum for the bag."""
        book, table = self.feature_book(node_type), self.features[node_type]
        if isinstance(table, SparseFeatureTable):
            return self._read_sparse(node_type, table.rows, nodes, bags)
        index, coefficients = bags or Bags(nodes.new_zeros(0, 1), torch.zeros(0, 1, device=self.device))
        owners = book.owners(index)
        remote = (coefficients != 0) & (owners != book.group.rank)
        # The remote edges, sorted by pair.
        bag, place = remote.nonzero().unbind(1)
        keys, order = (bag * book.group.size + owners[bag, place]).sort(stable=True)
        bag, place = bag[order], place[order]
        pairs, pair_of, sizes = keys.unique_consecutive(return_inverse=True, return_counts=True)
        as_sum = self._cheaper_as_sums(table, index[bag, place], pair_of, sizes)  # [P]
        summed, pairs = (bag[as_sum[pair_of]], place[as_sum[pair_of]]), pairs[as_sum]
        as_row = remote.index_put(summed, remote.new_zeros(()))
        wanted, positions = torch.cat([nodes, index[as_row]]).unique(return_inverse=True)

        def serve(rows: list[Tensor], counts: list[Tensor], edges: list[Tensor]) -> list[list[Tensor]]:
            mask = torch.arange(index.shape[1], device=self.device) < counts[0][:, None]
            asked = Bags(*(column.new_zeros(mask.shape).masked_scatter_(mask, column) for column in edges))
            own_rows = table.rows.index_select(0, (rows[0] - book.own_span.start).to(table.rows.device))
            return [[own_rows.to(self.device)], [_local_sum(book, table, asked)], []]

        questions = [
            book.to_owners(wanted),
            Addressed(pairs % book.group.size, [sizes[as_sum].int()]),
            Addressed(owners[summed], [index[summed].int(), coefficients[summed]]),
        ]
        (rows,), (partial_sums,), _ = self.feature_exchange.request(questions, serve, node_type)
        features = rows.index_select(0, positions[: len(nodes)]).float()
        if not bags:
            return features, None
        sums = _local_sum(book, table, Bags(index, coefficients * ~remote))
        if len(rows):
            among_fetched = torch.zeros_like(index).masked_scatter_(as_row, positions[len(nodes) :])
            sums += FeatureTable(rows, self.device).sum(among_fetched, coefficients * as_row)
        return features, sums.index_add_(0, pairs // book.group.size, partial_sums)

    def _read_sparse(
        self, node_type: NodeType, own: SparseTable, nodes: Tensor, bags: Bags | None
    ) -> tuple[Rows, Rows | None]:
        """Fetches each needed row once. The first request says where its values lie, and the second asks for them."""
        book, request = self.feature_book(node_type), self.feature_exchange.request
        index, coefficients = bags or Bags.of_one(nodes[:0])
        is_read = coefficients != 0
        wanted, positions = torch.cat([nodes, index[is_read]]).unique(return_inverse=True)

        def serve_places(asked: list[Tensor]) -> list[list[Tensor]]:
            rows = (asked[0] - book.own_span.start).to(own.device)
            starts = own.indptr[rows]
            return [[starts.to(self.device), (own.indptr[rows + 1] - starts).to(self.device)]]

        def serve_values(asked: list[Tensor]) -> list[list[Tensor]]:
            entries = asked[0].to(own.device)
            return [[own.columns[entries].to(self.device), own.values[entries].to(self.device)]]

        ((starts, lengths),) = request([book.to_owners(wanted)], serve_places, (node_type, "places"))
        row_of_entry = torch.repeat_interleave(lengths)
        shifts = starts - (lengths.cumsum(0) - lengths)
        entries = shifts[row_of_entry] + torch.arange(len(row_of_entry), device=self.device)
        question = Addressed(book.owners(wanted)[row_of_entry], [entries])
        ((columns, values),) = request([question], serve_values, (node_type, "values"))
        lengths = F.pad(lengths, (0, 1))  # an empty row, so that padding has one to point at
        fetched = SparseTable.of_lengths(lengths, columns, values, own.background.to(self.device))
        among_fetched = torch.zeros_like(index).masked_scatter_(is_read, positions[len(nodes) :])
        fetched_bags = Bags(among_fetched, coefficients) if bags else None
        return SparseFeatureTable(fetched, self.device).read(positions[: len(nodes)], fetched_bags)

    def _cheaper_as_sums(self, table: FeatureTable, sources: Tensor, pair_of: Tensor, sizes: Tensor) -> Tensor:
        """Returns [P] booleans. A row's bytes are shared among the edges that need it, and a sum is in float32."""
        if self.reply != "auto":
            return torch.full_like(sizes, self.reply == "sums", dtype=torch.bool)
        width, (_, which, uses) = table.rows.shape[1], sources.unique(return_inverse=True, return_counts=True)
        as_rows = torch.zeros_like(sizes).index_add_(0, pair_of, (table.rows.element_size() * width + 4) // uses[which])
        return as_rows > 4 * width + 4 + 8 * sizes


def _local_sum(book: PartitionBook, table: FeatureTable, bags: Bags) -> Tensor:
    """Sums this worker's own rows. Where a bag has another worker's node, its coefficient must be zero."""
    if not (span := book.own_span):
        return bags.coefficients.new_zeros(len(bags.nodes), table.rows.shape[1])
    return table.sum((bags.nodes.long() - span.start).clamp_(0, len(span) - 1), bags.coefficients)
