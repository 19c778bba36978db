"""Text columns of nodes, as TF-IDF: an input for each word, which is larger for a word that few texts have.

A store keeps such rows sparse. Where a batch cannot, they are reduced to their leading singular vectors, which is known
as latent semantic analysis.

The words of an edge are read as categories, by `HashedCategoryEncoder`. The vectors of --text-model are numbers.
"""

import base64
import collections
import math
from collections.abc import Iterator
from typing import Any, NotRequired, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from partitioning.formats.graph import ID_HASH, text_column
from partitioning.formats.id_hashes import hash_ids, mix
from partitioning.io import log
from partitioning.tables.words import words_of
from pipeline.config.sizing import MAX_WORDS, TEXT_COMPONENTS
from pipeline.encoders.column_encoder import ColumnEncoder, TrainingTable
from pipeline.encoders.columns import Columns, ColumnSchema, Strings
from pipeline.encoders.table_encoder import join_columns
from pipeline.stores.encoded import MOST_SPARSE_DENSITY

_MOST_TEXTS = 100_000  # this and the next bound the sample that a vocabulary is fitted to
_MOST_BYTES = 1 << 25
_MOST_DENSE_WORDS = 1024  # of texts that have too many of them for sparse rows
_MOST_REDUCED_WORDS = 4096
_MOST_REDUCED_TEXTS = 20_000


class Vocabulary(TypedDict):
    """What a manifest keeps of one text column."""

    words: list[str]  # the most common first
    idf: list[float]
    components: NotRequired[str]  # if it is reduced: a matrix [words, outputs] of float16, in base64


class TextEncoder(ColumnEncoder):
    """Gives each common word of a node's text its TF-IDF weight. A missing text has no words."""

    @classmethod
    def choose(cls, table: TrainingTable) -> dict[str, Vocabulary] | None:
        if table.schema.is_of_edges or not table.schema.texts:
            return None
        samples = {name: _sample_texts(table, name) for name in table.schema.texts}
        # One worker fits them, since the singular vectors would be rounded differently on other machines.
        vocabularies = _fit(table, samples) if table.group.rank == 0 else None
        return table.group.all_gather_object(vocabularies)[0]

    def __init__(self, schema: ColumnSchema, vocabularies: dict[str, Vocabulary]) -> None:
        super().__init__(schema, vocabularies)
        self._vectorizers = {}
        self._components = {}
        self.names = []
        for name, vocabulary in vocabularies.items():
            if not vocabulary["words"]:
                continue
            self._vectorizers[name] = _vectorizer(vocabulary)
            if "components" in vocabulary:
                values = np.frombuffer(base64.b64decode(vocabulary["components"]), "<f2")
                self._components[name] = values.astype(np.float32).reshape(len(vocabulary["words"]), -1)
                self.names += [name] * self._components[name].shape[1]
            else:
                self.names += [f"{name}: {word}" for word in vocabulary["words"]]
        self.is_sparse = not self._components  # standardising would undo the weights of words

    def forward(self, columns: Columns) -> Tensor:
        parts = []
        for name, vectorizer in self._vectorizers.items():
            texts = _as_list(columns.text(name))
            weights = vectorizer.transform(texts or [""])[: len(texts)]  # scikit-learn refuses no rows
            rows = weights @ self._components[name] if name in self._components else weights.toarray()
            parts.append(torch.from_numpy(rows))
        return join_columns(parts)

    def profile(self, columns: Columns) -> tuple[list[str], np.ndarray]:
        """Returns, for each column, 1 where the model knows at least half of a text's words, and otherwise NaN."""
        is_readable = []
        for name, vectorizer in self._vectorizers.items():
            flags = []
            for words in map(words_of, _as_list(columns.text(name))):
                num_known = sum(word in vectorizer.vocabulary for word in words)
                flags.append(2 * num_known >= max(len(words), 1))
            is_readable.append(flags)
        return list(self._vectorizers), np.where(np.column_stack(is_readable), 1.0, np.nan)


def _as_list(column: Strings) -> list[str]:
    texts: list[str] = column.fill_null("").to_pylist()
    return texts


def _vectorizer(vocabulary: Vocabulary) -> Any:
    from sklearn.feature_extraction.text import TfidfVectorizer  # tables without text need no scikit-learn

    places = {word: place for place, word in enumerate(vocabulary["words"])}
    vectorizer = TfidfVectorizer(analyzer=words_of, vocabulary=places, sublinear_tf=True, dtype=np.float32)
    vectorizer.idf_ = np.array(vocabulary["idf"], np.float32)
    return vectorizer


