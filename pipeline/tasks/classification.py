"""Node classification, with one class a node or several: the task, its evaluator, its labels and its metrics."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from partitioning.formats.graph import NODE_TYPE, TEST, TRAIN, VAL, Graph
from partitioning.formats.manifest import EmbeddingsManifest, ModelManifest, Scores
from partitioning.io import InputError, log
from pipeline.nn.model import Model
from pipeline.runtime.process_group import ProcessGroup
from pipeline.settings import TrainSettings
from pipeline.stores import Seeds, View, Worker, as_tensor
from pipeline.tasks.task import NO_EARLY_STOPPING, Task, choose_metric, hidden_nodes

MAX_CLASSES = 20_000
_NO_AND_YES = {("0", "1"), ("false", "true"), ("no", "yes"), ("n", "y"), ("negative", "positive")}
_MAX_VALIDATION_NODES = 200_000  # nodes after each epoch; the final scores are of all


class NodeClassification(Task):
    """Learns from labelled nodes with a linear head and cross-entropy, or binary cross-entropy for multi-label."""

    def __init__(self, labels: "Labels", balanced: bool, device: torch.device) -> None:
        """With `balanced`, each class counts in inverse proportion to its frequency."""
        self.labels, self.seeds = labels, Seeds(NODE_TYPE, labels.nodes(TRAIN))
        known, count, multilabel = labels.values[self.seeds.nodes], len(labels.classes.names), labels.classes.multilabel
        # Only the training labels are copied, so that no other can reach a gradient.
        self._targets = torch.zeros_like(labels.values).index_copy_(0, self.seeds.nodes, known).to(device)
        sizes = known[:, :count].sum(0) if multilabel else torch.bincount(known, minlength=count)
        self._priors = (sizes + 0.5) / (len(known) + 1)
        inverses = (1 - self._priors) / self._priors if multilabel else len(known) / (count * sizes.clamp(min=1))
        self._class_weights = inverses.to(device) if balanced else None

    @classmethod
    def from_graph(cls, worker: Worker, settings: TrainSettings) -> Self:
        graph = worker.graph
        if not graph.nodes.label_type:
            raise InputError(
                f"--objective {settings.objective} needs labels, and {graph.folder} has none. Partition it with "
                "--label-column, or use --objective unsupervised."
            )
        labels = read_labels(graph, worker.own_shards(graph.nodes), worker.group)
        task, binary = (
            cls(labels, settings.class_weight == "balanced", worker.device),
            labels.classes.positive is not None,
        )
        metrics = ["average_precision", "roc_auc"] * binary + ["micro_f1", "macro_f1"]
        task.metric = choose_metric(settings, metrics, "two classes" if binary else "these labels")
        task.training_view = View(hidden_nodes(worker, settings))
        task._add_evaluators(worker.device)
        return task

    def _add_evaluators(self, device: torch.device) -> None:
        labels = self.labels
        splits = {"val": labels.nodes(VAL), "test": labels.nodes(TEST)}
        self.evaluators = {name: LabelEvaluator(labels, nodes, device) for name, nodes in splits.items() if len(nodes)}
        val = splits["val"][:: max(-(-len(splits["val"]) // _MAX_VALIDATION_NODES), 1)].contiguous()
        if reason := labels.why_unscorable(val, "validation"):
            log.warning("%s, so %s", reason, NO_EARLY_STOPPING)
        else:
            self.epoch_evaluator = LabelEvaluator(labels, val, device)
        if len(splits["test"]) and (reason := labels.why_unscorable(splits["test"], "test")):
            log.warning("%s, so the test scores say little.", reason)
        if unseen := len(labels.of_unseen_classes(torch.cat(list(splits.values())))):
            log.warning(
                f"{unseen:,} validation and test nodes have a class that no training node has. They count as wrong, "
                "and the loss is that of the others."
            )

    @staticmethod
    def new_head(dim: int, num_classes: int) -> nn.Module:
        return nn.Linear(dim, num_classes)

    def manifest_fields(self) -> dict[str, Any]:
        names, multilabel, positive = dataclasses.astuple(self.labels.classes)
        positive_class = None if positive is None else names[positive]
        return {"classes": names, "multilabel": multilabel, "positive_class": positive_class}

    @torch.no_grad()
    def init_head(self, head: nn.Module | None, start: tuple[Model, ModelManifest] | None) -> None:
        """Starts the bias at the classes' frequencies, so that the first steps need not learn that a class is rare.

        A class that the model of --init-from has too takes that model's row.
        """
        assert isinstance(head, nn.Linear)
        if self._class_weights is None:
            logs = self._priors.log()
            head.bias.copy_(self._priors.logit() if self.labels.classes.multilabel else logs - logs.mean())
        if start and start[1].classes and isinstance(old := start[0].head, nn.Linear):
            old_rows = {name: row for row, name in enumerate(start[1].classes)}
            for row, name in enumerate(self.labels.classes.names):
                if name in old_rows:
                    head.weight[row], head.bias[row] = old.weight[old_rows[name]], old.bias[old_rows[name]]

    def loss(self, head: nn.Module | None, z: Tensor, seeds: Seeds, loss_weights: Tensor) -> Tensor:
        assert head is not None
        logits = head(z[: len(seeds)]).float()
        return (_cross_entropies(logits, self._targets[seeds.nodes], self._class_weights) * loss_weights).sum()


def _cross_entropies(logits: Tensor, targets: Tensor, class_weights: Tensor | None = None) -> Tensor:
    """Returns each node's loss. `targets` are class numbers, or for multi-label rows of flags."""
    if targets.dim() == 1:
        return F.cross_entropy(logits, targets.long(), class_weights, reduction="none")
    flags = targets[:, : logits.shape[1]].float()
    return F.binary_cross_entropy_with_logits(logits, flags, reduction="none", pos_weight=class_weights).mean(1)


