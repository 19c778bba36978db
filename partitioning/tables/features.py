"""Decides what kind of feature each column is, for nodes and edges alike: numbers, categories or timestamps."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from partitioning.formats.times import TimeKind
from partitioning.io import InputError
from partitioning.tables.cells import CellStats
from partitioning.tables.finding import first_cells, has_column, table_with, time_kind, type_clash, types_of
from partitioning.tables.table import Table
from partitioning.tables.times import kind_of_text
from partitioning.tables.types import is_id, is_list, is_moment, is_number, is_text, is_vector, is_words, plain
from partitioning.tables.values import vector_lengths

_NUMBERS_IN_A_ROW = r"^([\w.]*[\[({])?[\[({\s]*N([\s,;|\[\]]+(N|\.\.\.))+([\])}].*)?$".replace(
    "N", r"[-+]?[0-9]*\.?[0-9]+\.?([eE][-+]?[0-9]+)?"
)


@dataclass(frozen=True, kw_only=True)
class FeatureColumns:
    """The feature columns of a table."""

    features: dict[str, int] = field(default_factory=dict)  # the numeric ones, each with its number of values
    categories: list[str] = field(default_factory=list)
    lists: list[str] = field(default_factory=list)  # those of the categories that have several values a row
    timestamps: dict[str, TimeKind] = field(default_factory=dict)

    @property
    def width(self) -> int:
        return sum(self.features.values())

    @property
    def feature_names(self) -> list[str]:
        return [*self.features, *self.categories, *self.timestamps]

    def features_within(self, table: Table) -> dict[str, Any]:
        """Returns its fields, with just the columns that one table has."""
        return {
            "features": {name: width for name, width in self.features.items() if has_column(table, name)},
            "categories": [name for name in self.categories if has_column(table, name)],
            "timestamps": {name: kind for name, kind in self.timestamps.items() if has_column(table, name)},
        }


def feature_columns(
    tables: list[Table], names: list[str], categorical: Collection[str], flags: tuple[str, str], most: int
) -> FeatureColumns:
    """Sorts the columns `names` by kind. `flags` name features and `categorical` ones; `most` limits the numbers."""
    found = FeatureColumns()
    for name in names:
        table, forced = table_with(tables, name), name in categorical
        types = _feature_types(table, name, flags, forced)
        if not forced and (any(map(is_moment, types)) or _spells_times(table, name, types)):
            found.timestamps[name] = time_kind(table, name, flags[0])
        elif forced or any(is_text(kind) or is_words(kind) for kind in types):
            found.categories.append(name)
            found.lists.extend([name] * any(map(is_list, types)))
            if not forced and any(map(is_text, types)):
                _refuse_numbers_as_text(table, name, flags[1])
        else:
            found.features[name] = _vector_width(table, name, flags[0]) if any(map(is_vector, types)) else 1
    if found.width > most:
        raise InputError(
            f"{tables[0].url} has {found.width:,} features a row, and the limit is {most:,}. Reduce them first."
        )
    return found


def _feature_types(table: Table, name: str, flags: tuple[str, str], categorical: bool) -> list[pa.DataType]:
    """Returns the types that a column has in the table's files, which must be of one family."""

    def is_category(kind: pa.DataType) -> bool:
        return is_id(kind) or kind == pa.bool_()

    def is_categories(kind: pa.DataType) -> bool:
        return is_list(kind) and (is_category(plain(kind.value_type)) or is_vector(kind) or is_words(kind))

    families = [is_category, is_categories] if categorical else [is_text, is_number, is_vector, is_words, is_moment]

    def family(kind: pa.DataType) -> int | None:
        return next((at for at, fits in enumerate(families) if fits(kind)), None)

    if not categorical:
        refuse_unreadable_numbers(table, name, f"; or name it in {flags[1]}")
    expected = "text or integers, or lists of them" if categorical else "numbers, text, lists of either, or timestamps"
    types = types_of(table, name, flags[categorical], lambda kind: family(kind) is not None, expected)
    # A file whose lists are all empty does not say what they would hold.
    telling = [kind for kind in types if not (is_list(kind) and pa.types.is_null(kind.value_type))]
    if len(set(map(family, telling))) > 1 or (telling != list(types) and not all(map(is_list, types))):
        raise type_clash(name, types)
    return list(types)


def _spells_times(table: Table, name: str, types: list[pa.DataType]) -> bool:
    if not any(map(is_text, types)):
        return False
    return kind_of_text(first_cells(table.fragments[0], name, 1).cast(pa.string())) not in (None, "number")


def _vector_width(table: Table, name: str, flag: str) -> int:
    for fragment in table.fragments:
        for batch in fragment.batches([name], 64):
            if len(present := batch.columns[name].drop_null()):
                if not (width := int(vector_lengths(present)[0].as_py())):
                    raise batch.refuse(0, f"column '{name}' holds an empty list. Give every row the same features.")
                return width
    raise InputError(f"{table.url}: column '{name}' is null in every row. Fill it, or name other {flag}.")


def refuse_unreadable_numbers(table: Table, name: str, or_else: str) -> None:
    if (cells := table.stats_of(name)).mostly_numbers:
        raise InputError(
            f"{table.url}: column '{name}' is mostly numbers, but {cells.odd!r} is not one that can be read. Write "
            f"numbers as 1234.5, several as [0.1, 0.2, 0.3], and leave a missing one empty{or_else}."
        )


def _refuse_numbers_as_text(table: Table, name: str, flag: str) -> None:
    """Refuses a text column that holds numbers, which would otherwise become categories in silence."""
    texts = table.head([name], 1000)[name].cast(pa.string()).drop_null()
    cells, or_names = CellStats().of(texts), f"or if its values are names, give it as {flag}."
    if cells.cells and (cells.mostly_numbers or {pa.float64(), pa.list_(pa.float64())} & set(cells.types)):
        raise InputError(f"{table.url}: column '{name}' is text that looks like numbers. Convert it, {or_names}")
    if len(vectors := texts.filter(pc.match_substring_regex(texts, "(?s)" + _NUMBERS_IN_A_ROW))) > len(texts) / 2:
        raise InputError(
            f"{table.url}: column '{name}' has several numbers in a cell, as in {str(vectors[0])[:40]!r}. Write a "
            f"whole list, as [0.1, 0.2, 0.3], {or_names}"
        )
