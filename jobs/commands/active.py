"""Finds the entities that a model's question applies to at some time. The model has learnt nothing of the others."""

import numpy as np

from partitioning.construct.plan import InputTables
from partitioning.formats.graph import TIME, EdgeSet, Graph
from partitioning.formats.id_hashes import hash_ids
from partitioning.formats.manifest import ModelManifest, Question
from partitioning.formats.time_units import DAY
from partitioning.formats.times import Timeline, utc_offset
from partitioning.formats.types import NodeType
from partitioning.io import InputError, log
from partitioning.schema.database import explaining
from partitioning.schema.questions import active_entities
from partitioning.schema.windows import Span
from pipeline.config.clock import in_models_zone
from pipeline.nights.timed_new_rows import count_before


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
    events = [graph.predicted(name) for name in _event_relations(model, question)]
    if timeline.unit and any(edge_set.delay for edge_set in events):
        at = timeline.start_of_day(at)  # the events of a day count once it is over
    if inputs:
        opened = inputs.with_database(model).extended[question.events].opened
        active = nodes.find(hash_ids(active_entities(opened, question, at, timeline)))
    elif events:
        start = Span.parse(question.active, "active", timeline).after(at, -1)
        active = np.concatenate([_with_edges(edge_set, nodes.type, start, at, timeline) for edge_set in events])
    else:
        log.warning(
            f"No relation of the graph ties '{question.events}' to {question.entity}, so inactive ones are scored too. "
            "To leave them out, partition a schema that has the question, and train again."
        )
        return absent
    inactive = np.setdiff1d(np.arange(nodes.num_nodes), active)
    span = f"an event in '{question.events}' in the {question.active} before {timeline.show(at)}"
    if len(inactive) == nodes.num_nodes:
        newest = [timeline.show(time) for _, time in (count_before(edge_set, at) for edge_set in events) if time]
        last = f" The last one before then is from {newest[0]}." if newest else ""
        raise InputError(
            f"None of the {question.entity} has {span}, so there is nothing to score.{last} Check that table, or "
            "give an earlier time in --at or a night's --date."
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


def _with_edges(edge_set: EdgeSet, node_type: NodeType, start: float, stop: float, timeline: Timeline) -> np.ndarray:
    """Returns the nodes of one type that have an edge from `start` up to `stop`."""
    if timeline.zone and edge_set.delay not in (0, DAY):  # dates are stored as midnights in UTC
        start += utc_offset(timeline.zone, start)
        stop += utc_offset(timeline.zone, stop)
    is_dst = edge_set.dst.type == node_type
    has_edge = np.zeros((edge_set.dst if is_dst else edge_set.src).num_nodes, bool)
    for shard in edge_set.shards:
        for edges in edge_set.read(shard):
            is_within = (edges.edata[TIME] >= start) & (edges.edata[TIME] < stop)
            has_edge[(edges.dst if is_dst else edges.src)[is_within]] = True
    return np.flatnonzero(has_edge)
