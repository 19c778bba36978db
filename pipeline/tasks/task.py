"""All that the training loop knows of what is being learnt.

To add a task, subclass `Task` in a file of its own and name it in `TASKS` in `pipeline/settings.py`.
"""

import abc
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from torch import Tensor, nn

from partitioning.formats.graph import TEST, VAL
from partitioning.formats.manifest import ModelManifest, Scores
from partitioning.io import InputError
from pipeline.nn.model import Model
from pipeline.sampling.loader import RandomKeys
from pipeline.settings import TrainSettings
from pipeline.stores import Seeds, Store, View, Worker

NO_EARLY_STOPPING = "the last epoch's weights are kept. See --epochs."


class Evaluator(Protocol):
    """Scores a model on fixed nodes. Workers compute `outputs` for their own, and `score` gets those of all."""

    nodes: Tensor  # those whose embeddings it needs: sorted, and the same on every worker

    def outputs(self, head: nn.Module | None, z: Tensor, nodes: Tensor) -> Tensor:
        """Returns one float32 row for each of some `nodes`, from their embeddings `z`.

        This may run inside a CUDA graph, so it must not wait for the host.
        """

    def score(self, outputs: np.ndarray) -> Scores:
        """Returns the metrics, and a "loss", as Python floats, from the rows of all its nodes in order."""


class Task(abc.ABC):
    """Turns examples into seeds, and the seeds' embeddings into a loss and metrics."""

    learning_rate = 0.01  # unless --learning-rate is given
    min_spread = 0.001  # embeddings that lie closer together than this are reported as collapsed

    seeds: Seeds  # all that an epoch goes through, the same on every worker
    metric: str  # the evaluators' score that picks the best epoch; higher is better
    training_view = evaluation_view = View()
    evaluators: Mapping[str, Evaluator] = {}  # "val" and "test", where there are any, for the final scores
    epoch_evaluator: Evaluator | None = None  # for early stopping

    @classmethod
    @abc.abstractmethod
    def from_graph(cls, worker: Worker, settings: TrainSettings) -> "Task":
        """Reads the examples from the worker's graph, or refuses a graph that has none. A collective."""

    @staticmethod
    def new_head(dim: int, num_classes: int) -> nn.Module | None:
        """Builds the module that maps embeddings to predictions. A saved model's is built this way too."""
        return None

    def manifest_fields(self) -> dict[str, Any]:
        """Returns the fields of `ModelManifest` that say what the head's outputs mean."""
        return {}

    def init_head(self, head: nn.Module | None, start: tuple[Model, ModelManifest] | None) -> None:  # noqa: B027
        """Sets a new head's weights before training. `start` is the model of --init-from."""

    def nodes_to_embed(self, store: Store, seeds: Seeds, keys: RandomKeys) -> Tensor:
        """Returns the nodes whose embeddings the loss needs: the seeds, and then any others."""
        return seeds.nodes

    @abc.abstractmethod
    def loss(self, head: nn.Module | None, z: Tensor, seeds: Seeds, loss_weights: Tensor) -> Tensor:
        """Returns the sum of the seeds' losses times `loss_weights`. `z` has the embeddings of `nodes_to_embed`."""


def hidden_nodes(worker: Worker, settings: TrainSettings) -> np.ndarray | None:
    """Returns a mask of the validation and test nodes if --inductive hides them from training. A collective."""
    if not settings.inductive:
        return None
    split = worker.all_gather_column(worker.graph.nodes, "split")
    return ((split == VAL) | (split == TEST)).numpy()


def choose_metric(settings: TrainSettings, possible: list[str], case: str) -> str:
    """Returns --metric, or else the first of the `possible` ones. `case` describes the task, for the refusal."""
    if settings.metric and settings.metric not in possible:
        needs = "held-out edges" if settings.metric == "mrr" else "labels" if "f1" in settings.metric else "two classes"
        raise InputError(f"--metric {settings.metric} needs {needs}. With {case}, use {' or '.join(possible)}.")
    return settings.metric or possible[0]
