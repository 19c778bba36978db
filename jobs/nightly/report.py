"""A night's HTML report and its line of metrics."""

from typing import Any

from jobs.nightly.report_scores import score_sections
from jobs.report import figures, words
from jobs.report.page import Tone, cards, json_lines, page, paragraph, section, table, verdict
from partitioning.formats.manifest import ModelManifest, NightManifest
from partitioning.formats.types import NODE_TYPE
from partitioning.io import Folder
from pipeline.nights.advice import CHECK_NAMES, advice
from pipeline.nights.checks import column_change_values
from pipeline.nights.compare import CHANGE_KINDS, DRIFT_BINS
from pipeline.nights.findings import table_fingerprints
from pipeline.reports.projection import Projection

_METRICS = ("date", "id", "status", "backfill", "graph", "model", "space", "nodes", "edges", "checks", "alignment")


def metrics_of(night: NightManifest) -> dict[str, Any]:
    return night.as_json(*_METRICS, "stage_seconds") | {
        "changes": night.measured.changes,
        "flagged": night.measured.flagged,
        "unchanged": "reuse" in night.stage_seconds,
        "column_changes": column_change_values(night),
        "tables": table_fingerprints(night),
        "grades": night.new_grades(),
        "retrain": night.retrain,
    }


def write_report(out: Folder, night: NightManifest, model: ModelManifest, projection: Projection | None) -> None:
    """Writes both under `_report/`, which readers of the night's Parquet pass over."""
    opening = [verdict(*_outcome(night))]
    if night.retrain:
        opening.append(verdict(night.retrain, "bad"))
    opening += [paragraph(_published(night, model)), paragraph(words.question(model))]

    findings = score_sections(out, night, model)
    for metric in dict.fromkeys(grade.published.metric for grade in night.grades):
        findings.append(figures.grades([grade for grade in night.grades if grade.published.metric == metric]))
    if projection:
        findings.append(figures.embedding_map(projection))
    moved = _moved_most(night, model)
    details = [_checks(night, model)]
    if night.measured.histogram:
        details.append(figures.drift(night.measured.histogram, DRIFT_BINS, night.made_from["--move-threshold"]))
    details += [*moved, _change_feed(night, model), figures.times(night.stage_seconds)]

    failed = [_failed_checks(night, model)] if night.status != "passed" else []
    parts = [*opening, cards([*failed, *findings]), cards(details, "Checks and changes")]
    title = f"{words.title(model)}: the night of {night.date}"
    out.write("_report/report.html", page(title, [*parts, paragraph(f"Model {night.model[:8]}.")]))
    out.write("_report/metrics.jsonl", json_lines([metrics_of(night)]))


def _outcome(night: NightManifest) -> tuple[str, Tone]:
    problems = [check["problem"] for check in night.checks.values() if not check["passed"]]
    if not problems:
        return (f"Passed and published: all {len(night.checks)} checks that apply to this night are in order.", "good")
    why = problems[0].rpartition(" (")[0] or problems[0]
    others = len(problems) - 1
    if others:
        why += f". {others} more {'check has' if others == 1 else 'checks have'} failed"
    if night.status == "forced":
        return f"Published with --force, although {why}.", "neutral"
    return f"Held back, because {why}. Nothing that readers see has changed.", "bad"


def _published(night: NightManifest, model: ModelManifest) -> str:
    measured = night.measured
    rows = {
        name: words.rows_of_edges(model, name, found.edges)
        for name, found in night.edge_findings.items()
        if found.edges is not None and name in model.relations
    }
    sizes = words.data(model, night.types or {NODE_TYPE: night.nodes}, rows)
    text = f"This night has {sizes}, not counting rows that made no edge of their own."
    subjects = words.nodes_name(model, model.target_type)
    if measured.predicted_pairs is not None:
        text += f" {measured.predicted_pairs:,} edges are scored."
        subjects = "them"
    if measured.flagged is not None:
        text += f" {measured.flagged:,} of {'' if subjects == 'them' else 'the '}{subjects} are flagged."
    if night.recommendations:
        text += " It has {rows:,} recommendations, in {sources:,} lists.".format(**night.recommendations)
    if "reuse" in night.stage_seconds:
        text += f" Nothing has changed since {night.follows}, whose files these are."
    if night.alignment:
        text += " The model is new, so its vectors were rotated to match the last night's: their mean cosine went from"
        text += f" {night.alignment.cosine_before:.3f} to {night.alignment.cosine_after:.3f}."
    return text


def _check_name(key: str, model: ModelManifest) -> str:
    name, _, subject = key.partition(" of ")
    plain = CHECK_NAMES.get(name, name.replace("_", " "))
    if subject in model.relations:
        subject = words.relation_name(subject)
    return f"{plain} ({subject})" if subject else plain


def _failed_checks(night: NightManifest, model: ModelManifest) -> str:
    failed = {key: check for key, check in night.checks.items() if not check["passed"]}
    rows = [[_check_name(key, model), f"{words.capitalised(check['problem'])}."] for key, check in failed.items()]
    content = table(["check", "what is wrong"], rows)
    return section("Failed checks", content, f"{advice(night.checks)} If the change is real, add --force.", wide=True)


def _checks(night: NightManifest, model: ModelManifest) -> str:
    ordered = sorted(night.checks.items(), key=lambda item: item[1]["passed"])
    rows = [
        [_check_name(key, model), check["value"], check["limit"], "passed" if check["passed"] else "FAILED"]
        for key, check in ordered
    ]
    note = "Each value must stay within its limit. The variety of the embeddings must stay above it."
    return section("All checks", table(["", "value", "limit", ""], rows), note, wide=True)


def _moved_most(night: NightManifest, model: ModelManifest) -> list[str]:
    sections = []
    for name, found in night.findings.items():
        farthest = [[str(node), distance] for node, distance in found.measured.farthest if distance > 0]
        if farthest and night.is_trained_for(name):
            title = f"The {words.nodes_name(model, name)} whose embeddings moved most"
            sections.append(section(title, table(["id", "cosine distance"], farthest)))
    return sections


def _change_feed(night: NightManifest, model: ModelManifest) -> str:
    rows = [
        [words.nodes_name(model, name), *(found.measured.changes[kind] for kind in CHANGE_KINDS)]
        for name, found in night.findings.items()
        if found.measured.changes
    ]
    return section("The change feed", table(["", *CHANGE_KINDS], rows)) if rows else ""
