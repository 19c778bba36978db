"""--objective supervised: learning from labelled nodes, or from the rows of a targets table."""

import math
from dataclasses import dataclass, replace

import pyarrow as pa
import torch
from torch import Tensor

from partitioning.formats.graph import SPLITS, TEST, TRAIN, VAL
from partitioning.formats.manifest import Scores
from partitioning.io import InputError, log
from pipeline.config.registry import HEADS, LOSS
from pipeline.config.settings import TrainSettings
from pipeline.heads.head import LabelHead
from pipeline.heads.labels import Classes
from pipeline.heads.metrics import mean_over_workers
from pipeline.nn.model import Model
from pipeline.runtime.process_group import ProcessGroup
from pipeline.stores import Seeds, View, Worker
from pipeline.tasks.evaluator import Computed, Evaluator
from pipeline.tasks.examples import Examples
from pipeline.tasks.labels import Labels, default_head, fit_label_kind, read_labels
from pipeline.tasks.objective import Objective
from pipeline.tasks.subsets import take_evenly
from pipeline.tasks.task import Evaluation, Split, Task, warn_of_no_validation

_MAX_VALIDATION_NODES = 200_000  # after each epoch; the final scores are of all
_MANY_CLASSES = 10
_RECENCY = 2.0
_OFFSET = 16.0
_NARROWEST_FOR_OFFSET = 16


class LabelObjective(Objective[LabelHead, Seeds]):
    """The head's own loss, on each seed's embedding and label."""

    def loss(self, head: LabelHead, z: Tensor, seeds: Seeds, loss_weights: Tensor) -> Tensor:
        outputs = head(z[: len(seeds)])
        return (head.loss(outputs, seeds.known_labels) * loss_weights).sum()


class ForecastObjective(LabelObjective):
    """The same for rows with a history, whose model is asked about later times than it has learnt from.

    A row counts for more the later it is: the last for about seven times as much as the first.

    Args:
        times: Those of this worker's training rows.
        group: The workers. Making one is a collective.
    """

    def __init__(self, times: Tensor, group: ProcessGroup) -> None:
        first = min(group.all_gather_object(float(times.numpy().min(initial=math.inf))))
        self._last = max(group.all_gather_object(float(times.numpy().max(initial=-math.inf))))
        self._rate = _RECENCY / (self._last - first) if self._last > first else 0.0
        self._mean_weight = mean_over_workers(self._weights(times).numpy(), group) or 1.0

    def _weights(self, times: Tensor) -> Tensor:
        return (self._rate * (times - self._last)).clamp(max=0).exp()

    @torch.no_grad()
    def init_layers(self, model: Model) -> None:
        """Starts the model where its output is about linear in the encoded history.

        The embedding is normalised, which would bend a large customer's forecast toward an ordinary one's. So its first
        value starts far larger than the rest, and nearly fixes its length. The head starts larger by as much.
        """
        if model.pairs or model.layers.is_residual:  # the history then takes another path to the head
            return
        if not model.history_layers or model.layers.dim < _NARROWEST_FOR_OFFSET:
            return
        assert isinstance(model.head, LabelHead)
        for layer in model.history_layers.values():
            layer.get_parameter("fc_out.bias")[0] = _OFFSET
        model.head.weight.mul_(_OFFSET)
        model.head.weight[:, 0] = 0

    def loss(self, head: LabelHead, z: Tensor, seeds: Seeds, loss_weights: Tensor) -> Tensor:
        assert seeds.times is not None
        recency = (self._weights(seeds.times) / self._mean_weight).float()
        return super().loss(head, z, seeds, loss_weights * recency)


@dataclass(frozen=True)
class LabelEvaluator(Evaluator):
    """The head's own metrics, on some labelled seeds."""

    head: LabelHead
    seeds: Seeds

    def seed_lists(self) -> list[Seeds]:
        return [self.seeds]

    def outputs(self, z: Tensor, seeds: Seeds) -> Tensor:
        return self.head.summarize(self.head(z).float(), seeds.known_labels)

    def score(self, computed: list[Computed], group: ProcessGroup) -> Scores:
        seeds, summaries = computed[0]
        return self.head.score(summaries.numpy(), seeds.known_labels.numpy(), group)


