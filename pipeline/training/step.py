"""One training step, from seeds to loss to new weights."""

import functools

import torch
from torch import Tensor

from pipeline.hashing import key_of
from pipeline.stores.store import Store
from pipeline.training.learner import Learner
from pipeline.training.loader import Loaded, Loader
from pipeline.training.objective import Objective
from pipeline.training.runners import make_runner


class Step:
    def __init__(self, learner: Learner, objective: Objective, store: Store, capture: bool = False) -> None:
        """With `capture`, the step is recorded as a CUDA graph. `can_capture` says whether it can be."""
        self.learner, self.objective = learner, objective
        network, self.learn = learner.network, functools.partial(_learn, learner, objective)
        self.loader = Loader(store, network.recipe(store.max_degree), objective.expand)
        batch_size = learner.schedule.batch_size if capture else None
        self._run = make_runner(self.loader, self.learn, learner.group, batch_size, learner.state.values())

    def __call__(self, batch: Tensor, key: int) -> None:
        """Trains on a global batch of seeds. A worker whose share is empty takes the step too."""
        if self.learner.network.stack[0].may_draw:
            torch.manual_seed(key_of(key, self.learner.group.rank))
        self._run(batch, key)


def _learn(learner: Learner, objective: Objective, loaded: Loaded) -> None:
    def loss() -> Tensor:
        embeddings = learner.network(loaded.batch, loaded.keys)
        return objective.loss(learner.network, embeddings, loaded.seeds, loaded.weights)

    learner.learn(loss)
