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
    # Validation leaves the model in eval mode, and layer-wise inference only its layers. So the layers tell. It is
    # tested first because `train()` walks through all modules, which is too slow for every step.
    if not model.layers.training:
        model.train()

    def closure() -> Tensor:
        z = model(batch)
        return task.objective.loss(model.head, z, batch.seeds, batch.loss_weights)

    optimizer.step(closure)


class TrainStep:
    """Trains on one global batch. Every worker takes every step, even one that gets none of the batch's seeds.

    1. The `NeighborLoader` takes this worker's seeds, asks the task's objective which other nodes the loss needs,
       samples their neighbourhood, and fetches its features.
    2. The model embeds those nodes, and the objective turns the embeddings into a loss, with the head.
    3. The optimizer all-reduces the gradients and updates the weights.

    That is `train_on(optimizer, task, loader.load(batch))`, which a runner may overlap or capture.

    Args:
        optimizer: The optimizer, which holds the model to train.
        task: What is being learnt. Its objective says which nodes to embed, and computes the loss.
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
        capture_batch_size = optimizer.schedule.batch_size if capture else None
        compute = functools.partial(train_on, optimizer, task)
        self._run = make_runner(
            self.loader, compute, optimizer.group, capture_batch_size=capture_batch_size, state=state
        )

    def __call__(self, batch: LocalBatch) -> None:
        """Takes a single step, with nothing loaded ahead."""
        next(self.run_steps([batch], range(1)))

    def run_steps(self, batches: Batches | Sequence[LocalBatch], steps: range) -> Iterator[int]:
        """Trains on `batches[i]` for each i in `steps`, and yields i."""
        results = self._run(batches, steps)
        uses_torch_rng = self.optimizer.model.layers.layer_class.uses_torch_rng
        for step in steps:
            if uses_torch_rng:
                torch.manual_seed(random_key(batches[step].key, self.optimizer.group.rank))
            next(results)
            yield step
