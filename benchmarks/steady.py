"""python -m benchmarks.steady TABLES [--aggregator NAME]

Resident memory over 300 epochs on a small graph, which should stay flat.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import psutil

import sagepipe

EPOCHS, SETTLED = 300, 30


class MemoryLog(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.after_epochs: list[int] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage().startswith("Epoch "):
            self.after_epochs.append(psutil.Process().memory_info().rss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--aggregator", default="mean")
    args = parser.parse_args()
    log = logging.getLogger("sagepipe")
    log.addHandler(watch := MemoryLog())
    log.setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as work:
        nodes, edges, out = args.tables / "nodes", args.tables / "edges", f"{work}/out"
        sagepipe.run(nodes=nodes, edges=edges, out=out, cache_dir=work, epochs=EPOCHS, aggregator=args.aggregator)
    early, late = max(watch.after_epochs[:SETTLED]), max(watch.after_epochs)
    print(f"Peak: {early / 2**20:.0f} MiB by epoch {SETTLED}, and {late / early:.2f} times that by epoch {EPOCHS}.")


if __name__ == "__main__":
    main()
