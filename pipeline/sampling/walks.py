"""Short random walks, drawn hop by hop from a store, so that they work wherever its sampler does."""

import torch
from torch import Tensor

from pipeline import kernels
from pipeline.hashing import below
from pipeline.sampling.keys import Keys
from pipeline.stores.store import Store


def walk_ends(store: Store, seeds: Tensor, longest: int, keys: Keys) -> Tensor:
    """For each seed, where a walk of 1 to `longest` steps ends: any node that the paper would pair it with.

    A walk that comes home ends at the node before. Only a seed with no neighbours gets itself.
    """
    mix = kernels.on(seeds.device).mix
    lengths = 1 + below(mix(seeds ^ keys.walk_length), longest)
    here = ends = seeds
    for hop, key in enumerate(mix(keys.walk + torch.arange(longest, device=seeds.device))):
        block = store.sample(here, 1, key)
        here = torch.where((block.counts > 0) & (hop < lengths), block.index[:, 0], here)
        ends = torch.where(here == seeds, ends, here)
    return ends
