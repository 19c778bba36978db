"""Decides which of two classes `score` is the probability of."""

import re
from collections.abc import Sequence
from typing import Any

_YES_WORDS = {"true", "yes", "positive", "pos"}
_NO_WORDS = {"false", "no", "negative", "neg", "none", "0"}
# These say yes and no only as a pair: "f" beside "m" does not, and nor does 1 beside 2.
_YES = _YES_WORDS | {"t", "y", "1", "+1", "+", "p", "on"}
_NO = _NO_WORDS | {"f", "n", "-1", "-", "off"}
_NEGATIONS = ("no", "non", "not", "isnot", "didnot")


def choose_positive(names: Sequence[Any], counts: Sequence[int], wanted: object = None) -> int:
    """Returns the number of the `wanted` class, or else of the one whose name says yes, or else of the rarer."""
    number = find_class(names, wanted)
    if number is None:
        number = positive_by_name(names)
    if number is None:
        number = 1 if counts[1] <= counts[0] else 0
    return number


def find_class(names: Sequence[Any], wanted: object) -> int | None:
    """Returns the number of the class that `wanted` spells, if there is one.

    A flag is text, and a table's `t` or `1.0` may have been read as True or 1. So those spellings match too.
    """
    if wanted is None:
        return None
    for spelling in (str, _plain, _truth):
        matches = [number for number, name in enumerate(names) if spelling(name) == spelling(wanted)]
        if len(matches) == 1:
            return matches[0]
    return None


def positive_by_name(names: Sequence[Any]) -> int | None:
    """Returns the number of the class that says yes, as in t and f, or churned and not_churned. None if neither."""
    found = [number for number in (0, 1) if _says_yes(_plain(names[number]), _plain(names[1 - number]))]
    return found[0] if len(found) == 1 else None


def _says_yes(name: str, other: str) -> bool:
    if name in _YES_WORDS or other in _NO_WORDS or (name in _YES and other in _NO):
        return True
    letters = re.sub(r"[\W_]", "", name)
    return re.sub(r"[\W_]", "", other) in [negation + letters for negation in _NEGATIONS]


def _plain(name: object) -> str:
    return re.sub(r"^([+-]?[0-9]+)\.0*$", r"\1", str(name).strip().casefold())


def _truth(name: object) -> bool | str:
    text = _plain(name)
    return text in _YES if text in _YES | _NO else text
