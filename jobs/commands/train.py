"""A graph to a model."""

import functools
from dataclasses import dataclass, field
from typing import Any

from jobs.cluster.launcher import Launcher
from jobs.job import Result, job
from jobs.output import produce, shared
from jobs.settings import LaunchSettings, OutputSettings
from partitioning.manifest import fingerprint
from partitioning.progress import log
from partitioning.settings import Location, about
from partitioning.storage import Folder
from pipeline.settings import TrainSettings, WorkerSettings


@dataclass(frozen=True, kw_only=True)
class Training(LaunchSettings, OutputSettings, WorkerSettings, TrainSettings):
    checkpoint_seconds: float = field(
        default=300, metadata=about("Within an epoch, checkpoint this often. Each epoch ends with one.", low=0)
    )


@dataclass(frozen=True, kw_only=True)
class TrainRequest(Training):
    graph: Location = field(metadata=about("What `partition` wrote.", metavar="GRAPH"))
    out: Location = field(metadata=about("The model's folder.", metavar="MODEL"))


@job(TrainRequest)
def train(request: TrainRequest) -> Result:
    """Train GraphSAGE on a graph, data-parallel, and keep the best epoch's weights.

    Examples:
      sagepipe train --graph graph --out model
      sagepipe train --graph graph --out model --workers 4 --batch-size 2048 --class-weight balanced
    """
    with Launcher(request) as launcher:
        return make_model(Folder(request.graph), Folder(request.out), request, launcher)


def make_model(graph_folder: Folder, out: Folder, request: Training, launcher: Launcher) -> Result:
    from partitioning.graph import Graph

    graph, settings = Graph.open(graph_folder.url), request.only(TrainSettings)
    made_from = {"graph": graph.fingerprint} | settings.changed(TrainSettings)

    def make() -> dict[str, Any]:
        arguments = graph, out, fingerprint(made_from), settings, request.on_workers(), request.checkpoint_seconds
        restarts, work = launcher.restarts, functools.partial(_on_worker, *arguments)
        content: dict[str, Any] = launcher.gang(work, request.device, shared(out, graph.folder))
        tables = {key: graph.manifest[key] for key in ("tables", "feature_widths")}
        return content | tables | {"graph": graph.fingerprint, "restarts": launcher.restarts - restarts}

    model = produce(out, "model", made_from, request, make)
    log.info("Kept epoch %d of %d.", model["best_epoch"], len(model["epochs"]))
    return {
        "path": out.url,
        "losses": [epoch["loss"] for epoch in model["epochs"]],
        "epoch_seconds": [epoch["seconds"] for epoch in model["epochs"]],
        **{
            key: model[key]
            for key in ("steps_per_epoch", "best_epoch", "restarts", "sampler", "store", "workers", "val", "test")
        },
    }


def _on_worker(*arguments: Any) -> dict[str, Any]:
    from pipeline.training.train import train

    return train(*arguments)
