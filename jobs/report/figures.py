"""The reports' figures, as inline SVG."""

import collections
import io
import math
from typing import Any

import numpy as np
from matplotlib import colormaps, colors, rc_context, ticker
from matplotlib.figure import Figure

from jobs.report.page import legend, number, section, table
from jobs.report.words import metric_name
from partitioning.formats.manifest import Curve, ModelManifest, Scores
from partitioning.formats.manifest.grades import Grade
from pipeline.config.thresholds import at_threshold, precision_and_recall, precision_at_top
from pipeline.reports.projection import Projection

_BLUE = "#2f6fb3"
_GREY = "#c4c8cf"
_INK = "#1c2430"
_WIDTH = 4.6  # inches, at which the labels can still be read on a phone
_PLOTTED_ROWS = 1000
_CALIBRATION_SHARES = np.array([0.03, *np.arange(1, 11) / 10])  # of the examples, from the top score down
_LOW_TO_HIGH = ["#2f6fb3", "#8fb9dd", "#f0a868", "#c2410c"]
_PALETTE = [colors.to_hex(colormaps["tab10"](number)) for number in (0, 1, 2, 3, 4, 5, 6, 8, 9)]


def _figure(height: float, columns: int = 1, **margins: float) -> tuple[Figure, Any]:
    """Returns a figure and its axes. The margins are fixed, because fitting them would draw everything twice."""
    figure = Figure(figsize=(_WIDTH, height))
    spaces = {"left": 0.16, "right": 0.96, "top": 0.97, "bottom": 0.5 / height, "wspace": 0.55} | margins
    axes = figure.subplots(1, columns, gridspec_kw=spaces)
    for panel in figure.axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _svg(figure: Figure) -> str:
    file = io.StringIO()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    document = file.getvalue()
    return document[document.index("<svg") :]


def curves(model: ModelManifest) -> str:
    """Returns the section with each epoch's training loss and validation score."""
    epochs = model.epochs
    series: dict[str, list[Any]] = {"training loss": [epoch.loss for epoch in epochs]}
    series[f"{metric_name(model.metric)}\non validation"] = [
        epoch.val[model.metric] if epoch.val else None for epoch in epochs
    ]
    figure, axes = _figure(2.4, 2)
    for panel, (name, values) in zip(axes, series.items(), strict=True):
        panel.plot(range(1, len(epochs) + 1), np.array(values, float), ".-", color=_BLUE)
        panel.axvline(model.best_epoch, color=_GREY, linestyle="--", zorder=0)
        panel.set(xlabel="epoch", ylabel=name)
        panel.xaxis.set_major_locator(ticker.MaxNLocator(4, integer=True, min_n_ticks=1))
    return section("Training", _svg(figure), f"The dashed line is the epoch that was kept, {model.best_epoch}.")


def embedding_map(projection: Projection) -> str:
    """Returns the section with a scatter plot of some embeddings, coloured by label or score."""
    common = collections.Counter(label for label in projection.labels if label is not None).most_common(len(_PALETTE))
    names = sorted(label for label, _ in common)
    palette = _LOW_TO_HIGH if all(name.startswith("quartile ") for name in names) else _PALETTE
    colour_of: dict[Any, str] = dict(zip(names, palette, strict=False))
    painted = np.array([colour_of.get(label, _GREY) for label in projection.labels])
    figure, axes = _figure(3.3, left=0.01, bottom=0.01)
    for colour in (_GREY, *colour_of.values()):
        axes.plot(
            *projection.points[painted == colour].T, ".", color=colour, alpha=0.6, markeredgewidth=0, markersize=7
        )
    axes.axis("off")
    keys = list(colour_of.items())
    if _GREY in painted:
        keys.append(("other or none", _GREY))
    note = f"{len(painted):,} nodes, coloured by {projection.coloured_by}. Nodes that the model finds alike lie close "
    note += "together. The axes are the embeddings' two principal components."
    return section("Map of the embeddings", _svg(figure) + legend(keys), note)


