"""A new store. Its line in `STORES` is:

"interleaved": "tests.extensions.store:InterleavedStore",
"""

from pipeline.stores.replicated import ReplicatedStore


class InterleavedStore(ReplicatedStore):
    """Deals the seeds out to the workers in turn."""

    def assign(self, seeds, positions, batch_sizes):
        return positions % self.books[seeds.node_type].group.size
