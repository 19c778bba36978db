"""python -m benchmarks.speed TABLES [--work DIR] [--only partition,train,embed,variants,layer] [--json]

Time sagepipe against stock and tuned DGL on the CPU, one process after another, each with every core and with the same
tuning of its process. `benchmarks.measure` says how memory is counted.
TABLES holds nodes/ and edges/ as Parquet shards, with each edge in both directions. The targets are for a graph of
Reddit's shape: on a small one, starting Python outweighs the work.
"""

import argparse
import dataclasses
import functools
import json
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.measure import Measurement, machine, measure
from benchmarks.tables import table

SECTIONS = ("partition", "train", "embed", "variants", "layer")
SETTINGS = ("--batch-size", 512, "--fanouts", "25,10", "--dim", 256)
PEERS = ("stock", "tuned")
EPOCH_TARGETS = {"stock": 7.0, "tuned": 2.5}
EMBED_TARGETS = {"stock": 7.0, "tuned": 2.0}
MEMORY_TARGET = 2.0  # a job should keep its speed with this many times less memory than the leaner peer needs
KEPT_SPEED = 0.8
EMBED_LIMIT_GIB = 4.0
PARTITION_CAP_GIB = 0.75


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


@dataclasses.dataclass(frozen=True)
class Row:
    """Our figure beside another, in the same unit. Less is better, so a ratio above 1 is in our favour."""

    what: str
    unit: str
    ours: float
    against: str
    theirs: float
    target: float

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    @property
    def met(self) -> bool:
        return self.ratio >= self.target


class Bench:
    """Starts the processes and keeps what each measured."""

    def __init__(self, tables: Path, work: Path) -> None:
        self.tables, self.work = tables, work
        self.graph = work / "graph"
        self.runs: dict[str, Measurement] = {}

    def run(self, name: str, module: str, *arguments: object, cap: int | None = None) -> Measurement:
        name += f", under {cap / 2**30:.2f} GiB" if cap else ""
        print(f"{name}: ", end="", file=sys.stderr, flush=True)
        os.sync()  # or this run would pay for writing the last one's files
        run = self.runs[name] = measure([sys.executable, "-m", module, *arguments], cap)
        print(f"{run.seconds:.1f} s, {run.peak_gib:.2f} GiB", file=sys.stderr)
        return run

    def peer(self, name: str, *arguments: object) -> Measurement:
        run = self.run(name, "benchmarks.tuned", "benchmarks.dgl_peer", self.tables, *arguments)
        ours, theirs = self.runs["partition"].output["edges"], run.output["edges"]
        if ours != theirs:
            sys.exit(f"sagepipe has {ours:,} edges and DGL {theirs:,}: give each edge once in each direction.")
        return run

    def partition(self, name: str, edges: Path, out: Path, cap: int | None = None) -> Measurement:
        paths = ("--nodes", self.tables / "nodes", "--edges", edges, "--out", out)
        return self.run(name, "sagepipe", "partition", *paths, "--workers", 1, "--overwrite", "--json", cap=cap)

    def train(self, model: str, *flags: object, cold: bool = False, cap: int | None = None) -> Measurement:
        return self._on_graph("train", model, "--out", self.work / model, *SETTINGS, *flags, cold=cold, cap=cap)

    def embed(self, model: str, *flags: object, cold: bool = False, cap: int | None = None) -> Measurement:
        """Training ends with exact inference, so unless `cold` it has left the cache warm for this."""
        paths = "--model", self.work / model, "--out", self.work / "embeddings"
        return self._on_graph("embed", model, *paths, *flags, cold=cold, cap=cap)

    def _on_graph(self, command: str, model: str, *flags: object, cold: bool, cap: int | None) -> Measurement:
        """Only with a `cold` cache do the cached arrays count toward a run's memory."""
        if cold:
            shutil.rmtree(self.work / "cache", ignore_errors=True)
        flags += ("--graph", self.graph, "--workers", 1, "--device", "cpu", "--cache-dir", self.work / "cache")
        flags += ("--memory-gb", cap / 1e9) if cap else ()
        name = f"{command} {model}" + ", cold" * cold
        return self.run(name, "sagepipe", command, *flags, "--overwrite", "--json", cap=cap)


