"""Scores a model as `embed` would use it: by exact inference, of only the nodes that the scores depend on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from partitioning.formats.manifest import Curve, Scores
from pipeline.inference.collapse import Spread
from pipeline.inference.predictor import Predictor
from pipeline.inference.shards import ShardedSource
from pipeline.nn.model import Model
from pipeline.reports.curves import threshold_curves
from pipeline.reports.evidence import Comparison
from pipeline.reports.intervals import interval_of_mean
from pipeline.reports.projection import PROJECTED_NODES, Projection, label_column, project
from pipeline.sampling.query import Query
from pipeline.stores import Seeds, View
from pipeline.tasks.evaluator import Computed
from pipeline.tasks.subsets import own_seeds
from pipeline.tasks.supervised import LabelEvaluator
from pipeline.tasks.task import Evaluation
from pipeline.tasks.unsupervised_evaluation import LinkEvaluator
from pipeline.training.run import TrainingRun


@dataclass(frozen=True)
class FinalScores:
    """What exact inference says of a finished model."""

    by_split: dict[str, Scores]
    curves: dict[str, Curve]  # for two classes, what each threshold would flag
    spread: float  # of the embeddings of the seeds' type
    projection: Projection | None  # for the report's plot, on the first worker
    labelled: dict[str, Computed]  # each split's labelled rows, with the head's summaries
    against_degree: Comparison | None  # for the report of a model that learnt from neither labels nor lists

    def manifest_fields(self) -> dict[str, Any]:
        scores = {split: self.by_split.get(split) for split in ("val", "test")}
        return scores | {"curves": self.curves, "spread": self.spread}


class _Request(NamedTuple):
    """Some lists of a worker's own seeds, and what is kept of their embeddings."""

    seed_lists: list[Seeds]
    outputs: Callable[[Tensor, Seeds], Tensor]

    @classmethod
    def of(cls, evaluation: Evaluation) -> "_Request":
        return cls(evaluation.evaluator.seed_lists(), evaluation.evaluator.outputs)


def score_exactly(run: TrainingRun, model: Model, evaluation: Evaluation) -> Scores:
    """Returns one evaluation's scores. A collective."""
    (computed,) = _compute(run, model, evaluation.view, [_Request.of(evaluation)])
    return evaluation.evaluator.score(computed, run.worker.group)


def final_scores(run: TrainingRun, model: Model) -> FinalScores:
    """Scores all of the task's held-out examples. A collective.

    Those of the evaluation view share one pass over the graph, with the report's plot and the check for collapse.
    """
    worker = run.worker
    split = run.task.split
    node_set = worker.graph.node_sets[run.task.seeds.node_type]
    shared = [evaluation for evaluation in split.final if evaluation.view == split.evaluation_view]
    requests = [_Request.of(evaluation) for evaluation in shared]
    plotted = node_set.sample(PROJECTED_NODES) if run.spec.report or not shared else None
    if plotted is not None:
        own_plotted = own_seeds(node_set.type, torch.from_numpy(plotted), worker.books[node_set.type].own_span)
        requests.append(_Request([own_plotted], lambda z, _seeds: z))
    spread = Spread(run.spec.settings.dim, worker.device)
    results = _compute(run, model, split.evaluation_view, requests, spread)

    projection = None
    if plotted is not None:
        embeddings = worker.group.all_gather(results.pop()[0].outputs)
        if worker.group.rank == 0 and run.spec.report:
            columns = label_column(node_set, plotted) | _predictions(run, embeddings)
            projection = project(embeddings.numpy(), columns)
    by_split: dict[str, Scores] = {}
    for evaluation, computed in zip(shared, results, strict=True):
        by_split.setdefault(evaluation.split, {}).update(evaluation.evaluator.score(computed, worker.group))
    for evaluation in split.final:
        if evaluation.view != split.evaluation_view:
            by_split.setdefault(evaluation.split, {}).update(score_exactly(run, model, evaluation))
    curves = threshold_curves(zip(shared, results, strict=True), run.spec.threshold.fixed_threshold, worker.group)
    total_spread = spread.total(worker.group, run.task.objective.min_spread, node_set.type)
    run.clock.lap("exact scores")
    labelled = {
        evaluation.split: computed[0]
        for evaluation, computed in zip(shared, results, strict=True)
        if isinstance(evaluation.evaluator, LabelEvaluator)
    }
    against_degree = None
    if run.spec.report and run.task.labels is None and shared:
        against_degree = _against_degree(run, shared[-1], results[-1], by_split[shared[-1].split])
    return FinalScores(by_split, curves, total_spread, projection, labelled, against_degree)


def _against_degree(
    run: TrainingRun, evaluation: Evaluation, computed: list[Computed], scores: Scores
) -> Comparison | None:
    """Compares a ranking of held-out edges with that by the nodes' degrees. A collective."""
    ours = scores.get("roc_auc")
    theirs = scores.get("degree_roc_auc")
    if not isinstance(evaluation.evaluator, LinkEvaluator) or ours is None or theirs is None:
        return None
    nodes, gains = evaluation.evaluator.gains_over_degree(computed, run.worker.group)
    return Comparison("roc_auc", "degree", ours, theirs, interval_of_mean(nodes, gains))


@torch.no_grad()
def _predictions(run: TrainingRun, embeddings: Tensor) -> dict[str, Any]:
    """Returns the columns of some nodes' predictions, if the model predicts for nodes."""
    head = run.task.head
    if run.task.labels is None or run.task.labelled_relation:
        return {}
    return head.columns(head.predict(head(embeddings.to(run.worker.device))).cpu().numpy())


@torch.no_grad()
def _compute(
    run: TrainingRun, model: Model, view: View, requests: Sequence[_Request], spread: Spread | None = None
) -> list[list[Computed]]:
    """Answers all requests in one pass, and adds the embeddings of the task's node type to `spread`. A collective."""
    ends = [(request, seeds) for request in requests for seeds in request.seed_lists]
    if not ends:
        return []
    predictor = Predictor(model, ShardedSource(run.worker, view, run.spec.settings.precision))
    outputs: list[list[Tensor]] = [[] for _ in ends]
    for piece in predictor.predict(*(Query((seeds,)) for _, seeds in ends)).pieces():
        request, seeds = ends[piece.end_index]
        z = piece.embeddings
        outputs[piece.end_index].append(request.outputs(z, piece.seeds.to(z.device)).cpu())
        if spread and seeds.node_type == run.task.seeds.node_type:
            spread.add(z)
    computed = (Computed(seeds, torch.cat(parts)) for (_, seeds), parts in zip(ends, outputs, strict=True))
    return [[next(computed) for _ in request.seed_lists] for request in requests]
