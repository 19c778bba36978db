"""python -m benchmarks.paper TABLES [--only methods depth samples unseen] [--others TABLES...] [--plot FILE.png]

The experiments of the GraphSAGE paper on any labelled graph, as Markdown tables of test scores. TABLES holds `nodes`
and `edges`. Settings are the defaults, or those of `--config recipes/paper.yaml`.

methods: the baselines, and each aggregator with and without labels.
depth: one to three layers.
samples: the size of a sample against score and time.
unseen: the time to embed nodes that training never saw, against DeepWalk.
--others: a model of TABLES on each of these graphs.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

import sagepipe
from benchmarks.measure import machine
from benchmarks.tables import table
from partitioning.formats.graph import TEST, VAL, Graph
from partitioning.formats.types import NODE_TYPE
from partitioning.io import Folder
from pipeline.config.registry import AGGREGATORS
from pipeline.config.settings import CacheSettings
from pipeline.reports.deepwalk import DeepWalk
from pipeline.stores import Cache, View, load_adjacency

SECTIONS = ("methods", "depth", "samples", "unseen")
DEPTHS = ("25", "25,10", "25,10,10")
SAMPLES = (2, 5, 10, 25, 50)
BASELINES = {
    "random": "random",
    "raw_features": "raw features",
    "deepwalk": "DeepWalk",
    "deepwalk_features": "DeepWalk + features",
}


def score(scores: dict[str, float]) -> float:
    """ROC AUC for two classes, and micro-F1 for more."""
    return scores.get("roc_auc") or scores["micro_f1"]


class Study:
    def __init__(self, tables: Path, work: Path, config: Path | None) -> None:
        self.work, self.common = work, dict[str, Any](cache_dir=work / "cache", config=config, quiet=True)
        work.mkdir(parents=True, exist_ok=True)
        self.graph = self.partition(tables)

    def partition(self, tables: Path) -> Path:
        out = Path(tempfile.mkdtemp(dir=self.work))
        sagepipe.partition(nodes=tables / "nodes", edges=tables / "edges", out=out, quiet=True)
        return out

    def train(self, **settings: Any) -> dict[str, Any]:
        """Settings that were trained before are not trained again."""
        settings = {"aggregator": "mean", "objective": "supervised", "fanouts": "25,10"} | settings
        name = "-".join(map(str, settings.values()))
        return sagepipe.train(graph=self.graph, out=self.work / name, report=False, **settings, **self.common)

    def embed(self, graph: Path, model: dict[str, Any], predictions: bool = False) -> dict[str, Any]:
        out = tempfile.mkdtemp(dir=self.work)
        return sagepipe.embed(graph=graph, model=model["path"], out=out, predictions=predictions, **self.common)

    def evaluate(self, graph: Path, embedded: dict[str, Any], deepwalk: bool = False) -> dict[str, str]:
        result = sagepipe.evaluate(graph=graph, embeddings=embedded["path"], deepwalk=deepwalk, **self.common)
        return {name: f"{score(scores):.3f}" for name, scores in result["scores"].items()}


def methods(study: Study, aggregators: list[str]) -> str:
    rows: list[list[str]] = []
    for aggregator in aggregators:
        embedded = study.embed(study.graph, study.train(aggregator=aggregator, objective="unsupervised"))
        scores = study.evaluate(study.graph, embedded, deepwalk=not rows)
        if not rows:
            rows += [[words, scores[name], scores[name]] for name, words in BASELINES.items()]
        rows.append([aggregator, scores["embeddings"], f"{score(study.train(aggregator=aggregator)['test']):.3f}"])
    return table(["method", "unsupervised", "supervised"], rows)


def by_fanouts(study: Study, choices: list[str]) -> tuple[str, list[float], list[float]]:
    runs = [study.train(fanouts=fanouts) for fanouts in choices]
    scores, seconds = [score(run["test"]) for run in runs], [statistics.median(run["epoch_seconds"]) for run in runs]
    rows = [[a, f"{b:.3f}", f"{c:.2f} s"] for a, b, c in zip(choices, scores, seconds, strict=True)]
    return table(["fanouts", "score", "an epoch"], rows), scores, seconds


def plot(scores: list[float], seconds: list[float], name: str, path: Path) -> None:
    figure = Figure(figsize=(7, 2.6), layout="constrained")
    for axes, values, label in zip(
        figure.subplots(1, 2), (scores, seconds), ("test score", "seconds an epoch"), strict=True
    ):
        axes.plot(SAMPLES, values, marker="o")
        axes.set(xlabel=f"neighbours sampled at each layer ({name})", ylabel=label)
    figure.savefig(path, dpi=110)


def unseen(study: Study) -> str:
    """Both have learnt without the validation and test nodes. We embed every node, and DeepWalk only those."""
    ours = study.embed(study.graph, study.train(inductive=True, epochs=1))["seconds"]
    graph, cache = Graph.open(Folder(study.graph)), Cache(CacheSettings(cache_dir=study.common["cache_dir"]))
    hidden = np.isin(graph.nodes.read_column("split").to_numpy(), [VAL, TEST])
    walker, whole = DeepWalk(0), load_adjacency(graph.edges, View(), cache)
    walker.fit(load_adjacency(graph.edges, View(inductive=NODE_TYPE), cache), torch.from_numpy(np.flatnonzero(~hidden)))
    started = time.perf_counter()
    walker.fit(whole, torch.from_numpy(np.flatnonzero(hidden)))
    theirs = time.perf_counter() - started
    cells = [f"{hidden.sum():,}", f"{ours:.2f} s", f"{theirs:.2f} s", f"{theirs / ours:.1f}"]
    return table(["unseen nodes", "sagepipe", "DeepWalk", "ratio"], [cells])


def others(study: Study, folders: list[Path]) -> str:
    model, rows = study.train(), []
    for folder in folders:
        graph = study.partition(folder)
        scores = study.evaluate(graph, study.embed(graph, model, predictions=True))
        rows.append([folder.name, *(scores[name] for name in ("predictions", "embeddings", "raw_features", "random"))])
    return table(["graph", "the model's predictions", "its embeddings", "raw features", "random"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--only", nargs="*", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--aggregators", nargs="+", choices=AGGREGATORS, default=list(AGGREGATORS))
    parser.add_argument("--others", nargs="+", type=Path, default=[])
    parser.add_argument("--config", type=Path)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--work", type=Path, help="keeps the models of one graph, so that a run can be resumed")
    args = parser.parse_args()
    print(f"{args.tables.name} on {machine()}.\n")
    with tempfile.TemporaryDirectory() as work:
        study = Study(args.tables, args.work or Path(work), args.config)
        if "methods" in args.only:
            print(methods(study, args.aggregators), end="\n\n", flush=True)
        if "depth" in args.only:
            print(by_fanouts(study, list(DEPTHS))[0], end="\n\n", flush=True)
        if "samples" in args.only:
            text, scores, seconds = by_fanouts(study, [f"{size},{size}" for size in SAMPLES])
            print(text, end="\n\n", flush=True)
            if args.plot:
                plot(scores, seconds, args.tables.name, args.plot)
        if "unseen" in args.only:
            print(unseen(study), end="\n\n", flush=True)
        if args.others:
            print(others(study, args.others))


if __name__ == "__main__":
    main()
