"""The layers on a sampled batch, against DGL's and PyG's."""

import pytest
import torch
import torch.nn.functional as F

from partitioning.formats.types import EDGE_TYPE, NODE_TYPE
from pipeline.config.settings import TrainSettings
from pipeline.nn.graphsage import GraphSAGE
from pipeline.sampling.dgl_import import import_dgl
from pipeline.sampling.loader import NeighborLoader
from pipeline.sampling.samplers import KeyedSampler
from tests.pipeline.helpers import batch_of, ragged, store_of


def dgl_layer(ours, h, src, dst, count):
    dgl = import_dgl()
    layer = dgl.nn.SAGEConv(
        ours.in_feats.src,
        ours.out_feats,
        {"MaxPool": "pool"}.get(name := type(ours).__name__.removesuffix("Layer"), name.lower()),
    )
    layer.load_state_dict(ours.state_dict())
    block = dgl.create_block((src, dst), num_src_nodes=len(h), num_dst_nodes=count)
    return layer(block, h), dict(layer.named_parameters())


def pyg_layer(ours, h, src, dst, count):
    from torch_geometric.nn import SAGEConv

    layer = SAGEConv(ours.in_feats.src, ours.out_feats)
    names = {"fc_neigh.weight": "lin_l.weight", "fc_self.bias": "lin_l.bias", "fc_self.weight": "lin_r.weight"}
    layer.load_state_dict({names[name]: tensor for name, tensor in ours.state_dict().items()})
    return layer((h, h[:count]), torch.stack([src, dst])), {name: layer.get_parameter(names[name]) for name in names}


SHAPES = {
    "fused": {"averages_outer_hop": True},
    "gathered": {},
    "unrolled": {"averages_outer_hop": True, "padded_size": 40},
}
CASES = [("mean", peer, shape) for peer in (dgl_layer, pyg_layer) for shape in SHAPES]
CASES += [("gcn", dgl_layer, shape) for shape in SHAPES] + [(name, dgl_layer, "gathered") for name in ("pool", "lstm")]


@pytest.mark.parametrize(("aggregator", "peer", "shape"), CASES)
@pytest.mark.parametrize("width", [5, 33])
def test_outputs_and_gradients_equal_the_peers(aggregator, peer, shape, width):
    torch.manual_seed(0)
    table, seeds = torch.randn(200, width), batch_of(torch.arange(0, 200, 5), 7)
    network = GraphSAGE({NODE_TYPE: width}, TrainSettings(dim=16, aggregator=aggregator, lstm_dim=0))
    for name, parameter in network.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    # A keyed sample is the same whatever the loader, so the peer can be given the plainest form of it.
    store = store_of(KeyedSampler, ragged(), table)
    ours = network(NeighborLoader(store, {EDGE_TYPE: (25, 10)}, **SHAPES[shape]).load(seeds))
    batch = NeighborLoader(store, {EDGE_TYPE: (25, 10)}).load(seeds)
    h, parameters = batch.features[NODE_TYPE], {}
    for depth, (layer, block) in enumerate(zip(network, [hop[EDGE_TYPE] for hop in batch.blocks], strict=True)):
        h, named = peer(
            layer, h, block.index[block.mask()], block.mask().nonzero()[:, 0].contiguous(), block.num_dst_nodes
        )
        h = F.normalize(h if depth else h.relu())
        parameters |= {f"{depth}.{name}": parameter for name, parameter in named.items()}
    torch.testing.assert_close(ours, h)
    direction = torch.randn_like(h)
    ours.backward(direction)
    h.backward(direction)
    torch.testing.assert_close(
        {name: parameter.grad for name, parameter in network.named_parameters()},
        {name: parameter.grad for name, parameter in parameters.items()},
    )
