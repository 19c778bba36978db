"""Graphs to test on, and ways to run the product and read what it wrote."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from partitioning.formats.graph import Graph
from partitioning.io.storage import Folder

ROOT = Path(__file__).resolve().parents[1]


def write_tables(folder, nodes, edges, shards=1):
    """Writes two dicts of columns as folders of Parquet files. A matrix becomes a column of lists."""
    urls = {}
    for name, columns in {"nodes": nodes, "edges": edges}.items():
        table = pa.table({key: list(v) if getattr(v, "ndim", 1) == 2 else v for key, v in columns.items()})
        place = Path(folder, name)
        place.mkdir(parents=True, exist_ok=True)
        for shard in range(shards):
            start, stop = (len(table) * at // shards for at in (shard, shard + 1))
            pq.write_table(table.slice(start, stop - start), place / f"part-{shard}.parquet")
        urls[name] = str(place)
    return urls


def communities(nodes=600, edges=3000, features=12, classes=3, seed=0):
    """Columns as NumPy arrays. A node's features hint at its class, and most of its neighbours share that class.

    Ids are 0 to nodes - 1, in order, and the split is 60/20/20. The edges include a few repeats and self-loops.
    """
    rng = np.random.default_rng(seed)
    ids = np.arange(nodes)
    label = ids % classes
    x = 0.7 * rng.standard_normal((classes, features))[label] + rng.standard_normal((nodes, features))
    split = np.array(["train", "train", "train", "val", "test"])[rng.permutation(nodes) % 5]
    src, dst = rng.integers(nodes, size=(2, edges))
    alike = dst - label[dst] + label[src]
    dst = np.where((rng.random(edges) < 0.8) & (alike < nodes), alike, dst)
    return {"id": ids, "features": x.astype(np.float32), "label": label, "split": split}, {"src": src, "dst": dst}


def read_embeddings(path):
    """The ids in order, and their vectors."""
    table = pq.read_table(path, columns=["id", "embedding"]).sort_by("id")
    vectors = table["embedding"].combine_chunks()
    return table["id"].to_pylist(), vectors.flatten().to_numpy().reshape(len(table), vectors.type.list_size)


def shared(name):
    """The tables of a real graph, which is kept beside the checkout."""
    folder = ROOT.parent / "shared" / "data" / name
    if not folder.is_dir():
        pytest.skip(f"the real graph ../shared/data/{name} is absent")
    return {"nodes": str(folder / "nodes"), "edges": str(folder / "edges")}


def cli(*args, cwd=None, env=None):
    """Runs the command in a process of its own. `env` is added to this process's environment."""
    return subprocess.run(
        [sys.executable, "-m", "sagepipe", *map(str, args)],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in (env or {}).items()},
        capture_output=True,
        text=True,
    )


def stored(graph):
    """A graph's content in the user's ids: each column as a list in id order, and the sorted (src, dst) pairs."""
    opened = Graph.open(Folder(graph))
    table = pa.concat_tables(opened.nodes.read(shard) for shard in opened.nodes.shards)
    ids, order = table["id"].to_pylist(), pc.sort_indices(table["id"]).to_numpy()
    columns = {name: table[name].take(order).to_pylist() for name in {"id", "label", "split"} & set(table.column_names)}
    edges = [
        pair
        for s in opened.nodes.shards
        for part in opened.edges.read(s)
        for pair in zip(part.src, part.dst, strict=True)
    ]
    features = opened.nodes.take_features(np.arange(opened.nodes.num_nodes))[order].tolist()
    return columns | {"features": features, "edges": sorted((ids[src], ids[dst]) for src, dst in edges)}
