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

    def __init__(self, schema: TableSchema, node_type: NodeType, dim: int, learnt: dict[str, Any]) -> None:
        """`learnt` has those fields of `ModelManifest` that say what the labels are."""
        super().__init__()
        self.node_type, self.classes, self.multilabel = node_type, learnt.get("classes"), learnt.get("multilabel")
        self.label_scale: LabelScale | None = learnt.get("label_scale")
        self.width, self.paths = len(self.classes or [None]), list[tuple[EdgeType, ...]]()
        if self.width > MAX_LABEL_CLASSES:
            raise InputError(
                f"--label-inputs takes up to {MAX_LABEL_CLASSES} classes, not {self.width:,}. Leave it out."
            )
        for name, relation in schema.relations.items():
            for there, back in zip(relation.edge_types(name), relation.edge_types(name)[::-1], strict=True):
                self.paths += [(back,)] * (back[0] == back[2] == node_type)
                self.paths += [(there, back)] * (back[2] == node_type and (relation.undirected or there != back))
        self.fc_hidden, self.fc_out = nn.Linear(len(self.paths) * (self.width + 2), _HIDDEN), nn.Linear(_HIDDEN, dim)

    def summarize(self, known: Tensor, total: SumOverEdges) -> Tensor:
        """Returns, for each path, the mean label at its ends, whether there is any, and the logarithm of their number.

        `known` is [N, C + 1]: a node's training label and then 1, or all zeros.
        """
        parts, table = [], torch.cat([known, torch.ones_like(known[:, :1])], 1)
        first_hops = {edge_type: total(edge_type, table) for edge_type in dict.fromkeys(path[0] for path in self.paths)}
        for path in self.paths:
            sums = first_hops[path[0]]
            if len(path) == 2:  # each neighbour leads back to the node once
                sums = total(path[1], torch.cat([sums[:, :-1], torch.ones_like(sums[:, :1])], 1))
                sums = sums - sums[:, -1:] * table
            count = sums[:, -2:-1]
            parts += [sums[:, :-2] / count.clamp(min=1) * (count > 0.5), (count > 0.5).float(), count.log1p() / 4]
        return torch.cat(parts, 1)

    def forward(self, summary: Tensor) -> Tensor:
        out: Tensor = self.fc_out(self.fc_hidden(4 * summary).relu())  # shares of labels vary less than features do
        return out
