"""A new store, which tests/test_extending.py copies to pipeline/stores/."""

from pipeline.stores.replicated import ReplicatedStore


class InterleavedStore(ReplicatedStore):
    """Deals the seeds out to the workers in turn."""

    def assign(self, seeds, positions, batch_sizes):
        return positions % self.books[seeds.node_type].group.size
