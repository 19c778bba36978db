"""One worker's resources in a job, which nodes it owns, and where it keeps them: on its GPU or in host memory."""

import socket
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from partitioning.formats.graph import Graph, NodeSet
from partitioning.formats.types import NodeType
from partitioning.io import log
from partitioning.io.machine import machine_memory
from pipeline.config.registry import STORES, resolve
from pipeline.config.settings import WorkerSettings
from pipeline.config.sizing import FRACTION_FOR_GRAPH, Workload
from pipeline.runtime.device import choose_device
from pipeline.runtime.process_group import ProcessGroup
from pipeline.stores.book import PartitionBook, own_shards
from pipeline.stores.cache import Cache, as_tensor, release
from pipeline.stores.edge_loader import EdgeLoader

_HUGE_PAGES_FROM, _FRACTION_FOR_COPY = 1 << 25, 0.1  # bytes, and of the worker's memory
HOST = torch.device("cpu")


class Worker:
    """One process of a data-parallel job: its process group, device, cache, memory and shards of the graph."""

    def __init__(self, graph: Graph, settings: WorkerSettings, in_feats: int | None = None) -> None:
        """A collective. The width of the model's input decides whether --store auto replicates."""
        self.graph, self.settings, self.group, host = graph, settings, ProcessGroup(), socket.gethostname()
        self.device, self.cache, of_books = choose_device(settings.device), Cache(settings), ProcessGroup("graph")
        machine = machine_memory() if settings.memory_gb is None else int(settings.memory_gb * 1e9)
        self.memory = machine // self.group.all_gather_object(host).count(host)  # its part of the machine's, in bytes
        self.books = {
            name: PartitionBook([nodes.span(self.own_shards(nodes, r)) for r in range(self.group.size)], of_books)
            for name, nodes in graph.node_sets.items()
        }
        self.store_name = self._choose_store(Workload.of(graph, in_feats), min(self.group.all_gather_int(machine)))
        self.partitioned: bool = resolve(STORES, self.store_name).partitioned
        self.edges = EdgeLoader(graph, self.books, self.cache, self.partitioned)
        if (
            self.partitioned
            and (shards := max(len(each.shards) for each in graph.node_sets.values())) < self.group.size
        ):
            log.warning("Only %d of the workers get a shard. Partition with more --parts to use them all.", shards)

    def own_shards(self, node_set: NodeSet, rank: int | None = None) -> range:
        """Returns the shards that this worker, or that of `rank`, owns."""
        return own_shards(node_set, self.group.rank if rank is None else rank, self.group.size)

    def shard_rows(self, node_type: NodeType) -> Iterator[tuple[int, slice]]:
        """Yields each shard that it owns of one type, with that shard's rows among its own nodes."""
        node_set, first = self.graph.node_sets[node_type], self.books[node_type].own_span.start
        for shard in self.own_shards(node_set):
            yield shard, slice(node_set.span(shard).start - first, node_set.span(shard).stop - first)

    def held_shards(self, node_set: NodeSet) -> range:
        """Returns the shards that its store holds."""
        return self.own_shards(node_set) if self.partitioned else node_set.shards

    def in_huge_pages(self, rows: Tensor) -> Tensor:
        """Returns a cached array as a private copy in huge pages, if it is large and memory is plentiful.

        A mapped file has small pages, so nearly every row that is read at random would miss the TLB.
        """
        if not _HUGE_PAGES_FROM <= rows.nbytes <= _FRACTION_FOR_COPY * self.memory:
            return rows
        copy = torch.from_numpy(rows.numpy().copy())  # NumPy asks Linux for huge pages
        release(rows)
        return copy

    def read_column(self, node_set: NodeSet, column: str) -> Tensor:
        """Returns a numeric column for the nodes that this worker owns."""
        values = node_set.read_column(column, self.own_shards(node_set)).to_numpy()
        return as_tensor(values.view(np.int64) if values.dtype == np.uint64 else values)

    def place(self, what: str, size: int) -> torch.device:
        """Returns where `size` more bytes should live: on the device or on the `HOST`. A collective; all agree."""
        placement, free = self.settings.placement, free_memory(self.device)
        if placement != "auto":
            return self.device if placement == "device" else HOST
        if all(self.group.all_gather_object(size <= FRACTION_FOR_GRAPH * free)):
            return self.device
        log.info("The %s (%.1f GB) stay in host memory: the GPU has %.1f GB free.", what, size / 1e9, free / 1e9)
        return HOST

    def _choose_store(self, workload: Workload, memory: int) -> str:
        if self.settings.store != "auto":
            return self.settings.store
        if not workload.fits_one_machine(memory):
            outcome = "each worker holds only its parts" if self.group.size > 1 else "it works from disk"
            sizes = f"{workload.graph_bytes / 1e9:.1f} GB and a machine has {memory / 1e9:.1f}"
            log.info("The graph takes %s, so %s. `sagepipe plan` says how many workers it needs.", sizes, outcome)
        return workload.store(memory, self.group.size)


def free_memory(device: torch.device) -> float:
    """Returns the bytes that are free on a GPU. For the CPU it is infinite, since tables there may live on disk."""
    if device.type != "cuda":
        return torch.inf
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]
