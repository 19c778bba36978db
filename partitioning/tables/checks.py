"""Warnings about columns that can be read, but may not be meant as they are read. They go by a table's first rows."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from partitioning.io import Flag, InputError, TableSettings, listed, log
from partitioning.tables.columns import EdgeColumns, NodeColumns
from partitioning.tables.features import holds_times
from partitioning.tables.finding import PANDAS_INDEX, first_values
from partitioning.tables.splits import SAMPLED_ROWS, split_of_flag
from partitioning.tables.table import Table
from partitioning.tables.types import is_moment, is_number, is_text, is_vector, plain
from partitioning.tables.values import MIN_WEIGHT, as_float64
from partitioning.tables.words import is_free_text

_TEXT_ROWS = 1000
_EDGE_ROWS = 1 << 18
_SPLIT_WORDS = {"split", "set", "subset", "fold", "kfold", "mask"}
_TIME_WORDS = {"time", "timestamp", "ts", "t", "date", "datetime", "at", "epoch", "unixtime", "created", "updated"}
_LABEL_WORDS = {"label", "labels", "target", "y", "class", "outcome", "truth"}
PEOPLE = {"user", "customer", "client", "member", "buyer", "shopper", "visitor", "account"}
GOODS = {"item", "product", "sku", "stock", "asin", "isbn", "movie", "book", "song", "track", "video", "article", "ad"}
GOODS |= {"shop", "store", "merchant", "business", "restaurant", "hotel", "game", "course", "artist"}
_ROLE = re.compile(r"src|dst|source|target|dest(ination)?|from|to|start|end|head|tail|node|vertex|ids?|\b[a-z]\b|\d")


def warn_about_nodes(tables: list[Table], columns: NodeColumns, settings: TableSettings) -> None:
    """Warns of numeric columns that go unused, and of one that may be a split but cannot be read as one."""
    unused = [name for table in tables for name in _unused_numbers(table, columns.names)]
    if unused:
        advice = "See" if columns.label else "If one is the label, give it as --label-column. For the others, see"
        log.warning("Numeric columns that are not used as features: %s. %s --feature-columns.", listed(unused), advice)
    texts = [name for table in tables for name in _unused_free_text(table, columns.names)]
    if texts:
        log.warning("Text columns that are not used as features: %s. See --text-columns.", listed(texts))
    names = [name for table in tables for name in table.fragments[0].schema.names if name not in columns.names]
    splits = [name for name in names if split_of_flag(name) is not None or name.casefold() in _SPLIT_WORDS]
    if splits and not columns.split.names and settings.split_column is None:
        log.warning(
            "The split is by a hash of the id, not by %s. To use your own split, give --split-column a column of the "
            "words train, val and test.",
            listed(splits, 3),
        )


def check_weights(table: Table, columns: EdgeColumns) -> None:
    """Refuses weights that are all too small for float32 to tell apart."""
    if not columns.weight or not table.rows:
        return
    weights = as_float64(table.head([columns.weight], _EDGE_ROWS)[columns.weight])
    positive = weights[weights > 0]
    if len(positive) and positive.max() < MIN_WEIGHT:
        raise InputError(
            f"{table.url}: the weights in column '{columns.weight}', such as {positive[0]:g}, are too small for "
            "float32. A weighted mean stays the same if all are multiplied by one number."
        )


def warn_about_edges(table: Table, columns: EdgeColumns, typed: bool, has_nodes: bool) -> None:
    """Warns of weights and times that go unused, and of two kinds of node whose ids overlap.

    Where the columns' names leave no doubt that those are two kinds, and no node table lists both, that is refused.
    """
    unused = [] if columns.weight or columns.feature_names else _unused_numbers(table, columns.names)
    if unused:
        log.warning(
            "The edges have no weights or features. To use %s, give --weight-column or --edge-feature-columns.",
            listed(unused, 3),
        )
    if not table.rows:
        return
    warn_of_unused_times(table, columns, "--time-column ")
    if not typed:
        _check_one_kind_of_node(table, columns, has_nodes)


def warn_of_unused_times(table: Table, columns: EdgeColumns, how_to_name: str) -> None:
    """`how_to_name` is what a column's name follows in the advice: a flag, or a schema's key."""
    times = [] if columns.time or not table.rows else _unused_times(table, columns.names)
    if times:
        log.warning(
            f"{table.url} has times in '{times[0]}', which are not used. This risks leakage: every label sees all "
            "edges, later ones too, and recommendations are scored on a random holdout, so scores may be too high. To "
            f"predict what happens next, give {how_to_name}{times[0]}, and any labels with their times in --targets."
        )


def _check_one_kind_of_node(table: Table, columns: EdgeColumns, has_nodes: bool) -> None:
    src = table.fragments[0].find(columns.src) or columns.src
    dst = table.fragments[0].find(columns.dst) or columns.dst
    if not _seem_two_kinds(src, dst):
        return
    first_rows = table.head([columns.src, columns.dst], _EDGE_ROWS)
    src_ids, dst_ids = (pc.unique(ids.cast(pa.string())) for ids in first_rows.values())
    shared = pc.is_in(src_ids.drop_null(), dst_ids).true_count
    if not shared:
        return
    found = f"{shared:,} ids are in both '{src}' and '{dst}'"
    if not has_nodes and (_is_person_and_thing(src, dst) or _is_person_and_thing(dst, src)):
        raise InputError(
            f"{table.url}: {found}, so two different things would become one node.",
            *(" Name the two kinds with ", Flag("src_type"), " and ", Flag("dst_type")),
            ", or if they are one kind, give both the same name.",
        )
    saw_all_rows = table.rows <= min(_EDGE_ROWS, table.fragments[0].rows)
    log.warning(
        "%s, and each of them is one node. If the columns hold two kinds of thing, name the kinds with --src-type and "
        "--dst-type to keep them apart.",
        found if saw_all_rows else f"At least {found}",
    )


def _is_person_and_thing(first: str, second: str) -> bool:
    """Returns whether two column names are like user_id and item_id, and unlike user_id and merchant_user_id."""
    first_words = _words_of(first)
    second_words = _words_of(second)
    is_person = first_words & PEOPLE and not first_words & GOODS
    is_thing = second_words & GOODS and not second_words & PEOPLE
    return bool(is_person and is_thing)


def _seem_two_kinds(src: str, dst: str) -> bool:
    """Guesses from two column names: true for user_id and item_id, false for from and to, or follower and followed."""
    stems = [re.sub(r"\W", "", _ROLE.sub("", name.casefold().replace("_", " "))) for name in (src, dst)]
    return all(stems) and stems[0][:3] != stems[1][:3] and stems[0][-4:] != stems[1][-4:]


def _words_of(name: str) -> set[str]:
    """Splits a name such as created_at or InvoiceDate into its words, in lower case."""
    return {word.casefold() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)}


def _unused_types(table: Table, names: list[str]) -> dict[str, pa.DataType]:
    fragment = table.fragments[0]
    used = {fragment.find(name) for name in names} | PANDAS_INDEX
    return {field.name: plain(field.type) for field in fragment.schema if field.name not in used}


def _unused_times(table: Table, names: list[str]) -> list[str]:
    """Lists the columns that seem to hold times, by their type, their text or their name, and are not among `names`."""
    types = _unused_types(table, names)
    text_columns = [name for name in table.fragments[0].readable_names if name in types and is_text(types[name])]
    first_rows = table.head(text_columns, SAMPLED_ROWS)
    found = [name for name, kind in types.items() if is_moment(kind)]
    found += [name for name, cells in first_rows.items() if holds_times(cells)]
    return found + [name for name in types if name not in found and _words_of(name) & _TIME_WORDS]


def _unused_free_text(table: Table, names: list[str]) -> list[str]:
    texts = [name for name, kind in _unused_types(table, names).items() if is_text(kind)]
    texts = [name for name in texts if name not in table.fragments[0].unsaved]  # as a frame's unused columns are
    return [name for name in texts if is_free_text(first_values(table.fragments, name, _TEXT_ROWS))]


def _unused_numbers(table: Table, names: list[str]) -> list[str]:
    """Lists the columns that could have been features or weights, and are not among `names`.

    One whose name speaks of a label, a split or a time is left out, since as a feature it would leak.
    """
    found = []
    for name, kind in _unused_types(table, names).items():
        would_leak = _words_of(name) & (_LABEL_WORDS | _SPLIT_WORDS | _TIME_WORDS) or split_of_flag(name) is not None
        if (is_number(kind) or is_vector(kind)) and not would_leak:
            found.append(f"column {name}" if name.isdecimal() else name)
    return found
