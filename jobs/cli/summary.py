"""Formats a command's result for a person to read, where --json is not given."""

import json
from typing import Any

from jobs.common import Result, in_words, printable
from partitioning.io.settings import flag


def summary(command: str, result: Result) -> str:
    if command == "demo":
        return f"{summary('run', result)}\nNext, open {result['path']}/model/report.html."
    if command == "run":
        return "\n".join(summary(name, result[name]) for name in ("partition", "train", "embed"))
    if command == "partition":
        line = "graph       {path}: {nodes:,} nodes, {edges:,} edges, {features:,} features ({seconds:.1f} s)"
        return "\n".join([line.format(**result), *_details(result, "types", "relations")])
    if command == "tune":
        trials = f"  trials    {len(result['trials'])}, in {result['path']}/trials.csv"
        return "\n".join([summary("train", result), trials, f"  flags     {result['flags'] or 'the defaults'}"])
    if command == "explain":
        return _explanation(result)
    if command == "info" and "models" in result:
        return _comparison(result["models"])
    if command == "train":
        kept = f"epoch {result['best_epoch']} of {len(result['losses'])}"
        lines = [f"model       {result['path']}: {kept} ({result['seconds']:.1f} s)", *_details(result, "val", "test")]
        return "\n".join(lines + _baselines(result) + _threshold(result))
    if command == "embed":
        things = "rows" if "rows" in result else "nodes"
        return "embeddings  {path}: {nodes:,} {0}, {dim} wide ({seconds:.1f} s)".format(things, **result)
    if command in ("recommend", "similar") and "rows" in result:
        line = "top {k:<8}{path}: {rows:,} rows for {sources:,} nodes ({seconds:.1f} s)"
        return "\n".join([line.format(**result), *_details(result, "approximate")])
    if command == "plan":
        return _plan(result)
    if command == "submit":
        if "result" in result:  # the submitted command had --json
            return json.dumps(result["result"])
        return result.get("logs", "") + f"job {result['job_id']}: {result['status'].lower()}"
    if command == "similar":
        return "\n".join(
            f"{node['similarity']:7.4f}  {printable(str(node['id']), kept='')}" for node in result["neighbours"]
        )
    if command == "nightly":
        feed = f"; feed: {in_words(result['changes'])}" if result["changes"] else "; a backfill"
        line = "night       {path}: {nodes:,} nodes, {dim} wide ({seconds:.1f} s)".format(**result) + feed
        return "\n".join([line, *_details(result, "types", "recommendations")])
    if command == "dataset":
        return "tables      {path}: {nodes:,} nodes, {edges:,} edge rows ({seconds:.1f} s)".format(**result)
    if command == "evaluate":
        metrics = list(result["scores"]["embeddings"])
        rows = [["test", *metrics]]
        rows += [
            [name, *(in_words(scores.get(metric)) for metric in metrics)] for name, scores in result["scores"].items()
        ]
        return _table(rows)
    return "\n".join(_outline({key: value for key, value in result.items() if key != "seconds"}))


def _details(result: Result, *names: str) -> list[str]:
    """Returns an indented line for each of these keys that has a value."""
    width = max([9, *(len(name) for name in names if result.get(name))]) + 1
    return [f"  {name:<{width}}{in_words(result[name])}" for name in names if result.get(name)]


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _baselines(result: Result) -> list[str]:
    """Returns a line for each strong baseline. The budget may have cut the trees' rows, so their line gives those."""
    trees = _details(result["baselines"], "trees")
    if trees and (rows := result["report_rows"].get("trees")):
        trees[-1] += f" (fitted on {rows['train']:,} rows)"
    return trees + _details(result["baselines"], "popularity", "item_cosine")


def _threshold(result: Result) -> list[str]:
    found = [
        f"  precision among the top k test scores: {in_words(top)}"
        for top in filter(None, [result.get("precision_at_k")])
    ]
    return found + [
        f"  from the threshold {result['threshold']:.4g}, on {name}: {in_words(each)}"
        for name, each in result.get("at_threshold", {}).items()
    ]


