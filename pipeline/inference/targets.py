"""A worker's part in `embed --targets`: a row of output for each row of the table whose node it owns."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from partitioning.io.progress import track
from partitioning.io.storage import Digest
from partitioning.io.tasks import finished
from partitioning.tables.targets import Targets
from pipeline.config.embed_spec import EmbedSpec
from pipeline.inference.as_of import TreeInference
from pipeline.inference.id_files import load_id_tables
from pipeline.inference.layerwise import LayerwiseInference
from pipeline.inference.writing import pending_columns, write_file
from pipeline.nn.model import Model
from pipeline.stores import Seeds
from pipeline.stores.view import WHOLE_GRAPH
from pipeline.stores.worker import Worker
from pipeline.tasks.examples import own_rows

_ROWS_PER_FILE = 1 << 16


def embed_targets(spec: EmbedSpec, targets: Targets, worker: Worker, model: Model) -> dict[str, Digest]:
    """Returns the digests of the worker's files. A collective. The files are the same on any number of workers."""
    name, (seeds, columns, _) = targets.node_type, own_rows(worker, targets)
    bounds = np.searchsorted(seeds.nodes.numpy(), spec.graph.node_sets[name].offsets)
    pieces = [
        slice(start, min(start + _ROWS_PER_FILE, stop))
        for first, stop in itertools.pairwise(bounds)
        for start in range(first, stop, _ROWS_PER_FILE)
    ]
    files, missing = dict[str, Digest](), []
    for number, rows in enumerate(pieces, worker.group.position(len(pieces))[0]):
        if kept := finished(spec.out, spec.file(name, number)):
            files |= kept.files
        else:
            missing.append((number, rows))
    model.id_tables = load_id_tables(spec.model_folder, spec.model, worker)
    embed = (
        _at_their_times(worker, model) if seeds.times is not None else _regardless_of_time(spec, worker, model, seeds)
    )
    for number, rows in worker.group.pad_to_longest(track(missing, "embed targets", len(missing)), (0, slice(0))):
        if len(z := embed(seeds[rows])):
            files |= write_file(
                spec, name, number, seeds.nodes[rows].numpy(), pending_columns(spec, model, name, z), columns[rows]
            )
    return files


def _at_their_times(worker: Worker, model: Model) -> Callable[[Seeds], Tensor]:
    inference = TreeInference(worker, model, WHOLE_GRAPH)
    return lambda seeds: torch.cat([z for _, z in inference.run(seeds)])


def _regardless_of_time(spec: EmbedSpec, worker: Worker, model: Model, every: Seeds) -> Callable[[Seeds], Tensor]:
    """Where nothing in the graph depends on time, a row gets its node's exact embedding."""
    inference = LayerwiseInference.on(
        worker, model, WHOLE_GRAPH, spec.precision, {(name := every.node_type): every.nodes.unique()}
    )
    embeddings = inference.run()[name]

    def embed(seeds: Seeds) -> Tensor:
        rows, found = (
            torch.searchsorted(inference.nodes[name], seeds.nodes),
            [torch.empty(0, model.layers.dim, device=worker.device)],
        )
        for chunk in inference.chunks(name, range(int(rows[0]), int(rows[-1]) + 1)) if len(rows) else ():
            found.append(
                embeddings(chunk)[(rows[(rows >= chunk.start) & (rows < chunk.stop)] - chunk.start).to(worker.device)]
            )
        return torch.cat(found)

    return embed
