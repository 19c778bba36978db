"""Formats a command's result for a person to read, where --json is not given."""

import json
import shlex
import textwrap
from collections.abc import Callable
from typing import Any

from jobs.cli.plan_summary import format_plan
from jobs.cli.tables import text_table
from jobs.common import Result, in_words
from partitioning.io.settings import flag
from partitioning.schema.schema import ONLY_RELATION

_LONGEST_LINE = 90  # of an outline's values; a longer mapping gets a line for each key
_CLEARLY_BETTER = 0.05
_RANKING_COLUMNS = ("recall_at_20", "ndcg_at_20", "precision_at_10", "repeat_recall_at_20", "new_recall_at_20")
_OF_A_NIGHT = ("path", "status", "nodes", "types", "edges", "dim", "changes", "retrain", "checks", "verified")
_PARTS_OF_AN_EXPLANATION = {
    "features": "Its own features",
    "neighbour_features": "Its edges' and neighbours' features",
    "neighbours": "By neighbour",
}


def summary(command: str, result: Result) -> str:
    """Returns the text that a command prints. One without a format of its own gets an outline of its result."""
    if result.get("dry_run"):
        return format_plan(result)
    return _FORMATS.get(command, _outline)(result)


def _run(result: Result) -> str:
    labelled = [_targets(result["targets"])] if "targets" in result else []
    recommended = [_recommend(result["recommend"])] if "recommend" in result else []
    stages = [_partition(result["partition"]), _train(result["train"]), _embed(result["embed"])]
    return "\n".join([*labelled, *stages, *recommended])


def _demo(result: Result) -> str:
    path = result["path"]
    question = f"sagepipe run --schema {shlex.quote(f'{path}/shop/schema.yaml')} --question churn --out churn"
    return f"{_run(result)}\nNext, open {path}/model/report.html. Then try the made-up shop:\n  {question}"


def _dataset(result: Result) -> str:
    return "tables      {path}: {nodes:,} nodes, {edges:,} edge rows ({seconds:.1f} s)".format(**result)


def _schema(result: Result) -> str:
    lines = [f"schema      {result['path']}: {', '.join(result['tables'])} ({result['seconds']:.1f} s)"]
    lines += [f"  left out of {name}: {', '.join(columns)}" for name, columns in result["left_out"].items()]
    return "\n".join([*lines, "Next, check the guesses in that file, and add a question."])


def _targets(result: Result) -> str:
    line = "targets     {path}: {rows:,} rows for {task} ({seconds:.1f} s)"
    return "\n".join([line.format(**result), *_details(result, "split")])


def _partition(result: Result) -> str:
    line = "graph       {path}: {nodes:,} nodes, {edges:,} edges, {0} ({seconds:.1f} s)"
    is_named = list(result.get("relations") or ()) != [ONLY_RELATION]
    details = _details(result, "types", "relations") if is_named else _details(result, "types")
    return "\n".join([line.format(_counted(result["features"], "feature"), **result), *details])


def _train(result: Result) -> str:
    kept = f"kept epoch {result['best_epoch']} of {len(result['losses'])}"
    lines = [f"model       {result['path']}: {kept} ({result['seconds']:.1f} s)"]
    if "ranked_by" in result:
        return "\n".join([*lines, *_ranking_table(result), *_race(result)])
    lines += _details(result, "val", "test")
    lines += _baseline(result, "trees", "trees")
    trees, linear = (result["baselines"].get(name, {}).get("micro_f1") for name in ("trees", "raw_features"))
    if trees is not None and linear is not None and linear > trees + _CLEARLY_BETTER:  # as it is on words
        lines += _baseline(result, "raw_features", "linear")
    if result.get("precision_at_k"):
        tops = ", ".join(f"top {k} {share:.0%}" for k, share in result["precision_at_k"].items())
        lines.append(f"  precision among the highest test scores: {tops}")
    for split, scores in result.get("at_threshold", {}).items():
        lines.append(f"  from the threshold {result['threshold']:.4g}, on {split}: {in_words(scores)}")
    return "\n".join([*lines, *_race(result)])


def _race(result: Result) -> list[str]:
    trials = result.get("trials", [])
    if not trials or "recipe" not in trials[0]:
        return []
    return [
        f"  recipe    {trials[0]['recipe']}, with {result['flags'] or 'no other flags'}",
        "  others    " + ", ".join(f"{trial['recipe']} ({trial['status']})" for trial in trials[1:]),
    ]


