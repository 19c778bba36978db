"""The full-batch start of id vectors, against autograd on the whole softmax."""

import torch
import torch.nn.functional as F

from pipeline.training.pretraining import negatives
from pipeline.training.pretraining.full_batch import FullBatch
from pipeline.training.pretraining.lists import NeighbourLists


def lists_of(matrix):
    degrees = matrix.sum(1)
    return NeighbourLists(F.pad(degrees.cumsum(0), (1, 0)), matrix.nonzero()[:, 1], degrees.float()[:, None])


def test_the_sampled_gradient_is_that_of_the_softmax_over_all_destinations(monkeypatch):
    monkeypatch.setattr(negatives, "_SOURCES_PER_BLOCK", 16)  # so that the last block has padding
    generator = torch.Generator().manual_seed(0)
    linked = torch.rand(70, 30, generator=generator) < torch.linspace(0.1, 0.6, 30)
    z_src, z_dst = (F.normalize(torch.randn(size, 8, generator=generator)).requires_grad_() for size in linked.shape)
    loss = -((z_src @ z_dst.T / 0.2).log_softmax(1) * linked).sum()
    expected = torch.autograd.grad(0.2 * loss, [z_src, z_dst])

    of_src, of_dst = lists_of(linked), lists_of(linked.T)
    with torch.no_grad():
        blocks = negatives.Blocks(z_src, of_src, of_dst, generator)
        found = FullBatch(of_src, of_dst, 1.0, 0.2, torch.float32)._gradients(z_src, z_dst, blocks)
    for gradient, wanted in zip(found, expected, strict=True):
        assert (gradient - wanted).norm() < 0.02 * wanted.norm()
