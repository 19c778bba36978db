"""Converts a batch's columns to the values that a graph stores. What cannot be right is refused by file and row."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partitioning.formats.graph import TEST, TRAIN, VAL
from partitioning.formats.id_hashes import hash_ids, mix
from partitioning.io import Flag
from partitioning.tables.cells import convert, first_unfit, without_point_zero
from partitioning.tables.fragments import Batch
from partitioning.tables.types import is_id, is_list, is_spark_vector, is_text, is_vector, plain
from partitioning.tables.words import MAX_CHARACTERS

MAX_ID_BYTES = 65_536
MAX_WEIGHT = 1e30  # so that float32 holds the sum over any node's neighbours
MIN_WEIGHT = float(np.finfo(np.float32).tiny)
_LARGEST = float(np.finfo(np.float32).max)
_NO_ID = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "(null)", "None", "\\N"]
_NULL_HASH = hash_ids(pa.array(["\0 null"]))[0]
NO_ID_HASHES = {int(_NULL_HASH): None} | dict(zip(hash_ids(pa.array(_NO_ID)).tolist(), _NO_ID, strict=True))
"""The hashes of an edge's end that has no id, each with the word that stands there."""


def _first(flags: pa.Array | np.ndarray) -> int:
    return int(np.argmax(flags if isinstance(flags, np.ndarray) else flags.to_numpy(zero_copy_only=False)))


def as_float64(column: pa.Array) -> np.ndarray:
    """Converts numbers of any type, with NaN for null."""
    return _floats(column.cast(plain(column.type)), np.float64)


def _floats(column: pa.Array, dtype: type[np.floating] = np.float32) -> np.ndarray:
    """Converts to floats, with NaN for null. A number that is too large becomes infinite."""
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.float64())
    values: np.ndarray = column.cast(pa.from_numpy_dtype(dtype), safe=False).to_numpy(zero_copy_only=False)
    return values


def read_ids(batch: Batch, name: str, required: bool = True) -> pa.Array:
    """Returns a column of ids as integers or text. A null is refused if they are `required`."""
    ids = batch.columns[name]
    if pa.types.is_null(ids.type):
        ids = ids.cast(pa.int64())
    if not is_id(ids.type):
        ids = _whole_ids(batch, name)
    if ids.null_count and required:
        raise batch.refuse(_first(ids.is_null()), f"column '{name}' is null. Drop the rows that have no id.")
    if is_text(ids.type):
        too_long = pc.greater(pc.binary_length(ids), MAX_ID_BYTES)
        if too_long.true_count:
            problem = f"the id in '{name}' is longer than the limit of {MAX_ID_BYTES:,} bytes."
            raise batch.refuse(_first(too_long), problem)
    return ids


def _whole_ids(batch: Batch, name: str) -> pa.Array:
    """Converts ids such as 17850.0 to integers, unless they are so large that their type has rounded them."""
    column = batch.columns[name]
    numbers = as_float64(column)
    missing = np.isnan(numbers)
    fractional = ~missing & (numbers != numbers.round())
    if fractional.any():
        row = _first(fractional)
        raise batch.refuse(row, f"column '{name}' holds {numbers[row]}, and ids are integers or strings. Convert it.")
    float_type = column.type.to_pandas_dtype() if pa.types.is_floating(column.type) else np.float64
    rounded = np.abs(numbers) >= 2.0 ** (np.finfo(float_type).nmant + 1)
    if rounded.any():
        row = _first(rounded)
        raise batch.refuse(
            row,
            f"column '{name}' holds the id {numbers[row]:.0f} as {column.type}, which has lost its last digits. Export "
            "the ids again as integers or strings; in pandas, the dtype Int64 keeps them beside a null.",
        )
    return pa.array(np.where(missing, 0, numbers).astype(np.int64), mask=missing)


def hash_ends(batch: Batch, name: str) -> np.ndarray:
    """Returns the hashes of the ids at one end of some edges, and for a null one that no node has."""
    ids = read_ids(batch, name, required=False)
    if not ids.null_count:
        return hash_ids(ids)
    hashes = np.full(len(ids), _NULL_HASH)
    hashes[ids.is_valid().to_numpy(zero_copy_only=False)] = hash_ids(ids.drop_null())
    return hashes


def without_missing_ids(ids: pa.Array) -> pa.Array:
    """Drops nulls, and words such as NULL, which would otherwise become a node that all guests share."""
    ids = ids.drop_null()
    if not is_text(ids.type):
        return ids
    is_missing = pc.is_in(ids, pa.array(_NO_ID, ids.type))
    others = ids.filter(pc.invert(is_missing))
    if is_missing.true_count and pc.all(pc.match_substring_regex(others, "^[A-Z]{2}$")).as_py():
        return ids.filter(pc.or_(pc.invert(is_missing), pc.equal(ids, "NA")))  # Namibia, among country codes
    return others


def vector_lengths(column: pa.Array) -> pa.Array:
    """Returns the length of each list, or of each of Spark's dense or sparse vectors."""
    if not is_spark_vector(column.type):
        return pc.list_value_length(column)
    is_dense, size, _, values = column.flatten()
    return pc.if_else(pc.equal(is_dense, 1), pc.list_value_length(values), size)


