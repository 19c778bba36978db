"""Inference for seeds with their own time. Each gets its own tree of neighbours (disjoint sampling), as in training."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from pipeline.config.sizing import room
from pipeline.inference.own_history import with_history
from pipeline.nn.footprint import sample_in_pieces
from pipeline.nn.model import Model
from pipeline.sampling.samplers import SamplerChoice
from pipeline.stores import Seeds, View, Worker, open_store

_SEEDS_AT_ONCE = 1 << 16  # whose history is in memory


class TreeInference:
    """Embeds seeds that each have a time. Making one, and `run`, are collectives."""

    def __init__(self, worker: Worker, model: Model, view: View) -> None:
        store = open_store(worker, view, model.encoders, SamplerChoice("keyed", "").new_sampler, torch.float32)
        self._model = model.to(worker.device).eval()
        self._worker = worker
        self._view = view
        self._loader = replace(model.layers.loader(store), random=False)

    @torch.no_grad()
    def run(self, seeds: Seeds) -> Iterator[tuple[Seeds, Tensor]]:
        """Yields the worker's own `seeds` on the device, some at a time and perhaps none, with their embeddings."""
        worker = self._worker
        memory = room(worker.memory)
        chunks = (seeds[start : start + _SEEDS_AT_ONCE] for start in range(0, max(len(seeds), 1), _SEEDS_AT_ONCE))
        for chunk in worker.group.pad_to_longest(chunks, seeds[:0]):
            chunk = with_history(self._model, worker, self._view, chunk)
            for sampled in sample_in_pieces(self._model, self._loader, chunk, "inference", memory, worker.group):
                batch = self._loader.fetch_features(sampled)
                yield batch.seeds, self._model(batch)