def _ranking_table(result: Result) -> list[str]:
    """Returns the scores of a recommender and of its baselines, which are of the last split."""
    splits = [split for split in ("val", "test") if result[split]]
    if not splits:
        return []
    scores = {f"model, {split}": result[split] for split in splits}
    scores |= {f"{name}, {splits[-1]}": of_baseline for name, of_baseline in result["baselines"].items()}
    metrics = [metric for metric in _RANKING_COLUMNS if metric in result[splits[-1]]]
    rows = [[name, *(in_words(own.get(metric)) for metric in metrics)] for name, own in scores.items()]
    return [f"  ranked by {result['ranked_by']}", textwrap.indent(text_table(rows, header=["", *metrics]), "  ")]


def _baseline(result: Result, name: str, label: str) -> list[str]:
    """Returns the line of one baseline, if it was fitted."""
    rows = result["report_rows"].get(name)  # the time budget may have cut them
    lines = _details({label: result["baselines"].get(name)}, label)
    return [f"{line} (fitted on {rows['train']:,} rows)" if rows else line for line in lines]


def _tune(result: Result) -> str:
    trials = f"  trials    {len(result['trials'])}, in {result['path']}/trials.csv"
    flags = f"  flags     {result['flags'] or 'the defaults'}"
    return "\n".join([_train(result), trials, flags])


def _embed(result: Result) -> str:
    count = _counted(result["nodes"], "row" if "rows" in result else "node")
    return "embeddings  {path}: {0}, {dim} wide ({seconds:.1f} s)".format(count, **result)


def _recommend(result: Result) -> str:
    line = "top {k:<8}{path}: {rows:,} rows for {sources:,} nodes ({seconds:.1f} s)"
    lines = [line.format(**result)]
    if result["include_linked"] is not None:
        repeats = "with" if result["include_linked"] else "without"
        cold_starts = _counted(result["cold_start"], "cold start")
        lines.append(f"  ranked by {result['ranked_by']}, {repeats} repeats; {cold_starts}")
    return "\n".join([*lines, *_details(result, "approximate")])


def _similar(result: Result) -> str:
    if "rows" in result:  # it had --all
        return _recommend(result)
    return text_table([[f"{node['similarity']:.4f}", str(node["id"])] for node in result["neighbours"]], right=[0])


def _nightly(result: Result) -> str:
    line = "night       {path}: {nodes:,} nodes, {dim} wide ({seconds:.1f} s)".format(**result)
    feed = f"feed: {in_words(result['changes'])}" if result["changes"] else "a backfill"
    lines = [f"{line}; {feed}", *_details(result, "types")]
    if result.get("recommendations"):
        lines.append("  top {k:<6}{rows:,} rows for {sources:,} nodes".format(**result["recommendations"]))
    return "\n".join([*lines, *_details(result, "retrain")])


def _submit(result: Result) -> str:
    if "result" in result:  # the submitted command had --json
        return json.dumps(result["result"])
    return result.get("logs", "") + f"job {result['job_id']}: {result['status'].lower()}"


def _evaluate(result: Result) -> str:
    metrics = list(result["scores"]["embeddings"])
    rows = [[name, *(in_words(scores.get(metric)) for metric in metrics)] for name, scores in result["scores"].items()]
    return text_table(rows, header=["test", *metrics])


def _explain(result: Result) -> str:
    subject = f"The edge from {result['id']} to {result['dst']}" if "dst" in result else result["id"]
    if "time" in result:
        subject = f"{subject} at {result['time']}"
    verdict = f"{subject} is predicted {in_words(result['prediction'])}"
    if "score" in result:
        verdict += f", with a score of {result['score']:.4f}"
    if "threshold" in result:
        verdict += f" and a threshold of {result['threshold']:.4f}"
    output = f"The log-odds of {result['class']}" if "class" in result else "The prediction"
    change = f"{output} is {result['output']:.4g}, and for a typical one {result['baseline']:.4g}."
    lines = [f"{verdict}.", change, "Each input below with a plus raises it."]
    for key, title in _PARTS_OF_AN_EXPLANATION.items():
        rows = [[f"{part['contribution']:+.4f}", _name_of(part)] for part in result[key]]
        if rows:
            lines += [title, textwrap.indent(text_table(rows, right=[0]), "  ")]
    return "\n".join(lines)


def _name_of(part: dict[str, Any]) -> str:
    """Returns the name of a feature, or the type and id of a neighbour."""
    return " ".join(str(part[key]) for key in ("name", "type", "id") if key in part)


