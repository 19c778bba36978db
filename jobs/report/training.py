"""A training run's HTML report and its `metrics.jsonl`."""

from dataclasses import asdict

from jobs.common.flags import as_flags
from jobs.report import words
from jobs.report.page import cards, json_lines, page, paragraph, section, table, verdict
from partitioning.formats.layout import REPORT, REPORT_METRICS
from partitioning.formats.manifest import GraphManifest, ModelManifest
from partitioning.formats.types import REVERSE
from partitioning.io import Folder
from pipeline.reports.evidence import Evidence


def write_metrics(out: Folder, model: ModelManifest) -> None:
    epochs = [{"epoch": number, **asdict(epoch)} for number, epoch in enumerate(model.epochs, 1)]
    final = model.as_json("best_epoch", "val", "test", "baselines", "report_rows", "stage_seconds")
    out.write(REPORT_METRICS, json_lines([*epochs, final]))


def write_report(out: Folder, model: ModelManifest, graph: GraphManifest, evidence: Evidence) -> None:
    from jobs.report import figures, results

    sentence, tone = results.verdict(model, evidence)
    metric = evidence.comparison.metric if evidence.comparison else evidence.metric or model.metric
    opening = [
        paragraph(words.question(model)),
        paragraph(_data(model, graph, evidence)),
        verdict(" ".join([sentence, *results.caveats(model, evidence)]), tone),
        paragraph(words.metric_meaning(metric)),
    ]
    findings = results.sections(model, evidence)
    if any(model.importance.values()):
        findings.append(_importance(model))
    if evidence.projection:
        findings.append(figures.embedding_map(evidence.projection))
    details = [scores(model), figures.curves(model)]
    if model.trials and "recipe" in model.trials[0]:
        details.append(_recipes(model))
    if model.typed:
        details.append(_types(model))
    details.append(figures.times(model.stage_seconds))
    parts = [*opening, cards(findings), cards(details, "How it was trained and scored"), paragraph(_settings(model))]
    out.write(REPORT, page(words.title(model), parts))


def _data(model: ModelManifest, graph: GraphManifest, evidence: Evidence) -> str:
    from jobs.report.results import dates

    nodes = {name: stats.nodes for name, stats in graph.node_types.items()}
    given_rows = {
        name: words.rows_of_edges(graph, name, stats.edges) + sum(stats.dropped.values())
        for name, stats in graph.relations.items()
    }
    text = f"The data has {words.data(graph, nodes, given_rows)}"
    timeline = graph.timeline
    if timeline and graph.timed:
        text += (
            f", from {timeline.show_day(timeline.earliest)} to {timeline.show_day(min(timeline.latest, timeline.end))}"
        )
    if model.target_split and not model.labelled_relation:
        text += f". Below, a row is one of the {words.nodes_name(model, model.target_type)} on one date"
    unit = words.nodes_name(model, model.shared_space[0]) if model.objective == "link" else "rows"
    splits = [
        f"{words.SPLIT_NAMES[split]} has {rows.number:,} {unit}" + (f" ({dates(rows)})" if rows.first else "")
        for split, rows in evidence.splits.items()
    ]
    return f"{text}. {words.capitalised(', '.join(splits))}." if splits else f"{text}."


def _settings(model: ModelManifest) -> str:
    settings = model.settings
    layers = f"{model.layer} layers" if model.layer else f"the {settings['aggregator']} aggregator"
    fanouts = ",".join(map(str, settings["fanouts"]))
    text = f"Model {model.fingerprint[:8]}: GraphSAGE with {layers}, fanouts {fanouts} and width {settings['dim']}. "
    text += (
        f"Objective: {model.objective}. Workers: {model.workers}, on {model.device}, with the {model.sampler} sampler."
    )
    if model.stopped_at_minutes is not None:
        text += f" --minutes {model.stopped_at_minutes:g} ended training early."
    if model.trials and "recipe" in model.trials[0]:
        text += f" The recipe {model.trials[0]['recipe']} won the race of --preset strong."
    return text


