"""Reads the stored edges of one relation, in one direction."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partitioning.formats.graph.columns import SPLIT, TIE, TIME, unpack_rows
from partitioning.formats.graph.node_set import NodeSet
from partitioning.formats.graph.sharded import ShardedTable
from partitioning.formats.types import EdgeType
from partitioning.io import handover

EDGES_PER_ROW_GROUP = 1 << 20
_NARROW_EDGE = 32  # bytes


class Edges(NamedTuple):
    """Some edges, sorted by destination and then source. `edata` has their attributes by name, as in DGL."""

    dst: np.ndarray
    src: np.ndarray
    edata: dict[str, np.ndarray]

    def where(self, keep: np.ndarray | slice) -> "Edges":
        """Returns the edges that a boolean mask, a slice or an array of positions selects."""
        return Edges(self.dst[keep], self.src[keep], {name: values[keep] for name, values in self.edata.items()})

    def in_time_order(self) -> "Edges":
        """Returns them with each destination's sorted by time, if they have times."""
        return self.where(np.lexsort((self.edata[TIE], self.edata[TIME], self.dst))) if TIME in self.edata else self

    @classmethod
    def joined(cls, pieces: Sequence["Edges"]) -> "Edges":
        dst, src, edatas = zip(*pieces, strict=True)
        edata = {name: np.concatenate([piece[name] for piece in edatas]) for name in edatas[0]}
        return cls(np.concatenate(dst), np.concatenate(src), edata)


def fewer_if_wide(edges: int, columns: np.dtype) -> int:
    """Scales down a number of edges to hold at once, if they have many features."""
    return max(edges // max(math.ceil(columns.itemsize / _NARROW_EDGE), 1), 1)


@dataclass(frozen=True)
class EdgeSet(ShardedTable):
    """The edges of one relation, in one direction. Shard i holds those that lead to the nodes in shard i of `dst`."""

    type: EdgeType
    src: NodeSet
    dst: NodeSet
    relation: str
    reverse: EdgeType | None  # has the same edges turned round: this set itself if undirected, and none if directed
    columns: np.dtype  # its `edge_columns_dtype`
    split: dict[str, int] | None  # the number of edges of each, if the user has split them
    delay: float  # from an edge's time until it is visible: a day, if edges are dated by the day

    @property
    def num_edges(self) -> int:
        return sum(self.shard_sizes)

    @property
    def attributes(self) -> list[str]:
        """The columns that an edge's message depends on."""
        return [name for name in self.columns.names or () if name not in (SPLIT, TIE)]

    @property
    def timed(self) -> bool:
        return TIME in self.attributes

    @property
    def repeats(self) -> bool:
        """Whether a pair of nodes may have several edges."""
        return TIE in (self.columns.names or ())

    @property
    def both_directions(self) -> tuple[EdgeType, ...]:
        """Its own edge type, and then that of its reverse if that is another."""
        return tuple(dict.fromkeys([self.type, self.reverse or self.type]))

    @property
    def bytes_per_edge(self) -> int:
        """The size of an edge in an adjacency list: its source and its attributes."""
        return 4 + sum(self.columns[name].itemsize for name in self.attributes)

    def empty(self) -> Edges:
        """Returns no edges, in arrays of the types that `read` gives."""
        nodes = np.empty(0, np.int32)
        data = np.empty(0, self.columns)
        return Edges(nodes, nodes, {name: data[name] for name in self.columns.names or ()})

    def read(self, shard: int) -> Iterator[Edges]:
        """Streams a shard's edges, up to about a million at a time."""
        for batch in self._row_groups(shard):
            edata = {
                name: unpack_rows(batch[name], like.dtype) if like.ndim > 1 else batch[name].to_numpy()
                for name, like in self.empty().edata.items()
            }
            yield Edges(batch["dst"].to_numpy(), batch["src"].to_numpy(), edata)

    def _row_groups(self, shard: int) -> Iterator[pa.RecordBatch]:
        kept = handover.take(self._handover_key(shard))
        if kept:
            yield from (batch.set_column(0, "dst", pc.run_end_decode(batch["dst"])) for batch in kept)
            return
        with self._open(shard, whole=True) as file:
            yield from file.iter_batches(fewer_if_wide(EDGES_PER_ROW_GROUP, self.columns))

    def into(self, nodes: np.ndarray) -> Edges:
        """Reads all edges that lead to some sorted nodes."""
        found = [self.empty()]
        for shard, rows in self.dst.by_shard(nodes):
            found += [edges.where(np.isin(edges.dst, rows + self.dst.offsets[shard])) for edges in self.read(shard)]
        return Edges.joined(found)
