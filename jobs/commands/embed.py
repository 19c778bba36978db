"""`sagepipe embed`: from a graph and a model to embeddings."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

from jobs.cluster.launcher import Launcher, run_here, this_process
from jobs.commands.dry_run import DryRunSettings, log_warnings, plan_result
from jobs.common import LaunchSettings, OutputSettings, Result, job
from jobs.output.produce import output_state, produce, shared_files
from jobs.output.staging import StagingArea
from partitioning.formats.layout import WEIGHTS
from partitioning.formats.manifest import EmbeddingsManifest
from partitioning.io import Folder, Location, log, setting
from pipeline.config.run_settings import InferenceSettings, SelectionSettings
from pipeline.config.settings import TrainSettings, WorkerSettings

if TYPE_CHECKING:
    from partitioning.construct.plan import InputTables
    from pipeline.config.embed_spec import EmbedSpec


class EmbedSettings(LaunchSettings, OutputSettings, InferenceSettings):
    """The settings of an embedding job, which `run` and `nightly` have too."""


class EmbedRequest(DryRunSettings, SelectionSettings, EmbedSettings):
    graph: Location = setting(
        "The graph folder that `partition` wrote. It may differ from the training graph.", metavar="GRAPH"
    )
    model: Location = setting("The model folder that `train` wrote.", metavar="MODEL")
    out: Location = setting("The output folder, for the embeddings.", metavar="EMBEDDINGS")


@job(EmbedRequest)
def embed(request: EmbedRequest) -> Result:
    """Write every node's embedding, and optionally its prediction, to Parquet.

    Examples:
      sagepipe embed --graph graph --model model --out embeddings
      sagepipe embed --graph tomorrow --model model --out scored --predictions --workers 2
      sagepipe embed --graph shop --model model --out items --types item
      sagepipe embed --graph graph --model model --out backtest --targets last-year.parquet
      sagepipe embed --graph graph --model model --out two --only 17,42 --align-to nights
    """
    from partitioning.formats.graph import Graph
    from pipeline.config import embed_plan

    model_folder = Folder(request.model)
    model = embed_plan.open_model(request, model_folder)
    graph = Graph.open(Folder(request.graph))
    spec = embed_plan.plan_embedding(request, graph, model_folder, model, Folder(request.out))
    spec = embed_plan.with_selection(spec, request, at_is_given=request.at is not None)
    embed_plan.check_threshold_needed(request, spec.predictions)
    with Launcher(request) as launcher:
        warnings = embed_plan.embedding_warnings(request, model, launcher.runs_here(request.device))
        if request.dry_run:
            return _dry_run(spec, request, launcher, warnings)
        log_warnings(warnings)
        return make_embeddings(spec, request, launcher)


def _dry_run(spec: "EmbedSpec", request: EmbedRequest, launcher: Launcher, warnings: list[str]) -> Result:
    from pipeline.config.decisions import embedding_decisions, model_decision, selection_decisions
    from pipeline.config.embed_plan import embedding_settings, embeddings_made_from

    made_from = embeddings_made_from(spec, request.at is not None)
    state = output_state(spec.out, EmbeddingsManifest, made_from, request)
    hardware = launcher.hardware(request) if spec.only is None else this_process(request)
    settings = TrainSettings(**spec.model.settings)
    decisions = {"model": model_decision(spec.model)}
    decisions |= selection_decisions(_without_absent(spec), request.at is not None)
    decisions |= embedding_decisions(request, spec.graph, settings, hardware, decisions["rows"].value)
    return plan_result(
        out=spec.out,
        outputs={spec.out.url: state},
        graph=spec.graph,
        settings=embedding_settings(request, spec.model),
        decisions=decisions,
        warnings=warnings,
        after_partition=[],
    )


def make_embeddings(
    spec: "EmbedSpec", request: EmbedSettings, launcher: Launcher, tables: "InputTables | None" = None
) -> Result:
    """Produces the embeddings' folder, and returns the command's result. `tables` are those of the graph, if known."""
    from pipeline.config.embed_plan import embeddings_made_from

    made_from = embeddings_made_from(spec, request.at is not None)
    if "--at" in made_from:
        _log_if_no_backtest(spec)

    def make(staging: StagingArea) -> EmbeddingsManifest:
        urls = [*shared_files(staging, spec.graph.folder), spec.model_folder.url_of(WEIGHTS)]
        if spec.targets:
            urls += spec.targets.urls
        staged = dataclasses.replace(_without_absent(spec, tables), out=staging.staged)
        return write_embeddings(staged, request, launcher, urls)

    manifest = produce(spec.out, EmbeddingsManifest, made_from, request, make)
    result = {"path": spec.out.url, "nodes": manifest.nodes, "dim": manifest.dim}
    if manifest.threshold is not None:
        result["threshold"] = manifest.threshold
    if manifest.types:
        result["types"] = manifest.types
    if spec.targets:
        result["rows"] = manifest.nodes
    return result


def _without_absent(spec: "EmbedSpec", tables: "InputTables | None" = None) -> "EmbedSpec":
    """Leaves out the nodes that do not exist yet or cannot be scored, unless they were named. It may read all edges."""
    from jobs.commands.active import with_inactive
    from pipeline.config.clock import absent_in_embeddings, log_absent

    if spec.only is not None or spec.targets:
        return spec
    absent = absent_in_embeddings(spec.graph, spec.at, spec.types)
    log_absent(spec.graph, spec.at, absent)
    if spec.predictions:
        absent = with_inactive(absent, spec.model, spec.graph, spec.at, tables)
    return dataclasses.replace(spec, absent=absent)


def _log_if_no_backtest(spec: "EmbedSpec") -> None:
    timeline = spec.graph.manifest.timeline
    trained_until = spec.model.trained_until
    if timeline and trained_until is not None and spec.at is not None and spec.at < trained_until:
        log.info(
            "The model was trained on edges up to %s, which is after the time of these embeddings. So they are not a "
            "valid backtest.",
            timeline.show(trained_until),
        )


def write_embeddings(
    spec: "EmbedSpec", request: EmbedSettings, launcher: Launcher, urls: list[str]
) -> EmbeddingsManifest:
    """Writes the files of `spec`, and returns their manifest. A few nodes are not worth starting workers for."""
    from partitioning.formats.embeddings import write_rotation

    function = functools.partial(_on_worker, spec, request.on_workers())
    if spec.only is None:
        parts = launcher.run_on_workers(function, request.device, urls, "embed", spec.useful_gpus)
    else:
        parts = run_here(function, request.threads)
    with spec.out.recording() as files:
        for name in spec.types if spec.rotations else ():
            write_rotation(spec.out, name if spec.graph.typed else None, spec.rotations[name])
    return spec.manifest(parts | files)


def _on_worker(spec: "EmbedSpec", settings: WorkerSettings) -> Any:
    from pipeline.inference.embed import embed

    return embed(spec, settings)
