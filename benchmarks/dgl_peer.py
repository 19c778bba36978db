"""python -m benchmarks.dgl_peer TABLES stock|tuned [--steps N | --epochs N] [--aggregator NAME] [--unsupervised]

GraphSAGE as someone who knows DGL would write it over TABLES/nodes and TABLES/edges. Prints its timings as JSON.

stock: `NeighborSampler`, `DataLoader` and `SAGEConv`; inference goes layer by layer through the loader.
tuned: training aggregates before the linear map, which is in bfloat16 if the CPU has that; inference is one call
on the whole graph.

It trusts the tables: every edge is there once in each direction, between known ids, and every node has a label.
"""

import argparse
import itertools
import json
import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from partitioning.io.machine import cores
from pipeline.sampling.dgl_import import import_dgl

BATCH_SIZE = 512
FANOUTS = [25, 10]
WIDTH = 256
INFERENCE_BATCH_SIZE = 4096  # as in DGL's own GraphSAGE example
WALK_LENGTH = 5
TEMPERATURE = 0.1
HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()

dgl = import_dgl()


class Data(NamedTuple):
    graph: Any
    features: Tensor
    labels: Tensor
    train: Tensor
    val: Tensor


def load(tables: Path, formats: list[str]) -> Data:
    """Read the tables a piece at a time on every core, map the ids to 32-bit numbers, and build the graph."""
    node_files = sorted((tables / "nodes").glob("*.parquet"))
    nodes = pa.concat_tables(pq.read_table(file, columns=["id", "label", "split"]) for file in node_files)
    ids = nodes["id"].combine_chunks()
    labels = nodes["label"].combine_chunks().dictionary_encode().indices.to_numpy().astype(np.int64)
    train, val = (np.flatnonzero(pc.equal(nodes["split"], name).to_numpy()) for name in ("train", "val"))
    graph = load_graph(sorted((tables / "edges").glob("*.parquet")), ids, formats)
    return Data(
        graph, load_features(node_files), torch.tensor(labels), torch.tensor(train).int(), torch.tensor(val).int()
    )


def row_offsets(files: list[Path]) -> list[int]:
    return [0, *itertools.accumulate(pq.read_metadata(file).num_rows for file in files)]


def load_graph(files: list[Path], ids: pa.Array, formats: list[str]) -> Any:
    offsets = row_offsets(files)
    ends = {column: np.empty(offsets[-1], np.int32) for column in ("src", "dst")}

    def read(file: Path, start: int) -> None:
        for batch in pq.ParquetFile(file).iter_batches(1 << 21, columns=list(ends), use_threads=False):
            for column, numbers in ends.items():
                numbers[start : start + len(batch)] = pc.index_in(batch[column], value_set=ids).to_numpy()
            start += len(batch)

    with ThreadPoolExecutor(cores()) as pool:
        list(pool.map(read, files, offsets))
    pa.default_memory_pool().release_unused()
    graph = dgl.graph((torch.from_numpy(ends["src"]), torch.from_numpy(ends["dst"])), num_nodes=len(ids))
    graph = graph.formats(formats)
    graph.create_formats_()
    return graph


def load_features(files: list[Path]) -> Tensor:
    offsets = row_offsets(files)
    width = len(next(pq.ParquetFile(files[0]).iter_batches(1, columns=["features"]))[0][0])
    features = np.empty((offsets[-1], width), np.float32)

    def read(file: Path, start: int) -> None:
        for batch in pq.ParquetFile(file).iter_batches(4096, columns=["features"], use_threads=False):
            features[start : start + len(batch)] = batch[0].flatten().to_numpy().reshape(-1, width)
            start += len(batch)

    with ThreadPoolExecutor(cores()) as pool:
        list(pool.map(read, files, offsets))
    pa.default_memory_pool().release_unused()
    return torch.from_numpy(features)


