"""python -m benchmarks.gpu [--scale 0.01] [--epochs 3]

Checks and times the GPU path on a generated graph of Reddit's shape, with batch 512, fanouts 25,10 and the mean
aggregator. It needs torch, Triton, NumPy and pyarrow, and torch-geometric for the peer. Exits with 1 if a check fails.
The time targets are for an H100 at full scale.
"""

import argparse
import functools
import importlib.util
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.generated import CLASSES, FEATURES, Generated
from benchmarks.tables import table
from partitioning.formats.graph import TEST, TRAIN
from partitioning.formats.manifest import Encoding
from partitioning.formats.types import NODE_TYPE
from pipeline import kernels
from pipeline.kernels import plain
from pipeline.kernels.plain import EdgeCursor
from pipeline.nn.encoder import FeatureEncoder
from pipeline.nn.model import GraphSAGE, Model
from pipeline.runtime.device import choose_device, has_bfloat16, to_host_later
from pipeline.runtime.process_group import ProcessGroup
from pipeline.sampling.batches import Batches, LocalBatch
from pipeline.sampling.samplers import DglSampler, KeyedSampler, dgl_obstacle
from pipeline.settings import TrainSettings
from pipeline.stores import Sampler
from pipeline.tasks.classification import NodeClassification
from pipeline.training.optimizer import DataParallelOptimizer, Schedule
from pipeline.training.step import TrainStep

SETTINGS = TrainSettings()
MOST_HOST_OPERATIONS = 12  # of a captured step: padding its seeds, labels and weights, and copying them to its buffers
Row = tuple[str, float, float]  # what, its figure, and the most that it may be


def gap(ours: Tensor, reference: Tensor) -> float:
    return float((ours - reference).abs().max() / reference.abs().max())


