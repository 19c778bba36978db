"""A pair's own history at a time. It is `read_history` on an adjacency whose "nodes" are pairs."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from partitioning.formats.history import History
from pipeline.stores.adjacency import Adjacency
from pipeline.stores.history import read_history


def read_pair_history(
    history: History, adjacency: Adjacency, delay: float, src: Tensor, dst: Tensor, times: Tensor
) -> Tensor:
    """Returns [rows, sums] over the edges from each `src` to its `dst` before its time. All tensors are on the host.

    Args:
        history: What is summed, which is the first of its `edges`.
        adjacency: Timed edges, with the lists of all of `dst`.
        delay: How long after its time an edge becomes visible.
    """
    pairs, pair_of_row = (dst << 32 | src).unique(return_inverse=True)
    src_type, relation, dst_type = history.edges[0].edge_type
    edge_type = (src_type, relation, dst_type)
    one_direction = replace(history, edges=history.edges[:1])
    return read_history(one_direction, {edge_type: _by_pair(adjacency, pairs)}, {edge_type: delay}, pair_of_row, times)


def _by_pair(adjacency: Adjacency, pairs: Tensor) -> Adjacency:
    """Returns a list of edges, in order of time, for each of some sorted pairs: `destination << 32 | source`."""
    nodes = (pairs >> 32).unique_consecutive()
    degrees = adjacency.count_visible(nodes, None)
    first_edges = adjacency.indptr[nodes - adjacency.first]
    shifts = first_edges - (degrees.cumsum(0) - degrees)
    edges = torch.arange(int(degrees.sum())) + shifts.repeat_interleave(degrees)
    pair_of_edge = nodes.repeat_interleave(degrees) << 32 | adjacency.indices[edges]
    places = torch.searchsorted(pairs, pair_of_edge).clamp_(max=max(len(pairs) - 1, 0))
    is_asked = pairs[places] == pair_of_edge
    places, order = places[is_asked].sort(stable=True)
    edges = edges[is_asked][order]
    indptr = F.pad(places.bincount(minlength=len(pairs)).cumsum(0), (1, 0))
    edata = {name: values[edges] for name, values in adjacency.edata.items()}
    return Adjacency(0, indptr, adjacency.indices[edges], edata)
