"""Layer-wise inference: each layer is computed for all its nodes before the next.

It is deterministic. A node reads all its neighbours, except with timed edges (see `as_of.py`) or the LSTM aggregator.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, cast

import torch
from torch import Tensor

from partitioning.formats.graph import ID_HASH, Graph
from partitioning.formats.types import EdgeType, NodeType
from partitioning.formats.versions import as_of
from partitioning.io import fingerprint, handover, track
from partitioning.io.machine import return_freed_memory
from pipeline import kernels
from pipeline.config.sizing import Workload
from pipeline.inference.as_of import edges_by_layer
from pipeline.inference.full_block import FullBlock
from pipeline.inference.known_labels import neighbour_labels
from pipeline.inference.layer_files import LayerFiles
from pipeline.inference.neighbourhood import FullHop, compact_edges, needed_hops
from pipeline.inference.own_history import OwnHistory
from pipeline.inference.scratch import Scratch
from pipeline.kernels import dense
from pipeline.nn.graphsage import GraphSAGE
from pipeline.nn.layer import AdditiveLayer, LazyRows
from pipeline.nn.linear import sum_of_linears
from pipeline.nn.model import Model
from pipeline.runtime.sparse import Rows, SparseRows, SparseTable
from pipeline.stores import HOST, View, Worker, release
from pipeline.stores.node_tables import load_features, load_timestamps

# On a graph with fewer edges, or a lower mean degree, 16-bit rows would save little.
_QUANTIZED_EDGES = 1 << 22
_QUANTIZED_DEGREE = 16


@dataclass
class LayerwiseInference:
    """Runs a stack of layers over one hop each.

    Attributes:
        layers: The model's layers.
        hops: The edges that each layer reads, input layer first.
        inputs: Returns tables of the worker's own nodes of a type. Side by side, they are the first layer's input.
        id_hashes: Returns the id hashes of the worker's own nodes of a type.
        scratch: Where the edges and the layers' tables are kept.
        device: The device on which the layers compute.
        quantizes_rows: Whether rows are rounded to 16 bits before they are summed over edges.
        at: The time at which ages are taken.
        neighbour_labels: The summary of --label-inputs for each of the worker's own nodes.
        history: Returns the encoded history of some of a type's rows, on the device, for a model that reads it.
        handover_key: The name under which the last hidden layer stays in memory for a later stage, if it may.
        first_nodes: The graph-wide number of the worker's first node of each type. By default it is 0.
        output_rows: For each row of the result, its node's position among the worker's own nodes of that type.
        output_nodes: For each row of the result, its node's graph-wide number.
    """

    layers: GraphSAGE
    hops: list[FullHop]
    inputs: Callable[[NodeType], Sequence[Rows]]
    id_hashes: Callable[[NodeType], Tensor]
    scratch: Scratch
    device: torch.device
    quantizes_rows: bool = False
    at: float | None = None
    neighbour_labels: Tensor | None = None
    history: Callable[[NodeType, Tensor], Tensor] | None = None
    handover_key: str | None = None
    first_nodes: Mapping[NodeType, int] = field(default_factory=dict)
    output_rows: dict[NodeType, Tensor] = field(init=False)
    output_nodes: dict[NodeType, Tensor] = field(init=False)

    def __post_init__(self) -> None:
        # Layers that have the same edges share their block, so that a grid pools those only once.
        shared: dict[int, FullBlock] = {}
        self._blocks: list[dict[EdgeType, FullBlock]] = []
        for hop in reversed(self.hops):
            for edge_type, edges in hop.edges.items():
                if id(edges) not in shared:
                    shared[id(edges)] = self._new_block(hop, edge_type)
        for hop in self.hops:
            self._blocks.append({edge_type: shared[id(edges)] for edge_type, edges in hop.edges.items()})
        self.output_rows = self.hops[-1].dst_rows
        self.output_nodes = {name: rows + self.first_nodes.get(name, 0) for name, rows in self.output_rows.items()}

    @classmethod
    def for_worker(
        cls, worker: Worker, model: Model, view: View, precision: str, wanted: Mapping[NodeType, Tensor | None]
    ) -> Self:
        """Prepares to embed a worker's own nodes. A collective.

        Args:
            worker: This process, with its graph and its device.
            model: The trained model. It is moved to the worker's device.
            view: The edges that may be read, and the time.
            precision: The value of --precision. With "auto", a large, dense graph without times sums 16-bit rows over
                its edges. Otherwise the rows stay in float32.
            wanted: The sorted nodes that must be embedded at least, or None for all, for some node types.
        """
        graph = worker.graph
        layers = model.to(worker.device).layers
        first_nodes = {name: book.own_span.start for name, book in worker.books.items()}
        wanted_rows = {name: None if nodes is None else nodes - first_nodes[name] for name, nodes in wanted.items()}
        host = Scratch.of(worker, HOST)
        hops = _worker_hops(worker, layers, view, wanted_rows, host)

        peak_bytes = _peak_bytes(layers, hops[0], Workload.of(graph), worker.group.size)
        storage_device = worker.place("edges and layers", peak_bytes)
        scratch = host if storage_device == HOST else Scratch.of(worker, storage_device)

        inference = cls(
            layers=layers,
            hops=hops,
            inputs=lambda name: _input_tables(worker, model, view, host, name),
            id_hashes=lambda name: worker.read_column(graph.node_sets[name], ID_HASH),
            scratch=scratch,
            device=worker.device,
            quantizes_rows=precision == "auto" and _may_quantize(graph),
            at=view.time(graph),
            history=_history_reader(worker, model, view),
            handover_key=_handover_key(worker, model, view, precision, hops),
            first_nodes=first_nodes,
        )
        if model.labels and model.labels.node_type in wanted:
            inference.neighbour_labels = neighbour_labels(model.labels, worker, view)
        return inference

    def chunks(self, node_type: NodeType, rows: range | None = None) -> Iterator[slice]:
        """Cuts some rows of one type's result, or all, into slices to read it in."""
        return self._block_into(node_type, -1).chunks(self.layers.dim, rows)

    @torch.no_grad()
    def run(self, files: LayerFiles | None = None) -> dict[NodeType, LazyRows]:
        """Returns the embeddings. A collective. Read the result with gradients off.

        With `files`, each hidden layer is saved there, and one that an earlier try has saved is not computed again.
        """
        layers = self.layers.eval()
        done, h = self._start(files)
        handover.clear()  # the inputs have been read
        for depth in track(range(done, len(layers)), "infer layers", len(layers), done):
            return_freed_memory()
            if depth == len(layers) - 1:
                embeddings = {name: self._run_layer(depth, name, h) for name in self.output_rows}
            else:
                h = {name: self._hidden_layer(depth, name, h) for name in self.hops[depth].dst_rows}
                if files:
                    files.save(depth + 1, h)
        if self.handover_key:  # `run` scores the model, and then embeds with it
            handover.offer(self.handover_key, h, sum(table.nbytes for table in h.values()))
        return embeddings

    @torch.no_grad()
    def all_layers(self) -> list[dict[NodeType, Tensor]]:
        """Returns the tables of the inputs and of every layer, all at once in memory. A collective."""
        self.layers.eval()
        tables = [self._input_rows()]
        for depth, hop in enumerate(self.hops):
            tables.append({name: self._hidden_layer(depth, name, tables[-1]) for name in hop.dst_rows})
        return tables

    def _start(self, files: LayerFiles | None) -> tuple[int, dict[NodeType, Tensor]]:
        """Returns how many layers are done already, and the tables that the next one reads."""
        tables = handover.take(self.handover_key) if self.handover_key else None
        if tables:
            return len(self.layers) - 1, {name: table.to(self.scratch.device) for name, table in tables.items()}
        done = files.count_finished([list(hop.dst_rows) for hop in self.hops[:-1]]) if files else 0
        if files and done:
            return done, {
                name: files.load(done, name, self.scratch.zeros(len(rows), self.layers.dim))
                for name, rows in self.hops[done].src_rows.items()
            }
        return 0, self._input_rows()

    def _input_rows(self) -> dict[NodeType, Tensor]:
        return {name: self._select(self.inputs(name), rows) for name, rows in self.hops[0].src_rows.items()}

    def _hidden_layer(self, depth: int, node_type: NodeType, h: dict[NodeType, Tensor]) -> Tensor:
        """Computes one type's table. The tables that the layer worked in are freed when this returns."""
        rows = self._run_layer(depth, node_type, h)
        block = self._block_into(node_type, depth)
        input_width = max(table.shape[1] for table in h.values())
        return block.materialize(rows, block.num_nodes, self.layers.dim, input_width)

    def _run_layer(self, depth: int, node_type: NodeType, h: dict[NodeType, Tensor]) -> LazyRows:
        """Passes the messages of every edge type that leads to one node type."""
        layers = self.layers
        src_rows = self.hops[depth].src_rows[node_type]
        dst_rows = self.hops[depth].dst_rows[node_type]
        h_dst = h[node_type]
        if dst_rows is not src_rows:
            h_dst = self._select([h_dst], torch.searchsorted(src_rows, dst_rows))
        edge_types = [edge_type for edge_type in self._blocks[depth] if edge_type[2] == node_type]
        if layers.has_many_relations and len(edge_types) > 1:
            terms = self._summed_terms(depth, edge_types, h, h_dst)
        else:
            terms = [term for edge_type in edge_types for term in self._terms(depth, edge_type, h, h_dst)]
        read_own = self._block_into(node_type, depth).read(h_dst)

        def update(rows: slice) -> Tensor:
            outputs = [term(rows) for term in terms]
            own_rows = read_own(rows) if layers.is_residual else None
            labels = None
            if self.neighbour_labels is not None and layers.reads_labels(depth, node_type):
                labels = self.neighbour_labels[dst_rows[rows]].to(self.device)
            history = None
            if self.history and layers.reads_history(depth, node_type):
                history = self.history(node_type, dst_rows[rows])
            return layers.update(depth, node_type, outputs, own_rows, labels, history)

        return update

    def _terms(self, depth: int, edge_type: EdgeType, h: dict[NodeType, Tensor], h_dst: Tensor) -> list[LazyRows]:
        """Returns what one edge type gives to all destinations."""
        block = self._blocks[depth][edge_type]
        return self.layers.aggregate_all(depth, edge_type, h[edge_type[0]], h_dst, block, self.at)

    def _summed_terms(
        self, depth: int, edge_types: list[EdgeType], h: dict[NodeType, Tensor], h_dst: Tensor
    ) -> list[LazyRows]:
        """Adds up the edge types one after another, so that only one has tables at a time."""
        whole = self._blocks[depth][edge_types[0]]
        total = self.scratch.zeros(whole.num_nodes, self.layers.dim)
        width = max(self.layers.dim, *(table.shape[1] for table in h.values()))
        self_maps = []
        for edge_type in edge_types:
            layer = self.layers.stack[depth][edge_type]
            if isinstance(layer, AdditiveLayer):
                self_maps.append(layer.fc_self)
                dst_rows, terms = self._neighbour_terms(depth, edge_type, h[edge_type[0]], h_dst)
            else:
                dst_rows = torch.arange(len(total), device=total.device)
                terms = self._terms(depth, edge_type, h, h_dst)
            add_rows = kernels.on(total.device).add_rows
            for chunk in whole.chunks(width, range(len(dst_rows))):
                for term in terms:
                    add_rows(total, dst_rows[chunk], term(chunk).to(total.device))
            terms.clear()  # before the next edge type makes its tables
        own = whole.read(h_dst)

        def self_term(rows: slice) -> Tensor:
            own_rows = own(rows)
            return sum_of_linears([(fc_self, own_rows) for fc_self in self_maps])

        return [whole.read(total), self_term] if self_maps else [whole.read(total)]

    def _neighbour_terms(
        self, depth: int, edge_type: EdgeType, h_src: Tensor, h_dst: Tensor
    ) -> tuple[Tensor, list[LazyRows]]:
        """Returns some destinations, among them all that have edges of one type, and what those edges give them."""
        hop = self.hops[depth]
        src = edge_type[0]
        block = self._blocks[depth][edge_type]
        compact = compact_edges(hop.edges[edge_type], hop.books[src])
        src_rows = slice(None) if compact.src_rows is None else compact.src_rows
        dst_rows = torch.arange(block.num_nodes) if compact.dst_rows is None else compact.dst_rows
        if compact.src_rows is not None:
            h_src = self._select([h_src], compact.src_rows)
        if compact.dst_rows is not None:
            h_dst = self._select([h_dst], compact.dst_rows)
        if compact.edges is not hop.edges[edge_type]:
            all_hashes = block.id_hashes

            def id_hashes() -> tuple[Tensor, Tensor]:
                of_src, of_dst = all_hashes()
                return of_src[src_rows], of_dst[dst_rows]

            adjacency = compact.edges.to(self.scratch.device)
            block = replace(block, adjacency=adjacency, book=compact.book, id_hashes=id_hashes)
        terms = self.layers.aggregate_all(depth, edge_type, h_src, h_dst, block, self.at, without_self=True)
        return dst_rows.to(self.scratch.device), terms

    def _select(self, tables: Sequence[Rows], rows: Tensor) -> Tensor:
        """Returns a table of some sorted rows of others side by side, where tables live."""
        first = tables[0]
        storage_device = self.scratch.device
        if isinstance(first, Tensor):
            if len(tables) == 1 and len(rows) == len(first):
                return first.to(storage_device)
        elif len(tables) == 1 and self.layers.layer_class.takes_sparse_rows and first.shape[1] > self.layers.dim:
            # Such layers multiply before they aggregate, so they only read the table, as `FullBlock.read` can.
            return cast(Tensor, first.to(storage_device)[rows.to(storage_device)])

        def read(chunk: slice) -> Tensor:
            selected = []
            for table in tables:
                chosen = rows[chunk].to(table.device)
                if isinstance(table, SparseRows):
                    selected.append(dense(table[chosen]).to(storage_device))
                else:
                    selected.append(table.index_select(0, chosen).to(storage_device))
                    release(table[int(rows[chunk.start]) : int(rows[chunk.stop - 1])])
            return torch.cat(selected, 1) if len(selected) > 1 else selected[0]

        width = sum(table.shape[1] for table in tables)
        return next(iter(self._blocks[0].values())).materialize(read, len(rows), width, width)

    def _block_into(self, node_type: NodeType, depth: int) -> FullBlock:
        return next(block for edge_type, block in self._blocks[depth].items() if edge_type[2] == node_type)

    def _new_block(self, hop: FullHop, edge_type: EdgeType) -> FullBlock:
        src, _, dst = edge_type
        edges = hop.edges[edge_type]
        read_hashes = self.id_hashes  # a block that held `self` would keep its tables alive in a cycle
        reads_edges = [other.edges.get(edge_type) is edges for other in self.hops]
        widths = list(itertools.compress(_widths(self.layers, edge_type), reads_edges))

        def id_hashes() -> tuple[Tensor, Tensor]:
            return read_hashes(src)[hop.src_rows[src]], read_hashes(dst)[hop.dst_rows[dst]]

        adjacency = edges.to(self.scratch.device)
        return FullBlock(
            adjacency, hop.books[src], self.scratch, self.device, widths, id_hashes, self.quantizes_rows, src == dst
        )


