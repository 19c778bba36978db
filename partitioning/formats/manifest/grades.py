"""What a night's manifest records of how earlier nights turned out."""

from dataclasses import dataclass
from typing import Literal

from partitioning.formats.layout import AWAITING
from partitioning.formats.manifest.model import Scores
from partitioning.formats.manifest.targets import Question


@dataclass(frozen=True, kw_only=True)
class Published:
    """One night's predictions or recommendations, and what their model had promised."""

    date: str
    model: str  # its fingerprint
    kind: Literal["two classes", "classes", "numbers", "recommendations"]
    metric: str  # the one that is followed over the nights
    promised: float | None  # that metric at training: on the test, or else on validation
    adds_up: bool = False  # the scores are means or probabilities, whose total should be the actual one


@dataclass(frozen=True, kw_only=True)
class Awaiting:
    """Something published whose outcome is not known yet. Each night hands a sample of it on to the next."""

    published: Published
    at: float  # the time that it was made as of
    due: float  # the earliest time at which its outcome can be known
    question: Question | None = None  # this and the next are for predictions
    positive_class: str | bool | None = None
    relation: str | None = None  # this and the next two are for recommendations
    include_linked: bool = False
    k: int = 0

    @property
    def file(self) -> str:
        return f"{AWAITING}/{self.published.date}-{'recommendations' if self.relation else 'scores'}.parquet"


@dataclass(frozen=True, kw_only=True)
class Grade:
    """How something published compares with what then happened."""

    published: Published
    graded_on: str  # the date of the night that found out
    rows: int  # entities, or sources with any edge in the period
    scores: Scores
    error: float  # the standard error of the followed metric

    @property
    def score(self) -> float | None:
        return self.scores.get(self.published.metric)
