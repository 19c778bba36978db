"""Fits a job to a kind of machine: what each of its workers needs there. It applies the formulas of `sizing.py`."""

import math
from dataclasses import dataclass

from pipeline.config.sizing import (
    FRACTION_FOR_GRAPH,
    FRACTION_FOR_LAYERS,
    IDLE_BYTES,
    MAX_BASELINE_VALUES,
    Workload,
    cached_rows,
)

_WORKING_BYTES = 0.1e9  # shards being decoded or written, and chunks of layers
_BYTES_PER_OWN_NODE = 40  # labels, seeds and their order in training; degrees and cursors in inference
_COPIES_OF_A_BATCH = 6  # of a layer's input and output: activations, their gradients, and the next batch
_COPIES_OF_BASELINE_ROWS = 4  # of one split: gathered, joined and sorted, beside the other splits


@dataclass(frozen=True)
class Machine:
    """A kind of machine. It runs a worker for each GPU, or else `cpu_workers`."""

    memory: float
    disk: float
    gpus: int = 0
    gpu_memory: float = 0
    cpu_workers: int = 1

    @property
    def workers(self) -> int:
        return self.gpus or self.cpu_workers


@dataclass(frozen=True)
class Capacity:
    """A job with the mean aggregator on so many workers. Every figure is the bytes of the fullest worker."""

    graph: Workload
    scored_nodes: int  # the validation and test nodes
    dim: int
    fanouts: tuple[int, ...]
    batch_size: int
    machine: Machine
    workers: int
    wanted_store: str = "auto"
    row_cache_gb: float | None = None
    shards: int | None = None  # of a graph that has been partitioned

    @property
    def store(self) -> str:
        return self.graph.store(self.machine.memory, self.workers) if self.wanted_store == "auto" else self.wanted_store

    @property
    def memory(self) -> float:
        """Its part of its machine's memory."""
        return self.machine.memory / min(self.machine.workers, self.workers)

    @property
    def columns(self) -> int:
        return self.graph.grid_columns(self.workers, self._widths)

    @property
    def _widths(self) -> list[int]:
        return [min(self.graph.in_feats, self.dim)] + [self.dim] * (len(self.fanouts) - 1)

    @property
    def _owners(self) -> float:
        """What the graph is divided by, to give the fullest worker's part. Workers own whole shards."""
        return self.shards / math.ceil(self.shards / self.workers) if self.shards else self.workers

    @property
    def _holders(self) -> float:
        """The workers among which one copy of the graph is divided in training, or which map the same one."""
        return self._owners if self.store == "partitioned" else min(self.machine.workers, self.workers)

    @property
    def on_gpu(self) -> list[str]:
        """What --placement auto puts on a GPU in training."""
        free = self.machine.gpu_memory
        parts = self._owners if self.store == "partitioned" else 1
        placed = []
        sizes = {"edges": self.graph.edge_bytes, "features": self.graph.graph_bytes - self.graph.edge_bytes}
        for name, size in sizes.items():
            if not self.machine.gpus or size / parts > FRACTION_FOR_GRAPH * free:
                break
            free -= size / parts
            placed.append(name)
        return placed

    @property
    def row_cache(self) -> int:
        row = 2 * self.graph.in_feats
        needed = self.store == "partitioned" and self.workers > 1 and not self.machine.gpus
        return row * cached_rows(self.graph.nodes, row, self.memory, self.row_cache_gb) if needed else 0

    @property
    def step_memory(self) -> float:
        """Host memory above an idle worker's, while the epochs run."""
        batch = 4 * _COPIES_OF_A_BATCH * self._batch_nodes()[0] * (self.graph.in_feats + self.dim)
        own = _BYTES_PER_OWN_NODE * self.graph.nodes / self._owners
        return self.graph.graph_bytes / self._holders + self.row_cache + own + batch + _WORKING_BYTES

    def _tables(self, nodes: float) -> float:
        """Three tables as wide as a layer, for so many destination nodes."""
        return 3 * 4 * self.dim * nodes / self._owners

    def _inference_memory(self, nodes: float) -> float:
        tables = min(self._tables(nodes), FRACTION_FOR_LAYERS * self.memory)
        return tables + (self.graph.edge_bytes + _BYTES_PER_OWN_NODE * self.graph.nodes) / self._owners + _WORKING_BYTES

    @property
    def embed_memory(self) -> float:
        """Host memory above an idle worker's. Tables that would take more go to disk."""
        return self._inference_memory(self.graph.nodes)

    @property
    def train_memory(self) -> float:
        """Host memory above an idle worker's: that of the report, or of the final scores if those need more."""
        nodes: float = self.scored_nodes
        for _ in self.fanouts[1:]:
            nodes = self._distinct(nodes * (1 + self.graph.edges / self.graph.nodes))
        values = min(self.scored_nodes * 2 * self.graph.in_feats, MAX_BASELINE_VALUES)  # its own, and its neighbours'
        report = 4 * _COPIES_OF_BASELINE_ROWS * values
        return max(self.step_memory + report, self._inference_memory(nodes))

    @property
    def spills(self) -> bool:
        return self._tables(self.graph.nodes) > FRACTION_FOR_LAYERS * self.memory

    @property
    def disk(self) -> float:
        """Its cache after `train` and `embed`, the edges of its grid row, and the tables that spill."""
        graph = self.graph
        for_embed: float = 4 * graph.in_feats * graph.nodes
        if self.store == "replicated" and self.workers > 1:  # then the edges of its own nodes are another entry
            for_embed += graph.edge_bytes
        if self.columns > 1:
            for_embed += graph.edge_bytes * self.columns
        spilled = self._tables(graph.nodes) if self.spills else 0
        return graph.graph_bytes / self._holders + for_embed / self._owners + spilled

    @property
    def short_of(self) -> list[str]:
        """Names "memory" if training's graph does not fit there, and "disk" if the cache does not. Tables may spill."""
        lacks = {
            "memory": IDLE_BYTES + max(self.step_memory, self.embed_memory) > self.memory,
            "disk": self.disk * min(self.machine.workers, self.workers) > self.machine.disk,
        }
        return [name for name, lacking in lacks.items() if lacking]

    @property
    def fits(self) -> bool:
        return not self.short_of

    @property
    def embed_traffic(self) -> float:
        return self.graph.inference_traffic(self.workers, self._widths, self.columns)

    @property
    def step_traffic(self) -> float:
        """What it receives in a step: gradients, samples and features. The row cache would save some of the last."""
        workers = self.workers
        row = 2 * self.graph.in_feats + 4
        weights = 2 * self.dim * (self.graph.in_feats + self.dim * (len(self.fanouts) - 1))
        total = 2 * 4 * weights * (workers - 1) / workers
        if self.store != "partitioned" or workers == 1:
            return total
        nodes = self._batch_nodes()
        cut = self.graph.relative_cut * (workers - 1) / workers
        total += cut * sum(count * 4 * (fanout + 2) for count, fanout in zip(nodes[:-1], self.fanouts, strict=False))
        # Of a node's sampled sources, each other worker owns some. It sends their rows or their sum.
        draws = round(min(self.fanouts[0], self.graph.edges / self.graph.nodes, 1000))
        chance = cut / (workers - 1)
        pair = sum(
            math.comb(draws, owned)
            * chance**owned
            * (1 - chance) ** (draws - owned)
            * min(owned * row, 2 * row + 8 * owned)
            for owned in range(1, draws + 1)
        )
        return total + nodes[0] * (cut * row + (workers - 1) * pair)

    def _batch_nodes(self) -> list[float]:
        """Returns how many nodes each layer computes in a worker's batch, input first."""
        nodes = [self.batch_size / self.workers]
        for fanout in reversed(self.fanouts[1:]):
            nodes.insert(0, self._distinct(nodes[0] * (1 + min(fanout, self.graph.edges / self.graph.nodes))))
        return nodes

    def _distinct(self, draws: float) -> float:
        return -self.graph.nodes * math.expm1(-draws / self.graph.nodes)