class Sage(nn.Module):
    def __init__(self, features: int, classes: int, aggregator: str, aggregate_first: bool) -> None:
        super().__init__()
        from dgl.nn import SAGEConv  # only after import_dgl()

        self.layers = nn.ModuleList([SAGEConv(features, WIDTH, aggregator), SAGEConv(WIDTH, WIDTH, aggregator)])
        self.head = nn.Linear(WIDTH, classes)
        self.aggregate_first = aggregate_first

    def layer(self, depth: int, graph: Any, h: Tensor) -> Tensor:
        conv: Any = self.layers[depth]
        if self.aggregate_first and graph.is_block:
            mean = dgl.ops.copy_u_mean(graph, h)
            with torch.autocast("cpu", enabled=HAS_BFLOAT16):
                h = (conv.fc_self(h[: graph.num_dst_nodes()]) + conv.fc_neigh(mean)).float()
        else:
            h = conv(graph, h)
        return F.normalize(h if depth == len(self.layers) - 1 else F.relu(h))

    def forward(self, blocks: list[Any], h: Tensor) -> Tensor:
        for depth, block in enumerate(blocks):
            h = self.layer(depth, block, h)
        return h


def neighbor_sampler(fanouts: list[int]) -> Any:
    # With 32-bit ids, DGL 2.1's fused sampler makes blocks whose edges point past their nodes, and the process crashes.
    # Unfused, they sample as fast as 64-bit ids do fused, and the graph takes half the memory.
    return dgl.dataloading.NeighborSampler(fanouts, fused=False)


def supervised_losses(model: Sage, data: Data) -> Iterator[Tensor]:
    sampler = neighbor_sampler(FANOUTS)
    loader = dgl.dataloading.DataLoader(data.graph, data.train, sampler, batch_size=BATCH_SIZE, shuffle=True)
    while True:
        for inputs, seeds, blocks in loader:
            yield F.cross_entropy(model.head(model(blocks, data.features.index_select(0, inputs))), data.labels[seeds])


def unsupervised_losses(model: Sage, data: Data) -> Iterator[Tensor]:
    """Each seed must pick the end of its own random walk from the ends of the whole batch's."""
    sampler = neighbor_sampler(FANOUTS)
    while True:
        for seeds in torch.randperm(data.graph.num_nodes(), dtype=torch.int32).split(BATCH_SIZE):
            ends = dgl.sampling.random_walk(data.graph, seeds, length=WALK_LENGTH)[0][:, -1]
            nodes, positions = torch.cat([seeds, ends.where(ends >= 0, seeds)]).unique(return_inverse=True)
            inputs, _, blocks = sampler.sample_blocks(data.graph, nodes)
            anchors, positives = model(blocks, data.features.index_select(0, inputs))[positions].chunk(2)
            yield F.cross_entropy(anchors @ positives.T / TEMPERATURE, torch.arange(len(seeds)))


def time_steps(model: Sage, losses: Iterator[Tensor], warmup: int, steps: int) -> dict[str, float]:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    clock, values = [time.perf_counter()], []
    for loss in itertools.islice(losses, warmup + steps):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        values.append(loss.item())
        clock.append(time.perf_counter())
    return {"step_seconds": (clock[-1] - clock[warmup]) / steps, "first_loss": values[0], "last_loss": values[-1]}


