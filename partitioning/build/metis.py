"""Parts that keep neighbours together: METIS cuts a graph of hash parts, whose nodes and edges are then moved."""

import importlib.util
from typing import Any

import numpy as np

from partitioning.build.runs import Run, RunWriter
from partitioning.build.shuffle import BUCKET, Spill, scatter
from partitioning.errors import InputError
from partitioning.graph import TRAIN, Graph
from partitioning.keys import mix, shard_of
from partitioning.machine import machine_memory
from partitioning.storage import Folder

EDGES_PER_NODE = 32  # about the most that METIS is shown of each node's; more cost much and change the cut little
_TOLERATED, _MOST_TRADES = 1.03, 2000
BYTES_PER_EDGE, BYTES_PER_NODE = 120, 250


def check_possible(nodes: int, edge_rows: int) -> None:
    if not importlib.util.find_spec("pymetis"):
        raise InputError("--method metis needs pymetis: pip install pymetis, or sagepipe's extra 'metis'.")
    needed = BYTES_PER_NODE * nodes + BYTES_PER_EDGE * 2 * min(edge_rows, EDGES_PER_NODE * nodes)
    if needed > (memory := machine_memory()):
        raise InputError(
            f"--method metis cuts the graph in one process, which needs up to {needed / 1e9:.1f} GB for {nodes:,} "
            f"nodes and {edge_rows:,} edge rows. This machine has {memory / 1e9:.1f} GB. Use --method hash."
        )


def cut(_name: str, scratch: Folder, graph: Graph, parts: int) -> list[int]:
    """Writes each node's new number, and returns the new offsets of the shards."""
    degrees = np.zeros(graph.nodes, np.int64)
    for shard in graph.shards:
        for edges in graph.read_edges(shard):
            np.add.at(degrees, edges.dst, 1)
    training = graph.read_column(graph.shards, "split").to_numpy() == TRAIN
    part = _metis(_thinned(graph, degrees), [np.ones_like(degrees), degrees, training], parts)
    per_part = len(graph.shards) // parts
    shard_after = part * per_part + shard_of(graph.read_column(graph.shards, "key").to_numpy(), per_part)
    numbers = np.empty(graph.nodes, np.int32)
    numbers[np.argsort(shard_after, kind="stable")] = np.arange(graph.nodes)  # hash parts are in key order already
    scratch.write("numbers", numbers)
    return [0, *np.bincount(shard_after, minlength=len(graph.shards)).cumsum().tolist()]


def _thinned(graph: Graph, degrees: np.ndarray) -> np.ndarray:
    """Sorted `dst << 32 | src` in both directions. An edge between two busy nodes is kept by chance."""
    kept = [np.empty(0, np.int64)]
    for shard in graph.shards:
        for edges in graph.read_edges(shard):
            low, high = (end(edges.dst, edges.src).astype(np.int64) for end in (np.minimum, np.maximum))
            draws = (mix((low << 32 | high).view(np.uint64)) >> np.uint64(32)).view(np.int64)
            keep = draws * np.minimum(degrees[low], degrees[high]) < EDGES_PER_NODE << 32
            kept += [low[keep] << 32 | high[keep], high[keep] << 32 | low[keep]]
    packed = np.sort(np.concatenate(kept))
    distinct: np.ndarray = packed[np.diff(packed, prepend=-1) != 0]
    return distinct


def _metis(edges: np.ndarray, loads: list[np.ndarray], parts: int) -> np.ndarray:
    import pymetis

    nodes = len(loads[0])
    if nodes < 8 * parts or not len(edges):  # METIS prints complaints about so little
        return np.arange(nodes) % parts
    indptr, indices = np.searchsorted(edges, np.arange(nodes + 1) << 32), edges & (2**32 - 1)
    shares = np.stack([load * (parts / load.sum()) for load in loads if load.any()], 1)
    weights = np.ceil(shares.sum(1) * 10 * nodes / parts).astype(np.int64)
    adjacency, options = pymetis.CSRAdjacency(indptr, indices), pymetis.Options(seed=1)
    part = np.array(pymetis.part_graph(parts, adjacency, vweights=weights, options=options).vertex_part, np.int64)
    for _ in range(_MOST_TRADES):
        totals = np.stack([np.bincount(part, share, parts) for share in shares.T], 1)
        if totals.max() <= _TOLERATED or not _trade(part, totals, shares, indptr, indices):
            break
    return part


def _trade(part: np.ndarray, totals: np.ndarray, shares: np.ndarray, indptr: np.ndarray, indices: np.ndarray) -> bool:
    """pymetis evens out one weight, the sum of ours. This evens out each, and says whether it could do anything.

    The part with the most of any load, and that with the least of it, halve the gap between their loads by trading
    the nodes that cut the fewest edges for what they bring.
    """
    fullest, load = np.unravel_index(totals.argmax(), totals.shape)
    emptiest = totals[:, load].argmin()
    side, gap = (part == fullest).astype(np.int8) - (part == emptiest), totals[fullest] - totals[emptiest]
    nodes = np.flatnonzero(side)
    degrees, moved = indptr[nodes + 1] - indptr[nodes], shares[nodes] * side[nodes, None]
    edges = np.arange(degrees.sum()) + np.repeat(indptr[nodes + 1] - degrees.cumsum(), degrees)
    cuts = np.bincount(np.repeat(np.arange(len(nodes)), degrees), side[indices[edges]], len(nodes)) * side[nodes]
    gains = moved @ gap - np.square(moved).sum(1)
    useful = np.flatnonzero(gains > 0)
    order = useful[np.argsort((cuts[useful].clip(min=0) + 1) / gains[useful], kind="stable")]
    if not len(order):
        return False
    left = np.linalg.norm(gap - 2 * moved[order].cumsum(0), axis=1).clip(min=np.linalg.norm(gap) / 2)
    traded = nodes[order[: left.argmin() + 1]]
    part[traded] = fullest + emptiest - part[traded]
    return True


def move_nodes(name: str, scratch: Folder, graph: Graph, shard: int, offsets: np.ndarray) -> list[Spill]:
    span = graph.span(range(shard, shard + 1))
    if not span:
        return []
    numbers = np.frombuffer(scratch.read("numbers", 4 * span.start, 4 * span.stop), np.int32)
    buckets: Any = [np.searchsorted(offsets, numbers, "right") - 1]
    return scatter(scratch, name, [graph.read_nodes(shard).append_column(BUCKET, buckets)])


def move_edges(name: str, scratch: Folder, graph: Graph, shard: int, offsets: np.ndarray) -> list[Run]:
    numbers, writer = np.frombuffer(scratch.read("numbers"), np.int32), RunWriter(scratch, name, offsets)
    for edges in graph.read_edges(shard):
        writer.add(numbers[edges.dst], numbers[edges.src], edges.weight)
    return writer.finish()
