"""A `Task` is all that training knows of what is being learnt: examples, a split, an objective and a head.

To add one, write a function that returns a `Task` in a file of its own, and name it in `TASKS` in
`pipeline/config/registry.py`. `--objective` then takes that name. Every worker calls the function, with
`(worker, settings, examples)` if it learns from labels, and otherwise with `(worker, settings)`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from partitioning.formats.manifest import TargetSplit
from partitioning.formats.types import NodeType
from partitioning.io import log
from pipeline.heads.head import Head
from pipeline.stores import Seeds, View
from pipeline.stores.seeds import PairSeeds
from pipeline.tasks.evaluator import Evaluator
from pipeline.tasks.labels import Labels
from pipeline.tasks.objective import Objective


class Evaluation(NamedTuple):
    """Some held-out examples, and what the model may see of the graph when it is scored on them."""

    split: str  # "val" or "test"
    evaluator: Evaluator
    view: View


class HeldOut(NamedTuple):
    """The held-out edges of one split, of the sources that are scored. A pair is `source << 32 | destination`."""

    view: View  # what is known when they are recommended
    pairs: Tensor  # sorted, of the destinations that this worker owns. With times, some may repeat earlier pairs.
    earlier_pairs: Tensor  # likewise, of the same sources in the earlier splits


@dataclass(frozen=True, kw_only=True)
class Split:
    """What training may see, and how the rest is scored.

    Attributes:
        training_view: The graph without the nodes and edges that training must not see.
        evaluation_view: The graph on which the finished model is looked at, as for the report's plot.
        validation: Scores each epoch, for early stopping. Without it the last epoch is kept.
        final: Score the finished model. The scores of several that have the same split are merged.
        held_out: In link prediction, the pairs of "val" and "test" that recommendations are scored on.
        target_split: When each split lay, if the examples are the rows of a targets table.
    """

    training_view: View = field(default_factory=View)
    evaluation_view: View = field(default_factory=View)
    validation: Evaluation | None = None
    final: Sequence[Evaluation] = ()
    held_out: dict[str, HeldOut] = field(default_factory=dict)
    target_split: TargetSplit | None = None


@dataclass(frozen=True, kw_only=True)
class Task:
    """One worker's part of a thing to learn.

    Attributes:
        seeds: The training examples that this worker owns, sorted by node and on the host.
        split: What training may see, and how the rest is scored.
        objective: Turns a batch of seeds into nodes to embed, and their embeddings into a loss.
        head: Becomes the model's head.
        metric: The validation score that picks the best epoch. --metric takes its place, if that is given.
        labels: The labels of all splits, if it learns from any. Baselines and explanations start from them.
        relation: The relation whose two ends it trains to be compared, if any.
        labelled_relation: The relation whose pairs its seeds are, if its labels are of pairs.
    """

    seeds: Seeds
    split: Split
    objective: Objective[Any, Any]
    head: Head
    metric: str
    labels: Labels | None = None
    relation: str | None = None
    labelled_relation: str | None = None

    @property
    def types_with_history(self) -> tuple[NodeType, ...]:
        """The node types whose seeds come with their history, if they have times. A step's random draws cannot."""
        if isinstance(self.seeds, PairSeeds):
            return self.seeds.node_type, self.seeds.dst_type
        return (self.seeds.node_type,) if self.labels is not None else ()


def warn_of_no_validation(reason: str = "There are too few edges to hold any out") -> None:
    log.warning("%s, so the last epoch's weights are kept. See --epochs.", reason)
