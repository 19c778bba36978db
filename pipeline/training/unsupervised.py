"""Learning without labels: a node's embedding should be near that of a node it meets on a short random walk.

Shapes: B this worker's seeds, G those of all workers, D the embeddings' width.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline import kernels
from pipeline.group import Group
from pipeline.hashing import top_bits
from pipeline.model.sage import Sage
from pipeline.sampling.keys import Keys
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

    def loss(self, network: Sage, z: Tensor, seeds: Tensor, weights: Tensor) -> Tensor:
        loss: Tensor = _SoftmaxOverWorkers.apply(
            z, weights * self._walks[seeds], self._settings.temperature, self._group
        )
        return loss


class PaperLoss(Walks):
    """-log s(z_u . z_v) - sum(log s(-z_u . z_n)), with s the sigmoid and negatives n drawn by degree^0.75."""

    def __init__(self, degrees: Tensor, settings: TrainSettings, group: Group, device: torch.device) -> None:
        super().__init__(degrees, settings, group, device)
        self._cumulative = degrees.double().pow(0.75).cumsum(0).to(device)

    def expand(self, store: Store, seeds: Tensor, keys: Keys) -> Tensor:
        """All workers draw the same negatives."""
        numbers = torch.arange(self._settings.negatives, device=seeds.device)
        draws = top_bits(kernels.on(seeds.device).mix(keys.negatives + numbers), 48)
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
        self._supervised, self._walks = supervised, walks
        # However few of the seeds are labelled, their loss counts as much as the walks'.
        share = len(supervised.seeds) / len(self.seeds)
        self._labelled = torch.zeros(nodes).index_fill_(0, supervised.seeds, 1 / share).to(device)

    def expand(self, store: Store, seeds: Tensor, keys: Keys) -> Tensor:
        return self._walks.expand(store, seeds, keys)

    def loss(self, network: Sage, z: Tensor, seeds: Tensor, weights: Tensor) -> Tensor:
        of_labels = self._supervised.loss(network, z, seeds, weights * self._labelled[seeds])
        return of_labels + self._walks.loss(network, z, seeds, weights)


class _SoftmaxOverWorkers(torch.autograd.Function):
    """The cross-entropy of a worker's seeds against every worker's walk ends. `z` is [2B, D]: seeds, then ends.

    An end's gradient comes from the seeds of all workers. It is worked out and all-reduced in the forward pass, because
    a CUDA graph can be interrupted for a collective only on the thread that records it, and autograd has its own.
    """

    @staticmethod
    def forward(context: Any, z: Tensor, weights: Tensor, temperature: float, group: Group) -> Tensor:
        count = len(weights)
        sizes, seeds = group.sizes(count), z[:count]
        own = slice(first := sum(sizes[: group.rank]), first + count)
        shared = z.new_zeros(sum(sizes), z.shape[1] + 1)
        shared[own] = torch.cat([z[count:], weights[:, None]], 1)
        ends, padding = group.sum_(shared)[:, :-1], shared[:, -1] == 0  # [G, D] and [G]
        logs = (seeds @ ends.T).float().div_(temperature).masked_fill_(padding, _NEVER).log_softmax(1)  # [B, G]
        slopes = logs.exp()
        slopes.diagonal(first).sub_(1)
        slopes *= weights[:, None] / temperature
        context.save_for_backward(torch.cat([(slopes @ ends).float(), group.sum_((slopes.T @ seeds).float())[own]]))
        return -(logs.diagonal(first) * weights).sum()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient * context.saved_tensors[0], None, None, None
