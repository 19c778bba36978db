"""What a training run's report shows beside its scores: baselines, and some embeddings."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pipeline.evaluation.layout import MAP_NODES, Map, map_of
from pipeline.model.sage import Sage
from pipeline.stores.encoding import Encoding
from pipeline.training.labels import Labels
from pipeline.training.scores import Scores
from pipeline.worker import Worker

_MOST_NODES, _MOST_VALUES = 5000, 1 << 22
_MOST_CLASSES = 200  # beyond these, a baseline would take longer than it is worth here


class MapJudge:
    """Gives no score, and keeps a map of what it is shown."""

    def __init__(self, worker: Worker) -> None:
        self._graph, self.nodes = worker.graph, torch.from_numpy(worker.graph.sample(MAP_NODES))
        self._observed = np.empty(0)

    def observe(self, network: Sage, z: Tensor, nodes: Tensor) -> Tensor:
        return z

    def score(self, observed: np.ndarray) -> Scores:
        self._observed = observed
        return {}

    def map(self) -> Map:
        return map_of(self._graph, self.nodes.numpy(), self._observed)


def baselines(worker: Worker, labels: Labels, encoding: Encoding) -> dict[str, Scores]:
    """On a sample, so that they add seconds at most. `evaluate` has them in full."""
    from pipeline.evaluation.evaluate import probe_of, raw_features  # scikit-learn, which training does not need

    width = (encoding := replace(encoding, degrees=False)).width(worker.graph)
    nodes, probe = probe_of(labels, min(_MOST_NODES, max(_MOST_VALUES // max(width, 1), 500)))
    if not probe.possible:
        return {}
    scores = {"random": probe.score_random(0)}
    if len(labels.classes.names) <= _MOST_CLASSES and width and not labels.classes.multilabel:
        scores["raw_features"] = probe.score_vectors(raw_features(worker.graph, nodes, encoding, worker.cache))
    return scores