class LabelEvaluator:
    """Scores the head's predictions for some labelled nodes."""

    def __init__(self, labels: "Labels", nodes: Tensor, device: torch.device) -> None:
        self.nodes, self._labels = nodes, labels
        self._on_device, self._targets = nodes.to(device), labels.values[nodes].to(device)

    def outputs(self, head: nn.Module | None, z: Tensor, nodes: Tensor) -> Tensor:
        """Returns each node's loss, its likeliest class and the positive class's probability.

        For multi-label, the loss is followed by every class's probability.
        """
        assert head is not None
        classes, logits = self._labels.classes, head(z).float()
        targets = self._targets[torch.searchsorted(self._on_device, nodes)]
        if classes.multilabel:
            return torch.cat([_cross_entropies(logits, targets)[:, None], classes.probabilities(logits)], 1)
        known = targets < len(classes.names)
        confidence = classes.probabilities(logits)[:, classes.positive or 0]
        return torch.stack([_cross_entropies(logits, targets * known), logits.argmax(1).float(), confidence], 1)

    def score(self, outputs: np.ndarray) -> Scores:
        classes, truth = self._labels.classes, self._labels.values[self.nodes].numpy()
        if classes.multilabel:
            scores = classification_scores(truth, classes.decide(outputs[:, 1:]))
        else:
            scores = classification_scores(truth, outputs[:, 1].astype(np.int64), classes.positive, outputs[:, 2])
        losses = outputs[:, 0] if classes.multilabel else outputs[truth < len(classes.names), 0]
        return scores | {"loss": float(losses.mean(dtype=np.float64)) if len(losses) else None}


