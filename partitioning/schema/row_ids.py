"""Ids for the rows of a table without a key. They depend on a row's content, not on its place or other rows."""

from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partitioning.formats.id_hashes import hash_ids, mix
from partitioning.schema.database import TableEntry
from partitioning.tables.fragments import Batch
from partitioning.tables.types import is_list, is_moment
from partitioning.tables.values import category_names, hash_ends


def content_columns(entry: TableEntry) -> list[str]:
    """Returns the columns that a graph reads, beside the time."""
    labels = filter(None, [entry.settings.label_column, entry.settings.split_column])
    return sorted({*entry.references, *entry.features, *labels})


def content_hashes(
    batch: Batch, columns: Sequence[str], references: Collection[str], times: np.ndarray | None
) -> np.ndarray:
    """Returns a hash of each row. A later null, which turns integers into floats, does not change it.

    Args:
        columns: The table's `content_columns`.
        references: Those of them that hold keys.
        times: The rows' own times, if they have any.
    """
    hashes = np.zeros(batch.rows, np.uint64) if times is None else mix(times.view(np.uint64))
    for name in columns:
        cells = hash_ends(batch, name) if name in references else _cell_hashes(batch.columns[name])
        hashes = mix(hashes + cells)
    return hashes


def row_ids(hashes: np.ndarray, occurrences: np.ndarray) -> np.ndarray:
    """Tells equal rows apart by how many came before. Which of them gets which id changes nothing."""
    return mix(hashes + mix(occurrences.astype(np.uint64))).view(np.int64)


def _cell_hashes(cells: pa.Array) -> np.ndarray:
    hashes = np.zeros(len(cells), np.uint64)
    if pa.types.is_struct(cells.type):
        for part in cells.flatten():
            hashes = mix(hashes + _cell_hashes(part))
    elif is_list(cells.type):
        lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
        rows = np.repeat(np.arange(len(cells)), lengths)
        places = np.arange(len(rows)) - np.searchsorted(rows, rows)
        np.add.at(hashes, rows, mix(_cell_hashes(cells.flatten()) + places.astype(np.uint64)))
    else:
        if is_moment(cells.type):
            cells = cells.cast(pa.timestamp("us", getattr(cells.type, "tz", None)), safe=False).cast(pa.int64())
        hashes = hash_ids(category_names(cells).fill_null(""))
    return hashes
