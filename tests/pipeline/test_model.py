"""Sampling, and the layers on a sample, against DGL and PyG."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from scipy.stats import chisquare

from pipeline.model.sage import Sage
from pipeline.sampling.batch import Recipe
from pipeline.sampling.dgl_import import import_dgl
from pipeline.sampling.dgl_sampler import DglSampler
from pipeline.sampling.keyed import KeyedSampler
from pipeline.sampling.keys import Keys
from pipeline.settings import TrainSettings
from tests.pipeline.helpers import adjacency_of, ragged, store_of

samplers = pytest.mark.parametrize("sampler", [DglSampler, KeyedSampler])


def load(recipe, sampler, lists, table, seeds):
    return recipe.load(store_of(sampler, lists, table), seeds, Keys.of(torch.tensor(7), 2))


def dgl_layer(ours, h, src, dst, count):
    dgl = import_dgl()
    layer = dgl.nn.SAGEConv(ours.inputs, ours.outputs, type(ours).__name__.lower())
    layer.load_state_dict(ours.state_dict())
    block = dgl.create_block((src, dst), num_src_nodes=len(h), num_dst_nodes=count)
    return layer(block, h), dict(layer.named_parameters())


def pyg_layer(ours, h, src, dst, count):
    from torch_geometric.nn import SAGEConv

    layer = SAGEConv(ours.inputs, ours.outputs)
    names = {"fc_neigh.weight": "lin_l.weight", "fc_self.bias": "lin_l.bias", "fc_self.weight": "lin_r.weight"}
    layer.load_state_dict({names[name]: tensor for name, tensor in ours.state_dict().items()})
    return layer((h, h[:count]), torch.stack([src, dst])), {name: layer.get_parameter(names[name]) for name in names}


SHAPES = {"fused": (True, False), "gathered": (False, False), "unrolled": (True, True)}
CASES = [("mean", peer, shape) for peer in (dgl_layer, pyg_layer) for shape in SHAPES]
CASES += [("gcn", dgl_layer, shape) for shape in SHAPES] + [(name, dgl_layer, "gathered") for name in ("pool", "lstm")]


@pytest.mark.parametrize(("aggregator", "peer", "shape"), CASES)
@pytest.mark.parametrize("width", [5, 33])
def test_outputs_and_gradients_equal_the_peers(aggregator, peer, shape, width):
    torch.manual_seed(0)
    table, seeds = torch.randn(200, width), torch.arange(0, 200, 5)
    network = Sage(TrainSettings(dim=16, aggregator=aggregator, lstm_dim=0), width, 0)
    for name, parameter in network.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    # A keyed sample is the same whatever the recipe, so the peer can be given the plainest form of it.
    ours = network(load(Recipe((25, 10), *SHAPES[shape]), KeyedSampler, ragged(), table, seeds))
    batch = load(Recipe((25, 10), False), KeyedSampler, ragged(), table, seeds)
    h, parameters = batch.features, {}
    for depth, (layer, block) in enumerate(zip(network.layers, batch.blocks, strict=True)):
        h, named = peer(layer, h, block.index[block.mask()], block.mask().nonzero()[:, 0].contiguous(), len(block))
        h = F.normalize(h if depth else h.relu())
        parameters |= {f"layers.{depth}.{name}": parameter for name, parameter in named.items()}
    torch.testing.assert_close(ours, h)
    direction = torch.randn_like(h)
    ours.backward(direction)
    h.backward(direction)
    torch.testing.assert_close(
        {name: parameter.grad for name, parameter in network.named_parameters()},
        {name: parameter.grad for name, parameter in parameters.items()},
    )


@samplers
def test_on_a_regular_tree_a_seed_gets_10_neighbours_and_each_of_those_25(sampler):
    nodes = 1 + 30 + 30**2
    children = [range(30 * node + 1, 30 * node + 31) if node <= 30 else [] for node in range(nodes)]
    recipe = Sage(TrainSettings(), 1, 0).recipe(max_degree=30)
    batch = load(recipe, sampler, children, torch.zeros(nodes, 1), torch.tensor([0]))
    outer, inner = batch.blocks
    assert inner.counts.tolist() == [10]
    assert len(set(batch.nodes[0][inner.index[0]].tolist()) & set(children[0])) == 10
    assert outer.counts.tolist() == [25] * 11
    for node, row in zip(batch.nodes[0].tolist(), outer.index.tolist(), strict=True):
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
        [sample(torch.tensor([5]), 3, Keys.of(torch.tensor(key), 1).sample[0]).index for key in range(700)]
    )
    for index in (over_nodes, over_keys):
        counts = (2**index).sum(1).unique(return_counts=True)[1]
        assert len(counts) == 35
        assert chisquare(counts).pvalue > 0.001


@samplers
def test_a_batch_in_which_no_node_has_a_neighbour(sampler):
    lists = dataclasses.replace(adjacency_of([[1], [], []]), weights=torch.ones(1))
    block = sampler(lists)(torch.tensor([2, 1, 2]), 4, torch.tensor(0))
    assert (block.counts.tolist(), block.shares().sum()) == ([0, 0, 0], 0)
