"""--label-inputs: what a node learns from the training labels one and two hops away.

They are counted exactly, over all edges, with the node's own label taken out. They enter only the last layer, as a term
of the node's own, so that no message can carry a label back to the node that has it. Training also masks the labels of
a node's whole fold: `pipeline/inference/known_labels.py` says why.

Shapes: N nodes, C the classes, or 1 for a number.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from partitioning.formats.manifest import LabelScale, TableSchema
from partitioning.formats.types import EdgeType, NodeType
from partitioning.io import InputError

MAX_LABEL_CLASSES = 256
_HIDDEN = 64

SumOverEdges = Callable[[EdgeType, Tensor], Tensor]
"""From a table of an edge type's sources to each destination's sum over its distinct neighbours."""


class LabelInputs(nn.Module):
    """Summarises the labels near the nodes of one type, and maps that summary to a term of the last layer."""

    def __init__(self, schema: TableSchema, node_type: NodeType, dim: int, label_fields: dict[str, Any]) -> None:
        """`label_fields` has those fields of `ModelManifest` that say what the labels are."""
        super().__init__()
        self.node_type = node_type
        self.classes: list[Any] | None = label_fields.get("classes")
        self.multilabel = bool(label_fields.get("multilabel"))
        self.label_scale: LabelScale | None = label_fields.get("label_scale")
        self.width = len(self.classes) if self.classes else 1
        if self.width > MAX_LABEL_CLASSES:
            raise InputError(
                f"--label-inputs takes up to {MAX_LABEL_CLASSES} classes, not {self.width:,}. Leave it out."
            )
        self.paths = _paths(schema, node_type)
        self.fc_hidden = nn.Linear(len(self.paths) * (self.width + 2), _HIDDEN)
        self.fc_out = nn.Linear(_HIDDEN, dim)

    def reads_the_same(self, other: "LabelInputs") -> bool:
        """Returns whether another's weights would mean the same here."""
        return self.classes == other.classes and self.paths == other.paths

    def summarize(self, known: Tensor, total: SumOverEdges) -> Tensor:
        """Returns, for each path, the mean label at its ends, whether there is any, and the logarithm of their number.

        `known` is [N, C + 1]: a node's training label and then 1, or all zeros.
        """
        table = _with_ones(known)
        first_edge_types = dict.fromkeys(path[0] for path in self.paths)
        first_hops = {edge_type: total(edge_type, table) for edge_type in first_edge_types}
        parts = []
        for path in self.paths:
            sums = first_hops[path[0]]  # the labels, how many there are, and how many neighbours
            if len(path) == 2:
                sums = total(path[1], _with_ones(sums[:, :-1]))
                sums = sums - sums[:, -1:] * table  # each neighbour leads back to the node once
            count = sums[:, -2:-1]
            has_any = count > 0.5
            mean_label = sums[:, :-2] / count.clamp(min=1) * has_any
            parts += [mean_label, has_any.float(), count.log1p() / 4]
        return torch.cat(parts, 1)

    def forward(self, summary: Tensor) -> Tensor:
        out: Tensor = self.fc_out(self.fc_hidden(4 * summary).relu())  # shares of labels vary less than features do
        return out


def _paths(schema: TableSchema, node_type: NodeType) -> list[tuple[EdgeType, ...]]:
    """Returns the ways from a node to others of its type: along one edge, or along a relation and back."""
    paths: list[tuple[EdgeType, ...]] = []
    for name, relation in schema.relations.items():
        directions = relation.edge_types(name)
        for there, back in zip(directions, reversed(directions), strict=True):
            src, _, dst = back
            if dst != node_type:
                continue
            if src == node_type:
                paths.append((back,))
            if relation.undirected or there != back:
                paths.append((there, back))
    return paths


def _with_ones(table: Tensor) -> Tensor:
    return torch.cat([table, torch.ones_like(table[:, :1])], 1)
