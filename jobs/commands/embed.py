"""`sagepipe embed`: from a graph and a model to embeddings."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from jobs.cluster.launcher import Launcher, run_here
from jobs.common import LaunchSettings, OutputSettings, Result, job
from jobs.output.produce import produce, shared_files
from jobs.output.staging import StagingArea
from partitioning.formats.inventory import WEIGHTS
from partitioning.formats.manifest import EmbeddingsManifest, ModelManifest
from partitioning.formats.types import NodeType, choose_type
from partitioning.io import Folder, InputError, Location, fingerprint, listed, log, setting
from partitioning.io.settings import Frame, Names
from pipeline.config.settings import LayerSettings, PrecisionSettings, ThresholdSettings, TrainSettings, WorkerSettings

if TYPE_CHECKING:
    from partitioning.formats.graph import Graph
    from partitioning.formats.nights import Night
    from pipeline.config.embed_spec import EmbedSpec


class EmbedSettings(
    LaunchSettings, OutputSettings, WorkerSettings, ThresholdSettings, PrecisionSettings, LayerSettings
):
    """The settings of embedding, which `run` and `nightly` have too."""

    predictions: bool = setting("Add each node's predicted label and probabilities, or number.", default=False)
    at: str | float | None = setting(
        "Embed as of this time, from the edges before it. [default: after the last; for a night, its date]",
        default=None,
        metavar="TIME",
    )

    def time_in(self, graph: "Graph", model: ModelManifest) -> float | None:
        """Returns --at as the graph stores times, or else its end. None if nothing in it depends on time."""
        from pipeline.config.clock import default_time, in_models_zone, on_models_clock

        timeline = graph.manifest.timeline
        if not timeline:
            if self.at is not None:
                raise InputError(f"--at needs times, and {graph.folder} has none. Partition with --time-column.")
            return None
        if self.at is None:
            return default_time(graph.manifest, model)
        at = in_models_zone(timeline, model).parse(str(self.at), "--at", "the graph")
        if graph.manifest.timed and at <= timeline.earliest:
            first = timeline.show(timeline.earliest)
            log.warning("No timed edge is before --at %s: the first is at %s.", self.at, first)
        return on_models_clock(at, model, timeline)

    def precision_for(self, model: ModelManifest) -> str:
        """Returns float32 if either the flag or the model's training asks for it."""
        return self.precision if self.precision != "auto" else model.settings["precision"]

    def precision_change(self, model: ModelManifest) -> dict[str, str]:
        """Returns the flag as an entry of `made_from`, if it makes a difference."""
        return {} if self.precision_for(model) == model.settings["precision"] else {"--precision": self.precision}

    def with_threshold(self, model: ModelManifest) -> ModelManifest:
        """Returns the model with the threshold that the flags ask for, if they do."""
        from pipeline.config.thresholds import choose_threshold

        # An earlier release saved such a model, which would flag at 0.5.
        if (
            self.predictions
            and model.threshold_target
            and model.threshold is None
            and not self.changed(ThresholdSettings)
        ):
            raise InputError(
                "The model has no threshold, since training did not reach its target. Give --threshold, "
                "--target-precision or --target-recall."
            )
        return dataclasses.replace(model, threshold=choose_threshold(self, model))

    def check_model(self, folder: Folder, model: ModelManifest) -> None:
        """Refuses a model that these settings do not fit."""
        from pipeline.config.embed_spec import check_layer_named

        check_layer_named(self.layer, folder, model)
        if self.predictions and not model.predicts:
            raise InputError(
                f"--predictions needs a model that learnt from labels, and {folder} did not. Leave it out."
            )