def check_kernels(graph: Generated, full_scale: bool) -> Iterator[Row]:
    fast, adjacency, device = kernels.on(graph.device), graph.adjacency, graph.device
    nodes, key = torch.arange(adjacency.num_nodes, device=device), torch.tensor(-7, device=device)
    picks = [each.sample(nodes, 25, key, 0, adjacency.indptr, adjacency.indices, False)[0] for each in (fast, plain)]
    yield "samples that differ from the plain kernel's", float((picks[0] != picks[1]).sum()), 0
    block = KeyedSampler(adjacency)(nodes[:5632], 25, key)
    sums = [
        each.sum_rows(graph.features.half(), block.index, kernels.mean_coefficients(block)) for each in (fast, plain)
    ]
    yield "gather and reduce, error", gap(*sums), 1e-5
    rows, weights = graph.features[:, :67].contiguous(), torch.rand(len(adjacency.indices), device=device)
    for name, given in {"sum": (None, "sum"), "weighted sum": (weights, "sum"), "maximum": (None, "max")}.items():
        outs = [torch.zeros_like(rows) for _ in range(2)]
        for each, out in zip((fast, plain), outs, strict=True):
            edges = EdgeCursor(adjacency.indptr[:-1].clone(), adjacency.indptr, adjacency.indices, given[0])
            each.accumulate(out, rows, 0, edges, given[1])
        yield f"whole-graph {name}, error", gap(*outs), 1e-5
    yield "copy to the host, error", gap(to_host_later(rows)(), rows.cpu()), 0
    if full_scale:
        large = torch.zeros(2**31 // FEATURES + 2, FEATURES, dtype=torch.float16, device=device)
        large[-1] = 1
        last = fast.sum_rows(large, nodes.new_full((1, 1), len(large) - 1), torch.ones(1, 1, device=device))
        yield "a row past 2^31 elements, error", gap(last, torch.ones_like(last)), 0
    yield "Triton gave way to plain torch", fast.failed, 0


def new_step(
    graph: Generated, capture: bool, narrow: bool = False, on_host: bool = False, sampler: Sampler | None = None
) -> TrainStep:
    torch.manual_seed(0)
    encoder, device = FeatureEncoder(Encoding(), torch.zeros(FEATURES), torch.ones(FEATURES)), graph.device
    model = Model(
        {NODE_TYPE: encoder},
        GraphSAGE({NODE_TYPE: FEATURES}, SETTINGS),
        NodeClassification.new_head(SETTINGS.dim, CLASSES),
    ).to(device)
    store = graph.store(torch.float16 if narrow else torch.float32, on_host, sampler)
    optimizer = DataParallelOptimizer(
        model, Schedule(SETTINGS.batch_size, 0.01), 0, ProcessGroup(), narrow and has_bfloat16(device)
    )
    return TrainStep(optimizer, NodeClassification(graph.labels, False, device), store, capture)


def timed(action: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    action()
    torch.cuda.synchronize()
    return time.perf_counter() - started


class HostOperations(TorchDispatchMode):
    """Counts the operations on a GPU that the host launches one by one. A replayed graph has none."""

    count = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        self.count += isinstance(result, Tensor) and result.is_cuda and not operation.is_view
        return result


def host_operations(graph: Generated, step: TrainStep) -> int:
    """In one step, after the first."""
    batch = LocalBatch(step.task.seeds[: SETTINGS.batch_size].to(graph.device), SETTINGS.batch_size, 0)
    step(batch)
    with HostOperations() as operations:
        step(batch)
    return operations.count


def run_epochs(graph: Generated, step: Callable[[LocalBatch], None], epochs: int, steps: int | None = None) -> float:
    """The seconds of the last epoch. The first pays for compiling."""
    seeds, store = graph.labels.seeds(graph.labels.of_split(TRAIN)), graph.store(torch.float32)

    def epoch(number: int) -> None:
        batches = Batches(store, seeds, SETTINGS.batch_size, (number,), shuffle=True)
        for index in range(len(batches))[:steps]:
            step(batches[index])

    for number in range(epochs):
        seconds = timed(functools.partial(epoch, number))
    return seconds


def check_steps(graph: Generated) -> Iterator[Row]:
    steps = {
        "eager": new_step(graph, capture=False),
        "captured step": new_step(graph, capture=True),
        "captured step with features on the host": new_step(graph, capture=True, on_host=True),
        "eager step with features on the host": new_step(graph, capture=False, on_host=True),
    }
    for step in steps.values():
        run_epochs(graph, step, 1, steps=10)
    eager = steps.pop("eager").optimizer.loss_sum
    for name, step in steps.items():
        yield f"{name}, loss against the eager step's", gap(step.optimizer.loss_sum, eager), 1e-3
    operations = host_operations(graph, steps["captured step"])
    yield "captured step, operations that the host still launches", operations, MOST_HOST_OPERATIONS


def peer_seconds(graph: Generated, epochs: int) -> dict[str, float]:
    """An epoch with each sampler that can run on the device. PyG's own samples on the CPU, far more slowly."""
    from benchmarks.pyg_peer import PygStep

    samplers: dict[str, Sampler] = {"our keyed sampler": KeyedSampler(graph.adjacency)}
    if not dgl_obstacle(graph.device):
        samplers["DGL's sampler"] = DglSampler(graph.adjacency)
    arguments = CLASSES, SETTINGS.layer_fanouts, SETTINGS.dim
    return {
        name: run_epochs(graph, PygStep(graph.store(torch.float16, sampler=sampler), *arguments), epochs)
        for name, sampler in samplers.items()
    }


def rows_of(rows: list[Row]) -> list[list[str]]:
    return [[what, f"{value:.3g}", f"{most:g}", "yes" if value <= most else "NO"] for what, value, most in rows]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies nodes and edges")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU.")
    graph = Generated.on(device := choose_device("cuda"), args.scale)
    name = torch.cuda.get_device_name(device)
    print(f"{len(graph.features):,} nodes, {len(graph.adjacency.indices):,} edges, {name}, torch {torch.__version__}\n")

    checks = [*check_kernels(graph, args.scale >= 1), *check_steps(graph)]
    ours, wide = new_step(graph, capture=True, narrow=True), new_step(graph, capture=False)
    epoch, eager = (run_epochs(graph, step, args.epochs) for step in (ours, wide))
    scores = [graph.test_score(step.optimizer.model) for step in (ours, wide)]
    chance = max(0.005, len(graph.labels.of_split(TEST)) ** -0.5)  # more only at a small --scale
    checks.append((f"test score {scores[0]:.4f}, against float32's", abs(scores[0] - scores[1]), chance))
    print(table(["check", "value", "at most", "met"], rows_of(checks)), end="\n\n")

    embedding = timed(lambda: graph.embed(ours.optimizer.model))
    times: list[Row] = [("an epoch, seconds", epoch, 0.15), ("all embeddings, seconds", embedding, 0.3)]
    notes = [f"Without capture and in float32, an epoch takes {eager:.3g} s."]
    if not dgl_obstacle(device):
        step = new_step(graph, capture=True, narrow=True, sampler=DglSampler(graph.adjacency))
        notes.append(f"With DGL's sampler a batch ahead, it takes {run_epochs(graph, step, args.epochs):.3g} s.")
    if importlib.util.find_spec("torch_geometric"):
        sampler, theirs = min(peer_seconds(graph, min(args.epochs, 2)).items(), key=lambda item: item[1])
        times.append(("our epoch over the peer's", epoch / theirs, 1 / 5))
        notes.append(
            f"The peer, PyG's SAGEConv fed by {sampler}, takes {theirs:.3g} s: {theirs / epoch:.1f} times ours."
        )
    else:
        notes.append("There is no peer: torch-geometric is not installed.")
    print(table(["time", "value", "target", "met"], rows_of(times)), "", *notes, sep="\n")
    return 0 if all(value <= most for _, value, most in checks) else 1


if __name__ == "__main__":
    sys.exit(main())
