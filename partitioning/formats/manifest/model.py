"""The manifest of a trained model."""

from dataclasses import dataclass, field
from typing import Any, Literal

from partitioning.formats.encoding import Encoding
from partitioning.formats.manifest.graph import TableSchema
from partitioning.formats.manifest.targets import Question
from partitioning.formats.types import NODE_TYPE, NodeType

Scores = dict[str, float | None]
"""Metrics by name. One that the labels leave undefined is None."""


@dataclass(frozen=True)
class LabelLink:
    """A regression head's output y stands for the label `positive * exp(slope * y) - negative * exp(-slope * y)`."""

    positive: float  # 0 if no training label is above 0
    negative: float  # 0 if none is below
    slope: float


@dataclass(frozen=True)
class LabelScale:
    """The training labels' median and spread. Without a `link`, a head's output y stands for `center + scale * y`."""

    center: float
    scale: float
    link: LabelLink | None = None


@dataclass(frozen=True)
class TargetSplit:
    """The periods of a targets table's splits, by which a backtest marks the rows that a model has learnt from."""

    train_until: float  # the training labels tell of the times before this
    val_until: float  # and those of training and validation together, before this
    last_time: float  # of any labelled row
    horizon: float | None = None  # in seconds, or in the times' own numbers if those have no unit
    by_id: Literal["all", "held out"] | None = None  # the splits that share one period, in which the ids decide
    by_id_period: list[float] | None = None  # its first and last time


@dataclass(frozen=True)
class Epoch:
    """One finished epoch: its mean training loss, the time of its steps, and its validation scores."""

    loss: float
    seconds: float
    val: Scores | None

    def as_metrics(self, number: int) -> dict[str, float]:
        """Returns it flat, as dashboards take it."""
        scores = {f"val_{name}": value for name, value in (self.val or {}).items() if value is not None}
        return {"epoch": number, "loss": self.loss, "seconds": self.seconds, **scores}


@dataclass(frozen=True)
class Curve:
    """For two classes, what each of some thresholds flags in one split. They decrease, and the last flags every row."""

    thresholds: list[float]
    flagged: list[int]  # the examples whose score is at least that
    positives: list[int]  # among those
    score_sums: list[float]  # of those


@dataclass(frozen=True, kw_only=True)
class Ranking:
    """How a model of links ranks a source's candidates. `pipeline.search.ranker` names the rules."""

    rule: str  # the best on validation
    rule_for_new: str  # the same, where pairs that are linked already are left out
    popular_rule: str  # for a source with no edges
    new_spacing: int = 0  # one place in so many may go to a destination without edges; 0 leaves those to the rule
    repeat_share: float  # of the edges before the test, those that repeat an earlier pair
    span: float  # of the training edges' times, by which their ages are measured
    period: float = 0.0  # with times, the length of the last held-out period, in seconds if they have a unit
    val: dict[str, Scores] = field(default_factory=dict)  # of each rule; the pair head's are cross-validated


@dataclass(frozen=True, kw_only=True)
class ModelManifest(TableSchema, reads="model"):
    """Describes a trained model: its architecture, its inputs and classes, and how its training went."""

    kind = "model"

    fingerprint: str
    settings: dict[str, Any]  # the fields of `pipeline.config.settings.TrainSettings`
    layer_source: str | None = None  # a digest of the file that defines --layer
    layer_imports: dict[str, str] = field(default_factory=dict)  # and of each module of the user's that it imports
    layer_outputs: list[list[float]] = field(default_factory=list)  # the signatures of its trained layers
    encodings: dict[NodeType, Encoding]
    edge_encodings: dict[str, Encoding]  # of each relation whose edges have times or features
    encoding: Encoding  # that of the target type, again
    target_type: NodeType = NODE_TYPE  # whose nodes were the seeds, and which the head is for
    relation: str | None = None  # whose edges were predicted or walked along
    ranking: Ranking | None = None  # of --objective link
    labelled_relation: str | None = None  # if the head is for its pairs, of which the sources are the target type
    id_files: dict[NodeType, dict[str, list[int]]] = field(default_factory=dict)  # each with its range of id hashes
    classes: list[Any] | None = None
    multilabel: bool = False
    positive_class: Any = None
    class_weights: list[float] | None = None  # of --class-weight: they tilt the predictions, and not the probabilities
    threshold: float | None = None  # the score from which the positive class is predicted, unless that is 0.5
    threshold_target: dict[str, Any] = field(default_factory=dict)  # the setting of `ThresholdSettings` that chose it
    curves: dict[str, Curve] = field(default_factory=dict)  # of val and test
    importance: dict[str, dict[str, float]] = field(default_factory=dict)  # of the top features, own and neighbours'
    references: dict[str, list[float]] = field(default_factory=dict)  # the typical inputs, from which `explain` starts
    label_scale: LabelScale | None = None  # set for regression
    trained_until: float | None = None  # training saw no edge from this time on
    target_split: TargetSplit | None = None  # if it learnt from a targets table
    question: Question | None = None  # that those targets answer
    future_dates: bool = False  # a date feature after the time asked about is an input, and does not count as missing
    objective: str
    head: str  # a name in `pipeline.config.registry.HEADS`
    metric: str
    device: str
    workers: int
    store: str
    baselines: dict[str, Scores]
    # The "train" and "test" rows that each baseline had, and for "importance" the predictions that were explained.
    report_rows: dict[str, dict[str, int]] = field(default_factory=dict)
    stopped_at_minutes: float | None = None  # the --minutes that ended training early, if they did
    stage_seconds: dict[str, float]
    batch_size: int | None = None  # this and the next two are not in version 1
    learning_rate: float | None = None
    warmup_steps: int | None = None
    decay_steps: int = 0  # after which a cosine schedule's rate is zero
    averages_weights: bool = False  # the weights are a running average over the steps
    sampler: str
    cuda_graph: bool = False
    products: str | None = None  # how a CPU multiplied: torch, onednn or bfloat16
    steps_per_epoch: int
    best_epoch: int
    epochs: list[Epoch]
    val: Scores | None
    test: Scores | None
    spread: float
    graph: str  # the fingerprint of the training graph
    init_from: str | None
    restarts: int = 0
    trials: list[dict[str, Any]] = field(default_factory=list)  # of `tune` or --preset strong, the best first

    @property
    def layer(self) -> str | None:
        """The MODULE:CLASS of --layer, or None for a built-in aggregator."""
        return self.settings.get("layer")

    @property
    def predicts(self) -> bool:
        """Whether it has learnt from labels."""
        return bool(self.classes or self.label_scale)

    @property
    def shared_space(self) -> tuple[NodeType, ...]:
        """The node types whose embeddings were trained to be compared with each other."""
        return self.relations[self.relation].ends if self.relation else ()

    def _how_to_mend(self) -> str:
        return "Restore it, or train again with --overwrite."
