"""Counts the values of a label that is text, and decides which of them, such as NA, stand for no label."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

import pyarrow.compute as pc

from partitioning.io import log
from partitioning.tables.cells import MISSING
from partitioning.tables.fragments import Fragment, read_batches

_YES_AND_NO = [{"yes", "no"}, {"y", "n"}, {"true", "false"}, {"t", "f"}, {"1", "0"}, {"positive", "negative"}]
_MOST_COUNTED = 100_000  # far more than a model may have classes


def with_label_blanks(fragments: list[Fragment], label: str) -> tuple[list[Fragment], dict[str, int]]:
    """Returns fragments that read words such as NA in a label of text as null, and the count of each other value."""
    if not label:
        return fragments, {}
    counts = Counter[str]()
    for batch in read_batches([fragment for fragment in fragments if fragment.holds_text(label)], [label], 1 << 18):
        found = pc.value_counts(batch.columns[label].drop_null())
        counts.update(dict(zip(found.field("values").to_pylist(), found.field("counts").to_pylist(), strict=True)))
        if len(counts) > _MOST_COUNTED:
            break
    del counts[""]
    blanks = _words_for_no_label(counts)
    if not blanks:
        return fragments, dict(counts)
    rows = sum(counts.pop(word) for word in blanks)
    log.warning("%s rows have %r in column '%s', which is read as no label.", f"{rows:,}", blanks[0], label)
    marked = [
        replace(fragment, blanks={str(fragment.find(label)): blanks}) if fragment.holds_text(label) else fragment
        for fragment in fragments
    ]
    return marked, dict(counts)


def _words_for_no_label(words: Collection[str]) -> list[str]:
    blanks = [word for word in words if word.strip().casefold() in MISSING]
    classes = [word for word in words if word not in blanks]
    if are_yes_and_no(classes):
        return blanks
    # None is a class beside Mild and Severe, and NA beside EU.
    blanks = [word for word in blanks if word.strip().casefold() != "none"]
    if any(re.fullmatch("[A-Z]{2}", word) for word in classes) and all(map(str.isupper, classes)):
        blanks = [word for word in blanks if word != "NA"]
    return blanks


def are_yes_and_no(words: Collection[str]) -> bool:
    """Returns whether some classes are the two answers to a question, in any letter case."""
    return {word.strip().casefold() for word in words} in _YES_AND_NO