class EmbedRequest(EmbedSettings):
    graph: Location = setting("What `partition` wrote. The model need not have seen it.", metavar="GRAPH")
    model: Location = setting("What `train` wrote.", metavar="MODEL")
    out: Location = setting("The embeddings' folder.", metavar="EMBEDDINGS")
    only: Location | tuple[str | int, ...] | Iterable[Any] | Frame | None = setting(
        "Just these nodes: a,b,c, or a table of ids, or a .txt of one a line.", default=None, metavar="IDS"
    )
    type: str | None = setting("In a typed graph, the type of those nodes.", default=None, metavar="NAME")
    types: Names | None = setting(
        "In a typed graph, write only these types. [default: all]", default=None, metavar="A,B"
    )
    targets: Location | Frame | None = setting(
        "A table of id and time. Writes a row for each of its rows, as of that time, with any prediction.",
        default=None,
        metavar="TABLE",
    )
    align_to: Location | None = setting(
        "Rotate them into the space of this root of `nightly`.", default=None, metavar="ROOT"
    )


@job(EmbedRequest)
def embed(request: EmbedRequest) -> Result:
    """Write every node's embedding to Parquet, and any predictions.

    Examples:
      sagepipe embed --graph graph --model model --out embeddings
      sagepipe embed --graph tomorrow --model model --out scored --predictions --workers 2
      sagepipe embed --graph shop --model model --out items --types item
      sagepipe embed --graph graph --model model --out backtest --targets last-year.parquet
      sagepipe embed --graph graph --model model --out two --only 17,42 --align-to nights
    """
    from partitioning.tables.ids import hash_named, named_ids, refuse_absent

    model = ModelManifest.read(Folder(request.model))
    spec = embed_spec(Folder(request.graph), Folder(request.model), model, Folder(request.out), request)
    spec = dataclasses.replace(spec, types=_chosen_types(request, spec))
    if request.targets is not None:
        spec = _for_targets(request, spec)
    for flag in () if spec.predictions else request.changed(ThresholdSettings):
        raise InputError(f"{flag} needs --predictions.")
    if isinstance(request.only, tuple):
        (name,) = spec.types
        ids = named_ids(list(map(str, request.only)), spec.model.node_types[name].tables.id_column)
        nodes = spec.graph.node_sets[name].find(hash_named(ids))
        refuse_absent(ids, nodes >= 0, f"the type {name} of " * spec.graph.typed + str(spec.graph.folder))
        spec = dataclasses.replace(spec, only=nodes[nodes.argsort()])
    if request.align_to is not None:
        night = night_to_align_to(Folder(request.align_to), spec.model_folder, spec.model)
        spec = dataclasses.replace(spec, rotations=night.rotations(), space=night.manifest.space)
    with Launcher(request) as launcher:
        return make_embeddings(spec, request, launcher)


def night_to_align_to(root: Folder, model_folder: Folder, model: ModelManifest) -> "Night":
    """Returns the newest night of a root that the model has made, whose rotation leads into that root's space."""
    from partitioning.formats.nights import Root

    night = Root(root).newest_by_model(model.fingerprint)
    if not night:
        raise InputError(
            f"No current night of {root} was made by {model_folder}, so there is no rotation for it. Run "
            "`sagepipe nightly` with that model first."
        )
    return night


def _for_targets(request: EmbedRequest, spec: "EmbedSpec") -> "EmbedSpec":
    """The rows are of the type that was named, or else of the model's own."""
    from partitioning.tables.targets import Targets

    if request.at is not None or request.only is not None or (request.types and len(spec.types) > 1):
        raise InputError(
            "--targets says which nodes of one type to embed, and when. Leave out --at, --only and --types."
        )
    model = spec.model
    name = spec.types[0] if len(spec.types) == 1 else model.target_type if model.predicts else None
    if name is None:
        raise InputError(
            f"Each type of {spec.graph.folder} has its own ids, so --targets needs --type: one of {listed(spec.types)}."
        )
    if not spec.graph.manifest.has_history and "targets table" not in model.made_from:
        raise InputError(
            f"{spec.graph.folder} has no times on its edges, so each row of --targets would see all of it, its own "
            "future too. Partition with --time-column, or leave out --targets and join the embeddings by id."
        )
    for node_type, trained in model.node_types.items():
        if trained.versioned and not spec.graph.manifest.node_types[node_type].versioned:
            raise InputError(
                f"The model learnt from the versions of {node_type}, and {spec.graph.folder} has only today's, which "
                "would show each row of --targets its future. Partition the versions, with --node-time-column."
            )
    targets = Targets.open(str(request.targets), spec.graph, name, labelled=False)
    return dataclasses.replace(
        spec, targets=targets, types=[name], predictions=model.predicts and name == model.target_type
    )


