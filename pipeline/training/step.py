"""One training step, from seeds to loss to new weights."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from pipeline.runtime.hashing import random_key
from pipeline.sampling.batches import Batches, LocalBatch
from pipeline.sampling.loader import MiniBatch
from pipeline.stores import Store
from pipeline.tasks.task import Task
from pipeline.training.optimizer import DataParallelOptimizer
from pipeline.training.runners import make_runner


class TrainStep:
    """Trains on one global batch. Every worker takes every step, even one that gets none of the batch's seeds.

    1. The `NeighborLoader` takes this worker's seeds, asks the task which other nodes the loss needs, samples their
       neighbourhood, and fetches its features.
    2. The model embeds those nodes, and the task turns the embeddings into a loss.
    3. The optimizer all-reduces the gradients and updates the weights.

    That is `train_on(optimizer, task, loader.load(batch))`, which a runner may overlap or capture.
    """

    def __init__(self, optimizer: DataParallelOptimizer, task: Task, store: Store, capture: bool = False) -> None:
        """With `capture`, the step is recorded as a CUDA graph. `can_capture` says whether it can be."""
        self.optimizer, self.task = optimizer, task
        self.loader = replace(optimizer.model.layers.loader(store), nodes_to_embed=task.nodes_to_embed)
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
        taken, seeds_torch = self._run(batches, steps), self.optimizer.model.layers.kind.uses_torch_rng
        for step in steps:
            if seeds_torch:
                torch.manual_seed(random_key(batches[step].key, self.optimizer.group.rank))
            next(taken)
            yield step


def train_on(optimizer: DataParallelOptimizer, task: Task, batch: MiniBatch) -> None:
    """Runs the forward pass, the backward pass and the update on a loaded mini-batch. A collective."""
    model = optimizer.model
    if not model.layers.training:
        model.train()
    optimizer.step(lambda: task.loss(model.head, model(batch), batch.seeds, batch.loss_weights))
