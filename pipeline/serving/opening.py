"""Decides what is served: a graph and a model as `embed` would run them, or as a night did."""

import json
from dataclasses import replace

import pyarrow as pa

from partitioning.formats.graph import Graph
from partitioning.formats.id_hashes import hash_ids
from partitioning.formats.layout import CANDIDATES
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.nights import Night, Root
from partitioning.io import Folder
from pipeline.config.clock import absent_in_embeddings, absent_on_a_night
from pipeline.config.embed_plan import open_model, plan_embedding, plan_of_night
from pipeline.config.run_settings import InferenceSettings
from pipeline.serving.lists import ListSettings
from pipeline.serving.served import ServeSpec


def spec_of_folders(graph_folder: Folder, model_folder: Folder, settings: InferenceSettings) -> ServeSpec:
    graph = Graph.open(graph_folder)
    settings = replace(settings, predictions=ModelManifest.read(model_folder).predicts)
    plan = plan_embedding(settings, graph, model_folder, open_model(settings, model_folder), model_folder)
    return ServeSpec(
        graph=graph,
        model_folder=model_folder,
        model=plan.model,
        precision=plan.precision,
        at=plan.at,
        absent=absent_in_embeddings(graph, plan.at, plan.types),
        lists=_lists_of_model(model_folder, plan.model),
    )


def spec_of_night(root: Root, night: Night, settings: InferenceSettings) -> ServeSpec:
    plan = plan_of_night(settings, root, night)
    lists = _lists_of_model(plan.model_folder, plan.model)
    published = night.manifest.recommendations
    if published:
        stock = None
        if CANDIDATES in night.manifest.contents:
            stock = hash_ids(pa.array(json.loads(night.inventory.read(CANDIDATES)), pa.string()))
        ranked_by = lists.model if lists and lists.relation == published["relation"] else None
        lists = ListSettings(published["relation"], ranked_by, published["include_linked"], stock)
    absent = absent_on_a_night(plan.graph, plan.at)
    has_predictions = night.manifest.regression or bool(night.manifest.classes)
    scores_only_active = bool(has_predictions and plan.model.question and plan.model.question.active)
    if scores_only_active:
        absent[plan.model.target_type] = night.nodes_left_out(plan.graph, plan.model.target_type)
    return ServeSpec(
        graph=plan.graph,
        model_folder=plan.model_folder,
        model=plan.model,
        precision=plan.precision,
        at=plan.at,
        absent=absent,
        scores_only_active=scores_only_active,
        rotations=night.rotations(),
        lists=lists,
    )


def _lists_of_model(folder: Folder, model: ModelManifest) -> ListSettings | None:
    if model.relation and model.objective == "link":
        return ListSettings(model.relation, (folder, model) if model.ranking else None)
    return None
