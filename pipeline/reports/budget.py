"""How much work the report's baselines and feature importance may take: a tenth of training's, and at least 5 seconds.

Seconds are estimated from sizes and never read off a clock, so that the same run gives the same report.
"""

from dataclasses import dataclass

from pipeline.nn.model import Model
from pipeline.sampling.loader import NeighborLoader
from pipeline.stores.encoded import MOST_SPARSE_DENSITY
from pipeline.stores.features import SparseFeatureTable

LEAST_SECONDS = 5.0
SHARE_OF_TRAINING = 0.1
# Floating-point operations a second. Those for training are a fast machine's, so that the budget errs on the low side.
_TRAINING_RATES = {"cpu": 4e11, "cuda": 1e14}
ANALYSIS_RATE = 1e11
_START_SECONDS = 1.0  # importing scikit-learn


@dataclass(frozen=True)
class Budget:
    """Estimated seconds on two CPU cores, and their shares for a model that learnt from labels."""

    seconds: float = LEAST_SECONDS

    @classmethod
    def after(cls, model: Model, loader: NeighborLoader, steps: int, seeds_per_worker: int) -> "Budget":
        """Returns the budget after training for so many steps."""
        operations = 2 * steps * _least_operations(model, loader, seeds_per_worker)  # forward and backward
        training_seconds = operations / _TRAINING_RATES[loader.store.device.type]
        return cls(max(SHARE_OF_TRAINING * training_seconds, LEAST_SECONDS))

    def _share(self, share: float) -> float:
        return share * (self.seconds - _START_SECONDS)

    @property
    def fitting_trees(self) -> float:
        return self._share(0.55)

    @property
    def neighbour_means(self) -> float:
        """For reading the trees' rows."""
        return self._share(0.15)

    @property
    def linear_model(self) -> float:
        return self._share(0.15)

    @property
    def importance(self) -> float:
        return self._share(0.15)


def layer_weights(model: Model) -> list[int]:
    """Counts the weights at each depth, input first."""
    return [sum(weight.numel() for weight in of_depth.parameters()) for of_depth in model.layers]


def _least_operations(model: Model, loader: NeighborLoader, seeds: int) -> float:
    """Estimates a forward pass from below: every weight of a layer meets each node that the layer computes."""
    store = loader.store
    weights = [count / len(store.books) for count in layer_weights(model)]  # a node meets only those of its type
    if any(isinstance(table, SparseFeatureTable) for table in store.features.values()):
        weights[0] *= MOST_SPARSE_DENSITY
    num_nodes = sum(book.num_nodes for book in store.books.values())
    operations = 0.0
    nodes = seeds
    for depth in reversed(range(len(weights))):
        operations += 2 * weights[depth] * min(nodes, num_nodes)
        nodes *= 1 + min(fanouts[depth] for fanouts in loader.fanouts.values())
    return operations
