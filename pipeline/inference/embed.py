"""Every node through the model, and out to Parquet under the user's ids: one file for each shard of the graph."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from partitioning.embeddings import as_lists
from partitioning.errors import InputError
from partitioning.graph import Graph
from partitioning.progress import track
from partitioning.storage import Folder
from pipeline.device import to_host_later
from pipeline.inference.exact import infer_all
from pipeline.inference.spread import Spread
from pipeline.model.saved import Model
from pipeline.settings import WorkerSettings
from pipeline.stores.placement import explaining_out_of_memory
from pipeline.stores.view import View
from pipeline.training.labels import Classes
from pipeline.worker import Worker

_WRITERS = 2
_VALUES_PER_ROW_GROUP = 1 << 22


def part_file(shard: int) -> str:
    return f"part-{shard:05}.parquet"


@torch.no_grad()
def embed(
    graph: Graph,
    model_folder: Folder,
    manifest: dict[str, Any],
    out: Folder,
    predictions: bool,
    settings: WorkerSettings,
) -> dict[str, Any]:
    """Every worker runs this. Files that an earlier try finished are kept. Returns facts for the manifest."""
    worker = Worker.join(graph, settings, manifest["settings"]["dim"])
    model = Model.load(model_folder, manifest)
    classes = Classes.of_model(manifest) if predictions else None
    written = set(out.names())
    shards = [shard for shard in worker.shards if graph.manifest["shards"][shard]["nodes"]]
    missing = [shard for shard in shards if part_file(shard) not in written]
    if any(worker.group.sizes(len(missing))):
        with explaining_out_of_memory(worker, "add --workers"):
            _write_shards(worker, model, missing, classes, out)
    files = [name for names in worker.group.objects([part_file(shard) for shard in shards]) for name in names]
    return {"nodes": graph.nodes, "dim": model.network.dim, "files": files}


def _write_shards(worker: Worker, model: Model, shards: list[int], classes: Classes | None, out: Folder) -> None:
    """While one shard's last layer is computed, those before it are copied from the device and written."""
    sweep, embeddings = infer_all(worker, model, View())
    graph, first, dim = worker.graph, worker.owners.span.start, model.network.dim
    spread = Spread(dim, worker.device)
    with ThreadPoolExecutor(_WRITERS) as writers:
        pending: list[Future[None]] = []
        for shard in track(shards, "write embeddings", len(shards)):
            span = graph.span(range(shard, shard + 1))
            z = torch.cat(
                [embeddings(rows) for rows in sweep.chunks(dim, range(span.start - first, span.stop - first))]
            )
            spread.add(z)
            columns = {"embedding": to_host_later(z)}
            if classes and model.network.head:
                columns["probabilities"] = to_host_later(classes.probabilities(model.network.head(z)))
            pending.append(writers.submit(_write, graph, shard, columns, classes, out))
            if len(pending) > _WRITERS:
                pending.pop(0).result()
        for future in pending:
            future.result()
    spread.total(worker.group)


def _write(
    graph: Graph, shard: int, tensors: dict[str, Callable[[], Tensor]], classes: Classes | None, out: Folder
) -> None:
    ids = graph.read_nodes(shard, ["id"])["id"]
    values = {name: tensor().numpy() for name, tensor in tensors.items()}
    if not np.isfinite(values["embedding"]).all():
        node = ids[int(np.argmin(np.isfinite(values["embedding"]).all(axis=1)))].as_py()
        raise InputError(
            f"The embedding of node {node!r} in {graph.folder} is not finite. Features near it are far outside the "
            "range that the model was trained on: check their units."
        )
    columns = {"id": ids, "embedding": as_lists(values["embedding"])}
    if classes:
        columns["prediction"] = classes.names_of(values["probabilities"])
        columns["probabilities"] = as_lists(values["probabilities"])
        if classes.positive is not None:
            columns["score"] = values["probabilities"][:, classes.positive]
    with out.writing(part_file(shard)) as path:
        # Floats like these neither compress nor repeat, and their statistics help no reader.
        pq.write_table(
            pa.table(columns),
            path,
            row_group_size=max(_VALUES_PER_ROW_GROUP // sum(rows.shape[1] for rows in values.values()), 1),
            compression="none",
            use_dictionary=["prediction"],
            write_statistics=["id", "prediction", "score"],
            write_page_checksum=True,
        )
