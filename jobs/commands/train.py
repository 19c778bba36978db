"""`sagepipe train`: from a graph to a model."""

import dataclasses
import functools
from typing import Any

from jobs.cluster.launcher import Launcher
from jobs.common import LaunchSettings, OutputSettings, Result, job
from jobs.output.produce import produce, shared_files
from jobs.output.staging import StagingArea
from partitioning.formats.checkpoint import CHECKPOINTS
from partitioning.formats.manifest import ModelManifest
from partitioning.io import Folder, InputError, Location, fingerprint, log, setting
from pipeline.settings import TrainSettings, WorkerSettings


class TrainJobSettings(LaunchSettings, OutputSettings, WorkerSettings, TrainSettings):
    """The settings of a training job, which `run` has too."""

    checkpoint_seconds: float = setting(
        "Within an epoch, checkpoint this often. Each epoch ends with one.", default=300, low=0
    )
    init_from: Location | None = setting(
        "Go on from this model's weights, in its shape.", default=None, metavar="MODEL"
    )
    targets: Location | None = setting(
        "A table of id, time, label and perhaps split. Each row sees only the edges before its time.",
        default=None,
        metavar="TABLE",
    )
    no_report: bool = setting("Write no report.html, and fit no baselines for it.", default=False)
    no_cuda_graph: bool = setting("On a GPU, launch a step's kernels one by one.", default=False)


class TrainRequest(TrainJobSettings):
    graph: Location = setting("What `partition` wrote.", metavar="GRAPH")
    out: Location = setting("The model's folder.", metavar="MODEL")


@job(TrainRequest)
def train(request: TrainRequest) -> Result:
    """Train GraphSAGE on a graph, data-parallel, and keep the best epoch's weights.

    Examples:
      sagepipe train --graph graph --out model
      sagepipe train --graph graph --out model --workers 4 --batch-size-per-worker 512 --class-weight balanced
      sagepipe train --graph graph --out model --objective link --relation bought
      sagepipe train --graph graph --out model --targets churned.parquet
      sagepipe train --graph graph --out model --layer dgl.nn:GATConv --layer-options '{num_heads: 4}'
    """
    with Launcher(request) as launcher:
        return make_model(Folder(request.graph), Folder(request.out), request, launcher)


def make_model(graph_folder: Folder, out: Folder, request: TrainJobSettings, launcher: Launcher) -> Result:
    """Produces the model's folder, and returns the command's result."""
    from jobs.report.training import write_metrics, write_report
    from partitioning.formats.graph import Graph
    from partitioning.tables.targets import Targets
    from pipeline.inference.spec import check_fit
    from pipeline.training.spec import TrainSpec, check_relations, for_targets, inherit_shape, with_link_defaults

    graph, settings, start = Graph.open(graph_folder), request.subset(TrainSettings), None
    targets = None
    if request.targets is not None:
        settings, node_type = for_targets(settings, request.given), settings.target_type or graph.manifest.target_type
        targets = Targets.open(str(request.targets), graph, node_type, labelled=True, task=settings.task)
    settings = with_link_defaults(settings, request.given, graph)
    if request.init_from is not None:
        start = Folder(request.init_from), ModelManifest.read(Folder(request.init_from))
        if start[0].url == out.url:
            raise InputError(f"--init-from and --out are both {out}. Give the new model a folder of its own.")
        check_fit(graph, *start)
        settings = inherit_shape(settings, request.given, *start)
    check_relations(settings, graph)
    made_from = {"graph": graph.manifest.fingerprint, "--init-from": start and start[1].fingerprint}
    made_from |= settings.changed(TrainSettings) | ({"targets table": targets.version} if targets else {})

    def make(staging: StagingArea) -> ModelManifest:
        spec = TrainSpec(
            graph=graph,
            settings=settings,
            out=staging.staged,
            checkpoints=out / CHECKPOINTS,
            run=fingerprint(made_from),
            checkpoint_seconds=request.checkpoint_seconds,
            init_from=start,
            baselines=not request.no_report,
            cuda_graph=not request.no_cuda_graph,
            targets=targets,
        )
        restarts, useful_gpus = launcher.restarts, functools.partial(spec.useful_gpus, request)
        function, urls = functools.partial(_on_worker, spec, request.on_workers()), shared_files(staging, graph.folder)
        urls += targets.urls if targets else []
        manifest: ModelManifest
        manifest, projection = launcher.run_on_workers(function, request.device, urls, "train", useful_gpus)
        write_metrics(staging.staged, manifest)
        if not request.no_report:
            write_report(staging.staged, manifest, projection)
        return dataclasses.replace(manifest, restarts=launcher.restarts - restarts)

    model = produce(out, ModelManifest, made_from, request, make)
    if settings.layer:
        from pipeline.nn.dgl_layer import warn_if_edited

        warn_if_edited(out, model)
    log.info("Kept epoch %d of %d.", model.best_epoch, len(model.epochs))
    _warn_if_beaten(model)
    return {
        "path": out.url,
        "losses": [epoch.loss for epoch in model.epochs],
        "epoch_seconds": [epoch.seconds for epoch in model.epochs],
        **model.as_json("steps_per_epoch", "best_epoch", "restarts", "sampler", "store", "workers", "val", "test"),
        "baselines": model.baselines,
    }


def _warn_if_beaten(model: ModelManifest) -> None:
    """Warns of each baseline that ranks links better than the model does, on the same edges."""
    scores = model.test or model.val
    for name, baseline in model.baselines.items() if scores and model.objective == "link" else ():
        metric = model.metric if model.metric in baseline else "recall_at_20"
        if scores and (ours := scores.get(metric) or 0) < (theirs := baseline[metric] or 0):
            log.warning(
                f"The model loses to the {name} baseline: its {metric} is {ours:.4f}, against {theirs:.4f}. Try "
                "--id-embeddings on, another --temperature or more --epochs, or use that baseline."
            )


def _on_worker(*arguments: Any) -> Any:
    """Imports torch and trains. Only workers call this, so a driver that just launches them never loads torch."""
    from pipeline.training.train import train

    return train(*arguments)
