"""The three stages from a global batch to a worker's input: take its share, sample, and read the features.

They are separate so that a runner can do some ahead of the step, and the rest inside a CUDA graph.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pipeline.sampling.batch import Batch, Recipe, Sample
from pipeline.sampling.keys import Keys
from pipeline.stores.store import Store


@dataclass(frozen=True)
class Share:
    seeds: Tensor
    weights: Tensor  # of each seed in the loss: one over the size of the global batch, or zero for padding
    key: Tensor


@dataclass(frozen=True)
class Sampled:
    seeds: Tensor
    weights: Tensor
    keys: Keys
    sample: Sample


@dataclass(frozen=True)
class Loaded:
    seeds: Tensor
    weights: Tensor
    keys: Keys
    batch: Batch


@dataclass(frozen=True)
class Loader:
    store: Store
    recipe: Recipe
    expand: Callable[[Store, Tensor, Keys], Tensor] | None = None  # from the seeds to all nodes that are to be embedded
    padded_to: int = 0  # seeds

    def with_fixed_shapes(self, seeds: int) -> "Loader":
        """A loader whose tensors have the same shapes for every batch, given that no share has more than `seeds`."""
        return replace(self, recipe=replace(self.recipe, fixed_shapes=True), padded_to=seeds)

    def load(self, batch: Tensor, key: int) -> Loaded:
        return self.read(self.sample(self.share(batch, key)))

    def share(self, batch: Tensor, key: int) -> Share:
        seeds = self.store.share(batch)
        weights = torch.full((len(seeds),), 1 / len(batch), device=seeds.device)
        if (padding := self.padded_to - len(seeds)) > 0:
            seeds = torch.cat([seeds, batch[:1].expand(padding)])
            weights = torch.cat([weights, weights.new_zeros(padding)])
        return Share(seeds, weights, torch.full((), key, device=seeds.device))

    def sample(self, share: Share) -> Sampled:
        keys = Keys.of(share.key, len(self.recipe.fanouts))
        nodes = self.expand(self.store, share.seeds, keys) if self.expand else share.seeds
        return Sampled(share.seeds, share.weights, keys, self.recipe.sample(self.store, nodes, keys))

    def read(self, sampled: Sampled) -> Loaded:
        return Loaded(sampled.seeds, sampled.weights, sampled.keys, self.recipe.read(self.store, sampled.sample))
