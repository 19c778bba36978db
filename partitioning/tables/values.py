"""Converts a batch's columns to the values that a graph stores. What cannot be right is refused by file and row."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partitioning.formats.graph import TEST, TRAIN, UNUSED, VAL
from partitioning.formats.id_hashes import hash_ids, mix
from partitioning.tables.cells import convert, first_unfit, without_point_zero
from partitioning.tables.fragments import Batch
from partitioning.tables.types import is_id, is_list, is_spark_vector, is_text, is_vector, plain

MAX_ID_BYTES = 65_536
MAX_WEIGHT = 1e30  # so that float32 holds the sum over any node's neighbours
MIN_WEIGHT = float(np.finfo(np.float32).tiny)
_LARGEST = float(np.finfo(np.float32).max)
_NO_ID = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "(null)", "None", "\\N"]
_NULL_HASH = hash_ids(pa.array(["\0 null"]))[0]
NO_ID_HASHES = {int(_NULL_HASH): None} | dict(zip(hash_ids(pa.array(_NO_ID)).tolist(), _NO_ID, strict=True))
"""The hashes of an edge's end that has no id, each with the word that stands there."""
FLAG_WORDS = dict.fromkeys(["1", "true", "t", "yes", "y"], 1) | dict.fromkeys(["0", "false", "f", "no", "n", ""], 0)
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["val", "valid", "validate", "validation", "eval", "evaluation"], VAL),
    **dict.fromkeys(["test", "testing", "holdout", "heldout"], TEST),
}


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
    if is_text(ids.type) and pc.any(long := pc.greater(pc.binary_length(ids), MAX_ID_BYTES)).as_py():
        raise batch.refuse(_first(long), f"the id in '{name}' is longer than the limit of {MAX_ID_BYTES:,} bytes.")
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
    dense, size, _, values = column.flatten()
    return pc.if_else(pc.equal(dense, 1), pc.list_value_length(values), size)


def _matrix(column: pa.Array, width: int, dtype: type[np.floating]) -> np.ndarray:
    if not is_spark_vector(column.type):
        return _floats(column.flatten(), dtype).reshape(-1, width)
    kind, _, indices, values = column.flatten()
    dense, matrix = kind.to_numpy() == 1, np.zeros((len(column), width), dtype)
    matrix[dense] = _matrix(values.filter(dense), width, dtype)
    indices, rows = indices.filter(~dense), np.flatnonzero(~dense)
    places = rows[pc.list_parent_indices(indices).to_numpy()], indices.flatten().to_numpy()
    matrix[places] = _floats(values.filter(~dense).flatten(), dtype)
    return matrix


def read_category(batch: Batch, name: str, as_lists: bool, plain_codes: bool) -> pa.Array:
    """Returns a categorical column as strings, or as lists of them."""
    column = batch.columns[name]
    if is_list(column.type):
        values = _category_names(column.flatten(), plain_codes)
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    elif as_lists:
        values = _category_names(column, plain_codes)
        lengths = values.is_valid().to_numpy(zero_copy_only=False)
        values = values.drop_null()
    else:
        return _category_names(column, plain_codes)
    offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, values, mask=column.is_null(nan_is_null=True))


def _category_names(values: pa.Array, plain_codes: bool = True) -> pa.Array:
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
    """Returns [rows, features], with NaN where a value is missing. A node's `ids` are for error messages."""
    features, start = np.empty((sum(origin.rows for origin in batch.origins), sum(widths.values())), dtype), 0

    def subject(row: int) -> str:
        return "the edge" if ids is None else f"node {ids[row].as_py()!r}"

    for name, width in widths.items():
        column, place = batch.columns[name], features[:, start : start + width]
        start += width
        if is_text(column.type):
            column = _parsed_numbers(batch, name, pa.float64() if width == 1 else pa.list_(pa.float64()))
        if is_vector(column.type):
            lengths = vector_lengths(column).fill_null(width).to_numpy()
            if (lengths != width).any():
                row = _first(lengths != width)
                raise batch.refuse(
                    row,
                    f"{subject(row)} has {lengths[row]} values in column '{name}', where the first has {width}. Give "
                    "every row the same number.",
                )
            present = column.is_valid().to_numpy(zero_copy_only=False)
            place[~present] = np.nan
            place[present if column.null_count else slice(None)] = _matrix(column.drop_null(), width, dtype)
        else:
            place[:] = _floats(column, dtype)[:, None]
        if (too_large := np.isinf(place) if dtype == np.float32 else np.abs(place) > _LARGEST).any():
            row = _first(too_large.any(axis=1))
            raise batch.refuse(
                row,
                f"{subject(row)} has a value in column '{name}' that is infinite or too large for float32. "
                "Replace it with a finite number or null.",
            )
    return features


