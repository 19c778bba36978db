"""Merges the sketches of times that a build's tasks have made, into what the graph's manifest says of time."""

import collections
from typing import Any, NamedTuple

from partitioning.construct.plan import BuildPlan
from partitioning.formats.times import TimeKind, Timeline, check_units
from partitioning.formats.types import NodeSchema, NodeType, RelationSchema
from partitioning.tables.clock import Sketch, TimeColumn, timeline_of_dates, timeline_of_rows

_FEWEST_ROWS = 100  # from which a new table's own times say whether it is dated by the day


class Times(NamedTuple):
    """A graph's timeline, and the delay of each table whose rows have times."""

    timeline: Timeline | None
    edge_delays: dict[str, float]
    version_delays: dict[NodeType, float]


def describe_times(plan: BuildPlan, counts: dict[NodeType, list[dict[str, Any]]]) -> Times:
    """Takes what the tasks have returned for each shard of each type. Refuses numbers in different units."""
    kind = plan.time_kind()
    if not kind:
        return Times(None, {}, {})
    zone = plan.time_zone()
    edge_delays = {}
    version_delays = {}
    timed: dict[str, tuple[TimeColumn, float]] = {}
    for relation in plan.relations:
        shards = counts[relation.schema.ends[1]]
        sketches = [piece for shard in shards for piece in shard["edge_times"].get(relation.name, [])]
        trained = plan.earlier.relations[relation.name] if plan.earlier else None
        if sketches and relation.columns.time_kind:
            column = TimeColumn.of(sketches)
            edge_delays[relation.name] = _delay(column, relation.columns.time_kind, zone, trained)
            timed[f"column '{relation.columns.time}' of {relation.table.url}"] = column, edge_delays[relation.name]
    for name, nodes in plan.nodes.items():
        if nodes.columns.time_kind:
            column = TimeColumn.of([piece for shard in counts[name] for piece in shard["version_times"]])
            trained_nodes = plan.earlier.node_types[name] if plan.earlier else None
            version_delays[name] = _delay(column, nodes.columns.time_kind, zone, trained_nodes)
            timed[f"column '{nodes.columns.time}' of {nodes.where}"] = column, version_delays[name]
    if not timed:
        return Times(timeline_of_dates(kind, zone, _date_columns(counts)), {}, {})
    if kind == "number":
        _check_units({where: column for where, (column, _) in timed.items()})
    return Times(timeline_of_rows(kind, zone, timed.values()), edge_delays, version_delays)


def _delay(column: TimeColumn, kind: TimeKind, zone: str | None, trained: NodeSchema | RelationSchema | None) -> float:
    """Rows for a model are dated by the day if the model's were. A few that happen to lie at midnight are not."""
    if trained and column.rows < _FEWEST_ROWS:
        return trained.delay
    return max(column.delay(kind, zone), trained.delay if trained else 0)


def _check_units(columns: dict[str, TimeColumn]) -> None:
    check_units({where: (column.earliest, column.latest) for where, column in columns.items()})
    timelines = {where: Timeline("number", column.earliest, column.bulk_until) for where, column in columns.items()}
    first, *others = timelines
    for other in others:
        timelines[first].check_comparable(first, timelines[other], other)


def _date_columns(counts: dict[NodeType, list[dict[str, Any]]]) -> list[TimeColumn]:
    """Returns the date features of all nodes and edges that have any value."""
    sketches = collections.defaultdict[tuple[NodeType, str], list[Sketch]](list)
    for node_type, shards in counts.items():
        for shard in shards:
            for name, pieces in (shard["node_dates"] | shard["edge_dates"]).items():
                sketches[node_type, name] += pieces
    return [TimeColumn.of(pieces) for pieces in sketches.values() if pieces]