def _worker_hops(
    worker: Worker, layers: GraphSAGE, view: View, wanted_rows: Mapping[NodeType, Tensor | None], host: Scratch
) -> list[FullHop]:
    """Returns the edges that each layer reads for some of the worker's own nodes. A collective."""
    graph = worker.graph
    own_edges = {edge_type: worker.edges.own(edge_set, view) for edge_type, edge_set in graph.edge_sets.items()}
    by_layer = edges_by_layer(own_edges, layers, view.time(graph), graph.delays)
    return needed_hops(by_layer, worker.books, wanted_rows, host)


def _input_tables(worker: Worker, model: Model, view: View, host: Scratch, node_type: NodeType) -> list[Rows]:
    """Reads the first layer's input for the worker's own nodes of one type, as tables to put side by side."""
    at = view.time(worker.graph)
    nodes = as_of(worker.graph.node_sets[node_type], at)
    shards = worker.own_shards(nodes)
    encoder = model.encoders[node_type]

    def stored() -> Rows:
        features = load_features(worker, nodes, shards, encoder, view, torch.float32)
        return features.all_rows() if isinstance(features, SparseTable) else features

    return encoder.input_tables(
        stored,
        lambda: load_timestamps(worker, nodes, shards),
        lambda: model.id_tables[node_type].vectors,
        at,
        host.zeros,
    )


