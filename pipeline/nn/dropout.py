"""Dropout whose mask depends only on the node and a random key, so that it is the same on any number of workers."""

from dataclasses import replace

import torch
from torch import Tensor

from pipeline import kernels
from pipeline.kernels import dense
from pipeline.sampling.minibatch import MiniBatch


def keyed_dropout(h: Tensor, nodes: Tensor, key: Tensor, rate: float) -> Tensor:
    """Drops some values of `h` [N, D], whose rows belong to `nodes` [N]."""
    mix = kernels.on(h.device).mix
    width = h.shape[1]
    hash_numbers = torch.arange(-(-width // 4), device=h.device)  # one 64-bit hash gives four 16-bit draws
    draws = mix(mix(nodes ^ key)[:, None] + hash_numbers).view(torch.int16)[:, :width]
    is_kept = draws >= round(rate * 2**16) - 2**15
    return h.mul(is_kept).div_(1 - rate)


def with_input_dropout(batch: MiniBatch, rate: float) -> MiniBatch:
    """Drops some of a batch's features, and of any neighbour means."""
    key = batch.keys.dropout[0]
    features = {}
    for node_type, rows in batch.features.items():
        features[node_type] = keyed_dropout(dense(rows), batch.node_keys[node_type], ~key, rate)
    batch = replace(batch, features=dict(features))
    if batch.neighbour_means is None:
        return batch
    means = {}
    for edge_type, rows in batch.neighbour_means.items():
        destinations = batch.blocks[0][edge_type].select(batch.node_keys[edge_type[2]])[: len(rows)]
        means[edge_type] = keyed_dropout(dense(rows), destinations, key // 2, rate)
    return replace(batch, neighbour_means=dict(means))
