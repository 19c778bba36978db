"""Finds the entities that a model's question applies to tonight. The model has learnt nothing of the others."""

import numpy as np

from jobs.nightly.settings import NightlyRequest
from partitioning.construct.plan import InputTables
from partitioning.formats.graph import Graph
from partitioning.formats.id_hashes import hash_ids
from partitioning.formats.manifest import ModelManifest, Question
from partitioning.io import InputError, log
from partitioning.schema.database import explaining
from partitioning.schema.questions import active_entities
from pipeline.config.clock import in_models_zone


def narrowing_question(request: NightlyRequest, model: ModelManifest, inputs: InputTables) -> Question | None:
    """Returns the model's question if only some entities are scored. Refuses tables that cannot say which."""
    question = model.question
    if not request.predictions or not question or not question.active:
        return None
    database = inputs.schema.database
    if not database:
        raise InputError(
            f"{request.model} scores the {question.entity} that were active in the last {question.active}. To find "
            f"them, give the --schema with `tables` that its question '{question.name}' came from."
        )
    with explaining(f"{database.url}, for the model's question '{question.name}'"):
        database.way_to_entity(question)
    return question


def inactive_nodes(
    question: Question, model: ModelManifest, inputs: InputTables, graph: Graph, at: float
) -> np.ndarray:
    """Returns the nodes of the model's type that have no event in the question's `active` span before `at`."""
    assert graph.manifest.timeline
    timeline = in_models_zone(graph.manifest.timeline, model)
    opened = inputs.with_database(model).extended[question.events].opened
    nodes = graph.node_sets[model.target_type]
    active = nodes.find(hash_ids(active_entities(opened, question, at, timeline)))
    inactive = np.setdiff1d(np.arange(nodes.num_nodes), active)
    span = f"an event in '{question.events}' in the {question.active} before {timeline.show(at)}"
    if len(inactive) == nodes.num_nodes:
        raise InputError(
            f"None of the {question.entity} has {span}, so there is nothing to score. The tables end at "
            f"{timeline.show(timeline.latest)}. Check them, and --date."
        )
    log.info(f"{nodes.num_nodes - len(inactive):,} of the {question.entity} have {span}. Only those are scored.")
    return inactive
