"""The reports' figures, as inline SVG."""

import collections
import io
import math
from typing import Any

import numpy as np
from matplotlib import colormaps, colors, rc_context, ticker
from matplotlib.figure import Figure

from jobs.common.console import in_words
from jobs.report.page import legend, section, table
from partitioning.formats.manifest import Curve, ModelManifest
from partitioning.formats.manifest.grades import Grade
from pipeline.config.thresholds import at_threshold, precision_and_recall, precision_at_top
from pipeline.reports.projection import Projection

_BLUE = "#2f6fb3"
_GREY = "#c4c8cf"
_INK = "#1c2430"
_CALIBRATION_SHARES = np.array([0.01, 0.03, *np.arange(1, 11) / 10])  # of the examples, from the top score down
_PALETTE = [colors.to_hex(colormaps["tab10"](number)) for number in (0, 1, 2, 3, 4, 5, 6, 8, 9)]


def _figure(height: float, columns: int = 1, **margins: float) -> tuple[Figure, Any]:
    """Returns a figure and its axes. The margins are fixed, because fitting them would draw everything twice."""
    figure = Figure(figsize=(6, height))
    spaces = {"left": 0.11, "right": 0.98, "top": 0.97, "bottom": 0.5 / height, "wspace": 0.38} | margins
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
    series[f"validation {model.metric}"] = [epoch.val[model.metric] if epoch.val else None for epoch in epochs]
    figure, axes = _figure(2.6, 2)
    for panel, (name, values) in zip(axes, series.items(), strict=True):
        panel.plot(range(1, len(epochs) + 1), np.array(values, float), ".-", color=_BLUE)
        panel.axvline(model.best_epoch, color=_GREY, linestyle="--", zorder=0)
        panel.set(xlabel="epoch", ylabel=name)
        panel.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, min_n_ticks=1))
    return section("Training", _svg(figure), f"The dashed line is the epoch that was kept, {model.best_epoch}.")


def embedding_map(projection: Projection) -> str:
    """Returns the section with a scatter plot of some embeddings, coloured by label."""
    common = collections.Counter(label for label in projection.labels if label is not None).most_common(len(_PALETTE))
    colour_of: dict[Any, str] = dict(zip(sorted(label for label, _ in common), _PALETTE, strict=False))
    painted = np.array([colour_of.get(label, _GREY) for label in projection.labels])
    figure, axes = _figure(3.3, left=0.01, bottom=0.01)
    for colour in (_GREY, *colour_of.values()):
        axes.plot(
            *projection.points[painted == colour].T, ".", color=colour, alpha=0.6, markeredgewidth=0, markersize=7
        )
    axes.axis("off")
    note = f"{len(painted):,} sampled nodes along their two principal components"
    if not common:
        return section("Embeddings", _svg(figure), f"{note}.")
    keys = list(colour_of.items())
    if _GREY in painted:
        keys.append(("other or none", _GREY))
    return section("Embeddings", _svg(figure) + legend(keys), f"{note}, coloured by label.")


def precision_recall(curve: Curve, split: str, threshold: float) -> str:
    """Returns the section with the precision-recall curve of one split, and its calibration."""
    precision, recall = precision_and_recall(curve)
    marked = at_threshold(curve, threshold)
    figure, (left, right) = _figure(2.9, 2)
    left.plot(recall[recall > 0], precision[recall > 0], color=_BLUE)
    left.plot(marked["recall"], marked["precision"], "o", color=_INK)
    left.axhline(precision[-1], color=_GREY, linestyle="--", zorder=0)
    left.set(xlabel="recall", ylabel="precision", xlim=(0, 1.02), ylim=(0, 1.02))
    ends = np.unique(np.searchsorted(curve.flagged, np.ceil(_CALIBRATION_SHARES * curve.flagged[-1])))
    counts = _in_each_bin(curve.flagged, ends)
    positives = _in_each_bin(curve.positives, ends)
    sums = _in_each_bin(curve.score_sums, ends)
    right.plot([0, 1], [0, 1], color=_GREY, linestyle="--")
    right.plot(sums / counts, positives / counts, ".-", color=_BLUE)
    right.set(xlabel="mean score", ylabel="share that is positive")
    note = f"On {split}. The dot is the threshold {threshold:.4g}, with {in_words(marked)}. "
    note += "On the right, scores that can be read as probabilities lie on the dashed line."
    tops = precision_at_top(curve)
    at_top = table(["among the top", *tops], [["precision", *tops.values()]]) if tops else ""
    return section("Precision, recall and calibration", _svg(figure) + at_top, note)


def _in_each_bin(running_totals: list[int] | list[float], ends: np.ndarray) -> np.ndarray:
    return np.diff(np.array(running_totals)[ends], prepend=0)


def drift(counts: list[int], bins: np.ndarray, threshold: float) -> str:
    """Returns the section with a histogram of how far nodes have moved since the night before."""
    figure, axes = _figure(2.6)
    axes.stairs(counts, np.log10(bins), fill=True, color=_BLUE)
    axes.axvline(np.log10(max(threshold, bins[0])), color=_INK, linestyle="--")
    axes.set(xlabel="cosine distance from the night before", ylabel="nodes")
    axes.set_xticks(range(-6, 1), ["≤ 1e-6", "1e-5", "1e-4", "0.001", "0.01", "0.1", "1"])
    return section("Drift", _svg(figure), "The dashed line is the change feed's threshold.")


def grades(graded: list[Grade]) -> str:
    """Returns the section with how some nights turned out in one metric, beside what their models had promised."""
    metric = graded[0].published.metric
    dates = np.array([grade.published.date for grade in graded], "datetime64[D]")
    scores = np.array([grade.score for grade in graded], float)
    promises = np.array([grade.published.promised for grade in graded], float)
    figure, axes = _figure(2.6)
    axes.errorbar(dates, scores, [2 * grade.error for grade in graded], fmt="o-", color=_BLUE, ecolor=_GREY)
    axes.plot(dates, promises, "_--", color=_INK, drawstyle="steps-mid", markersize=12)
    axes.set(xlabel="the night that was graded", ylabel=metric, xlim=(dates[0] - 1, dates[-1] + 1))
    axes.set_xticks(dates[:: math.ceil(len(dates) / 4)], dates[:: math.ceil(len(dates) / 4)].astype(str))
    latest = graded[-1]
    note = "The dots are what happened, within two standard errors. The dashed line is what training had promised. "
    note += f"The night of {latest.published.date}, on {latest.rows:,} rows: {in_words(latest.scores)}."
    return section("How earlier nights turned out", _svg(figure), note)


def times(seconds: dict[str, float]) -> str:
    """Returns the section with the seconds of each stage."""
    figure, axes = _figure(0.7 + 0.4 * len(seconds), left=0.29)
    axes.bar_label(axes.barh(list(seconds)[::-1], list(seconds.values())[::-1], color=_BLUE), fmt="%.1f", padding=3)
    axes.set(xlabel="seconds")
    axes.margins(x=0.12)
    return section("Where the time went", _svg(figure))
