"""python -m benchmarks.reddit_shape TABLES [--scale 0.1]

Writes a generated graph with Reddit's size and skew to TABLES/nodes and TABLES/edges. It is about as hard as the real
one: GraphSAGE scores near 0.95, and a node's own features say far less. It is made on a GPU if there is one.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from partitioning.formats.graph import SPLITS
from partitioning.io.machine import cores

NODES, EDGES, FEATURES, CLASSES = 232_965, 114_615_892, 602, 41
SPLIT_SHARES = 0.6586, 0.1023, 0.2391
HOMOPHILY = 0.76  # the share of edges that are drawn inside one community
SIGNAL = 0.1  # of a class in its nodes' features, whose noise is 1
STRAYS = 0.05  # the share of nodes whose class is not that of their community
_NODES_PER_FILE, _PAIRS_PER_FILE = 32_768, 2_000_000


@dataclass(frozen=True)
class RedditShape:
    """The graph, on the device that made it. Its nodes' numbers say nothing of their communities."""

    pairs: Tensor  # [2, undirected edges], distinct and in no order
    features: Tensor
    labels: Tensor
    split: Tensor

    @classmethod
    def generate(cls, device: torch.device, scale: float = 1.0) -> "RedditShape":
        """`scale` multiplies the numbers of nodes and edges."""
        torch.manual_seed(0)
        nodes = round(NODES * scale)
        num_pairs = min(round(EDGES * scale) // 2, nodes * nodes // 64)  # a small graph cannot keep the degree
        with device:
            community = torch.randint(CLASSES, (nodes,))
            in_order, by_community = community.sort(stable=True)
            pairs = by_community[_draw_pairs(in_order, num_pairs)]
            labels = community.where(torch.rand(nodes) > STRAYS, torch.randint(CLASSES, (nodes,)))
            features = SIGNAL * torch.randn(CLASSES, FEATURES)[labels] + torch.randn(nodes, FEATURES)
            split = torch.multinomial(torch.tensor(SPLIT_SHARES), nodes, replacement=True)
        return cls(pairs, features, labels, split)

    def write_tables(self, folder: Path) -> None:
        """Writes Parquet files as a warehouse would: sparse 64-bit ids, and each edge once in each direction."""
        ids = np.random.default_rng(0).choice(2**40, len(self.labels), replace=False)
        split_names = np.array(list(SPLITS))

        def write_nodes(start: int) -> None:
            rows = slice(start, start + _NODES_PER_FILE)
            features = self.features[rows].cpu().numpy()
            columns = {
                "id": ids[rows],
                "features": pa.FixedSizeListArray.from_arrays(features.ravel(), FEATURES),
                "label": self.labels[rows].cpu().numpy(),
                "split": split_names[self.split[rows].cpu().numpy()],
            }
            pq.write_table(pa.table(columns), folder / "nodes" / f"part-{start:09}.parquet", use_dictionary=["split"])

        def write_edges(start: int) -> None:
            ends = ids[self.pairs[:, start : start + _PAIRS_PER_FILE].cpu().numpy()]
            columns = {"src": ends.ravel(), "dst": ends[::-1].ravel()}
            pq.write_table(pa.table(columns), folder / "edges" / f"part-{start:09}.parquet", use_dictionary=False)

        (folder / "nodes").mkdir(parents=True)
        (folder / "edges").mkdir()
        with ThreadPoolExecutor(cores()) as pool:
            list(pool.map(write_nodes, range(0, len(ids), _NODES_PER_FILE)))
            list(pool.map(write_edges, range(0, self.pairs.shape[1], _PAIRS_PER_FILE)))


def _draw_pairs(community: Tensor, count: int) -> Tensor:
    """Returns [2, count] distinct pairs of nodes, whose `community` is sorted. Ends have log-normal weights."""
    weights = torch.randn(len(community), dtype=torch.float64).mul(1.1).exp().clamp(max=80)
    cumulative = torch.cat([weights.new_zeros(1), weights.cumsum(0)])
    bounds = cumulative[torch.searchsorted(community, torch.arange(CLASSES + 1))]
    at_once = count // 4 + 1

    def draw_between(low: Tensor, high: Tensor, uniform: Tensor) -> Tensor:
        return torch.searchsorted(cumulative[1:], low + (high - low) * uniform)

    def draw() -> Tensor:
        in_order = torch.rand(at_once, dtype=torch.float64).sort().values  # so that the searches stay in the cache
        one = draw_between(bounds[0], bounds[-1], in_order)
        inside = torch.rand(at_once) < HOMOPHILY
        low = bounds[community[one]].where(inside, bounds[0])
        high = bounds[community[one] + 1].where(inside, bounds[-1])
        other = draw_between(low, high, torch.rand(at_once, dtype=torch.float64))
        return (one.minimum(other) << 32 | one.maximum(other))[one != other]

    packed = community[:0]
    while len(packed) < count:
        draws = 1 + (count - len(packed)) * 5 // count
        packed = torch.cat([packed, *(draw() for _ in range(draws))]).unique()
    packed = packed[torch.randperm(len(packed))[:count]]
    return torch.stack([packed >> 32, packed & (2**32 - 1)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies nodes and edges")
    args = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    RedditShape.generate(device, args.scale).write_tables(args.tables)


if __name__ == "__main__":
    main()
