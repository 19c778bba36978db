"""Decides what kind of feature each column is, for nodes and edges alike: numbers, categories, text or timestamps."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partitioning.formats.times import TimeKind
from partitioning.io import Flag, InputError
from partitioning.tables.cells import CellStats
from partitioning.tables.finding import first_values, has_column, table_with, time_kind, type_clash, types_of
from partitioning.tables.fragments import Batch
from partitioning.tables.table import Table
from partitioning.tables.times import kind_of_text
from partitioning.tables.types import CATEGORY, has_mark, is_list, is_moment, is_number, is_text, is_vector, is_words
from partitioning.tables.values import read_text, vector_lengths
from partitioning.tables.words import is_free_text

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
_MOST_COMPARED_CELLS = 1 << 17

TextLookup = Callable[[pa.Array], np.ndarray]
"""From some texts, none of which is null, to a text model's vectors [texts, width]."""


class FeatureRules(NamedTuple):
    """What differs between the features of nodes and those of edges."""

    flag: Flag  # that names them
    categorical_flag: Flag
    text_flag: Flag
    most_numbers: int  # in a row


NODE_FEATURES = FeatureRules(Flag("feature_columns"), Flag("categorical_columns"), Flag("text_columns"), 100_000)
EDGE_FEATURES = FeatureRules(
    Flag("edge_feature_columns"), Flag("edge_categorical_columns"), Flag("edge_text_columns"), 4096
)


@dataclass(frozen=True, kw_only=True)
class FeatureColumns:
    """The feature columns of a table."""

    features: dict[str, int] = field(default_factory=dict)  # the numeric ones, each with its number of values
    categories: list[str] = field(default_factory=list)
    lists: list[str] = field(default_factory=list)  # those of the categories that have several values a row
    texts: list[str] = field(default_factory=list)  # that are read word by word
    encoded: list[str] = field(default_factory=list)  # those of the numeric ones that a text model makes of text
    text_vectors: TextLookup | None = None  # for those, once it has made them
    timestamps: dict[str, TimeKind] = field(default_factory=dict)
    plain_codes: bool = True  # the category 5003.0 is read as 5003

    @property
    def width(self) -> int:
        return sum(self.features.values())

    @property
    def feature_names(self) -> list[str]:
        return [*self.features, *self.categories, *self.texts, *self.timestamps]

    def with_text_as_vectors(self, width: int) -> Self:
        """Returns these columns with `width` numbers in place of each text."""
        return replace(self, features=self.features | dict.fromkeys(self.texts, width), encoded=self.texts, texts=[])

    def with_vectors(self, batch: Batch) -> Batch:
        """Replaces a batch's `encoded` columns with the leading values of their vectors. A missing text's are NaN."""
        columns = dict(batch.columns)
        for name in self.encoded:
            assert self.text_vectors
            width = self.features[name]
            texts = read_text(batch, name).dictionary_encode()
            vectors = np.full((len(texts.dictionary) + 1, width), np.nan, np.float32)
            vectors[:-1] = self.text_vectors(texts.dictionary)[:, :width]
            rows = vectors[texts.indices.fill_null(-1).to_numpy()]
            columns[name] = pa.FixedSizeListArray.from_arrays(rows.ravel(), width)
        return replace(batch, columns=columns)

    def only(self, name: str) -> "FeatureColumns":
        """Returns what it knows of one column, in any letter case, under that `name`."""
        own = name
        if name not in self.features:
            own = next((known for known in self.feature_names if known.casefold() == name.casefold()), "")
        return FeatureColumns(
            features={name: self.features[own]} if own in self.features else {},
            categories=[name] if own in self.categories else [],
            lists=[name] if own in self.lists else [],
            texts=[name] if own in self.texts else [],
            timestamps={name: self.timestamps[own]} if own in self.timestamps else {},
        )

    def features_within(self, table: Table) -> dict[str, Any]:
        """Returns its fields, with just the columns that one table has."""
        return {
            "features": {name: width for name, width in self.features.items() if has_column(table, name)},
            "categories": [name for name in self.categories if has_column(table, name)],
            "texts": [name for name in self.texts if has_column(table, name)],
            "encoded": [name for name in self.encoded if has_column(table, name)],
            "timestamps": {name: kind for name, kind in self.timestamps.items() if has_column(table, name)},
        }


