"""The nodes that mini-batches start from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from partitioning.formats.types import EdgeType, NodeType


@dataclass(frozen=True)
class Seeds:
    """Nodes of one type. Every tensor is a column, with a row for each node.

    A task that needs more columns adds them as the fields of a subclass. They are then batched and moved with the rest.
    """

    node_type: NodeType
    nodes: Tensor  # int64
    _: KW_ONLY
    times: Tensor | None = None  # float64; a seed sees only what came before its time
    # With times, these take the place of the nodes' numbers in random draws, since a number depends on which nodes the
    # future will bring.
    tree_keys: Tensor | None = None
    excluded_edges: Tensor | None = None  # [seeds, 2]: the source and destination of an edge that a seed must not see
    labels: Tensor | None = None
    neighbour_labels: Tensor | None = None  # for --label-inputs
    history: Tensor | None = None  # [seeds, sums]: as `read_history` gives them, for a model that reads those

    @property
    def known_labels(self) -> Tensor:
        """The `labels` of seeds that must have them."""
        assert self.labels is not None
        return self.labels

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return self.map(lambda column: column[rows])

    def columns(self) -> dict[str, Tensor]:
        """Returns all its tensors by name, `nodes` first."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def with_columns(self, columns: Mapping[str, Tensor]) -> Self:
        """Returns a copy in which some columns are replaced."""
        fields: Mapping[str, Any] = columns
        return replace(self, **fields)

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Applies `function` to every column."""
        return self.with_columns({name: function(column) for name, column in self.columns().items()})

    def to(self, device: torch.device) -> Self:
        return self.map(lambda column: column.to(device))

    def bare(self) -> "Seeds":
        """Returns only what their embeddings depend on: the nodes, and any times and history."""
        return Seeds(self.node_type, self.nodes, times=self.times, tree_keys=self.tree_keys, history=self.history)


@dataclass(frozen=True, kw_only=True)
class PairSeeds(Seeds):
    """Pairs of nodes, each of which gets one embedding. The inherited columns are those of the sources."""

    dst_type: NodeType
    dst_nodes: Tensor
    dst_times: Tensor
    dst_history: Tensor | None = None
    pair_history: Tensor | None = None  # of the edges between the two
    exclude: tuple[EdgeType, ...] = ()  # a pair does not see its own edges of these types, at any hop

    def ends(self) -> tuple[Seeds, Seeds]:
        """Returns the sources and the destinations, with all that their embeddings depend on."""
        assert self.tree_keys is not None
        excluded_edges = torch.stack([self.nodes, self.dst_nodes], 1) if self.exclude else None
        sources = replace(self.bare(), excluded_edges=excluded_edges)
        destinations = Seeds(
            self.dst_type,
            self.dst_nodes,
            times=self.dst_times,
            tree_keys=self.tree_keys + 1,
            excluded_edges=excluded_edges,
            history=self.dst_history,
        )
        return sources, destinations


def concatenate(lists: Sequence[Seeds]) -> Seeds:
    """Joins lists of seeds that have the same type and columns."""
    columns = [seeds.columns() for seeds in lists]
    return lists[0].with_columns({name: torch.cat([part[name] for part in columns]) for name in columns[0]})
