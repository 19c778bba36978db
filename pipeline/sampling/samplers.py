"""The two neighbour samplers, DGL's and our own, and the choice between them."""

import functools
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from partitioning.formats.graph import MAX_NODES, TIME
from partitioning.io import InputError
from pipeline import kernels
from pipeline.runtime.block import Block
from pipeline.runtime.hashing import random_key
from pipeline.runtime.times import VISIBLE, When
from pipeline.sampling.dgl_import import import_dgl, number_threads_in_order
from pipeline.stores import HOST, Adjacency, Sampler, Worker

MAX_DGL_EDGES = 2**31 - 1  # DGL wants offsets as narrow as the indices, and wider indices would be a copy


class KeyedSampler:
    """Our sampler.

    A node's sample depends only on the random key and the node, whatever the device, store or worker.
    """

    draws_afresh = False

    def __init__(self, adjacency: Adjacency) -> None:
        self.adjacency, self.capturable = adjacency, adjacency.indices.is_cuda

    def for_walks(self) -> Sampler:
        return self

    def __call__(self, nodes: Tensor, fanout: int, key: Tensor, when: When | None = None) -> Block:
        graph, device = self.adjacency, self.adjacency.indices.device
        if not len(graph.indices):
            index = torch.zeros(len(nodes), fanout, dtype=torch.int64, device=device)
            visible = {VISIBLE: index.float()} if when and TIME in graph.edata else {}
            return Block(index, index.new_zeros(len(nodes)), graph.edata_at(index) | visible)
        if when:
            return self._as_of(nodes.to(device), fanout, key.to(device), when)
        index, counts, positions = kernels.on(device).sample(
            nodes.to(device), fanout, key.to(device), graph.first, graph.indptr, graph.indices, bool(graph.edata)
        )
        return Block(index, counts, graph.edata_at(positions))

    def _as_of(self, nodes: Tensor, fanout: int, key: Tensor, when: When) -> Block:
        """Samples from the prefix of each list that is visible. Beyond one bisection, a node's degree costs nothing."""
        graph, device, timed = self.adjacency, nodes.device, TIME in self.adjacency.edata
        starts, draws = graph.indptr[rows := nodes - graph.first], torch.arange(fanout, device=device)
        visible = graph.indptr[rows + 1] - starts
        if timed:
            visible = kernels.on(device).count_before(starts, visible, graph.edata[TIME], when.times.to(device))
        if timed and when.recent:
            picks = (visible - fanout).clamp_(min=0)[:, None] + draws
        elif when.keys is None:
            picks = (2 * draws + 1) * visible.clamp(min=fanout)[:, None] // (2 * fanout)
        else:
            picks = kernels.on(device).pick(when.keys.to(device), visible, fanout, key)
        positions = picks.add_(starts[:, None]).clamp_(max=len(graph.indices) - 1)
        edata = graph.edata_at(positions)
        if timed:
            edata[VISIBLE] = visible.float()[:, None].expand_as(positions).contiguous()
        index = graph.indices.index_select(0, positions.flatten()).view_as(positions)
        return Block(index.long(), visible.clamp(max=fanout), edata)


class DglSampler:
    """DGL's `sample_neighbors` over our arrays.

    The blocks of its `NeighborSampler` are not reproducible when multithreaded.
    """

    capturable = False  # DGL sizes its output on the host
    draws_afresh = True

    def __init__(self, adjacency: Adjacency, rank: int = 0, device: torch.device | None = None) -> None:
        """Samples on `device`. A GPU reads an `adjacency` that is in host memory through a pinned copy (UVA)."""
        self._dgl, self.adjacency, self._rank = import_dgl(), adjacency, rank
        number_threads_in_order(self._dgl)
        self._device = device or adjacency.indices.device
        pinned = self._device.type == "cuda" and adjacency.indices.is_cpu
        indices = adjacency.indices.clone() if pinned else adjacency.indices  # a mapped file cannot be pinned
        csc = "csc", (adjacency.indptr.int(), indices, indices.new_empty(0))
        # Only the destinations are ever looked up, so DGL need not know how many sources there really are.
        sizes = {"src": MAX_NODES, "dst": adjacency.num_nodes}
        self._graph = self._dgl.heterograph({("src", "edge", "dst"): csc}, sizes, idtype=torch.int32).formats("csc")
        if pinned:
            self._graph.pin_memory_()
        self._degrees = adjacency.degrees().to(self._device)

    def for_walks(self) -> Sampler:
        """On a GPU, DGL would make the host wait several times for each step of a walk, and our kernel never does."""
        return KeyedSampler(self.adjacency) if self.adjacency.indices.is_cuda else self

    def __call__(self, nodes: Tensor, fanout: int, key: Tensor, when: When | None = None) -> Block:
        assert not when, "`choose_sampler` takes ours for a graph with times"
        nodes, has_edata = nodes.to(self._device), bool(self.adjacency.edata)
        degrees = self._degrees[nodes]
        if nodes.is_cpu and not (degrees > fanout).any():  # nothing is drawn, and a call of DGL takes a millisecond
            return KeyedSampler(self.adjacency)(nodes, fanout, key)
        block = Block(nodes.new_zeros(len(nodes), fanout), degrees.clamp(max=fanout))
        positions = torch.zeros_like(block.index)
        if len(nodes) and len(self.adjacency.indices):
            self._dgl.seed(random_key(int(key), self._rank) % 2**31)
            sampled = self._dgl.sampling.sample_neighbors(
                self._graph,
                {"src": nodes[:0].int(), "dst": nodes.int()},
                fanout,
                copy_ndata=False,
                copy_edata=has_edata,
            )
            # The edges come node by node, in the order asked, and an edge's id is its position in our arrays.
            block.index.masked_scatter_(mask := block.mask(), sampled.edges(order="eid")[0].long())
            if has_edata:
                positions.masked_scatter_(mask, sampled.edata[self._dgl.EID].long())
        return replace(block, edata=self.adjacency.edata_at(positions))


class SamplerChoice(NamedTuple):
    """The sampler that a run uses, "dgl" or "keyed", and the reason, for its log."""

    name: str
    reason: str

    def new_sampler(self, adjacency: Adjacency, worker: Worker, home: torch.device) -> Sampler:
        """Builds the sampler, with the edges on `home` if it can use them there."""
        if self.name == "keyed":
            return KeyedSampler(adjacency.to(home))
        if dgl_obstacle(worker.device):
            return DglSampler(adjacency, worker.group.rank, HOST)
        return DglSampler(adjacency.to(home), worker.group.rank, worker.device)


def choose_sampler(
    wanted: str, device: torch.device, num_edges: int = 0, partitioned: bool = False, timed: bool = False
) -> SamplerChoice:
    """Resolves --sampler. auto takes DGL's wherever it can sample on `device`."""
    if wanted == "keyed":
        return SamplerChoice("keyed", "--sampler asks for it")
    if partitioned:
        obstacle: str | None = "the store is partitioned"
    elif timed:
        obstacle = "the graph has times"
    elif num_edges > MAX_DGL_EDGES:
        obstacle = f"the graph has more than {MAX_DGL_EDGES:,} edges"
    else:
        obstacle = dgl_obstacle(device if wanted == "auto" else HOST)
    if obstacle is None:
        return SamplerChoice("dgl", "--sampler asks for it" if wanted == "dgl" else f"DGL can sample on {device.type}")
    if wanted == "dgl":
        raise InputError(f"--sampler dgl cannot run: {obstacle}. Use --sampler keyed, or see `sagepipe doctor`.")
    return SamplerChoice("keyed", obstacle)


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
