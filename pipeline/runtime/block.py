"""One hop of sampled neighbours: what DGL calls a block, or message flow graph, padded to a fixed fanout.

Shapes: N destination nodes, S source nodes, K the fanout, W the width of a row of features.
"""

from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.runtime.hashing import mix, top_bits

_MAX = 2  # torch.embedding_bag's number for that mode


@dataclass(frozen=True)
class Block:
    """The sampled in-edges of N destination nodes, as a dense [N, K] table of their sources.

    A sampler fills `index` with graph-wide node numbers. `relabel` or `unroll` turns those into row numbers of the
    layer's input, which is what `sum` and `max` need.
    """

    index: Tensor  # [N, K] int64: the first `counts[i]` of row i are sources, and the rest any valid number
    counts: Tensor  # [N] int64
    edata: dict[str, Tensor] = field(default_factory=dict)  # the edges' attributes, each [N, K] or [N, K, ...]
    unrolled: bool = False  # the sources are the last N * K rows of the input, in order, and need no gathering

    @property
    def num_dst_nodes(self) -> int:
        return len(self.counts)

    def to(self, device: torch.device) -> "Block":
        edata = {name: values.to(device) for name, values in self.edata.items()}
        return Block(self.index.to(device), self.counts.to(device), edata, self.unrolled)

    def mask(self) -> Tensor:
        """Returns [N, K] booleans that are true for an edge and false for padding."""
        return torch.arange(self.index.shape[1], device=self.index.device) < self.counts[:, None]

    def sum(self, h_src: Tensor, coefficients: Tensor) -> Tensor:
        """Returns [N, W]: each node's sum of its sources' rows times `coefficients` [N, K]. Both get gradients."""
        if self.unrolled:
            neighbours = h_src[len(h_src) - self.index.numel() :].view(*self.index.shape, h_src.shape[1])
            return (neighbours * coefficients[:, :, None]).sum(1)
        if coefficients.requires_grad and not h_src.requires_grad:  # torch 2.4's embedding_bag fails on that
            h_src = h_src.detach().requires_grad_()
        return F.embedding_bag(self.index, h_src.float(), per_sample_weights=coefficients.float(), mode="sum")

    def max(self, h_src: Tensor) -> tuple[Tensor, Tensor]:
        """Returns [N, W] twice: each node's maximum over its sources' rows (zero if it has none), and its argmax."""
        starts = self.counts.cumsum(0) - self.counts
        largest, _, _, argmax = torch.embedding_bag(h_src.float(), self.index[self.mask()], starts, mode=_MAX)
        return largest, argmax

    def shuffle(self, dst_nodes: Tensor, key: Tensor) -> "Block":
        """Puts each node's edges in a uniformly random order, which depends only on the node and the random key."""
        priorities = top_bits(mix(mix(dst_nodes ^ key)[:, None] + self.index), 62).masked_fill_(~self.mask(), 2**62)
        shuffled = torch.arange(len(priorities), device=priorities.device)[:, None], priorities.argsort(1)
        return Block(self.index[shuffled], self.counts, {name: values[shuffled] for name, values in self.edata.items()})

    def relabel(self, dst_nodes: Tensor) -> tuple[Tensor, "Block"]:
        """Returns the source nodes, and this block with `index` as positions among them, as `dgl.to_block` does.

        The source nodes are `dst_nodes`, followed by every other sampled node once.
        """
        mask, count = self.mask(), len(dst_nodes)
        distinct, which = torch.unique(torch.cat([dst_nodes, self.index[mask]]), return_inverse=True)
        own = torch.arange(count, device=dst_nodes.device)
        positions = torch.full_like(distinct, count).scatter_reduce_(0, which[:count], own, "amin")
        is_new = positions == count
        positions += (is_new.cumsum(0) - 1) * is_new
        index = torch.zeros_like(self.index).masked_scatter_(mask, positions[which[count:]])
        return torch.cat([dst_nodes, distinct[is_new]]), replace(self, index=index)

    def unroll(self, dst_nodes: Tensor) -> tuple[Tensor, "Block"]:
        """Does what `relabel` does, but keeps repeats and padding, so that shapes are fixed as a CUDA graph needs."""
        first = len(dst_nodes)
        index = torch.arange(first, first + self.index.numel(), device=dst_nodes.device).view_as(self.index)
        return torch.cat([dst_nodes, self.index.flatten()]), replace(self, index=index, unrolled=True)