def _matrix(column: pa.Array, width: int, dtype: type[np.floating]) -> np.ndarray:
    if not is_spark_vector(column.type):
        return _floats(column.flatten(), dtype).reshape(-1, width)
    is_dense, _, indices, values = column.flatten()
    dense = is_dense.to_numpy() == 1
    matrix = np.zeros((len(column), width), dtype)
    matrix[dense] = _matrix(values.filter(dense), width, dtype)
    indices = indices.filter(~dense)
    rows = np.flatnonzero(~dense)[pc.list_parent_indices(indices).to_numpy()]
    matrix[rows, indices.flatten().to_numpy()] = _floats(values.filter(~dense).flatten(), dtype)
    return matrix


def read_category(batch: Batch, name: str, as_lists: bool, plain_codes: bool) -> pa.Array:
    """Returns a categorical column as strings, or as lists of them.

    Args:
        as_lists: Other files of the table have lists, so a single value becomes one too.
        plain_codes: '5003.0' is read as '5003', and 'True' as 'true'. Models of earlier releases keep them apart.
    """
    column = batch.columns[name]
    if is_list(column.type):
        values = category_names(column.flatten(), plain_codes)
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    elif as_lists:
        values = category_names(column, plain_codes)
        lengths = values.is_valid().to_numpy(zero_copy_only=False)
        values = values.drop_null()
    else:
        return category_names(column, plain_codes)
    offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, values, mask=column.is_null(nan_is_null=True))


def category_names(values: pa.Array, plain_codes: bool = True) -> pa.Array:
    """Spells a category alike whatever its type, so that the code 5003 stays itself when a null makes it 5003.0."""
    if pa.types.is_floating(values.type):
        numbers = as_float64(values)
        is_whole = (numbers == numbers.round()) & (np.abs(numbers) < 2**63)
        whole = pa.array(np.where(is_whole, numbers, 0).astype(np.int64)).cast(pa.string())
        return pc.if_else(np.isnan(numbers), None, pc.if_else(is_whole, whole, values.cast(pa.string())))
    names = values.cast(pa.string())
    if plain_codes:
        names = without_point_zero(names)
        for word in ("true", "false"):  # a file spells a boolean as its writer likes
            names = pc.if_else(pc.is_in(names, pa.array([word.title(), word.upper()])), word, names)
    return pc.if_else(pc.equal(names, ""), None, names)


def read_text(batch: Batch, name: str) -> pa.Array:
    """Returns the start of each text in a column, with null for one that is blank."""
    column = batch.columns[name]
    texts = column.cast(pa.large_string()) if is_text(column.type) else category_names(column).cast(pa.large_string())
    texts = pc.utf8_slice_codeunits(pc.utf8_trim_whitespace(texts), 0, MAX_CHARACTERS)
    return pc.if_else(pc.equal(texts, ""), None, texts)


def _parsed_numbers(batch: Batch, name: str, kind: pa.DataType) -> pa.Array:
    """Converts a column of text that is known to hold numbers, or lists of them."""
    cells = pc.utf8_trim_whitespace(batch.columns[name]).cast(pa.string())
    cells = pc.if_else(pc.equal(cells, ""), None, cells)
    try:
        return convert(cells, kind)
    except pa.ArrowInvalid:
        row = first_unfit(cells, lambda first_cells: convert(first_cells, kind))
        raise batch.refuse(
            row,
            f"column '{name}' holds numbers, but {cells[row].as_py()!r} is not one that can be read. Write numbers as "
            "1234.5, and leave a missing one empty.",
        ) from None


def read_features(
    batch: Batch, widths: dict[str, int], ids: pa.Array | None = None, dtype: type[np.floating] = np.float32
) -> np.ndarray:
    """Returns the numeric features as [rows, features], with NaN where a value is missing.

    Args:
        widths: The columns, each with its number of values.
        ids: Those of the batch's nodes, for messages. Edges have none.
    """
    features = np.empty((batch.rows, sum(widths.values())), dtype)
    start = 0
    for name, width in widths.items():
        values = features[:, start : start + width]
        start += width
        column = batch.columns[name]
        if is_text(column.type):
            column = _parsed_numbers(batch, name, pa.float64() if width == 1 else pa.list_(pa.float64()))
        if is_vector(column.type):
            lengths = vector_lengths(column).fill_null(width).to_numpy()
            if (lengths != width).any():
                row = _first(lengths != width)
                raise batch.refuse(
                    row,
                    f"{_subject(ids, row)} has {lengths[row]} values in column '{name}', where the first has {width}. "
                    "Give every row the same number.",
                )
            present = column.is_valid().to_numpy(zero_copy_only=False)
            values[~present] = np.nan
            values[present if column.null_count else slice(None)] = _matrix(column.drop_null(), width, dtype)
        else:
            values[:] = _floats(column, dtype)[:, None]
        too_large = np.isinf(values) if dtype == np.float32 else np.abs(values) > _LARGEST
        if too_large.any():
            row = _first(too_large.any(axis=1))
            raise batch.refuse(
                row,
                f"{_subject(ids, row)} has a value in column '{name}' that is infinite or too large for float32. "
                "Replace it with a finite number or null.",
            )
    return features


