"""python -m benchmarks.speed TABLES [--small TABLES] [--only SECTION,...] [--rounds 3] [--work DIR] [--json]

Times sagepipe against stock and tuned DGL on the CPU. The sides take turns, each with every core and the same tuning of
its process, and a figure is the median of the rounds.

race: a training step, `embed`, and a night.            busy: each command beside a busy process.
files: `partition` of 1,000 files, against one.         cold: a first `run` on the --small graph, such as cora.
variants: a step of each other aggregator.              layer: our mean against --layer dgl.nn:SAGEConv.
memory: peaks, and speed under a cap. `benchmarks.measure` says how memory is counted.

The last two run only if --only names them, and the last three take one round. TABLES holds nodes/ and edges/ as Parquet
shards, with each edge in both directions. The targets are for a graph of Reddit's shape: on a small one, starting
Python outweighs the work.
"""

import argparse
import dataclasses
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.bench import Bench, Row, shards
from benchmarks.measure import machine
from benchmarks.memory import under_caps
from benchmarks.tables import table
from benchmarks.waiting import busy, cold_start, many_files

SECTIONS = ("race", "busy", "files", "cold", "variants", "layer", "memory")
STEP_TARGETS = {"stock": 7.0, "tuned": 1.6}
EMBED_TARGETS = {"stock": 7.0, "tuned": 2.0}
NIGHT_TARGET = 1.5
EMBED_LIMIT_GIB = 4.0


@dataclasses.dataclass(frozen=True)
class Variant:
    aggregator: str
    steps: int  # ours; enough that the first, slow one counts for little
    peer_steps: int = 0
    target: float | None = None
    objective: str = "supervised"


VARIANTS = {
    "gcn": Variant("gcn", 100, peer_steps=15, target=5),
    "pool": Variant("pool", 20, peer_steps=5, target=1),
    "meanpool": Variant("meanpool", 1),
    "lstm": Variant("lstm", 10, peer_steps=2, target=1),
    "attention": Variant("attention", 1),
    "unsupervised": Variant("mean", 60, peer_steps=10, target=5, objective="unsupervised"),
}


def race(bench: Bench, steps: int) -> list[Row]:
    def ours() -> dict[str, float]:
        trained = bench.train("model", "--epochs", 2, "--max-steps", steps, "--no-report").output
        figures = {
            "step": trained["epoch_seconds"][-1] / trained["steps_per_epoch"],
            "embed": bench.embed("model").seconds,
        }
        with tempfile.TemporaryDirectory(dir=bench.work) as cold:
            tables = (
                "--nodes",
                bench.tables / "nodes",
                "--edges",
                bench.tables / "edges",
                "--model",
                bench.work / "model",
            )
            flags = "--root", f"{cold}/root", "--cache-dir", f"{cold}/cache", "--device", "cpu", "--json"
            return figures | {"night": bench.run("night", "sagepipe", "nightly", *tables, *flags).seconds}

    def theirs(peer: str) -> dict[str, float]:
        run = bench.peer(f"{peer} DGL", peer, "--steps", steps)
        figures = {name: run.output[f"{key}_seconds"] for name, key in {"step": "step", "embed": "inference"}.items()}
        figures |= {"load": run.output["load_seconds"], "night": run.seconds - run.output["training_seconds"]}
        return {f"{peer} {name}": value for name, value in figures.items()}

    seconds, rows = bench.in_turns(ours, lambda: theirs("tuned"), lambda: theirs("stock")), []
    for peer, target in STEP_TARGETS.items():
        rows.append(
            Row("a training step", "ms", 1000 * seconds["step"], f"{peer} DGL", 1000 * seconds[f"{peer} step"], target)
        )
    for peer, target in EMBED_TARGETS.items():
        against = f"{peer} DGL's inference alone"
        rows.append(Row("`embed`, the whole command", "s", seconds["embed"], against, seconds[f"{peer} embed"], target))
    what, against = "a night, from tables, with a cold cache", "tuned DGL, writing nothing"
    rows.append(Row(what, "s", seconds["night"], against, seconds["tuned night"], NIGHT_TARGET))
    return [
        *rows,
        Row("`partition`", "s", bench.runs["partition"][0].seconds, "loading into DGL", seconds["tuned load"], None),
    ]


