"""Decides the time as of which a model embeds a graph, and which nodes exist by then. It imports no torch."""

from dataclasses import replace

import numpy as np

from partitioning.formats.graph import TIME, Graph
from partitioning.formats.manifest import GraphManifest, ModelManifest, TargetSplit
from partitioning.formats.time_units import DAY
from partitioning.formats.times import Timeline, visible_before
from partitioning.formats.types import NodeType
from partitioning.formats.versions import Versions
from partitioning.io import InputError, log

_LONG_AGO = 2 * 365 * DAY
_OLDER_THAN_ANY_SNAPSHOT = 10 * 365 * DAY


def model_timeline(graph: GraphManifest, target_split: TargetSplit | None) -> Timeline | None:
    """Returns the timeline that a model keeps. If only its targets have times, the last of those is its end."""
    if graph.timeline and target_split and not graph.has_history:
        return replace(graph.timeline, now=target_split.last_time, bulk_until=None, read_on=None)
    timeline = graph.timeline
    if timeline and timeline.read_on is not None:
        day = timeline.show(timeline.end)
        if timeline.bulk_until == timeline.end:
            log.warning(
                "Every date column has dates in the future, so the table is assumed to have been exported today, "
                f"{day}. If it is older, replace such a column by the number of days that were left."
            )
        else:
            log.info(
                f"Date columns are converted to ages as of {day}, just after the latest date that is not in the future."
            )
    return timeline


def embedding_time(at: str | float | None, graph: Graph, model: ModelManifest) -> float | None:
    """Returns --at as the graph stores times, or else its end. None if nothing in it depends on time."""
    timeline = graph.manifest.timeline
    if at is None:
        return default_time(graph.manifest, model) if timeline else None
    time = parse_at(at, graph, model)
    assert timeline
    if graph.manifest.timed and time <= timeline.earliest:
        log.warning("No timed edge is before --at %s: the first is at %s.", at, timeline.show(timeline.earliest))
    return on_models_clock(time, model, timeline)


def parse_at(at: str | float, graph: Graph, model: ModelManifest | None = None) -> float:
    """Reads --at, in the time zone of any `model`. Refuses it for a graph without times."""
    timeline = graph.manifest.timeline
    if not timeline:
        raise InputError("--at needs times, and the graph has none. Leave it out, or give edges a --time-column.")
    if model:
        timeline = in_models_zone(timeline, model)
    return timeline.parse(str(at), "--at", "the graph")


def default_time(graph: GraphManifest, model: ModelManifest) -> float:
    """Returns the time at which a graph is embedded without --at: its end.

    Date features alone say little about that, so the model's own end stays until a hundredth of them are later.
    """
    assert graph.timeline
    bulk_until = graph.timeline.bulk_until
    if model.timeline and bulk_until is not None and bulk_until <= model.timeline.end:
        return model.timeline.end
    return graph.timeline.end


def on_models_clock(time: float, model: ModelManifest, graph: Timeline | None) -> float:
    """Returns the time at which a model must take the ages of date features, when the user asks about `time`.

    Those differ only if no training row had a time, and the dates did not show when their table was made.
    `graph` is the timeline of a whole graph. A few rows have none, since they must not decide each other's clock.
    """
    trained = model.timeline
    if not trained or trained.read_on is None:
        return time
    if trained.bulk_until == trained.end:
        # All dates reached into the future, so the table was taken to be of the day on which it was read. If it was
        # older, then so is `time`, and the model knows no other ages than those of that day.
        return max(time, trained.end)
    lag = trained.read_on - trained.end
    halfway = trained.end + lag / 2
    if lag <= _LONG_AGO or time <= halfway:
        return time
    if graph and graph.bulk_until is not None and graph.bulk_until > halfway:
        return time  # the dates have moved on, so the model was trained on an old snapshot
    if not graph and lag < _OLDER_THAN_ANY_SNAPSHOT:
        raise InputError(
            f"The model's dates end at {trained.show(trained.end)}, years before it was trained. A few rows cannot "
            "show whether its table was that old, or only its dates. Train with the labels and their day in --targets."
        )
    return time - lag  # such dates, as of birth, end long before their table does


