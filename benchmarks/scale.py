"""python -m benchmarks.scale stores TABLES | workers TABLES | growth SMALL LARGE

stores:  with four workers, the graph data that each holds and the bytes sent a step, for hash and METIS parts.
workers: the time of a step on one worker and on two, each with one thread.
growth:  the time and memory of each job on a small graph and on a large one.

TABLES holds `nodes` and `edges`. Workers here are processes in a gloo group, as Ray's are once they have started.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import sagepipe
from benchmarks.bench import Bench
from benchmarks.measure import machine
from benchmarks.tables import table
from partitioning.formats.graph import Graph
from partitioning.formats.manifest import Encoding
from partitioning.io import Folder
from pipeline.nn.encoder import FeatureEncoder
from pipeline.nn.model import GraphSAGE, Model
from pipeline.sampling.samplers import SamplerChoice
from pipeline.settings import TrainSettings, WorkerSettings
from pipeline.stores import Seeds, View, Worker, open_store
from pipeline.stores.partitioned import Exchange, PartitionedStore
from pipeline.tasks.classification import NodeClassification
from pipeline.training.optimizer import DataParallelOptimizer, Schedule
from pipeline.training.step import TrainStep

SETTINGS = TrainSettings()
WORKERS = 4


def on_workers(count: int, function: Callable[..., Any], work: Path, *arguments: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_serve, (count, folder, function, (work, *arguments)), count)
        return json.loads(Path(folder, "result").read_text())


def _serve(rank: int, count: int, folder: str, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/group", rank=rank, world_size=count)
    result = function(*arguments)
    if rank == 0:
        Path(folder, "result").write_text(json.dumps(result))
    torch.distributed.destroy_process_group()


def _step(work: Path, method: str, store: Any, sampler: str, exchange: Exchange = "auto") -> tuple[Worker, TrainStep]:
    graph = Graph.open(Folder(work / method))
    worker = Worker(graph, WorkerSettings(cache_dir=work / "cache", device="cpu", store=store), SETTINGS.dim)
    task, width = NodeClassification.from_graph(worker, SETTINGS), graph.nodes.num_features
    encoder = FeatureEncoder(Encoding(), torch.zeros(width), torch.ones(width))
    opened = open_store(worker, View(), encoder, SamplerChoice(sampler, "").new_sampler, torch.float16)
    if isinstance(opened, PartitionedStore):
        opened.exchange = exchange
    torch.manual_seed(0)
    model = Model(encoder, GraphSAGE(width, SETTINGS), task.new_head(SETTINGS.dim, len(task.labels.classes.names)))
    return worker, TrainStep(DataParallelOptimizer(model, Schedule(512, 0.01), 0, worker.group), task, opened)


def _batches(step: TrainStep, count: int) -> list[Seeds]:
    seeds = step.task.seeds
    return seeds[torch.randperm(len(seeds), generator=torch.Generator().manual_seed(0))].split(512)[:count]


def _traffic(work: Path, method: str) -> dict[str, float]:
    result: dict[str, float] = {}
    exchange: Exchange
    for exchange in ("rows", "sums"):
        worker, step = _step(work, method, "partitioned", "keyed", exchange)
        for key, batch in enumerate(batches := _batches(step, 10)):
            step.loader.load(batch, key)
        result[exchange] = sum(worker.group.all_gather_int(worker.group.bytes_sent)) / len(batches)
    return result


def _held(work: Path, method: str, store: str) -> int:
    """Bytes of the cached arrays that the fullest worker has mapped."""
    worker, _alive = _step(work, method, store, "keyed")
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(worker.cache.folder) in line]
    return max(worker.group.all_gather_int(sum(os.path.getsize(path) for path in {line.split()[-1] for line in lines})))


def _step_seconds(work: Path) -> float:
    _, step = _step(work, "hash", "replicated", "dgl")
    clock = []
    for key, batch in enumerate(_batches(step, 85)):
        step(batch, key)
        clock.append(time.perf_counter())
    return (clock[-1] - clock[4]) / (len(clock) - 5)


def _partition(tables: Path, work: Path, method: Any) -> dict[str, Any]:
    paths: dict[str, Any] = {"nodes": tables / "nodes", "edges": tables / "edges", "out": work / method}
    seconds = sagepipe.partition(**paths, parts=WORKERS, method=method, quiet=True)["seconds"]
    return sagepipe.info(work / method) | {"seconds": seconds}


def stores(work: Path, tables: Path) -> str:
    rows, whole = [], 0
    for method in ("hash", "metis"):
        graph = _partition(tables, work, method)
        whole = whole or on_workers(1, _held, work, method, "replicated")
        held, sent = (
            on_workers(WORKERS, _held, work, method, "partitioned"),
            on_workers(WORKERS, _traffic, work, method),
        )
        cells = [method, f"{graph['seconds']:.0f} s", f"{graph['cut']:.0%}", f"{max(graph['balance'].values()):.2f}"]
        cells.append(f"{held / 1e6:.0f} MB, {held / whole:.0%} of {whole / 1e6:.0f}")
        rows.append(cells + [f"{sent[exchange] / 1e6:.1f} MB" for exchange in ("rows", "sums")])
    return table(
        ["parts", "`partition`", "cut", "worst balance", "a worker holds", "a step, rows", "a step, sums"], rows
    )


def workers(work: Path, tables: Path) -> str:
    _partition(tables, work, "hash")
    one, two = (on_workers(count, _step_seconds, work) for count in (1, 2))
    return table(
        ["one worker", "two workers", "ratio"], [[f"{1e3 * one:.0f} ms", f"{1e3 * two:.0f} ms", f"{one / two:.2f}"]]
    )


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
    parts: dict[str, Callable[..., str]] = {"stores": stores, "workers": workers, "growth": growth}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("tables", type=Path, nargs="+")
    args = parser.parse_args()
    if len(args.tables) != 1 + (args.part == "growth"):
        parser.error("growth takes two folders, and the others one")
    with tempfile.TemporaryDirectory() as work:
        print(f"On {machine()}.\n\n{parts[args.part](Path(work), *args.tables)}")


if __name__ == "__main__":
    main()
