"""The sections `busy`, `files` and `cold` of `benchmarks.speed`: what a user waits for, beside the arithmetic."""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.bench import Bench, Row
from benchmarks.daily_files import DAYS, PARTITION_FLAGS, write_daily_files
from partitioning.io.machine import environment

NODES, EDGES, FEATURES, CLASSES = 50_000, 500_000, 64, 8
BUSY_SLOWDOWN, MANY_FILES_SLOWDOWN = 2.5, 3.0  # the most that either may cost


def write_medium_graph(folder: Path, files: int) -> tuple[object, ...]:
    """Writes a generated graph with each table in so many files, and returns the flags that name them."""
    random = np.random.default_rng(0)
    label, (src, dst) = np.arange(NODES) % CLASSES, random.integers(NODES, size=(2, EDGES))
    features = 0.2 * random.standard_normal((CLASSES, FEATURES))[label] + random.standard_normal((NODES, FEATURES))
    dst = np.where(random.random(EDGES) < 0.5, dst - label[dst] + label[src], dst)
    nodes = pa.table({"id": np.arange(NODES), "features": list(features.astype(np.float32)), "label": label})
    for name, table in {"nodes": nodes, "edges": pa.table({"src": src, "dst": dst})}.items():
        (folder / name).mkdir(parents=True)
        for number, rows in enumerate(np.array_split(np.arange(len(table)), files)):
            pq.write_table(table.take(rows), folder / name / f"part-{number:05}.parquet")
    return "--nodes", folder / "nodes", "--edges", folder / "edges"


@contextlib.contextmanager
def busy_neighbour() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def busy(bench: Bench) -> list[Row]:
    """Times each command beside one process that never sleeps, and alone."""
    work = bench.work / "busy"
    graph, model, embeddings = (work / name for name in ("graph", "model", "embeddings"))
    common = "--graph", graph, "--cache-dir", work / "cache"
    commands = {
        "partition": (*write_medium_graph(work, 1), "--out", graph, "--overwrite"),
        "train": (*common, "--out", model, "--epochs", 2, "--device", "cpu", "--overwrite"),
        "embed": (*common, "--model", model, "--out", embeddings, "--device", "cpu", "--overwrite"),
        "evaluate": (*common, "--embeddings", embeddings),
    }

    def run_all(how: str) -> dict[str, float]:
        with busy_neighbour() if how == "busy" else contextlib.nullcontext():
            names = {f"{command}, {how}": (command, *flags, "--json") for command, flags in commands.items()}
            return {name: bench.run(name, "sagepipe", *line).seconds for name, line in names.items()}

    seconds = bench.in_turns(lambda: run_all("alone"), lambda: run_all("busy"))
    return [
        Row(
            f"`{name}` beside a busy process",
            "s",
            seconds[f"{name}, busy"],
            "itself alone",
            seconds[f"{name}, alone"],
            1 / BUSY_SLOWDOWN,
        )
        for name in commands
    ]


def many_files(bench: Bench) -> list[Row]:
    def side(files: int) -> Callable[[], dict[str, float]]:
        flags = (
            *write_medium_graph(work := bench.work / f"files-{files}", files),
            "--out",
            work / "graph",
            "--overwrite",
        )
        return lambda: {f"{files}": bench.run(f"{files} files", "sagepipe", "partition", *flags, "--json").seconds}

    seconds = bench.in_turns(side(1), side(1000))
    what = "`partition`, 1,000 files a table"
    return [Row(what, "s", seconds["1000"], "itself with one", seconds["1"], 1 / MANY_FILES_SLOWDOWN)]


def daily_files(bench: Bench) -> list[Row]:
    write_daily_files(folder := bench.work / "daily")

    def both() -> dict[str, float]:
        flags = "--edges", folder, *PARTITION_FLAGS, "--out", bench.work / "sales", "--overwrite", "--json"
        ours = bench.run("daily files", "sagepipe", "partition", *flags)
        theirs = bench.run("pandas", "benchmarks.tuned", "benchmarks.daily_files", folder, bench.work / "sales.parquet")
        return {"ours": ours.seconds, "theirs": theirs.seconds}

    seconds = bench.in_turns(both)
    what, against = f"`partition`, {DAYS} daily CSV files", "pandas, which checks nothing"
    return [Row(what, "s", seconds["ours"], against, seconds["theirs"], None)]


def cold_start(bench: Bench, tables: Path) -> list[Row]:
    """Times a first `run`, with nothing compiled or cached, beside a plain DGL script that takes as many steps."""
    steps = []

    def ours(workers: int) -> dict[str, float]:
        work = Path(tempfile.mkdtemp(dir=bench.work))
        flags = "--nodes", tables / "nodes", "--edges", tables / "edges", "--out", work / "out", "--workers", workers
        with environment(**dict.fromkeys(["NUMBA_CACHE_DIR", "MPLCONFIGDIR", "XDG_CACHE_HOME"], str(work))):
            run = bench.run(f"first run, {workers}", "sagepipe", "run", *flags, "--device", "cpu", "--json")
        steps.append(run.output["train"]["steps_per_epoch"] * len(run.output["train"]["losses"]))
        return {f"{workers}": run.seconds}

    def theirs() -> dict[str, float]:
        flags = tables, "stock", "--undirected", "--warmup", 0, "--steps", steps[0]
        return {"DGL": bench.run("plain DGL", "benchmarks.tuned", "benchmarks.dgl_peer", *flags).seconds}

    seconds = bench.in_turns(lambda: ours(1), theirs, lambda: ours(2))
    against = "a plain DGL script that neither validates nor writes"
    return [
        Row(f"a first `run` on {tables.name}, `--workers {n}`", "s", seconds[f"{n}"], against, seconds["DGL"], None)
        for n in (1, 2)
    ]
