"""Feeds a task's evaluators their embeddings: from sampled neighbours after each epoch, and exact at the end."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from partitioning.formats.graph import NODE_TYPE
from partitioning.formats.manifest import Scores
from pipeline.inference.embed import Spread
from pipeline.inference.layerwise import infer_all
from pipeline.nn.model import Model
from pipeline.runtime.hashing import random_key
from pipeline.runtime.process_group import ProcessGroup
from pipeline.sampling.loader import MiniBatch
from pipeline.stores import Seeds, Store, View, Worker
from pipeline.tasks.task import Evaluator
from pipeline.training.runners import make_runner


class Validation:
    """Scores the model after each epoch.

    The sampled neighbourhoods never change, so only the weights move the score.
    """

    def __init__(
        self, evaluator: Evaluator, model: Model, store: Store, group: ProcessGroup, batch_size: int, capture: bool
    ) -> None:
        self._evaluator, self._model, self._store, self._group = evaluator, model, store, group
        self._batches = Seeds(NODE_TYPE, evaluator.nodes).to(store.device).split(batch_size)

        def outputs(batch: MiniBatch) -> Tensor:
            return evaluator.outputs(model.head, model(batch), batch.seeds.nodes)

        self._run = make_runner(model.layers.loader(store), outputs, group, batch_size if capture else None)

    @torch.no_grad()
    def __call__(self) -> Scores:
        """Returns the scores. A collective."""
        self._model.eval()
        nodes, outputs = [], []
        for number, seeds in enumerate(self._batches):
            nodes.append(self._store.local_seeds(seeds).nodes)
            outputs.append(self._run(seeds, random_key("validation", number))[: len(nodes[-1])].clone())
        return _score(self._evaluator, nodes, outputs, self._group)


class EmbeddingSample:
    """An evaluator that gives no score, but keeps the `embeddings` of its nodes, for the report's plot."""

    def __init__(self, nodes: np.ndarray) -> None:
        self.nodes, self.embeddings = torch.from_numpy(nodes), np.empty(0)

    def outputs(self, head: nn.Module | None, z: Tensor, nodes: Tensor) -> Tensor:
        return z

    def score(self, outputs: np.ndarray) -> Scores:
        self.embeddings = outputs
        return {}


@torch.no_grad()
def evaluate_exactly(
    evaluators: Mapping[str, Evaluator], model: Model, worker: Worker, view: View, precision: str, spread: Spread
) -> dict[str, Scores]:
    """Returns each evaluator's scores from one layer-wise inference, and adds all embeddings to `spread`.

    A collective.
    """
    inference, embeddings = infer_all(worker, model.eval(), view, precision)
    first = worker.books[NODE_TYPE].own_span.start
    nodes: dict[str, list[Tensor]] = {name: [] for name in evaluators}
    outputs: dict[str, list[Tensor]] = {name: [] for name in evaluators}
    for rows in list(inference.chunks(model.layers.dim)) or [slice(0, 0)]:
        spread.add(z := embeddings(rows))
        for name, evaluator in evaluators.items():
            low, high = torch.searchsorted(evaluator.nodes, first + torch.tensor([rows.start, rows.stop])).tolist()
            nodes[name].append(here := evaluator.nodes[low:high].to(z.device))
            outputs[name].append(evaluator.outputs(model.head, z[here - first - rows.start], here))
    return {name: _score(each, nodes[name], outputs[name], worker.group) for name, each in evaluators.items()}


def _score(evaluator: Evaluator, nodes: list[Tensor], outputs: list[Tensor], group: ProcessGroup) -> Scores:
    """Gathers every worker's outputs, and scores them in the order of their nodes."""
    order = group.all_gather(torch.cat(nodes).cpu()).argsort()
    return evaluator.score(group.all_gather(torch.cat(outputs).cpu())[order].numpy())
