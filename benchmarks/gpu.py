"""python -m benchmarks.gpu [--device cpu --scale 0.01] [--epochs 3]

Checks and times the GPU path on a generated graph of Reddit's shape, with batch 512, fanouts 25,10 and the mean
aggregator. It needs torch, Triton, NumPy and pyarrow, and torch-geometric for the peer. Exits with 1 if a check fails.
The time targets are for an H100 at full scale. On a CPU the same code runs, with nothing captured.
"""

import argparse
import importlib.util
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarks.generated import CLASSES, FEATURES, Generated
from benchmarks.tables import table
from partitioning.graph import TRAIN
from pipeline import kernels
from pipeline.device import choose_device, has_bfloat16, runtime, to_host_later
from pipeline.group import Group
from pipeline.hashing import key_of
from pipeline.kernels import plain
from pipeline.model.sage import Sage
from pipeline.sampling.block import Sampler
from pipeline.sampling.choice import dgl_obstacle
from pipeline.sampling.dgl_sampler import DglSampler
from pipeline.sampling.keyed import KeyedSampler
from pipeline.settings import TrainSettings
from pipeline.training.gpu_steps import CapturedStep, StagedStep
from pipeline.training.step import Learner, Step
from pipeline.training.supervised import Supervised

SETTINGS = TrainSettings()
Row = tuple[str, float, float]  # what, its figure, and the most that it may be


def gap(ours: Tensor, reference: Tensor) -> float:
    return float((ours - reference).abs().max() / reference.abs().max())


def check_kernels(graph: Generated) -> Iterator[Row]:
    fast, adjacency, device = kernels.on(graph.device), graph.adjacency, graph.device
    nodes, key = torch.arange(adjacency.nodes, device=device), torch.tensor(-7, device=device)
    picks = [each.pick(nodes, adjacency.degrees(), 25, key) for each in (fast, plain)]
    yield "samples that differ from the plain kernel's", float((picks[0] != picks[1]).sum()), 0
    block = KeyedSampler(adjacency)(nodes[:5632], 25, key)
    sums = [each.sum_rows(graph.features.half(), block.index, block.shares()) for each in (fast, plain)]
    yield "gather and reduce, error", gap(*sums), 1e-5
    rows, weights = graph.features[:, :67].contiguous(), torch.rand(len(adjacency.indices), device=device)
    for name, given in {"sum": (None, False), "weighted sum": (weights, False), "maximum": (None, True)}.items():
        outs = [torch.zeros_like(rows) for _ in range(2)]
        for each, out in zip((fast, plain), outs, strict=True):
            each.accumulate(out, rows, 0, adjacency.indptr[:-1].clone(), adjacency.indptr, adjacency.indices, *given)
        yield f"whole-graph {name}, error", gap(*outs), 1e-5
    yield "copy to the host, error", gap(to_host_later(rows)(), rows.cpu()), 0
    if device.type == "cuda":
        large = torch.zeros(2**31 // FEATURES + 2, FEATURES, dtype=torch.float16, device=device)
        large[-1] = 1
        last = fast.sum_rows(large, nodes.new_full((1, 1), len(large) - 1), torch.ones(1, 1, device=device))
        yield "a row past 2^31 elements, error", gap(last, torch.ones_like(last)), 0
        yield "Triton gave way to plain torch", fast.failed, 0


def new_step(graph: Generated, form: str, narrow: bool) -> Step:
    torch.manual_seed(0)
    network, device = Sage(SETTINGS, FEATURES, CLASSES).to(graph.device), graph.device
    store = graph.store(torch.float16 if narrow else torch.float32, on_host=form == "staged")
    learner, objective = Learner(network, 0.01, 0, Group()), Supervised(graph.labels, False, device)
    parts = learner, objective, store, network.recipe(store.max_degree), narrow and has_bfloat16(device)
    if form == "captured":
        record: dict[str, Any] = {} if device.type == "cuda" else {"record": lambda action: action}
        return CapturedStep(*parts, batch_size=SETTINGS.batch_size, **record)
    return StagedStep(*parts) if form == "staged" else Step(*parts)


def timed(action: Callable[[], object], device: torch.device) -> float:
    runtime(device).synchronize()
    started = time.perf_counter()
    action()
    runtime(device).synchronize()
    return time.perf_counter() - started


def run_epochs(graph: Generated, step: Callable[[Tensor, int], None], epochs: int, steps: int | None = None) -> float:
    """The seconds of the last epoch. The first pays for compiling."""
    seeds = graph.labels.nodes(TRAIN)

    def epoch() -> None:
        order = seeds[torch.randperm(len(seeds), generator=generator)].to(graph.device)
        for number, batch in enumerate(order.split(SETTINGS.batch_size)[:steps]):
            step(batch, key_of(generator.initial_seed(), number))

    for number in range(epochs):
        generator = torch.Generator().manual_seed(number)
        seconds = timed(epoch, graph.device)
    return seconds


def check_steps(graph: Generated) -> Iterator[Row]:
    steps = {form: new_step(graph, form, narrow=False) for form in ("plain", "captured", "staged")}
    for step in steps.values():
        run_epochs(graph, step, 1, steps=10)
    losses = {form: step.learner.loss_sum for form, step in steps.items()}
    yield "captured step, loss against the plain step's", gap(losses["captured"], losses["plain"]), 1e-3
    yield "features on the host, loss against the plain step's", gap(losses["staged"], losses["plain"]), 1e-3


def peer_seconds(graph: Generated, epochs: int) -> dict[str, float]:
    """An epoch with each sampler that can run on the device. PyG's own samples on the CPU, far more slowly."""
    from benchmarks.pyg_peer import PygStep

    samplers: dict[str, Sampler] = {"our keyed sampler": KeyedSampler(graph.adjacency)}
    if not dgl_obstacle(graph.device):
        samplers["DGL's sampler"] = DglSampler(graph.adjacency)
    arguments = graph.labels.values, SETTINGS.layer_fanouts, SETTINGS.dim
    return {
        name: run_epochs(graph, PygStep(graph.store(torch.float16, sampler=sampler), *arguments), epochs)
        for name, sampler in samplers.items()
    }


def rows_of(rows: list[Row]) -> list[list[str]]:
    return [[what, f"{value:.3g}", f"{most:g}", "yes" if value <= most else "NO"] for what, value, most in rows]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies nodes and edges")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. To try the command without one, add --device cpu --scale 0.01.")
    graph = Generated.on(device := choose_device(args.device), args.scale)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "a CPU"
    print(
        f"{graph.adjacency.nodes:,} nodes, {len(graph.adjacency.indices):,} edges, {name}, torch {torch.__version__}\n"
    )

    checks = [*check_kernels(graph), *check_steps(graph)]
    ours, wide = new_step(graph, "captured", narrow=True), new_step(graph, "plain", narrow=False)
    epoch, eager = (run_epochs(graph, step, args.epochs) for step in (ours, wide))
    scores = [graph.test_score(step.learner.network) for step in (ours, wide)]
    checks.append(("the capture failed", isinstance(ours, CapturedStep) and not ours.replays, 0))
    checks.append((f"test score {scores[0]:.4f}, against float32's", abs(scores[0] - scores[1]), 0.005))
    print(table(["check", "value", "at most", "met"], rows_of(checks)), end="\n\n")

    embedding = timed(lambda: graph.embed(ours.learner.network), device)
    times: list[Row] = [("an epoch, seconds", epoch, 0.25), ("all embeddings, seconds", embedding, 0.3)]
    notes = [f"Without capture and in float32, an epoch takes {eager:.3g} s."]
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
