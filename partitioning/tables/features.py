"""Decides what kind of feature each column is, for nodes and edges alike: numbers, categories or timestamps."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from partitioning.formats.times import TimeKind
from partitioning.io import InputError
from partitioning.tables.cells import CellStats
from partitioning.tables.finding import first_values, has_column, table_with, time_kind, type_clash, types_of
from partitioning.tables.table import Table
from partitioning.tables.times import kind_of_text
from partitioning.tables.types import (
    CATEGORY,
    has_mark,
    is_list,
    is_moment,
    is_number,
    is_text,
    is_vector,
    is_words,
    plain,
)
from partitioning.tables.values import vector_lengths

_NUMBERS_IN_A_ROW = r"^([\w.]*[\[({])?[\[({\s]*N([\s,;|\[\]]+(N|\.\.\.))+([\])}].*)?$".replace(
    "N", r"[-+]?[0-9]*\.?[0-9]+\.?([eE][-+]?[0-9]+)?"
)
_ISO_DATE = r"^\s*[0-9]{4}-[0-9]{2}-[0-9]{2}"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\\.?"
_DATE_FORMS = [
    r"[0-9]{1,2}/[0-9]{1,2}/([0-9]{2}|[0-9]{4})",  # 01/26/2024
    r"[0-3]?[0-9][-.][0-3]?[0-9][-.](19|20)[0-9]{2}",  # 26.01.2024
    r"(19|20)[0-9]{2}[-/.][01]?[0-9][-/.][0-3]?[0-9]",  # 2024/1/26
    rf"[0-9]{{1,2}}[- ]?{_MONTH}[- ,]*[0-9]{{2,4}}",  # 26-Jan-24
    rf"{_MONTH} +[0-9]{{1,2}},? +([0-9:]+ )?[0-9]{{4}}",  # January 26, 2024
]
_OTHER_DATE = rf"(?i)^\s*([a-z]{{3,9}},? )?({'|'.join(_DATE_FORMS)})($|[ T:,])"
_SAMPLED_CELLS = 1000


@dataclass(frozen=True, kw_only=True)
class FeatureColumns:
    """The feature columns of a table."""

    features: dict[str, int] = field(default_factory=dict)  # the numeric ones, each with its number of values
    categories: list[str] = field(default_factory=list)
    lists: list[str] = field(default_factory=list)  # those of the categories that have several values a row
    timestamps: dict[str, TimeKind] = field(default_factory=dict)
    plain_codes: bool = True  # the category 5003.0 is read as 5003

    @property
    def width(self) -> int:
        return sum(self.features.values())

    @property
    def feature_names(self) -> list[str]:
        return [*self.features, *self.categories, *self.timestamps]

    def only(self, name: str) -> "FeatureColumns":
        """Returns what it knows of one column, in any letter case, under that `name`."""
        own = (
            name
            if name in self.features
            else next((own for own in self.feature_names if own.casefold() == name.casefold()), "")
        )
        return FeatureColumns(
            features={name: self.features[own]} if own in self.features else {},
            categories=[name] if own in self.categories else [],
            lists=[name] if own in self.lists else [],
            timestamps={name: self.timestamps[own]} if own in self.timestamps else {},
        )

    def features_within(self, table: Table) -> dict[str, Any]:
        """Returns its fields, with just the columns that one table has."""
        return {
            "features": {name: width for name, width in self.features.items() if has_column(table, name)},
            "categories": [name for name in self.categories if has_column(table, name)],
            "timestamps": {name: kind for name, kind in self.timestamps.items() if has_column(table, name)},
        }


def feature_columns(
    tables: list[Table],
    names: list[str],
    categorical: Collection[str],
    flags: tuple[str, str],
    most: int,
    trained: FeatureColumns | None = None,
) -> FeatureColumns:
    """Sorts the columns `names` by kind. `flags` name features and `categorical` ones; `most` limits the numbers.

    A column keeps the kind that it was `trained` with, whatever today's few cells look like.
    """
    found = FeatureColumns(plain_codes=trained is None or trained.plain_codes)
    for name in names:
        table = table_with(tables, name)
        known = trained.only(name) if trained else FeatureColumns()
        if name in categorical or known.categories or (not known.feature_names and _is_declared_category(table, name)):
            types = _feature_types(table, name, flags[1], categorical=True)
            found.categories.append(name)
            if known.lists or any(map(is_list, types)):
                found.lists.append(name)
            continue
        types = _feature_types(table, name, flags[0], categorical=False)
        has_text = any(map(is_text, types))
        cells = (
            first_values(table.fragments, name, _SAMPLED_CELLS)
            if has_text or known.timestamps or known.width > 1
            else None
        )
        is_empty = cells is not None and not len(cells)
        if known.timestamps and is_empty:
            found.timestamps.update(known.timestamps)
        elif known.features and (is_empty or has_text):
            found.features.update(known.features)
        elif any(map(is_moment, types)) or (has_text and (known.timestamps or holds_times(cells))):
            found.timestamps[name] = time_kind(table, name, flags[0])
        elif has_text or any(map(is_words, types)):
            found.categories.append(name)
            if has_text:
                _refuse_false_categories(table, name, cells, flags[1])
            else:
                found.lists.append(name)
        else:
            found.features[name] = _vector_width(table, name, flags[0]) if any(map(is_vector, types)) else 1
    if found.width > most:
        raise InputError(
            f"{tables[0].url} has {found.width:,} features a row, and the limit is {most:,}. Reduce them first."
        )
    return found


def _is_declared_category(table: Table, name: str) -> bool:
    """Returns whether a column has the dtype `category` of pandas, or the like, and holds no times."""
    fragment = table.fragments[0]
    there = fragment.find(name)
    if there is None or not has_mark(fragment.schema.field(there), CATEGORY):
        return False
    kind = plain(fragment.schema.field(there).type)
    return not holds_times(first_values(table.fragments, name, _SAMPLED_CELLS)) if is_text(kind) else is_number(kind)


def _feature_types(table: Table, name: str, flag: str, categorical: bool) -> list[pa.DataType]:
    """Returns the types that a column has in the table's files, which must be of one family."""

    def is_category(kind: pa.DataType) -> bool:
        return is_text(kind) or is_number(kind) or pa.types.is_date(kind)

    def is_categories(kind: pa.DataType) -> bool:
        return is_list(kind) and (is_category(kind.value_type) or pa.types.is_null(kind.value_type))

    families = [is_category, is_categories] if categorical else [is_text, is_number, is_vector, is_words, is_moment]

    def family(kind: pa.DataType) -> int | None:
        return next((at for at, fits in enumerate(families) if fits(kind)), None)

    expected = "text or integers, or lists of them" if categorical else "numbers, text, lists of either, or timestamps"
    types = types_of(table, name, flag, lambda kind: family(kind) is not None, expected)
    # A file whose lists are all empty does not say what they would hold.
    telling = [kind for kind in types if not (is_list(kind) and pa.types.is_null(kind.value_type))]
    if len(set(map(family, telling))) > 1 or (telling != list(types) and not all(map(is_list, types))):
        raise type_clash(name, types)
    return list(types)


