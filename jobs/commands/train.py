"""A graph to a model."""

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import Any

from jobs.cluster.launcher import Launcher
from jobs.job import Result, job
from jobs.output import produce, shared
from jobs.settings import LaunchSettings, OutputSettings
from jobs.work import Work
from partitioning.errors import InputError
from partitioning.inventory import CHECKPOINTS
from partitioning.manifest import fingerprint, read_manifest
from partitioning.progress import log
from partitioning.settings import Location, about
from partitioning.storage import Folder
from pipeline.settings import TrainSettings, WorkerSettings


@dataclass(frozen=True, kw_only=True)
class Training(LaunchSettings, OutputSettings, WorkerSettings, TrainSettings):
    checkpoint_seconds: float = field(
        default=300, metadata=about("Within an epoch, checkpoint this often. Each epoch ends with one.", low=0)
    )
    init_from: Location | None = field(
        default=None, metadata=about("Go on from this model's weights, in its shape.", metavar="MODEL")
    )
    no_report: bool = field(default=False, metadata=about("Write no report.html, and fit no baselines for it."))
    no_cuda_graph: bool = field(default=False, metadata=about("On a GPU, launch a step's kernels one by one."))


@dataclass(frozen=True, kw_only=True)
class TrainRequest(Training):
    graph: Location = field(metadata=about("What `partition` wrote.", metavar="GRAPH"))
    out: Location = field(metadata=about("The model's folder.", metavar="MODEL"))


@job(TrainRequest)
def train(request: TrainRequest) -> Result:
    """Train GraphSAGE on a graph, data-parallel, and keep the best epoch's weights.

    Examples:
      sagepipe train --graph graph --out model
      sagepipe train --graph graph --out model --workers 4 --batch-size-per-worker 512 --class-weight balanced
      sagepipe train --graph graph --out model --layer dgl.nn:GATConv --layer-options '{num_heads: 4}'
    """
    with Launcher(request) as launcher:
        return make_model(Folder(request.graph), Folder(request.out), request, launcher)


def make_model(graph_folder: Folder, out: Folder, request: Training, launcher: Launcher) -> Result:
    from jobs.report.training import write_metrics, write_report
    from partitioning.graph import Graph
    from pipeline.model.fit import check_fit, continuing
    from pipeline.training.order import TrainOrder

    graph, settings, start = Graph.open(graph_folder.url), request.subset(TrainSettings), None
    if request.init_from is not None:
        start = Folder(request.init_from), read_manifest(Folder(request.init_from), "model")
        if start[0].url == out.url:
            raise InputError(f"--init-from and --out are both {out}. Give the new model a folder of its own.")
        check_fit(graph, *start)
        settings = continuing(settings, request.given, *start)
    origins = {"graph": graph.fingerprint, "init_from": start and start[1]["fingerprint"]}
    made_from = {"graph": graph.fingerprint, "--init-from": origins["init_from"]} | settings.changed(TrainSettings)
    order = TrainOrder(
        graph,
        out,
        settings,
        fingerprint(made_from),
        request.checkpoint_seconds,
        start,
        not request.no_report,
        not request.no_cuda_graph,
        out / CHECKPOINTS,
    )

    def make(work: Work) -> dict[str, Any]:
        restarts, useful_gpus = launcher.restarts, functools.partial(order.useful_gpus, request)
        function = functools.partial(_on_worker, dataclasses.replace(order, out=work.staged), request.on_workers())
        content, embedded = launcher.gang(function, request.device, shared(work, graph.folder), "train", useful_gpus)
        content |= {key: graph.manifest[key] for key in ("tables", "feature_widths")}
        content |= {"column_names": graph.manifest.get("column_names")}
        content |= origins | {"restarts": launcher.restarts - restarts}
        write_metrics(work.staged, content)
        if order.report:
            write_report(work.staged, content, embedded)
        return dict(content)

    model = produce(out, "model", made_from, request, make)
    if settings.layer:
        from pipeline.model.imported import warn_if_edited

        warn_if_edited(out, model)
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


def _on_worker(*arguments: Any) -> Any:
    from pipeline.training.train import train

    return train(*arguments)
