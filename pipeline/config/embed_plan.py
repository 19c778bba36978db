"""Plans an embedding job on the driver: which rows are written, as of when, and with which threshold."""

from dataclasses import replace
from typing import Any

from partitioning.construct.outline import GraphOutline
from partitioning.formats.graph import Graph
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.nights import Night, Root
from partitioning.formats.types import NodeType, choose_type
from partitioning.io import Folder, InputError, fingerprint, listed
from partitioning.tables.ids import hash_named, named_ids, refuse_absent
from partitioning.tables.pairs import PairTargets
from partitioning.tables.targets import Targets
from pipeline.config.clock import absent_in_embeddings, embedding_time, parse_at
from pipeline.config.embed_spec import EmbedSpec
from pipeline.config.model_fit import check_fit, check_layer_named
from pipeline.config.origins import Origin, origins_of
from pipeline.config.pair_plan import asked_pairs
from pipeline.config.plan import RunPlan
from pipeline.config.run_settings import InferenceSettings, SelectionSettings
from pipeline.config.settings import ThresholdSettings, TrainSettings
from pipeline.config.thresholds import choose_threshold
from pipeline.config.unused_flags import Job, unused_flags


def open_model(request: InferenceSettings, folder: Folder) -> ModelManifest:
    """Returns a model's manifest, with any threshold that the flags ask for. Refuses one that they do not fit."""
    model = ModelManifest.read(folder)
    check_layer_named(request.layer, folder, model)
    if request.predictions and not model.predicts:
        raise InputError(f"--predictions needs a model that learnt from labels, and {folder} did not. Leave it out.")
    missed_its_target = model.threshold_target and model.threshold is None  # an earlier release saved such models
    if request.predictions and missed_its_target and not request.changed(ThresholdSettings):
        raise InputError(
            "The model has no threshold, since training did not reach its target. Give --threshold, "
            "--target-precision or --target-recall."
        )
    return replace(model, threshold=choose_threshold(request, model))


def plan_embedding(
    request: InferenceSettings, graph: Graph, model_folder: Folder, model: ModelManifest, out: Folder
) -> EmbedSpec:
    """Returns the job that embeds every node of `graph` into `out`, or refuses a model that does not fit it."""
    check_fit(graph, model_folder, model)
    return EmbedSpec(
        graph,
        model_folder,
        model,
        out,
        types=list(graph.node_sets),
        predictions=request.predictions,
        precision=precision_for(request, model),
        at=embedding_time(request.at, graph, model),
    )


def plan_of_night(request: InferenceSettings, root: Root, night: Night) -> EmbedSpec:
    """Returns the job that embeds a root's latest night again, from the graph and the model that the root has kept."""
    graph_folder, model_folder = root.inputs_of(night)
    model = open_model(request, model_folder)
    if night.manifest.classes and not request.changed(ThresholdSettings):
        model = replace(model, threshold=night.manifest.threshold)
    spec = plan_embedding(request, Graph.open(graph_folder), model_folder, model, model_folder)
    at = night.manifest.at if request.at is None else spec.at
    return replace(spec, at=at, precision=night.manifest.made_from.get("--precision", spec.precision))


def check_before_training(request: InferenceSettings, plan: RunPlan) -> None:
    """Refuses what would be refused once the planned model is to embed its own graph."""
    if request.predictions and not plan.predicts:
        why = "" if plan.settings.objective else " by default"
        raise InputError(
            f"--predictions needs a model that learns from labels, and the objective is {plan.objective}{why}. Leave "
            "it out, or give labels and use --objective supervised or both."
        )
    if request.predictions and isinstance(plan.targets, PairTargets) and plan.targets.timed:
        _refuse_at(request.at is not None)
    if request.at is not None:
        at = parse_at(request.at, plan.graph)
        if not isinstance(plan.graph, GraphOutline):  # which cannot tell when its nodes appear
            absent_in_embeddings(plan.graph, at, list(plan.graph.node_sets))


