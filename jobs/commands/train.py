"""`sagepipe train`: from a graph to a model."""

import dataclasses
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

from jobs.cluster.launcher import Launcher
from jobs.commands.dry_run import DryRunSettings, log_warnings, plan_result
from jobs.commands.preflight import check_layer_and_sampler, check_on_hardware, check_outputs
from jobs.commands.race import Race, each_warning_once, log_winner
from jobs.commands.search import Record, search_result
from jobs.common import LaunchSettings, OutputSettings, Result, job
from jobs.output.produce import output_state, produce, shared_files
from jobs.output.staging import StagingArea
from partitioning.formats.layout import CHECKPOINTS
from partitioning.formats.manifest import ModelManifest
from partitioning.io import Folder, InputError, Location, fingerprint, listed, log, setting
from partitioning.io.settings import flag
from pipeline.config.run_settings import RunSettings
from pipeline.config.settings import ThresholdSettings, TrainSettings

if TYPE_CHECKING:
    from pipeline.config.plan import RunPlan
    from pipeline.config.train_spec import TrainSpec
    from pipeline.reports.baselines import BaselineRows
    from pipeline.reports.evidence import Evidence

_THRESHOLD_FLAGS = [flag(field.name) for field in dataclasses.fields(ThresholdSettings)]  # they need no new training

NextStage = Callable[[Folder, ModelManifest], None]
"""What the same workers do after training, given the folder of the weights and their manifest so far."""


class TrainJobSettings(LaunchSettings, OutputSettings, RunSettings):
    """The settings of a training job, which `run` has too."""

    minutes: float | None = setting(
        "End training after this many minutes, and keep the best epoch so far. 0 finishes a run that was cut off.",
        default=None,
        low=0,
        high=10**6,
    )
    track: Literal["mlflow", "tensorboard"] | None = setting(
        "Log the settings and scores to this tracker. Needs the extra of the same name.", default=None
    )
    track_dir: Location | None = setting(
        "Where --track writes. [default: $MLFLOW_TRACKING_URI or ./mlruns for mlflow; ./runs for tensorboard]",
        default=None,
        metavar="DIR",
    )

    def check_for(self, out: Folder) -> None:
        """Refuses what is wrong with training into `out`, whatever the graph."""
        from jobs.report.tracking import check_tracking
        from pipeline.config.refusals import check_flags

        check_flags(self)
        check_tracking(self.track, self.track_dir)
        check_outputs(out, self.init_from, self.minutes)


class TrainInputs(TrainJobSettings):
    """The settings that `train` and `tune` share."""

    graph: Location = setting("The graph folder that `partition` wrote.", metavar="GRAPH")
    out: Location = setting("The output folder, for the model.", metavar="MODEL")


class TrainRequest(DryRunSettings, TrainInputs):
    """The settings of `train`."""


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
    out = Folder(request.out)
    with Launcher(request) as launcher:
        training = Training.open(Folder(request.graph), out, request)
        if request.dry_run:
            return training.dry_run(out, launcher)
        return make_model(training, out, launcher)


