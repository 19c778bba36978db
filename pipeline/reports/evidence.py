"""What a model's report shows beyond the manifest. The first worker hands it to the driver. It is not stored."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pipeline.reports.projection import Projection


class Rows(NamedTuple):
    """How many rows a split or a period has, and with times the first and the last of those, in words."""

    number: int
    first: str | None = None
    last: str | None = None


class Period(NamedTuple):
    """The model's score on the rows of one stretch of time."""

    split: str
    rows: Rows
    score: float | None
    totals: tuple[float, float] | None = None  # predicted and actual: of the numbers, or of the positive class


class TopRow(NamedTuple):
    """A held-out row with one of the highest scores."""

    ids: list[Any]  # of its node, or of both ends of its edge
    time: str | None
    score: float
    label: Any
    reasons: list[tuple[str, str | None]]  # columns, each with the row's own value if it has one


class ExampleList(NamedTuple):
    """One source's latest items, and what it would have been recommended, each with whether it then had that."""

    source: str
    history: list[str]
    recommended: list[tuple[str, bool]]


class Jackknife(NamedTuple):
    """Some rows in groups, which keep the rows of one node together, and the model's score without each group."""

    groups: np.ndarray
    score: float | None
    scores_without: list[float | None]


class Comparison(NamedTuple):
    """The model beside a baseline on the same rows, with a 95% interval of `ours - theirs`."""

    metric: str
    baseline: str
    ours: float
    theirs: float
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class Evidence:
    """Most of it is of the last held-out split: the test, or else validation."""

    projection: Projection | None = None
    metric: str | None = None  # the one that the report leads with
    splits: dict[str, Rows] = field(default_factory=dict)
    periods: list[Period] = field(default_factory=list)
    labels: np.ndarray | None = None  # this and the next two are of a sample of the rows
    predictions: np.ndarray | None = None  # a number, the positive class's score, or the predicted class
    confidences: np.ndarray | None = None  # with one class of more than two, the predicted one's probability
    jackknife: Jackknife | None = None
    comparison: Comparison | None = None
    top_rows: list[TopRow] = field(default_factory=list)
    lists: list[ExampleList] = field(default_factory=list)
