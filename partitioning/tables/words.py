"""Splits text into words, for nodes and edges alike, and tells free text from the names of categories."""

import functools
import re
import unicodedata
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MAX_CHARACTERS = 10_000  # of a text. The rest is not read.
# Thai, Lao, Burmese, Khmer, Japanese and Chinese have no blanks between their words.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_UNSPACED_RUN = re.compile(f"[{_UNSPACED}]+")
_MARKS = "\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u0900-\u0963\u0966-\u0dff"  # accents and vowel signs, which \w lacks
# As in scikit-learn, a word has at least two letters or digits.
_WORD = rf"[\w{_MARKS}{_UNSPACED}]{{2,}}|[{_UNSPACED}]"
_ROUGH_WORD = rf"[{_UNSPACED}]{{2,3}}|[^\s{_UNSPACED}]+"
_FEWEST_CELLS = 8
_FEWEST_WORDS = 3


def words_of(text: str) -> list[str]:
    """Returns a text's words in lower case. In a script without blanks, each two adjacent characters are a word."""
    return _analyzer()(text)


@functools.cache
def _analyzer() -> Callable[[str], list[str]]:
    from sklearn.feature_extraction.text import CountVectorizer  # tables without text need no scikit-learn

    analyzer: Callable[[str], list[str]]
    analyzer = CountVectorizer(preprocessor=_normalized, token_pattern=_WORD).build_analyzer()
    return analyzer


def _normalized(text: str) -> str:
    return _UNSPACED_RUN.sub(_character_pairs, unicodedata.normalize("NFKC", text).lower())


def _character_pairs(run: re.Match[str]) -> str:
    characters = run[0]
    pairs = [characters[start : start + 2] for start in range(max(len(characters) - 1, 1))]
    return f" {' '.join(pairs)} "


def is_free_text(cells: pa.Array) -> bool:
    """Returns whether most cells have several words and occur only once, so that as categories they say nothing."""
    if len(cells) < _FEWEST_CELLS:
        return False
    num_words = pc.count_substring_regex(pc.utf8_slice_codeunits(cells, 0, 200), _ROUGH_WORD).to_numpy()
    if np.median(num_words) < _FEWEST_WORDS:
        return False
    counts = pc.value_counts(cells).field("counts").to_numpy()
    return bool((counts == 1).sum() > len(cells) / 2)
