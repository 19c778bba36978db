"""The sections of a model's report that say how well it does on rows that it has not learnt from."""

import numpy as np

from jobs.report import figures, words
from jobs.report.page import Number, Tone, number, section, table
from partitioning.formats.manifest import Curve, ModelManifest
from pipeline.config.registry import LOWER_IS_BETTER
from pipeline.reports.evidence import Evidence, Rows

_TOP_SHARES = (0.01, 0.05, 0.1, 0.2, 0.5)
_MOST_CLASSES = 12
_NOTABLE_GAP = 0.05


def last_split(model: ModelManifest) -> str:
    return "test" if model.test else "validation"


def verdict(model: ModelManifest, evidence: Evidence) -> tuple[str, Tone]:
    """Returns one sentence on whether the model beats the strongest baseline."""
    scores = model.test or model.val or {}
    found = evidence.comparison
    if found is None:
        score = scores.get(evidence.metric or model.metric)
        metric = words.metric_name(evidence.metric or model.metric)
        if not scores:
            return "No rows were held out, so nothing shows how good the model is.", "neutral"
        if score is None:
            why = "they are too few, have only one label, or are all about new nodes"
            return f"The {last_split(model)} rows give no {metric}: {why}.", "neutral"
        return f"Its {metric} on the {last_split(model)} rows is {number(score)}. No baseline was scored.", "neutral"

    baseline = words.baseline_name(found.baseline)
    figures_text = f"{words.metric_name(found.metric)} is {number(found.ours)}, against {number(found.theirs)}"
    if found.interval is None:
        return f"The model beside {baseline}: {figures_text}. No interval is known for that.", "neutral"
    low, high = found.interval
    detail = f"{figures_text} (95% interval of the difference: {_signed(low)} to {_signed(high)})."
    if low <= 0 <= high:
        return (
            f"The model is level with {baseline}, as far as the {last_split(model)} rows can tell: {detail}",
            "neutral",
        )
    if (low > 0) != (found.metric in LOWER_IS_BETTER):
        return f"The model beats {baseline} on the {last_split(model)} rows: {detail}", "good"
    return f"The model loses to {baseline} on the {last_split(model)} rows: {detail}", "bad"


def caveats(model: ModelManifest, evidence: Evidence) -> list[str]:
    """Returns sentences on what a verdict that sounds good may hide."""
    scores = model.test or model.val or {}
    found = []
    ratio = scores.get("total_ratio")
    if ratio is not None and abs(ratio - 1) >= _NOTABLE_GAP:
        direction = "high" if ratio > 1 else "low"
        found.append(f"The predicted total of the {last_split(model)} rows is {abs(ratio - 1):.0%} too {direction}.")
    fitted = model.report_rows.get(evidence.comparison.baseline, {}).get("train") if evidence.comparison else None
    if fitted and "train" in evidence.splits and fitted < evidence.splits["train"].number:
        found.append(f"To save time, that baseline learnt from only {fitted:,} of the training rows.")
        found.append("With all of them, it may do better.")
    ours = scores.get("micro_f1")
    by_guessing = model.baselines.get("random", {}).get("micro_f1")
    if model.positive_class is None and ours is not None and by_guessing is not None:
        found.append(f"Guessing scores {number(by_guessing)}.")
    return found


def _signed(value: float) -> str:
    return f"{'+' if value >= 0 else '-'}{number(abs(value)) if abs(value) >= 1 else f'{abs(value):.3f}'}"


def dates(rows: Rows) -> str:
    if rows.first == rows.last:
        return rows.first or ""
    return f"{rows.first} to {rows.last}"


def sections(model: ModelManifest, evidence: Evidence) -> list[str]:
    """Returns those that suit what the model predicts."""
    found = []
    if model.curves:
        split = list(model.curves)[-1]
        curve = model.curves[split]
        threshold = 0.5 if model.threshold is None else model.threshold
        found += [_lift(curve, words.SPLIT_NAMES[split]), figures.calibration(curve, words.SPLIT_NAMES[split])]
        if evidence.top_rows:
            found.append(_top_rows(model, evidence))
        found.append(figures.precision_recall(curve, threshold, words.SPLIT_NAMES[split]))
    elif evidence.labels is not None and evidence.predictions is not None and model.label_scale:
        found.append(figures.predicted_and_actual(evidence.predictions, evidence.labels))
        found.append(_totals(evidence.predictions, evidence.labels, _scored_rows(model, evidence)))
    elif evidence.labels is not None and evidence.predictions is not None and model.positive_class is None:
        found.append(_classes(model, evidence.predictions, evidence.labels, _scored_rows(model, evidence)))
        assert evidence.confidences is not None
        is_right = evidence.predictions == evidence.labels
        found.append(figures.calibration_of_classes(evidence.confidences, is_right, last_split(model)))
    if evidence.lists:
        found.append(_lists(model, evidence))
    if evidence.periods:
        found.append(_periods(model, evidence))
    return found


