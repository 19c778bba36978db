"""Cuts seeds into global batches, of which each worker knows only its own part.

The seeds are numbered in the order of their nodes, and a seed's batch follows from its number alone. So the batches are
the same on any number of workers, though none of them holds all seeds or the whole permutation.
"""

from typing import NamedTuple

import torch

from pipeline.runtime.exchange import Addressed
from pipeline.runtime.hashing import permute, random_key
from pipeline.stores import Seeds, Store


class LocalBatch(NamedTuple):
    """One worker's part of a global batch."""

    seeds: Seeds
    global_size: int
    key: int  # the step's random key


class Batches:
    """One pass over the seeds of all workers."""

    def __init__(self, store: Store, own: Seeds, batch_size: int, key: tuple[int | str, ...], shuffle: bool) -> None:
        """A collective. `own` has the seeds that this worker owns, on the host. `key` makes all the random keys."""
        book = store.books[own.node_type]
        (first, self._total), self._batch_size, self._key = book.group.position(len(own)), batch_size, key
        numbers = torch.arange(first, first + len(own))
        numbers = permute(numbers, self._total, random_key(*key, "order")) if shuffle else numbers
        places = numbers % batch_size
        ranks = store.assign(own, places, (self._total - numbers + places).clamp_(max=batch_size))
        columns = own.columns()
        numbers, *received = book.exchange.send(Addressed(ranks, [numbers, *columns.values()]))
        numbers, order = numbers.to(store.device).sort()
        self.seeds = own.with_columns(dict(zip(columns, received, strict=True))).to(store.device)[order]
        firsts = torch.arange(len(self) + 1, device=store.device) * batch_size
        self._starts = torch.searchsorted(numbers, firsts).tolist()  # which also waits until a GPU has the seeds

    def __len__(self) -> int:
        return -(-self._total // self._batch_size)

    def __getitem__(self, step: int) -> LocalBatch:
        seeds = self.seeds[self._starts[step] : self._starts[step + 1]]
        size = min(self._batch_size, self._total - step * self._batch_size)
        return LocalBatch(seeds, size, random_key(*self._key, step))
