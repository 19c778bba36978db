"""The two neighbour samplers, our own and DGL's, and the choice between them. Both implement `Sampler`."""

import functools
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from partitioning.formats.graph import MAX_NODES, TIME
from pipeline import kernels
from pipeline.config.refusals import check_sampler
from pipeline.config.resources import why_not_dgl
from pipeline.runtime.block import Block
from pipeline.runtime.hashing import random_key
from pipeline.runtime.times import VISIBLE, When
from pipeline.sampling.dgl_import import import_dgl, number_threads_in_order
from pipeline.stores import HOST, Adjacency, Sampler, Worker


class KeyedSampler:
    """Our sampler. A node's sample depends only on the random key and the node, not on the device, store or worker."""

    draws_afresh = False

    def __init__(self, adjacency: Adjacency) -> None:
        self.adjacency = adjacency
        self.capturable = adjacency.indices.is_cuda

    def for_walks(self) -> Sampler:
        return self

    def __call__(self, nodes: Tensor, fanout: int, key: Tensor, when: When | None = None) -> Block:
        adjacency = self.adjacency
        if not len(adjacency.indices):
            return self._empty_block(len(nodes), fanout, when)
        device = adjacency.indices.device
        nodes = nodes.to(device)
        key = key.to(device)
        if when:
            return self._sample_temporal(nodes, fanout, key, when)
        has_attributes = bool(adjacency.edata)
        neighbours, counts, positions = kernels.on(device).sample(
            nodes, fanout, key, adjacency.first, adjacency.indptr, adjacency.indices, has_attributes
        )
        return Block(neighbours, counts, adjacency.edata_at(positions))

    def _empty_block(self, num_nodes: int, fanout: int, when: When | None) -> Block:
        """Returns a block of nothing but padding, with the attributes that any other would have."""
        index = torch.zeros(num_nodes, fanout, dtype=torch.int64, device=self.adjacency.indices.device)
        edata = self.adjacency.edata_at(index)
        if when and TIME in self.adjacency.edata:
            edata[VISIBLE] = index.float()
        return Block(index, index.new_zeros(num_nodes), edata)

    def _sample_temporal(self, nodes: Tensor, fanout: int, key: Tensor, when: When) -> Block:
        """Samples among the edges before each node's time. They are a prefix of its list, found by one bisection."""
        adjacency = self.adjacency
        device = nodes.device
        has_times = TIME in adjacency.edata
        rows = nodes - adjacency.first
        starts = adjacency.indptr[rows]
        slots = torch.arange(fanout, device=device)
        num_visible = adjacency.indptr[rows + 1] - starts
        if has_times:
            cutoffs = when.times.to(device)
            num_visible = kernels.on(device).count_before(starts, num_visible, adjacency.edata[TIME], cutoffs)

        if has_times and when.recent:
            offsets = (num_visible - fanout).clamp_(min=0)[:, None] + slots
        elif when.keys is None:  # the midpoints of `fanout` equal intervals
            offsets = (2 * slots + 1) * num_visible.clamp(min=fanout)[:, None] // (2 * fanout)
        else:
            offsets = kernels.on(device).pick(when.keys.to(device), num_visible, fanout, key)
        positions = offsets.add_(starts[:, None]).clamp_(max=len(adjacency.indices) - 1)

        edata = adjacency.edata_at(positions)
        if has_times:
            edata[VISIBLE] = num_visible.float()[:, None].expand_as(positions).contiguous()
        neighbours = adjacency.indices.index_select(0, positions.flatten()).view_as(positions)
        return Block(neighbours.long(), num_visible.clamp(max=fanout), edata)


