"""What a model's manifest keeps of the column encoders of one node type or relation."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from partitioning.formats.history import History

DEGREE_BUCKETS = 16
AGE_CODES = 8  # the inputs that one age becomes
# The kinds of column whose state has a field of its own.
_FIELD_OF_KIND = {
    "numbers": "log",
    "categories": "vocabularies",
    "degrees": "degrees",
    "quantiles": "quantiles",
    "ages": "ages",
    "ids": "id_dim",
    "history": "history",
}


@dataclass(frozen=True)
class Encoding:
    """The state of each kind of column in `pipeline.config.registry.ENCODERS`."""

    degrees: bool = False
    log: bool = False  # the numbers become sign(x) log(1 + |x|)
    vocabularies: dict[str, list[str]] = field(default_factory=dict)  # the known values of each categorical column
    quantiles: list[list[float]] = field(default_factory=list)  # of each numeric column: a code between each two
    ages: int = 0  # date columns, each of which becomes `AGE_CODES` inputs
    id_dim: int = 0  # the width of the learned id vector
    history: History | None = None  # the sums over a node's earlier edges, which only the last layer reads
    other_kinds: dict[str, Any] = field(default_factory=dict)  # the states of those without a field, by name
    other_width: int = 0  # the inputs that they add to a table of features

    @classmethod
    def from_states(cls, states: Mapping[str, Any]) -> Self:
        """Takes the state of each kind of column by its name. None leaves a kind out."""
        fields = {}
        other_kinds = {}
        for kind, state in states.items():
            if state is None:
                continue
            if kind in _FIELD_OF_KIND:
                fields[_FIELD_OF_KIND[kind]] = state
            else:
                other_kinds[kind] = state
        return cls(**fields, other_kinds=other_kinds)

    def states(self) -> dict[str, Any]:
        states = {kind: getattr(self, name) for kind, name in _FIELD_OF_KIND.items()} | self.other_kinds
        return {kind: state for kind, state in states.items() if state is not None}

    def width(self, num_features: int) -> int:
        """Returns the width of the table of features, for nodes that have `num_features` numbers.

        Ages and id vectors do not count, since no table can hold them: they change with the time and with training.
        """
        width = num_features + self.other_width
        width += sum(len(words) for words in self.vocabularies.values())
        width += sum(len(knots[1:]) for knots in self.quantiles)
        if self.degrees:
            width += 1 + DEGREE_BUCKETS
        return width