@dataclass(frozen=True)
class Training:
    """A training job that is planned, but has no output yet."""

    request: TrainJobSettings
    plan: "RunPlan"
    minutes: float | None = None  # for training; those of `tune` are for its search

    @classmethod
    def open(cls, graph_folder: Folder, out: Folder, request: TrainJobSettings) -> Self:
        """Opens the job's inputs and plans it, or refuses it."""
        from partitioning.formats.graph import Graph
        from pipeline.config.plan import plan_run

        request.check_for(out)
        return cls(request, plan_run(request, Graph.open(graph_folder)))

    def log_plan(self, in_this_process: bool) -> None:
        """Logs the flags that have no effect, and what is kept from the model of --init-from."""
        log_warnings(self.plan.warnings(in_this_process))
        kept = TrainSettings(**self.plan.inherited).changed(TrainSettings)
        if not self.request.changed(ThresholdSettings):
            kept |= self.plan.threshold.changed(ThresholdSettings)
        if kept:
            log.info("Kept from --init-from: %s.", ", ".join(f"{name} {value}" for name, value in kept.items()))

    @property
    def made_from(self) -> dict[str, Any]:
        """All that decides the model."""
        from pipeline.config.recipes import raced_recipes

        made_from = self.plan.made_from | self.request.changed(ThresholdSettings)
        recipes = raced_recipes(self.plan)
        if recipes:  # a flag at its default value is not among the above, but no recipe may change it
            made_from["set of recipes"] = fingerprint(recipes)
        return made_from

    def output_state(self, out: Folder) -> str:
        """Says what would become of the model's folder, or refuses it."""
        return output_state(out, ModelManifest, self.made_from, self.request, _THRESHOLD_FLAGS)

    def dry_run(self, out: Folder, launcher: Launcher) -> Result:
        """Returns the plan as a command's result, or refuses what the job would."""
        from pipeline.config.decisions import training_decisions

        plan = self.plan
        return plan_result(
            out=out,
            outputs={out.url: self.output_state(out)},
            graph=plan.graph,
            settings=plan.all_settings(),
            decisions=training_decisions(plan, check_on_hardware(plan, launcher)),
            warnings=plan.warnings(launcher.runs_here(self.request.device)),
            after_partition=[],
        )

    def spec(self, out: Folder, staging: StagingArea) -> "TrainSpec":
        return self.plan.spec(staging.staged, out / CHECKPOINTS, self.minutes)

    def urls(self, staging: StagingArea) -> list[str]:
        """Returns files that every machine must see."""
        urls = shared_files(staging, self.plan.graph.folder)
        if self.plan.targets:
            urls += self.plan.targets.urls
        return urls

    def make(
        self, out: Folder, launcher: Launcher, staging: StagingArea, next_stage: NextStage | None = None
    ) -> ModelManifest:
        """Trains, after any race among the recipes of --preset strong, and stages the model's files."""
        from pipeline.config.recipes import raced_recipes

        check_layer_and_sampler(self.plan, launcher)
        spec = self.spec(out, staging)
        recipes = raced_recipes(self.plan)
        if not recipes:
            return self.finish(spec, [], out, launcher, staging, next_stage)
        race = Race(self.plan, spec, recipes)
        pool = launcher.serial_pool(self.request.device, self.urls(staging), self.plan.useful_gpus)
        with each_warning_once():
            trials = race.run(lambda: pool)
            log_winner(trials[0])
            return self.finish(race.spec_with(trials[0]["settings"]), trials, out, launcher, staging, next_stage)

    def finish(
        self,
        spec: "TrainSpec",
        trials: list[Record],
        out: Folder,
        launcher: Launcher,
        staging: StagingArea,
        next_stage: NextStage | None = None,
    ) -> ModelManifest:
        """Trains `spec` to its end, scores it, and stages the model's files. `trials` are those of any search for it.

        The baselines are fitted in this process, and no GPU waits for them: it runs any `next_stage`, or is released.
        """
        from jobs.report.tracking import tracking
        from jobs.report.training import write_metrics, write_report

        request = self.request
        function = functools.partial(_on_worker, spec, request.on_workers())
        model: ModelManifest
        with tracking(request.track, request.track_dir, out.url, spec.settings.values(TrainSettings)) as tracker:
            model, evidence, baseline_rows = launcher.run_on_workers(
                function, request.device, self.urls(staging), "train", self.plan.useful_gpus
            )
            model = dataclasses.replace(model, restarts=launcher.restarts)
            model = _with_trials(model, trials, spec.minutes)
            model = _with_threshold(model, spec.threshold)
            if not next_stage:
                launcher.release_workers()
            if baseline_rows and next_stage and model.device == "cuda":
                with ThreadPoolExecutor(1) as thread:
                    fitting = thread.submit(_with_baselines, model, evidence, baseline_rows)
                    next_stage(staging.staged, model)
                model, evidence = fitting.result()
            elif baseline_rows:
                model, evidence = _with_baselines(model, evidence, baseline_rows)
            tracker.finish(model)
        write_metrics(staging.staged, model)
        if evidence:
            write_report(staging.staged, model, spec.graph.manifest, evidence)
            _warn_if_beaten(model, evidence)
        return model


