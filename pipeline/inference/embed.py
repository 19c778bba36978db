"""A worker's whole part in `embed`: every node, a few or a targets table, through a `Predictor` and out to Parquet."""

import itertools
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch

from partitioning.formats.types import NodeType
from partitioning.io import Digest, track
from partitioning.io.tasks import finished
from partitioning.tables.pairs import PairTargets
from pipeline.config.embed_spec import EmbedSpec
from pipeline.config.settings import WorkerSettings
from pipeline.inference.collapse import MIN_SPREAD, Spread
from pipeline.inference.id_files import SavedIdVectors, load_id_tables
from pipeline.inference.layer_files import LayerFiles
from pipeline.inference.local import LocalSource
from pipeline.inference.pair_files import pair_split, write_pairs
from pipeline.inference.predictor import Predictor
from pipeline.inference.saved_model import load_saved_model
from pipeline.inference.scratch import Scratch
from pipeline.inference.shards import ShardedSource
from pipeline.inference.writing import pending_columns, write_file
from pipeline.nn.dgl_layer import check_layer_device
from pipeline.nn.matmul_backends import fastest_backend, using_backend
from pipeline.nn.model import Model
from pipeline.sampling.query import Query
from pipeline.stores import HOST, Seeds, Worker
from pipeline.stores.out_of_memory import explaining_out_of_memory
from pipeline.tasks.examples import own_rows
from pipeline.tasks.pairs import own_pairs

Files = dict[str, Digest]

_WRITERS = 2
_TARGETS_PER_FILE = 1 << 16


@torch.no_grad()
def embed(spec: EmbedSpec, settings: WorkerSettings) -> Files:
    """Runs on every worker, and returns the digests of all their files. Whole files of an earlier try are kept."""
    model = load_saved_model(spec.model_folder, spec.model)
    worker = Worker(spec.graph, replace(settings, store="partitioned"))  # it needs only its own shards
    check_layer_device(spec.model.layer, worker.device)
    with explaining_out_of_memory(worker, "add --workers"), using_backend(fastest_backend(worker, training=False)):
        if spec.only is not None:
            return _embed_a_few(spec, spec.only, worker, model)
        if spec.pairs:
            own_files = _embed_pairs(spec, spec.pairs, worker, model)
        elif spec.targets:
            seeds, asked, _ = own_rows(worker, spec.targets)
            own_files = _embed_rows(spec, seeds, asked, worker, model)
        else:
            own_files = _embed_all(spec, worker, model)
    return {name: digest for files in worker.group.all_gather_object(own_files) for name, digest in files.items()}


def _embed_a_few(spec: EmbedSpec, nodes: np.ndarray, worker: Worker, model: Model) -> Files:
    (node_type,) = spec.types
    id_vectors = SavedIdVectors(spec.model_folder, spec.model)
    source = LocalSource.of_stored(spec.graph, id_vectors, Scratch.of(worker, HOST), worker.device)
    query = Query((Seeds(node_type, torch.from_numpy(nodes)),), time=spec.at)
    embeddings = Predictor(model, source).predict(query).embeddings()
    return write_file(spec, node_type, 0, nodes, pending_columns(spec, model, node_type, embeddings))


def _embed_pairs(spec: EmbedSpec, targets: PairTargets, worker: Worker, model: Model) -> Files:
    pairs = own_pairs(worker, targets, spec.at)
    asked = pairs.columns.select(["src", "dst", "time"] if targets.timed else ["src", "dst"])
    if spec.splits:
        asked = asked.append_column("split", [pair_split(spec, targets, pairs, worker.group)])
    return _embed_rows(spec, pairs.seeds, asked, worker, model)


