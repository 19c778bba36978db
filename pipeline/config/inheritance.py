"""What a run takes over from the model of --init-from beside its weights, so that a score keeps its meaning."""

from collections.abc import Collection
from typing import Any

from partitioning.formats.graph import Graph
from partitioning.formats.manifest import ModelManifest
from partitioning.io import Folder, InputError
from partitioning.io.settings import flag
from pipeline.config.defaults import choose_objective
from pipeline.config.model_fit import check_layer_named
from pipeline.config.positive_class import find_class
from pipeline.config.registry import TASKS
from pipeline.config.settings import ThresholdSettings, TrainSettings

# These decide the tensors and their inputs, so no flag can change them. The fanouts may change, but not their number.
SHAPE: tuple[str, ...] = (
    "aggregator",
    "architecture",
    "quantile_codes",
    "label_inputs",
    "history",
    "fanouts",
    "dim",
    "lstm_dim",
    "degree_features",
    "feature_transform",
    "id_embeddings",
    "id_dim",
    "neighbours",
)
# The others are kept unless a flag names them. How long and how fast a run trains is never kept.
_OF_ANY_MODEL = ("relation_fanouts", "precision")
_OF_THE_OBJECTIVE = ("relation", "walk_loss", "walk_length", "temperature", "negatives", "id_dropout")
_REGULARISATION = ("dropout", "input_dropout", "weight_decay")


def inherited_settings(
    settings: TrainSettings, graph: Graph, has_targets: bool, model: ModelManifest
) -> dict[str, Any]:
    """Returns, by name, the model's settings that still apply to this run, and that are not `given` in `settings`."""
    named = settings.given
    before = TrainSettings(**model.settings).values(TrainSettings)
    objective = "supervised" if has_targets else _objective(settings, graph, model)
    names = list(_OF_ANY_MODEL)
    values: dict[str, Any] = {}
    if objective == model.objective:
        values["objective"] = objective
        names += _OF_THE_OBJECTIVE
        if not has_targets:
            names.append("inductive")
        if "preset" not in named or settings.preset == "strong":  # whose first recipe is the run without it
            names += _REGULARISATION
        if not model.predicts:
            names.append("metric")
    if TASKS[objective].from_labels and _has_same_labels(settings, model):
        names += ["metric", "class_weight"]
        values["task"] = before["task"] if _task_of(model) == "classification" else _task_of(model)
        values["target_type"] = model.target_type if model.typed else None
        values["positive_class"] = None if model.positive_class is None else str(model.positive_class)
    values |= {name: before[name] for name in names}
    return {name: value for name, value in values.items() if name not in named}


def _objective(settings: TrainSettings, graph: Graph, model: ModelManifest) -> str:
    """Returns the model's objective, unless the flags ask for another, or a graph has labels for the first time."""
    if model.predicts:
        asks_for_another = settings.relation is not None and model.objective == "supervised"
    else:
        asks_for_another = bool(settings.task or settings.class_weight or settings.positive_class)
    was_chosen = model.predicts or model.settings["objective"] or model.settings.get("relation")
    if settings.objective or asks_for_another or not was_chosen:
        return choose_objective(settings, graph)
    return model.objective


def _task_of(model: ModelManifest) -> str:
    """Returns the --task that a model was given, or else the one that its labels suggested."""
    return model.settings.get("task") or ("regression" if model.label_scale else "classification")


def _has_same_labels(settings: TrainSettings, model: ModelManifest) -> bool:
    same_task = settings.task in (None, _task_of(model))
    same_type = settings.target_type in (None, model.target_type)
    return model.predicts and same_task and same_type


def inherited_threshold(settings: TrainSettings, model: ModelManifest) -> ThresholdSettings:
    """Returns what the model's threshold was asked to be, unless this run's scores are of another class or type."""
    if settings.positive_class is None:
        return ThresholdSettings()
    classes = model.classes or []
    number = find_class(classes, settings.positive_class)
    if number is not None and classes[number] != model.positive_class:
        return ThresholdSettings()
    return ThresholdSettings(**model.threshold_target)


def inherited_shape(
    settings: TrainSettings, named: Collection[str], folder: Folder, model: ModelManifest
) -> dict[str, Any]:
    """Returns, by name, the settings of the model's architecture. Refuses one that the user `named` otherwise."""
    before = TrainSettings(**model.settings)
    inherited = {}
    shape = SHAPE
    if before.layer:
        check_layer_named(settings.layer, folder, model)
        shape += ("layer_options",)
    elif settings.layer:  # a class may go on from one of our aggregators, if their tensors agree
        shape = tuple(name for name in shape if name != "aggregator")
    for name in shape:
        given = getattr(settings, name)
        needed = getattr(before, name)
        fits = len(given) == len(needed) if name == "fanouts" else given == needed
        if name not in named:
            inherited[name] = needed
        elif not fits:
            raise InputError(f"--init-from {folder} has {flag(name)} {needed}, not {given}. Leave that flag out.")
    return inherited
