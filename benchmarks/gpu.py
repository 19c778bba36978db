"""python -m benchmarks.gpu [--scale 0.01] [--epochs 3]

Checks and times the GPU path on the Reddit shape, with batch 512, fanouts 25,10 and the mean aggregator. It races our
samplers and PyG, and then says where the time of a whole `sagepipe run` goes. It needs no Ray, DGL or data. Exits
with 1 if a check fails.
"""

import argparse
import functools
import importlib.util
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.generated import Generated
from benchmarks.reddit_shape import CLASSES, FEATURES, RedditShape
from benchmarks.stages import run_stages
from benchmarks.tables import table
from partitioning.formats.graph import TEST, TRAIN
from partitioning.formats.manifest import Encoding
from partitioning.formats.types import NODE_TYPE
from partitioning.io.machine import cores
from pipeline import kernels
from pipeline.config.settings import TrainSettings
from pipeline.encoders.columns import ColumnSchema
from pipeline.encoders.node_encoder import NodeEncoder
from pipeline.kernels import plain
from pipeline.kernels.plain import AdamState, EdgeCursor
from pipeline.nn.graphsage import GraphSAGE
from pipeline.nn.model import Model
from pipeline.runtime.device import choose_device, has_bfloat16, to_host_later
from pipeline.runtime.process_group import ProcessGroup
from pipeline.sampling.batches import Batches, LocalBatch
from pipeline.sampling.samplers import DglSampler, KeyedSampler, dgl_obstacle
from pipeline.stores import HOST, Sampler
from pipeline.tasks.supervised import label_task
from pipeline.training.optimizer import DataParallelOptimizer, Schedule
from pipeline.training.step import TrainStep

SETTINGS = TrainSettings()
# Of a captured step: padding its seeds and their data, copying those to its buffers, and two that torch 2.4 adds.
MOST_HOST_OPERATIONS = 12
Row = tuple[str, float, float]  # what, its figure, and the most that it may be