def check_threshold_needed(request: InferenceSettings, predictions: bool) -> None:
    flags = list(request.changed(ThresholdSettings))
    if flags and not predictions:
        raise InputError(f"{flags[0]} needs --predictions.")


def precision_for(request: InferenceSettings, model: ModelManifest) -> str:
    """Returns float32 if either the flag or the model's training asks for it."""
    return request.precision if request.precision != "auto" else model.settings["precision"]


def model_inputs(model: ModelManifest, precision: str, predictions: bool) -> dict[str, Any]:
    """Returns the entries of `made_from` that say which model is used, and how."""
    inputs: dict[str, Any] = {"model": model.fingerprint, "--predictions": predictions}
    if precision != model.settings["precision"]:
        inputs["--precision"] = precision
    if predictions and model.threshold is not None:
        inputs["--threshold"] = model.threshold
    return inputs


def embeddings_made_from(spec: EmbedSpec, at_is_given: bool) -> dict[str, Any]:
    """Returns all that decides the embeddings."""
    rotation = next(iter(spec.rotations.values()), None)
    inputs = {"graph": spec.graph.manifest.fingerprint} | model_inputs(spec.model, spec.precision, spec.predictions)
    inputs["set of --only ids"] = None if spec.only is None else fingerprint(spec.only.tolist())
    inputs["rotation"] = None if rotation is None else fingerprint(rotation.tolist())
    if spec.types != list(spec.graph.node_sets):
        inputs["--types"] = spec.types
    timeline = spec.graph.manifest.timeline
    if spec.targets:
        inputs["targets table"] = spec.targets.version
    if at_is_given and spec.at is not None and timeline:
        inputs["--at"] = timeline.show(spec.at)
    return inputs


def embedding_warnings(request: InferenceSettings, model: ModelManifest, in_this_process: bool) -> list[str]:
    """Names the flags that have no effect. A --config file may serve `train` too, so its keys are not named."""
    job = Job(
        request=request,
        schema=model,
        settings=TrainSettings(**model.settings),
        objective=model.objective,
        has_id_vectors=any(encoding.id_dim for encoding in model.encodings.values()),
        model=model,
        in_this_process=in_this_process,
    )
    return unused_flags(job, request.given - request.from_config)


def embedding_settings(request: InferenceSettings, model: ModelManifest) -> dict[str, tuple[Any, Origin]]:
    """Returns each setting's value and origin, with what the model supplies where no flag does."""
    settings = {name: (getattr(request, name), origin) for name, origin in origins_of(request).items()}
    if precision_for(request, model) != request.precision:
        settings["precision"] = model.settings["precision"], Origin.MODEL
    if model.threshold is not None and not request.changed(ThresholdSettings):
        settings["threshold"] = model.threshold, Origin.MODEL
    return settings


def with_selection(spec: EmbedSpec, selection: SelectionSettings, at_is_given: bool) -> EmbedSpec:
    """Narrows a job to some types, nodes or targets, and rotates it, as the flags of `embed` ask."""
    of_nodes = selection.only is not None or selection.type or selection.types
    if spec.model.labelled_relation and (spec.predictions or (selection.targets is not None and not of_nodes)):
        if of_nodes or selection.align_to is not None:
            raise InputError(
                f"{spec.model_folder} predicts for pairs, and --only, --type, --types and --align-to are for nodes. "
                "Leave those out. To choose the pairs, give --targets a table of src and dst."
            )
        return with_pairs(spec, None if selection.targets is None else str(selection.targets), at_is_given)
    spec = replace(spec, types=_chosen_types(selection, spec))
    if selection.targets is not None:
        if at_is_given or selection.only is not None or (selection.types and len(spec.types) > 1):
            raise InputError(
                "--targets says which nodes of one type to embed, and when. Leave out --at, --only and --types."
            )
        spec = _with_targets(spec, str(selection.targets))
    if isinstance(selection.only, tuple):
        spec = _with_only(spec, [str(item) for item in selection.only])
    if selection.align_to is not None:
        night = night_to_align_to(Folder(selection.align_to), spec.model_folder, spec.model)
        spec = replace(spec, rotations=night.rotations(), space=night.manifest.space)
    return spec


