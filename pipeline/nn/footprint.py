"""How much memory a batch takes, counted while it is sampled, so that one that is too large is never allocated.

Fanouts alone say little: a node may have fewer edges, an early seed sees only some, and without times nodes are merged.
So we count what the sampler really draws. The bytes of each thing were measured on a CPU, to within about a quarter.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Literal

from partitioning.formats.types import EdgeType, NodeType
from partitioning.io import InputError
from pipeline.encoders.column_encoder import Stage
from pipeline.nn.edge_inputs import MESSAGE_WIDTH
from pipeline.nn.layer import AdditiveLayer
from pipeline.nn.model import Model
from pipeline.runtime.block import Block
from pipeline.runtime.process_group import ALONE, ProcessGroup
from pipeline.sampling.batches import LocalBatch
from pipeline.sampling.loader import NeighborLoader
from pipeline.sampling.minibatch import SampledBatch
from pipeline.stores import Seeds
from pipeline.stores.features import SparseFeatureTable

Purpose = Literal["inference", "training", "attribution"]

PIECE_BYTES = 1 << 27  # of the batches that we size ourselves
_FIRST_PIECE = 256  # seeds
_FASTEST_CHANGE = 8  # the factor by which the next piece may differ

# Bytes, beside those that follow from the widths of rows.
_PER_NODE = 48
_PER_PLACE = 28  # of a block, be there an edge or padding
_PER_TIMED_PLACE = 30
_PER_DATE = 20  # of a place whose source has date columns
_PER_ID_READ = 48  # sorted by row, for the update of the id vectors
# How many float32 copies of a row exist at once.
_OUTPUT_COPIES = {"inference": 2.0, "training": 3.8, "attribution": 3.8}
_DROPOUT_COPIES = 4.0
_INPUT_DROPOUT_COPIES = 2.0
_RESIDUAL_COPIES = 3.0
_INPUT_COPIES = {"inference": 1.5, "training": 1.5, "attribution": 6.0}


class BatchTooLargeError(Exception):
    """Stops the sampling of a batch. `Footprint.measure` catches it."""


class SeedTooLargeError(InputError):
    """One seed alone has more neighbours than fit in memory."""


class Footprint:
    """Measures one batch of a model. It implements the loader's `Meter`."""

    def __init__(self, model: Model, loader: NeighborLoader, purpose: Purpose, limit: float) -> None:
        self.bytes = 0  # so far, which for a batch that is too large is less than all
        self.places = 0  # for neighbours, in all its blocks
        self._model = model
        self._loader = loader
        self._purpose = purpose
        self._limit = limit
        # The workers of a partitioned store sample together, so they must also stop together.
        self._sampling_group = next(iter(loader.store.books.values())).group if loader.store.partitioned else ALONE

    def measure(self, batch: LocalBatch, group: ProcessGroup) -> SampledBatch | None:
        """Returns the sampled batch, or None on all workers if it passes the limit on any. A collective."""
        loader = replace(self._loader, meter=self)
        try:
            sampled = loader.sample(loader.take_seeds(batch))
        except BatchTooLargeError:
            sampled = None
        return sampled if max(group.all_gather_int(self.bytes)) <= self._limit else None

    def expect_block(self, depth: int, edge_type: EdgeType, num_dst: int, fanout: int) -> None:
        most = self.bytes + num_dst * fanout * self._place_bytes(edge_type)
        if max(self._sampling_group.all_gather_int(most)) > self._limit:
            self.bytes = most
            self.places += num_dst * fanout
            raise BatchTooLargeError

    def add_block(self, depth: int, edge_type: EdgeType, block: Block) -> None:
        layer = self._model.layers.stack[depth][edge_type]
        src = edge_type[0]
        edges = int(block.counts.sum())
        places = block.index.numel()
        per_place = self._place_bytes(edge_type)
        if depth == 0 and self._loader.averages_outer_hop:
            encoder = self._model.encoders[src]
            per_place += _PER_DATE * len(encoder.schema.ages) + 8 * encoder.width(Stage.TIMED)
            if encoder.width(Stage.LEARNED) and self._purpose == "training":
                per_place += _PER_ID_READ
        values = block.num_dst_nodes * self._input_values(depth, src)
        values += edges * layer.edge_width
        values += self._values_of_edge_inputs(edge_type, block, edges)
        self.places += places
        self.bytes += int(places * per_place + 4 * values)

    def add_hop(
        self,
        depth: int,
        hop: Mapping[EdgeType, Block],
        num_dst: Mapping[NodeType, int],
        num_src: Mapping[NodeType, int],
    ) -> None:
        layers = self._model.layers
        copies = _OUTPUT_COPIES[self._purpose]
        if layers.dropout and self._purpose == "training":
            copies += _DROPOUT_COPIES
        if layers.is_residual:
            copies += _RESIDUAL_COPIES
        values = sum(num_dst.values()) * layers.dim * copies
        for edge_type, block in hop.items():
            layer = layers.stack[depth][edge_type]
            sources = num_src.get(edge_type[0], 0)
            if isinstance(layer, AdditiveLayer) and layers.has_many_relations:
                sources = min(sources, int(block.counts.sum()))
            values += sources * layer.source_width
            if not isinstance(layer, AdditiveLayer):  # it has an output of its own
                values += num_dst[edge_type[2]] * (layers.dim + self._width(depth, edge_type[0]))
        if depth == 0:
            for node_type, count in num_src.items():
                values += count * self._input_values(depth, node_type)
        self.bytes += int(_PER_NODE * sum(num_src.values()) + 4 * values)

    def _place_bytes(self, edge_type: EdgeType) -> int:
        edata = self._loader.store.samplers[edge_type].adjacency.edata
        attributes = sum(values.element_size() * values.shape[1:].numel() for values in edata.values())
        return attributes + (_PER_PLACE if self._loader.store.at is None else _PER_TIMED_PLACE)

    def _input_values(self, depth: int, node_type: NodeType) -> float:
        """Returns the values that one row of a layer's input takes, with all its copies."""
        copies = _INPUT_COPIES[self._purpose]
        if depth == 0 and self._purpose == "training" and self._model.layers.input_dropout:
            copies += _INPUT_DROPOUT_COPIES
        return copies * self._width(depth, node_type)

    def _width(self, depth: int, node_type: NodeType) -> int:
        """Returns how many values a node has in the input of a layer. Sparse features have next to none."""
        model = self._model
        if depth:
            return model.layers.dim
        encoder = model.encoders[node_type]
        stays_sparse = (
            isinstance(self._loader.store.features.get(node_type), SparseFeatureTable)
            and model.layers.layer_class.takes_sparse_rows
            and not encoder.width(Stage.TIMED, Stage.LEARNED)
            and not (self._purpose == "training" and model.layers.input_dropout)
            and self._purpose != "attribution"
        )
        return 1 if stays_sparse else encoder.out_feats

    def _values_of_edge_inputs(self, edge_type: EdgeType, block: Block, edges: int) -> float:
        edge_inputs = self._model.edges
        if not edge_inputs or edge_type not in edge_inputs.of_type:
            return 0
        encoder = edge_inputs.of_type[edge_type]
        per_edge = encoder.width * _INPUT_COPIES[self._purpose]
        if encoder.category_names or self._purpose == "attribution":  # then each message is in memory
            per_edge += MESSAGE_WIDTH * _OUTPUT_COPIES[self._purpose]
        encoded = block.index.numel() if block.dst_rows is None else edges
        return encoded * per_edge + block.num_dst_nodes * MESSAGE_WIDTH * 2 * _OUTPUT_COPIES[self._purpose]


