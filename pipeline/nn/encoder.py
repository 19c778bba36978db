"""The feature encoder: from a node's stored columns to the first layer's input.

It has no trained parameters. It is fitted before training, and the stores apply it once, as they fill their tables.
A node's row is its numeric features, its categories one-hot, its degree features and quantile codes, all standardised.
"""

import collections
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from partitioning.formats.graph import TIME, NodeSet, category_column, category_entries
from partitioning.formats.inventory import input_tensor
from partitioning.formats.manifest import AGE_CODES, DEGREE_BUCKETS, Encoding
from partitioning.formats.types import NODE_TYPE, NodeType
from partitioning.io import log, track
from pipeline.config.sizing import MAX_VOCABULARY
from pipeline.nn.quantile_codes import quantile_codes
from pipeline.runtime.process_group import ProcessGroup
from pipeline.stores import Adjacency, View, Worker, as_tensor
from pipeline.stores.adjacency import total_degrees

_COUNTED = 100_000  # the most values of a column that a worker keeps count of
_CHUNK_VALUES = 1 << 18

Shown = Callable[[int], np.ndarray]
"""From a shard to a boolean for each of its nodes: whether training may know of it."""


@dataclass(frozen=True)
class Moments:
    """Statistics of each column, in float64, over the values that are not missing. Those of two chunks can be added."""

    count: Tensor
    mean: Tensor
    squares: Tensor  # the sum of squared deviations from the mean
    nonzero: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> "Moments":
        rows = rows.double()
        count = torch.full(rows.shape[1:], len(rows), dtype=torch.float64)
        total, nonzero = rows.sum(0), rows.sign().abs_().sum(0)  # the sign of NaN is 0
        if total.isnan().any():
            count, total = count - rows.isnan().sum(0), rows.nansum(0)
        mean = total / count.clamp(min=1)
        return cls(count, mean, (rows - mean).square_().nansum(0), nonzero)

    def __add__(self, other: "Moments") -> "Moments":
        count, gap = self.count + other.count, other.mean - self.mean
        fraction = other.count / count.clamp(min=1)
        squares = self.squares + other.squares + gap.square() * self.count * fraction
        return Moments(count, self.mean + gap * fraction, squares, self.nonzero + other.nonzero)


@dataclass(frozen=True)
class FeatureEncoder:
    """Makes the columns x that `encoding` describes, and returns `(x - mean) / scale`, with 0 for a missing value."""

    encoding: Encoding
    mean: Tensor
    scale: Tensor

    @classmethod
    def fit(cls, encoding: Encoding, worker: Worker, node_set: NodeSet, view: View, shown: Shown) -> "FeatureEncoder":
        """Fits the mean and scale to the nodes that are `shown`. A collective; each worker reads its own shards."""
        if not encoding.width(node_set.num_features):
            return cls(encoding, torch.zeros(0), torch.ones(0))
        in_edges = worker.edges.held_into(node_set, view) if encoding.degrees else []
        nothing = moments = Moments.of(torch.empty(0, encoding.width(node_set.num_features)))
        for shard in track(shards := worker.own_shards(node_set), "fit scaler", len(shards)):
            mask = shown(shard)
            for places, rows in _unscaled_chunks(encoding, node_set, shard, in_edges):
                moments += Moments.of(rows if mask[places].all() else rows[mask[places]])
        return cls.from_moments(encoding, sum(worker.group.all_gather_object(moments), nothing))

    @classmethod
    def from_moments(cls, encoding: Encoding, moments: Moments) -> "FeatureEncoder":
        # Dividing by the values that are not zero, and not by all, gives a dense column its standard deviation and
        # leaves a rare word's 1 near 1, where standardising would blow it up to the root of the number of nodes.
        scale = (moments.squares / moments.nonzero.clamp(min=1)).sqrt()
        constant = scale <= 1e-12 * moments.mean.abs() + 1e-30
        scale = torch.where(constant, moments.mean.abs().clamp(min=1), scale)
        too_coarse = ((moments.mean.float() - moments.mean).abs() > 1e-3 * scale).any()  # as for epoch milliseconds
        return cls(encoding, moments.mean if too_coarse else moments.mean.float(), scale.float())

    @classmethod
    def from_tensors(cls, encoding: Encoding, node_type: NodeType, tensors: dict[str, Tensor]) -> "FeatureEncoder":
        """Takes the encoder's `tensors` out of those of a saved model or a checkpoint."""
        return cls(encoding, *(tensors.pop(input_tensor(node_type, name)) for name in ("mean", "scale")))

    def tensors(self, node_type: NodeType) -> dict[str, Tensor]:
        """Returns its tensors, under the names that they are saved with."""
        return {input_tensor(node_type, "mean"): self.mean, input_tensor(node_type, "scale"): self.scale}

    @property
    def out_feats(self) -> int:
        """The width of the first layer's input, with any ages and id vector."""
        return len(self.mean) + AGE_CODES * self.encoding.ages + self.encoding.id_dim

    @property
    def cache_key(self) -> list[object]:
        return [repr(self.encoding), hashlib.sha256(torch.cat([self.mean, self.scale]).numpy().data).hexdigest()]

    def standardize(self, rows: Tensor) -> Tensor:
        return (rows - self.mean).div_(self.scale).float().nan_to_num_(0.0)

    def standardized_zeros(self) -> Tensor:
        return self.standardize(torch.zeros(1, len(self.mean)))[0]

    def encode_shard(self, node_set: NodeSet, shard: int, in_edges: list[Adjacency]) -> Iterator[Tensor]:
        return (self.standardize(rows) for _, rows in _unscaled_chunks(self.encoding, node_set, shard, in_edges))


