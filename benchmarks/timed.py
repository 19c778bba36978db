"""python -m benchmarks.timed step | scores DATA [--seeds 0,1,2]

step: a training step with times, beside one without, on a generated graph where both sample the same number of edges.
scores: default settings on the timed messages in DATA, and on a generated graph that needs edges' amounts.
"""

import argparse
import functools
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import sagepipe
from benchmarks.bench import Bench
from benchmarks.tables import table
from partitioning.formats.embeddings import as_lists

NODES, EDGES, FEATURES, STEPS, MOST_RATIO = 200_000, 5_000_000, 128, 40, 1.5
_DAY, _START = 86_400, 1_735_689_600


def _timestamps(days: np.ndarray) -> pa.Array:
    return pa.array((_START + _DAY * days).astype(np.int64), pa.timestamp("s"))


def write_last_week(folder: Path, accounts: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the flags for the tables, and those for the edges' times and amounts.

    Each account pays about every other day. A row's label is whether its account's payments of the seven days before
    add up to more than those of two in three rows.
    """
    random, days, asked = np.random.default_rng(0), 120, np.arange(20, 120, 5)
    src, when = random.integers(accounts, size=accounts * days // 2), random.uniform(0, days, accounts * days // 2)
    amounts = random.lognormal(3, 1, len(src))
    sums = np.stack([np.bincount(src, amounts * ((each - 7 <= when) & (when < each)), accounts) for each in asked])
    edges = {
        "src": src,
        "dst": random.integers(accounts // 10, size=len(src)),
        "at": _timestamps(when),
        "amount": amounts,
    }
    targets = {"id": np.tile(np.arange(accounts), len(asked)), "time": _timestamps(asked.repeat(accounts))}
    pq.write_table(pa.table(edges), folder / "payments")
    pq.write_table(pa.table(targets | {"label": sums.flatten() > np.quantile(sums, 2 / 3)}), folder / "targets")
    types = {"src_type": "account", "dst_type": "shop", "target_type": "account"}
    return {"edges": folder / "payments", "targets": folder / "targets"} | types, {
        "time_column": "at",
        "edge_feature_columns": "amount",
    }


def step(work: Path, rounds: int) -> int:
    """The mean degree is 50, and the targets come after nearly all edges, so almost every sample is full."""
    random, ids = np.random.default_rng(0), np.arange(NODES)
    labels = {"id": ids, "label": random.integers(10, size=NODES), "split": np.where(ids < 64, "val", "train")}
    pq.write_table(
        pa.table(labels | {"features": as_lists(random.standard_normal((NODES, FEATURES), np.float32))}), work / "nodes"
    )
    times = np.sort(random.uniform(98, 100, NODES))[::-1]  # so that validation comes last
    pq.write_table(pa.table(labels | {"time": _timestamps(times)}), work / "targets")
    edges = dict[str, Any](zip(("src", "dst"), random.integers(NODES, size=(2, EDGES)), strict=True))
    edges |= {"at": _timestamps(random.uniform(0, 100, EDGES)), "more": as_lists(random.standard_normal((EDGES, 4)))}
    pq.write_table(pa.table(edges), work / "edges")
    timed = {"time_column": "at"}
    targets: tuple[Any, ...] = ("--targets", work / "targets", "--static", "nodes", "--dropout", 0)
    targets += ("--no-history",)  # whose defaults would sample fewer edges
    graphs: dict[str, dict[str, Any]] = {
        "plain": {},
        "timed": timed,
        "features": timed | {"edge_feature_columns": "more"},
    }
    for name, flags in graphs.items():
        sagepipe.partition(nodes=work / "nodes", edges=work / "edges", out=work / name, quiet=True, **flags)
    cases: dict[str, tuple[Any, ...]] = {
        "no times, DGL's sampler": ("plain",),
        "no times, keyed": ("plain", "--sampler", "keyed"),
        "times": ("timed", *targets),
        "times, uniform": ("timed", *targets, "--neighbours", "uniform"),
        "times and 4 edge features": ("features", *targets),
    }
    bench = Bench(work, work, rounds)

    def seconds(case: str) -> dict[str, float]:
        bench.graph, flags = work / cases[case][0], cases[case][1:]
        return {
            case: bench.train("model", "--epochs", 2, "--max-steps", STEPS, "--no-report", *flags).output[
                "epoch_seconds"
            ][1]
            / STEPS
        }

    found = bench.in_turns(*(functools.partial(seconds, case) for case in cases))
    untimed = min(value for case, value in found.items() if case.startswith("no"))
    print(
        table(
            ["", "a step", "over the faster without times"],
            [[case, f"{1000 * each:.0f} ms", f"{each / untimed:.2f}"] for case, each in found.items()],
        )
    )
    return int(found["times"] > MOST_RATIO * untimed)


def scores(data: Path, work: Path, seeds: list[int]) -> int:
    generated, with_times = write_last_week(work, 1000)
    generated["horizon"] = 0
    tasks = {
        "uci": ({"schema": data / "uci" / "schema.yaml"}, "average_precision"),
        "last week's amounts": (generated | with_times, "roc_auc"),
        "the same without times and amounts": (generated | {"static": "all"}, "roc_auc"),
    }
    rows = []
    for number, (name, (flags, metric)) in enumerate(tasks.items()):
        flags |= {"cache_dir": work / "cache", "quiet": True, "report": False}
        runs = [sagepipe.run(**flags, seed=seed, out=work / f"{number}-{seed}")["train"] for seed in seeds]
        val = statistics.mean(run["val"][metric] for run in runs)
        test = [run["test"][metric] for run in runs]
        rows.append([name, metric, f"{val:.3f}", f"{statistics.mean(test):.3f}", f"{min(test):.3f} to {max(test):.3f}"])
    print(table(["", "metric", "validation", "test", "lowest to highest"], rows))
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("step").add_argument("--rounds", type=int, default=2)
    (of_scores := parts.add_parser("scores")).add_argument("data", type=Path, metavar="DATA")
    of_scores.add_argument("--seeds", default="0,1,2")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        if arguments.part == "step":
            return step(Path(work), arguments.rounds)
        return scores(arguments.data, Path(work), list(map(int, arguments.seeds.split(","))))


if __name__ == "__main__":
    sys.exit(main())