def holds_times(cells: pa.Array) -> bool:
    """Returns whether most of some cells of text are dates or timestamps in ISO 8601."""
    cells = cells.drop_null().cast(pa.string())
    times = cells.filter(pc.match_substring_regex(cells, _ISO_DATE))
    return len(times) > len(cells) / 2 and kind_of_text(times[:1]) is not None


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


def _refuse_false_categories(table: Table, name: str, sample: pa.Array, flag: str) -> None:
    """Refuses a text column that holds dates or numbers, which would otherwise become categories in silence."""
    texts = sample.cast(pa.string())
    or_names = f"or if its values are names, give it as {flag}."
    dates = texts.filter(pc.match_substring_regex(texts, _OTHER_DATE))
    if len(dates) > len(texts) / 2:
        raise InputError(
            f"{table.url}: column '{name}' holds dates that are not in ISO 8601, such as {dates[0].as_py()!r}. Write "
            f"them as 2026-01-31 or 2026-01-31 14:05:00, {or_names}"
        )
    refuse_unreadable_numbers(table, name, f"; or name it in {flag}")
    cells = CellStats.of(texts)
    if cells.cells and (cells.mostly_numbers or {pa.float64(), pa.list_(pa.float64())} & set(cells.types)):
        raise InputError(f"{table.url}: column '{name}' is text that looks like numbers. Convert it, {or_names}")
    if len(vectors := texts.filter(pc.match_substring_regex(texts, "(?s)" + _NUMBERS_IN_A_ROW))) > len(texts) / 2:
        raise InputError(
            f"{table.url}: column '{name}' has several numbers in a cell, as in {str(vectors[0])[:40]!r}. Write a "
            f"whole list, as [0.1, 0.2, 0.3], {or_names}"
        )
