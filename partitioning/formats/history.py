"""What a model's manifest keeps of a node type's history: which sums over its earlier edges the model reads."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Amount:
    """One numeric feature of an edge, or the product of several."""

    name: str
    factors: list[int]  # places among the relation's numeric values
    is_sign: bool = False  # in place of the value, it is 1 where that is negative and 0 elsewhere


@dataclass(frozen=True)
class CommonValue:
    """One value of a categorical feature of an edge."""

    name: str  # of the column, since edges keep only the hashes of their values
    slots: list[int]  # that the column has among the relation's hashes
    hash: int


@dataclass(frozen=True)
class EdgeHistory:
    """What is summed over the timed edges of one type."""

    name: str  # for explanations
    edge_type: list[str]
    amounts: list[Amount] = field(default_factory=list)
    common_values: list[CommonValue] = field(default_factory=list)


@dataclass(frozen=True)
class History:
    """The sums of some edge types, each over some windows and over all time.

    Attributes:
        windows: How far each looks back, in seconds, or without a `unit` in the times' own numbers.
        unit: What the times stand for, as in `Timeline.unit`.
    """

    windows: list[float]
    unit: str | None
    edges: list[EdgeHistory]
