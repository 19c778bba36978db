"""Inference for seeds with their own time. Each gets its own tree of neighbours (disjoint sampling), as in training."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from pipeline.config.sizing import room
from pipeline.nn.footprint import sample_in_pieces
from pipeline.nn.model import Model
from pipeline.sampling.samplers import SamplerChoice
from pipeline.stores import Seeds, View, Worker, open_store


class TreeInference:
    """Embeds seeds that each have a time. Making one, and `run`, are collectives."""

    def __init__(self, worker: Worker, model: Model, view: View) -> None:
        store = open_store(worker, view, model.encoders, SamplerChoice("keyed", "").new_sampler, torch.float32)
        self._model = model.to(worker.device).eval()
        self._worker = worker
        self._loader = replace(model.layers.loader(store), random=False)

    @torch.no_grad()
    def run(self, seeds: Seeds) -> Iterator[tuple[Seeds, Tensor]]:
        """Yields the worker's own `seeds` on the device, some at a time and perhaps none, with their embeddings."""
        memory = room(self._worker.memory)
        for sampled in sample_in_pieces(self._model, self._loader, seeds, "inference", memory, self._worker.group):
            batch = self._loader.fetch_features(sampled)
            yield batch.seeds, self._model(batch)
