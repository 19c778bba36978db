"""The in-batch softmax (InfoNCE): each seed must pick its own partner from the partners of the whole global batch.

Shapes: B this worker's seeds, P its candidates (B or 2B), G the candidates of all workers, D the embeddings' width.
"""

from typing import Any

import torch
from torch import Tensor

from pipeline.kernels.plain import TINY
from pipeline.nn.linear import linear
from pipeline.runtime.process_group import ProcessGroup

MASKED_LOGIT = -1e4


def in_batch_bytes(num_seeds: int, num_candidates: int) -> int:
    """Estimates the memory of the in-batch softmax. Each pair has a mask, and three numbers."""
    return 13 * num_seeds * num_candidates


def in_batch_softmax(
    z: Tensor,
    loss_weights: Tensor,
    false_negative_mask: Tensor,
    log_q: Tensor | None,
    temperature: float,
    group: ProcessGroup,
) -> Tensor:
    """Returns the weighted sum of the cross-entropies. A collective.

    Args:
        z: [B + P, D]. The seeds, and then the candidates: the seeds' partners, and perhaps as many more.
        loss_weights: [B], zero for padding.
        false_negative_mask: Booleans [B, G], true for the other candidates that are no negatives for a seed.
        log_q: [P], the logarithm of each candidate's frequency. A popular node is in many batches, and so is pushed
            away more often than its share. Subtracting this from its logit undoes that (Yi et al. 2019).
        temperature: Cosines are divided by it.
        group: The workers that share the batch.
    """
    if log_q is None:
        log_q = torch.zeros_like(loss_weights)
    candidates_per_seed = len(log_q) // max(len(loss_weights), 1)
    is_real = (loss_weights > 0).repeat(candidates_per_seed)  # padding is no negative
    offsets = -log_q.where(is_real, -MASKED_LOGIT)
    loss: Tensor = _SoftmaxOverWorkers.apply(z, loss_weights, offsets, false_negative_mask, temperature, group)
    return loss


class _SoftmaxOverWorkers(torch.autograd.Function):
    """A candidate's gradient comes from the seeds of all workers.

    It is computed and all-reduced in the forward pass, because a CUDA graph can be interrupted for a collective only on
    the thread that records it, and autograd has its own.
    """

    @staticmethod
    def forward(
        ctx: Any,
        z: Tensor,
        loss_weights: Tensor,
        offsets: Tensor,
        false_negative_mask: Tensor,
        temperature: float,
        group: ProcessGroup,
    ) -> Tensor:
        seeds, own_candidates = z.detach().split([len(loss_weights), len(offsets)])
        gathered, own_rows = group.all_gather_in_step(torch.cat([own_candidates, offsets[:, None]], 1))
        candidates = gathered[:, :-1].contiguous()  # [G, D]
        all_offsets = gathered[:, -1].contiguous()
        logits = linear(seeds / temperature, candidates, None).float().add_(all_offsets)  # [B, G]
        probabilities = logits.masked_fill_(false_negative_mask, MASKED_LOGIT).softmax(1)
        partner_probabilities = probabilities.diagonal(own_rows.start)
        loss = -(partner_probabilities.clamp(min=TINY).log() * loss_weights).sum()

        partner_probabilities.sub_(1)  # in place, which makes the probabilities the gradient of the logits
        grad_logits = probabilities
        scales = (loss_weights / temperature)[:, None]
        grad_seeds = linear(grad_logits, candidates.T, None).float() * scales
        grad_candidates = group.all_reduce((grad_logits.T @ (seeds * scales)).float())
        ctx.save_for_backward(torch.cat([grad_seeds, grad_candidates[own_rows]]))
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        (grad_z,) = ctx.saved_tensors
        return grad_loss * grad_z, None, None, None, None, None
