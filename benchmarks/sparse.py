"""The section `sparse` of `benchmarks.speed`: a step on a bag of words, against one on dense features as wide."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.bench import Bench, Row

NODES, EDGES, VOCABULARY, WORDS_PER_NODE = 22_470, 171_000, 4_714, 14  # as the facebook graph has
STEPS, SPARSE_TARGET = 20, 5.0


def write_tables(folder: Path, dense: bool) -> None:
    random = np.random.default_rng(0)
    features = random.random((NODES, VOCABULARY), np.float32) if dense else np.zeros((NODES, VOCABULARY), np.float32)
    np.put_along_axis(features, random.integers(VOCABULARY, size=(NODES, WORDS_PER_NODE)), 1, axis=1)
    rows = pa.FixedSizeListArray.from_arrays(features.ravel(), VOCABULARY)
    src, dst = random.integers(NODES, size=(2, EDGES))
    folder.mkdir()
    nodes = pa.table({"id": np.arange(NODES), "features": rows, "label": random.integers(4, size=NODES)})
    pq.write_table(nodes, folder / "nodes.parquet", row_group_size=2048)
    pq.write_table(pa.table({"src": src, "dst": dst}), folder / "edges.parquet")


def sparse_step(bench: Bench) -> list[Row]:
    def side(name: str) -> Callable[[], dict[str, float]]:
        write_tables(work := bench.work / name, dense=name == "dense")
        tables = "--nodes", work / "nodes.parquet", "--edges", work / "edges.parquet"
        bench.run(f"partition, {name}", "sagepipe", "partition", *tables, "--out", work / "graph", "--json")
        flags = ("--graph", work / "graph", "--out", work / "model", "--cache-dir", work / "cache", "--device", "cpu")
        how_long = "--epochs", 2, "--max-steps", STEPS, "--no-report"

        def milliseconds() -> dict[str, float]:
            trained = bench.run(f"train, {name}", "sagepipe", "train", *flags, *how_long, "--overwrite", "--json")
            return {name: 1000 * trained.output["epoch_seconds"][-1] / STEPS}

        return milliseconds

    step = bench.in_turns(side("sparse"), side("dense"))
    what = f"a step on {VOCABULARY:,} sparse columns"
    return [Row(what, "ms", step["sparse"], "itself on dense ones", step["dense"], SPARSE_TARGET)]
