"""Scores the model after each epoch, from sampled neighbours."""

import torch
from torch import Tensor

from partitioning.formats.manifest import Scores
from pipeline.nn.model import Model
from pipeline.runtime.process_group import ProcessGroup
from pipeline.sampling.batches import Batches
from pipeline.sampling.minibatch import MiniBatch
from pipeline.stores import HOST, Seeds, Store
from pipeline.tasks.evaluator import Computed, Evaluator
from pipeline.training.runners import make_runner


class Validation:
    """The sampled neighbourhoods never change, so only the weights move the score. Making one is a collective.

    Args:
        evaluator: What scores the embeddings.
        seed_lists: The evaluator's, with any further inputs that the model needs.
        model: The model that is being trained.
        store: The graph as validation may see it.
        group: The workers.
        batch_size: The seeds of a batch, over all workers.
        capture: Whether a batch is replayed as a CUDA graph.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        seed_lists: list[Seeds],
        model: Model,
        store: Store,
        group: ProcessGroup,
        batch_size: int,
        capture: bool,
    ) -> None:
        self._evaluator = evaluator
        self._model = model
        self._group = group
        self._batches = [Batches(store, seeds, batch_size, ("validation",), shuffle=True) for seeds in seed_lists]

        def outputs(batch: MiniBatch) -> Tensor:
            return evaluator.outputs(model(batch), batch.seeds)

        self._runners = {
            node_type: make_runner(
                model.layers.loader(store), outputs, group, capture_batch_size=batch_size if capture else None
            )
            for node_type in {seeds.node_type for seeds in seed_lists}
        }

    @torch.no_grad()
    def __call__(self) -> Scores:
        """Returns the scores. A collective."""
        self._model.eval()
        return self._evaluator.score([self._compute(batches) for batches in self._batches], self._group)

    def _compute(self, batches: Batches) -> Computed:
        results = self._runners[batches.seeds.node_type](batches, range(len(batches)))
        # A CUDA graph's result has rows for padding, and the next replay overwrites it.
        outputs = [rows[: len(batches[step].seeds)].clone() for step, rows in enumerate(results)]
        return Computed(batches.seeds.to(HOST), torch.cat(outputs).to(HOST))
