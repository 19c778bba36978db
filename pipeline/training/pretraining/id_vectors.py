"""Decides whether a model's id vectors are pretrained, and puts them in place.

The first worker does the work alone, so the result does not depend on the number of workers.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from partitioning.formats.graph import EdgeSet
from partitioning.io import log
from pipeline.nn.matmul_backends import backend_for_pairs
from pipeline.nn.model import Model
from pipeline.stores.cached_edges import load_both_directions
from pipeline.tasks.edge_objective import own_weight
from pipeline.training.pretraining.full_batch import FullBatch
from pipeline.training.pretraining.lists import NeighbourLists
from pipeline.training.run import TrainingRun

_COPIES = 10  # of all vectors, in memory at once
_BYTES_PER_EDGE = 80
_SHARE_OF_MEMORY = 0.5
_LENGTH = 0.5  # of a typical vector afterwards. Beside longer ones, features and times would be slow to count.
# Sources with few edges are soon learnt by heart. So they get fewer steps, and a higher temperature.
_STEPS = 50
_TEMPERATURE_FACTOR = 1.125  # times --temperature
_TYPICAL_DEGREE = 25  # from which on those two hold
_MOST_SPARSITY = 5 / 3  # by which they are divided and multiplied


def can_pretrain_ids(run: TrainingRun, model: Model) -> bool:
    """Returns whether a new model's id vectors get such a start. A collective."""
    spec = run.spec
    if spec.objective != "link" or spec.init_from or spec.settings.layer or spec.settings.aggregator != "mean":
        return False
    edge_set = spec.graph.predicted(run.task.relation)
    if edge_set.src is edge_set.dst or not {edge_set.src.type, edge_set.dst.type} <= model.id_tables.keys():
        return False
    needed = _bytes(edge_set, spec.id_dim(edge_set.src.type))
    if needed > _SHARE_OF_MEMORY * min(run.worker.group.all_gather_int(run.worker.memory)):
        log.info(f"The id vectors start at random, since pretraining them needs {needed / 1e9:.1f} GB on one worker.")
        return False
    return True


def _bytes(edge_set: EdgeSet, dim: int) -> int:
    return _COPIES * 4 * dim * (edge_set.src.num_nodes + edge_set.dst.num_nodes) + _BYTES_PER_EDGE * edge_set.num_edges


@torch.no_grad()
def pretrain_ids(run: TrainingRun, model: Model) -> None:
    """Overwrites the vectors of the nodes that have a training edge. A collective."""
    worker = run.worker
    edge_set = worker.graph.predicted(run.task.relation)
    node_types = (edge_set.src.type, edge_set.dst.type)
    dim = run.spec.id_dim(edge_set.src.type)
    device = worker.place("pretrained id vectors", _bytes(edge_set, dim))
    # The random vectors follow from the ids, and are zero for a node that training does not see.
    random_dst = worker.group.all_gather(model.id_tables[edge_set.dst.type].vectors.cpu())
    if worker.group.rank == 0:
        found = _fit(run, edge_set, random_dst, device)
    else:
        found = [torch.empty(worker.books[node_type].num_nodes, dim) for node_type in node_types]

    for node_type, vectors in zip(node_types, found, strict=True):
        span = worker.books[node_type].own_span
        table = model.id_tables[node_type].vectors
        own = worker.group.broadcast(vectors, 0)[span.start : span.stop].to(table.device)
        table.copy_(own.where(own.any(1, keepdim=True), table))
    model.has_pretrained_ids = True
    run.clock.lap("pretraining")


def _fit(run: TrainingRun, edge_set: EdgeSet, random_dst: Tensor, device: torch.device) -> list[Tensor]:
    """Returns the vectors of all sources and of all destinations, with zeros for those without edges."""
    worker = run.worker
    settings = run.spec.settings
    view = replace(run.task.split.training_view, pairs=True)
    out_edges, in_edges = load_both_directions(worker.graph, edge_set, view, worker.cache)
    of_src = NeighbourLists.of(out_edges, in_edges, device)
    of_dst = NeighbourLists.of(in_edges, out_edges, device)

    sparsity = min(max(math.sqrt(_TYPICAL_DEGREE / float(of_src.degrees.mean())), 1), _MOST_SPARSITY)
    dtype = torch.float32
    if device.type == "cpu" and settings.precision == "auto":
        num_pairs = len(of_src.degrees) * len(of_dst.degrees)
        dtype = torch.bfloat16 if backend_for_pairs(num_pairs, worker.cache, bfloat16=True) == "bfloat16" else dtype
    temperature = settings.temperature * _TEMPERATURE_FACTOR * sparsity
    full_batch = FullBatch(of_src, of_dst, own_weight(edge_set), temperature, dtype)
    start = random_dst[in_edges.degrees() > 0].to(device)
    found = full_batch.fit(start, round(_STEPS / sparsity), settings.seed, run.spec.ends_at)

    scale = _LENGTH / float(found[1].norm(dim=1).mean().clamp(min=1e-6))
    tables = []
    for vectors, edges in zip(found, (out_edges, in_edges), strict=True):
        table = torch.zeros(edges.num_nodes, vectors.shape[1])
        table[edges.degrees() > 0] = scale * vectors.cpu()
        tables.append(table)
    return tables
