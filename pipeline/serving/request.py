"""Reads what a caller sends: ids, rows to lay over the graph, and a time. Every refusal names its field."""

import datetime
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from partitioning.construct.overlay import Overlay
from partitioning.formats.times import Timeline, just_after, visible_before
from partitioning.formats.types import NodeType
from partitioning.io import InputError

_CLOCK_SKEW = 60  # the seconds by which a caller's clock may be ahead of ours


@dataclass(frozen=True)
class Request:
    """One question to a `ServedGraph`.

    Attributes:
        ids: The nodes that are asked about, or pairs of ids. By default they are those of the rows in `nodes`.
        node_type: Their type. By default it is `ServedGraph.default_type`.
        nodes: Rows in the user's own columns, by node type.
        edges: The same, by relation.
        at: The time at which the caller asks. By default it is now.
    """

    ids: list[Any] | None = None
    node_type: NodeType | None = None
    nodes: Mapping[str, pa.Table] = field(default_factory=dict)
    edges: Mapping[str, pa.Table] = field(default_factory=dict)
    at: Any = None

    @property
    def is_of_pairs(self) -> bool:
        return any(isinstance(item, list | tuple) for item in self.ids or ())

    def ends(self) -> tuple[pa.Array, pa.Array]:
        """Returns the sources and the destinations of a request about pairs."""
        assert self.ids is not None
        for pair in self.ids:
            if not isinstance(pair, list | tuple) or len(pair) != 2:
                raise InputError(f"`ids` has {pair!r} among pairs. Write each pair as [source, destination].")
        return id_array(pair[0] for pair in self.ids), id_array(pair[1] for pair in self.ids)


def id_array(ids: Iterable[Any]) -> pa.Array:
    """Returns ids as integers, or if any is none as text. As in a table, 17850.0 is the integer 17850."""
    values: list[int | str] = []
    for value in ids:
        is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
        is_whole_float = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        if isinstance(value, str):
            values.append(value)
        elif is_integer or is_whole_float:
            values.append(int(value))
        else:
            raise InputError(f"`ids` has {value!r}. An id is an integer or a string.")
    if all(isinstance(value, int) and -(2**63) <= value < 2**63 for value in values):
        return pa.array(values, pa.int64())
    return pa.array([str(value) for value in values], pa.string())


def refuse_unknown(ids: pa.Array, nodes: np.ndarray, node_type: NodeType) -> None:
    if (nodes < 0).any():
        unknown = ids[int(nodes.argmin())].as_py()
        raise InputError(
            f"`ids` has {unknown!r}, which the graph's type '{node_type}' lacks. Check its spelling, or if it is new, "
            "give its row in `nodes`."
        )


def time_of_request(timeline: Timeline, graph: Overlay, otherwise: float) -> float:
    """Returns the time of a request without `at`. Refuses rows that would not count yet.

    Args:
        timeline: The graph's.
        graph: Has the request's rows.
        otherwise: The time to take if the graph's times are plain numbers, of which no clock tells.
    """
    time = otherwise
    latest_allowed = otherwise
    if timeline.unit:
        now = datetime.datetime.now(datetime.UTC)
        if timeline.kind in ("local", "date"):
            now = now.astimezone().replace(tzinfo=None)
        time = timeline.parse(now.isoformat(), "`at`", "the graph")
        latest_allowed = timeline.shifted(time, _CLOCK_SKEW)
    for row_time, delay in graph.last_own_times():
        if row_time < visible_before(time, delay):
            continue
        if delay or row_time > latest_allowed:
            why = " Rows that are dated by the day count from the next day on." if delay else ""
            raise InputError(
                f"A row of `nodes` or `edges` has the time {timeline.show(row_time)}, so it would not count at "
                f"{timeline.show(time)}.{why} Check its time, or give a later `at`."
            )
        time = just_after(row_time)
    return time
