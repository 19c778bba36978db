"""Chooses what a new model sums over a node's earlier edges, from nothing but what training may see."""

import collections
import itertools
import math
from collections.abc import Iterable, Sequence

from partitioning.formats.graph import CATEGORIES, FEATURES
from partitioning.formats.history import Amount, CommonValue, EdgeHistory, History
from partitioning.formats.time_units import to_seconds
from partitioning.formats.types import NodeType, RelationSchema
from partitioning.schema.schema import ONLY_RELATION
from pipeline.runtime.process_group import ProcessGroup
from pipeline.stores import Adjacency
from pipeline.training.run import TrainingRun

_WINDOWS = (0.25, 1, 3, 12)  # in horizons
_HORIZONS_IN_TRAINING = 50  # where labels have no horizon, so many would fit in the training period
# In training periods, for an edge whose label is known at once. Such events come in bursts, of minutes or of months.
_WINDOWS_OF_EVENTS = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1)
_MOST_AMOUNTS = 24  # of a relation
_MOST_MULTIPLIED = 3  # with up to so many numeric columns, every product of two is an amount too
_COMMON_VALUES = 4  # of a categorical column
_MOST_DISTINCT = 10_000  # a column with more values has no common ones
_RAREST_SHARE = 0.01


def choose_history(run: TrainingRun, node_type: NodeType) -> History | None:
    """Returns the history of a type that the task asks about, unless it has no timed edges. A collective."""
    graph = run.spec.graph
    timeline = graph.manifest.timeline
    view = run.task.split.training_view
    edge_sets = [edge_set for edge_set in graph.edges_into(node_type) if edge_set.timed]
    if not edge_sets or timeline is None or view.before is None:
        return None
    targets = run.spec.targets
    edges = []
    for edge_set in edge_sets:
        relation = graph.manifest.relations[edge_set.relation]
        src, direction, dst = edge_set.type
        name = edge_set.relation if graph.typed and edge_set.relation != ONLY_RELATION else "edges"
        if src == dst and direction != edge_set.relation:
            name += " (outgoing)"
        amounts = _amounts(relation, targets.label_products if targets else ())
        own_edges = run.worker.edges.own(edge_set, view)
        amounts += _signs(amounts, own_edges, run.worker.group)
        common_values = _common_values(relation, own_edges, run.worker.group)
        edges.append(EdgeHistory(name, list(edge_set.type), amounts, common_values))

    unit = timeline.unit
    span = view.before - timeline.earliest
    if unit:
        span = to_seconds(view.before, unit) - to_seconds(timeline.earliest, unit)
    if run.task.labelled_relation and not (targets and targets.horizon):
        return History([max(span, 1.0) * share for share in _WINDOWS_OF_EVENTS], unit, edges)
    return History(_windows(targets.horizon if targets else None, span), unit, edges)


def _windows(horizon: float | None, span: float) -> list[float]:
    """Returns windows that suit a label's horizon, and one more if the training period is far longer than those."""
    horizon = horizon or max(span, 1.0) / _HORIZONS_IN_TRAINING
    windows = [horizon * factor for factor in _WINDOWS]
    if span > 10 * windows[-1]:
        windows.append(math.sqrt(span * windows[-1]))
    return windows


def _amounts(relation: RelationSchema, label_products: Iterable[Sequence[str]]) -> list[Amount]:
    """Returns the products that the label names, the columns of single numbers, and if those are few their products."""
    places = {
        name: relation.column_of_each_value.index(name)
        for name, width in relation.feature_columns.items()
        if width == 1
    }
    products = [tuple(names) for names in label_products if places.keys() >= set(names)]
    products += [(name,) for name in places]
    if len(places) <= _MOST_MULTIPLIED:
        products += itertools.combinations(places, 2)
    distinct = dict.fromkeys(tuple(sorted(names, key=places.__getitem__)) for names in products)
    amounts = [Amount(" * ".join(names), [places[name] for name in names]) for names in distinct]
    return amounts[:_MOST_AMOUNTS]


def _signs(amounts: list[Amount], own_edges: Adjacency, group: ProcessGroup) -> list[Amount]:
    """Returns the sign of each column in which negative values, such as refunds, are neither rare nor usual."""
    num_edges = group.total(len(own_edges.indices))
    signs = []
    for amount in amounts:
        if len(amount.factors) > 1:
            continue
        num_negative = group.total(int((own_edges.edata[FEATURES][:, amount.factors[0]] < 0).sum()))
        if num_negative and _RAREST_SHARE <= num_negative / num_edges <= 1 - _RAREST_SHARE:
            signs.append(Amount(f"{amount.name} < 0", amount.factors, is_sign=True))
    return signs


def _common_values(relation: RelationSchema, own_edges: Adjacency, group: ProcessGroup) -> list[CommonValue]:
    """Returns the most common values of each categorical column, over all workers' edges. A collective."""
    num_edges = group.total(len(own_edges.indices))
    values = []
    first_slot = 0
    for name, num_slots in relation.categorical_columns.items():
        slots = list(range(first_slot, first_slot + num_slots))
        first_slot += num_slots
        hashes = own_edges.edata[CATEGORIES][:, slots[0] : first_slot]
        distinct, counts = hashes[hashes != 0].unique(return_counts=True)
        own_counts = dict(zip(distinct[: _MOST_DISTINCT + 1].tolist(), counts.tolist(), strict=False))
        totals = collections.Counter[int]()
        for of_worker in group.all_gather_object(own_counts):
            totals.update(of_worker)
        if len(totals) > _MOST_DISTINCT:
            continue
        by_count = sorted(totals, key=lambda value: (-totals[value], value))
        for value in by_count[:_COMMON_VALUES]:
            if _RAREST_SHARE <= totals[value] / num_edges <= 1 - _RAREST_SHARE:
                values.append(CommonValue(name, slots, value))
    return values
