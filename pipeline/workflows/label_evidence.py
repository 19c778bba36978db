"""Collects what the report of a model that learnt from labels shows of its held-out rows. All of it is collectives."""

import functools
import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from partitioning.formats.graph import SPLITS
from partitioning.formats.times import Timeline
from partitioning.formats.versions import as_of
from partitioning.tables.ids import as_json
from pipeline.config.registry import LOSS
from pipeline.config.sizing import room
from pipeline.explanations.reasons import OwnValues, strongest_columns
from pipeline.explanations.references import References
from pipeline.heads.classes import ClassHead
from pipeline.heads.head import LabelHead
from pipeline.heads.labels import Classes
from pipeline.nn.footprint import SeedTooLargeError, sample_in_pieces
from pipeline.nn.model import Model
from pipeline.reports.evidence import Evidence, Period, Rows, TopRow
from pipeline.reports.intervals import jackknife
from pipeline.stores import Seeds
from pipeline.stores.seeds import PairSeeds
from pipeline.tasks.evaluator import Computed
from pipeline.tasks.subsets import take_evenly
from pipeline.training.run import TrainingRun
from pipeline.workflows.open_stores import OpenStores

_MOST_ROWS = 100_000
_MOST_VALUES = 1 << 22
_MOST_PERIODS = 6  # of a split
_TOP_ROWS = 8
_REASONS = 3


class _Sample(NamedTuple):
    """Some of all workers' scored rows."""

    nodes: np.ndarray
    times: np.ndarray | None
    labels: np.ndarray
    summaries: np.ndarray  # as `LabelHead.summarize` gives them

    @classmethod
    def of(cls, computed: Computed, most: int, run: TrainingRun) -> "_Sample":
        group = run.worker.group
        places = take_evenly(torch.arange(len(computed.seeds)), most, group)
        seeds = computed.seeds[places].to(torch.device("cpu"))
        return cls(
            group.all_gather(seeds.nodes).numpy(),
            None if seeds.times is None else group.all_gather(_own_times(run, seeds)).numpy(),
            group.all_gather(seeds.known_labels).numpy(),
            group.all_gather(computed.outputs[places]).numpy(),
        )