def _chosen_types(request: EmbedRequest, spec: "EmbedSpec") -> list[NodeType]:
    """Returns the types that --type or --types name, or else all."""
    known, where = spec.types, spec.graph.folder
    if request.type and request.types:
        raise InputError("Give --type or --types, and not both.")
    flag, named = ("--types", request.types) if request.types else ("--type", [request.type] if request.type else [])
    types = sorted({choose_type(name, known, flag, where) for name in named}) or known
    if request.only is not None and len(types) > 1:
        raise InputError(f"Each type of {where} has its own ids, so --only needs --type: one of {listed(types)}.")
    if request.predictions and spec.model.target_type not in types:
        raise InputError(
            f"--predictions are for {spec.model.target_type}, which {flag} leaves out. Leave out one of them."
        )
    return types


def embed_spec(
    graph_folder: Folder, model_folder: Folder, model: ModelManifest, out: Folder, request: EmbedSettings
) -> "EmbedSpec":
    """Opens the graph, checks that the model fits it, and returns the spec for embedding every node."""
    from partitioning.formats.graph import Graph
    from pipeline.config.embed_spec import EmbedSpec, check_fit

    graph = Graph.open(graph_folder)
    check_fit(graph, model_folder, model)
    request.check_model(model_folder, model)
    return EmbedSpec(
        graph,
        model_folder,
        model if isinstance(request, TrainSettings) else request.with_threshold(model),  # `run` has put it there
        out,
        list(graph.node_sets),
        request.predictions,
        request.precision_for(model),
        at=request.time_in(graph, model),
    )


def make_embeddings(spec: "EmbedSpec", request: EmbedSettings, launcher: Launcher) -> Result:
    """Produces the embeddings' folder, and returns the command's result."""
    from pipeline.config.clock import absent_in_embeddings

    made_from: dict[str, Any] = {
        "graph": spec.graph.manifest.fingerprint,
        "model": spec.model.fingerprint,
        "--predictions": spec.predictions,
    }
    for name, array in {"set of --only ids": spec.only, "rotation": next(iter(spec.rotations.values()), None)}.items():
        made_from[name] = None if array is None else fingerprint(array.tolist())
    if spec.types != list(spec.graph.node_sets):
        made_from["--types"] = spec.types
    made_from |= request.precision_change(spec.model)
    if spec.predictions and spec.model.threshold is not None:
        made_from["--threshold"] = spec.model.threshold
    if spec.targets:
        made_from["targets table"] = spec.targets.version
    elif request.at is not None and spec.at is not None and (timeline := spec.graph.manifest.timeline):
        made_from["--at"] = timeline.show(spec.at)
        if spec.model.trained_until is not None and spec.at < spec.model.trained_until:
            log.info(
                "The model was trained on edges up to %s, so this is no backtest.",
                timeline.show(spec.model.trained_until),
            )

    def make(staging: StagingArea) -> EmbeddingsManifest:
        urls = [*shared_files(staging, spec.graph.folder), spec.model_folder.url_of(WEIGHTS)]
        urls += spec.targets.urls if spec.targets else []
        of_all_nodes = spec.only is None and not spec.targets
        absent = absent_in_embeddings(spec.graph, spec.at, spec.types) if of_all_nodes else {}
        staged = dataclasses.replace(spec, out=staging.staged, absent=absent)
        return write_embeddings(staged, request, launcher, urls)

    manifest = produce(spec.out, EmbeddingsManifest, made_from, request, make)
    result = {"path": spec.out.url, "nodes": manifest.nodes, "dim": manifest.dim}
    return (
        result
        | ({} if manifest.threshold is None else {"threshold": manifest.threshold})
        | ({"types": manifest.types} if manifest.types else {})
        | ({"rows": manifest.nodes} if spec.targets else {})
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
