"""A night's HTML report and its line of metrics."""

from typing import Any

from jobs.common import in_words
from jobs.report import figures
from jobs.report.page import json_lines, page, section, table
from jobs.report.training import scores
from partitioning.formats.manifest import ModelManifest, NightManifest
from partitioning.io import Folder
from pipeline.nights.advice import advice
from pipeline.nights.checks import column_change_values
from pipeline.nights.compare import DRIFT_BINS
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
    measured = night.measured
    lead = f"{night.nodes:,} nodes and {night.edges:,} edges, by model {night.model[:8]}. "
    lead += f"Change feed: {in_words(measured.changes)}."
    if measured.predicted_pairs is not None:
        lead += f" {measured.predicted_pairs:,} edges are scored."
    if measured.flagged is not None:
        lead += f" {measured.flagged:,} {'nodes' if measured.predicted_pairs is None else 'of them'} are flagged."
    if night.recommendations:
        lead += " Recommendations: {rows:,} for {sources:,} sources.".format(**night.recommendations)
    alignment = night.alignment
    if alignment:
        lead += " The model is new: its rotation takes the mean cosine with the night before"
        lead += f" from {alignment.cosine_before:.3f} to {alignment.cosine_after:.3f}."
    rows = [
        [name, check["value"], check["limit"], "passed" if check["passed"] else "FAILED"]
        for name, check in night.checks.items()
    ]
    problems = " ".join(f"{name}: {check['problem']}." for name, check in night.checks.items() if not check["passed"])
    if problems:
        problems += f" {advice(night.checks)}"
    sections = [section("Checks", table(["", "value", "limit", ""], rows), problems)]
    for metric in dict.fromkeys(grade.published.metric for grade in night.grades):
        sections.append(figures.grades([grade for grade in night.grades if grade.published.metric == metric]))
    if night.retrain:
        lead = f"{night.retrain} {lead}"
    if measured.histogram:
        sections.append(figures.drift(measured.histogram, DRIFT_BINS, night.made_from["--move-threshold"]))
    if projection:
        sections.append(figures.embedding_map(projection))
    else:
        lead += f" Nothing has changed since {night.follows}, whose files these are."
    for name, found in night.findings.items():
        farthest = [[str(node), distance] for node, distance in found.measured.farthest if distance > 0]
        if farthest:
            title = f"Nodes of {name} that moved most" if model.typed else "Nodes that moved most"
            sections.append(section(title, table(["id", "cosine distance"], farthest)))
    if night.types:
        counts = [[name, count, night.by_type[name].measured.changes] for name, count in night.types.items()]
        sections.insert(1, section("Node types", table(["", "nodes", "change feed"], counts)))
    sections += [figures.curves(model), scores(model), figures.times(night.stage_seconds)]
    out.write("_report/report.html", page(f"Night of {night.date}: {night.status}", lead, sections))
    out.write("_report/metrics.jsonl", json_lines([metrics_of(night)]))
