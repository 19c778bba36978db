"""What the CPU benchmarks have in common: running whole commands in turns, and the rows of ratios that they yield."""

import collections
import dataclasses
import os
import shutil
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.measure import Measurement, measure

SETTINGS = ("--batch-size", 512, "--fanouts", "25,10", "--dim", 256)


@dataclasses.dataclass(frozen=True)
class Row:
    """Our figure beside another, in the same unit. Less is better, so a ratio above 1 is in our favour."""

    what: str
    unit: str
    ours: float
    against: str
    theirs: float
    target: float | None

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    @property
    def met(self) -> bool:
        return self.target is None or self.ratio >= self.target


class Bench:
    """Starts the processes and keeps what each measured."""

    def __init__(self, tables: Path, work: Path, rounds: int = 1) -> None:
        self.tables, self.work, self.rounds = tables, work, rounds
        self.graph = work / "graph"
        self.runs: dict[str, list[Measurement]] = collections.defaultdict(list)

    def run(self, name: str, module: str, *arguments: object, cap: int | None = None) -> Measurement:
        name += f", under {cap / 2**30:.2f} GiB" if cap else ""
        print(f"{name}: ", end="", file=sys.stderr, flush=True)
        os.sync()  # or this run would pay for writing the last one's files
        self.runs[name].append(run := measure([sys.executable, "-m", module, *arguments], cap))
        print(f"{run.seconds:.1f} s, {run.peak_gib:.2f} GiB", file=sys.stderr)
        return run

    def in_turns(self, *sides: Callable[[], dict[str, float]]) -> dict[str, float]:
        """Runs the sides one after another, round after round, and returns the median of each figure that they give."""
        figures = collections.defaultdict(list)
        for side in sides * self.rounds:
            for name, value in side().items():
                figures[name].append(value)
        return {name: statistics.median(values) for name, values in figures.items()}

    def peer(self, name: str, *arguments: object) -> Measurement:
        run = self.run(name, "benchmarks.tuned", "benchmarks.dgl_peer", self.tables, *arguments)
        ours, theirs = self.runs["partition"][0].output["edges"], run.output["edges"]
        if ours != theirs:
            sys.exit(f"sagepipe has {ours:,} edges and DGL {theirs:,}: give each edge once in each direction.")
        return run

    def partition(self, name: str, edges: Path, out: Path, cap: int | None = None) -> Measurement:
        paths = ("--nodes", self.tables / "nodes", "--edges", edges, "--out", out)
        return self.run(name, "sagepipe", "partition", *paths, "--workers", 1, "--overwrite", "--json", cap=cap)

    def train(self, model: str, *flags: object, cold: bool = False, cap: int | None = None) -> Measurement:
        return self._on_graph("train", model, "--out", self.work / model, *SETTINGS, *flags, cold=cold, cap=cap)

    def embed(self, model: str, *flags: object, cold: bool = False, cap: int | None = None) -> Measurement:
        """Training ends with exact inference, so unless `cold` it has left the cache warm for this."""
        paths = "--model", self.work / model, "--out", self.work / "embeddings"
        return self._on_graph("embed", model, *paths, *flags, cold=cold, cap=cap)

    def _on_graph(self, command: str, model: str, *flags: object, cold: bool, cap: int | None) -> Measurement:
        """Only with a `cold` cache do the cached arrays count toward a run's memory."""
        if cold:
            shutil.rmtree(self.work / "cache", ignore_errors=True)
        flags += ("--graph", self.graph, "--workers", 1, "--device", "cpu", "--cache-dir", self.work / "cache")
        flags += ("--memory-gb", cap / 1e9) if cap else ()
        name = f"{command} {model}" + ", cold" * cold
        return self.run(name, "sagepipe", command, *flags, "--overwrite", "--json", cap=cap)


def shards(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.parquet"))


def link_shards(files: list[Path], out: Path) -> None:
    out.mkdir(parents=True)
    for file in files:
        try:
            os.link(file, out / file.name)
        except OSError:  # another file system
            shutil.copyfile(file, out / file.name)
