"""Families of Arrow types that mean the same here, whichever of them a writer chose."""

import pyarrow as pa

# What a column is beyond its type, under this key of its field's metadata.
MARK = b"sagepipe"
CATEGORY = b"category"  # its writer declared its values to be names, as pandas' dtype `category` does
UNNAMED_INDEX = b"index"  # of pandas
TEXT_IDS = b"text ids"  # even if all of them look like whole floats
PERIOD = b"period"  # of pandas, as its start

PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}  # the ticks of each of Arrow's units of time


def plain(kind: pa.DataType) -> pa.DataType:
    """Returns the type that a column is read as: without a dictionary or a view, a UUID as text, a span in seconds."""
    if pa.types.is_dictionary(kind):
        return plain(kind.value_type)
    if pa.types.is_string_view(kind) or is_uuid(kind):
        return pa.string()
    if isinstance(kind, pa.JsonType):
        return plain(kind.storage_type)
    if pa.types.is_duration(kind):
        return pa.float64()
    is_list_view = pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind)
    if is_list_view or (is_list(kind) and plain(kind.value_type) != kind.value_type):
        return pa.large_list(plain(kind.value_type))
    return kind


def marked(field: pa.Field, mark: bytes) -> pa.Field:
    return field.with_metadata({MARK: mark})


def has_mark(field: pa.Field, mark: bytes) -> bool:
    return (field.metadata or {}).get(MARK) == mark


def is_uuid(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.UuidType)


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def is_binary(kind: pa.DataType) -> bool:
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_fixed_size_binary(kind))


def is_number(kind: pa.DataType) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return any(check(kind) for check in checks)


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def is_id(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or is_text(kind) or (pa.types.is_decimal(kind) and kind.scale == 0))


def may_be_id(kind: pa.DataType) -> bool:
    """Returns whether a column of this type can hold ids. Beside a null, pandas turns integers into floats."""
    return is_id(kind) or bool(pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def is_spark_vector(kind: pa.DataType) -> bool:
    return bool(pa.types.is_struct(kind) and [field.name for field in kind] == ["type", "size", "indices", "values"])


def is_vector(kind: pa.DataType) -> bool:
    if is_list(kind):
        return is_number(kind.value_type) or pa.types.is_null(kind.value_type)
    return is_spark_vector(kind)


def is_words(kind: pa.DataType) -> bool:
    return is_list(kind) and is_text(plain(kind.value_type))


def is_moment(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))
