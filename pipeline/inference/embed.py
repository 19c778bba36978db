"""Every node through the model, and out to Parquet: one file for each shard of the graph."""

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from partitioning.embeddings import part_file
from partitioning.progress import track
from partitioning.receipts import finished
from partitioning.storage import Digest
from pipeline.inference.exact import infer_all
from pipeline.inference.neighbourhood import infer_some
from pipeline.inference.order import Order
from pipeline.inference.spread import Spread
from pipeline.inference.writer import Writer
from pipeline.model.imported import check_layer_device
from pipeline.model.saved import Model
from pipeline.settings import TrainSettings, WorkerSettings
from pipeline.stores.placement import explaining_out_of_memory
from pipeline.stores.view import View
from pipeline.training.labels import Classes
from pipeline.worker import Worker

_WRITERS = 2


@torch.no_grad()
def embed(order: Order, settings: WorkerSettings) -> dict[str, Digest]:
    """Every worker runs this, and returns the files of all. Those that an earlier try finished are kept, if whole."""
    graph, model = order.graph, Model.load(order.model_folder, order.model)
    worker = Worker.join(graph, settings, model.network.dim, len(model.scaler.mean))
    check_layer_device(TrainSettings(**order.model["settings"]), worker.device)
    classes = Classes.of_model(order.model) if order.predictions else None
    writer = Writer(graph, order.out, classes, order.rotation, order.finite_only)
    with explaining_out_of_memory(worker, "add --workers"):
        if order.only is not None:
            columns = writer.columns(model.network, infer_some(worker, model, order.only))
            return writer.write(part_file(0), order.only, columns)
        shards = [shard for shard in worker.shards if graph.manifest["shards"][shard]["nodes"]]
        receipts = {shard: finished(order.out, part_file(shard)) for shard in shards}
        files = {name: digest for kept in receipts.values() if kept for name, digest in kept.files.items()}
        missing = [shard for shard in shards if not receipts[shard]]
        if any(worker.group.sizes(len(missing))):
            files |= _write_shards(worker, model, missing, writer)
    return {name: digest for of_worker in worker.group.objects(files) for name, digest in of_worker.items()}


def _write_shards(worker: Worker, model: Model, shards: list[int], writer: Writer) -> dict[str, Digest]:
    """While one shard's last layer is computed, those before it are copied from the device and written."""
    sweep, embeddings = infer_all(worker, model, View())
    first, dim = worker.owners.span.start, model.network.dim
    spread, files = Spread(dim, worker.device), dict[str, Digest]()
    with ThreadPoolExecutor(_WRITERS) as threads:
        pending: list[Future[dict[str, Digest]]] = []
        for shard in track(shards, "write embeddings", len(shards)):
            span = worker.graph.span(range(shard, shard + 1))
            z = torch.cat(
                [embeddings(rows) for rows in sweep.chunks(dim, range(span.start - first, span.stop - first))]
            )
            spread.add(z)
            nodes = np.arange(span.start, span.stop)
            pending.append(threads.submit(writer.write, part_file(shard), nodes, writer.columns(model.network, z)))
            if len(pending) > _WRITERS:
                files |= pending.pop(0).result()
        for future in pending:
            files |= future.result()
    spread.total(worker.group)
    return files