def train_epochs(model: Sage, data: Data, epochs: int, started: float) -> dict[str, Any]:
    """Returns each epoch's validation score, with the seconds since `started`, and what validation took in all."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    losses, scores, validation_seconds = supervised_losses(model, data), [], 0.0
    for _ in range(epochs):
        for loss in itertools.islice(losses, math.ceil(len(data.train) / BATCH_SIZE)):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        trained = time.perf_counter()
        score = validation_score(model, data)
        validation_seconds += time.perf_counter() - trained
        scores.append((time.perf_counter() - started, score))
    return {"scores_over_time": scores, "validation_seconds": validation_seconds}


@torch.no_grad()
def validation_score(model: Sage, data: Data) -> float:
    loader = dgl.dataloading.DataLoader(data.graph, data.val, neighbor_sampler(FANOUTS), batch_size=BATCH_SIZE)
    right = 0
    for inputs, seeds, blocks in loader:
        logits = model.head(model(blocks, data.features.index_select(0, inputs)))
        right += int((logits.argmax(1) == data.labels[seeds]).sum())
    return right / len(data.val)


@torch.no_grad()
def embed_through_loader(model: Sage, data: Data) -> Tensor:
    nodes = data.graph.nodes()
    sampler = neighbor_sampler([-1])
    loader = dgl.dataloading.DataLoader(data.graph, nodes, sampler, batch_size=INFERENCE_BATCH_SIZE)
    h = data.features
    for depth in range(len(model.layers)):
        out = torch.empty(len(nodes), WIDTH)
        for inputs, seeds, (block,) in loader:
            out[seeds] = model.layer(depth, block, h.index_select(0, inputs))
        h = out
    return h


@torch.no_grad()
def embed_at_once(model: Sage, data: Data) -> Tensor:
    return model([data.graph] * len(model.layers), data.features)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", type=Path)
    parser.add_argument("peer", choices=["stock", "tuned"])
    parser.add_argument("--steps", type=int, default=60, help="training steps to time; 0 for none")
    parser.add_argument("--epochs", type=int, default=0, help="train for whole epochs instead, with validation")
    parser.add_argument("--warmup", type=int, default=3, help="steps before the clock starts")
    parser.add_argument("--undirected", action="store_true", help="the table has each edge in one direction")
    parser.add_argument("--no-inference", action="store_true")
    parser.add_argument("--aggregator", choices=["mean", "gcn", "pool", "lstm"], default="mean", help="steps only")
    parser.add_argument("--unsupervised", action="store_true", help="steps only")
    args = parser.parse_args()
    if min(args.steps, args.warmup) < 0:
        parser.error("--steps and --warmup cannot be negative")
    if args.aggregator != "mean" or args.unsupervised:
        if args.peer == "tuned":
            parser.error("only the stock peer takes --aggregator and --unsupervised")
        args.no_inference = True
    return args


def main() -> None:
    args = parse_arguments()
    torch.set_num_threads(cores())
    dgl.utils.set_num_threads(cores())
    torch.manual_seed(0)
    dgl.seed(0)

    started = time.perf_counter()
    data = load(args.tables, ["csc", "csr"] if args.unsupervised else ["csc"])  # walks follow out-edges
    if args.undirected:
        both = dgl.to_bidirected(data.graph.formats(["coo", "csr", "csc"]).long())
        data = data._replace(graph=both.int().formats("csc"))
    result = {"peer": args.peer, "dgl": dgl.__version__, "load_seconds": time.perf_counter() - started}
    result |= {"nodes": data.graph.num_nodes(), "edges": data.graph.num_edges()}

    scale, mean = torch.std_mean(data.features, dim=0)
    data.features.sub_(mean).div_(scale.where(scale > 0, 1))
    model = Sage(data.features.shape[1], int(data.labels.max()) + 1, args.aggregator, args.peer == "tuned")
    if args.epochs:
        result |= train_epochs(model, data, args.epochs, started)
    elif args.steps:
        losses = unsupervised_losses if args.unsupervised else supervised_losses
        start = time.perf_counter()
        result |= time_steps(model, losses(model, data), args.warmup, args.steps)
        result["training_seconds"] = time.perf_counter() - start
    if not args.no_inference:
        start = time.perf_counter()
        (embed_at_once if args.peer == "tuned" else embed_through_loader)(model.eval(), data)
        result["inference_seconds"] = time.perf_counter() - start
    print(json.dumps(result | {"main_seconds": time.perf_counter() - started}))


if __name__ == "__main__":
    main()
