"""What a graph must hold, computed row by row from its tables."""

import collections

import numpy as np

from partitioning.formats.graph import SPLITS, Graph
from partitioning.io.storage import Folder
from tests.graphs import communities


def messy(text=False):
    """A graph with weights, and with rows of each kind that is dropped."""
    nodes, edges = communities()
    more = np.array([(1, 2), (1, 2), (2, 1), (3, 3), (3, 3), (4, 700), (701, 4), (702, 702)])
    edges = {"src": np.append(edges["src"], more[:, 0]), "dst": np.append(edges["dst"], more[:, 1])}
    if text:
        nodes["id"] = np.char.add("nœud-", nodes["id"].astype(str))
        edges = {end: np.char.add("nœud-", ids.astype(str)) for end, ids in edges.items()}
    return nodes, edges | {"w": np.arange(len(edges["src"])) % 7 / 4}


def brute_force(nodes, edges, directed, weighted):
    known, kept = set(nodes["id"].tolist()), collections.Counter()
    dropped = dict.fromkeys(["dangling", "self_loop", "duplicate"], 0)
    for src, dst, weight in zip(*(edges[name].tolist() for name in ("src", "dst", "w")), strict=True):
        if src not in known or dst not in known:
            dropped["dangling"] += 1
        elif src == dst:
            dropped["self_loop"] += 1
        elif weighted and not weight:
            dropped["zero_weight"] = dropped.get("zero_weight", 0) + 1
        else:
            dropped["duplicate"] += (src, dst) in kept
            kept[src, dst] += weight
            if not directed:
                kept[dst, src] += weight
    return kept, dropped


def check(folder, nodes, edges, directed=False):
    """Compares all that a graph stores with the tables that it was made from."""
    graph = Graph.open(Folder(folder))
    kept, dropped = brute_force(nodes, edges, directed, weighted=bool(graph.edges.attributes))
    ids, label, split = (graph.nodes.read_column(name).to_pylist() for name in ("id", "label", "split"))
    assert sorted(ids) == sorted(nodes["id"].tolist())
    row_of = {node: row for row, node in enumerate(nodes["id"].tolist())}
    rows = [row_of[node] for node in ids]
    assert np.array_equal(
        np.concatenate([*map(graph.nodes.read_features, graph.nodes.shards)]), nodes["features"][rows]
    )
    assert (label, split) == (nodes["label"][rows].tolist(), [SPLITS[word] for word in nodes["split"][rows]])
    pairs, weights = [], []
    for shard in graph.nodes.shards:
        for batch in graph.edges.read(shard):
            assert graph.nodes.offsets[shard] <= batch.dst.min() <= batch.dst.max() < graph.nodes.offsets[shard + 1]
            pairs += zip(batch.dst.tolist(), batch.src.tolist(), strict=True)
            weights += batch.edata["weight"].tolist() if graph.edges.attributes else []
    stored = [(ids[src], ids[dst]) for dst, src in pairs]
    assert pairs == sorted(pairs)
    assert sorted(stored) == sorted(kept)
    assert weights == [kept[pair] for pair in stored if graph.edges.attributes]
    degrees = collections.Counter(dst for _, dst in kept)
    counts = [len(kept), dropped, len(ids) - len(degrees), max(degrees.values(), default=0)]
    assert [getattr(graph.manifest, key) for key in ("edges", "dropped", "isolated", "max_degree")] == counts
    return graph