def _info(result: Result) -> str:
    """Returns an outline of one folder, or a column for each of several models."""
    if "nights" in result:
        return _root(result)
    if "models" not in result:
        return _outline(result)
    models = result["models"]
    rows = []
    for split in ("val", "test"):
        scores = [model[split] or {} for model in models]
        metrics = dict.fromkeys(metric for own in scores for metric in own)
        rows += [[f"{split} {metric}", *(in_words(own.get(metric)) for own in scores)] for metric in metrics]
    for name in ("best_epoch", "train_seconds"):
        rows.append([name.replace("_", " "), *(in_words(model[name]) for model in models)])
    for name in models[0]["settings"]:
        rows.append([flag(name), *(in_words(model["settings"][name]) for model in models)])
    folders = ["/".join(model["path"].split("/")[-2:]) for model in models]
    return text_table(rows, header=["", *folders])


def _root(result: Result) -> str:
    """Of the latest night, this shows only what a person asks first. --json has all."""
    latest = result["latest"] or {}
    shown = {name: latest[name] for name in _OF_A_NIGHT if latest.get(name) is not None}
    return _outline(result | {"latest": shown or None})


def _plan(plan: Result) -> str:
    workers = "{workers}, machines: {machines}".format(**plan)
    if not plan["fits"]:
        workers += f". That does NOT fit: a machine has too little {' and '.join(plan['short_of'])}."
    store = plan["store"]
    if store != plan["auto_store"]:
        store += f" (give --store {store})"
    if plan["on_gpu"]:
        store += f", with the {' and '.join(plan['on_gpu'])} on the GPU"
    sizes = {name.removesuffix("_gb"): _size(gigabytes) for name, gigabytes in plan["each_worker"].items()}
    if plan["spills"]:
        sizes["disk"] += ", with layers that spill"
    lines = {
        "graph": "{nodes:,} nodes, {edges:,} edges, {features:,} features".format(**plan["graph"]),
        "a machine": "{memory_gb:,.1f} GB of memory, {disk_gb:,.0f} GB of disk, GPUs: {gpus}".format(**plan["machine"]),
        "fewest workers": _fewest_workers(plan),
        "workers": workers,
        "store": store,
        "each worker": "by arithmetic, for the mean aggregator",
        "  memory": "train {train_memory}, embed {embed_memory}".format(**sizes),
        "  disk": sizes["disk"],
        "  receives": "{step_traffic} a step, {embed_traffic} in embed".format(**sizes),
    }
    return text_table(lines.items())


def _fewest_workers(plan: Result) -> str:
    if plan["fewest_workers"]:
        without_spilling = plan["fewest_workers_without_spilling"] or "more than can run"
        return f"{plan['fewest_workers']}; for `embed` to keep its layers off the disk, {without_spilling}"
    text = "none, since not even the most workers fit such machines"
    if plan["graph"]["shards"]:
        text += f". Workers own whole shards, and this graph has {plan['graph']['shards']}: see --parts"
    return text


def _size(gigabytes: float) -> str:
    return f"{gigabytes:,.1f} GB" if gigabytes >= 1 else f"{1000 * gigabytes:.1f} MB"


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _details(result: Result, *names: str) -> list[str]:
    """Returns an indented line for each of these keys that has a value."""
    return [f"  {name:<9} {in_words(result[name])}" for name in names if result.get(name)]


def _outline(result: Result) -> str:
    return "\n".join(_outline_lines({key: value for key, value in result.items() if key != "seconds"}))


def _outline_lines(values: dict[str, Any], indent: str = "") -> list[str]:
    lines = []
    for key, value in values.items():
        if isinstance(value, dict) and len(in_words(value)) > _LONGEST_LINE:
            lines += [f"{indent}{key}:", *_outline_lines(value, indent + "  ")]
        elif key == "fixes":
            lines += [f"fix: {fix}" for fix in value] or ["Nothing is missing."]
        else:
            lines.append(f"{indent}{key}: {in_words(value)}")
    return lines


_FORMATS: dict[str, Callable[[Result], str]] = {
    "run": _run,
    "demo": _demo,
    "dataset": _dataset,
    "schema": _schema,
    "targets": _targets,
    "partition": _partition,
    "train": _train,
    "tune": _tune,
    "embed": _embed,
    "recommend": _recommend,
    "similar": _similar,
    "nightly": _nightly,
    "serve": "The server at {url} has stopped.".format_map,
    "submit": _submit,
    "evaluate": _evaluate,
    "explain": _explain,
    "info": _info,
    "plan": _plan,
}