class Steps(Protocol):
    """Our training step, or the peer's."""

    def run_steps(self, batches: Batches, steps: range) -> Iterator[int]: ...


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
    yield "AdamW, error", gap(*(_after_adamw(each, graph.features[:700]) for each in (fast, plain))), 1e-5
    if full_scale:
        large = torch.zeros(2**31 // FEATURES + 2, FEATURES, dtype=torch.float16, device=device)
        large[-1] = 1
        last = fast.sum_rows(large, nodes.new_full((1, 1), len(large) - 1), torch.ones(1, 1, device=device))
        yield "a row past 2^31 elements, error", gap(last, torch.ones_like(last)), 0
    yield "Triton gave way to plain torch", fast is plain, 0


def _after_adamw(module: Any, values: Tensor) -> Tensor:
    weights, gradient = values.flatten().clone(), values.flatten().flip(0)
    state = AdamState(weights, gradient, torch.zeros_like(weights), torch.zeros_like(weights), weights.new_zeros(()))
    for _ in range(3):
        module.adamw(state, 0.01, 0.1)
    return weights


def new_step(
    graph: Generated, capture: bool, narrow: bool = False, on_host: bool = False, sampler: Sampler | None = None
) -> TrainStep:
    torch.manual_seed(0)
    device = graph.device
    task = label_task(graph.labels, SETTINGS)
    encoder = NodeEncoder(ColumnSchema(numbers=["x"] * FEATURES), Encoding())
    layers = GraphSAGE({NODE_TYPE: FEATURES}, SETTINGS)
    task.head.reset_parameters()
    model = Model({NODE_TYPE: encoder}, layers, task.head).to(device)
    store = graph.store(torch.float16 if narrow else torch.float32, on_host, sampler)
    optimizer = DataParallelOptimizer(
        model, Schedule(SETTINGS.batch_size, 0.01), 0, ProcessGroup(), narrow and has_bfloat16(device)
    )
    return TrainStep(optimizer, task, store, capture)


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
        on_gpu = any(isinstance(value, Tensor) and value.is_cuda for value in tree_leaves([args, result]))
        self.count += on_gpu and not operation.is_view
        return result


def host_operations(graph: Generated, step: TrainStep) -> int:
    """In one step, after the first."""
    batch = LocalBatch(step.task.seeds[: SETTINGS.batch_size].to(graph.device), SETTINGS.batch_size, 0)
    step(batch)
    with HostOperations() as operations:
        step(batch)
    return operations.count


def run_epochs(graph: Generated, step: Steps, epochs: int, steps: int | None = None) -> float:
    """The seconds of the last epoch. The first pays for compiling."""
    seeds, store = graph.labels.seeds(graph.labels.of_split(TRAIN)), graph.store(torch.float32)

    def epoch(number: int) -> None:
        batches = Batches(store, seeds, SETTINGS.batch_size, (number,), shuffle=True)
        for _ in step.run_steps(batches, range(len(batches))[:steps]):
            pass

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
    arguments = CLASSES, FEATURES, SETTINGS.layer_fanouts, SETTINGS.dim
    return {
        name: run_epochs(graph, PygStep(graph.store(torch.float16, sampler=sampler), *arguments), epochs)
        for name, sampler in samplers.items()
    }


def race(graph: Generated, epochs: int) -> tuple[dict[str, float], Row]:
    """Returns the seconds of an epoch for each way to train, and the check that 16 bits leave the score alone."""
    narrow, wide = new_step(graph, capture=True, narrow=True), new_step(graph, capture=False)
    steps = {"sagepipe, keyed sampler": narrow, "the same, in float32 and not captured": wide}
    sampler = None
    if not dgl_obstacle(graph.device):
        sampler, name = DglSampler(graph.adjacency), "sagepipe, DGL's sampler"
    elif not dgl_obstacle(HOST):
        sampler, name = DglSampler(graph.adjacency.to(HOST)), "sagepipe, DGL's sampler on the CPU"
    if sampler:
        steps[name] = new_step(graph, capture=True, narrow=True, sampler=sampler)
    seconds = {name: run_epochs(graph, step, epochs) for name, step in steps.items()}
    if importlib.util.find_spec("torch_geometric"):
        seconds |= {f"PyG, fed by {name}": theirs for name, theirs in peer_seconds(graph, min(epochs, 2)).items()}
    score, wide_score = (graph.test_score(step.optimizer.model) for step in (narrow, wide))
    chance = max(0.005, len(graph.labels.of_split(TEST)) ** -0.5)  # more only at a small --scale
    seconds["(embedding every node)"] = timed(lambda: graph.embed(narrow.optimizer.model))
    return seconds, (f"test score {score:.4f}, against float32's", abs(score - wide_score), chance)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies nodes and edges")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU.")
    shape = RedditShape.generate(choose_device("cuda"), args.scale)
    graph = Generated.of(shape)
    hardware = f"{torch.cuda.get_device_name(graph.device)}, {cores()} CPU cores, torch {torch.__version__}"
    print(f"{len(graph.features):,} nodes, {len(graph.adjacency.indices):,} edges, {hardware}\n")

    checks = [*check_kernels(graph, args.scale >= 1), *check_steps(graph)]
    seconds, score_check = race(graph, args.epochs)
    checks.append(score_check)
    rows = [[what, f"{value:.3g}", f"{most:g}", "yes" if value <= most else "NO"] for what, value, most in checks]
    print(table(["check", "value", "at most", "met"], rows), end="\n\n")
    ours = next(iter(seconds.values()))
    rows = [[what, f"{value:.3g}", f"{value / ours:.1f}"] for what, value in seconds.items()]
    print(table(["an epoch", "seconds", "over the first"], rows), end="\n\n", flush=True)

    with tempfile.TemporaryDirectory(prefix="sagepipe-gpu-") as work:
        shape.write_tables(Path(work))
        stages = run_stages(Path(work), "--device", "cuda", "--workers", 1, "--epochs", args.epochs)
    print(table(["a whole `run`", "seconds"], [[stage, f"{value:.1f}"] for stage, value in stages.items()]))
    return 0 if all(value <= most for _, value, most in checks) else 1


if __name__ == "__main__":
    sys.exit(main())
