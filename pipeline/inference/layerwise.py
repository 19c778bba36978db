"""Layer-wise inference: each layer is computed for all its nodes, over all their neighbours, before the next."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from partitioning.formats.graph import ID_HASH
from partitioning.io import track
from partitioning.io.machine import return_freed_memory
from pipeline.inference.full_block import FullBlock
from pipeline.inference.layer_files import LayerFiles
from pipeline.inference.neighbourhood import Hop, needed_hops
from pipeline.inference.scratch import Scratch
from pipeline.nn.layer import LazyRows
from pipeline.nn.model import GraphSAGE, Model
from pipeline.sizing import Workload
from pipeline.stores import HOST, View, Worker, release

_ROUNDED_EDGES, _ROUNDED_DEGREE = 1 << 22, 16  # on a smaller or sparser graph, 16-bit rows would save little


@dataclass
class LayerwiseInference:
    """Runs a stack of layers over one hop each. The two functions read tables of all nodes that the worker owns."""

    layers: GraphSAGE
    hops: list[Hop]
    features: Callable[[], Tensor]
    id_hashes: Callable[[], Tensor]
    scratch: Scratch  # edges and tables live where it does
    device: torch.device  # on which the layers compute
    rounds_rows: bool = False

    def __post_init__(self) -> None:
        # Layers that have the same hop share its block, so that a grid pools the edges only once.
        blocks = {id(hop): self._new_block(hop) for hop in {id(hop): hop for hop in self.hops}.values()}
        self._blocks, self.nodes = [blocks[id(hop)] for hop in self.hops], self.hops[-1].dst_rows

    @classmethod
    def on(cls, worker: Worker, model: Model, view: View, precision: str, wanted: Tensor | None = None) -> Self:
        """Prepares to embed the worker's nodes in `view`: all, or at least the sorted ones `wanted`. A collective."""
        nodes, layers, edges = worker.graph.nodes, model.to(worker.device).layers, worker.graph.edges
        book, held, scratch = worker.books[nodes.type], worker.load_adjacency(edges, view), Scratch.of(worker, HOST)
        own = held.slice(span := book.own_span)
        hops = needed_hops(own, book, None if wanted is None else wanted - span.start, len(layers), scratch)
        widest = max(layer.in_feats + layer.scratch_width + layer.out_feats for layer in layers.stack)
        columns = Workload.of(worker.graph).grid_columns(worker.group.size, _widths(layers))
        size = (1 + columns) * hops[0].adjacency.nbytes + 4 * len(hops[0].src_rows) * widest
        scratch = scratch if (home := worker.place("edges and layers", size)) == HOST else Scratch.of(worker, home)
        inference = cls(
            layers,
            hops,
            lambda: worker.load_features(nodes, worker.own_shards(nodes), model.encoder, view, held, torch.float32),
            functools.partial(worker.read_column, nodes, ID_HASH),
            scratch,
            worker.device,
            precision == "auto" and edges.num_edges >= max(_ROUNDED_EDGES, _ROUNDED_DEGREE * nodes.num_nodes),
        )
        inference.nodes = inference.nodes + span.start
        return inference

    def chunks(self, rows: range | None = None) -> Iterator[slice]:
        """Cuts some rows of the result, or all, into the slices in which to read it. `nodes` has each row's node."""
        return self._blocks[-1].chunks(self.layers.dim, rows)

    @torch.no_grad()
    def run(self, files: LayerFiles | None = None) -> LazyRows:
        """Returns the embeddings. A collective. Read the result with gradients off.

        With `files`, each hidden layer is saved there, and one that an earlier try has saved is not computed again.
        """
        layers, done = self.layers.eval(), files.count_finished(len(self.layers) - 1) if files else 0
        if files and done:
            h = files.load(done, self.scratch.zeros(len(self.nodes), layers.dim))
        else:
            h = self._select(self.features(), self.hops[0].src_rows)
        for depth in track(range(done, len(layers)), "infer layers", len(layers), done):
            return_freed_memory()
            rows, block = self._run_layer(depth, h), self._blocks[depth]
            if depth < len(layers) - 1:
                h = block.materialize(rows, block.num_nodes, layers.dim, h.shape[1])
                del rows  # and with it the tables that the layer worked in
                if files:
                    files.save(depth + 1, h)
        return rows

    def _run_layer(self, depth: int, h_src: Tensor) -> LazyRows:
        layers, hop = self.layers, self.hops[depth]
        h_dst = (
            h_src
            if hop.dst_rows is hop.src_rows
            else self._select(h_src, torch.searchsorted(hop.src_rows, hop.dst_rows))
        )
        outputs = layers.stack[depth].infer(h_src, h_dst, self._blocks[depth], layers.fanouts[depth])
        return lambda rows: layers.activate(outputs(rows), depth)

    def _select(self, table: Tensor, rows: Tensor) -> Tensor:
        """Returns a table of some sorted rows of another, where tables live."""
        if len(rows) == len(table):
            return table.to(self.scratch.device)

        def read(chunk: slice) -> Tensor:
            selected = table.index_select(0, rows[chunk].to(table.device))
            release(table[int(rows[chunk.start]) : int(rows[chunk.stop - 1])])
            return selected

        return self._blocks[0].materialize(read, len(rows), table.shape[1], table.shape[1])

    def _new_block(self, hop: Hop) -> FullBlock:
        widths = [width for width, each in zip(_widths(self.layers), self.hops, strict=True) if each is hop]
        edges, read_hashes = hop.adjacency.to(self.scratch.device), self.id_hashes

        def id_hashes() -> tuple[Tensor, Tensor]:
            hashes = read_hashes()
            return hashes[hop.src_rows], hashes[hop.dst_rows]

        return FullBlock(edges, hop.book, self.scratch, self.device, widths, id_hashes, self.rounds_rows)


def _widths(layers: GraphSAGE) -> list[int]:
    """Estimates the width of the rows that each layer sends along the edges."""
    return [min(layer.in_feats, layer.out_feats) for layer in layers.stack]
