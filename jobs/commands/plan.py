"""`sagepipe plan`: what each worker would need for a graph, and how many workers that takes."""

import shutil
from dataclasses import replace
from typing import TYPE_CHECKING

from jobs.common import JobSettings, LaunchSettings, Result, job
from jobs.common.settings import MAX_WORKERS
from partitioning.io import Folder, InputError, Location, setting
from partitioning.io.machine import machine_memory
from partitioning.io.settings import flag
from pipeline.config.settings import BatchSettings, StoreSettings

if TYPE_CHECKING:
    from pipeline.config.capacity import Machine
    from pipeline.config.sizing import Workload


class PlanRequest(JobSettings, StoreSettings, BatchSettings):
    graph: Location | None = setting(
        "The graph folder that `partition` wrote. Or give --num-nodes, --num-edges and --num-features.",
        default=None,
        metavar="GRAPH",
    )
    num_nodes: int | None = setting("Number of nodes in the graph.", default=None, low=1, high=2**31 - 1)
    num_edges: int | None = setting(
        "Number of directed edges. Count an undirected edge twice.", default=None, low=0, high=10**13
    )
    num_features: int | None = setting("Number of features of each node.", default=None, low=0, high=10**7)
    num_scored: int | None = setting(
        "Number of validation and test nodes together. [default: a fifth of the nodes]",
        default=None,
        low=0,
        high=2**31 - 1,
    )
    workers: int | str | None = setting(
        "Plan for this many workers. Of MIN:MAX, MIN is used. [default: the fewest that the graph fits on]",
        default=None,
        low=1,
        high=MAX_WORKERS,
        metavar="N",
    )
    disk_gb: float | None = setting(
        "Free disk space for the cache on each machine, in GB. [default: this machine's]",
        default=None,
        low=0,
        high=10**9,
    )
    gpus: int = setting("Number of GPUs in each machine. Each runs one worker.", default=0, low=0, high=1024)
    gpu_memory_gb: float = setting("Memory of each GPU, in GB.", default=80, low=0, high=10**6)


@job(PlanRequest)
def plan(request: PlanRequest) -> Result:
    """Estimate how many workers a graph needs, and each worker's memory, disk and network traffic.

    The figures are calculated, not measured, and assume --aggregator mean. Nothing is trained.

    Examples:
      sagepipe plan --graph graph
      sagepipe plan --num-nodes 111000000 --num-edges 3200000000 --num-features 128 \\
          --memory-gb 256 --disk-gb 1000 --gpus 4 --workers 16
    """
    from pipeline.config.capacity import Capacity
    from pipeline.config.sizing import IDLE_BYTES

    wanted = LaunchSettings(workers=request.workers).worker_range()
    workload, scored, shards = _workload(request)
    machine = _machine(request)

    def on(workers: int) -> Capacity:
        per_worker = request.batch_size_per_worker
        given = Capacity(
            graph=workload,
            scored_nodes=scored,
            dim=request.dim,
            fanouts=request.layer_fanouts,
            batch_size=per_worker * workers if per_worker else request.batch_size,
            machine=machine,
            workers=workers,
            wanted_store=request.store,
            row_cache_gb=request.row_cache_gb,
            shards=shards,
        )
        spread = replace(given, wanted_store="partitioned")  # auto goes by memory, but the disk may be short
        return spread if request.store == "auto" and not given.fits and spread.fits else given

    fewest = next((count for count in range(1, MAX_WORKERS + 1) if on(count).fits), None)
    more = range(fewest, MAX_WORKERS + 1) if fewest else ()
    unspilled = next((count for count in more if not on(count).spills and on(count).fits), None)
    chosen = on(wanted[0] if wanted else unspilled or fewest or shards or MAX_WORKERS)
    each_worker = {
        "idle_memory_gb": IDLE_BYTES,
        "train_memory_gb": IDLE_BYTES + chosen.train_memory,
        "embed_memory_gb": IDLE_BYTES + chosen.embed_memory,
        "disk_gb": chosen.disk,
        "step_traffic_gb": chosen.step_traffic,
        "embed_traffic_gb": chosen.embed_traffic,
    }
    return {
        "path": Folder(request.graph).url if request.graph else None,
        "graph": {"nodes": workload.nodes, "edges": workload.edges, "features": workload.in_feats, "shards": shards},
        "machine": {"memory_gb": machine.memory / 1e9, "disk_gb": machine.disk / 1e9, "gpus": machine.gpus},
        "fewest_workers": fewest,
        "fewest_workers_without_spilling": unspilled,
        "workers": chosen.workers,
        "machines": -(-chosen.workers // machine.workers),
        "fits": chosen.fits,
        "short_of": chosen.short_of,
        "spills": chosen.spills,
        "store": chosen.store,
        "auto_store": replace(chosen, wanted_store="auto").store,
        "on_gpu": chosen.on_gpu,
        "grid": [chosen.workers // chosen.columns, chosen.columns],
        "each_worker": {name: size / 1e9 for name, size in each_worker.items()},
    }


def _machine(request: PlanRequest) -> "Machine":
    from pipeline.config.capacity import Machine

    cache = request.cache_folder.absolute()
    free = shutil.disk_usage(next(folder for folder in (cache, *cache.parents) if folder.exists())).free
    memory = machine_memory() if request.memory_gb is None else request.memory_gb * 1e9
    disk = free if request.disk_gb is None else request.disk_gb * 1e9
    return Machine(memory, disk, request.gpus, request.gpu_memory_gb * 1e9)


def _workload(request: PlanRequest) -> tuple["Workload", int, int | None]:
    """Returns the graph's counts, the number of its validation and test nodes, and that of any shards."""
    from partitioning.formats.graph import Graph
    from partitioning.formats.manifest import Encoding
    from pipeline.config.sizing import Workload, estimate_input_width

    if request.graph is not None:
        counts = [flag(name) for name, value in vars(request).items() if name.startswith("num_") and value is not None]
        if counts:
            raise InputError(f"--graph brings its own counts. Leave out {' and '.join(counts)}, or --graph.")
        graph = Graph.open(Folder(request.graph))
        workload = Workload.of(graph, estimate_input_width(graph, False))
        shards = max(len(node_set.shards) for node_set in graph.node_sets.values())
        return workload, graph.manifest.split["val"] + graph.manifest.split["test"], shards
    if request.num_nodes is None or request.num_edges is None or request.num_features is None:
        raise InputError("Give either --graph, or all of --num-nodes, --num-edges and --num-features.")
    scored = request.num_nodes // 5 if request.num_scored is None else request.num_scored
    if scored > request.num_nodes:
        raise InputError(f"--num-scored is {scored:,}, which is more than the {request.num_nodes:,} of --num-nodes.")
    in_feats = request.num_features or Encoding(degrees=True).width(0)
    return Workload(request.num_nodes, request.num_edges, in_feats), scored, None
