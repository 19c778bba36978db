"""A model's report and metrics."""

from typing import Any

from jobs.report.page import json_lines, page, section, table
from partitioning.storage import Folder
from pipeline.evaluation.layout import Map


def write_metrics(out: Folder, model: dict[str, Any]) -> None:
    epochs = [{"epoch": number, **epoch} for number, epoch in enumerate(model["epochs"], 1)]
    final = {key: model[key] for key in ("best_epoch", "val", "test", "baselines", "stage_seconds")}
    out.write("metrics.jsonl", json_lines([*epochs, final]))


def write_report(out: Folder, model: dict[str, Any], embedded: Map) -> None:
    from jobs.report import figures

    settings = model["settings"]
    lead = f"{settings['layer']} layers" if settings["layer"] else f"{settings['aggregator']} aggregator"
    lead += ", fanouts {fanouts}, {dim} wide. ".format(**settings)
    lead += "Objective: {objective}. Workers: {workers}, on {device}, with the {sampler} sampler.".format(**model)
    sections = [
        figures.curves(model),
        scores(model),
        figures.embedding_map(embedded),
        figures.times(model["stage_seconds"]),
    ]
    out.write("report.html", page(f"Model {model['fingerprint'][:8]}", lead, sections))


def scores(model: dict[str, Any]) -> str:
    rows = {f"model, {split}": model[split] for split in ("val", "test") if model[split]}
    rows |= {f"{name.replace('_', ' ')}, test": scores for name, scores in model["baselines"].items()}
    note = "The baselines are fitted on a small sample, and so may score low. sagepipe evaluate has them in full."
    if model["objective"] == "unsupervised":
        note = "On edges that training did not see."
        if test := model["test"]:
            rows["degree alone, test"] = {name: test[f"degree_{name}"] for name in ("roc_auc", "mrr")}
    metrics = [name for name in next(iter(rows.values()), {}) if name != "loss" and not name.startswith("degree_")]
    cells = [[name, *(row.get(metric) for metric in metrics)] for name, row in rows.items()]
    return section("Scores", table(["", *metrics], cells), note if rows else "There was nothing to score on.")
