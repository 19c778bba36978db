"""python -m benchmarks.archives

Peak memory and time of `sagepipe dataset reddit` on an archive of random numbers, in Reddit's layout and at its size.
The tests use the same archive, smaller.
"""

import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from benchmarks.measure import machine, measure

LIMIT_GIB = 4


def write_reddit(path: Path, nodes: int, edges: int, features: int) -> None:
    """In the widest types that the real one could have."""
    random = np.random.default_rng(0)
    with zipfile.ZipFile(path, "w") as archive:
        with archive.open("reddit_data.npz", "w", force_zip64=True) as file:
            rows = np.arange(nodes)
            np.savez(
                file, feature=random.random((nodes, features)), label=rows % 41, node_ids=rows, node_types=rows % 3 + 1
            )
        with archive.open("reddit_graph.npz", "w", force_zip64=True) as file:
            row, col = random.integers(nodes, size=(2, edges))
            np.savez(file, row=row, col=col, data=np.ones(edges), shape=[nodes, nodes], format=b"coo")


def main() -> None:
    with tempfile.TemporaryDirectory() as work:
        archive = Path(work, "reddit.zip")
        write_reddit(archive, 232_965, 114_615_892, 602)
        places = ["--from", archive, "--out", Path(work, "out"), "--cache-dir", work]
        run = measure([sys.executable, "-m", "sagepipe", "dataset", "reddit", *places, "--json"], LIMIT_GIB * 2**30)
    print(f"{run.output['nodes']:,} nodes and {run.output['edges']:,} edge rows on {machine()}:")
    print(f"{run.seconds:.0f} s under a memory cap of {LIMIT_GIB} GiB.")


if __name__ == "__main__":
    main()
