"""Refuses to hold edges out of a relation while another relation shows the same pairs, which would be leakage."""

import numpy as np

from partitioning.formats.graph import EdgeSet, Graph
from partitioning.io import InputError

_SAMPLED_NODES = 2000
_FEWEST_PAIRS = 10  # for a share of them to be no accident
_REPEATED_SHARE = 0.9


def refuse_repeated_relations(graph: Graph, predicted: EdgeSet) -> None:
    """Refuses a relation whose pairs are nearly all edges of the `predicted` one, in either direction.

    Any of its pairs that training lacks is then a held-out edge. Relations that only overlap, as views and purchases
    do, are fine. So are two with times, unless the user has split the edges, since a seed sees only earlier ones.
    """
    others = [graph.predicted(name) for name in graph.manifest.relations if name != predicted.relation]
    others = [other for other in others if {other.src.type, other.dst.type} == {predicted.src.type, predicted.dst.type}]
    if predicted.timed and not predicted.split:
        others = [other for other in others if not other.timed]
    if not others:
        return
    nodes = predicted.dst.sample(_SAMPLED_NODES)
    edges = predicted.into(nodes)
    own_pairs = _pairs(edges.dst, edges.src)
    if len(own_pairs) > len(nodes) * predicted.src.num_nodes / 2:  # most pairs of any relation would be among them
        return
    for other in others:
        if other.dst is predicted.dst:
            edges = other.into(nodes)
            _refuse_if_among(_pairs(edges.dst, edges.src), own_pairs, other, predicted, "")
        if other.src is predicted.dst:
            edges = graph.edges_from(other, nodes)
            _refuse_if_among(_pairs(edges.src, edges.dst), own_pairs, other, predicted, ", turned round")


def _pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.unique(first.astype(np.int64) << 32 | second)


def _refuse_if_among(pairs: np.ndarray, own_pairs: np.ndarray, other: EdgeSet, predicted: EdgeSet, how: str) -> None:
    if len(pairs) < _FEWEST_PAIRS:
        return
    share = np.isin(pairs, own_pairs).mean()
    if share >= _REPEATED_SHARE:
        raise InputError(
            f"The relation {other.relation} repeats {predicted.relation}: {share:.0%} of its pairs are edges of "
            f"{predicted.relation}{how}. It would show the edges that are held out for validation and test. Remove "
            f"{other.relation} from the schema, and partition again. A relation's reverse needs no entry: it is "
            "followed by itself between two types, and with `both-directions` within one."
        )
