"""The interface through which training reads a graph, so that it cannot tell one worker's copy from a shared one.

To add a store, subclass `Store` in a file of its own and name it in `STORES` in `pipeline/settings.py`.
"""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from partitioning.formats.graph import EdgeType, NodeType
from pipeline import kernels
from pipeline.runtime.block import Block
from pipeline.runtime.device import to_device
from pipeline.settings import STORES, resolve
from pipeline.stores.adjacency import Adjacency, View
from pipeline.stores.worker import HOST, Encoder, PartitionBook, Worker


@dataclass(frozen=True)
class Seeds:
    """The nodes that a mini-batch starts from, all of one type."""

    node_type: NodeType
    nodes: Tensor  # int64

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, rows: slice | Tensor) -> "Seeds":
        return Seeds(self.node_type, self.nodes[rows])

    def to(self, device: torch.device) -> "Seeds":
        return Seeds(self.node_type, self.nodes.to(device))

    def split(self, size: int) -> list["Seeds"]:
        """Cuts the seeds into batches of `size`. The last may be smaller."""
        return [self[start : start + size] for start in range(0, len(self), size)]


class Sampler(Protocol):
    """Samples neighbours from one adjacency. `pipeline.sampling.samplers` implements it."""

    capturable: bool  # it runs on a GPU and never waits for the host, so a CUDA graph can hold it

    def __call__(self, nodes: Tensor, fanout: int, key: Tensor) -> Block:
        """Returns up to `fanout` in-edges of each node, drawn uniformly and without replacement."""


NewSampler = Callable[[Adjacency, Worker, torch.device], Sampler]


@dataclass(frozen=True)
class FeatureTable:
    """Feature rows, in host or device memory, whose reads arrive on `device` in float32."""

    rows: Tensor  # float16 or float32
    device: torch.device

    def sum(self, index: Tensor, coefficients: Tensor) -> Tensor:
        """Returns `sum(coefficients[i, j] * rows[index[i, j]] for all j)` for each i.

        The sum is taken where the rows are, so of a table in host memory only the result is copied to a GPU.
        """
        home = self.rows.device
        return to_device(kernels.on(home).sum_rows(self.rows, index.to(home), coefficients.to(home)), self.device)

    def gather(self, index: Tensor) -> Tensor:
        """Returns `rows[index]`."""
        return self.sum(index[:, None], torch.ones(len(index), 1, device=self.rows.device))


@dataclass
class Store(abc.ABC):
    """The samplers and features that one worker holds, and the four operations that a `NeighborLoader` needs.

    Nodes are int64 tensors of graph-wide numbers, and all that goes in or comes out is on `device`. Any operation may
    be a collective, so every worker must make each call, even one that has no nodes to ask about.
    """

    partitioned: ClassVar[bool] = False  # if true, each worker holds only the nodes that it owns

    samplers: dict[EdgeType, Sampler]
    features: dict[NodeType, FeatureTable]
    books: dict[NodeType, PartitionBook]
    max_degree: int  # over all workers
    device: torch.device

    @abc.abstractmethod
    def local_seeds(self, seeds: Seeds) -> Seeds:
        """Returns this worker's part of a global batch. Every seed goes to exactly one worker."""

    @abc.abstractmethod
    def sample(self, edge_type: EdgeType, nodes: Tensor, fanout: int, key: Tensor) -> Block:
        """Returns up to `fanout` distinct in-edges of each node, drawn with the random `key`."""

    @abc.abstractmethod
    def gather(self, node_type: NodeType, nodes: Tensor) -> Tensor:
        """Returns the nodes' encoded features, in float32."""

    @abc.abstractmethod
    def mean(self, node_type: NodeType, block: Block) -> Tensor:
        """Returns, for each node of a block from `sample`, the mean of its sources' features, in float32.

        The mean is weighted by `kernels.mean_coefficients(block)`, which honours edge weights.
        """


def open_store(
    worker: Worker,
    view: View,
    encoder: Encoder,
    new_sampler: NewSampler,
    dtype: torch.dtype,
    share_features_with: Store | None = None,
) -> Store:
    """Loads what a worker holds of `view`, into the kind of store that the worker chose. A collective.

    The edges have the first claim on a GPU's memory, and the features the second. `new_sampler` is told where the edges
    may live.

    `share_features_with` is an open store of another view, whose features are used again. If they include degrees,
    which differ by view, this store loads its own and keeps them in host memory.
    """
    nodes, edges = worker.graph.nodes, worker.graph.edges
    adjacency = worker.load_adjacency(edges, view)
    max_degree = max(worker.group.all_gather_int(adjacency.max_degree()))
    home = worker.place("edges", adjacency.nbytes)
    samplers = {edges.type: new_sampler(adjacency, worker, home)}
    if share_features_with and not encoder.encoding.degrees:
        features = share_features_with.features
    else:
        rows = worker.load_features(nodes, encoder, view, adjacency, dtype)
        home = HOST if share_features_with or home == HOST else worker.place("features", rows.nbytes)
        features = {
            nodes.type: FeatureTable(worker.in_huge_pages(rows) if home == HOST else rows.to(home), worker.device)
        }
    store: Store = resolve(STORES, worker.store_name)(samplers, features, worker.books, max_degree, worker.device)
    return store
