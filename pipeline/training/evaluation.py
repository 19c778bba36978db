"""Feeds a task's evaluators their embeddings: from sampled neighbours after each epoch, and exact at the end."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from partitioning.formats.graph import NodeSet
from partitioning.formats.manifest import Scores
from partitioning.formats.types import NodeType
from pipeline.inference.as_of import TreeInference
from pipeline.inference.embed import Spread
from pipeline.inference.layerwise import LayerwiseInference
from pipeline.nn.model import Model
from pipeline.runtime.process_group import ProcessGroup
from pipeline.sampling.batches import Batches
from pipeline.sampling.loader import MiniBatch
from pipeline.stores import HOST, Seeds, Store, View, Worker
from pipeline.tasks.task import Evaluator, own_seeds
from pipeline.training.runners import make_runner

_Lists = list[tuple[str, Seeds, list[Tensor]]]  # an evaluator's name, one list of its seeds, and their outputs


class Validation:
    """Scores the model after each epoch, from sampled neighbours.

    The sampled neighbourhoods never change, so only the weights move the score.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        lists: list[Seeds],
        model: Model,
        store: Store,
        group: ProcessGroup,
        batch_size: int,
        capture: bool,
    ) -> None:
        """`lists` are the evaluator's seeds, with any more data that the model needs."""
        self._evaluator, self._model, self._group = evaluator, model, group
        self._lists = [Batches(store, seeds, batch_size, ("validation",), shuffle=False) for seeds in lists]

        def outputs(batch: MiniBatch) -> Tensor:
            return evaluator.outputs(model.head, model(batch), batch.seeds)

        self._runners = {
            node_type: make_runner(model.layers.loader(store), outputs, group, batch_size if capture else None)
            for node_type in {seeds.node_type for seeds in evaluator.seeds}
        }

    @torch.no_grad()
    def __call__(self) -> Scores:
        """Returns the scores. A collective."""
        self._model.eval()
        done = []
        for batches in self._lists:
            results = self._runners[batches.seeds.node_type](batches, range(len(batches)))
            outputs = [rows[: len(batches[step].seeds)].clone() for step, rows in enumerate(results)]
            done.append(_with_outputs(batches.seeds, outputs).to(HOST))
        return self._evaluator.score(done, self._group)


def _with_outputs(seeds: Seeds, outputs: list[Tensor]) -> Seeds:
    return replace(seeds, data=seeds.data | {"outputs": torch.cat(outputs)})


class EmbeddingSample:
    """An evaluator that gives no score, but keeps the `embeddings` of a few nodes, for the report's plot."""

    def __init__(self, node_set: NodeSet, count: int, worker: Worker) -> None:
        self.nodes, self.embeddings = node_set.sample(count), np.empty(0)
        self.seeds = [own_seeds(node_set.type, torch.from_numpy(self.nodes), worker.books[node_set.type].own_span)]

    def outputs(self, head: nn.Module | None, z: Tensor, seeds: Seeds) -> Tensor:
        return z

    def score(self, done: list[Seeds], group: ProcessGroup) -> Scores:
        self.embeddings = group.all_gather(done[0].data["outputs"]).numpy()
        return {}


@torch.no_grad()
def evaluate_exactly(
    evaluators: Mapping[str, Evaluator],
    model: Model,
    worker: Worker,
    view: View,
    precision: str,
    spreads: Mapping[NodeType, Spread],
) -> dict[str, Scores]:
    """Returns each evaluator's scores, and adds the embeddings that were computed to their type's spread. A collective.

    It takes one layer-wise inference, over only the nodes and edges that the evaluators' nodes depend on. Seeds that
    have times of their own go through the model as trees.
    """
    lists = [(name, seeds, list[Tensor]()) for name, evaluator in evaluators.items() for seeds in evaluator.seeds]
    if timed := [each for each in lists if each[1].times is not None]:
        trees = TreeInference(worker, model, view)
        for name, seeds, outputs in timed:
            for some, z in trees.run(seeds):
                outputs.append(evaluators[name].outputs(model.head, z, some).cpu())
                if seeds.node_type in spreads:
                    spreads[seeds.node_type].add(z)
    if untimed := [each for each in lists if each[1].times is None]:
        _fill_layerwise(
            untimed, evaluators, model, LayerwiseInference.on(worker, model, view, precision, _wanted(untimed)), spreads
        )
    return {
        name: evaluator.score(
            [_with_outputs(seeds, outputs) for its, seeds, outputs in lists if its == name], worker.group
        )
        for name, evaluator in evaluators.items()
    }


def _wanted(lists: _Lists) -> dict[NodeType, Tensor]:
    return {
        node_type: torch.cat([seeds.nodes for _, seeds, _ in lists if seeds.node_type == node_type]).unique()
        for node_type in dict.fromkeys(seeds.node_type for _, seeds, _ in lists)
    }


def _fill_layerwise(
    lists: _Lists,
    evaluators: Mapping[str, Evaluator],
    model: Model,
    inference: LayerwiseInference,
    spreads: Mapping[NodeType, Spread],
) -> None:
    for node_type, embeddings in inference.run().items():
        for rows in list(inference.chunks(node_type)) or [slice(0, 0)]:
            z, nodes = embeddings(rows), inference.nodes[node_type][rows]
            if node_type in spreads:
                spreads[node_type].add(z)
            ends = torch.cat([nodes[:1], nodes[-1:] + 1]) if len(nodes) else nodes.new_zeros(2)
            for name, seeds, outputs in (each for each in lists if each[1].node_type == node_type):
                here = seeds[slice(*torch.searchsorted(seeds.nodes, ends).tolist())]
                own = z[torch.searchsorted(nodes, here.nodes).to(z.device)]
                outputs.append(evaluators[name].outputs(model.head, own, here.to(z.device)).cpu())