def _recipes(model: ModelManifest) -> str:
    rows = [
        [trial["recipe"], trial["val"].get(model.metric), trial["status"], trial["epochs"]] for trial in model.trials
    ]
    flags = as_flags(model.trials[0]["settings"]) or "no flags"
    note = f"Each recipe's best epoch, with sampled neighbours. The winner adds {flags} to yours."
    return section(
        "Recipes", table(["", f"validation {words.metric_name(model.metric)}", "status", "epochs"], rows), note
    )


def _importance(model: ModelManifest) -> str:
    titles = {"features": "a node's own", "neighbour_features": "its neighbours' and edges'"}
    tables = []
    for kind, ranked in model.importance.items():
        rows = [(words.input_name(model, name), size) for name, size in ranked.items()]
        if rows:
            tables.append(table([titles[kind], "importance"], rows[:6]))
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
            ", ".join(_sender(src, relation) for src, relation, dst in model.edge_types if dst == name),
        ]
        for name, encoding in model.encodings.items()
    ]
    return section("Node types", table(["", "inputs", "width of id vector", "neighbours"], rows))


def _sender(node_type: str, relation: str) -> str:
    name = words.relation_name(relation.removeprefix(REVERSE))
    return node_type if name == "edges" else f"{node_type} ({name})"


def _how_scored(model: ModelManifest) -> list[str]:
    """Returns some sentences on what the scores and the baselines are."""
    if model.objective == "unsupervised":
        return ["On edges that training did not see."]
    sentences = []
    if model.objective == "link":
        rule = model.ranking.rule if model.ranking else "cosine"
        sentences.append(f"Lists ranked by {rule}, scored on edges that training did not see.")
        sentences.append("The column 'embeddings' ranks by their cosine alone.")
        if model.trained_until is None:
            sentences.append("The edges have no times. Scores on a later period are usually lower than these.")
        else:
            sentences.append("Lists are as of the split's start. The other scores set each edge against a random one.")
        return sentences
    if "trees" in model.baselines:
        sentences.append("The trees are boosted ones, on a node's features, any history, and its neighbours' means.")
    if "raw_features" in model.baselines:
        sentences.append("Raw features is a linear model on a node's own columns.")
    return sentences


def _rows_of_baselines(model: ModelManifest) -> list[str]:
    """Returns a sentence for each baseline on how many rows it had, which its budget may have limited."""
    sentences = []
    for name, rows in model.report_rows.items():
        if name in model.baselines and name != "random":
            fitted = f"fitted on {rows['train']:,} rows and " if "train" in rows else ""
            unit = "sources" if model.objective == "link" else "rows"
            sentences.append(f"{name.replace('_', ' ').capitalize()}: {fitted}scored on {rows['test']:,} {unit}.")
    return sentences


def scores(model: ModelManifest) -> str:
    """Returns the section with the model's scores beside its baselines."""
    rows = {name: scores for name, scores in (("model, validation", model.val), ("model, test", model.test)) if scores}
    split = "test" if "recall_at_20" in (model.test or {}) or model.objective != "link" else "validation"
    rows |= {f"{name.replace('_', ' ')}, {split}": scores for name, scores in model.baselines.items()}
    if model.objective == "unsupervised" and model.test:
        rows["degree alone, test"] = {name: model.test[f"degree_{name}"] for name in ("roc_auc", "mrr")}
    note = " ".join([*_how_scored(model), *_rows_of_baselines(model)])
    metrics = [name for name in next(iter(rows.values()), {}) if name != "loss" and not name.startswith("degree_")]
    cells = [[words.metric_name(metric), *(row.get(metric) for row in rows.values())] for metric in metrics]
    content = table(["", *rows], cells)
    return section("All scores", content, note if rows else "There was nothing to score on.", wide=len(rows) > 4)
