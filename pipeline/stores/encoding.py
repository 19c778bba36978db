"""What becomes of a graph's columns before they are scaled: its numbers, then its categories, then its degrees."""

import collections
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from partitioning.graph import Graph, category_column
from partitioning.progress import log
from pipeline.group import Group
from pipeline.stores.adjacency import Adjacency
from pipeline.stores.cache import as_tensor
from pipeline.stores.sizing import DEGREE_BUCKETS, MAX_VOCABULARY

_COUNTED = 100_000  # the most values of a column that a worker keeps count of
_CHUNK_VALUES = 1 << 18


@dataclass(frozen=True)
class Encoding:
    degrees: bool = False
    log: bool = False
    vocabularies: dict[str, list[str]] = field(default_factory=dict)

    def width(self, graph: Graph) -> int:
        return graph.features + sum(map(len, self.vocabularies.values())) + (1 + DEGREE_BUCKETS) * self.degrees

    def reader(self, graph: Graph, shard: int, degrees: Tensor | None) -> Callable[[slice | np.ndarray], Tensor]:
        """A function from some rows of a shard to their values. NaN is a missing one, as is an unknown category."""
        given, codes = as_tensor(graph.read_features(shard)), []
        for name, words in self.vocabularies.items():
            found = pc.index_in(graph.read_nodes(shard, [category_column(name)])[0], pa.array(words, pa.string()))
            codes.append((as_tensor(found.fill_null(-1).to_numpy()), len(words)))

        def read(rows: slice | np.ndarray) -> Tensor:
            parts = [signed_log(given[rows]) if self.log else given[rows]]
            parts += [one_hot(code[rows], words) for code, words in codes]
            parts += [] if degrees is None else [degree_features(degrees[rows])]
            return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

        return read

    def chunks(self, graph: Graph, shard: int, adjacency: Adjacency) -> Iterator[tuple[range, Tensor]]:
        """A shard's nodes and their rows, a few at a time."""
        span, step = graph.span(range(shard, shard + 1)), max(_CHUNK_VALUES // self.width(graph), 1)
        read = self.reader(graph, shard, adjacency.of(span).degrees() if self.degrees else None)
        for start in range(0, len(span), step):
            yield span[start : start + step], read(slice(start, start + step))


def fit_encoding(
    graph: Graph, shards: range, hidden: np.ndarray | None, group: Group, degrees: bool = False, log_scale: bool = False
) -> Encoding:
    """A collective, in which each worker brings its own `shards`."""
    vocabularies = {name: _vocabulary(graph, shards, hidden, group, name) for name in graph.categories}
    if featureless := not graph.features and not any(vocabularies.values()):
        log.warning("There are no features, so degrees stand in. They describe a node's role, not its community.")
    return Encoding(degrees or featureless, log_scale, vocabularies)


def _vocabulary(graph: Graph, shards: range, hidden: np.ndarray | None, group: Group, name: str) -> list[str]:
    """The most common values. One that only a single node has could teach nothing about another."""
    counts: collections.Counter[str] = collections.Counter()
    for shard in shards:
        values, span = graph.read_nodes(shard, [category_column(name)])[0], slice(*graph.offsets[shard : shard + 2])
        found = pc.value_counts((values if hidden is None else values.filter(~hidden[span])).drop_null())
        counts.update(dict(zip(found.field("values").to_pylist(), found.field("counts").to_pylist(), strict=True)))
        counts = collections.Counter(dict(counts.most_common(_COUNTED)))
    counts = sum(group.objects(counts), collections.Counter())
    words = sorted((word for word, count in counts.items() if count > 1), key=lambda word: (-counts[word], word))
    if (kept := min(len(words), MAX_VOCABULARY)) < len(counts):
        log.info("Of the values of '%s', the %d most common are features, and the others count as missing.", name, kept)
    return sorted(words[:MAX_VOCABULARY])


def signed_log(x: Tensor) -> Tensor:
    return x.abs().log1p().copysign(x)


def one_hot(codes: Tensor, words: int) -> Tensor:
    """A row for each code. That of a negative one, which stands for an unknown word, is NaN."""
    return (codes[:, None] == torch.arange(words)).float().where(codes[:, None] >= 0, torch.nan)


def degree_features(degrees: Tensor) -> Tensor:
    """log(1 + degree), then which power of two the degree is at, one-hot."""
    buckets = torch.bucketize(degrees, 2 ** torch.arange(DEGREE_BUCKETS - 1), right=True)
    return torch.cat([degrees.float().log1p()[:, None], torch.eye(DEGREE_BUCKETS)[buckets]], 1)
