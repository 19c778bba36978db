"""The rules that choose a job's device, workers, store and sampler, and judge its memory, before it starts."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from partitioning.construct.outline import GraphOutline
from partitioning.formats.graph import Graph
from partitioning.formats.manifest import Encoding
from pipeline.config.capacity import Capacity, Machine
from pipeline.config.settings import TrainSettings, WorkerSettings
from pipeline.config.sizing import FRACTION_FOR_GRAPH, IDLE_BYTES, Workload, estimate_input_width

MAX_DGL_EDGES = 2**31 - 1  # DGL wants offsets as narrow as the indices, and wider indices would be a copy
SEEDS_PER_GPU = 512  # a step of fewer is mostly launches and the all-reduce, which more GPUs do not shorten
_ID_BYTES_PER_GPU = 4e9  # with a copy and the graph, they fit a GPU of 16 GB
# Reading and writing this much takes a worker about as long as starting Ray and further workers would.
_EMBEDDING_BYTES_PER_GPU = 8e9


class Decision(NamedTuple):
    """One thing that a plan says, and why. The value is None if it is known only once the job runs."""

    value: Any
    reason: str = ""


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """What the driver knows of where a job will run. None is what only a cluster can tell."""

    on_cluster: bool
    device: str | None  # cpu or cuda
    workers: int | None  # all that the job may take
    workers_named: bool  # by --workers, so that the job takes them whether or not they make it faster
    memory: float | None  # of each machine, in bytes
    dgl_obstacle: str | None = None  # why the installed DGL cannot sample on the device


def input_width(graph: Graph, settings: TrainSettings) -> int:
    """Estimates the width of the first layer's input. Before partitioning, categories do not count."""
    if isinstance(graph, GraphOutline):
        numeric = Workload.of(graph).in_feats
        return Encoding(degrees=settings.degree_features or not numeric).width(numeric)
    return estimate_input_width(graph, settings.degree_features, settings.quantile_codes)


def id_vector_bytes(graph: Graph, id_dims: dict[str, int]) -> int:
    return sum(4 * id_dims[name] * nodes.num_nodes for name, nodes in graph.node_sets.items())


