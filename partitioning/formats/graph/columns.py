"""The columns of a graph's shards: their names, and how values are packed into them."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from partitioning.formats.types import RelationSchema

ID_HASH = "key"  # the column of a node shard that holds the hash of each id
WEIGHT = "weight"  # the edge attribute that --weight-column becomes
SPLIT = "split"  # the column that --edge-split-column becomes, which only views read
TIME = "time"  # the edge attribute that --time-column becomes
TIE = "tie"  # a hash of an edge's ids and attributes, which orders the edges of one time, or of one pair
# The kinds of feature. A node or an edge has one row of values of each.
FEATURES = "features"
CATEGORIES = "categories"
TIMESTAMPS = "timestamps"
REMAINDERS = "remainders"  # of a node's large features: what float32 has lost of them

TRAIN = 0
VAL = 1
TEST = 2
UNUSED = 3
SPLITS = {"train": TRAIN, "val": VAL, "test": TEST}


def edge_columns_dtype(relation: RelationSchema) -> np.dtype:
    """Returns a structured type with a field for each column that a relation's edges have beside their ends."""
    fields: list[tuple[Any, ...]] = []
    if relation.tables.weight_column:
        fields.append((WEIGHT, "<f4"))
    if relation.tables.edge_split_column:
        fields.append((SPLIT, "i1"))
    if relation.tables.time_column:
        fields.append((TIME, "<f8"))
    if relation.has_inputs:
        fields.append((TIE, "<i8"))
    rows = [
        (FEATURES, "<f8", sum(relation.feature_columns.values())),
        (CATEGORIES, "<i8", sum(relation.categorical_columns.values())),  # the values' hashes, and 0 for none
        (TIMESTAMPS, "<f8", len(relation.timestamp_columns)),
    ]
    return np.dtype(fields + [(name, kind, (width,)) for name, kind, width in rows if width])


def category_column(name: str) -> str:
    """Returns the stored name of a categorical column. It is in hex, so that it can clash with no other column."""
    return f"category_{name.casefold().encode().hex()}"


def text_column(name: str) -> str:
    """Returns the stored name of a text column of nodes."""
    return f"text_{name.casefold().encode().hex()}"


def category_entries(column: pa.Array | pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """Returns each row's distinct values in a categorical column of strings or of lists, after their sorted rows."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if not pa.types.is_list(column.type):
        return np.flatnonzero(column.is_valid().to_numpy(zero_copy_only=False)), column.drop_null()
    words = column.flatten().dictionary_encode()
    is_known = pc.not_equal(column.flatten(), "").fill_null(False).to_numpy(zero_copy_only=False)
    rows_and_words = pc.list_parent_indices(column).to_numpy() << 32 | words.indices.fill_null(0).to_numpy()
    entries = np.unique(rows_and_words[is_known])
    return entries >> 32, words.dictionary.take(entries & (2**32 - 1))


def pack_rows(rows: np.ndarray, dtype: DTypeLike = "<f4") -> pa.Array:
    """Turns a matrix into one binary value a row, which Parquet moves many times faster than lists."""
    rows = np.ascontiguousarray(rows, dtype)
    row_type = pa.binary(rows.itemsize * rows.shape[1])
    return pa.FixedSizeBinaryArray.from_buffers(row_type, len(rows), [None, pa.py_buffer(rows)])


def unpack_rows(column: pa.ChunkedArray | pa.Array, dtype: DTypeLike = "<f4") -> np.ndarray:
    """Returns the matrix that `pack_rows` was given, read-only."""
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    row_bytes = column.type.byte_width
    width = row_bytes // np.dtype(dtype).itemsize
    values = np.frombuffer(array.buffers()[1] or b"", dtype, len(array) * width, row_bytes * array.offset)
    return values.reshape(len(array), width)


def pack_remainders(remainders: np.ndarray) -> pa.Array:
    """Turns a matrix that is mostly zeros into a list, for each row, of the other values and their places."""
    rows, places = remainders.nonzero()
    entries = pa.StructArray.from_arrays(
        [places.astype(np.int32), remainders[rows, places].astype(np.float32)], ["place", "value"]
    )
    return pa.ListArray.from_arrays(np.searchsorted(rows, np.arange(len(remainders) + 1)).astype(np.int32), entries)


def unpack_remainders(column: pa.ChunkedArray, width: int) -> np.ndarray:
    """Returns the matrix that `pack_remainders` was given, in float64."""
    lists = column.combine_chunks()
    places, values = lists.flatten().flatten()
    matrix = np.zeros((len(column), width))
    matrix[lists.value_parent_indices().to_numpy(), places.to_numpy()] = values.to_numpy()
    return matrix
