"""`sagepipe run`: partition, train and embed in a row, on one cluster."""

import contextlib
import logging
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jobs.cluster.launcher import Launcher
from jobs.commands.dry_run import DryRunSettings, plan_result
from jobs.commands.embed import EmbedSettings, make_embeddings
from jobs.commands.partition import Partitioning, TableInputs, make_graph
from jobs.commands.preflight import check_layer_and_sampler, check_on_hardware
from jobs.commands.recommend import RecommendStageSettings, make_recommendations, plan_search, with_stock
from jobs.commands.targets import Labelling
from jobs.commands.train import Training, TrainJobSettings, make_model
from jobs.common import Result, job, timed
from jobs.output.produce import output_state
from partitioning.formats.manifest import (
    EmbeddingsManifest,
    GraphManifest,
    Manifest,
    ModelManifest,
    RecommendationsManifest,
    is_finished,
)
from partitioning.io import (
    Folder,
    InputError,
    Location,
    PartitionSettings,
    SagepipeError,
    handover,
    listed,
    log,
    setting,
)
from pipeline.config.registry import label_kind_of_head

if TYPE_CHECKING:
    from partitioning.construct.plan import InputTables
    from partitioning.formats.graph import Graph
    from pipeline.config.embed_spec import EmbedSpec


class RunRequest(
    DryRunSettings, EmbedSettings, RecommendStageSettings, TrainJobSettings, PartitionSettings, TableInputs
):
    out: Location = setting(
        "The output folder. Results go to its subfolders graph, model and embeddings.", metavar="DIR"
    )
    question: str | None = setting(
        "The name of one of the `questions` in --schema, to train on and predict. Its labels are written to "
        "DIR/targets.",
        default=None,
        metavar="NAME",
    )


@job(RunRequest)
def run(request: RunRequest) -> Result:
    """Go from tables to every node's embedding: run `partition`, `train` and `embed` in a row.

    Examples:
      sagepipe run --nodes lake/nodes --edges lake/edges --out out
      sagepipe run --nodes lake/nodes --edges lake/edges --out out --workers 2 --predictions
      sagepipe run --edges orders --src-type user --dst-type item --out out --recommend 10
      sagepipe run --schema schema.yaml --question churn --out out
    """
    if request.question is not None:
        request = _with_question(request)
    with Launcher(request) as launcher:
        stages = _Stages(request, launcher)
        return stages.dry_run() if request.dry_run else stages.run()


def _with_question(request: RunRequest) -> RunRequest:
    """Returns the request that learns from the question's targets, and that predicts unless it is told not to."""
    if request.schema is None:
        raise InputError("--question names one of the `questions` of a --schema. Give that, in place of --edges.")
    if request.targets is not None or request.horizon is not None:
        raise InputError("--question makes the targets, and has its own horizon. Leave out --targets and --horizon.")
    predictions = request.predictions or "predictions" not in request.given
    return request.with_values(targets=(Folder(request.out) / "targets").url, predictions=predictions)


def _check_no_question_is_meant(request: RunRequest, partitioning: Partitioning) -> None:
    """Refuses a schema with questions if nothing else says what to learn. Other scores would be taken for theirs."""
    database = partitioning.inputs.schema.database
    if not database or not database.questions:
        return
    has_labels = any(entry.settings.label_column for entry in database.tables.values())
    asks_for_links = request.objective or request.relation or request.recommend
    if not (has_labels or asks_for_links or request.targets or request.init_from):
        raise InputError(
            f"Choose one of the questions of {request.schema} with --question: {listed(list(database.questions))}. To "
            "predict links instead, give --objective link."
        )


