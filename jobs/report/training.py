"""A training run's HTML report and its `metrics.jsonl`."""

from dataclasses import asdict

from jobs.common.flags import as_flags
from jobs.report.page import json_lines, page, section, table
from partitioning.formats.layout import REPORT, REPORT_METRICS
from partitioning.formats.manifest import ModelManifest
from partitioning.io import Folder
from pipeline.reports.projection import Projection


def write_metrics(out: Folder, model: ModelManifest) -> None:
    epochs = [{"epoch": number, **asdict(epoch)} for number, epoch in enumerate(model.epochs, 1)]
    final = model.as_json("best_epoch", "val", "test", "baselines", "report_rows", "stage_seconds")
    out.write(REPORT_METRICS, json_lines([*epochs, final]))


def write_report(out: Folder, model: ModelManifest, projection: Projection) -> None:
    from jobs.report import figures

    settings = model.settings
    lead = f"{model.layer} layers" if model.layer else f"{settings['aggregator']} aggregator"
    lead += ", fanouts {fanouts}, {dim} wide. ".format(**settings)
    lead += (
        f"Objective: {model.objective}. Workers: {model.workers}, on {model.device}, with the {model.sampler} sampler."
    )
    if model.stopped_at_minutes is not None:
        lead += f" --minutes {model.stopped_at_minutes:g} ended training early."
    sections = [
        figures.curves(model),
        scores(model),
        figures.embedding_map(projection),
        figures.times(model.stage_seconds),
    ]
    if any(model.importance.values()):
        sections.insert(2, _importance(model))
    if model.curves:
        split = list(model.curves)[-1]  # the test, if there is one
        threshold = 0.5 if model.threshold is None else model.threshold
        sections.insert(2, figures.precision_recall(model.curves[split], split, threshold))
    if model.trials and "recipe" in model.trials[0]:
        lead += f" The recipe {model.trials[0]['recipe']} won the race of --preset strong."
        sections.insert(2, _recipes(model))
    if model.typed:
        lead += f" The plot is of the type {model.target_type}."
        sections.insert(2, _types(model))
    out.write(REPORT, page(f"Model {model.fingerprint[:8]}", lead, sections))


def _recipes(model: ModelManifest) -> str:
    rows = [
        [trial["recipe"], trial["val"].get(model.metric), trial["status"], trial["epochs"]] for trial in model.trials
    ]
    flags = as_flags(model.trials[0]["settings"]) or "no flags"
    note = f"Each recipe's best epoch, with sampled neighbours. The winner adds {flags} to yours."
    return section("Recipes", table(["", f"val {model.metric}", "status", "epochs"], rows), note)


def _importance(model: ModelManifest) -> str:
    titles = {"features": "a node's own", "neighbour_features": "its neighbours' and edges'"}
    tables = (
        table([titles[kind], "importance"], list(ranked.items())[:10])
        for kind, ranked in model.importance.items()
        if ranked
    )
    unit = "the label's units" if model.label_scale else "log-odds"
    count = sum(model.report_rows["importance"].values())
    note = f"The mean size of a feature's contribution to {count:,} predictions, in {unit}, by integrated gradients."
    return section("Feature importance", "".join(tables), note)


def _types(model: ModelManifest) -> str:
    """Returns the section with each node type's inputs, and the relations that bring it messages."""
    rows = [
        [
            name,
            encoding.width(sum(model.node_types[name].feature_widths)),
            encoding.id_dim,
            ", ".join(f"{src} ({relation})" for src, relation, dst in model.edge_types if dst == name),
        ]
        for name, encoding in model.encodings.items()
    ]
    return section("Node types", table(["", "inputs, with any of degrees", "id vector", "messages from"], rows))


def _how_scored(model: ModelManifest) -> list[str]:
    """Returns some sentences on what the scores and the baselines are."""
    if model.objective == "unsupervised":
        return ["On edges that training did not see."]
    sentences = []
    if model.objective == "link":
        rule = model.ranking.rule if model.ranking else "cosine"
        sentences.append(f"Lists ranked by {rule}, scored on edges that training did not see.")
        sentences.append("The row 'embeddings' ranks by their cosine alone.")
        if model.trained_until is None:
            sentences.append("The edges have no times. Scores on a later period are usually lower than these.")
        else:
            sentences.append("Lists are as of the split's start. The other scores set each edge against a random one.")
        return sentences
    if "trees" in model.baselines:
        sentences.append("The trees are boosted ones, on a node's features, any history, and its neighbours' means.")
    if "raw_features" in model.baselines:
        sentences.append("Raw features go into a linear model, which sagepipe evaluate fits on more rows.")
    return sentences


def _rows_of_baselines(model: ModelManifest) -> list[str]:
    """Returns a sentence for each baseline on how many rows it had, which its budget may have limited."""
    sentences = []
    for name, rows in model.report_rows.items():
        if name in model.baselines:
            fitted = f"fitted on {rows['train']:,} rows and " if "train" in rows else ""
            unit = "sources" if model.objective == "link" else "rows"
            sentences.append(f"{name.replace('_', ' ').capitalize()}: {fitted}scored on {rows['test']:,} {unit}.")
    return sentences


def scores(model: ModelManifest) -> str:
    """Returns the section with the model's scores beside its baselines."""
    rows = {name: scores for name, scores in (("model, val", model.val), ("model, test", model.test)) if scores}
    split = "test" if model.test or model.objective != "link" else "val"
    rows |= {f"{name.replace('_', ' ')}, {split}": scores for name, scores in model.baselines.items()}
    if model.objective == "unsupervised" and model.test:
        rows["degree alone, test"] = {name: model.test[f"degree_{name}"] for name in ("roc_auc", "mrr")}
    note = " ".join([*_how_scored(model), *_rows_of_baselines(model)])
    metrics = [name for name in next(iter(rows.values()), {}) if name != "loss" and not name.startswith("degree_")]
    cells = [[name, *(row.get(metric) for metric in metrics)] for name, row in rows.items()]
    return section("Scores", table(["", *metrics], cells), note if rows else "There was nothing to score on.")