def precision_recall(curve: Curve, threshold: float, split: str) -> str:
    """Returns the section with the precision-recall curve of one split."""
    precision, recall = precision_and_recall(curve)
    marked = at_threshold(curve, threshold)
    figure, axes = _figure(2.8)
    axes.plot(recall[recall > 0], precision[recall > 0], color=_BLUE)
    axes.plot(marked["recall"], marked["precision"], "o", color=_INK)
    axes.axhline(precision[-1], color=_GREY, linestyle="--", zorder=0)
    axes.set(xlabel="recall: the share of positives found", ylabel="precision", xlim=(0, 1.02), ylim=(0, 1.02))
    note = (
        f"Each threshold is one point of the curve, on the {split} rows. "
        f"The dot is the model's threshold, {threshold:.3g}, at which {marked['flagged']:,} rows are flagged."
    )
    tops = precision_at_top(curve)
    at_top = table(["among the top", *tops], [["precision", *tops.values()]]) if tops else ""
    return section("Precision and recall", _svg(figure) + at_top, note)


def calibration(curve: Curve, split: str) -> str:
    """Returns the section that sets scores against how often their rows are positive."""
    ends = np.unique(np.searchsorted(curve.flagged, np.ceil(_CALIBRATION_SHARES * curve.flagged[-1])))
    counts = _in_each_bin(curve.flagged, ends)
    rates = _in_each_bin(curve.positives, ends) / counts
    scores = _in_each_bin(curve.score_sums, ends) / counts
    note = f"Each dot is a group of {split} rows with similar scores. Below the dashed line, the scores are too high."
    return _calibration(scores, rates, "mean score", "share that is positive", note)


def calibration_of_classes(confidences: np.ndarray, is_right: np.ndarray, split: str) -> str:
    """Returns the section that sets the predicted class's probability against how often that class is right."""
    tenths = _tenths(confidences)
    probabilities = np.array([confidences[rows].mean() for rows in tenths])
    rates = np.array([is_right[rows].mean() for rows in tenths])
    note = f"Each dot is a tenth of the {split} rows. Below the dashed line, the model is surer than it should be."
    return _calibration(probabilities, rates, "probability of the predicted class", "share that is right", note)


def _calibration(scores: np.ndarray, rates: np.ndarray, xlabel: str, ylabel: str, note: str) -> str:
    highest = min(1.1 * max(*rates, *scores), 1.02)
    figure, axes = _figure(2.8)
    axes.plot([0, highest], [0, highest], color=_GREY, linestyle="--")
    axes.plot(scores, rates, ".-", color=_BLUE)
    axes.set(xlabel=xlabel, ylabel=ylabel)
    return section("Calibration", _svg(figure), note)


def predicted_and_actual(predictions: np.ndarray, labels: np.ndarray) -> str:
    """Returns the section with a scatter plot of some rows, and the means of each tenth of all."""
    low, high = np.quantile([predictions, labels], [0.01, 0.99])
    step = math.ceil(len(labels) / _PLOTTED_ROWS)
    tenths = _tenths(predictions)
    mean_predictions = [predictions[rows].mean() for rows in tenths]
    mean_labels = [labels[rows].mean() for rows in tenths]
    low = min(low, *mean_predictions, *mean_labels)
    high = max(high, *mean_predictions, *mean_labels)
    figure, axes = _figure(3.2)
    points = np.clip([predictions[::step], labels[::step]], low, high)
    axes.plot(*points, ".", color=_BLUE, alpha=0.3, markeredgewidth=0)
    axes.plot([low, high], [low, high], color=_GREY, linestyle="--")
    axes.plot(mean_predictions, mean_labels, "o-", color=_INK, markersize=4)
    axes.set(xlabel="predicted", ylabel="actual")
    note = "Blue dots are single rows, with the most extreme drawn at the edge. Black dots are the means of each tenth "
    note += "of the rows, which should lie on the dashed line."
    return section("Predicted against actual", _svg(figure), note)


