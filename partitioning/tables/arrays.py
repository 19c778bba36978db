"""Converts a column from whatever type its writer chose to the `plain` one, for which Arrow has all its kernels."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partitioning.tables.types import PER_SECOND, is_list, is_uuid, plain

_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_HYPHENS = [8, 12, 16, 20]  # the digits of a UUID that a hyphen stands before
_UUID_LETTERS = 36


def one_chunk(column: pa.ChunkedArray) -> pa.Array:
    """Does as `combine_chunks`, which would copy even a single chunk."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def plain_values(column: pa.Array) -> pa.Array:
    """Returns the same values in the type `plain(column.type)`."""
    kind = column.type
    if plain(kind) == kind:
        return column
    if pa.types.is_dictionary(kind):
        return plain_values(column.dictionary).take(column.indices)
    if is_uuid(kind):
        return _uuids_as_text(column.storage)
    if isinstance(kind, pa.JsonType):
        return plain_values(column.storage)
    if pa.types.is_duration(kind):
        ticks = column.cast(pa.int64()).to_numpy(zero_copy_only=False)
        return pa.array(ticks / PER_SECOND[kind.unit], from_pandas=True)
    if is_list(plain(kind)):
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        offsets = np.concatenate([[0], lengths.cumsum()])
        return pa.LargeListArray.from_arrays(offsets, plain_values(column.flatten()), mask=column.is_null())
    return column.cast(plain(kind))


def _uuids_as_text(uuids: pa.Array) -> pa.Array:
    """Spells each UUID as databases and `str` do, so that it matches the same id in a text table."""
    filled = uuids.fill_null(bytes(16))
    octets = np.frombuffer(filled.buffers()[1] or b"", np.uint8, 16 * len(filled), 16 * filled.offset)
    digits = _HEX_DIGITS[np.stack([octets >> 4, octets & 15], axis=1)].reshape(len(filled), 32)
    letters = np.ascontiguousarray(np.insert(digits, _HYPHENS, ord("-"), axis=1))
    text = pa.array(letters.view(f"S{_UUID_LETTERS}").ravel(), pa.binary()).cast(pa.string())
    return pc.if_else(uuids.is_valid(), text, None)
