"""python -m benchmarks.forecasts DATA [--tasks churn,otc] [--seeds 0,1,2]

Times a whole `sagepipe run` with default settings on each task in DATA, and sets its test scores beside those of the
boosted trees that the same run fits to the same rows and history. It starts with an empty cache.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.measure import timed_command
from benchmarks.tables import table


class Task(NamedTuple):
    flags: str  # in which {data} stands for DATA
    metrics: tuple[str, ...]


_RETAIL = "--schema {data}/retail/schema.yaml --question"
_ERGAST = "--schema {data}/ergast/schema.yaml --question"
_OTC = (
    "--edges {data}/otc/rated.parquet --edge-label-column negative --time-column at --edge-split-column split "
    "--edge-feature-columns rating --predictions"
)
TASKS = {
    "churn": Task(f"{_RETAIL} churn", ("roc_auc",)),
    "spend": Task(f"{_RETAIL} spend", ("r2", "total_ratio")),
    "dnf": Task(f"{_ERGAST} dnf", ("roc_auc",)),
    "top3": Task(f"{_ERGAST} top3", ("roc_auc",)),
    "position": Task(f"{_ERGAST} position", ("mae",)),
    "position-median": Task(f"{_ERGAST} position --metric mae", ("mae",)),
    "otc": Task(_OTC, ("roc_auc", "average_precision")),
}


def run(task: Task, data: Path, seed: int) -> dict[str, Any]:
    """Returns the result of training, with the "seconds" of the whole command."""
    with tempfile.TemporaryDirectory() as work:
        flags = [word.format(data=data) for word in task.flags.split()]
        result, seconds = timed_command(
            "run", *flags, "--seed", seed, "--out", f"{work}/out", "--cache-dir", f"{work}/cache"
        )
    return {**result["train"], "seconds": seconds}


def row(name: str, metric: str, results: list[dict[str, Any]]) -> list[str]:
    test = [result["test"][metric] for result in results]
    val = statistics.mean(result["val"][metric] for result in results)
    trees = statistics.mean(result["baselines"]["trees"][metric] for result in results)
    seconds = [result["seconds"] for result in results]
    return [
        name,
        metric,
        f"{val:.3f}",
        f"{statistics.mean(test):.3f}",
        f"{min(test):.3f} to {max(test):.3f}",
        f"{trees:.3f}",
        f"{min(seconds):.0f} to {max(seconds):.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tasks", default=",".join(TASKS))
    parser.add_argument("--seeds", default="0,1,2")
    args = parser.parse_args()
    rows = []
    for name in args.tasks.split(","):
        results = [run(TASKS[name], args.data.resolve(), int(seed)) for seed in args.seeds.split(",")]
        rows += [row(name, metric, results) for metric in TASKS[name].metrics]
        print(*rows[-len(TASKS[name].metrics) :], sep="\n", file=sys.stderr, flush=True)
    print(table(["task", "metric", "validation", "test", "lowest to highest", "trees, test", "seconds"], rows))


if __name__ == "__main__":
    main()
