"""python -m benchmarks.quality DATA [--graphs cora,photo] [--seeds 0,1,2] [--workers 2] [--as-workers 8] [--set A=B]

Scores of the default settings on public graphs, beside those of DGL's own GraphSAGE, as a Markdown table.
DATA has a folder for each graph, with `nodes` and `edges` or a `schema.yaml`. Exits with 1 if one misses its reference.
--as-workers N trains with the batch, rate and warm-up that --batch-size-per-worker 512 gives N workers. The steps are
those that N workers would take.
The seconds are of wall time, and the CPU seconds those of this process. `recipes` are the winners of --preset strong.
Choose settings by the validation column alone.
"""

import argparse
import importlib
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml

import sagepipe
from benchmarks.tables import table
from partitioning.formats.graph import TRAIN, Graph
from partitioning.io import Folder
from pipeline.config.settings import TrainSettings
from pipeline.training.optimizer import plan_schedule

# Test scores of DGL's mean SAGEConv and sampler, with the paper's settings, at the best validation epoch.
REFERENCES = {
    "cora": ("micro_f1", 0.883),
    "citeseer": ("micro_f1", 0.768),
    "photo": ("micro_f1", 0.955),
    "tolokers": ("roc_auc", 0.816),
    "facebook": ("micro_f1", 0.948),
    "dblp": ("micro_f1", 0.931),  # of three plain layers on the whole graph
}
WITHOUT_REFERENCE = {"counties": "r2", "m10": "micro_f1", "twitch/engb": "roc_auc", "twitch/ptbr": "roc_auc"}
OWN_COLUMNS: dict[str, dict[str, Any]] = {
    "counties": {"feature_columns": "income,migration,birth,death,education,unemployment", "label_column": "election"},
    "m10": {"text_columns": "title"},
}
OWN_SETTINGS = {"dblp": {"fanouts": "25,10,10"}}  # as deep as its reference
TOLERANCE = 0.015
COLUMNS = ["graph", "metric", "epochs", "validation", "test", "test, lowest to highest", "reference", "met", "seconds"]
COLUMNS += ["CPU seconds", "recipes"]


def train_seeds(
    tables: Path, seeds: list[int], settings: dict[str, Any], as_workers: int | None
) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        schema, settings = tables / "schema.yaml", OWN_SETTINGS.get(tables.name, {}) | settings
        inputs: dict[str, Any] = (
            {"schema": schema} if schema.exists() else {name: tables / name for name in ("nodes", "edges")}
        )
        sagepipe.partition(**inputs | OWN_COLUMNS.get(tables.name, {}), out=work / "graph", quiet=True)
        if as_workers:
            labelled = Graph.open(Folder(work / "graph")).labelled()
            training = int((labelled.read_column("split").to_numpy() == TRAIN).sum()) if labelled else 0
            schedule = plan_schedule(TrainSettings(batch_size_per_worker=512), 0.01, as_workers, training)
            names = ("batch_size", "learning_rate", "warmup_steps")
            settings = {name: getattr(schedule, name) for name in names} | settings
        common: dict[str, Any] = {
            "graph": work / "graph",
            "cache_dir": work / "cache",
            "quiet": True,
            "report": False,
        } | settings
        runs = []
        for seed in seeds:
            started = time.process_time()
            run = sagepipe.train(out=work / f"model-{seed}", seed=seed, **common)
            runs.append(run | {"cpu_seconds": time.process_time() - started})
        return runs


def summarise(graph: str, runs: list[dict[str, Any]]) -> tuple[list[str], bool]:
    """The graph's row of the table, and whether it meets the reference."""
    metric, reference = REFERENCES.get(graph) or (WITHOUT_REFERENCE[graph], None)
    validation, test = ([run[split][metric] for run in runs] for split in ("val", "test"))
    met = reference is None or statistics.mean(test) >= reference - TOLERANCE
    return [
        graph,
        metric,
        f"{statistics.mean(len(run['losses']) for run in runs):.0f}",
        f"{statistics.mean(validation):.4f}",
        f"{statistics.mean(test):.4f}",
        f"{min(test):.3f} to {max(test):.3f}",
        "" if reference is None else f"{reference:.3f}",
        "" if reference is None else {True: "yes", False: "no"}[met],
        f"{statistics.mean(run['seconds'] for run in runs):.0f}",
        f"{statistics.mean(run['cpu_seconds'] for run in runs):.1f}",
        ", ".join(run["trials"][0]["recipe"] for run in runs if "trials" in run),
    ], met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--graphs", default=",".join(REFERENCES), help="default: %(default)s")
    parser.add_argument("--seeds", default="0,1,2", help="default: %(default)s")
    parser.add_argument("--workers", type=int, default=1, help="default: %(default)s")
    parser.add_argument("--as-workers", type=int, metavar="N")
    parser.add_argument(
        "--set", action="append", default=[], metavar="NAME=VALUE", help="a setting of train; repeat it"
    )
    arguments = parser.parse_args()
    graphs, seeds = arguments.graphs.split(","), [int(seed) for seed in arguments.seeds.split(",")]
    for graph in graphs:
        if graph not in REFERENCES | WITHOUT_REFERENCE:
            parser.error(f"{graph} is not known. Choose from {', '.join(REFERENCES | WITHOUT_REFERENCE)}.")
    settings: dict[str, Any] = {"workers": arguments.workers}
    for pair in arguments.set:
        name, _, value = pair.partition("=")
        settings[name.replace("-", "_")] = yaml.safe_load(value)

    importlib.import_module("pipeline.workflows.train")  # or the first run would pay for importing torch
    results = [
        summarise(graph, train_seeds(arguments.data / graph, seeds, settings, arguments.as_workers)) for graph in graphs
    ]
    print(table(COLUMNS, [cells for cells, _ in results]))
    return 0 if all(met for _, met in results) else 1


if __name__ == "__main__":
    sys.exit(main())
