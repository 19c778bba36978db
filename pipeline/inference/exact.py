"""Sets a worker up for exact inference, and runs it."""

import torch

from pipeline.inference.sweep import Rows, Sweep
from pipeline.model.saved import Model
from pipeline.stores.adjacency import load_adjacency
from pipeline.stores.features import load_features
from pipeline.stores.placement import HOST, fits
from pipeline.stores.scratch import Scratch
from pipeline.stores.view import View
from pipeline.worker import Worker

_SHARE_FOR_LAYERS = 0.4  # of a worker's memory; the rest is for the mapped graph, and for what else runs there


def scratch_for(worker: Worker, home: torch.device) -> Scratch:
    return Scratch(worker.cache.folder, int(_SHARE_FOR_LAYERS * worker.memory), home)


def infer_all(worker: Worker, model: Model, view: View) -> tuple[Sweep, Rows]:
    """A collective: the embeddings of this worker's nodes, to be read in the chunks of the sweep."""
    graph, span = worker.graph, worker.owners.span
    adjacency = load_adjacency(graph, worker.held, view, worker.cache)
    network, adjacency_here = model.network.to(worker.device), adjacency.of(span)
    size = 2 * adjacency_here.nbytes + 4 * len(span) * network.inference_width
    home = worker.device if fits(worker, "edges and layers", size) else HOST
    scratch = scratch_for(worker, home)
    sweep = Sweep(adjacency_here.to(home), worker.owners, lambda: worker.everywhere("key"), scratch, worker.device)

    def features() -> torch.Tensor:  # held by no name here, so that it is unmapped after the first layer
        table = load_features(graph, worker.held, model.scaler, view, adjacency, torch.float32, worker.cache)
        return table[span.start - adjacency.first : span.stop - adjacency.first].to(home)

    return sweep, network.infer(features(), sweep)
