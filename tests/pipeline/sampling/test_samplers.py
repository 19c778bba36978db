"""Both samplers draw uniform, repeatable samples, and blocks carry their edges' attributes."""

import dataclasses

import pytest
import torch
from scipy.stats import chisquare

from partitioning.formats.types import EDGE_TYPE, NODE_TYPE
from pipeline import kernels
from pipeline.config.settings import TrainSettings
from pipeline.nn.graphsage import GraphSAGE
from pipeline.runtime.block import relabel, unroll
from pipeline.sampling.minibatch import RandomKeys
from pipeline.sampling.samplers import DglSampler, KeyedSampler
from tests.pipeline.helpers import adjacency_of, batch_of, ragged, store_of

samplers = pytest.mark.parametrize("sampler", [DglSampler, KeyedSampler])


@samplers
def test_on_a_regular_tree_a_seed_gets_10_neighbours_and_each_of_those_25(sampler):
    nodes = 1 + 30 + 30**2
    children = [range(30 * node + 1, 30 * node + 31) if node <= 30 else [] for node in range(nodes)]
    loader = GraphSAGE({NODE_TYPE: 1}, TrainSettings()).loader(store_of(sampler, children, torch.zeros(nodes, 1)))
    batch = loader.load(batch_of(torch.tensor([0]), 7))
    outer, inner = (hop[EDGE_TYPE] for hop in batch.blocks)
    assert inner.counts.tolist() == [10]
    assert len(set(batch.dst_nodes[0][NODE_TYPE][inner.index[0]].tolist()) & set(children[0])) == 10
    assert outer.counts.tolist() == [25] * 11
    for node, row in zip(batch.dst_nodes[0][NODE_TYPE].tolist(), outer.index.tolist(), strict=True):
        assert len(set(row) & set(children[node])) == 25


@samplers
def test_a_sample_is_distinct_neighbours_and_repeats_with_its_key(sampler):
    lists, nodes = ragged(), torch.randperm(200, generator=torch.Generator().manual_seed(0))
    block, again, other = (sampler(adjacency_of(lists))(nodes, 10, torch.tensor(key)) for key in (1, 1, 2))
    for node, row, count in zip(nodes.tolist(), block.index.tolist(), block.counts.tolist(), strict=True):
        assert len(set(row[:count]) & set(lists[node])) == count == min(10, len(lists[node]))
    assert torch.equal(block.index, again.index)
    assert not torch.equal(block.index, other.index)


@samplers
def test_chi_square_finds_every_set_of_neighbours_as_likely(sampler):
    """Over nodes under one key, and over keys for one node: each of the 35 sets of three among seven."""
    sample = sampler(adjacency_of([range(7)] * 7000))
    over_nodes = sample(torch.arange(7000), 3, torch.tensor(3)).index
    over_keys = torch.cat(
        [sample(torch.tensor([5]), 3, RandomKeys.derive(torch.tensor(key), 1).sample[0]).index for key in range(700)]
    )
    for index in (over_nodes, over_keys):
        counts = (2**index).sum(1).unique(return_counts=True)[1]
        assert len(counts) == 35
        assert chisquare(counts).pvalue > 0.001


@samplers
def test_a_batch_in_which_no_node_has_a_neighbour(sampler):
    lists = dataclasses.replace(adjacency_of([[1], [], []]), edata={"weight": torch.ones(1)})
    block = sampler(lists)(torch.tensor([2, 1, 2]), 4, torch.tensor(0))
    assert (block.counts.tolist(), kernels.mean_coefficients(block).sum()) == ([0, 0, 0], 0)


@samplers
def test_any_edge_attribute_stays_with_its_edge(sampler):
    edges, nodes = adjacency_of(ragged()), torch.arange(200)
    ends = torch.stack([torch.repeat_interleave(edges.degrees()), edges.indices], 1)
    edges = dataclasses.replace(edges, edata={"ends": ends, "half": edges.indices / 2})
    block = sampler(edges)(nodes, 10, torch.tensor(0)).shuffle(nodes, torch.tensor(1))
    mask = block.mask()
    assert torch.equal(block.edata["ends"][mask], torch.stack([mask.nonzero()[:, 0], block.index[mask]], 1))
    assert torch.equal(block.edata["half"][mask], block.index[mask] / 2)
    assert relabel(nodes, [block])[1][0].edata is unroll(nodes, [block])[1][0].edata is block.edata
