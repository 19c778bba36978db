"""The Reddit shape as a worker would hold it, without files, and the parts that train and embed on it."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.reddit_shape import CLASSES, RedditShape
from partitioning.formats.graph import TEST
from partitioning.formats.types import EDGE_TYPE, NODE_TYPE
from pipeline.heads.labels import Classes
from pipeline.inference.layerwise import LayerwiseInference
from pipeline.inference.neighbourhood import needed_hops
from pipeline.inference.scratch import Scratch
from pipeline.nn.model import Model
from pipeline.runtime.process_group import ProcessGroup
from pipeline.sampling.samplers import KeyedSampler
from pipeline.stores import Adjacency, FeatureTable, PartitionBook, Sampler
from pipeline.stores.replicated import ReplicatedStore
from pipeline.tasks.labels import Labels


@dataclass(frozen=True)
class Generated:
    adjacency: Adjacency
    features: Tensor
    labels: Labels

    @classmethod
    def of(cls, shape: RedditShape) -> "Generated":
        one, other = shape.pairs
        edges = torch.cat([one << 32 | other, other << 32 | one]).sort().values
        indptr = torch.searchsorted(edges, torch.arange(len(shape.labels) + 1, device=edges.device) << 32)
        labels = Labels(Classes(list(range(CLASSES)), False, None), shape.labels.int().cpu(), shape.split.cpu())
        return cls(Adjacency(0, indptr, (edges & (2**32 - 1)).int()), shape.features, labels)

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
            layers=model.layers,
            hops=hops,
            inputs=lambda _: [self.features],
            id_hashes=hops[0].src_rows.__getitem__,
            scratch=scratch,
            device=self.device,
        )
        rows = inference.run()[NODE_TYPE]
        return torch.cat([rows(chunk) for chunk in inference.chunks(NODE_TYPE)])

    @torch.no_grad()
    def test_score(self, model: Model) -> float:
        assert model.head is not None
        right = model.head(self.embed(model)).argmax(1).cpu() == self.labels.values
        return float(right[self.labels.of_split(TEST)].float().mean())
