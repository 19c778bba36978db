"""--method propagation: balanced label propagation, in tasks that each hold one group of shards.

Every node starts in a random part. In each round it moves to the part that most of its neighbours were in, less a
price that keeps the parts even. Noise, which fades over the rounds, lets communities that were split merge.

A graph that was partitioned by hash makes each group a random sample of the nodes. So if every task keeps its own
nodes balanced, the whole graph is, and the tasks need agree on nothing but the last round's parts.

Shapes: N nodes, P parts, L loads to balance (nodes, edges and training nodes).
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from partitioning.construct.moving import Assignment
from partitioning.construct.shuffle import BUCKET, ShuffleBlock, ShuffleFile, by_bucket, collect, scatter
from partitioning.construct.union import Union
from partitioning.formats.id_hashes import mix
from partitioning.io import Folder, InputError
from partitioning.io.tasks import StageRunner

MOST_PARTS = 256
ROUNDS = 30
NODES_PER_GROUP = 1 << 18
NODES_READ_AT_ONCE = 1 << 24  # of the last round's parts
_EDGES_PER_NODE = 32  # about the most of a node's neighbours that get a say
_SCORES_AT_ONCE = 1 << 22
_NOISE = 0.8  # in the first round; a node of mean degree has one vote in all
_LEAST_NOISE = 0.02  # to break ties
_RESTING = 0.1  # the fraction of nodes that stay put in a round, or two neighbours would swap parts for ever
_TOLERATED = 0.03  # the excess of the fullest part
_PRICE_STEP = 0.05
_TRIES = 12  # at finding prices, in each round
_LAST_TRIES = 100


def check_possible(parts: int) -> None:
    if parts > MOST_PARTS:
        raise InputError(f"--method propagation makes at most {MOST_PARTS} parts. Lower --parts.")


@dataclass(frozen=True)
class _Group:
    """Some consecutive shards, with the files that the tasks keep of them."""

    scratch: Folder
    shards: range
    nodes: range

    @property
    def edges_file(self) -> str:
        """A sample of its nodes' edges, as sorted `neighbour << 32 | row`."""
        return f"sampled-edges-{self.shards.start}"

    @property
    def nodes_file(self) -> str:
        """[N, 1 + L] float32: the edges that each sampled one stands for, and the node's loads."""
        return f"loads-{self.shards.start}"


