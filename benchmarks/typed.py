"""python -m benchmarks.typed [--rounds N]

A supervised training step on a generated typed graph of a million nodes, beside stock DGL's: `NeighborSampler`,
`DataLoader`, `HeteroGraphConv` over `SAGEConv`, and a sparse `nn.Embedding` for the type without features.
The sampler is not fused, since on several threads that ends in a segmentation fault on this graph (DGL 2.1).
"""

import argparse
import itertools
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
import yaml
from torch import nn

from benchmarks.bench import Bench
from benchmarks.tables import table
from partitioning.formats.embeddings import as_lists, as_rows
from pipeline.sampling.dgl_import import import_dgl

NODES = {"user": (600_000, 64), "item": (350_000, 128), "shop": (50_000, 0)}  # how many, and their features
EDGES = {
    ("user", "bought", "item"): 12_000_000,
    ("user", "follows", "user"): 4_000_000,
    ("shop", "sells", "item"): 1_000_000,
}
LABELLED, CLASSES, WIDTH, STEPS, TARGET = "user", 10, 256, 30, 3


def write_tables(folder: Path) -> None:
    """Ids count from 0, and degrees are log-normal. The labels are random, and few nodes are scored."""
    random, schema = np.random.default_rng(0), dict[str, Any](nodes={}, edges={})
    for name, (count, width) in NODES.items():
        columns: dict[str, Any] = {"id": np.arange(count)}
        if width:
            columns["features"] = as_lists(random.standard_normal((count, width), np.float32))
        if name == LABELLED:
            columns |= {
                "label": random.integers(CLASSES, size=count),
                "split": np.where(columns["id"] < 64, "val", "train"),
            }
        pq.write_table(pa.table(columns), folder / f"{name}.parquet")
        schema["nodes"][name] = {"path": f"{name}.parquet"}
    for (src, relation, dst), count in EDGES.items():
        weights = [random.lognormal(size=NODES[name][0]) for name in (src, dst)]
        left, right = (random.choice(len(each), count, p=each / each.sum()) for each in weights)
        pairs = np.unique((left << 32 | right)[(left != right) | (src != dst)])
        pq.write_table(pa.table({"src": pairs >> 32, "dst": pairs & (2**32 - 1)}), folder / f"{relation}.parquet")
        schema["edges"][relation] = {
            "path": f"{relation}.parquet",
            "src-type": src,
            "dst-type": dst,
            "both-directions": src == dst,
        }
    (folder / "schema.yaml").write_text(yaml.safe_dump(schema))


def stock_dgl_step(folder: Path) -> float:
    """Returns the mean seconds of a step, after a few."""
    dgl, edges = import_dgl(), dict[Any, Any]()
    for src, relation, dst in EDGES:
        left, right = (
            torch.tensor(end.to_numpy()).int() for end in pq.read_table(folder / f"{relation}.parquet").columns
        )
        edges |= {(src, relation, dst): (left, right), (dst, f"rev_{relation}", src): (right, left)}
    graph = dgl.heterograph(edges, {name: count for name, (count, _) in NODES.items()}).formats("csc")
    tables = {name: pq.read_table(folder / f"{name}.parquet") for name in NODES}
    features = {name: torch.tensor(as_rows(tables[name]["features"])) for name, (_, width) in NODES.items() if width}
    ids = nn.ModuleDict(
        {name: nn.Embedding(count, WIDTH, sparse=True) for name, (count, width) in NODES.items() if not width}
    )
    layers = nn.ModuleList(
        dgl.nn.HeteroGraphConv({each[1]: dgl.nn.SAGEConv((of[each[0]], of[each[2]]), WIDTH, "mean") for each in edges})
        for of in ({name: width or WIDTH for name, (_, width) in NODES.items()}, dict.fromkeys(NODES, WIDTH))
    )
    head, labels = nn.Linear(WIDTH, CLASSES), torch.tensor(tables[LABELLED]["label"].to_numpy())
    optimizers = [
        torch.optim.Adam([*layers.parameters(), *head.parameters()], 0.01),
        torch.optim.Adagrad(ids.parameters(), 0.03),
    ]
    seeds, sampler = {LABELLED: torch.arange(len(labels)).int()}, dgl.dataloading.NeighborSampler([25, 10], fused=False)
    loader, clock = dgl.dataloading.DataLoader(graph, seeds, sampler, batch_size=512, shuffle=True), []
    for inputs, outputs, blocks in itertools.islice(loader, 5 + STEPS):
        h = {name: ids[name](nodes.long()) if name in ids else features[name][nodes] for name, nodes in inputs.items()}
        for layer, block in zip(layers, blocks, strict=True):
            h = {
                name: F.normalize(rows if block is blocks[-1] else rows.relu())
                for name, rows in layer(block, h).items()
            }
        F.cross_entropy(head(h[LABELLED]), labels[outputs[LABELLED]]).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        clock.append(time.perf_counter())
    return (clock[-1] - clock[-1 - STEPS]) / STEPS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--peer", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peer:
        print(json.dumps({"step": stock_dgl_step(arguments.peer)}))
        return 0
    with tempfile.TemporaryDirectory() as folder:
        write_tables(work := Path(folder))
        bench = Bench(work, work, arguments.rounds)
        bench.run(
            "partition", "sagepipe", "partition", "--schema", work / "schema.yaml", "--out", bench.graph, "--json"
        )

        def ours(sampler: str) -> dict[str, float]:
            flags = "--epochs", 2, "--max-steps", STEPS, "--no-report", "--sampler", sampler
            return {f"sagepipe, --sampler {sampler}": bench.train("model", *flags).output["epoch_seconds"][1] / STEPS}

        def peer() -> dict[str, float]:
            return {
                "stock DGL": bench.run("stock DGL", "benchmarks.tuned", "benchmarks.typed", "--peer", work).output[
                    "step"
                ]
            }

        steps = bench.in_turns(lambda: ours("auto"), lambda: ours("keyed"), peer)
    rows = [
        [name, f"{1000 * seconds:.0f} ms", f"{steps['stock DGL'] / seconds:.2f}"] for name, seconds in steps.items()
    ]
    print(table(["", "a step", f"times as fast, with a target of {TARGET}"], rows))
    return int(steps["stock DGL"] / steps["sagepipe, --sampler auto"] < TARGET)


if __name__ == "__main__":
    sys.exit(main())
