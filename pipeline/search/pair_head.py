"""The pair head: a small network that scores a candidate from its cosine, its co-occurrence and its history.

It learns from the validation edges. The embeddings have learnt the training edges by heart, so on those it would trust
the cosine far too much.

Shapes: B sources, C candidates, F inputs, H the half-lives.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.kernels.plain import AdamState, adamw
from pipeline.search.retrieval import Candidates

FOLDS = 3
_HIDDEN_PER_INPUT = 3
_STEPS = 250
_SOURCES_PER_STEP = 64
_RATE = 0.03
_FEW_SOURCES = 500  # up to so many, the weight decay is 1. With more it falls in proportion.
_SAMPLED_SOURCES = 2048  # to standardise the inputs
_FARTHEST = 6.0  # standard deviations
_MASKED_LOGIT = -1e4


def pair_inputs(candidates: Candidates, timed: bool) -> Tensor:
    """Returns [B, C, F]. Several are measured against the source's best candidate, since sources differ in scale."""
    is_unlinked = candidates.is_valid & ~candidates.is_linked
    cosines = candidates.cosines.nan_to_num(0.0)
    sums, largest_terms, _ = candidates.two_hop
    best_sums = sums.where(is_unlinked, 0).amax(1, keepdim=True) + 1e-12
    columns = [
        cosines,
        cosines - cosines.where(is_unlinked, -1).amax(1, keepdim=True),
        (sums / best_sums).sqrt(),
        (sums + 1e-4).log(),
        (largest_terms + 1e-4).log(),
        largest_terms / (sums + 1e-12),
        (candidates.popularity[:, :, -1] + 0.01).log(),
        candidates.activity[:, -1:].log1p().expand_as(cosines),
    ]
    if timed:
        counts = candidates.history[:, :, :-2]
        ages = candidates.history[:, :, -2:]
        is_linked = candidates.is_linked
        columns += [is_linked.float(), candidates.repeat_rates]
        columns += (counts / 0.1).log1p().unbind(2)
        columns += ((ages + 0.01).log() * is_linked[:, :, None]).unbind(2)
        columns += (candidates.popularity[:, :, :-1] + 0.01).log().unbind(2)
        columns += [count[:, None].expand_as(cosines) for count in candidates.activity[:, :-1].log1p().unbind(1)]
    return torch.stack(columns, 2)


class Lists(NamedTuple):
    """What the head learns from: the candidates of some sources, and which of them the source went on to have."""

    inputs: Tensor  # [B, C, F]
    is_valid: Tensor  # [B, C]
    gains: Tensor  # [B, C]: what each adds to its source's recall
    folds: Tensor  # [B]

    @classmethod
    def joined(cls, parts: Sequence["Lists"]) -> "Lists":
        width = max(part.gains.shape[1] for part in parts)

        def padded(values: Tensor) -> Tensor:
            return F.pad(values, (0, 0) * (values.dim() - 2) + (0, width - values.shape[1]))

        columns = [torch.cat([padded(part[number]) for part in parts]) for number in range(3)]
        return cls(*columns, folds=torch.cat([part.folds for part in parts]))  # type: ignore[misc]


class PairHead(nn.Module):
    """The mean of `FOLDS` networks, each of which has not seen one fold of the sources, and so can be scored on that.

    logit(u, v) = w_out relu(W_hidden x + b) + w_skip x, where x are the pair's standardised inputs.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, in_feats: int) -> None:
        super().__init__()
        hidden = _HIDDEN_PER_INPUT * in_feats
        self.register_buffer("mean", torch.zeros(in_feats))
        self.register_buffer("scale", torch.zeros(in_feats))
        self.hidden_weight = nn.Parameter(torch.zeros(FOLDS, hidden, in_feats))
        self.hidden_bias = nn.Parameter(torch.zeros(FOLDS, hidden, 1))
        self.out_weight = nn.Parameter(torch.zeros(FOLDS, 1, hidden))
        self.skip_weight = nn.Parameter(torch.zeros(FOLDS, 1, in_feats))

    def forward(self, inputs: Tensor, folds: Tensor | None = None) -> Tensor:
        """Returns the logits [B, C]. With the sources' `folds`, each gets those of the network that has not seen it."""
        logits = self._logits(self._standardised(inputs).expand(FOLDS, -1, -1, -1))
        return logits.mean(0) if folds is None else logits[folds, torch.arange(len(folds))]

    def _standardised(self, inputs: Tensor) -> Tensor:
        return ((inputs - self.mean) * self.scale).clamp_(-_FARTHEST, _FARTHEST)

    def _logits(self, rows: Tensor) -> Tensor:
        """Applies each network to its own rows of [FOLDS, B, C, F]."""
        columns = rows.flatten(1, 2).mT
        hidden = torch.baddbmm(self.hidden_bias, self.hidden_weight, columns).relu_()
        return (self.out_weight @ hidden + self.skip_weight @ columns).view(rows.shape[:3])

    @classmethod
    @torch.enable_grad()
    def fit(cls, lists: Lists, seed: int) -> Self:
        """Minimises the cross-entropy of a softmax over each source's candidates. Every fold must have a source."""
        generator = torch.Generator().manual_seed(seed)
        head = cls(lists.inputs.shape[2])
        sample = lists.inputs[:_SAMPLED_SOURCES][lists.is_valid[:_SAMPLED_SOURCES]]
        deviation = sample.std(0)
        head.mean.copy_(sample.mean(0))
        head.scale.copy_(torch.where(deviation > 1e-4, 1 / deviation, 0))  # an input that never varied never counts
        head.hidden_weight.data.normal_(std=len(head.mean) ** -0.5, generator=generator)
        rows = head._standardised(lists.inputs)
        offsets = torch.where(lists.is_valid, 0, _MASKED_LOGIT)
        seen = [(lists.folds != fold).nonzero().flatten() for fold in range(FOLDS)]

        # `torch.optim.AdamW` would take seconds to import torch's compiler.
        weights = nn.utils.parameters_to_vector(head.parameters()).detach()
        nn.utils.vector_to_parameters(weights, head.parameters())
        gradient, exp_avg, exp_avg_sq = torch.zeros(3, len(weights))
        state = AdamState(weights, gradient, exp_avg=exp_avg, exp_avg_sq=exp_avg_sq, steps=torch.zeros(()))
        weight_decay = min(_FEW_SOURCES / len(rows), 1.0)
        size = (_SOURCES_PER_STEP,)
        for step in range(_STEPS):
            draws = [rows_seen[torch.randint(len(rows_seen), size, generator=generator)] for rows_seen in seen]
            batch = torch.stack(draws)
            log_chances = (head._logits(rows[batch]) + offsets[batch]).log_softmax(2)
            loss = -(log_chances * lists.gains[batch]).sum()
            gradient.copy_(nn.utils.parameters_to_vector(torch.autograd.grad(loss, list(head.parameters()))))
            adamw(state, _RATE * (1 - step / _STEPS), weight_decay)
        return head.requires_grad_(False)

    def to_bytes(self) -> bytes:
        return safetensors.torch.save({name: tensor.clone() for name, tensor in self.state_dict().items()})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        tensors = safetensors.torch.load(data)
        head = cls(len(tensors["mean"]))
        head.load_state_dict(tensors)
        return head.requires_grad_(False)
