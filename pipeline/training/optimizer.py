"""Data-parallel AdamW: from each worker's loss to new weights that are the same on all, and its learning rate."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from partitioning.io import log
from pipeline import kernels
from pipeline.config.settings import TrainSettings
from pipeline.kernels.plain import AdamState
from pipeline.nn.model import Model
from pipeline.runtime.device import autocast
from pipeline.runtime.process_group import ProcessGroup

WARMUP_STEPS = 20  # of a scaled rate
_AVERAGING_POWER = 3  # step t counts in the average in proportion to about t to the power of one less


@dataclass(frozen=True)
class Schedule:
    """A run's global batch size and learning rate."""

    batch_size: int
    learning_rate: float
    warmup_steps: int = 0  # over which the rate rises linearly to `learning_rate`
    decay_steps: int = 0  # if set, it is also multiplied by half a wave of a cosine, which ends there at zero
    averages_weights: bool = False  # a running average of the weights is validated and kept, and not the last ones


def plan_schedule(settings: TrainSettings, default_rate: float, workers: int, num_seeds: int) -> Schedule:
    """Returns the schedule. With --batch-size-per-worker, the batch grows with `workers`.

    The rate then grows with the square root of the batch. That is the rule for Adam, whose steps do not shrink as the
    gradient's noise does. A batch stops growing once it holds all seeds, and so does the rate.

    Args:
        settings: The run's training settings.
        default_rate: The task's learning rate, for when there is no --learning-rate.
        workers: The number of workers that the run began with.
        num_seeds: The number of training examples of all workers.
    """
    rate = settings.learning_rate or default_rate
    batch_size = settings.batch_size
    warmup_steps = 0
    decay_steps = 0
    per_worker = settings.batch_size_per_worker
    if per_worker:
        batch_size = min(per_worker * workers, max(num_seeds, per_worker))
        rate *= math.sqrt(batch_size / per_worker)
        if batch_size > per_worker:
            warmup_steps = WARMUP_STEPS
    if settings.schedule == "cosine":
        steps = steps_per_epoch(settings, num_seeds, batch_size)
        decay_steps = steps * settings.cosine_epochs(steps)
        warmup_steps = max(warmup_steps, decay_steps // 10)
    if settings.warmup_steps is not None:
        warmup_steps = settings.warmup_steps
    if per_worker:
        log.info(
            "A batch has %d training examples. The learning rate is %.3g after %d steps of warm-up.",
            batch_size,
            rate,
            warmup_steps,
        )
    return Schedule(batch_size, rate, warmup_steps, decay_steps, settings.schedule == "averaged")


def steps_per_epoch(settings: TrainSettings, num_seeds: int, batch_size: int) -> int:
    steps = math.ceil(num_seeds / batch_size)
    return min(steps, settings.max_steps) if settings.max_steps else steps


class DataParallelOptimizer:
    """Does the work of `DistributedDataParallel` and `AdamW` together.

    All parameters are views of one flat vector, `weights`. So a step has one all-reduce and one fused update. Learned
    id vectors are not among them: each `IdTable` gets the gradients of the rows that the step has read.

    Args:
        model: The model to train, which is on its device already.
        schedule: The global batch size, and the learning rate of each step.
        weight_decay: AdamW's decoupled weight decay.
        group: The workers whose gradients are summed.
        bfloat16: Whether the forward and backward passes run in mixed precision.
    """

    def __init__(
        self, model: Model, schedule: Schedule, weight_decay: float, group: ProcessGroup, bfloat16: bool = False
    ) -> None:
        self.model = model
        self.schedule = schedule
        self.group = group
        self._parameters = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
        self.weights = nn.utils.parameters_to_vector(self._parameters.values()).detach()
        nn.utils.vector_to_parameters(self.weights, self._parameters.values())
        self._bucket = self.weights.new_zeros(len(self.weights) + 1)  # what is all-reduced: the gradient, then the loss
        self.gradient = self._bucket[:-1]
        self._batch_loss = self._bucket[-1]
        self.loss_sum = self.weights.new_zeros((), dtype=torch.float64)  # since it was last set to zero
        self._weight_decay = weight_decay
        self._bfloat16 = bfloat16
        self._moments = {name: torch.zeros_like(self.weights) for name in ("exp_avg", "exp_avg_sq")}
        self._steps = self.weights.new_zeros(())
        self._average = self.weights.clone() if schedule.averages_weights else None

    def state_dict(self) -> dict[str, Tensor]:
        """Returns the tensors that a step changes, themselves and not copies."""
        buffers = {f"buffer.{name}": tensor for name, tensor in self.model.stored_buffers().items()}
        state = {"weights": self.weights, "loss_sum": self.loss_sum, "step": self._steps, **self._moments, **buffers}
        if self._average is not None:
            state["average"] = self._average
        return state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])

    def snapshot(self) -> Tensor:
        """Returns a flat copy of the model's weights and buffers, such as BatchNorm's statistics."""
        return torch.cat([self.weights, *(tensor.flatten().float() for tensor in self.model.trained_buffers())])

    def load_snapshot(self, snapshot: Tensor) -> None:
        tensors = [self.weights, *self.model.trained_buffers()]
        for tensor, values in zip(tensors, snapshot.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(values.view_as(tensor))

    @contextlib.contextmanager
    def weights_to_keep(self) -> Iterator[None]:
        """Within it, the model has the running average of its weights, if the schedule takes one."""
        if self._average is None:
            yield
            return
        latest = self.weights.clone()
        self.weights.copy_(self._average)
        try:
            yield
        finally:
            self.weights.copy_(latest)

    def broadcast_buffers(self) -> None:
        """Gives every worker the first one's buffers, as `DistributedDataParallel` does. A collective."""
        for tensor in self.model.trained_buffers():
            self.group.broadcast(tensor, 0)

    def step(self, closure: Callable[[], Tensor]) -> None:
        """Takes one step down the sum of all workers' losses. A collective.

        Args:
            closure: Runs the model and returns this worker's loss. Unlike torch's, it does not call `backward`.
        """
        if self._bfloat16:
            loss, parameters = self._forward_in_bfloat16(closure)
        else:
            loss = closure()
            parameters = list(self._parameters.values())
        tables = [table for table in self.model.id_tables.values() if table.looked_up]
        id_rows = [rows for table in tables for rows in table.looked_up]
        grads = torch.autograd.grad(loss, parameters + id_rows, allow_unused=True, materialize_grads=True)

        parameter_grads = [grad.float() for grad in grads[: len(parameters)]]
        torch.cat([part.detach().flatten() for part in (*parameter_grads, loss)], out=self._bucket)
        self.group.all_reduce(self._bucket)
        self.update()

        start = len(parameters)
        for table in tables:
            stop = start + len(table.looked_up)
            table.update(list(grads[start:stop]))
            start = stop

    def _forward_in_bfloat16(self, closure: Callable[[], Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Casts the flat weights once. Autocast alone would cast each parameter, and each gradient back."""
        cast = self.weights.bfloat16().requires_grad_()
        parts = cast.split([tensor.numel() for tensor in self._parameters.values()])
        swapped = {
            f"model.{name}": part.view_as(tensor)
            for (name, tensor), part in zip(self._parameters.items(), parts, strict=True)
        }
        with autocast(cast.device, True):
            loss = torch.func.functional_call(_Caller(self.model), swapped, (closure,))
        return loss, [cast]

    def update(self) -> None:
        """Applies AdamW to `weights`, with `gradient`."""
        rate: float | Tensor = self.schedule.learning_rate
        warmup = self.schedule.warmup_steps
        decay = self.schedule.decay_steps
        if warmup:
            rate = (self._steps + 1).clamp_(max=warmup).mul_(rate / warmup)  # on the device, so that it is captured
        if decay:
            rate = (self._steps * (math.pi / 2 / decay)).cos_().square_().mul_(rate)
        state = AdamState(self.weights, self.gradient, steps=self._steps, **self._moments)
        kernels.on(self.weights.device).adamw(state, rate, self._weight_decay)
        if self._average is not None:
            self._average.lerp_(self.weights, _AVERAGING_POWER / (self._steps + (_AVERAGING_POWER - 1)))
        self.loss_sum += self._batch_loss


class _Caller(nn.Module):
    """Runs any function as its `forward`, because `functional_call` swaps parameters only while a `forward` runs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Tensor]) -> Tensor:
        return function()