def _lift(curve: Curve, split: str) -> str:
    total = curve.flagged[-1]
    base_rate = curve.positives[-1] / total
    rows = []
    for share in _TOP_SHARES:
        if share * total >= 10:
            positives = float(np.interp(share * total, [0, *curve.flagged], [0, *curve.positives]))
            rate = positives / (share * total)
            cells = [_percent(rate), f"{rate / base_rate:.1f}", f"{positives / curve.positives[-1]:.0%}"]
            rows.append([f"top {share:.0%}", *map(Number, cells)])
    rows.append(["all rows", *map(Number, [_percent(base_rate), "1.0", "100%"])])
    note = f"The {total:,} {split} rows, ranked by score. A lift of 2 means twice as many positives as by chance."
    return section(
        "Lift: what the highest scores find", table(["", "positive", "lift", "of all positives"], rows), note
    )


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


def reason_lines(reasons: list[tuple[str, str | None]]) -> list[str]:
    return [name + (f": {value}" if value is not None else "") for name, value in reasons]


def _top_rows(model: ModelManifest, evidence: Evidence) -> str:
    rows = [
        [
            [" to ".join(map(str, row.ids)), *filter(None, [row.time])],
            row.score,
            str(row.label),
            reason_lines([(words.input_name(model, name), value) for name, value in row.reasons]),
        ]
        for row in evidence.top_rows
    ]
    which = "one for each source, and without new nodes" if model.labelled_relation else "one for each id"
    note = (
        f"The highest scores among the {last_split(model)} rows, {which}. These are past cases: for a current list, "
        "see a night's _scores. A reason is a column that raises the score. It need not be a cause."
    )
    return section(
        "Top risks and their reasons", table(["id", "score", "actual label", "reasons"], rows), note, wide=True
    )


def _scored_rows(model: ModelManifest, evidence: Evidence) -> str:
    """Says which rows the labels and predictions of `evidence` are."""
    assert evidence.labels is not None
    total = list(evidence.splits.values())[-1].number
    rows = f"the {total:,} {last_split(model)} rows"
    return rows if len(evidence.labels) >= total else f"a sample of {len(evidence.labels):,} of {rows}"


def _totals(predictions: np.ndarray, labels: np.ndarray, scored_rows: str) -> str:
    """Groups the rows by their predictions, so that a reader sees where a total comes from."""
    order = np.argsort(-predictions, kind="stable")
    names = ["top fifth", "second fifth", "middle fifth", "fourth fifth", "bottom fifth"]
    groups = [*zip(names, np.array_split(order, len(names)), strict=True), ("together", order)]
    rows = [
        [name, float(predictions[some].sum(dtype=float)), float(labels[some].sum(dtype=float))] for name, some in groups
    ]
    note = f"The sums over {scored_rows}, ranked by their predictions."
    return section("Totals", table(["", "predicted", "actual"], rows), note)


def _classes(model: ModelManifest, predictions: np.ndarray, labels: np.ndarray, scored_rows: str) -> str:
    assert model.classes
    counts = np.bincount(labels, minlength=len(model.classes))[: len(model.classes)]
    rows = []
    for number_of_class in np.argsort(-counts, kind="stable")[:_MOST_CLASSES]:
        count = int(counts[number_of_class])
        is_predicted = predictions == number_of_class
        hits = int((labels[is_predicted] == number_of_class).sum())
        precision = hits / is_predicted.sum() if is_predicted.any() else None
        if count:
            lift = None if precision is None else Number(f"{precision * len(labels) / count:.1f}")
            rows.append([str(model.classes[number_of_class]), count, precision, hits / count, lift])
    note = (
        f"The commonest classes among {scored_rows}. For each class, precision is the share of its predictions that "
        "are right, and recall is the share of its rows that are found. Lift is its precision over that of guessing."
    )
    return section("Each class", table(["", "rows", "precision", "recall", "lift"], rows), note)


def _lists(model: ModelManifest, evidence: Evidence) -> str:
    rows = [
        [example.source, example.history, [f"{name} ✓" if is_hit else name for name, is_hit in example.recommended]]
        for example in evidence.lists
    ]
    note = f"As of the start of the {last_split(model)} set, for a random sample. ✓ marks an item that did come next."
    history = "latest items" if model.trained_until is not None else "some of its items"
    return section("A few lists", table(["id", history, "recommended"], rows), note, wide=True)


def _periods(model: ModelManifest, evidence: Evidence) -> str:
    header = ["period", "rows", words.metric_name(str(evidence.metric))]
    rows = []
    for period in evidence.periods:
        totals = [total if model.label_scale else round(total) for total in period.totals or ()]
        rows.append([[dates(period.rows), words.SPLIT_NAMES[period.split]], period.rows.number, period.score, *totals])
    note = "The model was chosen on validation, so only the test is a fair measure."
    shown = sum(period.rows.number for period in evidence.periods)
    held_out = sum(rows.number for split, rows in evidence.splits.items() if split != "train")
    if shown < held_out:
        note += f" The table counts only {shown:,} of their {held_out:,} rows."
    if evidence.periods[0].totals:
        header += ["predicted", "actual"]
        note += f" The last two columns are {'totals' if model.label_scale else 'numbers of positive rows'}."
    return section("The score for each period", table(header, rows), note)
