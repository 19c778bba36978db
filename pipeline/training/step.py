"""One training step, from seeds to loss to new weights."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pipeline.runtime.hashing import random_key
from pipeline.sampling.batches import Batches, LocalBatch
from pipeline.sampling.minibatch import MiniBatch
from pipeline.stores import Store
from pipeline.tasks.task import Task
from pipeline.training.optimizer import DataParallelOptimizer
from pipeline.training.runners import make_runner


def train_on(optimizer: DataParallelOptimizer, task: Task, batch: MiniBatch) -> None:
    """Runs the forward pass, the backward pass and the update on a loaded mini-batch. A collective."""
    model = optimizer.model
    if not model.layers.training:
        model.train()

    def loss() -> Tensor:
        z = model(batch)
        return task.objective.loss(model.head, z, batch.seeds, batch.loss_weights)

    optimizer.step(loss)


class TrainStep:
    """Trains on one global batch. Every worker takes every step, even one that gets none of the batch's seeds.

    1. The `NeighborLoader` takes this worker's seeds, asks the task's objective which other nodes the loss needs,
       samples their neighbourhood, and fetches its features.
    2. The model embeds those nodes, and the objective turns the embeddings into a loss, with the head.
    3. The optimizer all-reduces the gradients and updates the weights.

    That is `train_on(optimizer, task, loader.load(batch))`, which a runner may overlap or capture.

    Args:
        optimizer: It has the model.
        task: What is being learnt.
        store: The graph as training sees it.
        capture: Whether the step is recorded as a CUDA graph. `can_capture` says whether it can be.
    """

    def __init__(self, optimizer: DataParallelOptimizer, task: Task, store: Store, capture: bool = False) -> None:
        self.optimizer = optimizer
        self.task = task
        self.loader = replace(optimizer.model.layers.loader(store), nodes_to_embed=task.objective.nodes_to_embed)
        state = list(optimizer.state_dict().values())
        for table in optimizer.model.id_tables.values():
            state += [table.vectors, table.squares]
        captured_size = optimizer.schedule.batch_size if capture else None
        compute = functools.partial(train_on, optimizer, task)
        self._run = make_runner(self.loader, compute, optimizer.group, captured_size, state)

    def __call__(self, batch: LocalBatch) -> None:
        """Takes a single step, with nothing loaded ahead."""
        next(self.over([batch], range(1)))

    def over(self, batches: Batches | Sequence[LocalBatch], steps: range) -> Iterator[int]:
        """Takes the steps that have some numbers, and yields each number once that step is taken."""
        results = self._run(batches, steps)
        uses_torch_rng = self.optimizer.model.layers.layer_class.uses_torch_rng
        for step in steps:
            if uses_torch_rng:
                torch.manual_seed(random_key(batches[step].key, self.optimizer.group.rank))
            next(results)
            yield step
