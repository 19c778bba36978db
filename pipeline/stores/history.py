"""A node's exact history at a time: counts, sums and means of its earlier edges, over a few windows.

A timed neighbour list is sorted by time. So a window is a range of the list, which two bisections find, and its sum is
the difference of two running sums. The cost of a row therefore does not grow with its node's degree.

Each list has running sums of its own. Sums over all edges at once would round differently when other nodes gain later
edges, and so let the future change an earlier prediction.

Shapes: R rows, each a node at a time; W windows, of which the last is all time.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from partitioning.formats.graph import CATEGORIES, FEATURES, TIME
from partitioning.formats.history import Amount, CommonValue, EdgeHistory, History
from partitioning.formats.time_units import DAY, from_seconds, to_seconds
from partitioning.formats.times import visible_before
from partitioning.formats.types import EdgeType
from pipeline.runtime.times import converted
from pipeline.stores.adjacency import Adjacency

_EDGES_AT_ONCE = 1 << 20
_LARGEST = 1e30  # of a value, so that it stays finite in float32


def history_names(history: History) -> list[str]:
    """Names each column of `read_history`."""
    spans = [f"last {_in_words(window, history.unit)}" for window in history.windows] + ["all time"]
    names = []
    for edges in history.edges:
        for statistic in ("count", "distinct days" if history.unit else "distinct times"):
            names += [f"{edges.name} ({statistic}, {span})" for span in spans]
        names += [f"{edges.name} (age of the first)", f"{edges.name} (age of the last)"]
        for amount in edges.amounts:
            for statistic in ("sum", "mean"):
                names += [f"{edges.name}.{amount.name} ({statistic}, {span})" for span in spans]
            names.append(f"{edges.name}.{amount.name} (last)")
        for value in edges.common_values:
            names += [f"{edges.name}.{value.name} (shares, {span})" for span in spans]
    return names


def _in_words(window: float, unit: str | None) -> str:
    if not unit:
        return f"{window:.3g}"
    if window < 3600:
        return f"{window / 60:.3g} minutes"
    if window < DAY:
        return f"{window / 3600:.3g} hours"
    return f"{window / DAY:.4g} days"


def read_history(
    history: History,
    adjacencies: Mapping[EdgeType, Adjacency],
    delays: Mapping[EdgeType, float],
    nodes: Tensor,
    times: Tensor,
) -> Tensor:
    """Returns float32 [R, names], with NaN for the mean of nothing. All tensors are on the host.

    Args:
        history: What is summed.
        adjacencies: The timed edges of each type that it names. They must have the lists of all `nodes`.
        delays: For each edge type, how long after its time an edge becomes visible.
        nodes: [R] in any order, and with any repeats.
        times: [R] float64. A row reads only the edges before its time.
    """
    parts = []
    for edges in history.edges:
        src, relation, dst = edges.edge_type
        adjacency = adjacencies[src, relation, dst]
        delay = delays.get((src, relation, dst), 0)
        rows = torch.empty(len(nodes), _num_columns(edges, len(history.windows) + 1))
        for chosen in _similar_degrees(adjacency, nodes):
            windows = _find_windows(history, adjacency, delay, nodes[chosen], times[chosen])
            columns = _summarize(history, edges, adjacency, windows, times[chosen])
            rows[chosen] = columns.clamp(-_LARGEST, _LARGEST).float()
        parts.append(rows)
    return torch.cat(parts, 1)


def _num_columns(edges: EdgeHistory, num_spans: int) -> int:
    return 2 * num_spans + 2 + len(edges.amounts) * (2 * num_spans + 1) + len(edges.common_values) * num_spans


def _similar_degrees(adjacency: Adjacency, nodes: Tensor) -> Iterator[Tensor]:
    """Yields groups of rows whose nodes' lists are about equally long, and so fit a matrix with little padding."""
    distinct, node_of_row = nodes.unique(return_inverse=True)
    degrees = adjacency.count_visible(distinct, None)
    size_classes = degrees.clamp(min=1).double().log2().ceil().long()
    for size_class in size_classes.unique().tolist():
        members = (size_classes == size_class).nonzero().flatten()
        rows = (size_classes[node_of_row] == size_class).nonzero().flatten()
        nodes_at_once = max(_EDGES_AT_ONCE >> size_class, 1)
        groups, order = (torch.searchsorted(members, node_of_row[rows]) // nodes_at_once).sort(stable=True)
        yield from rows[order].split(groups.bincount().tolist())


class _Windows(NamedTuple):
    """The lists of some nodes as a padded matrix, and where each row's windows lie in its list."""

    edges: Tensor  # [lists, longest]: positions in the adjacency. Padding comes last, so no running sum reads it.
    lists: Tensor  # [R, 1]: each row's list
    starts: Tensor  # [R, W]
    stops: Tensor  # [R, 1]

    def sums(self, values: Tensor) -> Tensor:
        """Returns float64 [R, W], from a value [lists, longest] for each edge."""
        running = torch.zeros(len(values), values.shape[1] + 1, dtype=torch.float64)
        running[:, 1:] = values.cumsum(1, dtype=torch.float64)
        return running[self.lists, self.stops] - running[self.lists, self.starts]

    def at(self, values: Tensor, places: Tensor) -> Tensor:
        """Returns the values at some `places` [R, any] of each row's list, or NaN if the row has no edges."""
        found = values[self.lists, places.clamp(0, values.shape[1] - 1)]
        return found.double().where(self.stops > 0, torch.nan)


def _find_windows(history: History, adjacency: Adjacency, delay: float, nodes: Tensor, times: Tensor) -> _Windows:
    distinct, lists = nodes.unique(return_inverse=True)
    stops = adjacency.count_visible(nodes, visible_before(times, delay))
    seconds = converted(to_seconds, times, history.unit)
    starts = []
    for window in history.windows:
        begins = converted(from_seconds, seconds - window, history.unit)
        starts.append(adjacency.count_visible(nodes, begins).minimum(stops))
    starts.append(torch.zeros_like(stops))
    longest = max(int(stops.max()), 1)
    edges = adjacency.indptr[distinct - adjacency.first, None] + torch.arange(longest)
    edges.clamp_(max=max(len(adjacency.indices) - 1, 0))
    return _Windows(edges, lists[:, None], torch.stack(starts, 1), stops[:, None])


def _summarize(history: History, edges: EdgeHistory, adjacency: Adjacency, windows: _Windows, times: Tensor) -> Tensor:
    """Returns float64 [R, columns] of one edge type, in the order of `history_names`."""
    counts = (windows.stops - windows.starts).double()
    edge_seconds = converted(to_seconds, _gather(adjacency, TIME, windows.edges), history.unit)
    seconds = converted(to_seconds, times, history.unit)[:, None]
    last = windows.stops - 1
    columns = [
        counts,
        _distinct_days(edge_seconds, windows, history.unit).where(counts > 0, 0),
        seconds - windows.at(edge_seconds, torch.zeros_like(last)),
        seconds - windows.at(edge_seconds, last),
    ]
    for amount in edges.amounts:
        values = _amounts(adjacency, amount, windows.edges)
        is_present = values.isfinite()
        sums = windows.sums(values.where(is_present, 0))
        num_present = windows.sums(is_present)
        means = (sums / num_present).where(num_present > 0, torch.nan)
        columns += [sums, means, _last_values(values, is_present, edge_seconds, windows)]
    for value in edges.common_values:
        columns.append(windows.sums(_has_value(adjacency, value, windows.edges)) / counts)
    return torch.cat(columns, 1)


def _distinct_days(edge_seconds: Tensor, windows: _Windows, unit: str | None) -> Tensor:
    """Counts the days in UTC that have an edge, or without a unit the distinct times. A window must have some."""
    days = (edge_seconds / DAY).floor() if unit else edge_seconds
    begins_day = _begins_run(days)
    # A window's first edge begins one of its days, even if an edge before the window is of the same day.
    return windows.sums(begins_day) + 1 - windows.at(begins_day, windows.starts)


def _last_values(values: Tensor, is_present: Tensor, edge_seconds: Tensor, windows: _Windows) -> Tensor:
    """Returns [R, 1]: the mean over the edges of the latest time, since the order within one time means nothing."""
    places = torch.arange(values.shape[1]).expand_as(values)
    first_of_its_time = places.where(_begins_run(edge_seconds), 0).cummax(1).values
    latest = windows._replace(starts=first_of_its_time[windows.lists, (windows.stops - 1).clamp(min=0)])
    num_present = latest.sums(is_present)
    return (latest.sums(values.where(is_present, 0)) / num_present).where(num_present > 0, torch.nan)


def _begins_run(values: Tensor) -> Tensor:
    """Returns which values of [lists, longest] differ from the one before them."""
    begins = torch.ones_like(values, dtype=torch.bool)
    begins[:, 1:] = values[:, 1:] != values[:, :-1]
    return begins


def _amounts(adjacency: Adjacency, amount: Amount, edges: Tensor) -> Tensor:
    values = torch.ones(edges.shape, dtype=torch.float64)
    for factor in amount.factors:
        values *= _gather(adjacency, FEATURES, edges, factor)
    if amount.is_sign:
        return (values < 0).double().where(values.isfinite(), torch.nan)
    return values


def _has_value(adjacency: Adjacency, value: CommonValue, edges: Tensor) -> Tensor:
    has_value = torch.zeros(edges.shape, dtype=torch.bool)
    for slot in value.slots:
        has_value |= _gather(adjacency, CATEGORIES, edges, slot) == value.hash
    return has_value


def _gather(adjacency: Adjacency, attribute: str, edges: Tensor, column: int | None = None) -> Tensor:
    """Returns an attribute, or one of its columns, at some positions. Without any edges it is NaN."""
    if not len(adjacency.indices):
        return torch.full(edges.shape, torch.nan, dtype=torch.float64)
    values = adjacency.edata[attribute]
    return values[edges] if column is None else values[edges, column]