def _history_reader(worker: Worker, model: Model, view: View) -> Callable[[NodeType, Tensor], Tensor]:
    """Returns the `history` of a `LayerwiseInference` over a worker's own nodes. A collective."""
    readers = {
        node_type: OwnHistory(encoder.encoding.history, worker, view)
        for node_type, encoder in model.encoders.items()
        if encoder.encoding.history
    }

    def read(node_type: NodeType, rows: Tensor) -> Tensor:
        nodes = rows + worker.books[node_type].own_span.start
        return model.encode_history(node_type, readers[node_type].read(nodes).to(worker.device))

    return read


def _may_quantize(graph: Graph) -> bool:
    """Returns whether 16-bit rows are worth it, and allowed."""
    if graph.manifest.timed:  # or its later edges would decide how an earlier answer is computed
        return False
    return graph.manifest.edges >= max(_QUANTIZED_EDGES, _QUANTIZED_DEGREE * graph.manifest.nodes)


def _handover_key(worker: Worker, model: Model, view: View, precision: str, hops: list[FullHop]) -> str | None:
    """Names the last hidden layer, if a single worker computes it for all nodes and with saved weights."""
    if not model.fingerprint or worker.group.size > 1 or not _computes_all(hops[:-1], worker):
        return None
    graph = worker.graph
    views = [view.cache_key(edge_set) for edge_set in graph.edge_sets.values()]
    return fingerprint([model.fingerprint, graph.manifest.fingerprint, views, view.time(graph), precision])


