"""Categorical columns. A node's become one-hot inputs. An edge's pick trained vectors, since edges are so many."""

import collections

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from partitioning.formats.graph import category_column, category_entries
from partitioning.io import log
from pipeline.config.sizing import MAX_VOCABULARY
from pipeline.encoders.column_encoder import ColumnEncoder, Stage, TrainingTable
from pipeline.encoders.columns import Columns, ColumnSchema, Strings
from pipeline.runtime.process_group import ProcessGroup

Vocabularies = dict[str, list[str]]
_MOST_COUNTED = 100_000  # values of a column that a worker keeps count of
_NO_WORD = 2**63 - 1  # sorts after every hash


class CategoryEncoder(ColumnEncoder):
    """Gives each common value of a node's column an input that is 0 or 1."""

    @classmethod
    def choose(cls, table: TrainingTable) -> Vocabularies:
        if table.schema.is_of_edges:
            return {}
        return {name: _fit_vocabulary(table, name) for name in table.schema.categories}

    @classmethod
    def build(cls, schema: ColumnSchema, state: Vocabularies) -> ColumnEncoder:
        if schema.is_of_edges:
            return HashedCategoryEncoder(schema, state)
        return cls(schema, state)

    def __init__(self, schema: ColumnSchema, vocabularies: Vocabularies) -> None:
        super().__init__(schema, vocabularies)
        self.names = [name for name, words in vocabularies.items() for _ in words]
        self._vocabularies = {name: pa.array(words, pa.string()) for name, words in vocabularies.items()}

    def forward(self, columns: Columns) -> Tensor:
        parts = [one_hot(columns.category(name), words) for name, words in self._vocabularies.items()]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def profile(self, columns: Columns) -> tuple[list[str], np.ndarray]:
        """Returns, for each column, whether the model knows a row's value."""
        is_known = []
        for name, words in self._vocabularies.items():
            column = columns.category(name)
            rows, values = category_entries(column)
            flags = np.zeros(len(column), bool)
            flags[rows[pc.is_in(values, words).to_numpy(zero_copy_only=False)]] = True
            is_known.append(flags)
        return list(self._vocabularies), np.column_stack(is_known)

    @property
    def is_profiled(self) -> bool:
        return bool(self._vocabularies)


def _fit_vocabulary(table: TrainingTable, name: str) -> list[str]:
    """Returns a column's most common values. One that only a single node has could teach nothing about another."""
    counts: collections.Counter[str] = collections.Counter()
    for node_set, shard, mask in table.masks():
        column = node_set.read(shard, [category_column(name)])[0]
        _, values = category_entries(column.filter(mask))
        found = pc.value_counts(values)
        counts.update(dict(zip(found.field("values").to_pylist(), found.field("counts").to_pylist(), strict=True)))
        counts = collections.Counter(dict(counts.most_common(_MOST_COUNTED)))
    counts = sum(table.group.all_gather_object(counts), collections.Counter())
    repeated = [word for word, count in counts.items() if count > 1]
    repeated.sort(key=lambda word: (-counts[word], word))
    words = repeated[:MAX_VOCABULARY]
    if len(words) < len(counts):
        log.info(
            "Of the values of '%s', the %d most common are features, and the others count as missing.", name, len(words)
        )
    return sorted(words)


def one_hot(column: Strings, words: pa.Array) -> Tensor:
    """Returns [rows, words] for a column of strings or of lists. A null, or an unknown string, gives a row of NaN."""
    rows, values = category_entries(column)
    codes = pc.index_in(values, words).fill_null(-1).to_numpy()
    is_known = codes >= 0
    flags = np.zeros((len(column), len(words)), np.float32)
    flags[rows[is_known], codes[is_known]] = 1
    if pa.types.is_list(column.type):
        is_missing = column.is_null().to_numpy(zero_copy_only=False)
    else:
        is_missing = ~flags.any(1)
    flags[is_missing] = np.nan
    return torch.from_numpy(flags)


class HashedCategoryEncoder(ColumnEncoder):
    """Turns the hashes of edges' categories into rows of a table of vectors, which each layer has one of.

    The rows count from 1, column after column, and 0 is an unknown value.
    """

    stage = Stage.LEARNED
    words: Tensor  # [columns, MAX_VOCABULARY]: the sorted hashes of each column's known values

    @classmethod
    def choose(cls, table: TrainingTable) -> Vocabularies:
        return {}

    def __init__(self, schema: ColumnSchema, state: Vocabularies) -> None:
        super().__init__(schema, state)
        self.names = schema.categories
        self._texts = schema.texts
        self._slots = schema.hash_slots or []
        self.register_buffer("words", torch.full((len(self.names), MAX_VOCABULARY), _NO_WORD))

    def fit(self, sample: Columns, group: ProcessGroup) -> None:
        for words, hashes in zip(self.words, self._split(sample), strict=True):
            hashes = hashes.cpu()
            values, counts = group.all_gather(hashes[hashes != 0]).unique(return_counts=True)
            num_kept = min(int((counts > 1).sum()), len(words))
            most_common = counts.argsort(descending=True, stable=True)[:num_kept]
            words[:num_kept] = values[most_common].sort().values

    def forward(self, columns: Columns) -> Tensor:
        """Returns [rows, slots] row numbers."""
        codes = []
        for column, hashes in enumerate(self._split(columns)):
            words = self.words[column]
            places = torch.searchsorted(words, hashes.contiguous()).clamp_(max=len(words) - 1)
            is_known = words[places] == hashes
            codes.append((1 + column * len(words) + places) * is_known)
        return torch.cat(codes, -1)

    def profile(self, columns: Columns) -> tuple[list[str], np.ndarray]:
        """Returns, for each column, whether the model knows a row's value, or a third of the words of its text."""
        is_known = []
        for name, words, hashes in zip(self.names, self.words, self._split(columns), strict=True):
            num_known = np.isin(hashes.numpy(), words.cpu().numpy()).sum(1)
            num_needed = np.count_nonzero(hashes.numpy(), axis=1) / 3 if name in self._texts else 0
            is_known.append(num_known > num_needed)
        return self.names, np.column_stack(is_known)

    def _split(self, columns: Columns) -> tuple[Tensor, ...]:
        """Returns each column's slots."""
        assert columns.category_hashes is not None
        return tuple(columns.category_hashes.split(self._slots, -1))
