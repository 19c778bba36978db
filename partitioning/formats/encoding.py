"""What a model records of how a node's columns become its inputs."""

from dataclasses import dataclass, field

DEGREE_BUCKETS = 16
AGE_CODES = 8  # the inputs that one age becomes


@dataclass(frozen=True)
class Encoding:
    """Which inputs a model makes of a node's columns: its numbers, categories one-hot, degree and quantile codes."""

    degrees: bool = False
    log: bool = False  # the numbers become sign(x) log(1 + |x|)
    vocabularies: dict[str, list[str]] = field(default_factory=dict)  # the known values of each categorical column
    quantiles: list[list[float]] = field(default_factory=list)  # of each numeric column: a code between each two
    # These follow those inputs. They are not among their `width`, since no table of features can hold them.
    ages: int = 0  # timestamp columns, each of which becomes `AGE_CODES` inputs
    id_dim: int = 0  # the width of the learned id vector

    def width(self, num_features: int) -> int:
        """Returns the number of inputs for nodes that have `num_features` numeric features."""
        words, codes = sum(map(len, self.vocabularies.values())), sum(len(knots[1:]) for knots in self.quantiles)
        return num_features + words + (1 + DEGREE_BUCKETS) * self.degrees + codes