def fanout_flags(model: Model) -> str:
    """Quotes the flags that decide how many neighbours a model samples."""
    settings = model.layers.settings
    fanouts = f"--fanouts {','.join(map(str, settings.fanouts))}"
    return f"{fanouts} and --relation-fanouts" if settings.relation_fanouts else fanouts


def sample_in_pieces(
    model: Model, loader: NeighborLoader, seeds: Seeds, purpose: Purpose, memory: float, group: ProcessGroup
) -> Iterator[SampledBatch]:
    """Samples a worker's own `seeds` in batches of about `PIECE_BYTES`. A collective.

    Every worker gets as many batches, at least one, and some may be empty. A batch of one seed may take all of
    `memory`, or else this raises `SeedTooLargeError` on all workers.
    """
    done = 0
    size = _FIRST_PIECE
    while True:
        piece = seeds[done : done + size].to(loader.store.device)
        footprint = Footprint(model, loader, purpose, memory if size == 1 else 2 * PIECE_BYTES)
        batch = footprint.measure(LocalBatch(piece, 1, 0), group)
        if batch is None and size == 1:
            raise SeedTooLargeError(
                f"With the model's {fanout_flags(model)}, one node alone samples more neighbours than "
                f"fit in the {memory / 1e9:.1f} GB that a batch has here. Give it more memory, with --memory-gb if you "
                "have set that, or train with smaller --fanouts or fewer layers."
            )
        if batch is None:
            size = max(size // _FASTEST_CHANGE, 1)
            continue
        yield batch
        done += len(piece)
        if not group.total(len(seeds) - done):
            return
        largest = max(group.all_gather_int(footprint.bytes))
        size = max(min(size * PIECE_BYTES // max(largest, 1), size * _FASTEST_CHANGE), 1)