def supervised_task(worker: Worker, settings: TrainSettings, examples: Examples) -> Task:
    """Reads the labels, and returns the task of learning them with the head of --task. A collective."""
    head_name = settings.task or default_head(examples)
    kind = fit_label_kind(examples, head_name, settings.positive_class, worker.group)
    labels = read_labels(examples, kind, worker.group)
    task = label_task(labels, settings, head_name)
    if isinstance(kind, Classes):
        _log_odd_classes(kind, labels, could_be_numbers=not settings.task and examples.labels.type == pa.int64())
    times = task.seeds.times
    has_history = settings.history and worker.graph.manifest.timed
    if has_history and times is not None:
        task = replace(task, objective=ForecastObjective(times, worker.group))
    assert isinstance(task.head, LabelHead)
    return replace(task, split=label_split(worker, settings, labels, task.head))


def label_task(labels: Labels, settings: TrainSettings, head_name: str = "classification") -> Task:
    """Returns the task of learning some labels, with nothing hidden and nothing scored. A collective."""
    head = HEADS[head_name].load().fit(labels.for_training(), settings)
    if settings.metric and settings.metric not in (*head.metric_names, LOSS):
        raise InputError(
            f"--metric {settings.metric} needs two classes. With these labels, use {' or '.join(head.metric_names)}."
        )
    return Task(
        seeds=labels.seeds(labels.of_split(TRAIN)),
        split=Split(),
        objective=LabelObjective(),
        head=head,
        metric=head.metric_names[0],
        labels=labels,
    )


def label_split(worker: Worker, settings: TrainSettings, labels: Labels, head: LabelHead) -> Split:
    """Hides from training what --inductive and the labels' times forbid, and scores the other labels. A collective."""
    group = labels.group
    training_view = View(labels.node_type if settings.inductive else None, before=_end_of_training(worker, labels))

    def evaluation(split: str, numbers: Tensor) -> Evaluation:
        return Evaluation(split, LabelEvaluator(head, labels.seeds(numbers)), View())

    held_out = {split: labels.of_split(SPLITS[split]) for split in ("val", "test")}
    held_out = {split: numbers for split, numbers in held_out.items() if group.total(len(numbers))}
    validated = take_evenly(labels.of_split(VAL), _MAX_VALIDATION_NODES, group)
    why_no_validation = labels.kind.why_unscorable(labels.values_of(validated), "validation", group)
    if why_no_validation:
        warn_of_no_validation(why_no_validation)
    if "test" in held_out:
        why_no_test = labels.kind.why_unscorable(labels.values_of(held_out["test"]), "test", group)
        if why_no_test:
            log.warning("%s, so the test scores say little.", why_no_test)
    return Split(
        training_view=training_view,
        validation=None if why_no_validation else evaluation("val", validated),
        final=[evaluation(split, numbers) for split, numbers in held_out.items()],
    )


def _end_of_training(worker: Worker, labels: Labels) -> float | None:
    """Returns the time of the last training row, since none could see a later edge. A collective."""
    times = labels.seeds(labels.of_split(TRAIN)).times
    if times is not None and worker.graph.manifest.has_history:
        return max(labels.group.all_gather_object(float(times.numpy().max(initial=-math.inf))))
    if worker.graph.manifest.timed:
        log.warning(
            "The edges have times but the node labels do not, so each label sees all edges. If a label was known "
            "before the last edge, that is leakage: give the labels with their times in --targets."
        )
    return None


def _log_odd_classes(classes: Classes, labels: Labels, could_be_numbers: bool) -> None:
    """Tells of classes that may be amounts, and of held-out ones that training lacks. A collective."""
    if could_be_numbers and len(classes.names) > _MANY_CLASSES:
        log.info("The labels are %d classes. If they are amounts, give --task regression.", len(classes.names))
    held_out = torch.cat([labels.of_split(VAL), labels.of_split(TEST)])
    num_unseen = classes.count_unseen(labels.values_of(held_out), labels.group)
    if num_unseen:
        log.warning(
            f"{num_unseen:,} validation and test nodes have a class that no training node has. They count as wrong, "
            "and are left out of the loss."
        )