def read_labels(batch: Batch, name: str, kind: pa.DataType) -> pa.Array:
    """Returns the labels as `kind`, with null for an unlabelled node."""
    labels = batch.columns[name]
    if pa.types.is_floating(labels.type):
        labels = labels.cast(pa.float64())
        labels = pc.if_else(pc.is_nan(labels), None, labels)
    if kind == pa.float64():
        labels = _parsed_numbers(batch, name, kind) if is_text(labels.type) else labels
        if (infinite := np.isinf(numbers := as_float64(labels))).any():
            raise batch.refuse(_first(infinite), f"column '{name}' is infinite. Write a finite number or null.")
        return pa.array(numbers, from_pandas=True)
    if is_list(labels.type):
        _refuse_flags(batch, name, labels)
    try:
        labels = labels.cast(kind)
    except pa.ArrowInvalid as error:
        flat = labels.flatten() if is_list(labels.type) else labels
        numbers = flat.cast(pa.float64(), safe=False).fill_null(0).to_numpy()
        at = _first((numbers != numbers.round()) | (np.abs(numbers) >= 2**63))
        raise batch.refuse(
            pc.list_parent_indices(labels)[at].as_py() if is_list(labels.type) else at,
            f"column '{name}' holds fractions in a list, or huge numbers, which are no classes ({error}). To predict "
            "one number a node, give --task regression. --label-column '' ignores them.",
        ) from None
    if is_text(kind):
        labels = pc.if_else(pc.equal(labels, ""), None, labels)
    classes = labels.flatten() if is_list(kind) else labels
    placeholder = _placeholder_among(classes) if classes.type == pa.int64() else None
    if placeholder:
        at = _first(pc.equal(classes, placeholder).fill_null(False))
        raise batch.refuse(
            pc.list_parent_indices(labels)[at].as_py() if is_list(kind) else at,
            f"column '{name}' holds {placeholder}, which may mean a class or no label. Write null for no label, or "
            "give the class another value. If these are numbers to predict, give --task regression.",
        )
    return labels


def _placeholder_among(classes: pa.Array) -> int | None:
    """Returns a lowest class that is often written for no label. Beside lower ones, it is just a number."""
    lowest: int | None = pc.min(classes).as_py()
    if lowest == -1:
        return lowest
    if lowest not in (-99, -100, -999, -9999):
        return None
    others = pc.unique(classes.filter(pc.not_equal(classes, lowest)))
    return lowest if len(others) > 1 and pc.min(others).as_py() >= 0 else None


def _refuse_flags(batch: Batch, name: str, labels: pa.Array) -> None:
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


def as_words(column: pa.Array) -> pa.Array:
    """Returns the values of a column as text in lower case, and "" for null."""
    return pc.utf8_lower(pc.utf8_trim_whitespace(_category_names(column).fill_null("")))


def read_split(batch: Batch, name: str) -> np.ndarray:
    """Returns each row's split, from a column of words such as train."""
    words = as_words(batch.columns[name])
    places = pc.index_in(words, pa.array([*SPLIT_WORDS, ""]))
    if places.null_count:
        row = _first(places.is_null())
        raise batch.refuse(
            row, f"column '{name}' holds {words[row].as_py()!r}. Use train, val or test, or null for none of them."
        )
    codes: np.ndarray = np.array([*SPLIT_WORDS.values(), UNUSED], np.int8)[places.to_numpy()]
    return codes


def read_masks(batch: Batch, masks: dict[str, int]) -> np.ndarray:
    """Returns each row's split, from columns such as train_mask, as PyG and DGL keep it."""
    flags = np.nan_to_num(np.stack([_flag_values(batch.columns[name]) for name in masks], 1))
    if (bad := ~np.isin(flags, (0, 1)).all(axis=1) | (flags.sum(axis=1) > 1)).any():
        found = ", ".join(f"{name} is {value:g}" for name, value in zip(masks, flags[_first(bad)], strict=True))
        raise batch.refuse(
            _first(bad), f"{found}. A mask is 0 or 1, and a node is in at most one. --split-column '' ignores them."
        )
    return np.where(flags.any(axis=1), np.array(list(masks.values()))[flags.argmax(axis=1)], UNUSED).astype(np.int8)


def _flag_values(column: pa.Array) -> np.ndarray:
    if is_text(column.type):
        column = pa.array(list(FLAG_WORDS.values())).take(pc.index_in(as_words(column), pa.array(list(FLAG_WORDS))))
    return _floats(column)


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
