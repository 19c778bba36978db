"""python -m benchmarks.nights cost TABLES | week TABLES

cost: a night with a night before it, against `partition` and then `embed` of the same tables, each with a cold cache.
week: seven nights on a labelled graph that gains and loses nodes and edges, with a new model on the fifth.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from sklearn.linear_model import LogisticRegression

import sagepipe
from benchmarks.bench import Bench, link_shards, shards
from benchmarks.measure import machine
from benchmarks.tables import table
from partitioning.formats.embeddings import as_rows


def cost(tables: Path, work: Path) -> str:
    bench = Bench(tables.resolve(), work)
    partition = bench.partition("partition", bench.tables / "edges", bench.graph)
    bench.train("model", "--epochs", 1, "--max-steps", 20)
    common = "--model", work / "model", "--device", "cpu", "--json"
    embed = bench.run(
        "embed", "sagepipe", "embed", "--graph", bench.graph, "--out", work / "out", *common, "--cache-dir", work / "0"
    )
    link_shards(shards(bench.tables / "edges")[1:], work / "fewer")
    nights = []
    for day, edges in enumerate([work / "fewer", bench.tables / "edges", bench.tables / "edges"], 1):
        paths = (
            "--nodes",
            bench.tables / "nodes",
            "--edges",
            edges,
            "--root",
            work / "root",
            "--cache-dir",
            work / f"{day}",
        )
        nights.append(bench.run(f"night {day}", "sagepipe", "nightly", *paths, *common, "--date", f"2026-01-0{day}"))
    seconds, peak = partition.seconds + embed.seconds, max(partition.peak_gib, embed.peak_gib)
    rows = [["`partition` and `embed`", f"{seconds:.1f} s", "1", f"{peak:.2f} GiB"]]
    for name, night in {"a night": nights[1], "a night with nothing changed": nights[2]}.items():
        rows.append([name, f"{night.seconds:.1f} s", f"{night.seconds / seconds:.2f}", f"{night.peak_gib:.2f} GiB"])
    return table(["", "time", "ratio", "peak memory"], rows)


def seven_nights(tables: Path, work: Path) -> Iterator[dict[str, Any]]:
    """Each night's `nodes`, `edges` and `date`. Of the nodes and of the edges, 2% come and 1% go each night."""
    nodes, edges = (pq.read_table(tables / name) for name in ("nodes", "edges"))
    random = np.random.default_rng(0)
    draws = [random.random((2, len(each))) for each in (nodes, edges)]
    for day in range(7):
        here, linked = (
            each.filter((come < 0.88 + 0.02 * day) & (go > 0.01 * day))
            for each, (come, go) in zip((nodes, edges), draws, strict=True)
        )
        linked = linked.filter(pc.and_(*(pc.is_in(linked[end], here["id"]) for end in ("src", "dst"))))
        paths = {name: work / f"{name}-{day}.parquet" for name in ("nodes", "edges")}
        pq.write_table(here, paths["nodes"])
        pq.write_table(linked, paths["edges"])
        yield {**paths, "date": f"2026-01-0{day + 1}"}


def live_a_week(tables: Path, work: Path, continued: bool, **training: Any) -> list[dict[str, Any]]:
    """Each night's result, with `fresh`, the folder of a plain `embed` of it."""
    results: list[dict[str, Any]] = []
    model: str | None = None
    for day, night in enumerate(seven_nights(tables, work)):
        graph = sagepipe.partition(nodes=night["nodes"], edges=night["edges"], out=work / f"graph-{day}", quiet=True)[
            "path"
        ]
        if day in (0, 4):
            start = model if continued else None
            model = sagepipe.train(
                graph=graph, out=work / f"model-{day}", seed=day, init_from=start, quiet=True, **training
            )["path"]
        assert model
        fresh = sagepipe.embed(graph=graph, model=model, out=work / f"fresh-{day}", quiet=True)["path"]
        results.append(sagepipe.nightly(**night, model=model, root=work / "root", quiet=True) | {"fresh": fresh})
    return results


def downstream_scores(tables: Path, first: str, others: list[str]) -> list[float]:
    """The test accuracy, on each of `others`, of a classifier fitted on the embeddings in `first`."""
    nodes = pq.read_table(tables / "nodes", columns=["id", "label", "split"])

    def rows(folder: str, split: str) -> tuple[np.ndarray, np.ndarray]:
        written = pq.read_table(folder, columns=["id", "embedding"])
        known = nodes.take(pc.index_in(written["id"], nodes["id"]))
        chosen: pa.Array = pc.equal(known["split"], split)
        return as_rows(written["embedding"].filter(chosen)), known["label"].filter(chosen).to_numpy()

    classifier = LogisticRegression(max_iter=300).fit(*rows(first, "train"))
    return [classifier.score(*rows(folder, "test")) for folder in others]


def week(tables: Path, work: Path) -> str:
    rows = []
    for name, continued in {"from scratch": False, "with `--init-from`": True}.items():
        (work / str(continued)).mkdir()
        nights = live_a_week(tables, work / str(continued), continued, epochs=3)
        fifth = nights[4]
        scores = downstream_scores(tables, nights[0]["path"], [nights[3]["path"], fifth["path"], fifth["fresh"]])
        cosines = "{cosine_before:.2f} to {cosine_after:.2f}".format(**fifth["alignment"])
        rows.append([name, *(f"{score:.3f}" for score in scores), cosines])
    return table(["retrained", "night 4", "night 5", "night 5, not rotated", "mean cosine with night 4"], rows)


def main() -> None:
    parts = {"cost": cost, "week": week}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("tables", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        print(f"On {machine()}.\n\n{parts[args.part](args.tables, Path(work))}")


if __name__ == "__main__":
    main()
