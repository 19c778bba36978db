"""One hop of sampled neighbours, padded to a fixed width.

Shapes: N nodes that aggregate, K the fanout, W a row's width.
"""

from dataclasses import dataclass, replace
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline import kernels
from pipeline.hashing import mix, top_bits

_MAX = 2  # torch.embedding_bag's number for that mode


@dataclass(frozen=True)
class Block:
    index: Tensor  # [N, K] int64: the first `counts[i]` of row i are neighbours, and the rest any valid row number
    counts: Tensor  # [N] int64
    weights: Tensor | None = None  # [N, K] of the edges, where the graph has weights
    consecutive: bool = False  # `index` counts up from N, so that the neighbours' rows need no gathering

    def __len__(self) -> int:
        return len(self.counts)

    def to(self, device: torch.device) -> "Block":
        weights = None if self.weights is None else self.weights.to(device)
        return Block(self.index.to(device), self.counts.to(device), weights, self.consecutive)

    def mask(self) -> Tensor:
        """[N, K]: which places hold a neighbour."""
        return torch.arange(self.index.shape[1], device=self.index.device) < self.counts[:, None]

    def shares(self) -> Tensor:
        """[N, K]: each neighbour's part of the mean. A row sums to one, or to zero where there is nothing to take."""
        shares: Tensor = kernels.on(self.counts.device).shares(self.counts, self.index.shape[1], self.weights)
        return shares

    def sum(self, rows: Tensor, shares: Tensor) -> Tensor:
        """[N, W]: the neighbours' `rows`, weighted by `shares`, with gradients for both."""
        if self.consecutive:
            return (rows[len(self) :].view(*self.index.shape, rows.shape[1]) * shares[:, :, None]).sum(1)
        if shares.requires_grad and not rows.requires_grad:  # which torch 2.4's embedding_bag fails on
            rows = rows.detach().requires_grad_()
        return F.embedding_bag(self.index, rows.float(), per_sample_weights=shares.float(), mode="sum")

    def max(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """[N, W] twice: the largest of the neighbours' `rows` in each column, or zero if there are none, and whose."""
        starts = self.counts.cumsum(0) - self.counts
        largest, _, _, winners = torch.embedding_bag(rows.float(), self.index[self.mask()], starts, mode=_MAX)
        return largest, winners

    def shuffle(self, nodes: Tensor, key: Tensor) -> "Block":
        """Each node's neighbours in a uniformly random order, which belongs to the node and the key."""
        ranks = top_bits(mix(mix(nodes ^ key)[:, None] + self.index), 62).masked_fill_(~self.mask(), 2**62)
        order = ranks.argsort(1)
        weights = None if self.weights is None else self.weights.gather(1, order)
        return Block(self.index.gather(1, order), self.counts, weights)

    def relabel(self, nodes: Tensor) -> tuple[Tensor, "Block"]:
        """`nodes` followed by their other neighbours, each once, and this block as positions among those."""
        mask, count = self.mask(), len(nodes)
        distinct, which = torch.unique(torch.cat([nodes, self.index[mask]]), return_inverse=True)
        own = torch.arange(count, device=nodes.device)
        places = torch.full_like(distinct, count).scatter_reduce_(0, which[:count], own, "amin")
        others = places == count
        places += (others.cumsum(0) - 1) * others
        index = torch.zeros_like(self.index).masked_scatter_(mask, places[which[count:]])
        return torch.cat([nodes, distinct[others]]), replace(self, index=index)

    def unroll(self, nodes: Tensor) -> tuple[Tensor, "Block"]:
        """Like `relabel`, but it keeps repeats and padding, so that no shape depends on what was sampled."""
        index = torch.arange(len(nodes), len(nodes) + self.index.numel(), device=nodes.device).view_as(self.index)
        return torch.cat([nodes, self.index.flatten()]), replace(self, index=index, consecutive=True)


class Sampler(Protocol):
    capturable: bool  # it runs on a GPU and never waits for the host, so a CUDA graph can hold it

    def __call__(self, nodes: Tensor, fanout: int, key: Tensor) -> Block:
        """A uniform sample of each node's neighbours, without replacement."""