def _with_trials(model: ModelManifest, trials: list[Record], minutes: float | None) -> ModelManifest:
    """Adds a search's records and its time. If --minutes cut it short, more of them might give another model."""
    if not trials:
        return model
    seconds = {"trials": round(sum(trial["seconds"] for trial in trials), 3)} | model.stage_seconds
    model = dataclasses.replace(model, trials=trials, stage_seconds=seconds)
    if any(trial["status"] == "out of time" for trial in trials):
        model = dataclasses.replace(model, stopped_at_minutes=minutes)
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


def _with_baselines(
    model: ModelManifest, evidence: "Evidence", rows: "BaselineRows"
) -> tuple[ModelManifest, "Evidence"]:
    started = time.monotonic()
    scores, sizes, comparison = rows.fit(evidence)
    seconds = model.stage_seconds | {"baselines": round(time.monotonic() - started, 3)}
    model = dataclasses.replace(model, baselines=scores, report_rows=model.report_rows | sizes, stage_seconds=seconds)
    return model, dataclasses.replace(evidence, comparison=comparison)


def make_model(training: Training, out: Folder, launcher: Launcher, next_stage: NextStage | None = None) -> Result:
    """Produces the model's folder, and returns the command's result. On GPUs, `next_stage` may run meanwhile."""
    request = training.request
    training = dataclasses.replace(training, minutes=request.minutes)
    training.log_plan(launcher.runs_here(request.device))
    make = functools.partial(training.make, out, launcher, next_stage=next_stage)
    model = produce(out, ModelManifest, training.made_from, request, make, _THRESHOLD_FLAGS)
    stopped_at = model.stopped_at_minutes
    if stopped_at is not None and (request.minutes is None or request.minutes > stopped_at):
        raise InputError(
            f"{out} is finished, but --minutes {stopped_at} ended its training early. Give the same minutes to keep "
            "it, or --overwrite to train anew. Or go on from it with --init-from and another --out."
        )
    if request.report and "report.html" not in model.contents:
        log.warning("%s was trained with --no-report. To get a report and baselines, give --overwrite.", out)
    if model.trials:
        return model_result(out, model) | search_result(model, request)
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
    result = {
        "path": out.url,
        "losses": [epoch.loss for epoch in model.epochs],
        "epoch_seconds": [epoch.seconds for epoch in model.epochs],
        **model.as_json("steps_per_epoch", "best_epoch", "restarts", "sampler", "store", "workers", "val", "test"),
        "baselines": model.baselines,
        "report_rows": model.report_rows,
        "stage_seconds": model.stage_seconds,
    }
    if model.objective == "link":
        result["ranked_by"] = model.ranking.rule if model.ranking else "cosine"
    if "test" in model.curves:
        result["precision_at_k"] = precision_at_top(model.curves["test"])
    threshold = model.threshold
    if threshold is not None:
        result["threshold"] = threshold
        result["at_threshold"] = {name: at_threshold(curve, threshold) for name, curve in model.curves.items()}
    return result


def _warn_if_beaten(model: ModelManifest, evidence: "Evidence") -> None:
    """Repeats the report's verdict, if a baseline is clearly better."""
    from jobs.report.results import verdict

    sentence, tone = verdict(model, evidence)
    if tone != "bad":
        return
    has_preset = model.predicts and model.settings.get("preset") != "strong"
    log.warning(f"{sentence} Try {'--preset strong or ' if has_preset else ''}`sagepipe tune`.")


def _on_worker(*arguments: Any) -> Any:
    """Imports torch and trains. Only workers call this, so a driver that just launches them never loads torch."""
    from pipeline.workflows.train import train

    return train(*arguments)
