"""A head turns embeddings into predictions. It holds all that depends on what is predicted.

To add a head, subclass `NumberHead` or `ClassHead` in a file of its own, and name it in `HEADS` in
`pipeline/config/registry.py`. `--task` then takes that name.

The data flows like this:

    z --forward--> outputs --loss--> each example's loss
                      `--predict--> predictions --metrics--> scores
                                         `--columns--> what `embed --predictions` writes

Shapes: B examples, D the embeddings' width, K the outputs of one example.
"""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from partitioning.formats.manifest import ModelManifest, Scores
from partitioning.io import InputError
from pipeline.config.registry import HEADS, head_name
from pipeline.config.settings import TrainSettings
from pipeline.heads.labels import LabelKind
from pipeline.heads.metrics import mean_over_workers
from pipeline.nn.model import Model
from pipeline.runtime.process_group import ALONE, ProcessGroup


class Head(nn.Module, abc.ABC):
    """Maps the embeddings of one node, or of a pair, to outputs, and says what those mean.

    The methods that take tensors may run inside a CUDA graph, so they must not wait for the host. Parameters and
    buffers are saved with the model.
    """

    unit: ClassVar[str]  # of the value that an explanation explains

    @classmethod
    @abc.abstractmethod
    def from_manifest(cls, manifest: ModelManifest) -> Self:
        """Builds the head of a saved model. Its tensors are loaded afterwards."""

    def manifest_fields(self) -> dict[str, Any]:
        """Returns the fields of `ModelManifest` that `from_manifest` needs."""
        return {}

    @abc.abstractmethod
    def forward(self, *ends: Tensor) -> Tensor:
        """Returns the outputs [B, K], from the embeddings [B, D] of one node or of each end of a pair."""

    @abc.abstractmethod
    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Returns each example's loss [B], from its outputs [B, K] and its label."""

    @abc.abstractmethod
    def predict(self, outputs: Tensor) -> Tensor:
        """Returns the predictions, such as probabilities or numbers in the label's units, a row for each example."""

    @abc.abstractmethod
    def metrics(self, predictions: np.ndarray, labels: np.ndarray, group: ProcessGroup = ALONE) -> Scores:
        """Returns the scores of all workers' predictions, under the names that `HEADS` lists. A collective."""

    @abc.abstractmethod
    def columns(self, predictions: np.ndarray) -> dict[str, Any]:
        """Returns the columns that users read, by name, as NumPy or Arrow arrays."""

    def explained(self, outputs: Tensor) -> Callable[[Tensor], Tensor]:
        """Returns the function that an explanation explains, from any outputs [B, K] to one value each.

        Args:
            outputs: The examples' real outputs, which may decide what is explained, such as the predicted class.
        """
        return lambda rows: self.predict(rows)[:, 0]

    def describe(self, outputs: Tensor) -> dict[str, Any]:
        """Returns what `explain` says of one example's outputs [1, K], beside its columns."""
        return {}

    def reset_parameters(self) -> None:
        """Draws random weights. A new model calls this under the run's random seed, so all workers draw the same."""
        for module in self.modules():
            if module is not self and hasattr(module, "reset_parameters"):
                module.reset_parameters()  # type: ignore[operator]

    def init_weights(self, earlier: "Head | None") -> None:
        """Improves on those random weights before training. `earlier` is the head of --init-from."""
        if earlier is not None and type(earlier) is type(self):
            self.load_state_dict(earlier.state_dict())

    def calibrate(self, scores: Scores, labels: Tensor, period_variance: float, group: ProcessGroup) -> None:
        """Adapts a trained head to the latest period. A collective.

        Args:
            scores: The head's scores on that period.
            labels: This worker's labels of it.
            period_variance: By how much the mean label has varied from one period to the next in training.
            group: The workers.
        """

    def exported(self) -> nn.Module | None:
        """Returns a plain torch module for `to_dgl`, or None if there are no weights to export."""
        return None

    @property
    def name(self) -> str:
        """Its name in `HEADS`."""
        return head_name(type(self))

    @property
    def metric_names(self) -> list[str]:
        """The metrics that may pick the best epoch, the default first."""
        return list(HEADS[self.name].metrics)


class TrainingLabels(NamedTuple):
    """What a `LabelHead` is fitted to before training."""

    kind: LabelKind
    values: Tensor  # of this worker's training examples, as `kind.encode` gives them
    where: str  # the table that they are from, for messages
    group: ProcessGroup = ALONE  # whose other workers have the other examples


class LabelHead(Head):
    """A linear head that learns from labels.

    It reads one embedding: that of a node, or the one that `PairLayer` makes of a pair.

    Args:
        dim: The embeddings' width.
        num_outputs: K.
    """

    kind: LabelKind

    def __init__(self, dim: int, num_outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(num_outputs, dim))
        self.bias = nn.Parameter(torch.zeros(num_outputs))

    @classmethod
    @abc.abstractmethod
    def fit(cls, labels: TrainingLabels, settings: TrainSettings) -> Self:
        """Builds a head for some training labels, or refuses labels that it cannot learn. A collective."""

    def forward(self, *ends: Tensor) -> Tensor:
        (z,) = ends
        return F.linear(z, self.weight, self.bias)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.Linear.reset_parameters(self)  # type: ignore[arg-type]

    def summarize(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Returns the row that validation keeps of each example: its loss, and then its predictions."""
        return torch.cat([self.loss(outputs, labels)[:, None], self.predict(outputs)], 1)

    def score(self, summaries: np.ndarray, labels: np.ndarray, group: ProcessGroup = ALONE) -> Scores:
        """Returns the metrics and the mean "loss", from what `summarize` gave on all workers. A collective."""
        scores = self.metrics(summaries[:, 1:], labels, group)
        return scores | {"loss": mean_over_workers(summaries[:, 0], group)}

    @torch.no_grad()
    def exported(self) -> nn.Module:
        num_outputs, in_features = self.weight.shape
        linear: nn.Linear = nn.utils.skip_init(nn.Linear, in_features, num_outputs)
        linear.weight.copy_(self.weight)
        linear.bias.copy_(self.bias)
        return linear


def load_head(manifest: ModelManifest) -> Head:
    """Builds the head that a saved model names, without its tensors."""
    if manifest.head not in HEADS:
        raise InputError(
            f"The model was trained with --task {manifest.head}, which this sagepipe does not have. Use the one that "
            "trained it."
        )
    head: Head = HEADS[manifest.head].load().from_manifest(manifest)
    return head


def head_of(model: Model) -> Head:
    """Returns a model's head, which the floor of `Model` knows only as a module."""
    assert isinstance(model.head, Head)
    return model.head
