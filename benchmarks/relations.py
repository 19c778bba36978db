"""python -m benchmarks.relations [--rounds N]

The same 100,000 timed events as one relation and as 30. A fanout holds for each relation, so with 30 a seed
also reads more of the events.
"""

import argparse
import functools
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from benchmarks.bench import Bench
from benchmarks.tables import table

EVENTS = 100_000
USERS = 5_000
ITEMS = 1_000
DAYS = 100
START = np.datetime64("2025-01-01", "s")
DAY = 86_400


def write_tables(folder: Path, relations: int) -> None:
    """Writes a schema whose events are dealt out to the relations, and random targets for four days."""
    random = np.random.default_rng(0)
    events = pa.table(
        {
            "src": random.integers(USERS, size=EVENTS),
            "dst": random.integers(ITEMS, size=EVENTS),
            "time": START + random.integers(DAYS * DAY, size=EVENTS),
        }
    )
    edges = {}
    for relation in range(relations):
        name = f"event{relation}"
        pq.write_table(events.take(np.arange(relation, EVENTS, relations)), folder / f"{name}.parquet")
        edges[name] = {"path": f"{name}.parquet", "src-type": "user", "dst-type": "item", "time-column": "time"}
    (folder / "schema.yaml").write_text(yaml.safe_dump({"edges": edges}))
    times = START + DAY * np.array([60, 70, 80, 90])
    targets = {
        "id": np.tile(np.arange(USERS), len(times)),
        "time": np.repeat(times, USERS),
        "label": random.random(USERS * len(times)) < 0.3,
    }
    pq.write_table(pa.table(targets), folder / "targets.parquet")


def run_once(bench: Bench, relations: int) -> dict[str, float]:
    """Partitions, trains for three epochs and embeds, as one command."""
    folder = bench.work / str(relations)
    inputs = ["--schema", folder / "schema.yaml", "--targets", folder / "targets.parquet", "--target-type", "user"]
    flags = ["--horizon", 0, "--epochs", 3, "--workers", 1, "--device", "cpu", "--cache-dir", folder / "cache"]
    output = ["--out", folder / "out", "--overwrite", "--json"]
    run = bench.run(f"{relations} relations", "sagepipe", "run", *inputs, *flags, *output)
    return {f"seconds {relations}": run.seconds, f"memory {relations}": run.peak_gib}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        bench = Bench(work, work, arguments.rounds)
        for relations in (1, 30):
            (work / str(relations)).mkdir()
            write_tables(work / str(relations), relations)
        figures = bench.in_turns(functools.partial(run_once, bench, 1), functools.partial(run_once, bench, 30))
    rows = []
    for what, unit in (("seconds", "s"), ("memory", "GiB")):
        one = figures[f"{what} 1"]
        many = figures[f"{what} 30"]
        rows.append([what, f"{one:.3g} {unit}", f"{many:.3g} {unit}", f"{many / one:.2f}"])
    print(table(["", "1 relation", "30 relations", "ratio"], rows))


if __name__ == "__main__":
    main()