def _computes_all(hops: list[FullHop], worker: Worker) -> bool:
    """Returns whether there are any hops, and each leads to every node of every type."""
    num_nodes = sum(len(book.own_span) for book in worker.books.values())
    for hop in hops:
        num_computed = sum(len(rows) for rows in hop.dst_rows.values())
        if num_computed != num_nodes:
            return False
    return bool(hops)


def _widths(layers: GraphSAGE, edge_type: EdgeType) -> list[int]:
    """Estimates the width of the rows that each layer sends along the edges of one type."""
    return [min(of_depth[edge_type].in_feats.src, layers.dim) for of_depth in layers.stack]


def _peak_bytes(layers: GraphSAGE, largest: FullHop, workload: Workload, workers: int) -> int:
    """Estimates the most that the edges and the tables take at once."""
    size = 0
    for edge_type, edges in largest.edges.items():
        stack = [of_depth[edge_type] for of_depth in layers.stack]
        widest = max(layer.in_feats.src + layer.scratch_width + layer.out_feats for layer in stack)
        src_type, _, dst_type = edge_type
        rows = max(len(largest.src_rows[src_type]), len(largest.src_rows[dst_type]))
        size += (1 + workload.grid_columns(workers, _widths(layers, edge_type))) * edges.nbytes + 4 * rows * widest
    return size