@torch.no_grad()
def label_evidence(
    run: TrainingRun,
    model: Model,
    stores: OpenStores,
    scored: dict[str, Computed],
    references: References,
    num_compared: int,
) -> Evidence:
    """Takes each held-out split's exact predictions. `num_compared` is the number of test rows that the trees get."""
    head = run.task.head
    assert isinstance(head, LabelHead)
    group = run.worker.group
    metric = _leading_metric(run, head)
    evidence = Evidence(metric=metric, splits=_split_rows(run))
    if not scored:
        return evidence

    def score(sample: _Sample, rows: np.ndarray) -> float | None:
        return head.score(sample.summaries[rows], sample.labels[rows]).get(metric) if rows.any() else None

    last = list(scored)[-1]
    width = max(group.all_gather_int(scored[last].outputs.shape[-1]))
    most = min(_MOST_ROWS, _MOST_VALUES // width)
    samples = {split: _Sample.of(computed, most, run) for split, computed in scored.items()}
    compared = _Sample.of(scored[last], num_compared, run) if num_compared else samples[last]
    top_rows = _top_rows(run, model, stores, head, scored[last], references)
    if group.rank:
        return evidence

    periods = []
    timeline = _timeline(run)
    for split, sample in samples.items() if timeline else ():
        assert timeline and sample.times is not None
        predictions = _predictions(head, sample.summaries)
        for rows in _periods(sample.times):
            times = sample.times[rows]
            span = Rows(len(times), timeline.show_day(times.min()), timeline.show_day(times.max()))
            totals = None if predictions is None else _totals(head, predictions[rows], sample.labels[rows])
            periods.append(Period(split, span, score(sample, rows), totals))
    return replace(
        evidence,
        periods=periods,
        labels=samples[last].labels,
        predictions=_predictions(head, samples[last].summaries),
        confidences=_confidences(head, samples[last].summaries),
        jackknife=jackknife(compared.nodes, functools.partial(score, compared)),
        top_rows=top_rows,
    )


def _leading_metric(run: TrainingRun, head: LabelHead) -> str:
    """Returns the user's own metric, or else the one that people know best."""
    if run.spec.settings.metric in head.metric_names and run.spec.settings.metric != LOSS:
        return str(run.spec.settings.metric)
    return next((name for name in ("roc_auc", "r2", "micro_f1") if name in head.metric_names), head.metric_names[0])


def _timeline(run: TrainingRun) -> Timeline | None:
    """Returns how the rows' own times are written, if they have any."""
    if not run.task.split.target_split or not run.spec.targets or run.task.seeds.times is None:
        return None
    return run.spec.graph.manifest.timeline or Timeline(run.spec.targets.time_kind, 0, 0)


def _new_ends(run: TrainingRun, seeds: Seeds) -> tuple[Tensor, Tensor]:
    """Returns masks of the pairs whose source is new, and of those whose destination is.

    A new node stands in as node 0 at the time of the first edge.
    """
    timeline = run.spec.graph.manifest.timeline
    if not isinstance(seeds, PairSeeds) or seeds.times is None or not timeline:
        return torch.zeros(len(seeds), dtype=torch.bool), torch.zeros(len(seeds), dtype=torch.bool)
    is_new_src = (seeds.nodes == 0) & (seeds.times == timeline.earliest)
    is_new_dst = (seeds.dst_nodes == 0) & (seeds.dst_times == timeline.earliest)
    return is_new_src.cpu(), is_new_dst.cpu()


def _own_times(run: TrainingRun, seeds: Seeds) -> Tensor:
    """Returns the times of the user's rows. That of a pair of two new nodes is not kept, and is NaN."""
    assert seeds.times is not None
    if not isinstance(seeds, PairSeeds):
        return seeds.times.cpu()
    is_new_src, is_new_dst = _new_ends(run, seeds)
    return seeds.times.maximum(seeds.dst_times).cpu().masked_fill(is_new_src & is_new_dst, math.nan)


def _split_rows(run: TrainingRun) -> dict[str, Rows]:
    labels = run.task.labels
    assert labels is not None
    group = run.worker.group
    timeline = _timeline(run)
    splits = {}
    for name, split in SPLITS.items():
        seeds = labels.seeds(labels.of_split(split))
        rows = Rows(group.total(len(seeds)))
        if rows.number and timeline and seeds.times is not None:
            times = _own_times(run, seeds).numpy()
            first = min(group.all_gather_object(float(np.nanmin(times, initial=math.inf))))
            last = max(group.all_gather_object(float(np.nanmax(times, initial=-math.inf))))
            if first <= last:
                rows = Rows(rows.number, timeline.show_day(first), timeline.show_day(last))
        if rows.number:
            splits[name] = rows
    return splits


def _periods(times: np.ndarray) -> list[np.ndarray]:
    """Returns masks of the rows: one for each time, or if those are many, for stretches with about as many rows."""
    known = times[~np.isnan(times)]
    starts = np.unique(known)
    if len(starts) > _MOST_PERIODS:
        starts = np.unique(np.quantile(known, np.arange(_MOST_PERIODS) / _MOST_PERIODS, method="lower"))
    return [(times >= start) & (times < stop) for start, stop in itertools.pairwise([*starts, math.inf])]


def _predictions(head: LabelHead, summaries: np.ndarray) -> np.ndarray | None:
    """Returns what `Evidence.predictions` holds, or None where a row may have several classes."""
    if not isinstance(head.kind, Classes):
        return summaries[:, 1]
    if head.kind.multilabel or not isinstance(head, ClassHead):
        return None
    if head.kind.positive is not None:
        return head.positive_scores(summaries)
    predicted, _ = head.predicted_classes(summaries)
    return predicted


def _confidences(head: LabelHead, summaries: np.ndarray) -> np.ndarray | None:
    """Returns what `Evidence.confidences` holds."""
    if not isinstance(head, ClassHead) or head.kind.multilabel or head.kind.positive is not None:
        return None
    _, probabilities = head.predicted_classes(summaries)
    return probabilities


def _totals(head: LabelHead, predictions: np.ndarray, labels: np.ndarray) -> tuple[float, float] | None:
    if not isinstance(head.kind, Classes):
        return float(predictions.sum(dtype=np.float64)), float(labels.sum(dtype=np.float64))
    if head.kind.positive is None:
        return None
    return float(predictions.sum(dtype=np.float64)), float((labels == head.kind.positive).sum())


def _top_rows(
    run: TrainingRun, model: Model, stores: OpenStores, head: LabelHead, scored: Computed, references: References
) -> list[TopRow]:
    """For two classes, explains the rows with the highest scores, each of another node."""
    if not isinstance(head, ClassHead) or head.kind.positive is None:
        return []
    worker = run.worker
    scores = head.positive_scores(scored.outputs.numpy()) if len(scored.seeds) else np.empty(0)
    order = np.argsort(-scores, kind="stable")
    is_new_src, is_new_dst = _new_ends(run, scored.seeds)
    order = order[~(is_new_src | is_new_dst).numpy()[order]]
    _, first_of_each_node = np.unique(scored.seeds.nodes.numpy()[order], return_index=True)
    places = np.sort(order[np.sort(first_of_each_node)[:_TOP_ROWS]])

    store, seeds = stores.in_view(run.task.split.evaluation_view, scored.seeds[torch.from_numpy(places)])
    loader = replace(model.layers.loader(store), disjoint=True, random=False)
    columns: list[list[tuple[str, bool]]] = []
    try:
        for sampled in sample_in_pieces(model, loader, seeds, "attribution", room(worker.memory), worker.group):
            batch = model.eval().with_all_inputs(loader.fetch_features(sampled))
            if len(batch.seeds):
                columns += strongest_columns(worker.graph, model, batch, references, _REASONS)
    except SeedTooLargeError:
        columns = [[] for _ in places]
    stores.close()
    own = [
        _top_row(
            run, model, head.kind, seeds[row : row + 1].to(torch.device("cpu")), float(scores[place]), columns[row]
        )
        for row, place in enumerate(places)
    ]
    rows = itertools.chain.from_iterable(worker.group.all_gather_object(own))
    return sorted(rows, key=lambda row: -row.score)[:_TOP_ROWS]


def _top_row(
    run: TrainingRun, model: Model, classes: Classes, seed: Seeds, score: float, columns: list[tuple[str, bool]]
) -> TopRow:
    graph = run.worker.graph
    timeline = _timeline(run)
    time = float(seed.times[0]) if timeline and seed.times is not None else None
    ends = seed.ends() if isinstance(seed, PairSeeds) else (seed,)
    ids = [as_json(graph.node_sets[end.node_type].take(end.nodes.numpy(), "id")[0]) for end in ends]
    node_set = as_of(graph.node_sets[seed.node_type], time)
    values = OwnValues(model.encoders[seed.node_type], graph.manifest, node_set, seed)
    label = int(seed.known_labels[0])
    return TopRow(
        ids,
        timeline.show_day(time) if timeline and time is not None else None,
        score,
        classes.names[label] if label < len(classes.names) else None,
        [(name, values.show(name.removeprefix("src."), 0) if is_own else None) for name, is_own in columns],
    )
