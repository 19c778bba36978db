"""A sample that belongs to the user's ids: the same whatever the workers and parts, and tomorrow as today.

Each edge gets a hash of its two ends' keys, and a node takes the edges with the lowest, in that order. So a new edge
changes a sample by at most itself.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from pipeline.hashing import mix, top_bits
from pipeline.sampling.block import Block
from pipeline.stores.adjacency import Adjacency

_RANK_BITS = 38  # which leaves 25 for the row


def lasting_sample(
    adjacency: Adjacency, rows: slice, edges: Iterable[tuple[slice, Tensor]], keys: Tensor, fanout: int
) -> Block:
    """For some rows of `adjacency`, whose `edges` come in pieces. `keys` are those of all nodes."""
    degrees = adjacency.indptr[rows.start : rows.stop + 1].diff()
    own = mix(keys[adjacency.first + rows.start : adjacency.first + rows.stop])
    # Only hashes this low are worth sorting. Fewer than `fanout` are so for less than one node in ten million.
    limits = ((fanout + 6 * fanout**0.5 + 10) / degrees.double()).clamp(max=1).mul(2**_RANK_BITS).long()
    ranks, sources = [degrees[:0]], [adjacency.indices[:0]]
    for piece, row in edges:
        row, source = row - rows.start, adjacency.indices[piece]
        hashes = top_bits(mix(own[row] + keys.index_select(0, source)), _RANK_BITS)
        low = (hashes < limits[row]).nonzero().flatten()
        ranks.append(row[low] << _RANK_BITS | hashes[low])
        sources.append(source[low])
    ranked, order = torch.cat(ranks).sort(stable=True)
    found = torch.bincount(ranked >> _RANK_BITS, minlength=len(degrees))
    block = Block(degrees.new_zeros(len(degrees), fanout), found.clamp(max=fanout))
    places = (found.cumsum(0) - found)[:, None] + torch.arange(fanout, device=found.device)
    block.index.masked_scatter_(block.mask(), torch.cat(sources)[order[places[block.mask()]]].long())
    return block