def _embed_rows(spec: EmbedSpec, seeds: Seeds, asked: pa.Table, worker: Worker, model: Model) -> Files:
    """Writes a table's rows whose nodes the worker owns. The files are the same on any number of workers."""
    node_type = seeds.node_type
    shard_bounds = np.searchsorted(seeds.nodes.numpy(), spec.graph.node_sets[node_type].offsets)
    rows_of_files = [
        slice(start, min(start + _TARGETS_PER_FILE, stop))
        for first, stop in itertools.pairwise(shard_bounds)
        for start in range(first, stop, _TARGETS_PER_FILE)
    ]
    if not worker.group.total(len(seeds)) and worker.group.rank == 0:
        rows_of_files = [slice(0, 0)]  # a night without new edges still has a file, for readers to open
    first_number, _ = worker.group.position(len(rows_of_files))
    files: Files = {}
    missing = []
    for number, rows in enumerate(rows_of_files, first_number):
        receipt = finished(spec.out, spec.file(node_type, number))
        if receipt:
            files |= receipt.files
        else:
            missing.append((number, rows))
    model.id_tables = load_id_tables(spec.model_folder, spec.model, worker)
    prediction = Predictor(model, ShardedSource(worker, precision=spec.precision)).predict(Query((seeds,)))
    no_file = (-1, slice(0))
    for number, rows in worker.group.pad_to_longest(track(missing, "embed targets", len(missing)), no_file):
        embeddings = prediction.embeddings(rows)
        if number >= 0:
            columns = pending_columns(spec, model, node_type, embeddings)
            if spec.pairs:
                files |= write_pairs(spec, spec.pairs, number, columns, asked[rows])
            else:
                files |= write_file(spec, node_type, number, seeds.nodes[rows].numpy(), columns, asked[rows])
    return files


def _embed_all(spec: EmbedSpec, worker: Worker, model: Model) -> Files:
    """Writes a file for each of the worker's shards."""
    files: Files = {}
    missing = []
    for node_type in spec.types:
        for shard, rows in worker.shard_rows(node_type):
            receipt = finished(spec.out, spec.file(node_type, shard))
            if receipt:
                files |= receipt.files
            elif rows.stop > rows.start:
                missing.append((node_type, shard, rows))
    if worker.group.total(len(missing)):
        files |= _embed_shards(spec, worker, model, missing)
    return files


def _embed_shards(spec: EmbedSpec, worker: Worker, model: Model, shards: list[tuple[NodeType, int, slice]]) -> Files:
    """While one shard's last layer is computed, threads copy the shards before it from the device and write them."""
    model.id_tables = load_id_tables(spec.model_folder, spec.model, worker)
    queries = [Query((_own_nodes(worker, node_type),), time=spec.at) for node_type in spec.types]
    with LayerFiles(spec.out, worker) as layer_files:
        source = ShardedSource(worker, precision=spec.precision, checkpoints=layer_files)
        prediction = Predictor(model, source).predict(*queries)
        layer_files.wait()
    files: Files = {}
    spreads = {node_type: Spread(model.layers.dim, worker.device) for node_type in spec.types}
    writers = min(_WRITERS, torch.get_num_threads()) if worker.device == HOST else _WRITERS
    with ThreadPoolExecutor(writers) as threads:
        writing: list[Future[Files]] = []
        for node_type, shard, rows in track(shards, "write embeddings", len(shards)):
            end_index = spec.types.index(node_type)
            embeddings = prediction.embeddings(rows, end_index)
            spreads[node_type].add(embeddings)
            columns = pending_columns(spec, model, node_type, embeddings)
            nodes = prediction.ends[end_index].nodes[rows].numpy()
            writing.append(threads.submit(write_file, spec, node_type, shard, nodes, columns))
            if len(writing) > writers:
                files |= writing.pop(0).result()
        for future in writing:
            files |= future.result()
    for node_type, spread in spreads.items():
        is_trained = node_type == spec.model.target_type or node_type in spec.model.shared_space
        spread.total(worker.group, MIN_SPREAD if is_trained else 0, node_type)
    return files


def _own_nodes(worker: Worker, node_type: NodeType) -> Seeds:
    span = worker.books[node_type].own_span
    return Seeds(node_type, torch.arange(span.start, span.stop))
