"""What the loop needs to know of a loss, and of a way to score a model."""

from typing import Protocol

import numpy as np
from torch import Tensor

from pipeline.model.sage import Sage
from pipeline.sampling.keys import Keys
from pipeline.stores.store import Store
from pipeline.training.scores import Scores


class Objective(Protocol):
    seeds: Tensor  # all that an epoch goes through, the same on every worker

    def expand(self, store: Store, seeds: Tensor, keys: Keys) -> Tensor:
        """The nodes whose embeddings the loss needs: `seeds`, and then any others."""

    def loss(self, network: Sage, z: Tensor, seeds: Tensor, weights: Tensor) -> Tensor:
        """This worker's part of the batch's loss. A seed weighs one over the global count, and padding nothing."""


class Judge(Protocol):
    nodes: Tensor  # whose embeddings it needs, sorted, the same on every worker

    def observe(self, network: Sage, z: Tensor, nodes: Tensor) -> Tensor:
        """What it keeps of some of those embeddings: one float32 row for each. It may not wait for the host."""

    def score(self, observed: np.ndarray) -> Scores:
        """The scores, and a `loss`, from the rows of all its nodes."""
