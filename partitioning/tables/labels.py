"""Decides whether a label holds classes or numbers to predict, alike for a node table and for a targets table."""

import re
from collections import Counter

import numpy as np
import pyarrow as pa

from partitioning.io import Flag, InputError, log
from partitioning.tables.cells import MISSING, NUMBER, converted_if_possible, like_numbers
from partitioning.tables.finding import type_clash, types_of
from partitioning.tables.fragments import read_batches
from partitioning.tables.label_words import are_yes_and_no
from partitioning.tables.table import Table
from partitioning.tables.types import is_list, is_number, is_text, plain
from partitioning.tables.values import as_float64

_FEW_CLASSES = 20
_NO_LABEL = {*MISSING, "?", "-", "-1", "unknown", "unk", "unlabelled", "unlabeled", "missing", "undefined", "tbd"}
_ERROR_CELL = re.compile(r"#[A-Z/0]+[!?]|Err:[0-9]+")  # of a spreadsheet
_MEND = "Write numbers as 1234.5, and leave the cell empty for no label."
_OR_CLASSES = "If its values are all classes, give ", Flag("task"), " classification."


def label_type(table: Table, name: str, flag: Flag, task: str | None) -> pa.DataType | None:
    """Returns int64, string or bool, or a list of one of them, or for numbers to predict float64.

    Whole floats, which pandas makes beside a null, are int64 unless the `task` is regression.
    """
    expected = "numbers, strings or booleans, or lists of them"
    types = types_of(table, name, flag, lambda kind: _stored_type(kind) is not None, expected)
    stored_types = {_stored_type(kind) for kind in types}
    if len(stored_types) > 1:
        raise type_clash(name, types)
    found = next(iter(stored_types), None)
    if found == pa.string():
        return _type_of_text(f"{table.url}: column '{name}'", table.label_counts, task)
    if found != pa.int64():
        return found
    has_floats = not all(map(pa.types.is_integer, types))
    if task == "regression" or (has_floats and _has_fractions(table, name)):
        return pa.float64()
    return found


def _stored_type(kind: pa.DataType) -> pa.DataType | None:
    """Returns the type that classes of any `kind` are stored as, or None if it cannot hold classes."""
    if is_list(kind):
        item = _stored_type(plain(kind.value_type))
        return None if item is None or is_list(item) else pa.list_(item)
    if pa.types.is_boolean(kind):
        return kind
    if is_text(kind):
        return pa.string()
    return pa.int64() if is_number(kind) else None


def _has_fractions(table: Table, name: str) -> bool:
    for batch in read_batches(table.fragments, [name], 1 << 16):
        numbers = as_float64(batch.columns[name])
        if ((numbers != numbers.round()) & ~np.isnan(numbers)).any():
            return True
    return False


def _type_of_text(where: str, counts: dict[str, int], task: str | None) -> pa.DataType:
    """Returns the type of a label that came as text, given the count of each of its values."""
    words = sorted(counts, key=lambda word: (-counts[word], word))
    if task == "regression":
        if converted_if_possible(pa.array(words, pa.string()), pa.float64()) is None:
            odd = next((word for word in words if not NUMBER.fullmatch(word)), words[0])
            raise InputError(
                f"{where} holds {odd!r}, and ", Flag("task"), f" regression needs a number for each label. {_MEND}"
            )
        return pa.float64()
    if task is None:
        _refuse_damaged_numbers(where, words, counts)
        _refuse_false_classes(where, words)
    _warn_about_classes(words)
    return pa.string()


def _refuse_damaged_numbers(where: str, words: list[str], counts: dict[str, int]) -> None:
    """Refuses numbers that one bad cell, or their spelling, would turn into a class each."""
    is_number_like = like_numbers(pa.array(words, pa.string())).to_pylist()
    numbers = [word for word, flag in zip(words, is_number_like, strict=True) if flag]
    if sum(counts[word] for word in numbers) <= sum(counts.values()) / 2:
        return
    unreadable = [word for word in numbers if not NUMBER.fullmatch(word)]
    others = [word for word, flag in zip(words, is_number_like, strict=True) if not flag]
    has_fractions = any(re.fullmatch(r"-?(0|[1-9][0-9]*)\.[0-9]*[1-9][0-9]*", word) for word in numbers)
    are_many = len(numbers) > _FEW_CLASSES
    if unreadable or (others and (has_fractions or are_many)):
        odd = others[0] if len(others) > len(unreadable) else unreadable[0]
        raise InputError(f"{where} is mostly numbers, but {odd!r} is not one that can be read. {_MEND} ", *_OR_CLASSES)
    if has_fractions and are_many:
        raise InputError(
            f"{where} is text that holds numbers, such as {numbers[0]!r}. To predict them, give ",
            *(Flag("task"), " regression. ", *_OR_CLASSES),
        )


def _refuse_false_classes(where: str, words: list[str]) -> None:
    """Refuses a value that would be a class of its own, and is a gap in the labels or another class spelt otherwise."""
    gaps = [word for word in words if word.strip().casefold() in _NO_LABEL or _ERROR_CELL.fullmatch(word)]
    classes = [word for word in words if word not in gaps]
    are_numbers = len(classes) > 1 and all(map(NUMBER.fullmatch, classes))
    for word in gaps:
        if are_numbers or are_yes_and_no(classes) or _ERROR_CELL.fullmatch(word):
            raise InputError(
                f"{where} holds {word!r}, which may mean a class or no label. Leave the cell empty for no label. ",
                *_OR_CLASSES,
            )
    spellings = Counter(word.strip().casefold() for word in words)
    repeated = [folded for folded, count in spellings.items() if count > 1]
    if repeated and len(spellings) > 1:
        alike = [word for word in words if word.strip().casefold() == repeated[0]]
        raise InputError(
            f"{where} holds {alike[0]!r} and {alike[1]!r}, which differ only in letter case or blanks. Spell each "
            f"class in one way. ",
            *_OR_CLASSES,
        )


def _warn_about_classes(words: list[str]) -> None:
    """Warns of classes that may mean no label, several labels, or another class."""
    for word in words:
        if word.strip().casefold() in _NO_LABEL:
            log.warning("%r is read as a class. If it means no label, write null or an empty cell.", word)
    spellings = Counter(word.strip().casefold() for word in words)
    alike = [word for word in words if spellings[word.strip().casefold()] > 1]
    if alike:
        log.warning("The classes %s differ only in letter case or blanks. Each is a class of its own.", alike[:4])
    joined = [word for word in words if re.search(r"^\[|[|;]|^\d+([, ]+\d+)+$", word)]
    if joined:
        log.warning("%r is read as one class. To give a node several labels, write a list, as in [a, b].", joined[0])
