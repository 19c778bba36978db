"""python -m benchmarks.steady TABLES [--aggregator NAME]

Resident memory over 300 epochs on a small graph, which should stay flat.
"""

import argparse
import tempfile
from pathlib import Path

import psutil

import sagepipe
from partitioning.io.events import listening
from pipeline.training.events import EpochEnded

EPOCHS = 300
SETTLED = 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--aggregator", default="mean")
    args = parser.parse_args()
    after_epochs = []

    def measure(_event: EpochEnded) -> None:
        after_epochs.append(psutil.Process().memory_info().rss)

    tables = {"nodes": args.tables / "nodes", "edges": args.tables / "edges"}
    with tempfile.TemporaryDirectory() as work, listening(EpochEnded, measure):
        sagepipe.run(**tables, out=f"{work}/out", cache_dir=work, epochs=EPOCHS, aggregator=args.aggregator)
    early = max(after_epochs[:SETTLED])
    late = max(after_epochs)
    print(f"Peak: {early / 2**20:.0f} MiB by epoch {SETTLED}, and {late / early:.2f} times that by epoch {EPOCHS}.")


if __name__ == "__main__":
    main()
