"""The optimiser: from a loss to new weights, the same on every worker."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from pipeline.device import narrowed
from pipeline.group import Group
from pipeline.model.sage import Sage
from pipeline.training.schedule import Schedule


class Learner:
    """A network's weights as one vector, with their gradient and Adam's state: one all-reduce and one update a step."""

    def __init__(
        self, network: Sage, schedule: Schedule, weight_decay: float, group: Group, bfloat16: bool = False
    ) -> None:
        self.network, self.schedule, self.group = network, schedule, group
        self._parameters = {name: tensor for name, tensor in network.named_parameters() if tensor.requires_grad}
        self.weights = nn.utils.parameters_to_vector(self._parameters.values()).detach()
        nn.utils.vector_to_parameters(self.weights, self._parameters.values())  # they are views of it from here on
        self._message = self.weights.new_zeros(len(self.weights) + 1)  # the gradient, and then the loss
        self.weights.grad = self._message[:-1]
        self.loss_sum = self.weights.new_zeros((), dtype=torch.float64)
        self._decay, self._bfloat16 = weight_decay, bfloat16
        self._moments = {name: torch.zeros_like(self.weights) for name in ("exp_avg", "exp_avg_sq")}
        self._steps = self.weights.new_zeros(())

    @property
    def state(self) -> dict[str, Tensor]:
        """The tensors themselves that a checkpoint must hold."""
        buffers = {f"buffer.{name}": tensor for name, tensor in self.network.named_buffers()}
        return {"weights": self.weights, "loss_sum": self.loss_sum, "step": self._steps, **self._moments, **buffers}

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state.items():
            tensor.copy_(state[name])

    def snapshot(self) -> Tensor:
        """A copy of all that decides the network's output: its weights, and buffers such as BatchNorm's statistics."""
        return torch.cat([self.weights, *(tensor.flatten().float() for tensor in self.network.buffers())])

    def load_snapshot(self, snapshot: Tensor) -> None:
        tensors = [self.weights, *self.network.buffers()]
        for tensor, values in zip(tensors, snapshot.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(values.view_as(tensor))

    def share_buffers(self) -> None:
        """A collective: every worker takes the first one's buffers, as under DistributedDataParallel."""
        for tensor in self.network.buffers():
            self.group.broadcast_(tensor, 0)

    def learn(self, loss: Callable[[], Tensor]) -> None:
        """A collective: one step down the sum of the workers' `loss()`, which must use the network."""
        value, gradients = self._mixed_precision(loss) if self._bfloat16 else self._full_precision(loss)
        torch.cat([part.detach().flatten() for part in (*gradients, value)], out=self._message)
        self.group.sum_(self._message)
        self.update()

    def _full_precision(self, loss: Callable[[], Tensor]) -> tuple[Tensor, tuple[Tensor, ...]]:
        value, parameters = loss(), list(self._parameters.values())
        return value, torch.autograd.grad(value, parameters, allow_unused=True, materialize_grads=True)

    def _mixed_precision(self, loss: Callable[[], Tensor]) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The weights are cast to bfloat16 all at once. Autocast alone would cast each one, and each gradient back."""
        narrow = self.weights.bfloat16().requires_grad_()
        parts = narrow.split([tensor.numel() for tensor in self._parameters.values()])
        swapped = {
            f"network.{name}": part.view_as(tensor)
            for (name, tensor), part in zip(self._parameters.items(), parts, strict=True)
        }
        with narrowed(narrow.device, True):
            value = torch.func.functional_call(_Caller(self.network), swapped, (loss,))
        return value, (torch.autograd.grad(value, narrow)[0].float(),)

    def update(self) -> None:
        rate: float | Tensor = self.schedule.learning_rate
        if warmup := self.schedule.warmup_steps:
            rate = (self._steps + 1).clamp_(max=warmup).mul_(rate / warmup)  # on the device, so that it is captured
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
            lr=rate,
            weight_decay=self._decay,
            eps=1e-8,
            maximize=False,
        )
        self.loss_sum += self._message[-1]


class _Caller(nn.Module):
    """`functional_call` swaps a module's parameters only while its `forward` runs. This one's runs any function."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, function: Callable[[], Tensor]) -> Tensor:
        return function()
