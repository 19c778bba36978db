"""The formulas for a worker's memory, disk and traffic, from a graph's size alone. `capacity.py` adds the machine.

docs/how-jobs-work.md explains them. This module imports no torch, so that a driver can ask too.
"""

import math
from dataclasses import dataclass
from typing import Self

import pyarrow.compute as pc

from partitioning.formats.graph import Graph, NodeSet, category_column, category_entries
from partitioning.formats.manifest import Encoding
from partitioning.io.machine import machine_memory

MAX_VOCABULARY = 1000  # values of a categorical column that become features
MAX_WORDS = 10_000  # that become features, of all text columns of a node type together
TEXT_COMPONENTS = 64  # the features of a text column, where its words cannot stay sparse
MAX_CODED_COLUMNS = 128  # numeric ones, for --quantile-codes
MAX_BASELINE_VALUES = 1 << 24  # in the rows of one split that the report's trees get
FRACTION_FOR_GRAPH = 0.7  # of a machine's memory or a GPU's; the rest is for a batch, or for the chunks of a layer
FRACTION_FOR_LAYERS = 0.4  # of a worker's memory, above which the tables of inference spill to disk
IDLE_BYTES = 0.5e9  # Python, torch and compiled kernels
_LEAST_ROOM = 2.5e8  # nothing smaller is refused, since a tiny --memory-gb asks only to partition and to spill
_FRACTION_CACHED = 0.1  # of the rows, and of the memory
_FEW_EDGES_PER_ROW = 2  # with more, so few rows go unnamed that it is not worth asking which
_SAMPLED_NODES = 100_000


def estimate_input_width(graph: Graph, degrees: bool, codes: int = 0) -> int:
    """Estimates, from a sample, how many inputs the average node has once its categories are one-hot."""
    values = sum(_input_width(node_set, degrees, codes) * node_set.num_nodes for node_set in graph.node_sets.values())
    return -(-values // graph.manifest.nodes)


def _input_width(node_set: NodeSet, degrees: bool, codes: int) -> int:
    width = node_set.num_features + TEXT_COMPONENTS * len(node_set.text_columns)  # sparse words take about as much
    if node_set.num_features <= MAX_CODED_COLUMNS:
        width += codes * node_set.num_features
    for name in node_set.categorical_columns:
        nodes = node_set.sample(_SAMPLED_NODES)
        _, values = category_entries(node_set.take(nodes, category_column(name)))
        counts = pc.value_counts(values).field("counts").to_numpy()
        more_unseen = len(nodes) < node_set.num_nodes and (counts == 1).any()
        width += MAX_VOCABULARY if more_unseen else min(int((counts > 1).sum()), MAX_VOCABULARY)
    return Encoding(degrees or not width).width(width)


def allowed_memory(memory_gb: float | None) -> float:
    """Returns the bytes that a job may take on this machine, given --memory-gb."""
    return machine_memory() if memory_gb is None else min(memory_gb * 1e9, machine_memory())


def describe_allowed(memory_gb: float | None) -> str:
    """Says what limits the memory, and to how much."""
    if allowed_memory(memory_gb) < machine_memory():
        return f"--memory-gb allows {memory_gb:g} GB"
    return f"this machine allows {machine_memory() / 1e9:,.1f} GB"


def room(memory: float, taken: float = 0) -> float:
    """Returns the bytes that are left of a worker's `memory` for a model or a batch, once some are `taken`."""
    return max(min(memory, machine_memory()) - IDLE_BYTES - taken, _LEAST_ROOM)


def cached_rows(nodes: int, row_bytes: int, memory: float, row_cache_gb: float | None) -> int:
    """Returns how many rows the row cache holds, on a worker or a GPU with `memory` bytes."""
    budget = _FRACTION_CACHED * min(nodes * row_bytes, memory) if row_cache_gb is None else row_cache_gb * 1e9
    return min(int(budget // row_bytes), nodes)


@dataclass(frozen=True)
class Workload:
    """A graph, by its counts."""

    nodes: int
    edges: int  # directed ones
    in_feats: int
    bytes_per_edge: int = 4
    relative_cut: float = 1.0  # the edges between workers, as a fraction of what hash parts would have

    @classmethod
    def of(cls, graph: Graph, in_feats: int | None = None) -> Self:
        manifest = graph.manifest
        if in_feats is None:
            values = sum(nodes.num_nodes * nodes.num_features for nodes in graph.node_sets.values())
            in_feats = -(-values // manifest.nodes)
        bytes_per_edge = max(edges.bytes_per_edge for edges in graph.edge_sets.values())
        relative_cut = cls.relative_cut_of(manifest.cut, manifest.parts)
        return cls(manifest.nodes, manifest.edges, in_feats, bytes_per_edge, relative_cut)

    @staticmethod
    def relative_cut_of(cut: float, parts: int) -> float:
        return min(cut * parts / (parts - 1), 1) if parts > 1 else 1

    @property
    def edge_bytes(self) -> int:
        """The size of the neighbour lists."""
        return self.bytes_per_edge * self.edges + 8 * self.nodes

    @property
    def graph_bytes(self) -> int:
        """The size of what training reads: the neighbour lists, and the features in 16 bits."""
        return self.edge_bytes + 2 * self.in_feats * self.nodes

    def fits_one_machine(self, memory: float) -> bool:
        """Returns whether a machine with `memory` bytes can train on the whole graph, and have room to spare."""
        return self.graph_bytes <= FRACTION_FOR_GRAPH * memory

    def store(self, memory: float, workers: int) -> str:
        """Returns the store that --store auto takes, on machines with `memory` bytes."""
        return "replicated" if workers == 1 or self.fits_one_machine(memory) else "partitioned"

    def grid_columns(self, workers: int, widths: list[int]) -> int:
        """Returns the number of columns of the grid in which inference sends least, for layers of these `widths`.

        A worker holds the edges of its grid row. So that those shrink as workers are added, the grid has at least two
        rows, and at most twice as many columns.
        """
        shapes = [c for c in range(2, workers // 2 + 1) if workers % c == 0 and c * c <= 2 * workers]
        return min([1, *shapes], key=lambda columns: self.inference_traffic(workers, widths, columns))

    def names_few_rows(self, workers: int, columns: int) -> bool:
        """Returns whether the edges of a grid row name so few of the other workers' nodes that it asks for those."""
        return workers > 1 and self._edges_per_far_row(workers, columns) < _FEW_EDGES_PER_ROW

    def _edges_per_far_row(self, workers: int, columns: int) -> float:
        return self.relative_cut * self.edges / self.nodes * columns / workers

    def inference_traffic(self, workers: int, widths: list[int], columns: int) -> float:
        """Returns the bytes that one worker receives in layer-wise inference, on a grid with so many columns."""
        far = 1.0  # the fraction that it gets of the nodes outside its grid row
        near = 1.0  # and of those inside
        if self.names_few_rows(workers, columns):
            per_row = self._edges_per_far_row(workers, columns)
            far = -math.expm1(-per_row)
            near = -math.expm1(-per_row - (1 - self.relative_cut) * self.edges / self.nodes)
        slices = far * (workers - columns) + near * (columns - 1) + (columns - 1)  # sources in, and results back
        return (4 * sum(widths) * self.nodes * slices / columns + (columns - 1) * self.edge_bytes) / workers
