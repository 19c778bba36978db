"""An edge's attributes on their way from the user's table to a shard: as one record each, which sorts with the edge."""

import numpy as np
import pyarrow as pa

from partitioning.formats.graph import (
    CATEGORIES,
    FEATURES,
    SPLIT,
    TIE,
    TIME,
    TIMESTAMPS,
    TRAIN,
    UNUSED,
    WEIGHT,
    category_entries,
    edge_columns_dtype,
    pack_rows,
)
from partitioning.formats.id_hashes import hash_ids, mix
from partitioning.formats.types import RelationSchema
from partitioning.tables.columns import EdgeColumns
from partitioning.tables.fragments import Batch
from partitioning.tables.times import read_times, read_timestamps
from partitioning.tables.values import read_category, read_features, read_text, read_weights
from partitioning.tables.words import words_of

MAX_LIST = 16  # values that an edge has in one categorical column
MAX_EDGE_WORDS = 32  # the first distinct words of its text
MAX_EDGE_VECTOR = 64  # or with a text model, the first values of its vector


def attribute_dtype(relation: RelationSchema) -> np.dtype:
    """Returns the type of those records. It is the stored one, but that weights are yet to be added up."""
    stored = edge_columns_dtype(relation)
    return np.dtype([(name, "<f8" if name == WEIGHT else stored[name]) for name in stored.names or ()])


def read_attributes(batch: Batch, columns: EdgeColumns, dtype: np.dtype, pairs: np.ndarray) -> np.ndarray:
    """Returns a record for each row. `pairs` has a hash of each row's two ids, the same in both directions."""
    data = np.zeros(len(pairs), dtype)
    if columns.weight:
        data[WEIGHT] = read_weights(batch, columns.weight)
    if columns.time and columns.time_kind:
        data[TIME] = read_times(batch, columns.time, columns.time_kind, required=True)
    if columns.features:
        data[FEATURES] = read_features(columns.with_vectors(batch), columns.features, dtype=np.float64)
    hashes = [_hashed(batch, name, columns) for name in columns.categories]
    hashes += [_hashed_words(batch, name) for name in columns.texts]
    if hashes:
        data[CATEGORIES] = np.hstack(hashes)
    if columns.timestamps:
        data[TIMESTAMPS] = read_timestamps(batch, columns.timestamps)
    names = dtype.names or ()
    if TIE in names:
        words = np.column_stack([pairs, *(data[name].view(np.uint64) for name in names if name not in (SPLIT, TIE))])
        data[TIE] = mix(mix(words) + np.arange(words.shape[1], dtype=np.uint64)).sum(1).view(np.int64)
    if columns.split.names:
        split = columns.split.read(batch)
        data[SPLIT] = np.where(split == UNUSED, TRAIN, split)
    return data


def _hashed(batch: Batch, name: str, columns: EdgeColumns) -> np.ndarray:
    """Returns [rows, 1 or `MAX_LIST`]: the hashes of each row's distinct values in a categorical column, and zeros."""
    as_lists = name in columns.lists
    column = read_category(batch, name, as_lists, columns.plain_codes)
    counts = np.bincount(category_entries(column)[0]) if as_lists else np.empty(0, int)
    if counts.max(initial=0) > MAX_LIST:
        raise batch.refuse(
            int(counts.argmax()),
            f"column '{name}' has {counts.max()} values, and an edge may have {MAX_LIST}. Keep the main ones.",
        )
    return _in_slots(column, MAX_LIST if as_lists else 1)


def _hashed_words(batch: Batch, name: str) -> np.ndarray:
    """Returns [rows, `MAX_EDGE_WORDS`]: the hashes of the first distinct words of each row's text, and zeros."""
    texts = read_text(batch, name).fill_null("").dictionary_encode()
    words = [list(dict.fromkeys(words_of(text)))[:MAX_EDGE_WORDS] for text in texts.dictionary.to_pylist()]
    hashes: np.ndarray = _in_slots(pa.array(words, pa.list_(pa.string())), MAX_EDGE_WORDS)[texts.indices.to_numpy()]
    return hashes


def _in_slots(column: pa.Array, slots: int) -> np.ndarray:
    rows, words = category_entries(column)
    hashes = np.zeros((len(column), slots), np.int64)
    hashes[rows, np.arange(len(rows)) - np.searchsorted(rows, rows)] = hash_ids(words).view(np.int64)
    return np.sort(hashes, axis=1)


def stored_arrays(data: np.ndarray) -> dict[str, np.ndarray]:
    """Returns some records as an array for each attribute, of the type that a shard has."""
    columns = {name: np.ascontiguousarray(data[name]) for name in data.dtype.names or ()}
    if WEIGHT in columns:
        columns[WEIGHT] = columns[WEIGHT].clip(max=np.finfo(np.float32).max).astype(np.float32)
    return columns


def stored_columns(data: np.ndarray) -> dict[str, pa.Array]:
    """Returns some records as the columns of a shard."""
    arrays = stored_arrays(data)
    return {name: pack_rows(rows, rows.dtype) if rows.ndim > 1 else pa.array(rows) for name, rows in arrays.items()}