def in_models_zone(timeline: Timeline, model: ModelManifest) -> Timeline:
    """Returns a graph's timeline with the zone in which the model's days began, however its own files spell times."""
    if timeline.kind == "zoned" and model.timeline and model.timeline.kind == "zoned":
        return replace(timeline, zone=model.timeline.zone)
    return timeline


def absent_in_embeddings(graph: Graph, time: float | None, node_types: list[NodeType]) -> dict[NodeType, np.ndarray]:
    """Returns the nodes that first appear after `time`. Those that a node table lists without a time always exist."""
    stats = graph.manifest.node_types
    without_table = [name for name in node_types if stats[name].versioned or not stats[name].column_names]
    return _not_yet_there(graph, time, without_table)


def absent_on_a_night(graph: Graph, time: float | None) -> dict[NodeType, np.ndarray]:
    """Does the same for a night. If the tables go on for days after it, their list of nodes is a later one too."""
    timeline = graph.manifest.timeline
    if timeline and time is not None and timeline.unit and timeline.end <= timeline.shifted(time, 2 * DAY):
        return absent_in_embeddings(graph, time, list(graph.node_sets))
    return _not_yet_there(graph, time, list(graph.node_sets))


def log_absent(graph: Graph, time: float | None, absent: dict[NodeType, np.ndarray]) -> None:
    for name, nodes in absent.items():
        assert graph.manifest.timeline and time is not None
        shown = graph.manifest.timeline.show(time)
        log.info(f"{len(nodes):,} nodes of the type {name} first appear after {shown}, and are left out.")


def _not_yet_there(graph: Graph, time: float | None, node_types: list[NodeType]) -> dict[NodeType, np.ndarray]:
    """Returns, for those of some types that have any, the sorted nodes whose edges and versions all come after `time`.

    A node that has neither with a time is always there.
    """
    timeline = graph.manifest.timeline
    if time is None or not timeline or not graph.manifest.has_history or not node_types:
        return {}
    delays = [*graph.delays.values(), *(nodes.delay for nodes in graph.node_sets.values())]
    if all(timeline.latest < visible_before(time, delay) for delay in delays):
        return {}
    earlier = {name: np.zeros(graph.node_sets[name].num_nodes, bool) for name in node_types}
    later = {name: flags.copy() for name, flags in earlier.items()}
    for relation in graph.manifest.relations:
        edge_set = graph.predicted(relation)
        for shard in edge_set.shards if edge_set.timed else ():
            for edges in edge_set.read(shard):
                visible = edges.edata[TIME] < visible_before(time, edge_set.delay)
                for name, nodes in [(edge_set.src.type, edges.src), (edge_set.dst.type, edges.dst)]:
                    if name in node_types:
                        earlier[name][nodes[visible]] = True
                        later[name][nodes[~visible]] = True
    for name in node_types:
        if graph.node_sets[name].version_counts is not None:
            earlier[name] |= _have_a_version(Versions.of(graph.node_sets[name]), time)
            later[name][:] = True
    absent = {name: np.flatnonzero(later[name] & ~earlier[name]) for name in node_types}
    for name, nodes in absent.items():
        if len(nodes) == graph.node_sets[name].num_nodes:
            raise InputError(
                f"The tables have no {name} from before {timeline.show(time)}: their times run from "
                f"{timeline.show(timeline.earliest)} to {timeline.show(timeline.latest)}. Check --at or --date."
            )
    return {name: nodes for name, nodes in absent.items() if len(nodes)}


def _have_a_version(versions: Versions, time: float) -> np.ndarray:
    return np.concatenate([versions.rows_at(shard, time) > versions.first_rows(shard) for shard in versions.shards])
