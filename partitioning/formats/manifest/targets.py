"""The manifest of the targets that a question gave, and the question itself, which a model keeps too."""

from dataclasses import dataclass
from typing import Literal

from partitioning.formats.manifest.base import Manifest


@dataclass(frozen=True, kw_only=True)
class Question:
    """One entry of a schema's `questions`, as the user wrote it."""

    name: str
    entity: str
    events: str
    label: str
    horizon: str
    active: str | None = None
    every: str | None = None
    val_from: str | None = None
    test_from: str | None = None
    until: str | None = None


@dataclass(frozen=True, kw_only=True)
class TargetsManifest(Manifest, reads="targets"):
    """Describes a table of `id`, `time`, `label` and `split`."""

    kind = "targets"

    question: Question
    task: Literal["classification", "regression"]
    horizon: float  # the shortest window: in seconds, or in the times' own numbers if those have no unit
    label_products: list[list[str]]  # the features of the events that the label multiplies
    split: dict[str, int]  # the rows of each
