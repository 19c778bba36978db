"""Scores what a night published against what then happened, and says when a model has worn out."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partitioning.formats.graph import FEATURES, TIME, Graph
from partitioning.formats.id_hashes import HashIndex, hash_ids
from partitioning.formats.manifest import Scores
from partitioning.formats.manifest.grades import Awaiting, Grade
from partitioning.formats.times import visible_before

_RESAMPLES = 30
_CALIBRATION_BINS = 10
_RECENT_GRADES = 7
_KEPT_SHARE = 0.75  # of what was promised above chance
_LOST_R2 = 0.15
_TOTAL_FACTOR = 1.25
_FEWEST_ROWS = 50


def grade_predictions(awaiting: Awaiting, published: pa.Table, labels: pa.Table, date: str) -> Grade | None:
    """Joins the `id`, `prediction` and `score` of a night with the `id` and `label` of its window.

    An entity without a label is left out, as it is in training.
    """
    from sklearn import metrics  # it takes a second, and most nights have nothing to grade

    places = HashIndex(hash_ids(labels["id"].combine_chunks())).find(hash_ids(published["id"].combine_chunks()))
    truth = labels["label"].take(places[places >= 0])
    published = published.filter(places >= 0)
    kind = awaiting.published.kind
    if kind == "numbers":
        is_finite = pc.is_finite(truth)
        truth = truth.filter(is_finite)
        published = published.filter(is_finite)
    if not len(truth):
        return None
    predicted = published["score"].to_numpy()
    if kind == "numbers":
        actual = truth.to_numpy()
    elif kind == "two classes":
        actual = pc.equal(truth, awaiting.positive_class).to_numpy().astype(float)
    else:
        actual = pc.equal(truth, published["prediction"].cast(truth.type)).to_numpy().astype(float)

    def followed(rows: np.ndarray) -> float | None:
        if kind == "classes":
            return float(actual[rows].mean())
        if not np.ptp(actual[rows]):
            return None
        metric = metrics.r2_score if kind == "numbers" else metrics.roc_auc_score
        return float(metric(actual[rows], predicted[rows]))

    scores: Scores = {awaiting.published.metric: followed(np.arange(len(actual)))}
    if kind == "numbers":
        scores["mae"] = float(np.abs(predicted - actual).mean())
    else:
        bins = (predicted * _CALIBRATION_BINS).astype(int).clip(max=_CALIBRATION_BINS - 1)
        scores["calibration_error"] = float(np.abs(np.bincount(bins, predicted - actual)).sum() / len(actual))
    if kind != "classes":
        scores["predicted_total"] = float(predicted.sum())
        scores["actual_total"] = float(actual.sum())
        scores["total_error"] = float(np.linalg.norm(predicted - actual))  # the standard error of their difference
    error = _bootstrap_error(followed, len(actual))
    return Grade(published=awaiting.published, graded_on=date, rows=len(actual), scores=scores, error=error)


def _bootstrap_error(metric: Callable[[np.ndarray], float | None], num_rows: int) -> float:
    random = np.random.default_rng(0)
    values = [metric(random.integers(num_rows, size=num_rows)) for _ in range(_RESAMPLES)]
    return float(np.std([value for value in values if value is not None] or [0.0]))


def grade_recommendations(awaiting: Awaiting, published: pa.Table, graph: Graph, date: str) -> Grade | None:
    """Scores the `src` and `dst` of a night's lists, for the sources that have had anything in its period."""
    edge_set = graph.predicted(awaiting.relation)
    ends = []
    for name, node_set in [("src", edge_set.src), ("dst", edge_set.dst)]:
        hashes, places = np.unique(hash_ids(published[name].combine_chunks()), return_inverse=True)
        ends.append(node_set.find(hashes)[places])
    src, dst = ends
    edges = graph.edges_from(edge_set, np.unique(src[src >= 0]))
    quantity_place = graph.manifest.relations[edge_set.relation].quantity_place
    if quantity_place is not None:  # a return is no purchase
        edges = edges.where(~(edges.edata[FEATURES][:, quantity_place] < 0))
    pairs = edges.src.astype(np.int64) << 32 | edges.dst
    was_known = edges.edata[TIME] < visible_before(awaiting.at, edge_set.delay)
    wanted = np.unique(pairs[~was_known & (edges.edata[TIME] < awaiting.due)])
    if not awaiting.include_linked:
        wanted = np.setdiff1d(wanted, pairs[was_known])
    if not len(wanted):
        return None
    _, source_of_pair, counts = np.unique(wanted >> 32, return_inverse=True, return_counts=True)
    hits = np.bincount(source_of_pair, np.isin(wanted, src << 32 | dst))
    recalls = hits / counts
    scores: Scores = {
        awaiting.published.metric: float(recalls.mean()),
        f"precision_at_{awaiting.k}": float(hits.mean() / awaiting.k),
    }
    error = float(recalls.std() / len(recalls) ** 0.5)
    return Grade(published=awaiting.published, graded_on=date, rows=len(recalls), scores=scores, error=error)


def why_retrain(grades: list[Grade], model: str) -> str | None:
    """Says what is wrong, if a model's latest grades are clearly worse than it promised.

    The windows of successive nights overlap, so their mean is taken to be no surer than one of them.
    """
    for kind in dict.fromkeys(grade.published.kind for grade in grades):
        own = [grade for grade in grades if grade.published.model == model and grade.published.kind == kind]
        own = [grade for grade in own if grade.rows >= _FEWEST_ROWS and grade.score is not None]
        recent = [grade for grade in own[-_RECENT_GRADES:] if grade.published.metric == own[-1].published.metric]
        problem = recent and (_lost_score(recent) or _wrong_total(recent))
        if problem:
            first = recent[0].published.date
            last = recent[-1].published.date
            nights = f"the night of {last}" if first == last else f"the nights from {first} to {last}"
            return f"It is time to train again: on {nights}, {problem}."
    return None


def _lost_score(grades: list[Grade]) -> str | None:
    published = grades[-1].published
    if published.promised is None:
        return None
    chance = 0.5 if published.kind == "two classes" else 0.0
    lowest = chance + _KEPT_SHARE * (published.promised - chance)
    if published.kind == "numbers":
        lowest = published.promised - _LOST_R2
    score = np.mean([grade.score or 0.0 for grade in grades])
    if score + 2 * np.mean([grade.error for grade in grades]) >= min(lowest, published.promised):
        return None
    return f"the {published.metric} was {score:.3f}, where training had promised {published.promised:.3f}"


def _wrong_total(grades: list[Grade]) -> str | None:
    if not grades[-1].published.adds_up:
        return None
    predicted, actual, error = (
        np.mean([grade.scores[name] or 0.0 for grade in grades])
        for name in ("predicted_total", "actual_total", "total_error")
    )
    if abs(predicted - actual) <= (_TOTAL_FACTOR - 1) * min(abs(predicted), abs(actual)) + 2 * error:
        return None
    return f"the scores added up to {predicted:,.0f} a night, and what happened to {actual:,.0f}"