def unscaled_reader(
    encoding: Encoding, node_set: NodeSet, shard: int, degrees: Tensor | None
) -> Callable[[slice | np.ndarray], Tensor]:
    """Returns a function from some row numbers of a shard to their encoded columns, before those are standardised.

    A missing value is NaN, and so is an unknown category. `degrees` are the shard's, if the encoding has them.
    """
    numeric = as_tensor(node_set.read_features(shard))
    categories = [
        (node_set.read(shard, [category_column(name)])[0], pa.array(words, pa.string()))
        for name, words in encoding.vocabularies.items()
    ]

    def read(rows: slice | np.ndarray) -> Tensor:
        parts = [signed_log(numeric[rows]) if encoding.log else numeric[rows]]
        parts += [
            one_hot(column[rows] if isinstance(rows, slice) else column.take(rows), words)
            for column, words in categories
        ]
        parts += [] if degrees is None else [degree_features(degrees[rows])]
        parts += quantile_codes(numeric[rows], encoding.quantiles) if encoding.quantiles else []
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    return read


def _unscaled_chunks(
    encoding: Encoding, node_set: NodeSet, shard: int, in_edges: list[Adjacency]
) -> Iterator[tuple[slice, Tensor]]:
    """Reads a shard at once, and returns an iterator over slices of it, each with its unscaled rows."""
    span, step = node_set.span(shard), max(_CHUNK_VALUES // encoding.width(node_set.num_features), 1)
    untimed = [each for each in in_edges if TIME not in each.edata]  # a count of the others would tell of the future
    degrees = None
    if encoding.degrees:
        degrees = total_degrees(untimed, node_set.node_span(shard))[node_set.node_of_each_row(shard)]
    read = unscaled_reader(encoding, node_set, shard, degrees)
    return ((rows, read(rows)) for rows in (slice(start, start + step) for start in range(0, len(span), step)))


def fit_encoding(
    node_set: NodeSet, shards: range, shown: Shown, group: ProcessGroup, wanted: Encoding, edges_tell: bool = False
) -> Encoding:
    """Adds to `wanted` each categorical column's vocabulary. A collective; each worker reads its `shards`.

    If `edges_tell` of the nodes, by their times or features, then nodes without features are nothing to warn of.
    """
    vocabularies = {name: _vocabulary(node_set, shards, shown, group, name) for name in node_set.categorical_columns}
    featureless = not (node_set.num_features or any(vocabularies.values()) or wanted.id_dim or wanted.ages)
    if featureless and not edges_tell:
        log.warning(
            "There are no features%s, so degrees stand in. They describe a node's role, not its community: for that, "
            "give --id-embeddings on.",
            f" of {node_set.type}" * (node_set.type != NODE_TYPE),
        )
    return replace(wanted, degrees=wanted.degrees or featureless, vocabularies=vocabularies)


def _vocabulary(node_set: NodeSet, shards: range, shown: Shown, group: ProcessGroup, name: str) -> list[str]:
    """Returns a column's most common values. One that only a single node has could teach nothing about another."""
    counts: collections.Counter[str] = collections.Counter()
    for shard in shards:
        values = node_set.read(shard, [category_column(name)])[0]
        found = pc.value_counts(category_entries(values.filter(shown(shard)))[1])
        counts.update(dict(zip(found.field("values").to_pylist(), found.field("counts").to_pylist(), strict=True)))
        counts = collections.Counter(dict(counts.most_common(_COUNTED)))
    counts = sum(group.all_gather_object(counts), collections.Counter())
    words = sorted((word for word, count in counts.items() if count > 1), key=lambda word: (-counts[word], word))
    if (kept := min(len(words), MAX_VOCABULARY)) < len(counts):
        log.info("Of the values of '%s', the %d most common are features, and the others count as missing.", name, kept)
    return sorted(words[:MAX_VOCABULARY])


def input_columns(encoding: Encoding, node_set: NodeSet) -> list[str]:
    """Returns, for each of the first layer's inputs, the user's name for what it was made of."""
    numeric = [
        f"{name}[{place}]" if width > 1 else name
        for name, width in node_set.feature_columns.items()
        for place in range(width)
    ]
    return [
        *numeric,
        *(name for name, words in encoding.vocabularies.items() for _ in words),
        *["(degree)"] * (1 + DEGREE_BUCKETS) * encoding.degrees,
        *(name for name, knots in zip(numeric, encoding.quantiles, strict=False) for _ in knots[1:]),
        *(name for name in node_set.timestamp_columns for _ in range(AGE_CODES)),
        *["(id vector)"] * encoding.id_dim,
    ]


def signed_log(x: Tensor) -> Tensor:
    """Returns sign(x) log(1 + |x|)."""
    return x.abs().log1p().copysign(x)


def one_hot(column: pa.Array | pa.ChunkedArray, words: pa.Array) -> Tensor:
    """Returns [rows, words] for a column of strings or of lists. A null, or an unknown string, gives a row of NaN."""
    (rows, values), flags = category_entries(column), np.zeros((len(column), len(words)), np.float32)
    codes = pc.index_in(values, words).fill_null(-1).to_numpy()
    flags[rows[codes >= 0], codes[codes >= 0]] = 1
    missing = column.is_null().to_numpy(False) if pa.types.is_list(column.type) else ~flags.any(1)
    flags[missing] = np.nan
    return torch.from_numpy(flags)


def degree_features(degrees: Tensor) -> Tensor:
    """Returns, for each node, log(1 + degree) and then a one-hot of the power of two that the degree has reached."""
    buckets = torch.bucketize(degrees, 2 ** torch.arange(DEGREE_BUCKETS - 1), right=True)
    return torch.cat([degrees.float().log1p()[:, None], torch.eye(DEGREE_BUCKETS)[buckets]], 1)
