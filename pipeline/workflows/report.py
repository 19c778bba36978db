"""What is learnt from a trained model while the workers still hold the graph. All of it is done by collectives."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from partitioning.formats.graph import SPLITS, TEST, TRAIN, VAL
from pipeline.explanations.references import References, measure_references
from pipeline.nn.model import Model
from pipeline.reports.budget import Budget
from pipeline.reports.importance import feature_importance
from pipeline.stores import Seeds, Store
from pipeline.tasks.labels import Labels
from pipeline.training.fit import History
from pipeline.training.run import TrainingRun
from pipeline.workflows.open_stores import OpenStores

if TYPE_CHECKING:
    from pipeline.reports.baselines import BaselineRows


@dataclass(frozen=True)
class Findings:
    """What the report shows beside the model's own scores. The first two are fields of `ModelManifest`."""

    importance: dict[str, dict[str, float]] = field(default_factory=dict)
    report_rows: dict[str, dict[str, int]] = field(default_factory=dict)
    baseline_rows: "BaselineRows | None" = None  # for the baselines that the driver fits

    def manifest_fields(self) -> dict[str, Any]:
        return {"importance": self.importance, "report_rows": self.report_rows}


def typical_inputs(run: TrainingRun, model: Model, stores: OpenStores) -> dict[str, list[float]]:
    """Measures the references from which explanations start, if the model learnt from labels."""
    if run.task.labels is None:
        return {}
    return measure_references(run.worker, model, *_labelled(run, run.task.labels, TRAIN, stores))


@torch.no_grad()
def inspect_model(
    run: TrainingRun, model: Model, stores: OpenStores, history: History, references: References
) -> Findings:
    """Does the report's work on baselines and feature importance, within a budget that follows from training's cost."""
    if run.task.labels is None:
        return Findings()
    return _inspect_labels(run, run.task.labels, model, stores, references, _budget(run, model, stores, history))


def _budget(run: TrainingRun, model: Model, stores: OpenStores, history: History) -> Budget:
    store, _ = stores.in_view(run.task.split.training_view, run.task.seeds[:0])
    seeds_per_worker = history.schedule.batch_size // run.worker.group.size
    return Budget.after(model, model.layers.loader(store), history.num_steps, seeds_per_worker)


def _inspect_labels(
    run: TrainingRun, labels: Labels, model: Model, stores: OpenStores, references: References, budget: Budget
) -> Findings:
    from pipeline.reports.baselines import BaselineRows  # it imports scikit-learn, which takes a second

    splits = {split: _labelled(run, labels, split, stores) for split in (TRAIN, VAL, TEST)}
    rows = BaselineRows.gather(run.worker, model, labels, splits, budget)
    run.clock.lap("rows for baselines")
    explained = "val" if run.worker.group.total(len(labels.of_split(VAL))) else "train"
    importance, count = feature_importance(run.worker, model, *splits[SPLITS[explained]], references, budget)
    run.clock.lap("feature importance")
    return Findings(importance=importance, report_rows={"importance": {explained: count}}, baseline_rows=rows)


def _labelled(run: TrainingRun, labels: Labels, split: int, stores: OpenStores) -> tuple[Store, Seeds]:
    """Returns one split's labelled seeds, with the store of what the model may see of them."""
    view = run.task.split.training_view if split == TRAIN else run.task.split.evaluation_view
    return stores.in_view(view, labels.seeds(labels.of_split(split)))
