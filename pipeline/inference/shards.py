"""The source for many nodes: the workers of a job each hold their own shards of a stored graph, and work together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from partitioning.formats.types import NodeType
from pipeline.inference.layer_files import LayerFiles
from pipeline.inference.layerwise import LayerwiseInference
from pipeline.inference.predictor import Embed, Piece
from pipeline.inference.tree_inference import TreeInference
from pipeline.nn.layer import LazyRows
from pipeline.nn.model import Model
from pipeline.stores import WHOLE_GRAPH, PartitionBook, Seeds, View, Worker


@dataclass(frozen=True)
class ShardedSource:
    """Embeds seeds with their own time by disjoint sampling, and all others layer by layer.

    The model must have the id vectors of the worker's nodes, as `load_id_tables` gives them.

    Args:
        worker: This process, with its graph and its device.
        view: The edges that may be read.
        precision: With "auto", the sums over a large graph's edges are taken of 16-bit rows.
        checkpoints: Where finished layers are saved. It is only for queries about all nodes of their types.
    """

    worker: Worker
    view: View = WHOLE_GRAPH
    precision: str = "auto"
    checkpoints: LayerFiles | None = None

    def prepare(self, model: Model, ends: Sequence[Seeds], time: float | None) -> Embed:
        """Computes the hidden layers that `ends` depend on. A collective."""
        worker = self.worker
        view = self.view if time is None else replace(self.view, at=time)
        needs_other_workers = not all(_is_own_and_sorted(end, worker.books) for end in ends)
        num_workers_asking = worker.group.total(int(needs_other_workers))
        are_own = num_workers_asking == 0
        trees = None
        if any(end.times is not None for end in ends):
            trees = TreeInference(worker, model, view)
        last_layer = None
        wanted = self._wanted([end for end in ends if end.times is None], are_own)
        if wanted:
            inference = LayerwiseInference.for_worker(worker, model, view, self.precision, wanted)
            last_layer = _LastLayer(inference, inference.run(self.checkpoints))

        def embed_own(lists: Sequence[Seeds]) -> Iterator[Piece]:
            for end_index, seeds in enumerate(lists):
                if trees and seeds.times is not None:
                    for some_seeds, embeddings in trees.run(seeds):
                        yield Piece(end_index, some_seeds, embeddings)
            if last_layer:
                yield from last_layer.pieces(lists)

        def embed_any(lists: Sequence[Seeds]) -> Iterator[Piece]:
            for end_index, seeds in enumerate(lists):
                embeddings = _ask_owners(embed_own, worker.books[seeds.node_type], seeds)
                yield Piece(end_index, seeds, embeddings.to(worker.device))

        return embed_own if are_own else embed_any

    def _wanted(self, ends: list[Seeds], are_own: bool) -> dict[NodeType, Tensor]:
        """Returns, by type, this worker's nodes that any worker asks about, sorted and distinct."""
        wanted = {}
        for node_type in dict.fromkeys(end.node_type for end in ends):
            lists = [end.nodes for end in ends if end.node_type == node_type]
            book = self.worker.books[node_type]
            if not are_own:
                wanted[node_type] = (book.send(torch.cat(lists)).long() + book.own_span.start).unique()
            elif len(lists) > 1:
                wanted[node_type] = torch.cat(lists).unique()
            else:
                wanted[node_type] = lists[0].unique_consecutive()  # which spares a whole graph the sort
        return wanted


@dataclass(frozen=True)
class _LastLayer:
    """The result of layer-wise inference, whose rows are computed as they are read."""

    inference: LayerwiseInference
    embeddings: dict[NodeType, LazyRows]

    def pieces(self, lists: Sequence[Seeds]) -> Iterator[Piece]:
        """Yields the embeddings of those of some sorted lists that have no times."""
        for node_type in self.embeddings:
            of_type = {
                end_index: seeds
                for end_index, seeds in enumerate(lists)
                if seeds.node_type == node_type and seeds.times is None
            }
            for end_index, seeds in of_type.items():
                if not len(seeds):
                    yield Piece(
                        end_index, seeds, torch.empty(0, self.inference.layers.dim, device=self.inference.device)
                    )
            yield from self._pieces_of(
                node_type, {end_index: seeds for end_index, seeds in of_type.items() if len(seeds)}
            )

    def _pieces_of(self, node_type: NodeType, lists: dict[int, Seeds]) -> Iterator[Piece]:
        if not lists:
            return
        nodes = self.inference.output_nodes[node_type]
        first_row = int(torch.searchsorted(nodes, min(int(seeds.nodes[0]) for seeds in lists.values())))
        last_row = int(torch.searchsorted(nodes, max(int(seeds.nodes[-1]) for seeds in lists.values())))
        for rows in self.inference.chunks(node_type, range(first_row, last_row + 1)):
            chunk_nodes = nodes[rows]
            bounds = torch.stack([chunk_nodes[0], chunk_nodes[-1] + 1])
            chunk = None
            for end_index, seeds in lists.items():
                start, stop = torch.searchsorted(seeds.nodes, bounds).tolist()
                if start == stop:
                    continue
                if chunk is None:
                    chunk = self.embeddings[node_type](rows)
                yield Piece(end_index, seeds[start:stop], _rows_of(chunk, chunk_nodes, seeds.nodes[start:stop]))


def _rows_of(table: Tensor, table_nodes: Tensor, nodes: Tensor) -> Tensor:
    if torch.equal(table_nodes, nodes):
        return table
    return table[torch.searchsorted(table_nodes, nodes).to(table.device)]


def _is_own_and_sorted(seeds: Seeds, books: dict[NodeType, PartitionBook]) -> bool:
    """Returns whether this worker can answer by itself. Seeds with their own time may come in any order."""
    if not len(seeds):
        return True
    nodes = seeds.nodes
    span = books[seeds.node_type].own_span
    is_sorted = seeds.times is not None or bool((nodes[1:] >= nodes[:-1]).all())
    return is_sorted and int(nodes.min()) >= span.start and int(nodes.max()) < span.stop


def _ask_owners(embed_own: Embed, book: PartitionBook, seeds: Seeds) -> Tensor:
    """Has each seed embedded by the worker that owns it, and returns the embeddings on the host. A collective."""
    question = book.to_owners(seeds.nodes)
    if seeds.times is not None:
        question.columns.append(seeds.times)

    def answer(asked: list[Tensor]) -> list[list[Tensor]]:
        nodes, order = asked[0].long().sort()
        own = Seeds(seeds.node_type, nodes)
        if seeds.times is not None:
            own = replace(own, times=asked[1][order], tree_keys=nodes)
        embeddings = torch.cat([piece.embeddings.cpu() for piece in embed_own([own])])
        return [[embeddings[order.argsort()]]]

    (reply,) = book.exchange.request([question], answer)
    (embeddings,) = reply
    return embeddings