def useful_training_gpus(
    graph: Graph, settings: TrainSettings, machine: WorkerSettings, id_dims: dict[str, int], memory: float
) -> int | None:
    """Returns the most GPUs that make training faster, on machines with `memory` bytes, or None for no limit."""
    if machine.memory_gb is not None:
        memory = machine.memory_gb * 1e9
    if settings.batch_size_per_worker or machine.store == "partitioned":
        return None
    if machine.store == "auto" and not Workload.of(graph, input_width(graph, settings)).fits_one_machine(memory):
        return None
    id_bytes = id_vector_bytes(graph, id_dims)
    if id_bytes:  # on several GPUs their rows are exchanged in every step, and the step cannot be captured
        return math.ceil(id_bytes / _ID_BYTES_PER_GPU)
    return max(settings.batch_size // SEEDS_PER_GPU, 1)


def useful_embedding_gpus(graph: Graph, settings: TrainSettings, rows: int, memory: float) -> int:
    """Returns the most GPUs that make it faster to embed so many `rows`, on machines with `memory` bytes."""
    workload = Workload.of(graph)
    values = workload.nodes * workload.in_feats + rows * settings.dim * len(settings.fanouts)
    size = workload.edge_bytes + 4 * values
    return math.ceil(size / min(_EMBEDDING_BYTES_PER_GPU, max(FRACTION_FOR_GRAPH * memory, 1)))


PAIRS_NEED_TREES = "each labelled pair needs a neighbourhood of its own"


def why_not_dgl(partitioned: bool, timed: bool, num_edges: int) -> str | None:
    """Says what rules out DGL's sampler, whichever DGL is installed. `num_edges` are those of the largest edge type."""
    if partitioned:
        return "the store is partitioned"
    if timed:
        return "the graph has times"
    if num_edges > MAX_DGL_EDGES:
        return f"the graph has more than {MAX_DGL_EDGES:,} edges"
    return None


def decide_device(wanted: str, hardware: Hardware) -> Decision:
    if wanted != "auto":
        return Decision(wanted, "--device asks for it")
    if hardware.device is None:
        return Decision(None, "cuda if the cluster has GPUs")
    if hardware.device == "cuda":
        return Decision("cuda", "this machine has a GPU")
    return Decision("cpu", "torch can use no GPU here")


def decide_workers(hardware: Hardware, useful_gpus: int | None) -> Decision:
    if hardware.workers is None:
        return Decision(None, "as many as the cluster has room for")
    if hardware.workers_named:
        return Decision(hardware.workers, "--workers asks for it")
    if hardware.device != "cuda":
        return Decision(hardware.workers, "the default on a CPU")
    if useful_gpus and useful_gpus < hardware.workers:
        return Decision(useful_gpus, f"more of the {hardware.workers} GPUs would not be faster")
    return Decision(hardware.workers, "one for each GPU")


def decide_store(wanted: str, workload: Workload, workers: int | None, memory: float | None) -> Decision:
    if wanted != "auto":
        return Decision(wanted, "--store asks for it")
    if workers == 1:
        return Decision("replicated", "there is one worker")
    size = f"{workload.graph_bytes / 1e6:,.1f} MB"
    if memory is None or (workers is None and not workload.fits_one_machine(memory)):
        return Decision(None, f"partitioned if there are several workers, and the graph's {size} do not fit a machine")
    if workload.fits_one_machine(memory):
        return Decision("replicated", f"the graph's {size} fit a machine")
    return Decision("partitioned", f"the graph's {size} do not fit a machine")


def decide_sampler(wanted: str, ruled_out: str | None, hardware: Hardware) -> Decision:
    """`ruled_out` is the answer of `why_not_dgl`."""
    if wanted != "auto":
        return Decision(wanted, "--sampler asks for it")
    if ruled_out:
        return Decision("keyed", ruled_out)
    if hardware.on_cluster:
        return Decision(None, "dgl if the workers' DGL can sample on their device and the store is replicated")
    if hardware.dgl_obstacle:
        return Decision("keyed", hardware.dgl_obstacle)
    return Decision("dgl", f"DGL can sample on {hardware.device}")


def capacity_for(
    graph: Graph, settings: TrainSettings, machine: WorkerSettings, hardware: Hardware, workers: int | None
) -> Capacity:
    """Returns the arithmetic of `sagepipe plan` for a job. On a cluster, each worker counts as having a machine."""
    workers = workers or 1
    on_one_machine = 1 if hardware.on_cluster else workers
    gpus = on_one_machine if hardware.device == "cuda" else 0
    return Capacity(
        graph=Workload.of(graph, input_width(graph, settings)),
        scored_nodes=graph.manifest.split["val"] + graph.manifest.split["test"],
        dim=settings.dim,
        fanouts=settings.layer_fanouts,
        batch_size=workers * settings.batch_size_per_worker if settings.batch_size_per_worker else settings.batch_size,
        machine=Machine(hardware.memory or math.inf, disk=math.inf, gpus=gpus, cpu_workers=on_one_machine),
        workers=workers,
        wanted_store=machine.store,
        row_cache_gb=machine.row_cache_gb,
        shards=max(len(nodes.shards) for nodes in graph.node_sets.values()),
    )


def decide_memory(needed: float, capacity: Capacity) -> Decision:
    """Returns a worker's memory in GB, given what it has `needed` above an idle one's."""
    reason = "for each worker" if capacity.workers > 1 else "for one worker"
    if math.isfinite(capacity.memory):
        reason += f", which has {capacity.memory / 1e9:,.1f} GB"
    return Decision(round((IDLE_BYTES + needed) / 1e9, 2), f"{reason}; by arithmetic, for the mean aggregator")