def cut(stages: StageRunner, graph: Union, parts: int) -> Assignment:
    """Chooses each node's part."""
    scratch = stages.scratch
    size = max(NODES_PER_GROUP * len(graph.shards) // graph.num_nodes, 1)
    spans = [graph.shards[first : first + size] for first in graph.shards[::size]]
    groups = [_Group(scratch, shards, graph.span(shards)) for shards in spans]
    starts = np.array([group.nodes.start for group in groups])
    files = stages.run("sample edges", _sample_edges, [(scratch, graph, shard, starts) for shard in graph.shards])
    blocks = by_bucket(stages, "sample edges", files, len(groups))
    stages.run("group edges", _group_edges, [(graph, *pair) for pair in zip(groups, blocks, strict=True)])
    last = None
    for number in range(ROUNDS + 1):
        assignment = Assignment(scratch, f"parts-{number}", parts)
        tasks = [(group, last, assignment, number, graph.num_nodes) for group in groups]
        stages.run(f"propagate {number} of {ROUNDS}", _propagate, tasks)
        stages.run(f"join {number} of {ROUNDS}", _join, [(groups, assignment)])
        last = assignment
    return assignment


def _is_sampled(nodes: np.ndarray, neighbours: np.ndarray, counts: np.ndarray, salt: int) -> np.ndarray:
    """Returns a mask that keeps about `_EDGES_PER_NODE` of the `counts` edges of each node."""
    draws = mix((nodes.astype(np.int64) << 32 | neighbours).view(np.uint64) + np.uint64(salt << 63)) >> np.uint64(32)
    kept: np.ndarray = draws.view(np.int64) * counts < _EDGES_PER_NODE << 32
    return kept


def _sample_edges(name: str, scratch: Folder, graph: Union, shard: int, starts: np.ndarray) -> list[ShuffleFile]:
    """The task that saves a shard's degrees, and sends a sample of its edges to the groups of their nodes."""
    span = graph.span(range(shard, shard + 1))
    degrees = np.zeros(len(span), np.int64)
    for edges in graph.edges(shard):
        degrees += np.bincount(edges.dst - span.start, minlength=len(span))
    scratch.write(f"degrees-{shard}", degrees)

    def table(nodes: np.ndarray, neighbours: np.ndarray) -> pa.Table:
        return pa.table({"node": nodes, "neighbour": neighbours, BUCKET: np.searchsorted(starts, nodes, "right") - 1})

    def tables() -> Iterator[pa.Table]:
        for edges in graph.edges(shard):
            kept = edges.where(_is_sampled(edges.dst, edges.src, degrees[edges.dst - span.start], 0))
            yield table(kept.dst, kept.src)
            if graph.directed:  # an undirected graph has stored both directions already
                yield table(kept.src, kept.dst)

    return scatter(scratch, name, tables(), len(starts))


def _group_edges(_name: str, graph: Union, group: _Group, blocks: list[ShuffleBlock]) -> None:
    """The task that writes a group's two files. It thins the edges again, since a source may have been sent many."""
    scratch = group.scratch
    count = len(group.nodes)
    received = np.zeros(count, np.int64)
    kept = [np.empty(0, np.int64)]
    for table in collect(scratch, blocks):
        received += np.bincount(table["node"].to_numpy() - group.nodes.start, minlength=count)
    for table in collect(scratch, blocks):
        rows = table["node"].to_numpy() - group.nodes.start
        neighbours = table["neighbour"].to_numpy()
        kept.append((neighbours.astype(np.int64) << 32 | rows)[_is_sampled(rows, neighbours, received[rows], 1)])
    edges = np.concatenate(kept)
    edges.sort()
    degrees = np.concatenate([np.frombuffer(scratch.read(f"degrees-{shard}"), np.int64) for shard in group.shards])
    weights = np.maximum(degrees, received) / np.bincount(edges.astype(np.int32), minlength=count).clip(min=1)
    training = graph.is_training(group.shards)
    scratch.write(group.edges_file, edges)
    scratch.write(group.nodes_file, np.stack([weights, np.ones(count), degrees, training], 1).astype(np.float32))


def _propagate(
    _name: str, group: _Group, last: Assignment | None, assignment: Assignment, number: int, num_nodes: int
) -> None:
    """The task that chooses the parts of a group's nodes in one round."""
    random = np.random.default_rng([number, group.shards.start])
    parts = assignment.parts
    count = len(group.nodes)
    chosen = last.read(group.nodes).copy() if last else random.integers(parts, size=count).astype(assignment.dtype)
    if last and count:
        votes = _votes(group, last, num_nodes)
        columns = np.frombuffer(group.scratch.read(group.nodes_file), np.float32).reshape(count, -1)
        for rows in np.array_split(np.arange(count), -(-count * parts // _SCORES_AT_ONCE)):
            ours = votes[(votes >= rows[0] * parts) & (votes < (rows[-1] + 1) * parts)] - rows[0] * parts
            scores = np.bincount(ours, minlength=len(rows) * parts).reshape(-1, parts).astype(np.float32)
            scores *= columns[rows, :1]
            strengths = scores.sum(1, keepdims=True)
            mean = max(strengths.mean(), 1)
            noise = _NOISE * (1 - number / ROUNDS) * np.sqrt(strengths / mean) + _LEAST_NOISE
            scores = scores / mean + noise * random.random(scores.shape, np.float32)
            resting = np.flatnonzero(random.random(len(rows)) < _RESTING)
            scores[resting, chosen[rows[resting]]] = np.inf
            chosen[rows] = _balanced_choice(scores, columns[rows, 1:], _LAST_TRIES if number == ROUNDS else _TRIES)
    group.scratch.write(f"{assignment.name}-{group.shards.start}", chosen)


def _votes(group: _Group, last: Assignment, num_nodes: int) -> np.ndarray:
    """Returns `row * P + the neighbour's part` for each sampled edge of a group."""
    edges = np.frombuffer(group.scratch.read(group.edges_file), np.int64)
    votes = edges.astype(np.int32) * np.int32(last.parts)
    bounds = [*range(0, num_nodes, NODES_READ_AT_ONCE), num_nodes]
    for first, end in itertools.pairwise(bounds):
        start, stop = np.searchsorted(edges, [first << 32, end << 32])
        votes[start:stop] += last.read(range(first, end))[(edges[start:stop] >> 32) - first]
    return votes


def _balanced_choice(scores: np.ndarray, loads: np.ndarray, tries: int) -> np.ndarray:
    """Returns the part with the best of each node's `scores` [N, P], after a price for each of its `loads` [N, L].

    A price rises while its part has too much of that load. Its step grows until the sign turns, and is then halved.
    """
    parts = scores.shape[1]
    loads = loads[:, loads.any(0)]
    loads = loads / loads.mean(0)
    prices = np.zeros((loads.shape[1], parts), np.float32)
    before = np.zeros_like(prices)
    steps = np.full_like(prices, _PRICE_STEP)
    least = np.inf
    for _ in range(tries):
        choice = (scores - loads @ prices).argmax(1)
        excess = np.stack([np.bincount(choice, load, parts) for load in loads.T]) * parts / len(loads) - 1
        if excess.max() < least:
            least = excess.max()
            best = choice
        if least < _TOLERATED:
            break
        steps *= np.where(excess * before < 0, 0.5, 1.2)
        prices += steps * excess.clip(-0.5, 0.5)
        before = excess
    return np.asarray(best)


def _join(_name: str, groups: list[_Group], assignment: Assignment) -> None:
    """The task that strings a round's files together, so that the next round reads few."""
    with assignment.scratch.writing(assignment.name) as path, path.open("wb") as file:
        file.writelines(assignment.scratch.read(f"{assignment.name}-{group.shards.start}") for group in groups)
