"""Writes a data set as `nodes/` and `edges/`."""

import zipfile
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from partitioning.datasets.layouts import DATASETS
from partitioning.datasets.source import published_files
from partitioning.errors import InputError
from partitioning.progress import log
from partitioning.storage import Folder


def convert(name: str, source: str | None, cache: Path, out: Folder) -> dict[str, Any]:
    """Returns the content of the tables' manifest."""
    url, layout = DATASETS[name]
    rows, shards = {"nodes": 0, "edges": 0}, {"nodes": 0, "edges": 0}
    with published_files(source or url, cache) as files:
        log.info("Writing the tables.")
        try:
            for kind, table in layout(files):
                with out.writing(f"{kind}/part-{shards[kind]:05}.parquet") as path:
                    pq.write_table(table, path, use_dictionary=["label", "split"])
                rows[kind] += len(table)
                shards[kind] += 1
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile, pa.ArrowException) as error:
            raise InputError(f"{files.origin} is not {name} as it is published: {error}") from None
    return {"name": name, "source": source or url, **rows}
