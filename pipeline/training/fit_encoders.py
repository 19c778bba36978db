"""Fits the encoders of edges, ages and history to what some training seeds sample, and so may see."""

import collections
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from partitioning.formats.types import EdgeType, NodeType
from pipeline.encoders.column_encoder import Stage
from pipeline.encoders.columns import Columns
from pipeline.nn.model import Model
from pipeline.runtime.process_group import ProcessGroup
from pipeline.sampling.batches import Batches
from pipeline.sampling.minibatch import SampledBatch
from pipeline.stores import Store
from pipeline.stores.seeds import PairSeeds
from pipeline.tasks.subsets import take_evenly
from pipeline.tasks.task import Task

_FITTED_SEEDS = 2048
_FITTED_EDGES = 1 << 22  # no further batch is sampled once there are so many


def fit_to_batches(model: Model, task: Task, store: Store, batch_size: int, group: ProcessGroup) -> None:
    """Fits those encoders of `model` in place. A collective."""
    if model.edges is None and not model.has_timed_inputs:
        return
    edge_encoders = {} if model.edges is None else model.edges.of_type
    edge_samples: dict[EdgeType, list[dict[str, Tensor]]] = collections.defaultdict(list)
    age_samples: dict[NodeType, list[Tensor]] = collections.defaultdict(list)
    history_samples: dict[NodeType, list[Tensor]] = collections.defaultdict(list)
    pair_samples: list[Tensor] = []
    for batch in sample_batches(model, task, store, batch_size, group, _FITTED_SEEDS):
        for node_type, sums in batch.history.items():
            history_samples[node_type].append(sums)
        if isinstance(batch.seeds, PairSeeds) and batch.seeds.pair_history is not None:
            pair_samples.append(batch.seeds.pair_history)
        for blocks in batch.blocks:
            for edge_type, block in blocks.items():
                if edge_type in edge_encoders:
                    is_edge = block.mask()
                    edge_samples[edge_type].append({name: rows[is_edge].cpu() for name, rows in block.edata.items()})
        for name, ages in batch.ages.items():
            if isinstance(name, str):
                age_samples[name].append(ages)
            else:  # the sources of an averaged hop
                age_samples[name[0]].append(ages[batch.blocks[0][name].mask()])

    for edge_type, pieces in edge_samples.items():
        edata = {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}
        edge_encoders[edge_type].fit(edata, group)
    for node_type, sampled_ages in age_samples.items():
        model.encoders[node_type].fit(Columns(ages=torch.cat(sampled_ages)), group, Stage.TIMED)
    for node_type, sampled_sums in history_samples.items():
        model.encoders[node_type].fit(Columns(history=torch.cat(sampled_sums)), group, Stage.HISTORY)
    if model.pairs is not None and model.pairs.history is not None:
        model.pairs.history.fit(Columns(history=torch.cat(pair_samples)), group)


def sample_batches(
    model: Model, task: Task, store: Store, batch_size: int, group: ProcessGroup, num_seeds: int
) -> Iterator[SampledBatch]:
    """Samples around some evenly spaced training seeds. A collective."""
    loader = replace(model.layers.loader(store), nodes_to_embed=task.objective.nodes_to_embed)
    chosen = take_evenly(torch.arange(len(task.seeds)), num_seeds, group)
    batches = Batches(store, task.seeds[chosen], batch_size, ("fit",), shuffle=False)
    num_edges = 0
    for step in range(len(batches)):
        if group.total(num_edges) > _FITTED_EDGES:
            return
        batch = loader.sample(loader.take_seeds(batches[step]))
        num_edges += sum(int(block.counts.sum()) for blocks in batch.blocks for block in blocks.values())
        yield batch
