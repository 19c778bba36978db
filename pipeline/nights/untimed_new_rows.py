"""Checks the rows that a table without times has gained since the last night: new nodes, and edges with features.

They are compared with the table's other rows. New rows may always differ from those, as a new customer has spent
nothing yet. So each night also keeps how the new rows of the last few nights differed, and the like of that passes.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import safetensors.numpy

from partitioning.formats.findings import Finding
from partitioning.formats.graph import CATEGORIES, FEATURES, ID_HASH, TIE, TIMESTAMPS, Edges, EdgeSet, NodeSet
from partitioning.formats.layout import known_edges_file, known_nodes_file
from partitioning.formats.nights import Night
from partitioning.formats.types import RelationSchema
from partitioning.io import Folder
from pipeline.nights.node_columns import Column, read_columns
from pipeline.nights.timed_new_rows import Figure, first_batches, rows_once

KNOWN_ROWS = 65_536
_MOST_VALUES = 1 << 21
_MOST_NODES = 2048  # of the new ones, and of the others
_FEWEST_ROWS = 16
_NIGHTS = 8
_FEWEST_NIGHTS = 3
_STANDARD_ERRORS = 4.5
_ALWAYS_FILLED = 0.02
# The changes that count as 1. They are larger than for timed rows, where the usual spread between days is known.
_SIZE = 1.4
_SHARE = 1.0
_FAULTY_SHARE = 0.5


@dataclass(frozen=True)
class KnownRows:
    """What a night keeps of a table."""

    hashes: np.ndarray  # the lowest of its rows', sorted
    differences: list[dict[str, float]]  # of the last nights' new rows from the others, by figure; the newest first

    def write(self, folder: Folder, name: str) -> None:
        differences = np.frombuffer(json.dumps(self.differences).encode(), np.uint8)
        folder.write(name, safetensors.numpy.save({"hashes": self.hashes, "differences": differences}))

    @classmethod
    def read(cls, night: Night | None, name: str) -> Self | None:
        if not night or name not in night.manifest.contents:
            return None
        tensors = safetensors.numpy.load(night.inventory.read(name))
        return cls(tensors["hashes"], json.loads(tensors["differences"].tobytes()))

    def is_new(self, hashes: np.ndarray) -> np.ndarray:
        """Beyond the highest that it has, it cannot tell."""
        is_new: np.ndarray = (hashes < self.hashes[-1]) & ~np.isin(hashes, self.hashes)
        return is_new


def check_added_nodes(node_set: NodeSet, nodes: np.ndarray, out: Folder, last: Night | None) -> Finding | None:
    """Writes what the next night needs, and returns how the new nodes differ from what is usual.

    `nodes` are those of the first `KNOWN_ROWS` that exist tonight.
    """
    name = known_nodes_file(node_set.type)
    hashes = node_set.take(nodes, ID_HASH).to_numpy()
    known = KnownRows.read(last, name)
    if not last or not known or not len(known.hashes):
        KnownRows(hashes, []).write(out, name)
        return None
    is_new = known.is_new(hashes)
    most = int(np.clip(_MOST_VALUES // max(node_set.num_features, 1), 8 * _FEWEST_ROWS, _MOST_NODES))
    chosen = np.sort(np.concatenate([np.flatnonzero(is_new)[:most], np.flatnonzero(~is_new)[:most]]))
    columns = read_columns(node_set, nodes[chosen]) if is_new.sum() >= _FEWEST_ROWS else []
    is_new = is_new[chosen]
    figures = [figure for column in columns for figure in _figures(column, is_new)]
    # Until some nights have shown what new nodes are like, only a gap in a column that is always filled is a sign.
    finding, differences = _compare(figures, is_new, [], known, gaps_only=len(known.differences) < _FEWEST_NIGHTS)
    KnownRows(hashes, _kept(differences, known, last)).write(out, name)
    return Finding(finding.value, f"among the nodes that are new since {last.manifest.date}, {finding.problem}")


def check_added_edges(edge_set: EdgeSet, relation: RelationSchema, out: Folder, last: Night | None) -> Finding | None:
    """The same for a relation with features and no times. A row is known by the hash of its ids and its values."""
    name = known_edges_file(edge_set.relation)
    sample = _lowest_hashes(edge_set)
    hashes = sample.edata[TIE]
    known = KnownRows.read(last, name)
    if not last or not known or not len(known.hashes) or not len(hashes):
        KnownRows(np.unique(hashes), []).write(out, name)
        return None
    is_new = known.is_new(hashes)
    figures = [figure for column in _edge_columns(sample, relation) for figure in _figures(column, is_new)]
    repeated = np.diff(hashes, prepend=0) == 0
    # Where values are few, old rows repeat by chance. So only more repeats than those are a sign.
    if is_new.any() and repeated[is_new].mean() > repeated.mean():
        figures.append(Figure(repeated.astype(float), _FAULTY_SHARE, "another row is repeated"))
    # A row that was updated looks new too, and those need not be typical.
    lost = ((known.hashes < hashes[-1]) & ~np.isin(known.hashes, hashes)).sum()
    gaps_only = 2 * lost > is_new.sum() and len(known.differences) < _FEWEST_NIGHTS
    finding, differences = _compare(figures, is_new, [sample.src, sample.dst], known, gaps_only)
    KnownRows(np.unique(hashes), _kept(differences, known, last)).write(out, name)
    return Finding(finding.value, f"among the edges that are new since {last.manifest.date}, {finding.problem}")


def _lowest_hashes(edge_set: EdgeSet) -> Edges:
    sample = edge_set.empty()
    most = min(KNOWN_ROWS, 8 * _MOST_VALUES // edge_set.columns.itemsize)
    for edges in first_batches(edge_set):
        wanted = rows_once(edge_set, edges)
        if len(sample.src) == most:
            wanted &= edges.edata[TIE] <= sample.edata[TIE][-1]
        sample = Edges.joined([sample, edges.where(wanted)])
        sample = sample.where(np.argsort(sample.edata[TIE], kind="stable")[:most])
    return sample


def _edge_columns(sample: Edges, relation: RelationSchema) -> Iterator[Column]:
    start = 0
    for name, width in relation.feature_columns.items():  # of a list, the first value stands for all
        yield Column(name, "number", sample.edata[FEATURES][:, start])
        start += width
    for place, name in enumerate(relation.timestamp_columns):
        yield Column(name, "timestamp", sample.edata[TIMESTAMPS][:, place])
    start = 0
    for name, width in relation.categorical_columns.items():
        hashes = sample.edata[CATEGORIES][:, start : start + width].sum(1)
        yield Column(name, "category", np.where(hashes == 0, np.nan, hashes))
        start += width


def _figures(column: Column, is_new: np.ndarray) -> Iterator[Figure]:
    name = f"column '{column.name}'"
    values = column.values
    missing = np.isnan(values)
    yield Figure(missing.astype(float), _FAULTY_SHARE, f"{name} is missing")
    if column.kind == "number":
        yield Figure.of_sizes(name, values, _SIZE)
        yield Figure(np.where(missing, np.nan, values == 0), _SHARE, f"{name} is zero")
        yield Figure(np.where(missing, np.nan, values < 0), _SHARE, f"{name} is negative")
    elif column.kind == "category":
        _, words = np.unique(values, return_inverse=True)
        old_rows_with = np.bincount(words, ~is_new)
        unknown = old_rows_with[words] == ~is_new
        yield Figure(np.where(missing, np.nan, unknown), _SHARE, f"{name} has a category that no older row has")


def _compare(
    figures: list[Figure], is_new: np.ndarray, clusters: Sequence[np.ndarray], known: KnownRows, gaps_only: bool
) -> tuple[Finding, dict[str, float]]:
    """Returns the largest difference that neither chance nor earlier nights explain, and all the differences."""
    largest = Finding()
    differences = {}
    for figure in figures:
        applies = ~np.isnan(figure.values)
        new = figure.values[applies & is_new]
        old = figure.values[applies & ~is_new]
        if min(len(new), len(old)) < _FEWEST_ROWS:
            continue
        difference = float(new.mean() - old.mean())
        differences[figure.words] = round(difference, 3)
        value = abs(difference) / figure.unit
        if value <= largest.value:
            continue
        if gaps_only and not (figure.words.endswith("is missing") and old.mean() <= _ALWAYS_FILLED):
            continue
        if any(night.get(figure.words, 0) / difference >= 0.5 for night in known.differences):
            continue
        variance = max(new.var(), old.var()) / len(new)
        for nodes in clusters:  # the rows of one node are often alike, and then count for less
            sums = np.bincount(np.unique(nodes[applies & is_new], return_inverse=True)[1], new - new.mean())
            variance = max(variance, np.square(sums).sum() / len(new) ** 2)
        if abs(difference) > _STANDARD_ERRORS * np.sqrt(variance + old.var() / len(old) + 1 / len(new) ** 2):
            largest = Finding(value, figure.describe(new.mean(), old.mean()))
    return largest, differences


def _kept(differences: dict[str, float], known: KnownRows, last: Night) -> list[dict[str, float]]:
    """What a forced night's rows were like passes for as long as it goes on, and is forgotten once it has ended."""
    if not differences:
        return known.differences
    earlier = known.differences[1:] if last.manifest.status == "forced" else known.differences
    return [differences, *earlier][:_NIGHTS]
