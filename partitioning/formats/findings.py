"""What a night's manifest records of its measurements and checks."""

from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict


@dataclass(frozen=True)
class Alignment:
    """How well a new model's vectors match the last night's, before and after they were rotated."""

    common_nodes: int
    cosine_before: float
    cosine_after: float


@dataclass(frozen=True)
class Finding:
    """The value of one check, and what is wrong if that is beyond its limit."""

    value: float = 0.0
    problem: str = ""


@dataclass(frozen=True)
class ColumnChanges:
    """How the feature columns of one node type have changed, in nodes that have the same id."""

    since: str | None  # the date of the night that they were compared with, or None for training
    by_column: dict[str, Finding] = field(default_factory=dict)  # of those that have changed


@dataclass(frozen=True)
class NewRows:
    """What a night has found in the rows that a relation with times has gained since the night before."""

    newest: float | None  # the time of the last row before the night's own
    missing_days: Finding | None = None
    count: Finding | None = None
    features: Finding | None = None
    last_days: dict[str, list[float]] | None = None  # a summary of each, by which the next night sees it rewritten


@dataclass(frozen=True, kw_only=True)
class Measurements:
    """What was found when a night's files were read back and compared with the night before."""

    not_once: int  # nodes that are missing or repeated
    not_finite: int
    spread: float
    drift: float | None  # the mean cosine distance from the night before
    histogram: list[int] | None  # of those distances
    farthest: list[Any]  # [id, distance] of the nodes that moved most
    changes: dict[str, int] | None  # the counts of the change feed; a backfill has none
    predictions: list[int] | None = None  # a histogram of the scores or numbers, or the count of each class
    flagged: int | None = None  # of two classes, the nodes that are predicted positive
    predicted_pairs: int | None = None  # with a model of pairs: how many edge rows those two are of
    columns: ColumnChanges | None = None
    added_rows: Finding | None = None  # how the nodes that are new tonight differ from what is usual
    table: str | None = None  # a fingerprint of the node table, if it has features
    trained_nodes: int | None = None  # of the training graph; for a night with none before it


@dataclass(frozen=True)
class FeatureShift:
    """The feature that differs most from the training graph's: by how much, and in what."""

    value: float = 0.0
    column: str | None = None
    aspect: str | None = None


@dataclass(frozen=True)
class EdgeFindings:
    """What a night has found in a sample of one relation's edges."""

    likeness: float | None  # the mean cosine between the centred features of an edge's two ends
    likeness_error: float  # the standard error of that
    turnover: float | None = None  # the share of the edges that are not the night before's, apart from growth
    degree_change: float | None = None  # the share of the edges that would have to move to give the degrees of before
    feature_shift: FeatureShift | None = None
    edges: int | None = None  # those before the night's time
    trained_edges: int | None = None  # the same of the training graph; for a night with none before it
    goes_on: bool = False  # the tables have later days than the night's, so one export may serve several nights
    new_rows: NewRows | None = None
    added_rows: Finding | None = None  # in place of that, where the edges have features and no times


class Check(TypedDict):
    """The outcome of one of a night's checks."""

    value: float
    limit: float
    passed: bool
    problem: NotRequired[str]


@dataclass(frozen=True, kw_only=True)
class TypeFindings:
    """What a night has found of one node type."""

    shards: int
    alignment: Alignment | None
    measured: Measurements
    feature_shift: FeatureShift