@dataclass(frozen=True)
class Classes:
    """The classes that a model can predict, which are the sorted values of its training labels."""

    names: list[Any]
    multilabel: bool
    positive: int | None  # with two classes, the number of the one that scores are for

    @classmethod
    def from_manifest(cls, manifest: ModelManifest | EmbeddingsManifest) -> "Classes":
        names, positive = manifest.classes or [], manifest.positive_class
        return cls(names, bool(manifest.multilabel), None if positive is None else names.index(positive))

    def match(self, label_type: str | None) -> bool:
        """Returns whether labels of an Arrow type, as a graph's manifest names it, can be of these classes."""
        kind = pa.array(self.names).type
        return label_type == str(pa.list_(kind) if self.multilabel else kind)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.float().sigmoid() if self.multilabel else logits.float().softmax(1)

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """Returns the predicted class number of each node, or for multi-label a row of booleans."""
        decided: np.ndarray = probabilities > 0.5 if self.multilabel else probabilities.argmax(1)
        return decided

    def predicted_labels(self, probabilities: np.ndarray) -> pa.Array:
        """Returns each node's prediction as the user's own label, or for multi-label a list of them."""
        decided = self.decide(probabilities)
        if not self.multilabel:
            return pa.array(self.names).take(decided)
        offsets = np.concatenate([[0], decided.sum(1).cumsum()])
        return pa.ListArray.from_arrays(offsets, pa.array(self.names).take(decided.nonzero()[1]))


@dataclass(frozen=True)
class Labels:
    """The labels of all nodes. Values that no training node has are numbered after the classes, and never predicted."""

    classes: Classes
    values: Tensor  # int32 [nodes], or for multi-label uint8 [nodes, values]
    split: Tensor  # int8 [nodes], and -1 where a node has no label

    def nodes(self, split: int) -> Tensor:
        """Returns the sorted labelled nodes of one split."""
        return (self.split == split).nonzero().flatten()

    def of_unseen_classes(self, nodes: Tensor) -> Tensor:
        """Returns those of `nodes` whose class no training node has. For multi-label that is none."""
        return nodes[:0] if self.classes.multilabel else nodes[self.values[nodes] >= len(self.classes.names)]

    def why_unscorable(self, nodes: Tensor, split: str) -> str | None:
        """Returns why scores on these nodes could not tell a good model from a bad one, or None if they could."""
        if not len(nodes):
            return f"No {split} node has a label"
        none = f"None of the {len(nodes):,} {split} nodes"
        if len(self.of_unseen_classes(nodes)) == len(nodes):
            return f"{none} has a class that a training node has"
        if self.classes.multilabel:
            return None if self.values[nodes].any() else f"{none} has any of the classes"
        if (positive := self.classes.positive) is not None and len((self.values[nodes] == positive).unique()) == 1:
            lacking = "negative" if self.values[nodes[0]] == positive else "positive"
            return f"{none} is {lacking} (the positive class is {self.classes.names[positive]!r})"
        return None


def read_labels(graph: Graph, shards: range, group: ProcessGroup, classes: Classes | None = None) -> Labels:
    """Returns all nodes' labels.

    A collective; each worker reads its `shards`. The training labels define any `classes` not given.
    """
    column = graph.nodes.read_column("label", shards).combine_chunks()
    split = np.where(column.is_valid().to_numpy(False), graph.nodes.read_column("split", shards).to_numpy(), -1)
    multilabel = pa.types.is_list(column.type)
    flat = column.flatten() if multilabel else column
    rows = pc.list_parent_indices(column).to_numpy() if multilabel else np.arange(len(column))
    rows, flat = rows[flat.is_valid().to_numpy(False)], flat.drop_null()

    everywhere = _count(flat, graph, group)
    if classes is None:
        classes = _training_classes(
            _count(flat.filter(split[rows] == TRAIN), graph, group), everywhere, multilabel, graph
        )
    names = classes.names + sorted(everywhere.keys() - set(classes.names))
    numbers = pc.index_in(flat, pa.array(names, flat.type)).to_numpy()
    values: np.ndarray
    if multilabel:
        values = np.zeros((len(column), len(names)), np.uint8)
        values[rows, numbers] = 1
    else:
        values = np.zeros(len(column), np.int32)
        values[rows] = numbers
    return Labels(
        classes, group.all_gather(as_tensor(values)), group.all_gather(torch.from_numpy(split.astype(np.int8)))
    )