class DglSampler:
    """DGL's `sample_neighbors` over our arrays. Its `NeighborSampler` would not be reproducible on several threads."""

    capturable = False  # DGL sizes its output on the host
    draws_afresh = True

    def __init__(self, adjacency: Adjacency, rank: int = 0, device: torch.device | None = None) -> None:
        """Wraps the edges in a DGL graph.

        Args:
            adjacency: The in-edges of all nodes of the destination type.
            rank: This worker's rank, so that each worker draws other random numbers.
            device: Where to sample, if not where the edges are. A GPU reads edges in host memory through a pinned
                copy, which DGL calls UVA.
        """
        self.adjacency = adjacency
        self._rank = rank
        self._device = device or adjacency.indices.device
        self._dgl = import_dgl()
        number_threads_in_order(self._dgl)

        uses_uva = self._device.type == "cuda" and adjacency.indices.is_cpu
        indices = adjacency.indices.clone() if uses_uva else adjacency.indices  # a mapped file cannot be pinned
        no_edge_ids = indices.new_empty(0)
        edges = {("src", "edge", "dst"): ("csc", (adjacency.indptr.int(), indices, no_edge_ids))}
        # Only the destinations are ever looked up, so DGL need not know how many sources there really are.
        num_nodes = {"src": MAX_NODES, "dst": adjacency.num_nodes}
        self._graph = self._dgl.heterograph(edges, num_nodes, idtype=torch.int32).formats("csc")
        if uses_uva:
            self._graph.pin_memory_()
        self._degrees = adjacency.degrees().to(self._device)

    def for_walks(self) -> Sampler:
        """On a GPU, DGL would make the host wait several times for each step of a walk, and our kernel never does."""
        return KeyedSampler(self.adjacency) if self.adjacency.indices.is_cuda else self

    def __call__(self, nodes: Tensor, fanout: int, key: Tensor, when: When | None = None) -> Block:
        assert not when, "`choose_sampler` takes ours for a graph with times"
        nodes = nodes.to(self._device)
        degrees = self._degrees[nodes]
        if nodes.is_cpu and not (degrees > fanout).any():
            # Every node gets all its edges, so the result is the same. A call of DGL would take a millisecond.
            return KeyedSampler(self.adjacency)(nodes, fanout, key)

        has_attributes = bool(self.adjacency.edata)
        block = Block(nodes.new_zeros(len(nodes), fanout), degrees.clamp(max=fanout))
        positions = torch.zeros_like(block.index)
        if len(nodes) and len(self.adjacency.indices):
            self._dgl.seed(random_key(int(key), self._rank) % 2**31)
            nodes_by_type = {"src": nodes[:0].int(), "dst": nodes.int()}
            sampled = self._dgl.sampling.sample_neighbors(
                self._graph, nodes_by_type, fanout, copy_ndata=False, copy_edata=has_attributes
            )
            # The edges come node by node, in the order asked, and an edge's id is its position in our arrays.
            mask = block.mask()
            sources, _ = sampled.edges(order="eid")
            block.index.masked_scatter_(mask, sources.long())
            if has_attributes:
                positions.masked_scatter_(mask, sampled.edata[self._dgl.EID].long())
        return replace(block, edata=self.adjacency.edata_at(positions))


class SamplerChoice(NamedTuple):
    """The sampler that a run uses, "dgl" or "keyed", and the reason, for its log."""

    name: str
    reason: str

    def new_sampler(self, adjacency: Adjacency, worker: Worker, edge_device: torch.device) -> Sampler:
        """Builds the sampler for one edge type. It keeps the edges on `edge_device` if it can use them there."""
        if self.name == "keyed":
            return KeyedSampler(adjacency.to(edge_device))
        if dgl_obstacle(worker.device):
            return DglSampler(adjacency, worker.group.rank, HOST)
        return DglSampler(adjacency.to(edge_device), worker.group.rank, worker.device)


def choose_sampler(
    wanted: str, device: torch.device, num_edges: int = 0, partitioned: bool = False, timed: bool = False
) -> SamplerChoice:
    """Resolves --sampler. "auto" takes DGL's sampler wherever that can sample on `device`.

    Args:
        wanted: "auto", "dgl" or "keyed".
        device: Where the model trains.
        num_edges: The number of edges that a sampler must hold.
        partitioned: Whether each worker holds only a part of the graph.
        timed: Whether edges or seeds have times.
    """
    if wanted == "keyed":
        return SamplerChoice("keyed", "--sampler asks for it")

    obstacle = why_not_dgl(partitioned, timed, num_edges)
    if obstacle is None:
        obstacle = dgl_obstacle(HOST if wanted == "dgl" else device)  # if DGL is asked for, the host will do
    check_sampler(wanted, obstacle)
    if wanted == "dgl":
        return SamplerChoice("dgl", "--sampler asks for it")
    if obstacle:
        return SamplerChoice("keyed", obstacle)
    return SamplerChoice("dgl", f"DGL can sample on {device.type}")


@functools.cache
def dgl_obstacle(device: torch.device) -> str | None:
    """Tries DGL's sampler on `device`. Returns None if it works, and otherwise why it does not."""
    try:
        dgl = import_dgl()
    except (ImportError, OSError, RuntimeError) as error:
        return f"DGL cannot be imported ({str(error).splitlines()[0]})"
    try:
        graph = dgl.graph(([0], [1])).to(device)
        dgl.sampling.sample_neighbors(graph, torch.tensor([1], device=device), 1)
    except dgl.DGLError:
        return f"this build of DGL {dgl.__version__} cannot sample on {device.type}"
    # Without that adapter DGL works on the null stream, and could read seeds that our side stream has yet to write.
    if device.type == "cuda" and not dgl._ffi.base.is_tensor_adaptor_enabled():
        return f"DGL {dgl.__version__} was not built for torch {torch.__version__}, and would ignore its CUDA streams"
    return None