def with_pairs(spec: EmbedSpec, url: str | None, at_is_given: bool) -> EmbedSpec:
    """Makes a job predict for the pairs of a table, or without one for each row of the graph's labelled relation."""
    pairs = asked_pairs(url, spec.graph, spec.model)
    if pairs.timed:
        _refuse_at(at_is_given)
        _check_versions(spec.graph, spec.model)
    return replace(spec, targets=pairs, types=[pairs.node_type], predictions=True)


def _refuse_at(at_is_given: bool) -> None:
    if at_is_given:
        raise InputError("Each pair is predicted as of its own time. Leave out --at.")


def night_to_align_to(root: Folder, model_folder: Folder, model: ModelManifest) -> Night:
    """Returns the newest night of a root that the model has made, whose rotation leads into that root's space."""
    night = Root(root).newest_by_model(model.fingerprint)
    if not night:
        raise InputError(
            f"No current night of {root} was made by {model_folder}, so there is no rotation for it. Run "
            "`sagepipe nightly` with that model first."
        )
    return night


def _chosen_types(selection: SelectionSettings, spec: EmbedSpec) -> list[NodeType]:
    """Returns the types that --type or --types name, or else all."""
    where = spec.graph.folder
    if selection.type and selection.types:
        raise InputError("Give --type or --types, and not both.")
    flag = "--types" if selection.types else "--type"
    named = [selection.type] if selection.type else selection.types or []
    types = sorted({choose_type(name, spec.types, flag, where) for name in named}) or spec.types
    if selection.only is not None and not named and spec.predictions:
        return [spec.model.target_type]
    if selection.only is not None and len(types) > 1:
        raise InputError(f"Each type of {where} has its own ids, so --only needs --type: one of {listed(types)}.")
    if spec.predictions and spec.model.target_type not in types:
        raise InputError(
            f"--predictions are for {spec.model.target_type}, which {flag} leaves out. Leave out one of them."
        )
    return types


def _with_targets(spec: EmbedSpec, url: str) -> EmbedSpec:
    """The rows are of the type that was named, or else of the model's own."""
    model = spec.model
    graph = spec.graph
    if len(spec.types) == 1:
        node_type = spec.types[0]
    elif model.predicts:
        node_type = model.target_type
    else:
        raise InputError(
            f"Each type of {graph.folder} has its own ids, so --targets needs --type: one of {listed(spec.types)}."
        )
    if not graph.manifest.has_history and "targets table" not in model.made_from:
        raise InputError(
            f"{graph.folder} has no times on its edges, so each row of --targets would see all of it, its own "
            "future too. Partition with --time-column, or leave out --targets and join the embeddings by id."
        )
    _check_versions(graph, model)
    targets = Targets.open(url, graph, node_type, labelled=False)
    predictions = model.predicts and node_type == model.target_type and not model.labelled_relation
    return replace(spec, targets=targets, types=[node_type], predictions=predictions)


def _check_versions(graph: Graph, model: ModelManifest) -> None:
    for name, trained in model.node_types.items():
        if trained.versioned and not graph.manifest.node_types[name].versioned:
            raise InputError(
                f"The model learnt from the versions of {name}, and {graph.folder} has only today's, which "
                "would show each row of --targets its future. Partition the versions, with --node-time-column."
            )


def _with_only(spec: EmbedSpec, named: list[str]) -> EmbedSpec:
    """`named` has ids, or files of them."""
    (node_type,) = spec.types
    graph = spec.graph
    ids = named_ids(named, spec.model.node_types[node_type].tables.id_column)
    nodes = graph.node_sets[node_type].find(hash_named(ids))
    refuse_absent(ids, nodes >= 0, f"the type {node_type} of {graph.folder}" if graph.typed else str(graph.folder))
    return replace(spec, only=nodes[nodes.argsort()])