def feature_columns(
    tables: list[Table],
    names: list[str],
    categorical: Collection[str],
    texts: Collection[str],
    rules: FeatureRules,
    trained: FeatureColumns | None = None,
) -> FeatureColumns:
    """Sorts columns by their kind.

    Args:
        tables: One table, or several that are joined on the id.
        names: All feature columns.
        categorical: Those of them that the user has declared to be categories.
        texts: Those that the user has declared to be text.
        rules: Those of nodes, or of edges.
        trained: The kinds that a model was trained with. A column keeps its own, whatever today's few cells look like.
    """
    found = FeatureColumns(plain_codes=trained is None or trained.plain_codes)
    for name in names:
        table = table_with(tables, name)
        known = trained.only(name) if trained else FeatureColumns()
        if name in texts:
            column = _text(table, name, categorical, rules, known)
        elif (
            name in categorical or known.categories or (not known.feature_names and _is_declared_category(table, name))
        ):
            types = _feature_types(table, name, rules.categorical_flag, categorical=True)
            column = _category(name, is_a_list=bool(known.lists) or any(map(is_list, types)))
        else:
            column = _by_content(table, name, rules, known)
        found.features.update(column.features)
        found.categories.extend(column.categories)
        found.lists.extend(column.lists)
        found.texts.extend(column.texts)
        found.timestamps.update(column.timestamps)
    if found.width > rules.most_numbers:
        raise InputError(
            f"{tables[0].url} has {found.width:,} features a row, and the limit is {rules.most_numbers:,}. Reduce them "
            "first."
        )
    return found


def _category(name: str, is_a_list: bool) -> FeatureColumns:
    return FeatureColumns(categories=[name], lists=[name] if is_a_list else [])


def _text(
    table: Table, name: str, categorical: Collection[str], rules: FeatureRules, known: FeatureColumns
) -> FeatureColumns:
    if name in categorical:
        raise InputError(
            f"Column '{name}' is in both ", rules.text_flag, " and ", rules.categorical_flag, ". Keep it in one."
        )
    types = types_of(table, name, rules.text_flag, lambda kind: is_text(kind) or is_number(kind), "text")
    # A model's later tables may have few cells, which look like numbers. So does an empty column of pandas.
    if not known.texts and all(map(is_number, types)) and len(first_values(table.fragments, name, 1)):
        raise InputError(
            f"{table.url}: column '{name}' holds numbers. Move it from ", rules.text_flag, " to ", rules.flag, "."
        )
    return FeatureColumns(texts=[name])


def _by_content(table: Table, name: str, rules: FeatureRules, known: FeatureColumns) -> FeatureColumns:
    """Returns the kind of one column that is not declared a category. `known` is its kind in training, if any."""
    types = _feature_types(table, name, rules.flag, categorical=False)
    has_text = any(map(is_text, types))
    cells = None
    if has_text or known.timestamps or known.width > 1:
        cells = first_values(table.fragments, name, _SAMPLED_CELLS)
    is_empty = cells is not None and not len(cells)
    if (known.timestamps and is_empty) or (known.features and (is_empty or has_text)):
        return known
    if any(map(is_moment, types)) or (has_text and (known.timestamps or holds_times(cells))):
        return FeatureColumns(timestamps={name: time_kind(table, name, rules.flag)})
    if has_text:
        _refuse_false_categories(table, name, cells, rules.categorical_flag)
        _refuse_free_text(table, name, cells, rules)
        return _category(name, is_a_list=False)
    if any(map(is_words, types)):
        return _category(name, is_a_list=True)
    width = _vector_width(table, name, rules.flag) if any(map(is_vector, types)) else 1
    return FeatureColumns(features={name: width})


def _is_declared_category(table: Table, name: str) -> bool:
    """Returns whether a column has the dtype `category` of pandas, or the like, and holds no times."""
    fragment = table.fragments[0]
    own_name = fragment.find(name)
    if own_name is None or not has_mark(fragment.schema.field(own_name), CATEGORY):
        return False
    if fragment.holds_text(name):
        return not holds_times(first_values(table.fragments, name, _SAMPLED_CELLS))
    return is_number(fragment.type_of(name))


