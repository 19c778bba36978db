"""One training step, from seeds to loss to new weights."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch

from pipeline.runtime.hashing import random_key
from pipeline.sampling.batches import LocalBatch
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
        compute, state = functools.partial(train_on, optimizer, task), optimizer.state_dict().values()
        captured_size = optimizer.schedule.batch_size if capture else None
        self._run = make_runner(self.loader, compute, optimizer.group, captured_size, state)

    def __call__(self, batch: LocalBatch, following: Sequence[LocalBatch] = ()) -> None:
        """The next calls must be for the batches `following`, which may be loaded ahead."""
        if self.optimizer.model.layers.kind.uses_torch_rng:
            torch.manual_seed(random_key(batch.key, self.optimizer.group.rank))
        self._run(batch, following)


def train_on(optimizer: DataParallelOptimizer, task: Task, batch: MiniBatch) -> None:
    """Runs the forward pass, the backward pass and the update on a loaded mini-batch. A collective."""
    model = optimizer.model
    if not model.layers.training:
        model.train()
    optimizer.step(lambda: task.loss(model.head, model(batch), batch.seeds, batch.loss_weights))