def _explanation(result: Result) -> str:
    score = f", with a score of {result['score']:.4f}" if "score" in result else ""
    score += f" and a threshold of {result['threshold']:.4f}" if "threshold" in result else ""
    what = f"the log-odds of {result['class']}" if "class" in result else "the prediction"
    lines = [f"{result['id']} is predicted {in_words(result['prediction'])}{score}."]
    lines.append(f"Its inputs take {what} from {result['baseline']:.4g}, for average ones, to {result['output']:.4g}.")
    for key, title in {
        "features": "Its own features",
        "neighbour_features": "Its edges' and neighbours' features",
        "neighbours": "By neighbour",
    }.items():
        names = [" ".join(str(each[part]) for part in ("name", "type", "id") if part in each) for each in result[key]]
        rows = [
            f"  {each['contribution']:+9.4f}  {printable(name, kept='')}"
            for each, name in zip(result[key], names, strict=True)
        ]
        lines += [title, *rows] if rows else []
    return "\n".join(lines)


def _comparison(models: list[Result]) -> str:
    """Returns a column for each model."""
    scores = dict.fromkeys(
        (split, name) for split in ("val", "test") for model in models for name in model[split] or {}
    )
    rows = [["", *("/".join(model["path"].split("/")[-2:]) for model in models)]]
    rows += [
        [f"{split} {name}", *(in_words((model[split] or {}).get(name)) for model in models)] for split, name in scores
    ]
    rows += [
        [name.replace("_", " "), *(in_words(model[name]) for model in models)]
        for name in ("best_epoch", "train_seconds")
    ]
    rows += [[flag(name), *(in_words(model["settings"][name]) for model in models)] for name in models[0]["settings"]]
    return _table(rows)


def _plan(plan: Result) -> str:
    each = {name.removesuffix("_gb"): _size(gb) for name, gb in plan["each_worker"].items()}
    fewest = "none, since not even the most workers fit such machines"
    if plan["fewest_workers"]:
        fewest = f"{plan['fewest_workers']}; for `embed` to keep its layers off the disk, "
        fewest += str(plan["fewest_workers_without_spilling"] or "more than can run")
    elif plan["graph"]["shards"]:
        fewest += f". Workers own whole shards, and this graph has {plan['graph']['shards']}: see --parts"
    short = "" if plan["fits"] else f". That does NOT fit: a machine has too little {' and '.join(plan['short_of'])}."
    store = plan["store"] if plan["store"] == plan["auto_store"] else f"{plan['store']} (give --store {plan['store']})"
    lines = {
        "graph": "{nodes:,} nodes, {edges:,} edges, {features:,} features".format(**plan["graph"]),
        "a machine": "{memory_gb:,.1f} GB of memory, {disk_gb:,.0f} GB of disk, GPUs: {gpus}".format(**plan["machine"]),
        "fewest workers": fewest,
        "workers": "{workers}, machines: {machines}".format(**plan) + short,
        "store": store + f", with the {' and '.join(plan['on_gpu'])} on the GPU" * bool(plan["on_gpu"]),
        "each worker": "by arithmetic, for the mean aggregator",
        "  memory": "train {train_memory}, embed {embed_memory}".format(**each),
        "  disk": each["disk"] + ", with layers that spill" * plan["spills"],
        "  receives": "{step_traffic} a step, {embed_traffic} in embed".format(**each),
    }
    return "\n".join(f"{name:<16}{text}".rstrip() for name, text in lines.items())


def _size(gb: float) -> str:
    return f"{gb:,.1f} GB" if gb >= 1 else f"{1000 * gb:.1f} MB"


def _outline(values: dict[str, Any], indent: str = "") -> list[str]:
    lines = []
    for key, value in values.items():
        if isinstance(value, dict) and len(in_words(value)) > 90:
            lines += [f"{indent}{key}:", *_outline(value, indent + "  ")]
        elif key == "fixes":
            lines += [f"fix: {fix}" for fix in value] or ["Nothing is missing."]
        else:
            lines.append(f"{indent}{key}: {in_words(value)}")
    return lines
