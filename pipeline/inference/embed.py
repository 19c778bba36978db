"""A worker's whole part in `embed`: every node, or a chosen few, through the model and out to Parquet."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from partitioning.formats.embeddings import as_lists, part_file, write_part
from partitioning.formats.graph import ID_HASH, Edges, EdgeSet
from partitioning.io import Digest, InputError, track
from partitioning.io.progress import log
from partitioning.io.tasks import finished, perform
from pipeline.inference.layer_files import LayerFiles
from pipeline.inference.layerwise import LayerwiseInference
from pipeline.inference.neighbourhood import needed_hops
from pipeline.inference.saved_model import load_saved_model
from pipeline.inference.scratch import Scratch
from pipeline.inference.spec import EmbedSpec
from pipeline.nn.dgl_layer import check_layer_device
from pipeline.nn.encoder import unscaled_reader
from pipeline.nn.linear import fastest_route, taking_route
from pipeline.nn.model import Model
from pipeline.runtime.device import to_host_later
from pipeline.runtime.process_group import ProcessGroup
from pipeline.settings import WorkerSettings
from pipeline.stores import HOST, Adjacency, PartitionBook, View, Worker
from pipeline.tasks.labels import Classes
from pipeline.tasks.task import Task

_WRITERS = 2

PendingColumns = dict[str, Callable[[], Tensor]]
"""Columns that are still on the device. Calling one copies it to the host."""


@torch.no_grad()
def embed(spec: EmbedSpec, settings: WorkerSettings) -> dict[str, Digest]:
    """Runs on every worker, and returns the digests of all their files. Whole files of an earlier try are kept."""
    nodes, model = spec.graph.nodes, load_saved_model(spec.model_folder, spec.model)
    worker = Worker(spec.graph, replace(settings, store="partitioned"))  # it needs only its own shards
    check_layer_device(spec.model.layer, worker.device)
    with worker.explaining_out_of_memory("add --workers"), taking_route(fastest_route(worker, training=False)):
        if spec.only is not None:
            return _write(spec, part_file(0), spec.only, _columns(spec, model, infer_some(worker, model, spec.only)))
        shards = [shard for shard in worker.own_shards(nodes) if nodes.shard_sizes[shard]]
        receipts = {shard: finished(spec.out, part_file(shard)) for shard in shards}
        files = {name: digest for kept in receipts.values() if kept for name, digest in kept.files.items()}
        missing = [shard for shard in shards if not receipts[shard]]
        if any(worker.group.all_gather_int(len(missing))):
            files |= _embed_shards(spec, worker, model, missing)
    return {name: digest for of_worker in worker.group.all_gather_object(files) for name, digest in of_worker.items()}


def _embed_shards(spec: EmbedSpec, worker: Worker, model: Model, shards: list[int]) -> dict[str, Digest]:
    """While one shard's last layer is computed, threads copy the shards before it from the device and write them."""
    inference = LayerwiseInference.on(worker, model, View(), spec.precision)
    with LayerFiles(spec.out, worker) as layer_files:
        embeddings = inference.run(layer_files)
        layer_files.wait()
    first, dim = worker.books[spec.graph.nodes.type].own_span.start, model.layers.dim
    spread, files = Spread(dim, worker.device), dict[str, Digest]()
    writers = min(_WRITERS, torch.get_num_threads()) if worker.device == HOST else _WRITERS
    with ThreadPoolExecutor(writers) as threads:
        pending: list[Future[dict[str, Digest]]] = []
        for shard in track(shards, "write embeddings", len(shards)):
            span = spec.graph.nodes.span(shard)
            z, start = torch.empty(len(span), dim, device=worker.device), span.start - first
            for rows in inference.chunks(range(start, start + len(span))):
                z[rows.start - start : rows.stop - start] = embeddings(rows)
            spread.add(z)
            nodes = np.arange(span.start, span.stop)
            pending.append(threads.submit(_write, spec, part_file(shard), nodes, _columns(spec, model, z)))
            if len(pending) > writers:
                files |= pending.pop(0).result()
        for future in pending:
            files |= future.result()
    spread.total(worker.group, Task.min_spread)
    return files


def _columns(spec: EmbedSpec, model: Model, z: Tensor) -> PendingColumns:
    """Does the device's part of writing: it rotates the embeddings, and applies the head to the unrotated ones."""
    rotated = z if spec.rotation is None else z @ torch.tensor(spec.rotation, device=z.device)
    columns = {"embedding": to_host_later(rotated)}
    if spec.predictions and model.head:
        columns["probabilities"] = to_host_later(Classes.from_manifest(spec.model).probabilities(model.head(z)))
    return columns


