"""Compares each node's features with those that the same id had on the night before, or in training.

A column that was shuffled, or joined on the wrong key, keeps its distribution. Only this comparison finds it.

A night and a model keep a sample for it. That holds no raw rows: a number or a timestamp is rounded to one of a few
levels of its column, and a category becomes one byte of its hash.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import safetensors.numpy

from partitioning.formats.findings import Finding
from partitioning.formats.graph import (
    ID_HASH,
    TIMESTAMPS,
    NodeSet,
    category_column,
    category_entries,
    text_column,
    unpack_rows,
)
from partitioning.formats.id_hashes import hash_ids
from partitioning.formats.layout import node_sample_file
from partitioning.formats.nights import Night
from partitioning.formats.types import NodeType
from partitioning.io import Folder

_MOST_NODES = 4096
_FEWEST_NODES = 512  # are sampled of a wide table
_MOST_VALUES = 1 << 21
_MOST_OF_A_LIST = 64  # places that are compared of a column of lists
_LEVELS = 64
_MISSING = 255  # the code of a missing value
_FEWEST_COMMON = 20
_FEW = 4  # nodes whose change says nothing about their column
_FEWEST_CHANGES = 40  # nodes that must change before a rare value counts as wholly replaced
_FULL_CHANGE = 0.25  # the squared difference in rank between the two values of a flag
_WEEK = 7 * 86_400

Kind = Literal["number", "timestamp", "category"]


@dataclass(frozen=True)
class Column:
    """One feature of the sampled nodes. NaN is a missing value, and a category is its code already."""

    name: str
    kind: Kind
    values: np.ndarray


@dataclass(frozen=True)
class NodeRows:
    """The features of a sample of nodes, which two graphs draw alike as far as they have the same ids."""

    id_hashes: np.ndarray
    columns: list[Column]

    @classmethod
    def read(cls, node_set: NodeSet, nodes: np.ndarray) -> Self:
        return cls(node_set.take(nodes, ID_HASH).to_numpy(), list(read_columns(node_set, nodes)))


def has_columns(node_set: NodeSet) -> bool:
    return bool(
        node_set.feature_columns or node_set.categorical_columns or node_set.text_columns or node_set.timestamp_columns
    )


def sampled_nodes(node_set: NodeSet) -> np.ndarray:
    return node_set.sample(int(np.clip(_MOST_VALUES // max(node_set.num_features, 1), _FEWEST_NODES, _MOST_NODES)))


def read_columns(node_set: NodeSet, nodes: np.ndarray) -> Iterator[Column]:
    """Yields the features of some sorted nodes. Of a long list it takes only some places."""
    features = node_set.take_features(nodes)
    start = 0
    for name, width in node_set.feature_columns.items():
        for place in range(0, width, -(-width // _MOST_OF_A_LIST)):
            yield Column(f"{name}[{place}]" if width > 1 else name, "number", features[:, start + place].astype(float))
        start += width
    if node_set.timestamp_columns:
        times = unpack_rows(node_set.take(nodes, TIMESTAMPS), "<f8")
        for name, values in zip(node_set.timestamp_columns, times.T, strict=True):
            yield Column(name, "timestamp", values)
    stored_names = {name: category_column(name) for name in node_set.categorical_columns}
    stored_names |= {name: text_column(name) for name in node_set.text_columns}  # a whole text counts as one category
    for name, stored_name in stored_names.items():
        rows, words = category_entries(node_set.take(nodes, stored_name))
        hashes = np.zeros(len(nodes), np.uint64)
        np.add.at(hashes, rows, hash_ids(words))
        yield Column(name, "category", np.where(hashes == 0, np.nan, hashes % np.uint64(_MISSING)))


@dataclass(frozen=True)
class NodeSample:
    """`NodeRows` as they are stored."""

    id_hashes: np.ndarray
    names: list[list[str]]  # [name, kind] of each column
    levels: np.ndarray  # [columns, `_LEVELS`], rising, and then NaN
    codes: np.ndarray  # [columns, nodes], each the place of the nearest level

    @classmethod
    def of(cls, rows: NodeRows) -> Self:
        levels = np.full((len(rows.columns), _LEVELS), np.nan)
        codes = np.empty((len(rows.columns), len(rows.id_hashes)), np.uint8)
        for number, column in enumerate(rows.columns):
            # Of the distinct values, so that a rare one has a level of its own.
            distinct = np.unique(column.values[~np.isnan(column.values)])
            count = min(len(distinct), _LEVELS)
            levels[number, :count] = distinct[np.linspace(0, len(distinct) - 1, count).round().astype(int)]
            codes[number] = _encode(column, levels[number, :count])
        return cls(rows.id_hashes, [[column.name, column.kind] for column in rows.columns], levels, codes)

    def tensors(self, prefix: str = "") -> dict[str, np.ndarray]:
        return {
            f"{prefix}id_hashes": self.id_hashes.astype(np.int64),
            f"{prefix}names": np.frombuffer(json.dumps(self.names).encode(), np.uint8).copy(),
            f"{prefix}levels": np.nan_to_num(self.levels, nan=np.inf),
            f"{prefix}codes": self.codes,
        }

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, np.ndarray], prefix: str = "") -> Self:
        names = json.loads(tensors[f"{prefix}names"].tobytes())
        id_hashes = tensors[f"{prefix}id_hashes"].astype(np.uint64)
        return cls(id_hashes, names, tensors[f"{prefix}levels"], tensors[f"{prefix}codes"])

    def write(self, folder: Folder, node_type: NodeType) -> None:
        folder.write(node_sample_file(node_type), safetensors.numpy.save(self.tensors()))

    @classmethod
    def read(cls, night: Night, node_type: NodeType) -> Self | None:
        """Returns a night's sample, if it has one."""
        if node_sample_file(node_type) not in night.manifest.contents:
            return None
        return cls.from_tensors(safetensors.numpy.load(night.inventory.read(node_sample_file(node_type))))


