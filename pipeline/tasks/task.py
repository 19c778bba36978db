"""All that the training loop knows of what is being learnt.

To add a task, subclass `Task` in a file of its own and name it in `TASKS` in `pipeline/config/registry.py`.
"""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from partitioning.formats.manifest import ModelManifest, Scores, TargetSplit
from partitioning.formats.types import NodeType
from partitioning.io import InputError
from pipeline.config.settings import TrainSettings
from pipeline.nn.model import Model
from pipeline.runtime.process_group import ProcessGroup
from pipeline.sampling.loader import RandomKeys
from pipeline.sampling.query import Query
from pipeline.stores import Seeds, Store, View, Worker

NO_EARLY_STOPPING = "the last epoch's weights are kept. See --epochs."


class Evaluator(Protocol):
    """Scores a model on fixed nodes, whose outputs stay spread over the workers."""

    @property
    def seeds(self) -> list[Seeds]:
        """Lists of the nodes that it needs and this worker owns, on the host. Those without times are sorted."""

    def outputs(self, head: nn.Module | None, z: Tensor, seeds: Seeds) -> Tensor:
        """Returns one float32 row for each of some `seeds`, from their embeddings `z`.

        This may run inside a CUDA graph, so it must not wait for the host.
        """

    def score(self, done: list[Seeds], group: ProcessGroup) -> Scores:
        """Returns the metrics, and perhaps a "loss", over all workers. A collective.

        `done` has, for each list of `seeds`, those that this worker has computed, with their "outputs" as data.
        """


class Task(abc.ABC):
    """Turns examples into seeds, and the seeds' embeddings into a loss and metrics."""

    learning_rate = 0.01  # unless --learning-rate is given
    min_spread = 0.001  # embeddings that lie closer together than this are reported as collapsed

    seeds: Seeds  # those that this worker owns, sorted and on the host, with their targets as data
    metric: str  # the evaluators' score that picks the best epoch; see `LOWER_IS_BETTER`
    relation: str | None = None  # whose two ends' embeddings it trains to be compared
    target_split: TargetSplit | None = None  # if its examples are the rows of a targets table
    training_view = evaluation_view = View()
    evaluators: Mapping[str, Evaluator] = {}  # "val" and "test", where there are any, for the final scores
    epoch_evaluator: Evaluator | None = None  # for early stopping
    validates_exactly: View | None = None  # if set, that evaluator gets what inference gives in this view
    more_evaluations: Sequence[tuple[View, Mapping[str, Evaluator]]] = ()  # final scores that need other views
    capturable = True  # its part of a step has fixed shapes, and never waits for the host

    @classmethod
    @abc.abstractmethod
    def from_graph(cls, worker: Worker, settings: TrainSettings) -> "Task":
        """Reads the examples from the worker's graph, or refuses a graph that has none. A collective."""

    @staticmethod
    def new_head(dim: int, num_classes: int) -> nn.Module | None:
        """Builds the module that maps embeddings to predictions. A saved model's is built this way too."""
        return None

    def manifest_fields(self) -> dict[str, Any]:
        """Returns the fields of `ModelManifest` that say what was learnt, such as the head's classes."""
        return {}

    def init_layers(self, model: Model) -> None:  # noqa: B027
        """Sets new layers' weights before training, if the task knows better than their random ones."""

    def init_head(self, head: nn.Module | None, start: tuple[Model, ModelManifest] | None) -> None:  # noqa: B027
        """Sets a new head's weights before training. `start` is the model of --init-from."""

    def nodes_to_embed(self, store: Store, seeds: Seeds, keys: RandomKeys) -> Query:
        """Returns the nodes whose embeddings the loss needs: the seeds, and then any others."""
        return Query((seeds.bare(),))

    def loss_bytes(self, num_seeds: int, batch_size: int, dim: int) -> int:
        """Estimates the memory that its own part of a step takes, for a worker's `num_seeds` of a global batch."""
        return 0

    @abc.abstractmethod
    def loss(self, head: nn.Module | None, z: Tensor, seeds: Seeds, loss_weights: Tensor) -> Tensor:
        """Returns the sum of the seeds' losses times `loss_weights`. `z` has the embeddings of `nodes_to_embed`."""


def own_seeds(node_type: NodeType, nodes: Tensor, own_span: range) -> Seeds:
    """Returns as seeds those of some nodes that this worker owns."""
    return Seeds(node_type, nodes[(nodes >= own_span.start) & (nodes < own_span.stop)])


def take_at(own: Tensor, positions: Callable[[int], Tensor], group: ProcessGroup) -> Tensor:
    """Picks from the list of all workers' items, and returns the picks that are this worker's `own`. A collective.

    `positions` gets the length of that list.
    """
    first, total = group.position(len(own))
    picks = positions(total) - first
    return own[picks[(picks >= 0) & (picks < len(own))]]


def take_evenly(own: Tensor, most: int, group: ProcessGroup) -> Tensor:
    """Returns this worker's part of at most `most` evenly spaced items of all workers'. A collective."""
    return take_at(own, lambda total: torch.arange(min(total, most)) * max(total, most) // most, group)


def refuse_class_weight(settings: TrainSettings, objective: str) -> None:
    if settings.class_weight:
        raise InputError(f"--class-weight needs labels to learn from, and the objective is {objective}. Leave it out.")


def choose_metric(settings: TrainSettings, possible: list[str], case: str) -> str:
    """Returns --metric, or else the first of the `possible` ones. `case` describes the task, for the refusal."""
    if settings.metric and settings.metric not in possible:
        needs = "held-out edges" if settings.metric == "mrr" else "labels" if "f1" in settings.metric else "two classes"
        needs = "--objective link" if settings.metric.endswith("_at_20") else needs
        needs = "numbers to predict" if settings.metric in ("mae", "rmse", "r2") else needs
        raise InputError(f"--metric {settings.metric} needs {needs}. With {case}, use {' or '.join(possible)}.")
    return settings.metric or possible[0]