def score_spread(scores: np.ndarray, last_scores: np.ndarray, name: str) -> str:
    """Returns the section with a histogram of a night's scores, and of any from the night before."""
    low, high = np.quantile(scores, [0.005, 0.995]) if name == "prediction" else (0, 1)
    bins = np.linspace(low, high if high > low else low + 1, 26)
    figure, axes = _figure(2.6)
    axes.stairs(100 * np.histogram(scores.clip(low, high), bins)[0] / len(scores), bins, fill=True, color=_BLUE)
    if len(last_scores):
        axes.stairs(100 * np.histogram(last_scores.clip(low, high), bins)[0] / len(last_scores), bins, color=_INK)
    axes.set(xlabel=name, ylabel="% of rows")
    tenth, median, ninth_tenth = (number(float(value)) for value in np.quantile(scores, [0.1, 0.5, 0.9]))
    note = f"The median is {median}, and eight in ten lie between {tenth} and {ninth_tenth}."
    if len(last_scores):
        note += " The black line is the night before."
    return section("The spread of the scores", _svg(figure), note)


def _tenths(values: np.ndarray) -> list[np.ndarray]:
    """Returns the rows of each tenth of some values, from the lowest up."""
    return [rows for rows in np.array_split(values.argsort(), 10) if len(rows)]


def _in_each_bin(running_totals: list[int] | list[float], ends: np.ndarray) -> np.ndarray:
    return np.diff(np.array(running_totals)[ends], prepend=0)


def drift(counts: list[int], bins: np.ndarray, threshold: float) -> str:
    """Returns the section with a histogram of how far nodes have moved since the night before."""
    figure, axes = _figure(2.6)
    axes.stairs(counts, np.log10(bins), fill=True, color=_BLUE)
    axes.axvline(np.log10(max(threshold, bins[0])), color=_INK, linestyle="--")
    axes.set(xlabel="cosine distance from the night before", ylabel="nodes")
    axes.set_xticks(range(-6, 1, 2), ["≤ 0.000001", "0.0001", "0.01", "1"])
    note = "A node to the right of the dashed line is in the change feed as moved."
    return section("How far the embeddings moved", _svg(figure), note)


def grades(graded: list[Grade]) -> str:
    """Returns the section with how some nights turned out in one metric, beside what their models had promised."""
    metric = graded[0].published.metric
    dates = np.array([grade.published.date for grade in graded], "datetime64[D]")
    scores = np.array([grade.score for grade in graded], float)
    promises = np.array([grade.published.promised for grade in graded], float)
    figure, axes = _figure(2.6)
    axes.errorbar(dates, scores, [2 * grade.error for grade in graded], fmt="o-", color=_BLUE, ecolor=_GREY)
    axes.plot(dates, promises, "_--", color=_INK, drawstyle="steps-mid", markersize=12)
    axes.set(xlabel="the night that was graded", ylabel=metric_name(metric), xlim=(dates[0] - 1, dates[-1] + 1))
    axes.set_xticks(dates[:: math.ceil(len(dates) / 3)], dates[:: math.ceil(len(dates) / 3)].astype(str))
    latest = graded[-1]
    note = "The dots are what happened, within two standard errors. The dashed line is what training had promised. "
    note += f"The night of {latest.published.date}, on {latest.rows:,} rows: {_in_words(latest.scores)}."
    return section("How earlier nights turned out", _svg(figure), note)


def _in_words(scores: Scores) -> str:
    return ", ".join(f"{metric_name(name)} {number(score)}" for name, score in scores.items() if score is not None)


def times(seconds: dict[str, float]) -> str:
    """Returns the section with the seconds of each stage."""
    figure, axes = _figure(0.6 + 0.27 * len(seconds), left=0.4)
    axes.bar_label(axes.barh(list(seconds)[::-1], list(seconds.values())[::-1], color=_BLUE), fmt="%.1f", padding=3)
    axes.set(xlabel="seconds")
    axes.margins(x=0.12)
    return section("Where the time went", _svg(figure))
