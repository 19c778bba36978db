"""python -m benchmarks.catalogue [--items 1000000]

The time and memory of recommending from a large generated catalogue, in which one customer has a third of all items and
one item has every customer. The peer is the same command without --model, which ranks by the cosine alone.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measure import machine, measure
from benchmarks.tables import table

CUSTOMERS = 4000
TASTES = 100


def write_orders(path: Path, items: int) -> None:
    """Every item has an order, and each customer as many more from the best-sellers of one taste."""
    random = np.random.default_rng(0)
    regulars = random.integers(CUSTOMERS, size=items)
    best_sellers = regulars % TASTES + TASTES * (items // TASTES * random.random(items) ** 4).astype(int)
    src = [np.arange(items) % CUSTOMERS, regulars, np.zeros(items // 3, int), np.arange(CUSTOMERS)]
    dst = [np.arange(items), best_sellers, np.arange(items // 3), np.zeros(CUSTOMERS, int)]
    pq.write_table(pa.table({"src": np.concatenate(src), "dst": np.concatenate(dst)}), path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--items", type=int, default=1_000_000)
    items = parser.parse_args().items
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        write_orders(work / "orders.parquet", items)
        search = f"recommend --graph {work}/out/graph --embeddings {work}/out/embeddings"
        commands = {
            "run": f"run --edges {work}/orders.parquet --src-type user --dst-type item --out {work}/out "
            "--epochs 1 --max-steps 10 --memory-gb 4",
            "recommend --model": f"{search} --model {work}/out/model --out {work}/ranked",
            "recommend": f"{search} --out {work}/nearest",
        }
        rows = []
        for number, (title, words) in enumerate(commands.items()):
            flags = ["--cache-dir", work / f"cache-{number}", "--json"]
            found = measure([sys.executable, "-m", "sagepipe", *words.split(), *flags], cap_bytes=4 << 30)
            rows.append([title, f"{found.seconds:.0f}", f"{found.peak_gib:.1f}"])
    print(machine())
    print(table(["", "seconds", "peak GiB, of 4"], rows))


if __name__ == "__main__":
    main()
