"""python -m benchmarks.in_process TABLES

The time of `model.embed` for five nodes with up to 100 of their neighbours, once warm, beside that of
`embed --only` on a graph that is partitioned already. TABLES is a folder with `nodes` and `edges`.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

import sagepipe
from benchmarks.tables import table

TARGET_MS, ROUNDS = 50, 21


def main(tables: Path) -> int:
    nodes, edges = (pd.read_parquet(tables / name) for name in ("nodes", "edges"))
    new = nodes["id"][:5]
    edges = edges[edges["src"].isin(new) | edges["dst"].isin(new)][:100]
    nodes = nodes[nodes["id"].isin([*new, *edges["src"], *edges["dst"]])]
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out")
        sagepipe.run(nodes=tables / "nodes", edges=tables / "edges", out=out, epochs=1, report=False, quiet=True)
        model, ours, stored = sagepipe.load_model(out / "model"), [], []
        for turn in range(ROUNDS):
            started = time.perf_counter()
            model.embed(nodes, edges)
            ours.append(time.perf_counter() - started)
            only = sagepipe.embed(graph=out / "graph", model=out / "model", out=out / str(turn), only=new, quiet=True)
            stored.append(only["seconds"])
    medians = [1000 * statistics.median(each) for each in (ours, stored)]
    print(table(["nodes", "model.embed", "embed --only"], [[str(len(nodes)), *(f"{each:.0f} ms" for each in medians)]]))
    return int(medians[0] > TARGET_MS)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