def _feature_types(table: Table, name: str, flag: Flag, categorical: bool) -> list[pa.DataType]:
    """Returns the types that a column has in the table's files, which must be of one family."""

    def is_category(kind: pa.DataType) -> bool:
        return is_text(kind) or is_number(kind) or pa.types.is_date(kind)

    def is_categories(kind: pa.DataType) -> bool:
        return is_list(kind) and (is_category(kind.value_type) or pa.types.is_null(kind.value_type))

    families = [is_category, is_categories] if categorical else [is_text, is_number, is_vector, is_words, is_moment]

    def family(kind: pa.DataType) -> int | None:
        return next((number for number, fits in enumerate(families) if fits(kind)), None)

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


def _vector_width(table: Table, name: str, flag: Flag) -> int:
    for fragment in table.fragments:
        for batch in fragment.batches([name], 64):
            present = batch.columns[name].drop_null()
            if not len(present):
                continue
            width = int(vector_lengths(present)[0].as_py())
            if not width:
                raise batch.refuse(0, f"column '{name}' holds an empty list. Give every row the same features.")
            return width
    raise InputError(f"{table.url}: column '{name}' is null in every row. Fill it, or name other ", flag, ".")


def refuse_unreadable_numbers(table: Table, name: str, categorical_flag: Flag | None = None) -> None:
    """Refuses a column of text that is mostly numbers. If it may be a category instead, the message says how."""
    stats = table.stats_of(name)
    if stats.mostly_numbers:
        raise InputError(
            f"{table.url}: column '{name}' is mostly numbers, but {stats.odd!r} is not one that can be read. Write "
            "numbers as 1234.5, several as [0.1, 0.2, 0.3], and leave a missing one empty.",
            *(_if_categories(categorical_flag) if categorical_flag else ()),
        )


def _if_categories(flag: Flag) -> tuple[str | Flag, ...]:
    return " If its values are categories, name it in ", flag, "."


def _refuse_free_text(table: Table, name: str, sample: pa.Array, rules: FeatureRules) -> None:
    """Refuses titles and the like. The names of products may look so in a few rows, but in many they repeat."""
    if not is_free_text(sample.cast(pa.string())):
        return
    pieces = []
    batches = (batch for fragment in table.fragments for batch in fragment.batches([name], 1 << 12))
    for batch in batches:
        cells = batch.columns[name].cast(pa.large_string())
        pieces.append(cells.filter(pc.not_equal(cells, "")))
        if sum(map(len, pieces)) >= _MOST_COMPARED_CELLS:
            break
    if is_free_text(pa.concat_arrays(pieces)):
        raise InputError(
            f"{table.url}: column '{name}' is free text, such as {sample[0].as_py()[:60]!r}. As a category it would "
            "add nothing, since most values occur once. Move it from ",
            *(rules.flag, " to ", rules.text_flag, "."),
            *_if_categories(rules.categorical_flag),
        )


def _refuse_false_categories(table: Table, name: str, sample: pa.Array, flag: Flag) -> None:
    """Refuses a text column that holds dates or numbers, which would otherwise become categories in silence."""
    texts = sample.cast(pa.string())
    where = f"{table.url}: column '{name}'"
    dates = texts.filter(pc.match_substring_regex(texts, _OTHER_DATE))
    if len(dates) > len(texts) / 2:
        raise InputError(
            f"{where} holds dates that are not in ISO 8601, such as {dates[0].as_py()!r}. Write them as 2026-01-31 or "
            "2026-01-31 14:05:00.",
            *_if_categories(flag),
        )
    refuse_unreadable_numbers(table, name, flag)
    stats = CellStats.of(texts)
    if stats.cells and (stats.mostly_numbers or {pa.float64(), pa.list_(pa.float64())} & set(stats.types)):
        raise InputError(
            f"{where} is text that looks like numbers, such as {texts[0].as_py()[:40]!r}. Convert it to numbers.",
            *_if_categories(flag),
        )
    vectors = texts.filter(pc.match_substring_regex(texts, "(?s)" + _NUMBERS_IN_A_ROW))
    if len(vectors) > len(texts) / 2:
        raise InputError(
            f"{where} has several numbers in a cell, as in {vectors[0].as_py()[:40]!r}. Write a whole list, as "
            "[0.1, 0.2, 0.3].",
            *_if_categories(flag),
        )
