"""Runs a model with its inputs part of the way from their references, which are their means in training.

Node features and history are standardised, so theirs is 0. The others are measured after training, and the
manifest keeps them.

Shapes: H the width of an edge's message.
"""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from partitioning.formats.types import EdgeType
from pipeline.config.sizing import MAX_VOCABULARY, room
from pipeline.encoders.edge_encoder import EncodedEdges
from pipeline.kernels import dense
from pipeline.nn.footprint import SeedTooLargeError, sample_in_pieces
from pipeline.nn.model import Model
from pipeline.runtime.block import Block
from pipeline.runtime.times import VISIBLE
from pipeline.sampling.minibatch import MiniBatch
from pipeline.stores import Seeds, Store, Worker
from pipeline.stores.seeds import PairSeeds
from pipeline.tasks.subsets import take_evenly

Key = tuple[Any, ...]
"""Names an input: ("labels",), ("pair",), ("features", node type), ("history", node type), ("means", edge type),
or with an edge type and a depth "edges" for their numbers and ages, "words" for their categories, or "count"."""

References = Mapping[str, list[float]]
"""By `name_of` a key. One that is absent, as all are in a model of format version 3, is 0."""

OUTPUT = "output"  # among those: the head's mean output, when all inputs are at their references
_SEEDS = 256


def name_of(key: Key) -> str:
    return "/".join(":".join(part) if isinstance(part, tuple) else str(part) for part in key)


@dataclass
class ScaledRun:
    """One forward pass with every input at `factor` of the way from its reference to its value."""

    model: Model
    references: References
    factor: float
    inputs: dict[Key, Tensor] = field(default_factory=dict)  # as they went in, to be differentiated by
    changes: dict[Key, Tensor] = field(default_factory=dict)  # from reference to value
    codes: dict[Key, Tensor] = field(default_factory=dict)  # of "words", as the `EdgeEncoder` gave them

    def __call__(self, batch: MiniBatch) -> Tensor:
        """Returns the head's outputs for a batch that has all the model's inputs."""
        model = self.model
        seeds = batch.seeds
        if seeds.neighbour_labels is not None:
            seeds = replace(seeds, neighbour_labels=self._scale(("labels",), seeds.neighbour_labels))
        if isinstance(seeds, PairSeeds) and seeds.pair_history is not None:
            seeds = replace(seeds, pair_history=self._scale(("pair",), seeds.pair_history))
        features = {name: self._scale(("features", name), dense(rows)) for name, rows in batch.features.items()}
        history = {name: self._scale(("history", name), rows) for name, rows in batch.history.items()}
        batch = replace(batch, seeds=seeds, features=dict(features), history=history)
        if batch.neighbour_means:
            means = {name: self._scale(("means", name), dense(rows)) for name, rows in batch.neighbour_means.items()}
            batch = replace(batch, neighbour_means=dict(means))
        blocks = []
        for depth, hop in enumerate(batch.blocks):
            blocks.append({edge_type: self._scale_count(edge_type, depth, block) for edge_type, block in hop.items()})
        batch = replace(batch, blocks=blocks)
        # Edges are encoded inside the layers, so hooks scale their inputs there.
        edge_encoders = model.edges.of_type if model.edges else {}
        with contextlib.ExitStack() as hooks:
            for edge_type, encoder in edge_encoders.items():
                hooks.enter_context(encoder.register_forward_hook(self._edge_hook(edge_type, batch)))
            assert model.head
            outputs: Tensor = model.head(model.embed(batch)).float()
        return outputs

    def reference(self, key: Key, like: Tensor) -> Tensor:
        return like.new_tensor(self.references.get(name_of(key), 0.0))

    def word_changes(self, key: Key, column: int) -> Tensor:
        """Returns [edges, H]: one categorical column's part in the change of the edges' "words"."""
        vectors = word_vectors(self.model, key[1], key[2], self.codes[key], column)
        return vectors - self.reference((*key, column), vectors)

    def _scale(self, key: Key, values: Tensor, reference: Tensor | None = None) -> Tensor:
        values = values.detach()
        if reference is None and name_of(key) not in self.references:  # features are large, so they are not copied
            self.changes[key] = values
            scaled = self.factor * values
        else:
            reference = self.reference(key, values) if reference is None else reference
            self.changes[key] = values - reference
            scaled = reference + self.factor * self.changes[key]
        self.inputs[key] = scaled.requires_grad_(torch.is_grad_enabled())
        return self.inputs[key]

    def _scale_count(self, edge_type: EdgeType, depth: int, block: Block) -> Block:
        """Moves the logarithm of each node's number of timed edges. A node that has none stays so."""
        if VISIBLE not in block.edata:
            return block
        key = ("count", edge_type, depth)
        logs = block.edata[VISIBLE][:, :1].log1p()
        scaled = self._scale(key, logs, self.reference(key, logs) * (block.counts[:, None] > 0))
        return replace(block, edata=block.edata | {VISIBLE: scaled.expm1().expand_as(block.edata[VISIBLE])})

    def _edge_hook(self, edge_type: EdgeType, batch: MiniBatch) -> Callable[..., Any]:
        """Returns a hook for an `EdgeEncoder`, which is called once at each depth that has its edge type."""
        depths = (depth for depth, blocks in enumerate(batch.blocks) if edge_type in blocks)

        def hook(encoder: Any, _arguments: Any, encoded: EncodedEdges) -> EncodedEdges:
            depth = next(depths)
            numbers, codes = encoded
            if numbers is not None:
                numbers = self._scale(("edges", edge_type, depth), numbers)
            if codes is None:
                return EncodedEdges(numbers, None)
            key = ("words", edge_type, depth)
            self.codes[key] = codes
            vectors = word_vectors(self.model, edge_type, depth, codes)
            of_columns = [self.reference((*key, column), vectors) for column in range(len(encoder.category_names))]
            return EncodedEdges(numbers, self._scale(key, vectors, sum(of_columns[1:], of_columns[0])))

        return hook


