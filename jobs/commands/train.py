"""`sagepipe train`: from a graph to a model."""

import dataclasses
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

from jobs.cluster.launcher import Launcher
from jobs.common import LaunchSettings, OutputSettings, Result, job
from jobs.output.produce import produce, shared_files
from jobs.output.staging import StagingArea
from partitioning.formats.checkpoint import CHECKPOINTS
from partitioning.formats.manifest import ModelManifest
from partitioning.io import Folder, InputError, Location, fingerprint, listed, log, setting
from partitioning.io.settings import Frame, Names, flag
from pipeline.config.settings import LOWER_IS_BETTER, ThresholdSettings, TrainSettings, WorkerSettings

if TYPE_CHECKING:
    from partitioning.formats.graph import Graph
    from partitioning.tables.targets import Targets
    from pipeline.config.train_spec import TrainSpec
    from pipeline.reports.baselines import BaselineRows

NextStage = Callable[[Folder, ModelManifest], None]
"""What the same workers do after training, given the folder of the weights and their manifest so far."""


class TrainJobSettings(LaunchSettings, OutputSettings, WorkerSettings, ThresholdSettings, TrainSettings):
    """The settings of a training job, which `run` has too."""

    checkpoint_seconds: float = setting(
        "Within an epoch, checkpoint this often. Each epoch ends with one.", default=300, low=0
    )
    minutes: float | None = setting(
        "End training after this long, and keep the best epoch so far. 0 finishes a run that was cut off.",
        default=None,
        low=0,
        high=10**6,
    )
    init_from: Location | None = setting(
        "Go on from this model's weights, with its shape, classes and threshold.", default=None, metavar="MODEL"
    )
    targets: Location | Frame | None = setting(
        "A table of id, time, label and perhaps split. Each row sees only the edges before its time.",
        default=None,
        metavar="TABLE",
    )
    horizon: str | None = setting(
        "How far the targets' labels look ahead, such as '30 days', or 0. The splits get gaps that wide.",
        default=None,
        metavar="TIME",
    )
    static: Names = setting(
        "With --targets, the node types and relations without times that never change, or all.",
        default=(),
        metavar="A,B",
    )
    no_degree_features: bool = setting("Leave out the --degree-features of a preset.", default=False)
    track: Literal["mlflow", "tensorboard"] | None = setting(
        "Send the settings, epochs and scores there. Needs the extra of that name.", default=None
    )
    track_dir: Location | None = setting(
        "Where that keeps them. [default: $MLFLOW_TRACKING_URI or ./mlruns; ./runs]", default=None, metavar="DIR"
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
      sagepipe train --graph graph --out model --preset strong --target-precision 0.8
      sagepipe train --graph graph --out model --workers 4 --batch-size-per-worker 512 --class-weight balanced
      sagepipe train --graph graph --out model --objective link --relation bought
      sagepipe train --graph graph --out model --targets churned.parquet
      sagepipe train --graph graph --out model --layer dgl.nn:GATConv --layer-options '{num_heads: 4}'
    """
    with Launcher(request) as launcher:
        return make_model(Folder(request.graph), Folder(request.out), request, launcher)


@dataclass(frozen=True)
class Training:
    """A training job whose inputs are opened and whose settings are resolved, but which has no output yet."""

    request: TrainJobSettings
    graph: "Graph"
    settings: TrainSettings
    start: tuple[Folder, ModelManifest] | None
    targets: "Targets | None"
    inherited: dict[str, Any]  # the settings of `start` that no flag names
    minutes: float | None = None  # for training; those of `tune` are for its search

    @classmethod
    def open(cls, graph_folder: Folder, out: Folder, request: TrainJobSettings) -> Self:
        from partitioning.formats.graph import Graph
        from partitioning.tables.targets import Targets
        from pipeline.config.embed_spec import check_fit
        from pipeline.config.inheritance import inherited_settings
        from pipeline.config.train_spec import for_targets

        graph, settings, start, targets = Graph.open(graph_folder), request.subset(TrainSettings), None, None
        inherited = {}
        if request.init_from is not None:
            start = Folder(request.init_from), ModelManifest.read(Folder(request.init_from))
            if start[0].url == out.url:
                raise InputError(f"--init-from and --out are both {out}. Give the new model a folder of its own.")
            check_fit(graph, *start)
            inherited = inherited_settings(settings, request.given, graph, request.targets is not None, start[1])
            settings = dataclasses.replace(settings, **inherited)
        if request.targets is not None:
            settings, node_type = (
                for_targets(settings, request.given),
                settings.target_type or graph.manifest.target_type,
            )
            targets = Targets.open(
                str(request.targets), graph, node_type, labelled=True, task=settings.task, horizon=request.horizon
            )
            if request.horizon is None and start and start[1].target_split:
                targets = dataclasses.replace(targets, horizon=start[1].target_split.horizon)
        elif request.horizon is not None or request.static:
            raise InputError("--horizon and --static are for --targets. Give that too, or leave them out.")
        training = cls(request, graph, settings, start, targets, inherited).trying({})
        training._log_inherited()
        return training

    def _log_inherited(self) -> None:
        kept = TrainSettings(**self.inherited).changed(TrainSettings)
        if not self.request.changed(ThresholdSettings):
            kept |= self.threshold.changed(ThresholdSettings)
        if kept:
            log.info("Kept from --init-from: %s.", ", ".join(f"{name} {value}" for name, value in kept.items()))

    def trying(self, values: dict[str, Any]) -> Self:
        """Returns it as if `values` had been given as flags too, with the defaults that follow for the rest."""
        from pipeline.config.inheritance import inherit_shape
        from pipeline.config.static import check_static
        from pipeline.config.train_spec import check_label_inputs, check_relations, for_targets, with_defaults

        values = self.inherited | values
        request, named = self.request, self.request.given | values.keys()
        settings = dataclasses.replace(request.subset(TrainSettings), **values)
        if request.no_degree_features:
            settings, named = dataclasses.replace(settings, degree_features=False), named | {"degree_features"}
        settings = with_defaults(for_targets(settings, named) if self.targets else settings, named, self.graph)
        settings = inherit_shape(settings, named, *self.start) if self.start else settings
        check_relations(settings, self.graph)
        check_label_inputs(settings, self.graph, self.targets)
        if self.targets:
            check_static(self.graph, self.targets.node_type, len(settings.fanouts), request.static)
        return dataclasses.replace(self, settings=settings)

    @property
    def threshold(self) -> ThresholdSettings:
        """What the flags ask of the threshold, or else what was asked of the model of --init-from."""
        from pipeline.config.inheritance import inherited_threshold

        if self.start and not self.request.changed(ThresholdSettings):
            return inherited_threshold(self.settings, self.start[1])
        return self.request.subset(ThresholdSettings)

    @property
    def made_from(self) -> dict[str, Any]:
        """All that decides the weights."""
        inputs: dict[str, Any] = {
            "graph": self.graph.manifest.fingerprint,
            "--init-from": self.start and self.start[1].fingerprint,
        }
        inputs |= self.settings.changed(TrainSettings)
        if self.targets:
            inputs["targets table"] = self.targets.version
        if self.targets and self.targets.horizon:
            inputs["--horizon"] = self.targets.horizon
        return inputs

    def spec(self, out: Folder, staging: StagingArea) -> "TrainSpec":
        from pipeline.config.train_spec import TrainSpec

        inherited = set(self.inherited)
        if not self.request.changed(ThresholdSettings):
            inherited.add("threshold")
        return TrainSpec(
            graph=self.graph,
            settings=self.settings,
            out=staging.staged,
            checkpoints=out / CHECKPOINTS,
            run=fingerprint(self.made_from),
            checkpoint_seconds=self.request.checkpoint_seconds,
            init_from=self.start,
            inherited=frozenset(inherited),
            report=not self.request.no_report,
            minutes=self.minutes,
            threshold=self.threshold,
            cuda_graph=not self.request.no_cuda_graph,
            targets=self.targets,
        )

    def urls(self, staging: StagingArea) -> list[str]:
        """Returns files that every machine must see."""
        return shared_files(staging, self.graph.folder) + (self.targets.urls if self.targets else [])

    def make(
        self, out: Folder, launcher: Launcher, staging: StagingArea, next_stage: NextStage | None = None
    ) -> ModelManifest:
        """Trains, and stages the model's files.

        The baselines are fitted in this process, and no GPU waits for them: it runs any `next_stage`, or is released.
        """
        from jobs.report.tracking import tracking
        from jobs.report.training import write_metrics, write_report

        request, spec, restarts_before = self.request, self.spec(out, staging), launcher.restarts
        function = functools.partial(_on_worker, spec, request.on_workers())
        useful_gpus = functools.partial(spec.useful_gpus, request)
        model: ModelManifest
        with tracking(request.track, request.track_dir, out.url, self.settings.values(TrainSettings)) as tracker:
            model, projection, baseline_rows = launcher.run_on_workers(
                function, request.device, self.urls(staging), "train", useful_gpus
            )
            model = dataclasses.replace(model, restarts=launcher.restarts - restarts_before)
            model = _with_threshold(model, spec.threshold)
            if not next_stage:
                launcher.release_workers()
            if baseline_rows and next_stage and model.device == "cuda":
                with ThreadPoolExecutor(1) as thread:
                    fitting = thread.submit(_with_baselines, model, baseline_rows)
                    next_stage(staging.staged, model)
                model = fitting.result()
            elif baseline_rows:
                model = _with_baselines(model, baseline_rows)
            tracker.finish(model)
        write_metrics(staging.staged, model)
        if projection:
            write_report(staging.staged, model, projection)
        return model


def _with_threshold(model: ModelManifest, wanted: ThresholdSettings) -> ModelManifest:
    """Refuses a target that no threshold meets, since the model would then flag at another precision than was asked."""
    from pipeline.config.thresholds import choose_threshold

    if model.positive_class is None:
        return model
    try:
        threshold = choose_threshold(wanted, model)
    except InputError as error:
        raise InputError(f"{error} The checkpoint is kept, so that will need no more training.") from None
    target = {name: value for name, value in wanted.values(ThresholdSettings).items() if value is not None}
    return dataclasses.replace(model, threshold=threshold, threshold_target=target)


def _with_baselines(model: ModelManifest, rows: "BaselineRows") -> ModelManifest:
    started = time.monotonic()
    scores, sizes = rows.fit()
    seconds = model.stage_seconds | {"baselines": round(time.monotonic() - started, 3)}
    return dataclasses.replace(model, baselines=scores, report_rows=model.report_rows | sizes, stage_seconds=seconds)


def make_model(
    graph_folder: Folder,
    out: Folder,
    request: TrainJobSettings,
    launcher: Launcher,
    next_stage: NextStage | None = None,
) -> Result:
    """Produces the model's folder, and returns the command's result. On GPUs, `next_stage` may run meanwhile."""
    training = dataclasses.replace(Training.open(graph_folder, out, request), minutes=request.minutes)
    made_from = training.made_from | request.changed(ThresholdSettings)
    make = functools.partial(training.make, out, launcher, next_stage=next_stage)
    threshold_flags = [flag(name) for name in request.values(ThresholdSettings)]
    model = produce(out, ModelManifest, made_from, request, make, only_validates=threshold_flags)
    stopped_at = model.stopped_at_minutes
    if stopped_at is not None and (request.minutes is None or request.minutes > stopped_at):
        raise InputError(
            f"{out} is finished, but --minutes {stopped_at} ended its training early. Give the same minutes to keep "
            "it, or --overwrite to train anew. Or go on from it with --init-from and another --out."
        )
    if not request.no_report and "report.html" not in model.contents:
        log.warning("%s was trained with --no-report. To get a report and baselines, give --overwrite.", out)
    return model_result(out, model)


def model_result(out: Folder, model: ModelManifest) -> Result:
    """Returns what `train` and `tune` print of a finished model, and logs any warnings about it."""
    from pipeline.config.thresholds import at_threshold, precision_at_top

    if model.layer:
        from pipeline.nn.layer_edits import edited_modules

        edited = edited_modules(model)
        if edited:
            raise InputError(
                f"The code of {listed(edited)} has changed since {out} was trained with --layer {model.layer}. Add "
                "--overwrite to train with the new code, or write somewhere else."
            )
    if model.stopped_at_minutes is not None:
        log.info("--minutes %g ended training early.", model.stopped_at_minutes)
    log.info("Kept epoch %d of %d.", model.best_epoch, len(model.epochs))
    _warn_if_beaten(model)
    result = {
        "path": out.url,
        "losses": [epoch.loss for epoch in model.epochs],
        "epoch_seconds": [epoch.seconds for epoch in model.epochs],
        **model.as_json("steps_per_epoch", "best_epoch", "restarts", "sampler", "store", "workers", "val", "test"),
        "baselines": model.baselines,
        "report_rows": model.report_rows,
        "stage_seconds": model.stage_seconds,
    }
    if "test" in model.curves:
        result["precision_at_k"] = precision_at_top(model.curves["test"])
    if (threshold := model.threshold) is not None:
        result["threshold"] = threshold
        result["at_threshold"] = {name: at_threshold(curve, threshold) for name, curve in model.curves.items()}
    return result


def _warn_if_beaten(model: ModelManifest) -> None:
    """Warns of each baseline that does better than the model, on the same split."""
    scores, link = model.test or model.val or {}, model.objective == "link"
    ids = "--id-embeddings on, " * (not all(each.id_dim for each in model.encodings.values()))
    advice = f"{ids}another --temperature or more --epochs" if link else "`sagepipe tune`"
    advice = advice if link or model.settings.get("preset") == "strong" else f"--preset strong or {advice}"
    for name, baseline in model.baselines.items():
        metric = model.metric if model.metric in baseline else "recall_at_20"
        ours, theirs, sign = scores.get(metric), baseline.get(metric), -1 if metric in LOWER_IS_BETTER else 1
        if (link or name == "trees") and ours is not None and theirs is not None and sign * ours < sign * theirs:
            log.warning(
                f"The model loses to the {name} baseline: its {metric} is {ours:.4f}, against {theirs:.4f}. Try "
                f"{advice}, or use that baseline."
            )


def _on_worker(*arguments: Any) -> Any:
    """Imports torch and trains. Only workers call this, so a driver that just launches them never loads torch."""
    from pipeline.training.train import train

    return train(*arguments)