class _Stages:
    """The three stages of one `run`. All of them are planned before the first starts, and again once it has ended."""

    def __init__(self, request: RunRequest, launcher: Launcher) -> None:
        self._request = request
        self._launcher = launcher
        self._out = Folder(request.out)
        self._graph = self._out / "graph"
        self._model = self._out / "model"
        self._embeddings = self._out / "embeddings"
        self._recommendations = self._out / "recommendations"
        self._embedded: Result | None = None
        self._stock: list[str] | None = None
        self._tables: InputTables | None = None
        request.check_recommend_is_given()
        if request.overwrite and not request.recommend and is_finished(self._recommendations):
            raise InputError(
                f"{self._recommendations} was made by the model that --overwrite would replace. Give --recommend to "
                "replace it too, or delete that folder."
            )
        request.check_for(self._model)
        launcher.check_device(request.device)

    def run(self) -> Result:
        from partitioning.construct.outline import GraphOutline
        from partitioning.formats.graph import Graph

        request = self._request
        launcher = self._launcher
        with handover.keeping(request.memory_gb):
            self._import_ahead()
            started = time.monotonic()
            partitioning = self._partitioning()
            labelling = self._labelling(partitioning)
            self._tables = partitioning.inputs if labelling else None
            is_partitioned = self._output_states(partitioning)[self._graph.url] == "finished"
            graph = Graph.open(self._graph) if is_partitioned else GraphOutline(self._graph, partitioning.build_plan)
            labelled = {}
            with _drafted(labelling) as targets:
                if labelling or not is_partitioned:
                    with _without_log():  # the final plan says the same
                        check_layer_and_sampler(self._plan(graph, targets).plan, launcher)
                if labelling:
                    labelled["targets"] = timed(labelling.make(), started)
                    started = time.monotonic()
            partitioned = timed(make_graph(partitioning, launcher), started)

            started = time.monotonic()
            training = self._plan(Graph.open(self._graph))
            trained = make_model(training, self._model, launcher, self._embed_beside_baselines)
            trained = timed(trained, started + (self._embedded["seconds"] if self._embedded else 0))

            embedded = self._embedded or self._embed(self._model, ModelManifest.read(self._model))
        result = {"path": self._out.url, **labelled, "partition": partitioned, "train": trained, "embed": embedded}
        if request.recommend:
            result["recommend"] = self._recommend(request.recommend)
        return result

    def dry_run(self) -> Result:
        partitioning = self._partitioning()
        labelling = self._labelling(partitioning)
        outputs = {labelling.out.url: labelling.output_state()} if labelling else {}
        outputs |= self._output_states(partitioning)
        with _drafted(labelling) as targets:
            return self._describe(partitioning, outputs, targets)

    def _describe(self, partitioning: Partitioning, outputs: dict[str, str], targets: Folder | None) -> Result:
        from partitioning.construct.outline import GraphOutline
        from partitioning.formats.graph import Graph
        from pipeline.config.decisions import known_after_partition, run_decisions

        warnings = []
        if outputs[self._graph.url] == "finished":
            training = self._plan(Graph.open(self._graph), targets)
            outputs[self._model.url] = training.output_state(self._model)
            if outputs[self._model.url] == "finished":
                outputs[self._embeddings.url] = self._embeddings_state()
        else:
            training = self._plan(GraphOutline(self._graph, partitioning.build_plan), targets)
            warnings += partitioning.warnings()
        plan = training.plan
        warnings += plan.warnings(self._launcher.runs_here(self._request.device))
        settings = plan.all_settings()
        settings["targets"] = self._request.targets, settings["targets"][1]  # and not their draft
        return plan_result(
            out=self._out,
            outputs=outputs,
            graph=plan.graph,
            settings=settings,
            decisions=run_decisions(plan, self._request, check_on_hardware(plan, self._launcher)),
            warnings=warnings,
            after_partition=known_after_partition(plan.graph, plan),
        )

    def _embeddings_state(self) -> str:
        """Says what would become of the embeddings of the finished model, or refuses them."""
        from pipeline.config.embed_plan import embeddings_made_from

        spec = self._plan_embedding(self._model, ModelManifest.read(self._model))
        made_from = embeddings_made_from(spec, self._request.at is not None)
        return output_state(self._embeddings, EmbeddingsManifest, made_from, self._request)

    def _import_ahead(self) -> None:
        request = self._request
        if is_finished(self._model) and not request.overwrite:
            return
        if request.text_model:  # loading that imports torch too, which two threads must not do at once
            return
        modules = ["pipeline.workflows.train"]
        if request.nodes is not None and request.report:
            modules.append("pipeline.reports.baselines")
        self._launcher.import_ahead(*modules)

    def _partitioning(self) -> Partitioning:
        request = self._request
        values = request.values(PartitionSettings)
        values["task"] = label_kind_of_head(request.task)  # which says only how the labels are read
        keeps_graph = is_finished(self._graph) and not request.overwrite
        if request.targets is not None and keeps_graph and not GraphManifest.read(self._graph).target_type:
            values["target_type"] = None  # an earlier try has asked for this flag, which only training needs
        return Partitioning(request, self._graph, PartitionSettings(**values), request)

    def _labelling(self, partitioning: Partitioning) -> Labelling | None:
        request = self._request
        if request.question is None:
            _check_no_question_is_meant(request, partitioning)
            return None
        return Labelling(partitioning.inputs, request.schema, request.question, self._out / "targets", request)

    def _output_states(self, partitioning: Partitioning) -> dict[str, str]:
        """Refuses a folder that may not be written. What all but the graph are made from is not known yet."""
        states = {self._graph.url: partitioning.output_state()}
        outputs: dict[type[Manifest], Folder] = {ModelManifest: self._model, EmbeddingsManifest: self._embeddings}
        if self._request.recommend:
            outputs[RecommendationsManifest] = self._recommendations
        for kind, folder in outputs.items():
            state = output_state(folder, kind, None, self._request)
            states[folder.url] = state if state in ("new", "replaced") else "present"
        return states

    def _plan(self, graph: "Graph", targets: Folder | None = None) -> Training:
        """Plans training and embedding, or refuses them. `targets` stand in for those that are not written yet."""
        from pipeline.config.embed_plan import check_before_training
        from pipeline.config.plan import plan_run

        plan = plan_run(self._request.with_values(targets=targets.url) if targets else self._request, graph)
        check_before_training(self._request, plan)
        if self._request.recommend:
            if plan.objective != "link":
                raise InputError(
                    f"--recommend needs a link prediction model, and the objective is {plan.objective}. Give "
                    "--objective link."
                )
            self._stock = self._request.stock(graph.manifest, graph.predicted(plan.settings.relation).relation)
        return Training(self._request, plan)

    def _plan_embedding(self, model_folder: Folder, model: ModelManifest) -> "EmbedSpec":
        from partitioning.formats.graph import Graph
        from pipeline.config.embed_plan import plan_embedding, with_pairs

        request = self._request
        spec = plan_embedding(request, Graph.open(self._graph), model_folder, model, self._embeddings)
        if model.labelled_relation and request.predictions:
            return with_pairs(spec, None if request.targets is None else str(request.targets), request.at is not None)
        return spec

    def _embed(self, model_folder: Folder, model: ModelManifest) -> Result:
        started = time.monotonic()
        spec = self._plan_embedding(model_folder, model)
        return timed(make_embeddings(spec, self._request, self._launcher, self._tables), started)

    def _recommend(self, k: int) -> Result:
        from partitioning.formats.graph import Graph
        from partitioning.formats.nights import open_embeddings

        started = time.monotonic()
        model = (self._model, ModelManifest.read(self._model))
        embeddings = open_embeddings(self._embeddings)
        spec = plan_search(self._request, Graph.open(self._graph), embeddings, model, None, k, self._recommendations)
        return timed(make_recommendations(with_stock(spec, self._stock), self._request, self._launcher), started)

    def _embed_beside_baselines(self, staged: Folder, model: ModelManifest) -> None:
        with contextlib.suppress(SagepipeError):  # the model is finished first, and the next try says what is wrong
            self._embedded = self._embed(staged, model)


def _drafted(labelling: Labelling | None) -> contextlib.AbstractContextManager[Folder | None]:
    return labelling.drafted() if labelling else contextlib.nullcontext()


@contextlib.contextmanager
def _without_log() -> Iterator[None]:
    def drop(_record: logging.LogRecord) -> bool:
        return False

    log.addFilter(drop)
    try:
        yield
    finally:
        log.removeFilter(drop)
