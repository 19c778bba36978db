"""A graph of Reddit's size and skew, made on a device, and the parts that train and embed on it. It is synthetic."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from partitioning.formats.graph import TEST, TRAIN
from partitioning.formats.types import EDGE_TYPE, NODE_TYPE
from pipeline.inference.layerwise import LayerwiseInference
from pipeline.inference.neighbourhood import needed_hops
from pipeline.inference.scratch import Scratch
from pipeline.nn.model import Model
from pipeline.runtime.process_group import ProcessGroup
from pipeline.sampling.samplers import KeyedSampler
from pipeline.stores import Adjacency, FeatureTable, PartitionBook, Sampler
from pipeline.stores.replicated import ReplicatedStore
from pipeline.tasks.labels import Classes, Labels

NODES, EDGES, FEATURES, CLASSES = 232_965, 114_615_892, 602, 41
TRAINING_SHARE, HOMOPHILY = 0.6586, 0.76
SIGNAL = 0.06  # of a class in its nodes' features, whose noise is 1
WRONG_LABELS = 0.05  # so that no model scores 1


@dataclass(frozen=True)
class Generated:
    adjacency: Adjacency
    features: Tensor
    labels: Labels

    @classmethod
    def on(cls, device: torch.device, scale: float) -> "Generated":
        torch.manual_seed(0)
        nodes = round(NODES * scale)
        with device:
            community = torch.randint(CLASSES, (nodes,)).sort().values
            pairs = _pairs(community, min(round(EDGES * scale) // 2, nodes * nodes // 64))
            number = torch.randperm(nodes)  # as hashing does, this leaves no locality in the numbering
            low, high = number[pairs >> 32], number[pairs & (2**32 - 1)]
            edges = torch.cat([low << 32 | high, high << 32 | low]).sort().values
            indptr = torch.searchsorted(edges, torch.arange(nodes + 1) << 32)
            community = community[number.argsort()]
            features = SIGNAL * torch.randn(CLASSES, FEATURES)[community] + torch.randn(nodes, FEATURES)
            label = community.where(torch.rand(nodes) > WRONG_LABELS, torch.randint(CLASSES, (nodes,)))
        split = torch.where(torch.rand(nodes) < TRAINING_SHARE, TRAIN, TEST)
        labels = Labels(Classes(list(range(CLASSES)), False, None), label.int().cpu(), split)
        return cls(Adjacency(0, indptr, (edges & (2**32 - 1)).int()), features, labels)

    @property
    def device(self) -> torch.device:
        return self.features.device

    def store(self, dtype: torch.dtype, on_host: bool = False, sampler: Sampler | None = None) -> ReplicatedStore:
        table = FeatureTable(self.features.to("cpu" if on_host else self.device, dtype), self.device)
        samplers, books = {EDGE_TYPE: sampler or KeyedSampler(self.adjacency)}, {NODE_TYPE: self._book()}
        return ReplicatedStore(
            samplers, {NODE_TYPE: table}, books, {EDGE_TYPE: self.adjacency.max_degree()}, self.device
        )

    def _book(self) -> PartitionBook:
        return PartitionBook([range(self.adjacency.num_nodes)], ProcessGroup())

    @torch.no_grad()
    def embed(self, model: Model) -> Tensor:
        scratch = Scratch(Path(tempfile.gettempdir()), 2**62, self.device)
        hops = needed_hops(
            [{EDGE_TYPE: self.adjacency}] * len(model.layers), {NODE_TYPE: self._book()}, {NODE_TYPE: None}, scratch
        )
        inference = LayerwiseInference(
            model.layers, hops, lambda _: [self.features], hops[0].src_rows.__getitem__, scratch, self.device
        )
        rows = inference.run()[NODE_TYPE]
        return torch.cat([rows(chunk) for chunk in inference.chunks(NODE_TYPE)])

    @torch.no_grad()
    def test_score(self, model: Model) -> float:
        assert model.head is not None
        right = model.head(self.embed(model)).argmax(1).cpu() == self.labels.values
        return float(right[self.labels.of_split(TEST)].float().mean())


def _pairs(community: Tensor, count: int) -> Tensor:
    """Distinct `low << 32 | high`. Ends are drawn by a log-normal weight, and most pairs inside one community."""
    ends = torch.randn(len(community), dtype=torch.float64).mul(1.1).exp().clamp(max=80).cumsum(0)
    bounds = torch.cat([ends.new_zeros(1), ends])[torch.searchsorted(community, torch.arange(CLASSES + 1))]

    def draw(low: Tensor, high: Tensor) -> Tensor:
        return torch.searchsorted(ends, low + (high - low) * torch.rand(count // 2, dtype=torch.float64))

    pairs = community[:0]
    while len(pairs) < count:
        u, inside = draw(bounds[0], bounds[-1]), torch.rand(count // 2) < HOMOPHILY
        v = draw(bounds[community[u]] * inside, bounds[community[u] + 1].where(inside, bounds[-1]))
        pairs = torch.cat([pairs, (u.minimum(v) << 32 | u.maximum(v))[u != v]]).unique()
    return pairs[torch.randperm(len(pairs))[:count]]
