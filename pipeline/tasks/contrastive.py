"""The in-batch softmax (InfoNCE): each seed must pick its own partner from the partners of the whole global batch.

Shapes: B this worker's seeds, G those of all workers, D the embeddings' width.
"""

from typing import Any

import torch
from torch import Tensor

from pipeline.kernels.plain import TINY
from pipeline.nn.linear import linear
from pipeline.runtime.process_group import ProcessGroup
from pipeline.stores.adjacency import Adjacency

_MASKED_LOGIT = -1e4


def false_negatives(neighbours: Adjacency, seeds: Tensor, candidates: Tensor, one_type: bool) -> Tensor:
    """Returns [B, candidates] booleans: those that are a seed's own `neighbours`, or the seed itself."""
    linked = neighbours.linked(seeds, candidates)
    return linked | (seeds[:, None] == candidates) if one_type else linked


def in_batch_mask(
    neighbours: Adjacency, seeds: Tensor, partners: Tensor, one_type: bool, group: ProcessGroup
) -> Tensor:
    """Returns [B, G] booleans: the other partners that are no negatives for a seed. A collective."""
    everyones, own = group.all_gather_in_step(partners)
    mask = false_negatives(neighbours, seeds, everyones, one_type)
    mask.diagonal(own.start).fill_(False)
    return mask


def in_batch_bytes(num_seeds: int, num_candidates: int) -> int:
    """Estimates the memory of the in-batch softmax. Each pair has a mask, and three numbers."""
    return 13 * num_seeds * num_candidates


def in_batch_softmax(
    z: Tensor, loss_weights: Tensor, mask: Tensor, log_q: Tensor | None, temperature: float, group: ProcessGroup
) -> Tensor:
    """Returns the weighted sum of the cross-entropies. A collective.

    `z` has the B seeds, and then the candidates: their B partners, and perhaps B more. A popular node is in many
    batches, and so is pushed away more often than its share. Subtracting `log_q`, the logarithm of each candidate's
    frequency, from its logit undoes that (Yi et al. 2019).
    """
    log_q = torch.zeros_like(loss_weights) if log_q is None else log_q
    is_real = (loss_weights > 0).repeat(len(log_q) // max(len(loss_weights), 1))  # padding is no negative
    offsets = -log_q.where(is_real, -_MASKED_LOGIT)
    loss: Tensor = _SoftmaxOverWorkers.apply(z, loss_weights, offsets, mask, temperature, group)
    return loss


class _SoftmaxOverWorkers(torch.autograd.Function):
    """A partner's gradient comes from the seeds of all workers.

    It is computed and all-reduced in the forward pass, because a CUDA graph can be interrupted for a collective only on
    the thread that records it, and autograd has its own.
    """

    @staticmethod
    def forward(
        context: Any,
        z: Tensor,
        loss_weights: Tensor,
        offsets: Tensor,
        mask: Tensor,
        temperature: float,
        group: ProcessGroup,
    ) -> Tensor:
        seeds, partners = z.detach().split([len(loss_weights), len(offsets)])
        gathered, own = group.all_gather_in_step(torch.cat([partners, offsets[:, None]], 1))
        partners, scaled = gathered[:, :-1].contiguous(), (loss_weights / temperature)[:, None]
        logits = linear(seeds / temperature, partners, None).float().add_(gathered[:, -1].contiguous())  # [B, G]
        of_logits = logits.masked_fill_(mask, _MASKED_LOGIT).softmax(1)
        loss = -(of_logits.diagonal(own.start).clamp(min=TINY).log() * loss_weights).sum()
        of_logits.diagonal(own.start).sub_(1)
        of_seeds = linear(of_logits, partners.T, None).float() * scaled
        of_partners = group.all_reduce((of_logits.T @ (seeds * scaled)).float())[own]
        context.save_for_backward(torch.cat([of_seeds, of_partners]))
        return loss

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient * context.saved_tensors[0], None, None, None, None, None