def variants(bench: Bench) -> list[Row]:
    steps, memory = [], []
    for name, variant in VARIANTS.items():
        aggregator, supervised = ("--aggregator", variant.aggregator), variant.objective == "supervised"
        flags = ("--objective", variant.objective, "--epochs", 1, "--max-steps", variant.steps)
        trained = bench.train(name, *aggregator, *flags).output
        if variant.target:
            ours = trained["epoch_seconds"][-1] / min(variant.steps, trained["steps_per_epoch"])
            peer_flags = ("--steps", variant.peer_steps, "--warmup", 1, *([] if supervised else ["--unsupervised"]))
            theirs = bench.peer(f"stock DGL {name}", "stock", *aggregator, *peer_flags).output["step_seconds"]
            against = "stock DGL, whose LSTM is as wide as its input" if name == "lstm" else "stock DGL"
            steps.append(Row(f"{name} step", "ms", 1000 * ours, against, 1000 * theirs, variant.target))
        if supervised:
            peak = bench.embed(name, cold=True).peak_gib
            memory.append(Row(f"`embed` with {name}, peak memory", "GiB", peak, "the limit", EMBED_LIMIT_GIB, 1))
    return steps + memory


def layer(bench: Bench) -> list[Row]:
    """Our mean against DGL's own SAGEConv, given as --layer. All else about the two runs is the same."""
    named, steps, seconds = ("--layer", "dgl.nn:SAGEConv"), 40, []
    for name, flags in {"ours": (), "layer": named}.items():
        options = ("--layer-options", "{aggregator_type: mean}") if flags else ()
        trained = bench.train(name, *flags, *options, "--epochs", 2, "--max-steps", steps).output
        step = trained["epoch_seconds"][-1] / trained["steps_per_epoch"]
        seconds.append((1000 * step, bench.embed(name, *flags).seconds))
    return [
        Row(what, unit, ours, "`--layer dgl.nn:SAGEConv`", theirs, 1)
        for what, unit, ours, theirs in zip(["mean step", "`embed`, whole command"], ["ms", "s"], *seconds, strict=True)
    ]


def comparison_table(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        digits = {"ms": 0, "s": 1, "GiB": 2}[row.unit]
        ours, theirs = (f"{value:,.{digits}f} {row.unit}" for value in (row.ours, row.theirs))
        target = ["", ""] if row.target is None else [f"{row.target:.2g}", "yes" if row.met else "no"]
        return [row.what, ours, row.against, theirs, f"{row.ratio:.2f}", *target]

    return table(["", "sagepipe", "against", "its figure", "ratio", "target", "met"], map(cells, rows))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--work", type=Path, help="where to make the scratch folder, which is removed at the end")
    parser.add_argument("--only", type=lambda text: text.split(","), default=SECTIONS[:5], help=",".join(SECTIONS))
    parser.add_argument("--steps", type=int, default=30, help="steps that each side's time is the mean of")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--small", type=Path, help="the tables of a small graph, for the section cold")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if not set(args.only) <= set(SECTIONS):
        parser.error(f"--only takes any of {','.join(SECTIONS)}")
    if min(args.steps, args.rounds) < 1:
        parser.error("--steps and --rounds must be at least 1")
    if not (shards(args.tables / "nodes") and shards(args.tables / "edges")):
        parser.error(f"{args.tables} needs nodes/*.parquet and edges/*.parquet")
    return args


def main() -> None:
    args = parse_arguments()
    if args.work:
        args.work.mkdir(parents=True, exist_ok=True)
    # Or whoever runs first would pay for the disk on behalf of the rest.
    for file in args.tables.glob("*/*.parquet"):
        with file.open("rb") as source, open(os.devnull, "wb") as sink:
            shutil.copyfileobj(source, sink)

    # Always a new folder: a job whose output is already there does nothing.
    with tempfile.TemporaryDirectory(prefix="sagepipe-speed-", dir=args.work) as work:
        bench = Bench(args.tables.resolve(), Path(work).resolve(), args.rounds)
        graph = bench.partition("partition", bench.tables / "edges", bench.graph).output
        sections: dict[str, Callable[[], list[Row]]] = {
            "race": lambda: race(bench, args.steps),
            "busy": lambda: busy(bench),
            "files": lambda: many_files(bench),
            "cold": lambda: cold_start(bench, args.small.resolve()) if args.small else [],
            "variants": lambda: variants(bench),
            "layer": lambda: layer(bench),
            "memory": lambda: under_caps(bench),
        }
        rows = [row for name, section in sections.items() if name in args.only for row in section()]

    if args.json:
        result = {
            "machine": machine(),
            "comparisons": [{**dataclasses.asdict(row), "ratio": row.ratio, "met": row.met} for row in rows],
            "runs": {name: [*map(dataclasses.asdict, runs)] for name, runs in bench.runs.items()},
        }
        print(json.dumps(result))
        return
    print(f"{graph['nodes']:,} nodes and {graph['edges']:,} edges on {machine()}.\n\n{comparison_table(rows)}")


if __name__ == "__main__":
    main()
