"""The timed sampler against a brute-force filter of each node's edges."""

import numpy as np
import pytest
import torch

from partitioning.formats.graph import TIME
from pipeline.runtime.times import VISIBLE, When
from pipeline.sampling.samplers import KeyedSampler
from pipeline.stores import Adjacency

FANOUT = 6


def timed_lists(seed):
    """Each edge's source is its position, so a sample says which edges it has. Many times are equal."""
    random = np.random.default_rng(seed)
    lists = [
        np.sort(random.integers(20, size=degree)) for degree in [0, 1, 5, 6, 7, 300, *random.integers(30, size=20), 0]
    ]
    indptr, times = torch.tensor([0, *map(len, lists)]).cumsum(0), torch.tensor(np.concatenate(lists)).double()
    return Adjacency(1000, indptr, torch.arange(len(times), dtype=torch.int32), {TIME: times})


@pytest.mark.parametrize("rule", ["recent", "uniform", "spaced"])
@pytest.mark.parametrize("seed", range(3))
def test_it_takes_only_edges_strictly_before_each_time(rule, seed):
    edges, random = timed_lists(seed), np.random.default_rng(seed)
    rows, times = (
        torch.tensor(random.integers(edges.num_nodes, size=400)),
        torch.tensor(random.integers(-2, 44, 400) / 2),
    )
    when = When(times, torch.arange(400) if rule == "uniform" else None, rule == "recent")
    block = KeyedSampler(edges)(rows + 1000, FANOUT, torch.tensor(seed), when)
    for number, (row, time) in enumerate(zip(rows, times, strict=True)):
        visible = [at for at in range(edges.indptr[row], edges.indptr[row + 1]) if edges.edata[TIME][at] < time]
        taken = block.index[number, : block.counts[number]].tolist()
        assert len(set(taken)) == len(taken) == min(len(visible), FANOUT) and set(taken) <= set(visible)
        assert block.edata[VISIBLE][number, 0] == len(visible)
        assert block.edata[TIME][number, : len(taken)].tolist() == edges.edata[TIME][taken].tolist()
        if rule == "recent":
            assert taken == visible[-FANOUT:]
        if rule == "spaced" and len(visible) > FANOUT:
            assert np.ptp(np.diff(taken)) <= 1 and taken[-1] - taken[0] >= len(visible) * (FANOUT - 1) // FANOUT


def test_uniform_takes_every_visible_edge_equally_often():
    edges, draws = timed_lists(0), 20_000
    when = When(torch.full((draws,), 2.0, dtype=torch.float64), torch.arange(draws), recent=False)
    block = KeyedSampler(edges)(torch.full((draws,), 1005), FANOUT, torch.tensor(1), when)
    counts = block.index.unique(return_counts=True)[1]
    assert len(counts) == block.edata[VISIBLE][0, 0] > FANOUT
    assert counts.tolist() == pytest.approx([draws * FANOUT / len(counts)] * len(counts), rel=0.06)
