"""Families of Arrow types that mean the same here, whichever of them a writer chose."""

import pyarrow as pa


def plain(kind: pa.DataType) -> pa.DataType:
    """Returns the type of a column's values, without a dictionary or a view around them."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.string() if pa.types.is_string_view(kind) else kind


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def is_number(kind: pa.DataType) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return any(check(kind) for check in checks)


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def is_id(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or is_text(kind) or (pa.types.is_decimal(kind) and kind.scale == 0))


def is_spark_vector(kind: pa.DataType) -> bool:
    return bool(pa.types.is_struct(kind) and [field.name for field in kind] == ["type", "size", "indices", "values"])


def is_vector(kind: pa.DataType) -> bool:
    return is_spark_vector(kind) or (
        is_list(kind) and (is_number(kind.value_type) or pa.types.is_null(kind.value_type))
    )


def is_words(kind: pa.DataType) -> bool:
    return is_list(kind) and is_text(plain(kind.value_type))


def is_moment(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))
