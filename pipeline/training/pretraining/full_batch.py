"""Fits the id vectors e of two types to z(v) = normalize(own_weight e(v) + the mean of its neighbours' e).

That is the function that the model starts as, and the loss is its softmax too. But a mini-batch pays for 50 vectors and
a row of the softmax for each edge. Here an edge is one term of a sparse product, and a source's edges share one row.
The gradients are written out, so that no row of the softmax has to be kept.

Shapes: U sources, I destinations, D the width of a vector, G blocks, B the sources of one, S its negatives.
"""

import time
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from partitioning.io import track
from pipeline.training.pretraining.lists import NeighbourLists
from pipeline.training.pretraining.negatives import Blocks

_SUBSPACE_ITERATIONS = 2  # more would leave little but the graph's communities
_RATE = 1.5  # the length of a vector's first step. It falls to zero in a line.
_BETAS = (0.7, 0.9)  # Adam's
_STEPS_PER_GROUPING = 4
_BLOCKS_AT_ONCE = {"cpu": 8, "cuda": 64}


@dataclass(frozen=True)
class FullBatch:
    """One relation, and how it is fitted. `dtype` is that of the softmax."""

    of_src: NeighbourLists
    of_dst: NeighbourLists
    own_weight: float
    temperature: float
    dtype: torch.dtype

    def fit(self, random_dst: Tensor, steps: int, seed: int, ends_at: float | None) -> tuple[Tensor, Tensor]:
        """Returns the vectors [U, D] and [I, D], from some random ones [I, D]. It stops early at the time `ends_at`."""
        of_src = self.of_src
        of_dst = self.of_dst
        e_src, e_dst = _singular_vectors(of_src, of_dst, random_dst)
        src_optimizer = _RowAdam(e_src)
        dst_optimizer = _RowAdam(e_dst)
        generator = torch.Generator().manual_seed(seed)
        for step in track(range(steps), "pretrain ids", steps):
            if ends_at is not None and time.time() > ends_at:
                break
            z_src, src_norms = _embed(of_src, e_src, e_dst, self.own_weight)
            z_dst, dst_norms = _embed(of_dst, e_dst, e_src, self.own_weight)
            if step % _STEPS_PER_GROUPING == 0:
                blocks = Blocks(z_src, of_src, of_dst, generator)
            grad_src, grad_dst = self._gradients(z_src, z_dst, blocks)
            grad_src = _through_normalize(grad_src, z_src, src_norms)
            grad_dst = _through_normalize(grad_dst, z_dst, dst_norms)
            rate = _RATE * (1 - step / steps)
            src_optimizer.step(of_src.sum(grad_dst / of_dst.degrees).add_(grad_src, alpha=self.own_weight), rate)
            dst_optimizer.step(of_dst.sum(grad_src / of_src.degrees).add_(grad_dst, alpha=self.own_weight), rate)
        return e_src, e_dst

    def _gradients(self, z_src: Tensor, z_dst: Tensor, blocks: Blocks) -> tuple[Tensor, Tensor]:
        """Returns the embeddings' gradients of the edges' summed cross-entropies, times the temperature."""
        # Each edge pulls its ends together, and each source pushes away the destinations that it expects.
        grad_src = self.of_src.sum(z_dst).neg_()
        grad_dst = self.of_dst.sum(z_src).neg_()
        z_dst = z_dst.to(self.dtype)
        columns = (blocks.sources, blocks.degrees, *blocks.draw())
        at_once = _BLOCKS_AT_ONCE[z_src.device.type]
        for sources, degrees, negatives, offsets in zip(*(column.split(at_once) for column in columns), strict=True):
            z_block = F.embedding(sources, z_src)  # [G, B, D]
            z_negatives = F.embedding(negatives, z_dst)  # [G, S, D]
            scaled = (z_block / self.temperature).to(self.dtype)
            chances = torch.baddbmm(offsets[:, None].to(self.dtype), scaled, z_negatives.mT).softmax(2)  # [G, B, S]
            _add_rows(grad_src, sources, (chances @ z_negatives) * degrees)
            _add_rows(grad_dst, negatives, ((z_block * degrees).to(self.dtype).mT @ chances).mT)
        return grad_src, grad_dst


def _add_rows(table: Tensor, index: Tensor, rows: Tensor) -> None:
    rows = rows.flatten(0, 1).float()
    if table.is_cpu:
        table.index_add_(0, index.flatten(), rows)
    else:  # on a GPU, only this adds in an order that repeats
        table.index_put_((index.flatten(),), rows, accumulate=True)


def _embed(lists: NeighbourLists, e_own: Tensor, e_other: Tensor, own_weight: float) -> tuple[Tensor, Tensor]:
    """Returns one end's embeddings, and their lengths before they were normalised."""
    h = lists.sum(e_other).div_(lists.degrees).add_(e_own, alpha=own_weight)
    norms = h.norm(dim=1, keepdim=True).clamp_(min=1e-12)
    return h.div_(norms), norms


def _through_normalize(grad_z: Tensor, z: Tensor, norms: Tensor) -> Tensor:
    """Turns the gradient of z = h / norms, in place, into that of h."""
    along_z = (grad_z * z).sum(1, keepdim=True)
    return grad_z.addcmul_(z, along_z, value=-1).div_(norms)


def _singular_vectors(of_src: NeighbourLists, of_dst: NeighbourLists, e_dst: Tensor) -> tuple[Tensor, Tensor]:
    """Turns random vectors toward the normalised adjacency's leading singular vectors, by subspace iteration."""
    for _ in range(_SUBSPACE_ITERATIONS):
        basis = torch.linalg.qr(e_dst.cpu()).Q.to(e_dst.device)
        basis = F.pad(basis, (0, e_dst.shape[1] - basis.shape[1]))  # if there are fewer destinations than values
        e_src = of_src.sum(basis / of_dst.degrees.sqrt()) / of_src.degrees.sqrt()
        e_dst = of_dst.sum(e_src / of_src.degrees.sqrt()) / of_dst.degrees.sqrt()
    return F.normalize(e_src), F.normalize(e_dst)


class _RowAdam:
    """Adam with one second moment for each row, so that a step has a length and no preferred axes."""

    def __init__(self, vectors: Tensor) -> None:
        self._vectors = vectors
        self._mean = torch.zeros_like(vectors)
        self._squares = vectors.new_zeros(len(vectors), 1)
        self._steps = 0

    def step(self, gradient: Tensor, rate: float) -> None:
        beta_1, beta_2 = _BETAS
        self._steps += 1
        self._mean.lerp_(gradient, 1 - beta_1)
        self._squares.lerp_(gradient.norm(dim=1, keepdim=True).square(), 1 - beta_2)
        lengths = (self._squares / (1 - beta_2**self._steps)).sqrt() + 1e-6
        self._vectors.addcdiv_(self._mean, lengths, value=-rate / (1 - beta_1**self._steps))
