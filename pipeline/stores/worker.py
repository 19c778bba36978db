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
from pipeline.stores.cache import Cache
from pipeline.stores.edge_loader import EdgeLoader
from pipeline.stores.mapped_arrays import as_tensor, release

HOST = torch.device("cpu")
_MIN_HUGE_PAGE_BYTES = 1 << 25
_MAX_HUGE_PAGE_SHARE = 0.1  # of the worker's memory


class Worker:
    """One process of a data-parallel job.

    Every worker *owns* a range of each node type's shards. It *holds* only those if the store is partitioned, and
    otherwise all shards.

    Attributes:
        graph: The stored graph.
        settings: The job's settings for its workers.
        group: All workers of the job.
        device: Where this worker computes.
        cache: This machine's cache of decoded arrays.
        memory: This worker's share of its machine's memory, in bytes.
        books: For each node type, which worker owns which nodes.
        store_name: The kind of store, as named in `STORES`.
        partitioned: Whether that store is partitioned.
        edges: Loads this worker's adjacency lists.
    """

    def __init__(self, graph: Graph, settings: WorkerSettings, in_feats: int | None = None) -> None:
        """A collective. `in_feats`, the width of the model's input, helps decide whether --store auto replicates."""
        self.graph = graph
        self.settings = settings
        self.group = ProcessGroup()
        self.device = choose_device(settings.device)
        self.cache = Cache(settings)

        graph_group = ProcessGroup("graph")
        self.books = {
            node_type: PartitionBook(self._spans_by_rank(node_set), graph_group)
            for node_type, node_set in graph.node_sets.items()
        }

        machine_bytes = machine_memory() if settings.memory_gb is None else int(settings.memory_gb * 1e9)
        host = socket.gethostname()
        workers_on_host = self.group.all_gather_object(host).count(host)
        self.memory = machine_bytes // workers_on_host

        smallest_machine_bytes = min(self.group.all_gather_int(machine_bytes))
        self.store_name = self._choose_store(Workload.of(graph, in_feats), smallest_machine_bytes)
        self.partitioned: bool = resolve(STORES, self.store_name).partitioned
        self.edges = EdgeLoader(graph, self.books, self.cache, self.partitioned)
        num_shards = max(len(node_set.shards) for node_set in graph.node_sets.values())
        if self.partitioned and num_shards < self.group.size:
            log.warning(
                "Only %d of the workers get a part of the graph. Partition with more --parts to use them all.",
                num_shards,
            )

    def own_shards(self, node_set: NodeSet, rank: int | None = None) -> range:
        """Returns the shards that this worker, or that of `rank`, owns."""
        if rank is None:
            rank = self.group.rank
        return own_shards(node_set, rank, self.group.size)

    def shard_rows(self, node_type: NodeType) -> Iterator[tuple[int, slice]]:
        """Yields each shard that it owns of one type, with that shard's rows among its own nodes."""
        node_set = self.graph.node_sets[node_type]
        first_node = self.books[node_type].own_span.start
        for shard in self.own_shards(node_set):
            span = node_set.span(shard)
            yield shard, slice(span.start - first_node, span.stop - first_node)

    def held_shards(self, node_set: NodeSet) -> range:
        """Returns the shards that its store holds."""
        return self.own_shards(node_set) if self.partitioned else node_set.shards

    def in_huge_pages(self, rows: Tensor) -> Tensor:
        """Returns a cached array as a private copy in huge pages, if it is large and memory is plentiful.

        A mapped file has small pages, so nearly every row that is read at random would miss the TLB.
        """
        if not _MIN_HUGE_PAGE_BYTES <= rows.nbytes <= _MAX_HUGE_PAGE_SHARE * self.memory:
            return rows
        copy = torch.from_numpy(rows.numpy().copy())  # NumPy asks Linux for huge pages
        release(rows)
        return copy

    def read_column(self, node_set: NodeSet, column: str) -> Tensor:
        """Returns a numeric column for the nodes that this worker owns."""
        values = node_set.read_column(column, self.own_shards(node_set)).to_numpy()
        if values.dtype == np.uint64:  # torch has few operations for it
            values = values.view(np.int64)
        return as_tensor(values)

    def place(self, description: str, size: int) -> torch.device:
        """Returns where `size` more bytes should live: on the device or on the `HOST`. A collective; all agree.

        `description` names them in the log, such as "edges".
        """
        free = free_memory(self.device)
        if self.settings.placement == "device":
            return self.device
        if self.settings.placement == "host":
            return HOST
        fits = size <= FRACTION_FOR_GRAPH * free
        if all(self.group.all_gather_object(fits)):
            return self.device
        log.info("The %s (%.1f GB) stay in host memory: the GPU has %.1f GB free.", description, size / 1e9, free / 1e9)
        return HOST

    def _spans_by_rank(self, node_set: NodeSet) -> list[range]:
        return [node_set.span(self.own_shards(node_set, rank)) for rank in range(self.group.size)]

    def _choose_store(self, workload: Workload, machine_bytes: int) -> str:
        if self.settings.store != "auto":
            return self.settings.store
        if not workload.fits_one_machine(machine_bytes):
            outcome = "each worker holds only its parts" if self.group.size > 1 else "it works from disk"
            sizes = f"{workload.graph_bytes / 1e9:.1f} GB and a machine has {machine_bytes / 1e9:.1f} GB"
            log.info("The graph takes %s, so %s. `sagepipe plan` says how many workers it needs.", sizes, outcome)
        return workload.store(machine_bytes, self.group.size)


def free_memory(device: torch.device) -> float:
    """Returns the bytes that are free on a GPU. For the CPU it is infinite, since tables there may live on disk."""
    if device.type != "cuda":
        return torch.inf
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]
