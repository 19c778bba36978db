"""python -m benchmarks.recommenders scores|cold SCHEMA

scores: a whole `run --recommend 20` with default settings and three seeds, beside the ALS of the package `implicit`.
cold: a tenth of the sources are left out of training, and are then embedded from their training edges alone.
SCHEMA has one relation with a column `split`, in Parquet with the default column names.
"""

import argparse
import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import yaml
from scipy import sparse
from threadpoolctl import threadpool_limits

import sagepipe
from benchmarks.measure import timed_command
from benchmarks.tables import table
from partitioning.formats.embeddings import as_rows
from partitioning.io.machine import cores

K = 20
ALS_FACTORS, ALS_ITERATIONS = 256, 10
ALS_GRID = [{"alpha": alpha, "regularization": strength} for alpha, strength in itertools.product([10, 40], [30, 150])]


class Interactions:
    """The split relation of a schema, with its ids as rows and columns."""

    def __init__(self, schema: Path) -> None:
        self.path = schema.resolve()
        self.schema = yaml.safe_load(schema.read_text())
        for entry in (*self.schema.get("nodes", {}).values(), *self.schema["edges"].values()):
            entry["path"] = str(schema.resolve().parent / entry["path"])
        (self.entry,) = (entry for entry in self.schema["edges"].values() if "edge-split-column" in entry)
        self.rows = pq.read_table(self.entry["path"])
        (self.src_ids, self.src), (self.dst_ids, self.dst) = (
            np.unique(self.rows[end], return_inverse=True) for end in ("src", "dst")
        )
        self.split = self.rows["split"].to_numpy()

    def matrix(self, *splits: str) -> Any:
        rows, shape = np.isin(self.split, splits), (len(self.src_ids), len(self.dst_ids))
        return sparse.csr_matrix((np.ones(rows.sum(), np.float32), (self.src[rows], self.dst[rows])), shape)

    def recall(
        self, scores_of: Callable[[np.ndarray], np.ndarray], split: str, sources: np.ndarray | None = None
    ) -> float:
        """Returns the mean recall@20 of a function from some sources to their scores for all destinations."""
        known, wanted, recalls = self.matrix(*["train", "val"][: 1 + (split == "test")]), self.matrix(split), []
        scored = np.intersect1d(wanted.nonzero()[0], self.src if sources is None else sources)
        for rows in np.array_split(scored, -(-len(scored) // 512)):
            (scores := scores_of(rows))[known[rows].nonzero()] = -np.inf
            best, held_out = torch.from_numpy(scores).topk(K).indices.numpy(), wanted[rows].toarray()
            recalls.append(np.take_along_axis(held_out, best, 1).sum(1) / held_out.sum(1))
        return float(np.concatenate(recalls).mean())

    def partition(self, rows: np.ndarray, out: Path) -> Path:
        """Partitions the schema with only some rows of the relation."""
        self.entry["path"] = f"{out}.parquet"
        pq.write_table(self.rows.filter(pa.array(rows)), self.entry["path"])
        out.with_suffix(".yaml").write_text(yaml.safe_dump(self.schema))
        sagepipe.partition(schema=out.with_suffix(".yaml"), out=out, quiet=True)
        return out


def command(name: str, work: Path, *flags: object) -> tuple[dict[str, Any], float]:
    return timed_command(name, *flags, "--device", "cpu", "--cache-dir", work / "cache")


def fit_als(data: Interactions) -> tuple[float, float, float, dict[str, int]]:
    """Returns the validation and test recall, the seconds and the settings of the best fit on validation."""
    from implicit.cpu.als import AlternatingLeastSquares

    fits = []
    for settings in ALS_GRID:
        with threadpool_limits(1, "blas"):  # as `implicit` asks
            als = AlternatingLeastSquares(
                ALS_FACTORS, iterations=ALS_ITERATIONS, num_threads=cores(), random_state=0, **settings
            )
            matrix, started = data.matrix("train"), time.perf_counter()
            als.fit(matrix, show_progress=False)
            seconds = time.perf_counter() - started
        scores_of = functools.partial(_products, als.user_factors, als.item_factors)
        fits.append((data.recall(scores_of, "val"), scores_of, seconds, settings))
    val, scores_of, seconds, settings = max(fits, key=lambda fit: fit[0])
    return val, data.recall(scores_of, "test"), seconds, settings


def _products(of_src: np.ndarray, of_dst: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return of_src[rows] @ of_dst.T


def scores(data: Interactions, work: Path) -> str:
    results = []
    times = []
    for seed in range(3):
        own = work / str(seed)
        result, seconds = command(
            "run", own, "--schema", data.path, "--out", own / "out", "--recommend", K, "--seed", seed
        )
        results.append(result["train"])
        times.append(seconds)
    val, test, als_seconds, settings = fit_als(data)

    def recall(scores: Iterable[dict[str, float]]) -> str:
        return f"{statistics.mean(of_seed['recall_at_20'] for of_seed in scores):.4f}"

    seconds = statistics.median(times)
    timing = f"{seconds:.0f}, or {seconds / als_seconds:.1f} times ALS's"
    rows = [["sagepipe", *(recall(result[split] for result in results) for split in ("val", "test")), timing]]
    for name in results[0]["baselines"]:
        rows.append([name, "", recall(result["baselines"][name] for result in results), ""])
    rows.append([f"ALS, {settings}", f"{val:.4f}", f"{test:.4f}", f"{als_seconds:.1f}"])
    return table(["", "validation recall@20", "test recall@20", "seconds"], rows)


def cold(data: Interactions, work: Path) -> str:
    left_out = np.random.default_rng(0).permutation(len(data.src_ids))[: len(data.src_ids) // 10]
    early, later = (
        data.partition(~np.isin(data.src, left_out), work / "early"),
        data.partition(data.split == "train", work / "later"),
    )
    command("train", work, "--graph", early, "--out", work / "model", "--no-report")
    command("embed", work, "--graph", later, "--model", work / "model", "--out", work / "embeddings")

    def vectors(end: str, ids: np.ndarray) -> np.ndarray:
        written = pq.read_table(work / "embeddings" / f"type={data.entry[f'{end}-type']}")
        rows = np.zeros((len(ids), written.schema.field("embedding").type.list_size), np.float32)
        rows[np.searchsorted(ids, written["id"])] = as_rows(written["embedding"])
        return rows

    ours, counts = (
        functools.partial(_products, vectors("src", data.src_ids), vectors("dst", data.dst_ids)),
        data.matrix("train").sum(0).A,
    )
    found = {
        "left out of training": data.recall(ours, "test", left_out),
        "the same, by popularity": data.recall(lambda rows: counts.repeat(len(rows), 0), "test", left_out),
        "trained on": data.recall(ours, "test", np.setdiff1d(data.src, left_out)),
    }
    return table(["sources", "test recall@20"], [[name, f"{value:.4f}"] for name, value in found.items()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=(parts := {"scores": scores, "cold": cold}))
    parser.add_argument("schema", type=Path, metavar="SCHEMA")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        print(parts[arguments.part](Interactions(arguments.schema), Path(work)))


if __name__ == "__main__":
    main()
