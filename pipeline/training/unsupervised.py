"""Learning without labels: a node's embedding should be near that of a node it meets on a short random walk.

Shapes: B this worker's seeds, G those of all workers, D the embeddings' width.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.group import Group
from pipeline.hashing import Keys, mix, top_bits
from pipeline.model.sage import Sage
from pipeline.sampling.walks import walk_ends
from pipeline.settings import TrainSettings
from pipeline.stores.store import Store
from pipeline.training.objective import Objective

_NEVER = -1e4  # the logit of a candidate that is none


class Walks:
    """What both losses share. `degrees` are those of all nodes, as training sees them."""

    def __init__(self, degrees: Tensor, settings: TrainSettings, group: Group, device: torch.device) -> None:
        self.seeds = degrees.nonzero().flatten()
        self._settings, self._group, self._walks = settings, group, (degrees > 0).to(device)

    def expand(self, store: Store, seeds: Tensor, keys: Keys) -> Tensor:
        return torch.cat([seeds, walk_ends(store, seeds, self._settings.walk_length, keys)])


class SoftmaxLoss(Walks):
    """Each seed must pick the end of its own walk from the ends of the whole batch's."""

    collective = True

    def loss(self, network: Sage, z: Tensor, seeds: Tensor, weights: Tensor) -> Tensor:
        weights, count = weights * self._walks[seeds], len(seeds)
        sizes = self._group.sizes(count) if self._group.size > 1 else [count]
        own = slice(first := sum(sizes[: self._group.rank]), first + count)
        ends = _Shared.apply(torch.cat([z[count:], weights[:, None]], 1), own, sum(sizes), self._group)  # [G, D + 1]
        logits = (z[:count] @ ends[:, :-1].T).float().div(self._settings.temperature)
        targets = torch.arange(own.start, own.stop, device=z.device)
        return (
            F.cross_entropy(logits.masked_fill(ends[:, -1] == 0, _NEVER), targets, reduction="none") * weights
        ).sum()


class PaperLoss(Walks):
    """-log s(z_u . z_v) - sum(log s(-z_u . z_n)), with s the sigmoid and negatives n drawn by degree^0.75."""

    collective = False

    def __init__(self, degrees: Tensor, settings: TrainSettings, group: Group, device: torch.device) -> None:
        super().__init__(degrees, settings, group, device)
        self._cumulative = degrees.double().pow(0.75).cumsum(0).to(device)

    def expand(self, store: Store, seeds: Tensor, keys: Keys) -> Tensor:
        """All workers draw the same negatives."""
        draws = top_bits(mix(keys.negatives + torch.arange(self._settings.negatives, device=seeds.device)), 48)
        negatives = torch.searchsorted(self._cumulative, draws.double() / 2**48 * self._cumulative[-1], right=True)
        return torch.cat([super().expand(store, seeds, keys), negatives])

    def loss(self, network: Sage, z: Tensor, seeds: Tensor, weights: Tensor) -> Tensor:
        own, ends, negatives = z.split([len(seeds), len(seeds), self._settings.negatives])
        losses = F.softplus(-(own * ends).sum(1)) + F.softplus((own @ negatives.T).float()).sum(1)
        return (losses * weights * self._walks[seeds]).sum()


class Both:
    """The sum of the two losses. An epoch goes through the seeds of either."""

    def __init__(self, supervised: Objective, walks: Objective, nodes: int, device: torch.device) -> None:
        self.seeds = torch.cat([supervised.seeds, walks.seeds]).unique()
        self._supervised, self._walks, self.collective = supervised, walks, walks.collective
        # However few of the seeds are labelled, their loss counts as much as the walks'.
        share = len(supervised.seeds) / len(self.seeds)
        self._labelled = torch.zeros(nodes).index_fill_(0, supervised.seeds, 1 / share).to(device)

    def expand(self, store: Store, seeds: Tensor, keys: Keys) -> Tensor:
        return self._walks.expand(store, seeds, keys)

    def loss(self, network: Sage, z: Tensor, seeds: Tensor, weights: Tensor) -> Tensor:
        of_labels = self._supervised.loss(network, z, seeds, weights * self._labelled[seeds])
        return of_labels + self._walks.loss(network, z, seeds, weights)


class _Shared(torch.autograd.Function):
    """All workers' rows, in such a way that each gets back the gradient that all of them found for its own."""

    @staticmethod
    def forward(context: Any, rows: Tensor, own: slice, total: int, group: Group) -> Tensor:
        context.own, context.group = own, group
        shared = rows.new_zeros(total, rows.shape[1])
        shared[own] = rows
        return group.sum_(shared)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return context.group.sum_(gradient.clone(memory_format=torch.contiguous_format))[context.own], None, None, None