def _count(labels: pa.Array, graph: Graph, group: ProcessGroup) -> dict[Any, int]:
    """Counts each label value over all workers, and refuses too many distinct ones. A collective."""
    counts: dict[Any, int] = {}
    for found in group.all_gather_object(pc.value_counts(labels)[: MAX_CLASSES + 1].to_pylist()):
        for entry in found:
            counts[entry["values"]] = counts.get(entry["values"], 0) + entry["counts"]
    if len(counts) > MAX_CLASSES:
        raise InputError(
            f"The labels of {graph.folder} have more than {MAX_CLASSES:,} distinct values, which is the limit. "
            "Check --label-column, or merge rare classes."
        )
    return counts


def _training_classes(training: dict[Any, int], everywhere: dict[Any, int], multilabel: bool, graph: Graph) -> Classes:
    """Returns the classes, given the counts of the labels in the training split and `everywhere`."""
    names = sorted(training)
    if not names:
        raise InputError(
            f"No training node of {graph.folder} has a label. Check the label and split columns of "
            f"{graph.manifest.inputs['nodes']}."
        )
    if len(names) == 1 and not multilabel:
        if training[names[0]] > 1 or len(everywhere) == 1:
            raise InputError(
                f"The training labels in {graph.manifest.inputs['nodes']} have a single class, {names[0]!r}. "
                "Label nodes of at least two classes, or check --label-column and --split-column."
            )
        log.warning("There is one labelled training node, so the model can only ever predict %r.", names[0])
    positive = None
    if len(names) == 2 and not multilabel:
        # True, yes and 1 say so themselves. Of any other two, the rarer is what one looks for.
        says_so = tuple(str(name).lower() for name in names) in _NO_AND_YES
        positive = 1 if says_so or training[names[1]] <= training[names[0]] else 0
    return Classes(names, multilabel, positive)


def classification_scores(
    truth: np.ndarray, predicted: np.ndarray, positive: int | None = None, confidence: np.ndarray | None = None
) -> Scores:
    """Returns F1 scores as scikit-learn defines them, and for two classes ROC AUC and average precision.

    `truth` and `predicted` are class numbers, or for multi-label rows of flags. `confidence` is the probability of the
    class `positive`.
    """
    if truth.ndim == 2:
        predicted = np.pad(predicted.astype(bool), [(0, 0), (0, truth.shape[1] - predicted.shape[1])])
        true_positives, denominators = (
            (truth.astype(bool) & predicted).sum(0),
            truth.sum(0, dtype=np.int64) + predicted.sum(0),
        )
    else:
        denominators = np.bincount(np.concatenate([truth, predicted]))
        true_positives = np.bincount(truth[truth == predicted], minlength=len(denominators))
    seen = denominators > 0
    scores: Scores = {
        "micro_f1": float(2 * true_positives.sum() / max(denominators.sum(), 1)),
        "macro_f1": float(np.mean(2 * true_positives[seen] / denominators[seen])) if seen.any() else 0.0,
    }
    if positive is not None and confidence is not None:
        scores |= _ranking_scores(truth == positive, confidence)
    return scores


def _ranking_scores(is_positive: np.ndarray, confidence: np.ndarray) -> Scores:
    if is_positive.all() or not is_positive.any():
        return {"roc_auc": None, "average_precision": None}
    _, level = np.unique(-confidence, return_inverse=True)  # ties stand or fall together
    found = np.concatenate([[0], np.bincount(level, is_positive).cumsum()])
    flagged = np.concatenate([[0], np.bincount(level).cumsum()])
    recall, fpr = found / found[-1], (flagged - found) / (flagged[-1] - found[-1])
    return {
        "roc_auc": float(np.sum(np.diff(fpr) * (recall[1:] + recall[:-1]) / 2)),
        "average_precision": float(np.sum(np.diff(recall) * found[1:] / flagged[1:])),
    }
