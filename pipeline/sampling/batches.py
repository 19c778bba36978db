"""Cuts seeds into global batches, of which each worker knows only its own part.

The seeds of all workers are numbered in the order of their nodes, and a seed's batch follows from its number alone. So
the batches are the same on any number of workers, although no worker holds all seeds or the whole permutation.
"""

import math
from typing import NamedTuple

import torch

from pipeline.runtime.exchange import Addressed
from pipeline.runtime.hashing import permute, random_key
from pipeline.stores import Seeds, Store


class LocalBatch(NamedTuple):
    """One worker's part of a global batch."""

    seeds: Seeds
    global_size: int  # the number of seeds on all workers together
    key: int  # the step's random key


class Batches:
    """One pass over the seeds of all workers. `batches[step]` is this worker's part of that step's batch."""

    def __init__(self, store: Store, own: Seeds, batch_size: int, key: tuple[int | str, ...], shuffle: bool) -> None:
        """Sends each seed to the worker that will train on it. A collective.

        Args:
            store: Decides which worker trains on which seed.
            own: The seeds whose nodes this worker owns, in host memory.
            batch_size: The number of seeds in a global batch. The last batch may have fewer.
            key: What the order and each step's random key are derived from, such as (random seed, "train", epoch).
            shuffle: Whether the seeds come in a random order, or in that of their nodes. In that order, the seeds of a
                batch have one owner, which in a partitioned store does all the work while the others wait.
        """
        book = store.books[own.node_type]
        first_own, self._num_seeds = book.group.position(len(own))
        self._batch_size = batch_size
        self._key = key

        # Where each of this worker's seeds comes in the whole pass, and in its batch.
        positions = torch.arange(first_own, first_own + len(own))
        if shuffle:
            positions = permute(positions, self._num_seeds, random_key(*key, "order"))
        positions_in_batch = positions % batch_size
        batch_sizes = (self._num_seeds - positions + positions_in_batch).clamp_(max=batch_size)

        ranks = store.assign(own, positions_in_batch, batch_sizes)
        columns = own.columns()
        positions, *received = book.exchange.send(Addressed(ranks, [positions, *columns.values()]))
        assigned = own.with_columns(dict(zip(columns, received, strict=True)))

        positions, order = positions.to(store.device).sort()
        self.seeds = assigned.to(store.device)[order]
        batch_starts = torch.arange(len(self) + 1, device=store.device) * batch_size
        # `tolist` also waits until a GPU has the seeds, so that another stream may read them.
        self._offsets = torch.searchsorted(positions, batch_starts).tolist()

    def __len__(self) -> int:
        return math.ceil(self._num_seeds / self._batch_size)

    def __getitem__(self, step: int) -> LocalBatch:
        seeds = self.seeds[self._offsets[step] : self._offsets[step + 1]]
        global_size = min(self._batch_size, self._num_seeds - step * self._batch_size)
        return LocalBatch(seeds, global_size, random_key(*self._key, step))
