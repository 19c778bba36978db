"""python -m benchmarks.speed TABLES [--small TABLES] [--only SECTION,...] [--rounds 3] [--work DIR] [--json]

Times sagepipe against stock and tuned DGL on the CPU. The sides take turns, each with every core and the same tuning of
its process, and a figure is the median of the rounds.

race: a training step, `embed`, and a night.            run: a whole `run`, and the time to a validation score.
busy: each command beside a busy process.               files: `partition` of many small Parquet and CSV files.
sparse: a step on a bag of words.
cold: a first `run` on the --small graph, such as cora. variants: a step of each other aggregator.
layer: our mean against --layer dgl.nn:SAGEConv.        memory: peaks, and speed under a cap.

The last two run only if --only names them, and the last three take one round. TABLES holds nodes/ and edges/ as Parquet
shards, with each edge in both directions, as `benchmarks.reddit_shape` writes them. The targets are for that graph: on
a small one, starting Python outweighs the work. `benchmarks.measure` says how memory is counted.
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
from benchmarks.race import race, whole_run
from benchmarks.sparse import sparse_step
from benchmarks.tables import table
from benchmarks.waiting import busy, cold_start, daily_files, many_files

SECTIONS = ("race", "run", "busy", "files", "sparse", "cold", "variants", "layer", "memory")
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
    parser.add_argument("--only", type=lambda text: text.split(","), default=SECTIONS[:7], help=",".join(SECTIONS))
    parser.add_argument("--steps", type=int, default=30, help="steps that each side's time is the mean of")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--small", type=Path, help="the tables of a small graph, for the section cold")
    parser.add_argument("--no-stock", action="store_true", help="leave stock DGL, which is slow, out of the race")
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
            "race": lambda: race(bench, args.steps, ["tuned"] if args.no_stock else ["stock", "tuned"]),
            "run": lambda: whole_run(bench),
            "busy": lambda: busy(bench),
            "files": lambda: many_files(bench) + daily_files(bench),
            "sparse": lambda: sparse_step(bench),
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