def _encode(column: Column, levels: np.ndarray) -> np.ndarray:
    codes = column.values
    if column.kind != "category":
        codes = np.searchsorted(levels[:-1] / 2 + levels[1:] / 2, column.values)
    return np.where(np.isnan(column.values), _MISSING, codes).astype(np.uint8)


def column_changes(tonight: NodeRows, before: NodeSample, at: float | None, then: float | None) -> dict[str, Finding]:
    """Returns how each column that has changed did so. 0 is no change, and 1 is as much as shuffling it would make.

    `at` and `then` are the times of the two, where they are known.
    """
    _, ours, theirs = np.intersect1d(tonight.id_hashes, before.id_hashes, assume_unique=True, return_indices=True)
    numbers = {(name, kind): number for number, (name, kind) in enumerate(before.names)}
    changes = {}
    for whole in tonight.columns:
        number = numbers.get((whole.name, whole.kind))
        if number is None or len(ours) < _FEWEST_COMMON:
            continue
        column = Column(whole.name, whole.kind, whole.values[ours])
        levels = before.levels[number][np.isfinite(before.levels[number])]
        old = before.codes[number, theirs]
        new = _encode(column, levels)
        if np.array_equal(old, new):
            continue
        found = [_missing_change(old, new)]
        both = (old != _MISSING) & (new != _MISSING)
        if both.sum() >= _FEWEST_COMMON:
            if column.kind == "number":
                found.append(_rank_change(old[both], new[both]))
                found.append(_size_change(levels[old[both]], column.values[both]))
            elif column.kind == "category":
                found.append(_category_change(old[both], new[both]))
            else:
                found.append(_time_change(old[both], new[both], levels, at, then))
        largest = max(found, key=lambda finding: finding.value)
        if largest.value > 0:
            changes[column.name] = largest
    return changes


def _missing_change(old: np.ndarray, new: np.ndarray) -> Finding:
    """1 is half of the nodes, or all those that had a value if they are fewer."""
    had = int((old != _MISSING).sum())
    has = int((new != _MISSING).sum())
    lost = int(((old != _MISSING) & (new == _MISSING)).sum())
    gained = has - had + lost
    value = max((lost - _FEW) / max(min(len(old) / 2, had), _FEWEST_CHANGES), (gained - _FEW) / (len(old) / 2))
    return Finding(
        value, f"{lost / len(old):.0%} of the nodes have lost their value, and {gained / len(old):.0%} have got one"
    )


def _against_shuffling(changes: float, if_shuffled: float) -> float:
    return float((changes - _FEW) / max(if_shuffled, _FEWEST_CHANGES))


def _rank_change(old: np.ndarray, new: np.ndarray) -> Finding:
    """One minus the concordance correlation of the ranks. A change that keeps the nodes in order counts for little."""
    shares = np.bincount(np.concatenate([old, new])) / (2 * len(old))
    ranks = shares.cumsum() - shares / 2
    before = ranks[old]
    now = ranks[new]
    if_shuffled = len(old) * (before.var() + now.var() + (before.mean() - now.mean()) ** 2)
    value = _against_shuffling(np.square(now - before).sum() / _FULL_CHANGE, if_shuffled / _FULL_CHANGE)
    return Finding(
        value, f"{np.mean(old != new):.0%} of the nodes have another value, and the nodes are in another order"
    )


def _size_change(old: np.ndarray, new: np.ndarray) -> Finding:
    """1 is a factor of two in most of the nodes."""
    filled = (old != 0) & (new != 0)
    if filled.sum() < _FEWEST_COMMON:
        return Finding()
    doublings = float(np.median(np.log2(np.abs(new[filled])) - np.log2(np.abs(old[filled]))))
    return Finding(abs(doublings), f"the values are {np.exp2(doublings):.3g} times what they were")


def _category_change(old: np.ndarray, new: np.ndarray) -> Finding:
    """One minus Cohen's kappa."""
    same_by_chance = np.bincount(old, minlength=_MISSING) @ np.bincount(new, minlength=_MISSING) / len(old)
    value = _against_shuffling((old != new).sum(), len(old) - float(same_by_chance))
    return Finding(value, f"{np.mean(old != new):.0%} of the nodes have another category")


def _time_change(old: np.ndarray, new: np.ndarray, levels: np.ndarray, at: float | None, then: float | None) -> Finding:
    """A timestamp such as a last visit may move forward in every node, but the column not faster than the clock."""
    if at is None:
        elapsed = np.inf
    elif then is not None:
        elapsed = at - then
    else:  # the column's newest value stands for its time, unless it holds future dates
        elapsed = at - levels[-1] if at >= levels[-1] else np.inf
    old_middle = int(np.median(old))
    new_middle = max(int(np.median(new)) - 1, 0)  # a level lower, since both were rounded
    advance = levels[new_middle] - levels[old_middle]
    earlier = int((new < old).sum())
    later = int((new > old).sum())
    if advance > elapsed + _WEEK and later > 2 * earlier:
        problem = (
            f"{later / len(old):.0%} of the nodes have a later time, by about {advance / 86_400:,.0f} days or more"
        )
        return Finding(_against_shuffling(later, len(old)), problem)
    ties = np.square(np.bincount(old)).sum() / len(old)
    value = _against_shuffling(earlier, (len(old) - ties) / 2)
    return Finding(value, f"{earlier / len(old):.0%} of the nodes have an earlier time")
