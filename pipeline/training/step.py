"""One training step, from seeds to loss to new weights."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from pipeline.device import narrowed
from pipeline.group import Group
from pipeline.hashing import Keys
from pipeline.model.sage import Sage
from pipeline.sampling.batch import Batch, Recipe
from pipeline.stores.store import Store
from pipeline.training.objective import Objective


class Learner:
    """A network's weights as one vector, with their gradient and Adam's state: one all-reduce and one update a step."""

    def __init__(self, network: Sage, learning_rate: float, weight_decay: float, group: Group) -> None:
        self.network, self.group = network, group
        self._parameters = list(network.parameters())
        self.weights = torch.nn.utils.parameters_to_vector(self._parameters).detach()
        torch.nn.utils.vector_to_parameters(self.weights, self._parameters)  # they are views of it from here on
        self._message = self.weights.new_zeros(len(self.weights) + 1)  # the gradient, and then the loss
        self.weights.grad = self._message[:-1]
        self.loss_sum = self.weights.new_zeros((), dtype=torch.float64)
        self._rate, self._decay = learning_rate, weight_decay
        self._moments = {name: torch.zeros_like(self.weights) for name in ("exp_avg", "exp_avg_sq")}
        self._steps = self.weights.new_zeros(())

    @property
    def state(self) -> dict[str, Tensor]:
        """The tensors themselves that a checkpoint must hold."""
        return {"weights": self.weights, "loss_sum": self.loss_sum, "step": self._steps, **self._moments}

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state.items():
            tensor.copy_(state[name])

    def backward(self, loss: Tensor) -> None:
        gradients = torch.autograd.grad(loss, self._parameters, allow_unused=True, materialize_grads=True)
        torch.cat([part.detach().flatten() for part in (*gradients, loss)], out=self._message)

    def synchronise(self) -> None:
        self.group.sum_(self._message)

    def update(self) -> None:
        # The function and not the class, which imports torch's compiler: two seconds and 140 MB in every worker.
        adamw(
            [self.weights],
            [self._message[:-1]],
            [self._moments["exp_avg"]],
            [self._moments["exp_avg_sq"]],
            [],
            [self._steps],
            capturable=self.weights.is_cuda,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self._rate,
            weight_decay=self._decay,
            eps=1e-8,
            maximize=False,
        )
        self.loss_sum += self._message[-1]


@dataclass(frozen=True)
class Loaded:
    seeds: Tensor
    weights: Tensor
    keys: Keys
    batch: Batch


class Step:
    def __init__(
        self, learner: Learner, objective: Objective, store: Store, recipe: Recipe, bfloat16: bool = False
    ) -> None:
        self.learner, self.objective, self.store, self.recipe = learner, objective, store, recipe
        self._bfloat16 = bfloat16

    def __call__(self, batch: Tensor, key: int) -> None:
        """Trains on a global batch of seeds. A worker whose share is empty takes the step too."""
        self.learn(self.load_share(batch, key))

    def load_share(self, batch: Tensor, key: int) -> Loaded:
        seeds = self.store.share(batch)
        weights = torch.full((len(seeds),), 1 / len(batch), device=seeds.device)
        return self.load(seeds, weights, torch.full((), key, device=seeds.device), self.recipe)

    def load(self, seeds: Tensor, weights: Tensor, key: Tensor, recipe: Recipe) -> Loaded:
        keys = Keys(key, len(recipe.fanouts))
        nodes = self.objective.expand(self.store, seeds, keys)
        return Loaded(seeds, weights, keys, recipe.load(self.store, nodes, keys))

    def learn(self, loaded: Loaded) -> None:
        self.differentiate(loaded)
        self.learner.synchronise()
        self.learner.update()

    def differentiate(self, loaded: Loaded) -> None:
        network = self.learner.network
        with narrowed(self.store.device, self._bfloat16):
            z = network(loaded.batch, loaded.keys)
            loss = self.objective.loss(network, z, loaded.seeds, loaded.weights)
        self.learner.backward(loss)
