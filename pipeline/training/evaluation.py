"""Feeds a task's evaluators their embeddings: from sampled neighbours after each epoch, and exact at the end."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from partitioning.formats.graph import NODE_TYPE
from partitioning.formats.manifest import Scores
from pipeline.inference.embed import Spread
from pipeline.inference.layerwise import LayerwiseInference
from pipeline.nn.model import Model
from pipeline.runtime.process_group import ProcessGroup
from pipeline.sampling.batches import Batches
from pipeline.sampling.loader import MiniBatch
from pipeline.stores import HOST, Seeds, Store, View, Worker
from pipeline.tasks.task import Evaluator, own_seeds
from pipeline.training.runners import make_runner


class Validation:
    """Scores the model after each epoch.

    The sampled neighbourhoods never change, so only the weights move the score.
    """

    def __init__(
        self, evaluator: Evaluator, model: Model, store: Store, group: ProcessGroup, batch_size: int, capture: bool
    ) -> None:
        self._evaluator, self._model, self._group = evaluator, model, group
        self._batches = Batches(store, evaluator.seeds, batch_size, ("validation",), shuffle=False)

        def outputs(batch: MiniBatch) -> Tensor:
            return evaluator.outputs(model.head, model(batch), batch.seeds)

        self._run = make_runner(model.layers.loader(store), outputs, group, batch_size if capture else None)

    @torch.no_grad()
    def __call__(self) -> Scores:
        """Returns the scores. A collective."""
        self._model.eval()
        pairs = self._batches.with_following(range(len(self._batches)))
        outputs = [self._run(batch, following)[: len(batch.seeds)].clone() for batch, following in pairs]
        return self._evaluator.score(torch.cat(outputs).cpu(), self._batches.seeds.to(HOST), self._group)


class EmbeddingSample:
    """An evaluator that gives no score, but keeps the `embeddings` of a few nodes, for the report's plot."""

    def __init__(self, nodes: np.ndarray, worker: Worker) -> None:
        self.nodes, self.embeddings = nodes, np.empty(0)
        self.seeds = own_seeds(torch.from_numpy(nodes), worker.books[NODE_TYPE].own_span)

    def outputs(self, head: nn.Module | None, z: Tensor, seeds: Seeds) -> Tensor:
        return z

    def score(self, outputs: Tensor, seeds: Seeds, group: ProcessGroup) -> Scores:
        self.embeddings = group.all_gather(outputs).numpy()
        return {}


@torch.no_grad()
def evaluate_exactly(
    evaluators: Mapping[str, Evaluator], model: Model, worker: Worker, view: View, precision: str, spread: Spread
) -> dict[str, Scores]:
    """Returns each evaluator's scores, and adds the embeddings that were computed to `spread`. A collective.

    It takes one layer-wise inference, over only the nodes and edges that the evaluators' nodes depend on.
    """
    wanted = torch.cat([each.seeds.nodes for each in evaluators.values()]).unique()
    inference = LayerwiseInference.on(worker, model, view, precision, wanted)
    embeddings, outputs = inference.run(), {name: list[Tensor]() for name in evaluators}
    for rows in list(inference.chunks()) or [slice(0, 0)]:
        spread.add(z := embeddings(rows))
        nodes = inference.nodes[rows]
        ends = torch.cat([nodes[:1], nodes[-1:] + 1]) if len(nodes) else nodes.new_zeros(2)
        for name, evaluator in evaluators.items():
            seeds = evaluator.seeds[slice(*torch.searchsorted(evaluator.seeds.nodes, ends).tolist())]
            own = z[torch.searchsorted(nodes, seeds.nodes).to(z.device)]
            outputs[name].append(evaluator.outputs(model.head, own, seeds.to(z.device)).cpu())
    return {name: each.score(torch.cat(outputs[name]), each.seeds, worker.group) for name, each in evaluators.items()}
