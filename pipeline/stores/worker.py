"""One worker's resources in a job, which nodes it owns, and where it keeps them: on its GPU or in host memory."""

import contextlib
import re
import socket
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from partitioning.formats.graph import TIMESTAMPS, EdgeSet, Graph, NodeSet
from partitioning.formats.types import NodeType
from partitioning.io import InputError, SagepipeError, log
from partitioning.io.machine import machine_memory
from pipeline.config.settings import STORES, WorkerSettings, resolve
from pipeline.config.sizing import FRACTION_FOR_GRAPH, Workload
from pipeline.runtime.device import choose_device
from pipeline.runtime.process_group import ALONE, ProcessGroup
from pipeline.runtime.sparse import SparseTable
from pipeline.stores.adjacency import Adjacency, load_adjacency, total_degrees
from pipeline.stores.book import PartitionBook, own_shards
from pipeline.stores.cache import Cache, as_tensor, release
from pipeline.stores.encoded import MOST_SPARSE_DENSITY, EncodedFeatures, Encoder
from pipeline.stores.view import View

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
        self._adjacencies: dict[object, Adjacency] = {}
        self.store_name = self._choose_store(Workload.of(graph, in_feats), min(self.group.all_gather_int(machine)))
        self.partitioned: bool = resolve(STORES, self.store_name).partitioned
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

    def load_adjacency(self, edge_set: EdgeSet, view: View) -> Adjacency:
        """Returns the in-edges of the nodes that it holds: its own if the store is partitioned, and otherwise all.

        A collective.
        """
        books, key = self.books if self.partitioned else None, (edge_set.type, *view.cache_key(edge_set))
        if key not in self._adjacencies:  # opening an entry of the cache checks all of it
            self._adjacencies[key] = load_adjacency(edge_set, view, self.cache, books)
        return self._adjacencies[key]

    def own_adjacency(self, edge_set: EdgeSet, view: View) -> Adjacency:
        """Returns the in-edges of the nodes that it owns. A collective."""
        return self.load_adjacency(edge_set, view).slice(self.books[edge_set.dst.type].own_span)

    def load_out_edges(self, edge_set: EdgeSet, view: View) -> Adjacency:
        """Returns the out-edges of the sources that it holds. A collective."""
        if edge_set.reverse:
            return self.load_adjacency(self.graph.edge_sets[edge_set.reverse], view)
        alone = PartitionBook([range(edge_set.src.num_nodes)], ALONE)
        return self.load_adjacency(edge_set, view).transposed(
            self.books[edge_set.src.type] if self.partitioned else alone
        )

    def out_degrees(self, edge_set: EdgeSet, view: View) -> Tensor:
        """Returns, for each source that it owns, how many nodes aggregate from that. A collective."""
        if edge_set.reverse:
            return self.own_adjacency(self.graph.edge_sets[edge_set.reverse], view).degrees()
        own, book = self.own_adjacency(edge_set, view), self.books[edge_set.src.type]
        counts = torch.zeros(len(book.own_span), dtype=torch.int64)
        for sources in book.group.in_step(own.source_chunks(), own.indices[:0]):
            rows = book.send(sources)
            counts.index_add_(0, rows, counts.new_ones(len(rows)))
        return counts

    def load_in_edges(self, node_set: NodeSet, view: View) -> list[Adjacency]:
        """Returns `load_adjacency` of every edge set that leads to a node set. A collective."""
        return [self.load_adjacency(edge_set, view) for edge_set in self.graph.edges_into(node_set.type)]

    def has_edges(self, node_set: NodeSet, view: View) -> Tensor:
        """Returns, for each node of a set that it owns, whether `view` has any edge to or from that. A collective."""
        degrees = total_degrees(self.load_in_edges(node_set, view), self.books[node_set.type].own_span)
        return (
            degrees
            + sum(self.out_degrees(each, view) for each in self.graph.edges_into(node_set.type) if not each.reverse)
            > 0
        )

    def load_timestamps(self, node_set: NodeSet, shards: range) -> Tensor:
        """Returns the timestamp features of some shards, memory-mapped from the cache."""
        span, width = node_set.span(shards), len(node_set.timestamp_columns)
        pieces = [range(0), *(range(shard, shard + 1) for shard in shards)]
        cache_key = [TIMESTAMPS, node_set.type, node_set.fingerprint, span.start, span.stop]
        return self.cache.get(
            cache_key, 8 * width * len(span), lambda: ({"rows": node_set.read_timestamps(each)} for each in pieces)
        )["rows"]

    def load_features(
        self, node_set: NodeSet, shards: range, encoder: Encoder, view: View, dtype: torch.dtype
    ) -> Tensor | SparseTable:
        """Returns the encoded features of some shards, memory-mapped from the cache. A collective.

        A table that is nearly all zeros is sparse and in float32, and any other is dense and of `dtype`.
        """
        degrees = encoder.encoding.degrees
        in_edges = self.load_in_edges(node_set, view) if degrees else []
        by_view = degrees and [view.cache_key(edge_set) for edge_set in self.graph.edges_into(node_set.type)]
        features = EncodedFeatures(node_set, encoder, in_edges, by_view, self.cache)
        stored, values = features.count_stored(self.own_shards(node_set))
        if self.group.total(stored) < MOST_SPARSE_DENSITY * self.group.total(values):
            return features.sparse(shards)
        return features.dense(shards, dtype)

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

    @contextlib.contextmanager
    def explaining_out_of_memory(self, advice: str) -> Iterator[None]:
        """Turns running out of GPU or host memory into an error that says what to change. `advice` names the flags."""
        try:
            yield
        except torch.cuda.OutOfMemoryError as error:
            size = Workload.of(self.graph)
            first = "Use --placement host, or" if self.settings.placement != "host" else "Please"
            raise SagepipeError(
                f"The GPU ran out of memory. The graph's edges take {size.bytes_per_edge * size.edges / 1e9:.2f} "
                f"GB and its features {4 * size.nodes * size.in_feats / 1e9:.2f} GB in float32. {first} "
                f"{advice}. torch said: {str(error).split(' If reserved')[0]}"
            ) from None
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not re.search("can't allocate memory|std::bad_alloc", str(error)):
                raise
            raise InputError(f"This machine has too little memory for these settings. Please {advice}.") from error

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
