"""Data frames as input. Each is saved as Parquet, so that it is read and checked as any other table is."""

import hashlib
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from partitioning.io import InputError

_KEPT_SECONDS = 7 * 86_400


def as_table(frame: Any, name: str) -> pa.Table:
    """Converts a frame of pandas, Polars, Arrow or DuckDB. A named pandas index becomes a column."""
    try:
        return pa.table(frame.collect() if type(frame).__name__ == "LazyFrame" else frame)
    except (pa.ArrowException, TypeError, ValueError) as error:
        reason = "; ".join(map(str, error.args))
        raise InputError(f"{name} must be a data frame whose columns each have one type: {reason}") from None


def save_frame(frame: Any, name: str, cache_folder: Path, arguments: dict[str, Any] | None = None) -> str:
    """Returns the path of a file with the frame's rows. Equal frames get the same file, so a job on them resumes.

    Files that have not been asked for in a week are removed.
    """
    (frames := cache_folder / "frames").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=frames) as draft:
        pq.write_table(as_table(frame, name), written := Path(draft, f"{name}.parquet"))
        with written.open("rb") as file:
            (folder := frames / hashlib.file_digest(file, "sha256").hexdigest()[:16]).mkdir(exist_ok=True)
        os.utime(written, (0, 1))  # a table's version is its size and time
        written.replace(path := folder / written.name)
    for other in frames.iterdir():
        if other.stat().st_mtime < time.time() - _KEPT_SECONDS:
            shutil.rmtree(other, ignore_errors=True)
    return str(path)
