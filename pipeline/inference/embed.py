"""A worker's whole part in `embed`: every node, a few or a targets table, through the model and out to Parquet."""

import functools
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from partitioning.formats.types import NODE_TYPE, NodeType
from partitioning.io import Digest, track
from partitioning.io.progress import log
from partitioning.io.tasks import finished
from pipeline.config.embed_spec import EmbedSpec
from pipeline.config.settings import WorkerSettings
from pipeline.inference.id_files import load_id_tables, read_id_vectors
from pipeline.inference.layer_files import LayerFiles
from pipeline.inference.layerwise import LayerwiseInference
from pipeline.inference.saved_model import load_saved_model
from pipeline.inference.scratch import Scratch
from pipeline.inference.subgraph import Subgraph
from pipeline.inference.targets import embed_targets
from pipeline.inference.writing import pending_columns, write_file
from pipeline.nn.dgl_layer import check_layer_device
from pipeline.nn.linear import fastest_route, taking_route
from pipeline.nn.model import Model
from pipeline.runtime.process_group import ProcessGroup
from pipeline.stores import HOST, Worker
from pipeline.stores.out_of_memory import explaining_out_of_memory
from pipeline.stores.view import WHOLE_GRAPH
from pipeline.tasks.task import Task

_WRITERS = 2


@torch.no_grad()
def embed(spec: EmbedSpec, settings: WorkerSettings) -> dict[str, Digest]:
    """Runs on every worker, and returns the digests of all their files. Whole files of an earlier try are kept."""
    model = load_saved_model(spec.model_folder, spec.model)
    worker = Worker(spec.graph, replace(settings, store="partitioned"))  # it needs only its own shards
    check_layer_device(spec.model.layer, worker.device)
    with explaining_out_of_memory(worker, "add --workers"), taking_route(fastest_route(worker, training=False)):
        if spec.only is not None:
            (name,), id_vectors = spec.types, functools.partial(read_id_vectors, spec.model_folder, spec.model)
            near = Subgraph.around({name: spec.only}, spec.graph, model, id_vectors, Scratch.of(worker, HOST), spec.at)
            z = near.embed(name, spec.only, worker.device)
            return write_file(spec, name, 0, spec.only, pending_columns(spec, model, name, z))
        files = embed_targets(spec, spec.targets, worker, model) if spec.targets else _embed_all(spec, worker, model)
    return {name: digest for of_worker in worker.group.all_gather_object(files) for name, digest in of_worker.items()}


def _embed_all(spec: EmbedSpec, worker: Worker, model: Model) -> dict[str, Digest]:
    shards = [(name, shard) for name in spec.types for shard, rows in worker.shard_rows(name) if rows.stop > rows.start]
    receipts = {each: finished(spec.out, spec.file(*each)) for each in shards}
    files = {name: digest for kept in receipts.values() if kept for name, digest in kept.files.items()}
    missing = [each for each in shards if not receipts[each]]
    return files | _embed_shards(spec, worker, model, missing) if worker.group.total(len(missing)) else files


def _embed_shards(
    spec: EmbedSpec, worker: Worker, model: Model, shards: list[tuple[NodeType, int]]
) -> dict[str, Digest]:
    """While one shard's last layer is computed, threads copy the shards before it from the device and write them."""
    model.id_tables = load_id_tables(spec.model_folder, spec.model, worker)
    inference = LayerwiseInference.on(
        worker, model, replace(WHOLE_GRAPH, at=spec.at), spec.precision, dict.fromkeys(spec.types)
    )
    with LayerFiles(spec.out, worker) as layer_files:
        embeddings = inference.run(layer_files)
        layer_files.wait()
    dim, files = model.layers.dim, dict[str, Digest]()
    spreads = {name: Spread(dim, worker.device) for name in spec.types}
    writers = min(_WRITERS, torch.get_num_threads()) if worker.device == HOST else _WRITERS
    with ThreadPoolExecutor(writers) as threads:
        pending: list[Future[dict[str, Digest]]] = []
        for name, shard in track(shards, "write embeddings", len(shards)):
            span = spec.graph.node_sets[name].span(shard)
            z, start = torch.empty(len(span), dim, device=worker.device), span.start - worker.books[name].own_span.start
            for rows in inference.chunks(name, range(start, start + len(span))):
                z[rows.start - start : rows.stop - start] = embeddings[name](rows)
            spreads[name].add(z)
            nodes = np.arange(span.start, span.stop)
            pending.append(threads.submit(write_file, spec, name, shard, nodes, pending_columns(spec, model, name, z)))
            if len(pending) > writers:
                files |= pending.pop(0).result()
        for future in pending:
            files |= future.result()
    for name, spread in spreads.items():
        trained = name == spec.model.target_type or name in spec.model.shared_space
        spread.total(worker.group, Task.min_spread * trained, name)
    return files


class Spread:
    """The mean squared distance of unit vectors from their centre, from 0 if all are equal up to 1."""

    def __init__(self, dim: int, device: torch.device) -> None:
        self._sums = torch.zeros(dim + 2, dtype=torch.float64, device=device)  # the vectors, their squares, and 1

    def add(self, z: Tensor) -> None:
        """Counts in some embeddings."""
        self._sums[:-2] += z.sum(0)
        self._sums[-2] += torch.linalg.vector_norm(z, dim=1).square().sum()
        self._sums[-1] += len(z)

    def total(self, group: ProcessGroup, min_spread: float, node_type: NodeType) -> float:
        """Returns the spread over all workers, and warns if it is below `min_spread`. A collective."""
        sums = group.all_reduce(self._sums.cpu().clone())
        means = sums / sums[-1].clamp(min=1)
        spread = max(float(means[-2] - means[:-2].square().sum()), 0.0)
        if spread < min_spread and sums[-1] > 1:
            log.warning(
                "The embeddings%s have collapsed toward one point (their spread is %.2g, where 1 is the most). Check "
                "that the features differ between nodes, or lower --learning-rate.",
                f" of {node_type}" * (node_type != NODE_TYPE),
                spread,
            )
        return spread
