"""The model's input: a graph's features, scaled as its training graph's were, as one table."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from partitioning.graph import Graph
from partitioning.progress import track
from pipeline.group import Group
from pipeline.stores.adjacency import Adjacency
from pipeline.stores.cache import Cache
from pipeline.stores.encoding import Encoding
from pipeline.stores.view import View

_FLOAT16_MAX = 65504.0


@dataclass(frozen=True)
class Moments:
    """Statistics of each column, over the values that are there, in float64."""

    count: Tensor
    mean: Tensor
    squares: Tensor  # about the mean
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
        share = other.count / count.clamp(min=1)
        squares = self.squares + other.squares + gap.square() * self.count * share
        return Moments(count, self.mean + gap * share, squares, self.nonzero + other.nonzero)


@dataclass(frozen=True)
class Scaler:
    """`h = (x - mean) / scale`, and 0 where x is missing."""

    encoding: Encoding
    mean: Tensor
    scale: Tensor

    @classmethod
    def fit(
        cls, encoding: Encoding, graph: Graph, shards: range, view: View, adjacency: Adjacency, group: Group
    ) -> "Scaler":
        """A collective, in which each worker brings its own `shards`."""
        nothing = moments = Moments.of(torch.empty(0, encoding.width(graph)))
        for shard in track(shards, "fit scaler", len(shards)):
            for nodes, rows in encoding.chunks(graph, shard, adjacency):
                moments += Moments.of(rows if view.hidden is None else rows[~view.hidden[nodes.start : nodes.stop]])
        return cls.of(encoding, sum(group.objects(moments), nothing))

    @classmethod
    def of(cls, encoding: Encoding, moments: Moments) -> "Scaler":
        # Dividing by the values that are not zero, and not by all, gives a dense column its standard deviation and
        # leaves a rare word's 1 near 1, where standardising would blow it up to the root of the number of nodes.
        scale = (moments.squares / moments.nonzero.clamp(min=1)).sqrt()
        constant = scale <= 1e-12 * moments.mean.abs() + 1e-30
        return cls(
            encoding, moments.mean.float(), torch.where(constant, moments.mean.abs().clamp(min=1), scale).float()
        )

    def __call__(self, rows: Tensor) -> Tensor:
        return (rows - self.mean).div_(self.scale).nan_to_num_(0.0)

    @property
    def key(self) -> list[object]:
        return [repr(self.encoding), hashlib.sha256(torch.cat([self.mean, self.scale]).numpy().data).hexdigest()]


def load_features(
    graph: Graph, shards: range, scaler: Scaler, view: View, adjacency: Adjacency, dtype: torch.dtype, cache: Cache
) -> Tensor:
    """The scaled rows of `shards`. `adjacency` is theirs in `view`."""
    width, span = len(scaler.mean), graph.span(shards)

    def build() -> Iterator[dict[str, np.ndarray]]:
        yield {"rows": torch.empty(0, width, dtype=dtype).numpy()}
        for shard in track(shards, "load features", len(shards)):
            for _, rows in scaler.encoding.chunks(graph, shard, adjacency):
                rows = scaler(rows)
                if dtype == torch.float16:
                    rows.clamp_(-_FLOAT16_MAX, _FLOAT16_MAX)
                yield {"rows": rows.to(dtype).numpy()}

    key = ["features", graph.fingerprint, span.start, span.stop, scaler.key, str(dtype)]
    return cache.get([*key, scaler.encoding.degrees and view.key], len(span) * width * dtype.itemsize, build)["rows"]
