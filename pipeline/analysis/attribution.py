"""Integrated gradients (Sundararajan et al. 2017): how much of a prediction each input of a batch accounts for.

Every input is moved from 0, which is its mean in training, to its value, and its gradient is summed along the way. The
contributions then add up to the change in the model's output. The batch must be loaded with `trees`, so that every row
belongs to one seed.

Shapes: S seeds, R the rows of one input, W its width.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from partitioning.formats.graph import Graph
from partitioning.formats.manifest import AGE_CODES, LabelScale
from partitioning.formats.types import EdgeType, NodeType
from pipeline.kernels import dense
from pipeline.nn.encoder import input_columns
from pipeline.nn.label_inputs import NEIGHBOUR_LABELS
from pipeline.nn.model import Model
from pipeline.sampling.loader import MiniBatch
from pipeline.tasks.labels import Classes

Key = tuple[Any, ...]  # ("features", node type), ("means", edge type), ("edges", edge type, depth) or ("labels",)
SEED = -1  # in place of a neighbour, for a row that is the seed's own


class Origins(NamedTuple):
    """For each row of an input, its seed, and the direct neighbour through which it reaches that."""

    seeds: Tensor
    neighbours: Tensor  # the node times the number of types, plus its type's number; or `SEED`


@dataclass(frozen=True)
class Attribution:
    """The inputs of a batch, each [R, W], with their mean gradients along the way."""

    graph: Graph
    model: Model
    batch: MiniBatch
    inputs: dict[Key, Tensor]
    gradients: dict[Key, Tensor]
    baseline: Tensor  # [S] the output where all inputs are 0
    output: Tensor

    def contributions(self) -> Iterator[tuple[Key, Tensor, Origins]]:
        """Yields each input's [R, W] contributions, and where its rows belong."""
        origins = _trace(self.batch, list(self.graph.node_sets))
        return ((key, (rows * self.gradients[key]).cpu(), origins[key]) for key, rows in self.inputs.items())

    def by_column(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Returns each column's [S] contributions: those of the seeds' own columns, and those of all others'."""
        count = len(self.batch.seeds)
        own, others = (collections.defaultdict[str, np.ndarray](lambda: np.zeros(count)) for _ in range(2))
        for key, values, (seeds, neighbours) in self.contributions():
            is_own = (neighbours == SEED) & (key[0] == "features")
            for found, rows in ((own, is_own), (others, ~is_own)):
                sums = values.new_zeros(count, values.shape[1]).index_add_(0, seeds[rows], values[rows]).numpy()
                for name, column in zip(self._names(key, found is own), sums.T, strict=True) if rows.any() else ():
                    found[name] += column
        return dict(own), dict(others)

    def _names(self, key: Key, own: bool) -> list[str]:
        if key[0] == "labels":
            return ["(label)"] * self.inputs[key].shape[1]
        if key[0] == "edges":
            relation = self.graph.manifest.relations[self.graph.edge_sets[key[1]].relation]
            ages = [*filter(None, [relation.tables.time_column]), *relation.timestamp_columns]
            names = relation.column_of_each_value
            prefix = self.graph.edge_sets[key[1]].relation if len(self.graph.manifest.relations) > 1 else "edge"
            prefix += " (outgoing)" * (key[1][0] == key[1][2] and key[1][1] != self.graph.edge_sets[key[1]].relation)
            return [f"{prefix}.{name}" for name in names + [f"{name} (age)" for name in ages for _ in range(AGE_CODES)]]
        node_type = key[1] if key[0] == "features" else key[1][0]
        names = input_columns(self.model.encoders[node_type].encoding, self.graph.node_sets[node_type])
        return [f"{node_type}.{name}" for name in names] if self.graph.typed and not own else names


def integrate(graph: Graph, model: Model, batch: MiniBatch, labels: Classes | LabelScale, steps: int) -> Attribution:
    """Attributes each seed's prediction, by Gauss-Legendre quadrature. The batch must have all the model's inputs."""
    model.eval()
    with torch.no_grad():
        outputs, inputs = _scaled_forward(model, batch, 1.0)
        explained = _explained(outputs, labels)
        baseline = explained(_scaled_forward(model, batch, 0.0)[0])
    gradients = {key: torch.zeros_like(rows) for key, rows in inputs.items()}
    for point, weight in zip(*np.polynomial.legendre.leggauss(steps), strict=True):
        with torch.enable_grad():  # the square puts more points near 0, where normalising rows bends the output most
            along, scaled = _scaled_forward(model, batch, (fraction := (float(point) + 1) / 2) ** 2)
            found = (
                torch.autograd.grad(explained(along).sum(), [*scaled.values()], materialize_grads=True)
                if scaled
                else ()
            )
        for total, gradient in zip(gradients.values(), found, strict=True):
            total.add_(gradient, alpha=float(weight) * fraction)
    flat = [{key: rows.detach().flatten(0, -2) for key, rows in each.items()} for each in (inputs, gradients)]
    return Attribution(graph, model, batch, flat[0], flat[1], baseline, explained(outputs))


def _explained(outputs: Tensor, labels: Classes | LabelScale) -> Callable[[Tensor], Tensor]:
    """Returns the function of the head's outputs that is explained.

    That is the number, or else the log-odds of the positive class, or of the one that `outputs` predict.
    """
    if isinstance(labels, LabelScale):
        return lambda rows: labels.center + labels.scale * rows[:, 0].double()
    chosen = (
        labels.tilted(outputs).argmax(1, True)
        if labels.positive is None
        else torch.full_like(outputs[:, :1], labels.positive).long()
    )
    if labels.multilabel or len(labels.names) == 1:
        return lambda rows: rows.gather(1, chosen)[:, 0]
    return lambda rows: rows.gather(1, chosen)[:, 0] - rows.scatter(1, chosen, -torch.inf).logsumexp(1)


def _scaled_forward(model: Model, batch: MiniBatch, factor: float) -> tuple[Tensor, dict[Key, Tensor]]:
    """Runs the model and its head with all inputs times `factor`. Returns the outputs, and those inputs."""
    scaled = dict[Key, Tensor]()

    def scale(key: Key, rows: Tensor) -> Tensor:
        scaled[key] = (rows.detach() * factor).requires_grad_(torch.is_grad_enabled())
        return scaled[key]

    def scale_edges(edge_type: EdgeType) -> Callable[..., Any]:
        depths = (depth for depth, blocks in enumerate(batch.blocks) if edge_type in blocks)
        return lambda _module, _arguments, out: (
            out if out[0] is None else (scale(("edges", edge_type, next(depths)), out[0]), out[1])
        )

    data, means = dict(batch.seeds.data), batch.neighbour_means
    if model.labels:
        data[NEIGHBOUR_LABELS] = scale(("labels",), data[NEIGHBOUR_LABELS])
    batch = replace(
        batch,
        seeds=replace(batch.seeds, data=data),
        features={name: scale(("features", name), dense(rows)) for name, rows in batch.features.items()},
        neighbour_means=means and {name: scale(("means", name), dense(rows)) for name, rows in means.items()},
    )
    with contextlib.ExitStack() as hooks:
        for edge_type, encoder in model.edges.of_type.items() if model.edges else ():
            hooks.enter_context(encoder.register_forward_hook(scale_edges(edge_type)))
        assert model.head
        return model.head(model.embed(batch)).float(), scaled


def _trace(batch: MiniBatch, types: list[NodeType]) -> dict[Key, Origins]:
    """Follows the blocks outward from the seeds."""
    rows = {
        name: Origins(torch.zeros(len(nodes), dtype=torch.int64), torch.full((len(nodes),), SEED))
        for name, nodes in batch.input_nodes.items()
    }
    own = rows[batch.seeds.node_type]
    own.seeds[: len(batch.seeds)] = torch.arange(len(batch.seeds))
    origins: dict[Key, Origins] = {("labels",): Origins(*(each[: len(batch.seeds)] for each in own))}
    for depth in reversed(range(len(batch.blocks))):
        averaged = depth == 0 and batch.neighbour_means is not None
        for edge_type, block in batch.blocks[depth].items():
            src, index = edge_type[0], block.index.cpu()
            dst_rows = torch.arange(len(index)) if block.dst_rows is None else block.dst_rows.cpu()
            seeds, through = (column[dst_rows, None] for column in rows[edge_type[2]])
            sources = index if averaged else batch.input_nodes[src].cpu()[index]
            neighbours = through.where(through != SEED, sources * len(types) + types.index(src))
            of_places = Origins(seeds.repeat(1, index.shape[1]).flatten(), neighbours.flatten())
            places = block.edge_places().cpu()
            of_edges = Origins(of_places.seeds[places], of_places.neighbours[places])
            origins["edges", edge_type, depth] = of_places if block.dst_rows is None else of_edges
            if averaged:
                origins["means", edge_type] = Origins(seeds[:, 0], through[:, 0])
            else:
                rows[src].seeds[index.take(places)] = of_edges.seeds
                rows[src].neighbours[index.take(places)] = of_edges.neighbours
    return origins | {("features", name): each for name, each in rows.items()}