def _training_texts(table: TrainingTable, name: str) -> Iterator[tuple[pa.Array, np.ndarray]]:
    """Yields, for each shard, the texts of training rows and a hash of each. A node's versions count a text once."""
    for node_set, shard, mask in table.masks():
        rows = node_set.read(shard, [ID_HASH, text_column(name)]).filter(mask).drop_null()
        texts = rows[text_column(name)].combine_chunks()
        hashes, places = np.unique(mix(rows[ID_HASH].to_numpy()) ^ hash_ids(texts), return_index=True)
        yield texts.take(places), hashes


def _sample_texts(table: TrainingTable, name: str) -> list[str]:
    """Returns some training texts, which are the same on any number of workers. A collective."""
    num_texts = 0
    num_bytes = 0
    for texts, _ in _training_texts(table, name):
        num_texts += len(texts)
        num_bytes += pc.sum(pc.binary_length(texts), min_count=0).as_py()
    share = 1 / max(table.group.total(num_texts) / _MOST_TEXTS, table.group.total(num_bytes) / _MOST_BYTES, 1)
    own: list[tuple[int, str]] = []
    for texts, hashes in _training_texts(table, name):
        is_drawn = hashes / 2.0**64 <= share
        own += zip(hashes[is_drawn].tolist(), texts.filter(pa.array(is_drawn)).to_pylist(), strict=True)
    drawn = sorted(pair for pairs in table.group.all_gather_object(own) for pair in pairs)
    return [text for _, text in drawn]


def _fit(table: TrainingTable, samples: dict[str, list[str]]) -> dict[str, Vocabulary]:
    """Fits each column's vocabulary, and reduces them all unless the rows are sparse or narrow."""
    num_numbers = len(table.schema.numbers) * (1 + table.settings.quantile_codes)
    num_stored = float(num_numbers + len(table.schema.categories))  # the values in a sparse row
    vocabularies = {}
    for name, texts in samples.items():
        vocabularies[name], words_per_text = _fit_vocabulary(texts, MAX_WORDS // len(samples))
        num_stored += words_per_text
        if not vocabularies[name]["words"]:
            log.warning("No word of '%s' occurs in more than one training text, so that column adds nothing.", name)
    num_words = sum(len(vocabulary["words"]) for vocabulary in vocabularies.values())
    is_narrow = num_words <= TEXT_COMPONENTS * len(samples)
    is_sparse = num_stored < 0.8 * MOST_SPARSE_DENSITY * num_words
    if is_narrow or (table.takes_sparse_rows and (is_sparse or num_words <= _MOST_DENSE_WORDS)):
        return vocabularies
    return {name: _reduced(vocabulary, samples[name]) for name, vocabulary in vocabularies.items()}


def _fit_vocabulary(texts: list[str], most_words: int) -> tuple[Vocabulary, float]:
    """Returns the most common words, and how many of them a text has. A word of a single text could teach nothing."""
    counts = collections.Counter(word for text in texts for word in set(words_of(text)))
    repeated = [word for word, count in counts.items() if count > 1]
    words = sorted(repeated, key=lambda word: (-counts[word], word))[:most_words]
    idf = [round(math.log((1 + len(texts)) / (1 + counts[word])) + 1, 4) for word in words]  # as in scikit-learn
    words_per_text = sum(counts[word] for word in words) / max(len(texts), 1)
    return Vocabulary(words=words, idf=idf), words_per_text


def _reduced(vocabulary: Vocabulary, texts: list[str]) -> Vocabulary:
    """Adds the leading singular vectors of some texts' weights to their most common words."""
    from sklearn.utils.extmath import randomized_svd

    kept = Vocabulary(words=vocabulary["words"][:_MOST_REDUCED_WORDS], idf=vocabulary["idf"][:_MOST_REDUCED_WORDS])
    if not kept["words"]:
        return kept
    weights = _vectorizer(kept).transform(texts[:_MOST_REDUCED_TEXTS]).astype(np.float64)
    _, sizes, vectors = randomized_svd(weights, min(TEXT_COMPONENTS, *weights.shape), random_state=0)
    vectors = vectors[sizes > 1e-2 * sizes[0]]  # standardising would blow up the rounding errors in the others
    kept["components"] = base64.b64encode(vectors.T.astype("<f2").tobytes()).decode()
    return kept
