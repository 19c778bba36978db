"""--method metis: METIS cuts a graph that was first partitioned by hash, all in one process."""

import importlib.util

import numpy as np

from partitioning.construct.moving import Assignment
from partitioning.construct.union import Union
from partitioning.formats.id_hashes import mix
from partitioning.io import InputError
from partitioning.io.machine import machine_memory
from partitioning.io.tasks import StageRunner, in_threads

EDGES_PER_NODE = 32  # about the most that METIS is shown of each node's; more cost much and change the cut little
_TOLERATED = 1.03  # the fullest part over the mean
_MOST_TRADES = 2000
BYTES_PER_EDGE = 120
BYTES_PER_NODE = 250


def check_possible(nodes: int, edge_rows: int) -> None:
    """Refuses the method if pymetis is missing, or if the graph is too large for this machine."""
    if not importlib.util.find_spec("pymetis"):
        raise InputError("--method metis needs pymetis: pip install pymetis, or sagepipe's extra 'metis'.")
    needed = BYTES_PER_NODE * nodes + BYTES_PER_EDGE * 2 * min(edge_rows, EDGES_PER_NODE * nodes)
    memory = machine_memory()
    if needed > memory:
        raise InputError(
            f"--method metis cuts the graph in one process, which needs up to {needed / 1e9:.1f} GB for {nodes:,} "
            f"nodes and {edge_rows:,} edge rows. This machine has {memory / 1e9:.1f} GB. Use --method propagation."
        )


def cut(stages: StageRunner, graph: Union, parts: int) -> Assignment:
    """Chooses each node's part in this process, on the machine whose memory was checked."""
    assignment = Assignment(stages.scratch, "parts", parts)
    StageRunner(stages.folder, in_threads(1)).run("cut with METIS", _cut, [(assignment, graph)])
    return assignment


def _cut(_name: str, assignment: Assignment, graph: Union) -> None:
    degrees = np.zeros(graph.num_nodes, np.int64)
    for shard in graph.shards:
        for edges in graph.edges(shard):
            np.add.at(degrees, edges.dst, 1)
    training = graph.is_training(graph.shards)
    part = _metis(_thinned(graph, degrees), [np.ones_like(degrees), degrees, training], assignment.parts)
    assignment.scratch.write(assignment.name, part.astype(assignment.dtype))


def _thinned(graph: Union, degrees: np.ndarray) -> np.ndarray:
    """Returns a sample of the edges, as sorted `dst << 32 | src` in both directions.

    Edges between hubs are dropped most.
    """
    kept = [np.empty(0, np.int64)]
    for shard in graph.shards:
        for edges in graph.edges(shard):
            low = np.minimum(edges.dst, edges.src).astype(np.int64)
            high = np.maximum(edges.dst, edges.src).astype(np.int64)
            draws = (mix((low << 32 | high).view(np.uint64)) >> np.uint64(32)).view(np.int64)
            keep = draws * np.minimum(degrees[low], degrees[high]) < EDGES_PER_NODE << 32
            kept += [low[keep] << 32 | high[keep], high[keep] << 32 | low[keep]]
    packed = np.sort(np.concatenate(kept))
    distinct: np.ndarray = packed[np.diff(packed, prepend=-1) != 0]
    return distinct


def _metis(edges: np.ndarray, loads: list[np.ndarray], parts: int) -> np.ndarray:
    """Returns each node's part, such that every one of `loads` is about even over the parts."""
    import pymetis

    nodes = len(loads[0])
    if nodes < 8 * parts or not len(edges):  # METIS prints complaints about so little
        return np.arange(nodes) % parts
    indptr = np.searchsorted(edges, np.arange(nodes + 1) << 32)
    indices = edges & (2**32 - 1)
    fractions = np.stack([load * (parts / load.sum()) for load in loads if load.any()], 1)
    weights = np.ceil(fractions.sum(1) * 10 * nodes / parts).astype(np.int64)
    adjacency = pymetis.CSRAdjacency(indptr, indices)
    options = pymetis.Options(seed=1)
    part = np.array(pymetis.part_graph(parts, adjacency, vweights=weights, options=options).vertex_part, np.int64)
    for _ in range(_MOST_TRADES):
        totals = np.stack([np.bincount(part, fraction, parts) for fraction in fractions.T], 1)
        if totals.max() <= _TOLERATED or not _rebalance(part, totals, fractions, indptr, indices):
            break
    return part


def _rebalance(
    part: np.ndarray, totals: np.ndarray, fractions: np.ndarray, indptr: np.ndarray, indices: np.ndarray
) -> bool:
    """Evens out the most uneven load a little, and returns whether it could. pymetis balances only the loads' sum.

    The part with the most of that load, and the part with the least, halve the gap between them by trading the nodes
    that cut the fewest edges for what they bring.
    """
    fullest, load = np.unravel_index(totals.argmax(), totals.shape)
    emptiest = totals[:, load].argmin()
    side = (part == fullest).astype(np.int8) - (part == emptiest)
    gap = totals[fullest] - totals[emptiest]
    nodes = np.flatnonzero(side)
    degrees = indptr[nodes + 1] - indptr[nodes]
    moved = fractions[nodes] * side[nodes, None]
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
