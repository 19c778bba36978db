"""GraphSAGE as someone who knows PyG would train it on a GPU: trimmed `SAGEConv` layers, bfloat16 and fused Adam."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.nn import SAGEConv

from partitioning.formats.types import EDGE_TYPE, NODE_TYPE
from pipeline.runtime.device import autocast, has_bfloat16
from pipeline.sampling.batches import Batches, LocalBatch
from pipeline.sampling.loader import NeighborLoader
from pipeline.stores import Store


class PygStep:
    """`store` gives it sampled blocks and gathered features. Each layer computes only the nodes that the next reads."""

    def __init__(self, store: Store, classes: int, in_feats: int, fanouts: tuple[int, ...], dim: int) -> None:
        self._loader = NeighborLoader(store, {EDGE_TYPE: fanouts})
        widths = [in_feats] + [dim] * (len(fanouts) - 1)
        self._layers = nn.ModuleList(SAGEConv(width, dim) for width in widths).to(store.device)
        self._head = nn.Linear(dim, classes).to(store.device)
        self._adam = torch.optim.Adam([*self._layers.parameters(), *self._head.parameters()], 0.01, fused=True)

    def run_steps(self, batches: Batches, steps: range) -> Iterator[int]:
        for step in steps:
            self._step(batches[step])
            yield step

    def _step(self, local: LocalBatch) -> None:
        device, depth = self._loader.store.device, len(self._layers)
        batch = self._loader.load(local)
        h, blocks = batch.features[NODE_TYPE], [hop[EDGE_TYPE] for hop in batch.blocks]
        with autocast(device, has_bfloat16(device)):
            for number, (layer, block) in enumerate(zip(self._layers, blocks, strict=True), 1):
                dst, place = block.mask().nonzero().unbind(1)
                h = layer((h, h[: block.num_dst_nodes]), torch.stack([block.index[dst, place], dst]))
                h = F.normalize(h if number == depth else h.relu())
            loss = F.cross_entropy(self._head(h), local.seeds.known_labels.long())
        self._adam.zero_grad()
        loss.backward()
        self._adam.step()
