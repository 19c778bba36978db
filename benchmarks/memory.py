"""The section `memory` of `benchmarks.speed`: peaks against DGL's, and whether jobs keep their speed under a cap."""

import functools
import math
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.bench import Bench, Row, link_shards, shards
from benchmarks.measure import Measurement

MEMORY_TARGET = 2.0  # a job should keep its speed with this many times less memory than the leaner peer needs
KEPT_SPEED = 0.8
PARTITION_CAP_GIB = 0.75


def under_caps(bench: Bench) -> list[Row]:
    peers = {name: bench.peer(f"{name} DGL", name, "--steps", 10) for name in ("stock", "tuned")}
    leanest = min(peers, key=lambda name: peers[name].peak_bytes)
    against, cap = f"{leanest} DGL, the leaner peer", int(peers[leanest].peak_bytes / MEMORY_TARGET)
    jobs: dict[str, Callable[..., Measurement]] = {
        "partition": functools.partial(bench.partition, "partition", bench.tables / "edges", bench.work / "again"),
        "train": functools.partial(bench.train, "trained", "--epochs", 2, cold=True),
        "embed": functools.partial(bench.embed, "trained", cold=True),
    }
    rows = []
    for job, run in jobs.items():
        free, capped = run(), f"`{job}`, whole command, under {cap / 2**30:.2f} GiB"
        rows.append(Row(f"`{job}`, peak memory", "GiB", free.peak_gib, against, peers[leanest].peak_gib, 1))
        rows.append(Row(capped, "s", run(cap=cap).seconds, "itself with no cap", free.seconds, KEPT_SPEED))
    return rows + partition_growth(bench)


def partition_growth(bench: Bench) -> list[Row]:
    """Whether `partition` keeps its speed under one small cap: with fewer edges, all, and as many around one hub."""
    files, scratch, rows = shards(bench.tables / "edges"), bench.work / "growth", []
    for name, write in {
        "a quarter of the edges": functools.partial(link_shards, files[: math.ceil(len(files) / 4)]),
        "all edges": functools.partial(link_shards, files),
        "one node in half of the rows": functools.partial(write_hub_shards, files),
    }.items():
        write(scratch / "edges")
        free, capped = (
            bench.partition(f"partition, {name}", scratch / "edges", scratch / f"graph-{cap}", cap).seconds
            for cap in (None, int(PARTITION_CAP_GIB * 2**30))
        )
        what = f"`partition` under {PARTITION_CAP_GIB} GiB, {name}"
        rows.append(Row(what, "s", capped, "itself with no cap", free, KEPT_SPEED))
        shutil.rmtree(scratch)
    return rows


def write_hub_shards(files: list[Path], out: Path) -> None:
    """Point every other row at one node. Most of those rows then repeat, but all must be shuffled to find that out."""
    out.mkdir(parents=True)
    hub = next(pq.ParquetFile(files[0]).iter_batches(1))["dst"][0]
    for file in files:
        source = pq.ParquetFile(file)
        with pq.ParquetWriter(out / file.name, source.schema_arrow, use_dictionary=False) as writer:
            for batch in source.iter_batches(1 << 20):
                dst = pc.if_else(pa.array(np.arange(len(batch)) % 2 == 0), hub, batch["dst"])
                position = batch.schema.get_field_index("dst")
                writer.write_batch(batch.set_column(position, batch.schema.field(position), dst))
