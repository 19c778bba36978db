"""Finds the entities that a model's question applies to at some time. The model has learnt nothing of the others."""

import numpy as np

from partitioning.construct.plan import InputTables
from partitioning.formats.graph import TIME, Graph
from partitioning.formats.id_hashes import hash_ids
from partitioning.formats.manifest import ModelManifest, Question
from partitioning.formats.times import Timeline, visible_before
from partitioning.formats.types import NodeType
from partitioning.io import InputError, log
from partitioning.schema.database import explaining
from partitioning.schema.questions import active_entities
from partitioning.schema.windows import Span
from pipeline.config.clock import in_models_zone


def check_tables_show_activity(model: ModelManifest, model_url: object, inputs: InputTables) -> None:
    """Refuses tables that cannot say which entities the model's question applies to."""
    question = model.question
    if not question or not question.active:
        return
    database = inputs.schema.database
    if not database:
        raise InputError(
            f"{model_url} scores the {question.entity} that were active in the last {question.active}. To find "
            f"them, give the --schema with `tables` that its question '{question.name}' came from."
        )
    with explaining(f"{database.url}, for the model's question '{question.name}'"):
        database.way_to_entity(question)


def with_inactive(
    absent: dict[NodeType, np.ndarray], model: ModelManifest, graph: Graph, at: float | None, inputs: InputTables | None
) -> dict[NodeType, np.ndarray]:
    """Adds to the nodes that are left out those with no event in the question's `active` span before `at`.

    The events are read from any `inputs`. Otherwise they are the graph's edges, which lack the rows that were dropped.
    """
    question = model.question
    if not question or not question.active or at is None:
        return absent
    assert graph.manifest.timeline
    timeline = in_models_zone(graph.manifest.timeline, model)
    nodes = graph.node_sets[model.target_type]
    if inputs:
        opened = inputs.with_database(model).extended[question.events].opened
        active = nodes.find(hash_ids(active_entities(opened, question, at, timeline)))
    elif _event_relations(model, question):
        active = _with_recent_edges(model, question, graph, at, timeline)
    else:
        log.warning(f"The graph has no table '{question.events}', so inactive {question.entity} are scored too.")
        return absent
    inactive = np.setdiff1d(np.arange(nodes.num_nodes), active)
    span = f"an event in '{question.events}' in the {question.active} before {timeline.show(at)}"
    if len(inactive) == nodes.num_nodes:
        raise InputError(
            f"None of the {question.entity} has {span}, so there is nothing to score. The tables end at "
            f"{timeline.show(timeline.latest)}. Check them, and any --date or --at."
        )
    log.info(f"{nodes.num_nodes - len(inactive):,} of the {question.entity} have {span}. Only those are scored.")
    return absent | {nodes.type: np.union1d(absent.get(nodes.type, inactive), inactive)}


def _event_relations(model: ModelManifest, question: Question) -> list[str]:
    """Returns the relations that tie the question's events to its entity."""
    return [
        name
        for name, relation in model.relations.items()
        if relation.entry == question.events and model.target_type in relation.ends
    ]


def _with_recent_edges(
    model: ModelManifest, question: Question, graph: Graph, at: float, timeline: Timeline
) -> np.ndarray:
    """Returns the entities at an end of the edges that the events of the `active` span became."""
    assert question.active
    start = Span.parse(question.active, "active", timeline).after(at, -1)
    is_active = np.zeros(graph.node_sets[model.target_type].num_nodes, bool)
    for name in _event_relations(model, question):
        edge_set = graph.predicted(name)
        first = visible_before(start, edge_set.delay)
        stop = visible_before(at, edge_set.delay)
        for shard in edge_set.shards:
            for edges in edge_set.read(shard):
                entities = edges.dst if edge_set.dst.type == model.target_type else edges.src
                is_recent = (edges.edata[TIME] >= first) & (edges.edata[TIME] < stop)
                is_active[entities[is_recent]] = True
    return np.flatnonzero(is_active)
