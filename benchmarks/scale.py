"""python -m benchmarks.scale PART TABLES...

load TABLES:         each worker's memory, disk and traffic on 2, 4 and 8 workers, beside what `plan` says.
driver SMALL LARGE:  the memory of the driver of a `run` on Ray.
cache TABLES...:     the bytes of a step's features on four workers, without the row cache and with it.
cuts TABLES...:      the edges between eight parts, by each --method.
delay TABLES:        a partitioned step on two hosts, without and with 2 ms of delay each way. It needs root.
capped TABLES:       from tables to embeddings, on workers that may each use a third of the graph's size.
workers TABLES:      the time of a step on one worker and on two.
growth SMALL LARGE:  the time and memory of each job on a small graph and on a large one.

TABLES holds `nodes` and `edges`. Few cores cannot show a speed-up, so most parts count bytes and calls.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import shutil
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

import sagepipe
from benchmarks import steps
from benchmarks.bench import Bench, shards
from benchmarks.link import Link, become_host
from benchmarks.measure import join_cgroup, machine, new_cgroup
from benchmarks.tables import table
from benchmarks.waiting import write_medium_graph
from benchmarks.workers import Workers, resident_bytes
from jobs.cluster.connect import private_cluster
from partitioning.formats.embeddings import as_rows
from pipeline.config.settings import WorkerSettings

_BRIEFLY: dict[str, Any] = {"epochs": 1, "max_steps": 20}
_DELAY_SECONDS = 0.002


def _partition(tables: Path, out: Path, **settings: Any) -> dict[str, Any]:
    seconds = sagepipe.partition(nodes=tables / "nodes", edges=tables / "edges", out=out, quiet=True, **settings)[
        "seconds"
    ]
    return sagepipe.info(out) | {"seconds": seconds}


def _settings(work: Path, store: str = "partitioned", **more: Any) -> dict[str, Any]:
    return {"cache_dir": work / "cache", "device": "cpu", "store": store} | more


def _largest_gap(one: Path, other: Path) -> float:
    pairs = (
        [as_rows(pq.read_table(file)["embedding"]) for file in files]
        for files in zip(shards(one), shards(other), strict=True)
    )
    return max(float(np.abs(first - second).max()) for first, second in pairs)


def _warm_up(work: Path) -> None:
    """Runs both jobs on a tiny graph, so that an idle worker has loaded all the code."""
    if not (tiny := work / "tiny").exists():
        write_medium_graph(tiny, 1)
    settings = _settings(tiny, quiet=True, overwrite=True)
    sagepipe.run(nodes=tiny / "nodes", edges=tiny / "edges", out=tiny / "out", **settings, **_BRIEFLY, dim=64)


def load(work: Path, tables: Path) -> str:
    nodes, features = (_partition(tables, graph := work / "graph")[name] for name in ("nodes", "features"))
    settings = _settings(work, row_cache_gb=0, memory_gb=1000)  # so that no table spills
    on_graph: dict[str, Any] = settings | {"graph": graph, "quiet": True, "overwrite": True}
    sagepipe.train(out=work / "model", **on_graph, **_BRIEFLY, report=False)
    sagepipe.embed(model=work / "model", out=work / "one", **on_graph)
    measured, planned, rest = [], [], []
    for count in (2, 4, 8):
        shutil.rmtree(work / "cache")
        with Workers(count) as workers:
            _warm_up(work)
            sagepipe.train(out=work / "again", **on_graph, **_BRIEFLY)
            train_memory = max(workers.peaks)
            sagepipe.embed(model=work / "model", out=work / "many", **on_graph)
            disk = sum(file.stat().st_size for file in (work / "cache").rglob("*")) / count + workers.scratch
            step = workers.run(steps.count_steps, graph, WorkerSettings(**settings))[0]
            measured.append([train_memory, max(workers.peaks), disk, step["bytes"] / count, workers.traffic / count])
        each = sagepipe.plan(graph=graph, workers=count, store="partitioned", row_cache_gb=0, memory_gb=1000)[
            "each_worker"
        ]
        idle = each.pop("idle_memory_gb")
        planned.append([1e9 * (gb - idle * ("memory" in name)) for name, gb in each.items()])
        all_rows = 4 * (count - 1) * nodes * (min(features, steps.SETTINGS.dim) + steps.SETTINGS.dim)
        gap = _largest_gap(work / "one", work / "many")
        rest.append([f"{workers.traffic / all_rows:.0%}", f"{gap:.0e}", f"{step['mean']:.1f}, at most {step['most']}"])
    names = ["memory in `train`", "memory in `embed`", "disk", "receives in a step", "receives in `embed`"]
    rows = [
        [
            f"a worker's {name}",
            *(f"{m / 1e6:,.1f} MB (`plan` {p / m - 1:+.0%})" for m, p in zip(ours, plans, strict=True)),
            f"{ours[0] / ours[1]:.2f}, {ours[1] / ours[2]:.2f}",
        ]
        for name, ours, plans in zip(names, np.transpose(measured), np.transpose(planned), strict=True)
    ]
    names = [
        "`embed`'s bytes, of passing every row by every worker",
        "its largest gap from one worker's",
        "a step's collectives",
    ]
    rows += [[name, *cells, ""] for name, cells in zip(names, zip(*rest, strict=True), strict=True)]
    return table(["", "2 workers", "4", "8", "falls by"], rows)


def _drive(work: Path, tables: Path) -> int:
    """Runs in a new process, and returns its peak resident bytes."""
    with private_cluster(2, verbose=False) as environment:
        os.environ.update(environment)
        paths: dict[str, Any] = {"nodes": tables / "nodes", "edges": tables / "edges", "out": work / "out"}
        sagepipe.run(**paths, **_settings(work), **_BRIEFLY, workers=2, quiet=True)
    return resident_bytes("VmHWM")


def driver(work: Path, *tables: Path) -> str:
    rows = []
    for number, folder in enumerate(tables):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peak = process.submit(_drive, work / str(number), folder).result()
        rows.append([f"{sagepipe.info(work / str(number) / 'out' / 'graph')['edges']:,}", f"{peak / 1e6:.0f} MB"])
    return table(["edges", "the driver's peak"], rows)


def cache(work: Path, *tables: Path) -> str:
    rows = []
    with Workers(4) as workers:
        for number, folder in enumerate(tables):
            _partition(folder, graph := work / str(number), parts=4)
            both = (WorkerSettings(**_settings(work, row_cache_gb=gb)) for gb in (0, None))
            without, cached = (workers.run(steps.feature_bytes, graph, settings)[0] for settings in both)
            rows.append(
                [folder.name, f"{without / 1e6:.2f} MB", f"{cached / 1e6:.2f} MB", f"{1 - cached / without:.0%}"]
            )
    return table(["graph", "no cache", "a tenth of the rows", "saved"], rows)


def cuts(work: Path, *tables: Path) -> str:
    methods, rows = ("hash", "metis", "propagation"), []
    for folder in tables:
        graphs = [_partition(folder, work / "graph", method=method, overwrite=True) for method in methods]
        cells = [
            f"{graph['cut']:.0%}, {max(graph['balance'].values()):.2f}, {graph['seconds']:.1f} s" for graph in graphs
        ]
        rows.append([folder.name, *cells])
    return table(["cut, worst balance and time", *methods], rows)


def delay(work: Path, tables: Path) -> str:
    _partition(tables, graph := work / "graph")
    seconds: dict[float, list[float]] = {0: [], _DELAY_SECONDS: []}
    with Link() as link, Workers(2, [functools.partial(become_host, holder) for holder in link.holders]) as workers:
        for link.delay in [*seconds] * 3:
            seconds[link.delay].append(workers.run(steps.step_seconds, graph, WorkerSettings(**_settings(work)), 40)[0])
    without, delayed = map(statistics.median, seconds.values())
    cells = [f"{1e3 * without:.0f} ms", f"{1e3 * delayed:.0f} ms", f"{delayed / without:.2f}"]
    return table(["no delay", "2 ms each way", "ratio"], [cells])


def capped(work: Path, tables: Path, count: int = 4) -> str:
    nodes = sum(pq.read_metadata(file).num_rows for file in shards(tables / "nodes"))
    edges = sum(pq.read_metadata(file).num_rows for file in shards(tables / "edges"))
    features = len(pq.read_table(shards(tables / "nodes")[0], columns=["features"])[0][0])
    size = 4 * (edges + nodes * (features + len(steps.SETTINGS.fanouts) * steps.SETTINGS.dim))
    bench, cap = Bench(tables.resolve(), work), size // 3
    seconds = [bench.partition("partition", bench.tables / "edges", bench.graph, cap).seconds]
    settings = _settings(work, graph=bench.graph, quiet=True, memory_gb=count * cap / 1e9)
    with contextlib.ExitStack() as stack:
        cgroups = [stack.enter_context(new_cgroup(cap)) for _ in range(count)]
        stack.enter_context(Workers(count, [functools.partial(join_cgroup, cgroup) for cgroup in cgroups]))
        seconds.append(sagepipe.train(out=work / "model", **settings, **_BRIEFLY)["seconds"])
        seconds.append(sagepipe.embed(model=work / "model", out=work / "embeddings", **settings)["seconds"])
    cells = [f"{size / 1e9:.2f} GB", f"{cap / 1e9:.2f} GB", *(f"{each:.0f} s" for each in seconds)]
    return table(
        ["features, edges and layers", f"the cap of each of {count}", "`partition`", "`train`", "`embed`"], [cells]
    )


def workers(work: Path, tables: Path) -> str:
    _partition(tables, graph := work / "graph")
    seconds = []
    for count in (1, 2):
        with Workers(count) as group:
            seconds.append(group.run(steps.step_seconds, graph, WorkerSettings(**_settings(work, "replicated")))[0])
    cells = [*(f"{1e3 * each:.0f} ms" for each in seconds), f"{seconds[0] / seconds[1]:.2f}"]
    return table(["one worker", "two workers", "ratio"], [cells])


def growth(work: Path, *tables: Path) -> str:
    runs = []
    for number, folder in enumerate(tables):
        bench = Bench(folder.resolve(), work / str(number))
        partition = bench.partition("partition", bench.tables / "edges", bench.graph)
        trained = bench.train("model", "--epochs", 1, cold=True)
        runs.append({"partition": partition, "train": trained, "embed": bench.embed("model", cold=True)})
    small, large = runs
    edges = large["partition"].output["edges"] / small["partition"].output["edges"]
    rows = []
    for job in small:
        figures = [f"{run[job].seconds:.1f} s, {run[job].peak_gib:.2f} GiB" for run in runs]
        rows.append([f"`{job}`", *figures, f"{large[job].seconds / small[job].seconds / edges:.2f}"])
    return table(["", "small", f"{edges:.1f} times the edges", "growth in time over growth in edges"], rows)


def main() -> None:
    functions: list[Callable[..., str]] = [load, driver, cache, cuts, delay, capped, workers, growth]
    parts = {function.__name__: function for function in functions}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("tables", type=Path, nargs="+")
    args = parser.parse_args()
    if args.part not in ("cache", "cuts") and len(args.tables) != 1 + (args.part in ("driver", "growth")):
        parser.error("driver and growth take two folders, cache and cuts any number, and the others one")
    with tempfile.TemporaryDirectory() as work:
        print(f"On {machine()}.\n\n{parts[args.part](Path(work), *args.tables)}")


if __name__ == "__main__":
    main()