def word_vectors(model: Model, edge_type: EdgeType, depth: int, codes: Tensor, column: int | None = None) -> Tensor:
    """Returns [edges, H]: the sum of the vectors of each edge's categories, in all columns or in one."""
    assert model.edges
    table = model.edges.stack[depth][edge_type].words
    assert table is not None
    codes = codes.flatten(0, -2)
    if column is not None:
        codes = codes * ((codes - 1) // MAX_VOCABULARY == column)
    return F.embedding_bag(codes, table.detach().float(), mode="sum", padding_idx=0)


@torch.no_grad()
def measure_references(worker: Worker, model: Model, store: Store, seeds: Seeds) -> dict[str, list[float]]:
    """Returns the references, from some of the training `seeds`. A collective."""
    model.eval()
    loader = model.layers.loader(store)
    chosen = seeds[take_evenly(torch.arange(len(seeds)), _SEEDS, worker.group)]
    means = _Means()
    try:
        if chosen.neighbour_labels is not None:
            means.add(name_of(("labels",)), chosen.neighbour_labels)
        if model.edges:
            for sampled in sample_in_pieces(model, loader, chosen, "attribution", room(worker.memory), worker.group):
                for depth, hop in enumerate(sampled.blocks):
                    for edge_type, block in hop.items():
                        _add_edges(means, model, edge_type, depth, block)
        references = means.of_all_workers(worker)
        for sampled in sample_in_pieces(model, loader, chosen, "attribution", room(worker.memory), worker.group):
            batch = model.with_all_inputs(loader.fetch_features(sampled))
            if len(batch.seeds):
                means.add(OUTPUT, ScaledRun(model, references, 0.0)(batch))
    except SeedTooLargeError:  # `explain` does without them
        return {}
    return means.of_all_workers(worker)


class _Means:
    """Adds up rows under their names."""

    def __init__(self) -> None:
        self._sums: list[tuple[str, Tensor, int]] = []

    def add(self, name: str, rows: Tensor) -> None:
        if len(rows):
            self._sums.append((name, rows.cpu().double().nan_to_num().sum(0), len(rows)))

    def of_all_workers(self, worker: Worker) -> dict[str, list[float]]:
        totals: dict[str, Any] = {}
        counts: dict[str, int] = {}
        for of_worker in worker.group.all_gather_object(self._sums):
            for name, total, count in of_worker:
                totals[name] = totals.get(name, 0) + total
                counts[name] = counts.get(name, 0) + count
        return {name: (totals[name] / counts[name]).round(decimals=6).tolist() for name in sorted(totals)}


def _add_edges(means: _Means, model: Model, edge_type: EdgeType, depth: int, block: Block) -> None:
    assert model.edges
    if edge_type not in model.edges.of_type:
        return
    encoder = model.edges.of_type[edge_type]
    mask = block.mask()
    numbers, codes = encoder({name: values[mask] for name, values in block.edata.items()})
    if numbers is not None:
        means.add(name_of(("edges", edge_type, depth)), numbers)
    for column in range(len(encoder.category_names)):
        means.add(name_of(("words", edge_type, depth, column)), word_vectors(model, edge_type, depth, codes, column))
    if VISIBLE in block.edata:
        means.add(name_of(("count", edge_type, depth)), block.edata[VISIBLE][block.counts > 0, :1].log1p())