def _subject(ids: pa.Array | None, row: int) -> str:
    return "the edge" if ids is None else f"node {ids[row].as_py()!r}"


def read_labels(batch: Batch, name: str, kind: pa.DataType) -> pa.Array:
    """Returns the labels as `kind`, with null for an unlabelled node."""
    labels = batch.columns[name]
    if kind == pa.float64():
        numbers = as_float64(_parsed_numbers(batch, name, kind) if is_text(labels.type) else labels)
        if np.isinf(numbers).any():
            row = _first(np.isinf(numbers))
            raise batch.refuse(row, f"column '{name}' is infinite. Write a finite number or null.")
        return pa.array(numbers, from_pandas=True)
    if pa.types.is_floating(labels.type):
        labels = labels.cast(pa.float64())
        labels = pc.if_else(pc.is_nan(labels), None, labels)
    if is_list(labels.type):
        _refuse_one_hot(batch, name, labels)
    try:
        labels = labels.cast(kind)
    except pa.ArrowInvalid as error:
        numbers = _classes(labels).cast(pa.float64(), safe=False).fill_null(0).to_numpy()
        raise batch.refuse(
            _first_row(labels, (numbers != numbers.round()) | (np.abs(numbers) >= 2**63)),
            f"column '{name}' holds fractions in a list, or huge numbers, which cannot be classes ({error}). To "
            "predict one number for each node, give --task regression. To ignore the column, give ",
            *(Flag("label_column"), " ''."),
        ) from None
    if is_text(kind):
        labels = pc.if_else(pc.equal(labels, ""), None, labels)
    classes = _classes(labels)
    placeholder = _placeholder_among(classes) if classes.type == pa.int64() else None
    if placeholder:
        raise batch.refuse(
            _first_row(labels, pc.equal(classes, placeholder).fill_null(False)),
            f"column '{name}' holds {placeholder}, which may mean a class or no label. Write null for no label, or "
            "give the class another value. If these are numbers to predict, give ",
            *(Flag("task"), " regression."),
        )
    return labels


def _classes(labels: pa.Array) -> pa.Array:
    return labels.flatten() if is_list(labels.type) else labels


def _first_row(labels: pa.Array, mask: pa.Array | np.ndarray) -> int:
    """Returns the row that has the first of the labels' `_classes` for which `mask` is true."""
    position = _first(mask)
    return int(pc.list_parent_indices(labels)[position].as_py()) if is_list(labels.type) else position


def _placeholder_among(classes: pa.Array) -> int | None:
    """Returns a lowest class that is often written for no label. Beside lower ones, it is just a number."""
    lowest: int | None = pc.min(classes).as_py()
    if lowest == -1:
        return lowest
    if lowest not in (-99, -100, -999, -9999):
        return None
    others = pc.unique(classes.filter(pc.not_equal(classes, lowest)))
    return lowest if len(others) > 1 and pc.min(others).as_py() >= 0 else None


def _refuse_one_hot(batch: Batch, name: str, labels: pa.Array) -> None:
    """Refuses one-hot labels.

    Those are lists of 0 and 1 of one length, whereas lists of two classes vary, or are short.
    """
    words = pc.utf8_lower(pc.unique(labels.flatten().cast(pa.string()))).drop_null()
    lengths = pc.list_value_length(labels).drop_null().to_numpy()
    is_flag = pc.is_in(words, pa.array(["0", "1", "-1", "true", "false", "nan"]))
    if len(words) and is_flag.false_count == 0 and (lengths.max() > 2 or (lengths.min() == 2 and len(lengths) > 3)):
        raise batch.refuse(
            _first(labels.is_valid()),
            f"column '{name}' holds a 0 or 1 for every class, as one-hot labels do. Write a node's class instead, or "
            "if it has several, a list of them.",
        )


def split_by_hash(hashes: np.ndarray) -> np.ndarray:
    """Returns a split of 80, 10 and 10 percent that depends only on each node's id."""
    codes: np.ndarray = np.array([TRAIN] * 8 + [VAL, TEST], np.int8)[mix(hashes) % np.uint64(10)]
    return codes


def read_weights(batch: Batch, name: str) -> np.ndarray:
    """Returns edge weights in float32, none of which may be missing, negative or huge."""
    weights = as_float64(batch.columns[name])
    bad = ~(np.isfinite(weights) & (weights >= 0) & (weights <= MAX_WEIGHT))
    if bad.any():
        row = _first(bad)
        value = "missing" if np.isnan(weights[row]) else f"{weights[row]:g}"
        raise batch.refuse(
            row,
            f"the weight in column '{name}' is {value}. Weights must be finite, neither negative nor missing, and at "
            f"most {MAX_WEIGHT:g}. A weighted mean stays the same if all are divided by one number.",
        )
    return np.where(weights > 0, weights.clip(min=MIN_WEIGHT), 0).astype(np.float32)  # only 0 itself is no link
