"""Integrated gradients (Sundararajan et al. 2017): how much of a prediction each input of a batch accounts for.

Every input is moved from its reference, which is its mean in training, to its value, and its gradient is summed along
the way. Which edges exist cannot be moved so. It is credited with what is left: how this node's output differs from a
typical node's when all their inputs are at the references. The contributions then add up to the change in the output.

The batch must be loaded with `trees`, so that every row belongs to one seed.

Shapes: S seeds, R the rows of one input, W its width.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from partitioning.formats.graph import Graph
from partitioning.formats.types import EdgeType, NodeType
from pipeline.encoders.column_encoder import Stage
from pipeline.explanations.references import OUTPUT, Key, References, ScaledRun
from pipeline.heads.head import head_of
from pipeline.nn.model import Model
from pipeline.sampling.minibatch import MiniBatch
from pipeline.sampling.query import Query
from pipeline.stores.seeds import PairSeeds

STRUCTURE = "(which edges exist)"
SEED = -1  # in place of a neighbour, for a row that is the seed's own, or its source's if it is a pair
DESTINATION = -2  # and for a row of that pair's destination


class Origins(NamedTuple):
    """For each row of an input, its seed, and the direct neighbour through which it reaches that."""

    seeds: Tensor
    neighbours: Tensor  # the node times the number of types, plus its type's number; or `SEED` or `DESTINATION`

    def take(self, rows: Tensor) -> "Origins":
        return Origins(self.seeds[rows], self.neighbours[rows])


@dataclass(frozen=True)
class Attribution:
    """The contributions of a batch's inputs, each [R, W], and their mean gradients along the way."""

    graph: Graph
    model: Model
    batch: MiniBatch
    shares: dict[Key, Tensor]
    gradients: dict[Key, Tensor]
    baseline: Tensor  # [S] a typical node's output, where all inputs are at their references
    output: Tensor

    def contributions(self) -> Iterator[tuple[Key, Tensor, Origins]]:
        """Yields each input's [R, W] contributions, and where its rows belong."""
        origins = _trace(self.batch, list(self.graph.node_sets))
        return ((key, rows, origins[key]) for key, rows in self.shares.items())

    def by_column(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Returns each column's [S] contributions: those of the seeds' own columns, and those of all others'."""
        own: dict[str, np.ndarray] = {}
        others: dict[str, np.ndarray] = {}
        for key, values, origins in self.contributions():
            is_own = torch.zeros(len(values), dtype=torch.bool)
            if key[0] in ("features", "history", "pair", "structure"):
                is_own = origins.neighbours < 0
            prefixes = {SEED: ""}
            if isinstance(self.batch.seeds, PairSeeds) and key[0] in ("features", "history"):
                prefixes = {SEED: "src.", DESTINATION: "dst."}
            for end, prefix in prefixes.items():
                rows = is_own & (origins.neighbours == end)
                names = [prefix + name for name in self._names(key, own=True)]
                self._add_rows(own, names, values[rows], origins.seeds[rows])
            self._add_rows(others, self._names(key, own=False), values[~is_own], origins.seeds[~is_own])
        return own, others

    def _add_rows(self, totals: dict[str, np.ndarray], names: list[str], values: Tensor, seeds: Tensor) -> None:
        """Adds contributions [R, W] to the `totals` of their columns' names, each at the place of its row's seed."""
        if not len(values):
            return
        num_seeds = len(self.batch.seeds)
        by_seed = values.new_zeros(num_seeds, values.shape[1]).index_add_(0, seeds, values).numpy()
        for name, column in zip(names, by_seed.T, strict=True):
            totals[name] = totals.get(name, np.zeros(num_seeds)) + column

    def _names(self, key: Key, own: bool) -> list[str]:
        if key[0] == "structure":
            return [STRUCTURE]
        if key[0] == "labels":
            return ["(label)"] * self.shares[key].shape[1]
        if key[0] == "pair":
            assert self.model.pairs is not None and self.model.pairs.history is not None
            return self.model.pairs.history.names
        if key[0] == "history":
            return self.model.encoders[key[1]].names(Stage.HISTORY)
        if key[0] in ("edges", "words", "count"):
            return self._edge_names(key[0], key[1])
        node_type = key[1] if key[0] == "features" else key[1][0]
        names = self.model.encoders[node_type].names()
        return [f"{node_type}.{name}" for name in names] if self.graph.typed and not own else names

    def _edge_names(self, kind: str, edge_type: EdgeType) -> list[str]:
        relation_name = self.graph.edge_sets[edge_type].relation
        assert self.model.edges is not None
        encoder = self.model.edges.of_type[edge_type]
        names = {"edges": encoder.input_names, "words": encoder.category_names, "count": ["(count)"]}[kind]
        prefix = relation_name if len(self.graph.manifest.relations) > 1 else "edge"
        if edge_type[0] == edge_type[2] and edge_type[1] != relation_name:
            prefix += " (outgoing)"
        return [f"{prefix}.{name}" for name in names]


def integrate(graph: Graph, model: Model, batch: MiniBatch, references: References, steps: int) -> Attribution:
    """Attributes each seed's prediction, by Gauss-Legendre quadrature.

    Args:
        graph: Names the relations and types.
        batch: With all the model's inputs, and a tree for each seed.
        references: Where each input starts from.
        steps: The points at which the gradient is taken.
    """
    model.eval()
    whole_way = ScaledRun(model, references, 1.0)
    with torch.no_grad():
        outputs = whole_way(batch)
        at_references = ScaledRun(model, references, 0.0)(batch)
    whole_way.inputs.clear()
    explained = head_of(model).explained(outputs)
    gradients = {key: torch.zeros_like(rows) for key, rows in whole_way.changes.items()}
    points, weights = np.polynomial.legendre.leggauss(steps)
    for point, weight in zip(points, weights, strict=True):
        if not gradients:
            break
        fraction = (float(point) + 1) / 2
        # The square puts more points near 0, where normalising rows bends the output most.
        run = ScaledRun(model, references, fraction**2)
        with torch.enable_grad():
            along = explained(run(batch)).sum()
            found = torch.autograd.grad(along, [*run.inputs.values()], materialize_grads=True)
        for total, gradient in zip(gradients.values(), found, strict=True):
            total.add_(gradient, alpha=float(weight) * fraction)
    gradients = {key: rows.flatten(0, -2) for key, rows in gradients.items()}
    shares = {key: _shares(whole_way, key, rows).cpu() for key, rows in gradients.items()}
    baseline = explained(_typical_outputs(at_references, references))
    shares["structure",] = (explained(at_references) - baseline).float().cpu()[:, None]
    return Attribution(graph, model, batch, shares, gradients, baseline, explained(outputs))


def _shares(run: ScaledRun, key: Key, gradients: Tensor) -> Tensor:
    """Returns an input's [R, W] contributions. The edges' words have one for each categorical column."""
    if key[0] != "words":
        return run.changes[key].flatten(0, -2) * gradients
    assert run.model.edges
    columns = range(len(run.model.edges.of_type[key[1]].category_names))
    return torch.stack([(run.word_changes(key, column) * gradients).sum(1) for column in columns], 1)


def _typical_outputs(at_references: Tensor, references: References) -> Tensor:
    """Returns a typical node's outputs for each seed. A seed whose own differ only by rounding keeps those."""
    if OUTPUT not in references:
        return at_references
    typical = at_references.new_tensor(references[OUTPUT]).expand_as(at_references)
    is_typical = torch.isclose(at_references, typical, rtol=1e-4, atol=1e-4).all(1, keepdim=True)
    return torch.where(is_typical, at_references, typical)


def _trace(batch: MiniBatch, types: list[NodeType]) -> dict[Key, Origins]:
    """Finds where the rows of every input belong, by following the blocks outward from the seeds."""
    of_nodes = {}  # a row for each input node; those further out are filled in as the hops reach them
    for node_type, nodes in batch.input_nodes.items():
        of_nodes[node_type] = Origins(torch.zeros(len(nodes), dtype=torch.int64), torch.full((len(nodes),), SEED))
    num_seeds = len(batch.seeds)
    of_seeds = Origins(torch.arange(num_seeds), torch.full((num_seeds,), SEED))
    origins: dict[Key, Origins] = {("labels",): of_seeds, ("pair",): of_seeds, ("structure",): of_seeds}
    num_rows = dict.fromkeys(types, 0)  # of the ends, which come first in their types
    for code, end in zip((SEED, DESTINATION), Query.of(batch.seeds).ends, strict=False):
        of_type = of_nodes[end.node_type]
        rows = torch.arange(num_seeds) + num_rows[end.node_type]
        of_type.seeds[rows] = torch.arange(num_seeds)
        of_type.neighbours[rows] = code
        num_rows[end.node_type] += num_seeds
        origins["history", end.node_type] = of_type.take(torch.arange(num_rows[end.node_type]))

    for depth in reversed(range(len(batch.blocks))):
        is_averaged = depth == 0 and batch.neighbour_means is not None
        for edge_type, block in batch.blocks[depth].items():
            src, _, dst = edge_type
            index = block.index.cpu()
            dst_rows = torch.arange(len(index)) if block.dst_rows is None else block.dst_rows.cpu()
            of_destinations = of_nodes[dst].take(dst_rows)

            # A source reaches its seed through the same direct neighbour as its destination, or is that neighbour.
            sources = index if is_averaged else batch.input_nodes[src].cpu()[index]
            through = of_destinations.neighbours[:, None]
            neighbours = through.where(through >= 0, sources * len(types) + types.index(src))
            of_places = Origins(of_destinations.seeds.repeat_interleave(index.shape[1]), neighbours.flatten())
            places = block.edge_places().cpu()
            of_edges = of_places.take(places)

            origins["edges", edge_type, depth] = of_places if block.dst_rows is None else of_edges
            origins["words", edge_type, depth] = origins["edges", edge_type, depth]
            origins["count", edge_type, depth] = of_destinations
            if is_averaged:
                origins["means", edge_type] = of_destinations
            else:
                of_nodes[src].seeds[index.take(places)] = of_edges.seeds
                of_nodes[src].neighbours[index.take(places)] = of_edges.neighbours
    return origins | {("features", node_type): of_type for node_type, of_type in of_nodes.items()}