def against_peers(bench: Bench, sections: Sequence[str], steps: int) -> list[Row]:
    jobs: dict[str, Callable[..., Measurement]] = {
        "partition": functools.partial(bench.partition, "partition", bench.tables / "edges", bench.work / "again"),
        "train": functools.partial(bench.train, "trained", "--epochs", 2, cold=True),
        "embed": functools.partial(bench.embed, "model", cold=True),
    }
    ours = {"partition": bench.runs["partition"]}
    if "train" in sections:
        ours["train"] = jobs["train"]()
        wide = bench.train("float32", "--epochs", 2, "--precision", "float32")
    if "embed" in sections:
        bench.train("model", "--epochs", 1, "--max-steps", 1)
        ours["embed"], warm = jobs["embed"](), bench.embed("model")

    flags = ["--steps", steps if "train" in sections else 0, *([] if "embed" in sections else ["--no-inference"])]
    peers = {name: bench.peer(f"{name} DGL", name, *flags) for name in PEERS}

    rows = []
    if "partition" in sections:
        load = min(peer.output["load_seconds"] for peer in peers.values())
        rows.append(Row("`partition`, whole command", "s", ours["partition"].seconds, "DGL, loading only", load, 1))
    if "train" in sections:
        for what, run in {"training epoch": ours["train"], "training epoch, float32 table": wide}.items():
            for name, peer in peers.items():
                against, theirs = f"{name} DGL, scaled from {steps} steps", peer.output["scaled_epoch_seconds"]
                rows.append(Row(what, "s", run.output["epoch_seconds"][-1], against, theirs, EPOCH_TARGETS[name]))
    if "embed" in sections:
        for name, peer in peers.items():
            against, theirs = f"{name} DGL, inference only", peer.output["inference_seconds"]
            rows.append(Row("`embed`, whole command", "s", warm.seconds, against, theirs, EMBED_TARGETS[name]))
    leanest = min(peers, key=lambda name: peers[name].peak_bytes)
    against, cap = f"{leanest} DGL, the leaner peer", int(peers[leanest].peak_bytes / MEMORY_TARGET)
    for job in sections:
        rows.append(Row(f"`{job}`, peak memory", "GiB", ours[job].peak_gib, against, peers[leanest].peak_gib, 1))
        capped = f"`{job}`, whole command, under {cap / 2**30:.2f} GiB"
        rows.append(Row(capped, "s", jobs[job](cap=cap).seconds, "itself with no cap", ours[job].seconds, KEPT_SPEED))
    return rows


def partition_growth(bench: Bench) -> list[Row]:
    """Whether `partition` keeps its speed under one small cap: with fewer edges, all, and as many around one hub."""
    files, scratch, rows = shards(bench.tables / "edges"), bench.work / "growth", []
    for name, write in {
        "a quarter of the edges": functools.partial(link_shards, files[: math.ceil(len(files) / 4)]),
        "all edges": functools.partial(link_shards, files),
        "one node in half of the rows": functools.partial(write_hub_shards, files),
    }.items():
        write(scratch / "edges")
        free, capped = (
            bench.partition(f"partition, {name}", scratch / "edges", scratch / f"graph-{cap}", cap).seconds
            for cap in (None, int(PARTITION_CAP_GIB * 2**30))
        )
        what = f"`partition` under {PARTITION_CAP_GIB} GiB, {name}"
        rows.append(Row(what, "s", capped, "itself with no cap", free, KEPT_SPEED))
        shutil.rmtree(scratch)
    return rows


def shards(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.parquet"))


def link_shards(files: list[Path], out: Path) -> None:
    out.mkdir(parents=True)
    for file in files:
        try:
            os.link(file, out / file.name)
        except OSError:  # another file system
            shutil.copyfile(file, out / file.name)


def write_hub_shards(files: list[Path], out: Path) -> None:
    """Point every other row at one node. Most of those rows then repeat, but all must be shuffled to find that out."""
    out.mkdir(parents=True)
    hub = next(pq.ParquetFile(files[0]).iter_batches(1))["dst"][0]
    for file in files:
        source = pq.ParquetFile(file)
        with pq.ParquetWriter(out / file.name, source.schema_arrow, use_dictionary=False) as writer:
            for batch in source.iter_batches(1 << 20):
                dst = pc.if_else(pa.array(np.arange(len(batch)) % 2 == 0), hub, batch["dst"])
                position = batch.schema.get_field_index("dst")
                writer.write_batch(batch.set_column(position, batch.schema.field(position), dst))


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
        return [row.what, ours, row.against, theirs, f"{row.ratio:.2f}", f"{row.target:g}", "yes" if row.met else "no"]

    return table(["", "sagepipe", "against", "its figure", "ratio", "target", "met"], map(cells, rows))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--work", type=Path, help="where to make the scratch folder, which is removed at the end")
    parser.add_argument("--only", type=lambda text: text.split(","), default=SECTIONS[:3], help=",".join(SECTIONS))
    parser.add_argument("--steps", type=int, default=30, help="steps that each peer's epoch is scaled from")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if not set(args.only) <= set(SECTIONS):
        parser.error(f"--only takes any of {','.join(SECTIONS)}")
    if args.steps < 1:
        parser.error("--steps must be at least 1")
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
        bench = Bench(args.tables.resolve(), Path(work).resolve())
        graph = bench.partition("partition", bench.tables / "edges", bench.graph).output
        jobs = [section for section in SECTIONS[:3] if section in args.only]
        rows = against_peers(bench, jobs, args.steps) if jobs else []
        rows += partition_growth(bench) if "partition" in args.only else []
        rows += variants(bench) if "variants" in args.only else []
        rows += layer(bench) if "layer" in args.only else []

    if args.json:
        result = {
            "machine": machine(),
            "comparisons": [{**dataclasses.asdict(row), "ratio": row.ratio, "met": row.met} for row in rows],
            "runs": {name: dataclasses.asdict(run) for name, run in bench.runs.items()},
        }
        print(json.dumps(result))
        return
    print(f"{graph['nodes']:,} nodes and {graph['edges']:,} edges on {machine()}.\n\n{comparison_table(rows)}")


if __name__ == "__main__":
    main()
