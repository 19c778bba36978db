"""One worker's resources in a job, which nodes it owns, and where it keeps them: on its GPU or in host memory."""

import contextlib
import re
import socket
from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from partitioning.formats.graph import EdgeSet, Graph, NodeSet
from partitioning.formats.manifest import Encoding
from partitioning.io import InputError, SagepipeError, log, track
from partitioning.io.machine import machine_memory
from partitioning.io.tasks import read_ahead
from pipeline.runtime.device import choose_device
from pipeline.runtime.process_group import ProcessGroup
from pipeline.settings import STORES, WorkerSettings, resolve
from pipeline.sizing import FRACTION_FOR_GRAPH, Workload
from pipeline.stores.adjacency import Adjacency, load_adjacency
from pipeline.stores.book import PartitionBook
from pipeline.stores.cache import Cache, as_tensor, release
from pipeline.stores.view import View

_FLOAT16_MAX = 65504.0
_HUGE_PAGES_FROM, _FRACTION_FOR_COPY = 1 << 25, 0.1  # bytes, and of the worker's memory
_READERS = 2
HOST = torch.device("cpu")


class Encoder(Protocol):
    """Turns the stored columns of nodes into a model's input rows. `pipeline.nn.encoder` implements it."""

    @property
    def encoding(self) -> Encoding: ...

    @property
    def cache_key(self) -> list[object]:
        """A JSON value that differs between any two encoders that could give different rows."""

    def encode_shard(self, node_set: NodeSet, shard: int, adjacency: Adjacency) -> Iterator[Tensor]:
        """Reads a shard, and returns an iterator over its nodes' float32 rows. Degrees come from `adjacency`."""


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
        if self.partitioned and (shards := len(graph.nodes.shards)) < self.group.size:
            log.warning("Only %d of the workers get a shard. Partition with more --parts to use them all.", shards)

    def own_shards(self, node_set: NodeSet, rank: int | None = None) -> range:
        """Returns the shards that this worker, or that of `rank`, owns.

        With more workers than shards, some own none.
        """
        rank, shards = self.group.rank if rank is None else rank, len(node_set.shards)
        return range(shards * rank // self.group.size, shards * (rank + 1) // self.group.size)

    def held_shards(self, node_set: NodeSet) -> range:
        """Returns the shards that its store holds."""
        return self.own_shards(node_set) if self.partitioned else node_set.shards

    def load_adjacency(self, edge_set: EdgeSet, view: View) -> Adjacency:
        """Returns the in-edges of the nodes that it holds: its own if the store is partitioned, and otherwise all.

        A collective.
        """
        book = self.books[edge_set.dst.type] if self.partitioned else None
        return load_adjacency(edge_set, self.held_shards(edge_set.dst), view, self.cache, book)

    def load_features(
        self, node_set: NodeSet, shards: range, encoder: Encoder, view: View, adjacency: Adjacency, dtype: torch.dtype
    ) -> Tensor:
        """Returns the encoded features of some shards, memory-mapped from the cache.

        `adjacency` has their in-edges in `view`.
        """
        width = encoder.encoding.width(node_set.num_features)

        def build() -> Iterator[dict[str, np.ndarray]]:
            yield {"rows": torch.empty(0, width, dtype=dtype).numpy()}
            opened = read_ahead(lambda shard: encoder.encode_shard(node_set, shard, adjacency), shards, _READERS)
            for chunks in track(opened, "load features", len(shards)):
                for rows in chunks:
                    yield {
                        "rows": (rows.clamp_(-_FLOAT16_MAX, _FLOAT16_MAX) if dtype == torch.float16 else rows)
                        .to(dtype)
                        .numpy()
                    }

        span, by_view = node_set.span(shards), encoder.encoding.degrees and view.cache_key  # only degrees depend on it
        cache_key = [node_set.type, node_set.fingerprint, span.start, span.stop, encoder.cache_key, str(dtype), by_view]
        return self.cache.get(cache_key, len(span) * width * dtype.itemsize, build)["rows"]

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
            nodes, edges = self.graph.nodes, self.graph.edges
            first = "Use --placement host, or" if self.settings.placement != "host" else "Please"
            raise SagepipeError(
                f"The GPU ran out of memory. The graph's edges take {edges.bytes_per_edge * edges.num_edges / 1e9:.2f} "
                f"GB and its features {4 * nodes.num_nodes * nodes.num_features / 1e9:.2f} GB in float32. {first} "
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