def _write(spec: EmbedSpec, name: str, nodes: np.ndarray, pending: PendingColumns) -> dict[str, Digest]:
    """Does the host's part, on any thread: it writes one file under the user's ids, and returns its digest by name."""
    ids, values = spec.graph.nodes.take(nodes, "id"), {column: rows().numpy() for column, rows in pending.items()}
    if spec.finite_only and not np.isfinite(values["embedding"]).all():
        node = ids[int(np.argmin(np.isfinite(values["embedding"]).all(axis=1)))].as_py()
        raise InputError(
            f"The embedding of node {node!r} in {spec.graph.folder} is not finite. Features near it are far "
            "outside the range that the model was trained on: check their units."
        )
    columns: dict[str, Any] = {"id": ids, "embedding": as_lists(values["embedding"])}
    if spec.predictions:
        classes = Classes.from_manifest(spec.model)
        columns["prediction"] = classes.predicted_labels(values["probabilities"])
        columns["probabilities"] = as_lists(values["probabilities"])
        if classes.positive is not None:
            columns["score"] = values["probabilities"][:, classes.positive]
    return perform(spec.out, name, lambda: write_part(spec.out, name, pa.table(columns))).files


def infer_some(worker: Worker, model: Model, wanted: np.ndarray) -> Tensor:
    """Returns exact embeddings of the sorted nodes `wanted`, from the subgraph of their full k-hop neighbourhood.

    The worker must be the only one.
    """
    node_set, edge_set, encoder = worker.graph.nodes, worker.graph.edges, model.encoder
    layers, nodes = model.to(worker.device).layers, wanted
    for _ in layers.stack:
        edges = _in_edges(edge_set, nodes)
        nodes = np.union1d(nodes, edges.src)
    # The outermost nodes keep no edges. Their outputs are then wrong, but no wanted node reads those.
    indptr = torch.from_numpy(np.searchsorted(edges.dst, np.append(nodes, node_set.num_nodes)))
    edata = {name: torch.from_numpy(values) for name, values in edges.edata.items()}
    adjacency = Adjacency(0, indptr, torch.from_numpy(np.searchsorted(nodes, edges.src)).int(), edata)
    scratch = Scratch.of(worker, HOST)
    features, filled = scratch.zeros(len(nodes), encoder.out_feats), 0
    for shard, rows in node_set.by_shard(nodes):
        degrees = _degrees(edge_set, shard) if encoder.encoding.degrees else None
        unscaled = unscaled_reader(encoder.encoding, node_set, shard, degrees)(rows)
        features[filled : filled + len(rows)] = encoder.standardize(unscaled)
        filled += len(rows)

    def id_hashes() -> Tensor:
        return torch.tensor(node_set.take(nodes, ID_HASH).to_numpy().view(np.int64))

    book, is_wanted = PartitionBook([range(len(nodes))], worker.group), torch.from_numpy(np.isin(nodes, wanted))
    hops = needed_hops(adjacency, book, is_wanted.nonzero().flatten(), len(layers), scratch)
    inference = LayerwiseInference(layers, hops, lambda: features, id_hashes, scratch, worker.device)
    embeddings, chosen = inference.run(), is_wanted[inference.nodes]
    return torch.cat([embeddings(rows)[chosen[rows]] for rows in inference.chunks() if chosen[rows].any()])


def _in_edges(edge_set: EdgeSet, nodes: np.ndarray) -> Edges:
    found = [edge_set.empty()]
    for shard, rows in edge_set.dst.by_shard(nodes):
        found += [edges.where(np.isin(edges.dst, rows + edge_set.dst.offsets[shard])) for edges in edge_set.read(shard)]
    dst, src, edatas = zip(*found, strict=True)
    edata = {name: np.concatenate([each[name] for each in edatas]) for name in edge_set.attributes}
    return Edges(np.concatenate(dst), np.concatenate(src), edata)


def _degrees(edge_set: EdgeSet, shard: int) -> Tensor:
    span = edge_set.dst.span(shard)
    counts = (np.bincount(edges.dst - span.start, minlength=len(span)) for edges in edge_set.read(shard))
    return torch.from_numpy(sum(counts, np.zeros(len(span), np.int64)))


class Spread:
    """The mean squared distance of unit vectors from their centre, from 0 if all are equal up to 1."""

    def __init__(self, dim: int, device: torch.device) -> None:
        self._sums = torch.zeros(dim + 2, dtype=torch.float64, device=device)  # the vectors, their squares, and 1

    def add(self, z: Tensor) -> None:
        """Counts in some embeddings."""
        self._sums[:-2] += z.sum(0)
        self._sums[-2] += torch.linalg.vector_norm(z, dim=1).square().sum()
        self._sums[-1] += len(z)

    def total(self, group: ProcessGroup, min_spread: float) -> float:
        """Returns the spread over all workers, and warns if it is below `min_spread`. A collective."""
        sums = group.all_reduce(self._sums.cpu().clone())
        spread = max(float(sums[-2] / sums[-1] - (sums[:-2] / sums[-1]).square().sum()), 0.0)
        if spread < min_spread and sums[-1] > 1:
            log.warning(
                "The embeddings have collapsed toward one point (their spread is %.2g, where 1 is the most). Check "
                "that the features differ between nodes, or lower --learning-rate.",
                spread,
            )
        return spread
