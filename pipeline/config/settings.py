"""The settings of the model, its training and its workers. This module imports no torch, so that `--help` is quick."""

import math
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from partitioning.formats.types import REVERSE
from partitioning.io import InputError, Location, Settings, TargetSettings, is_local, setting
from pipeline.config.registry import AGGREGATORS, LABEL_HEADS, METRICS, STORES, TASKS

MAX_FANOUT = 100_000
MAX_LAYERS = 100
_COSINE_EPOCHS = 10  # a cosine schedule has at least so many epochs and steps, unless --epochs says otherwise
_COSINE_STEPS = 300


class LayerSettings(Settings):
    """--layer alone, which every command that loads a model takes."""

    layer: str | None = setting(
        "A DGL layer, or your own, in place of an aggregator. Name it again to load a model made with it.",
        default=None,
        metavar="MODULE:CLASS",
    )

    def __post_init__(self) -> None:
        if isinstance(self.layer, type):
            name = f"{self.layer.__module__}:{self.layer.__qualname__}"
            raise InputError(f"Workers import a layer themselves. So give not the class but its name, {name!r}.")
        super().__post_init__()
        if self.layer is not None and not re.fullmatch(r"\w[\w.]*:\w[\w.]*", self.layer):
            raise InputError(f"--layer must be a module and a class, such as dgl.nn:SAGEConv, not {self.layer!r}.")


class PrecisionSettings(Settings):
    """--precision alone, which both training and embedding take."""

    precision: Literal["auto", "float32"] = setting(
        "auto takes 16 bits where those are faster and lose little.", default="auto"
    )


class BatchSettings(Settings):
    """What decides the size of a step, which `plan` takes too."""

    batch_size: int = setting("Seeds a step, over all workers together.", default=512, low=1)
    batch_size_per_worker: int | None = setting(
        "Seeds a step on each worker, so that more workers take fewer steps, at a higher rate.", default=None, low=1
    )
    fanouts: str | tuple[int, ...] | list[int] = setting(
        "Neighbours sampled, one number a layer, input first.", default=(25, 10), low=1, high=MAX_FANOUT, metavar="N,N"
    )
    dim: int = setting("Width of the layers and the embeddings.", default=256, low=1, high=16_384)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.fanouts:
            raise InputError("--fanouts needs one number for each layer, such as 25,10.")
        if len(self.fanouts) > MAX_LAYERS:
            raise InputError(
                f"--fanouts has {len(self.fanouts):,} numbers, and so asks for as many layers. Give at most "
                f"{MAX_LAYERS}: one number for each layer, such as 25,10."
            )
        if self.batch_size_per_worker and self.batch_size != BatchSettings.batch_size:
            raise InputError("Give --batch-size or --batch-size-per-worker, and not both.")

    @property
    def layer_fanouts(self) -> tuple[int, ...]:
        return tuple(map(int, self.fanouts))


class RelationSettings(Settings):
    """--relation alone, which both training and recommending take."""

    relation: str | None = setting(
        "The relation whose edges, or whose pairs' labels, are predicted. "
        "[default: the only one, or the only one with labels or a split]",
        default=None,
        metavar="NAME",
    )


class TrainSettings(BatchSettings, RelationSettings, TargetSettings, PrecisionSettings, LayerSettings):
    """Everything that decides the weights. A model keeps these, and a resumed run must have the same."""

    # `partition` knows only how labels are read. Training takes any head that learns from them.
    task: str | None = setting(  # type: ignore[assignment]
        "Whether labels are classes or numbers to predict. [default: regression if they have fractions]",
        default=None,
        choices=LABEL_HEADS,
    )
    preset: Literal["paper", "strong"] = setting(
        "strong races a few recipes on validation and keeps the best, in up to four times as long. Flags beside it "
        "stay fixed.",
        default="paper",
    )
    epochs: int | None = setting(
        "Run exactly this many. [default: until validation stops improving]", default=None, low=1
    )
    patience: int = setting(
        "Stop after this many epochs, and 100 steps, with no better validation score.", default=5, low=1
    )
    max_steps: int | None = setting(
        "End each epoch after this many steps. [default: all seeds once]", default=None, low=1
    )
    aggregator: str = setting("How a node combines its neighbours.", default="mean", choices=AGGREGATORS)
    architecture: Literal["paper", "residual"] = setting(
        "After each layer comes ReLU and L2 normalisation, or a residual block with LayerNorm.", default="paper"
    )
    relation_fanouts: str | dict[str, Any] | None = setting(
        "Other --fanouts for some relations, or one direction: '{bought: [10, 5], rev_bought: [25, 10]}'.",
        default=None,
        metavar="YAML",
    )
    neighbours: Literal["recent", "uniform"] = setting(
        "Which of a node's earlier edges are sampled, where edges have times.", default="recent"
    )
    layer_options: str | dict[str, Any] | None = setting(
        "Keyword arguments of --layer, such as '{aggregator_type: mean}'.", default=None, metavar="YAML"
    )
    lstm_dim: int = setting(
        "Hidden size of the lstm aggregator; 0 is its input's width.", default=128, low=0, high=16_384
    )
    objective: str | None = setting(
        "Learn from labels, random walks, both, or link prediction, which has defaults of its own. "
        "[default: supervised if labelled, else link if typed or timed, else unsupervised]",
        default=None,
        choices=TASKS,
    )
    walk_loss: Literal["softmax", "paper"] = setting(
        "Tell a walk's end from the batch's other ends, or from sampled negatives.", default="softmax"
    )
    walk_length: int = setting("A random walk takes up to this many steps.", default=5, low=1, high=100)
    temperature: float = setting("Of the softmax loss.", default=0.5, low=0.01, high=100)
    negatives: int = setting(
        "Nodes drawn for the paper's loss, or for each timed link.", default=20, low=1, high=100_000
    )
    inductive: bool = setting("Hide the validation and test nodes from training.", default=False)
    degree_features: bool = setting("Add each node's degree to its features.", default=False)
    quantile_codes: int = setting(
        "Add so many codes for each numeric column, between its quantiles, if there are at most 128 columns.",
        default=0,
        low=0,
        high=64,
    )
    label_inputs: bool = setting("Let a node see its neighbours' training labels, and never its own.", default=False)
    history: bool = setting(
        "Give a timed target the exact counts, sums and means of its earlier edges, over several windows.", default=True
    )
    id_embeddings: Literal["auto", "on", "off"] = setting(
        "Learn a vector for each id. auto does in a typed graph: to predict links, and for types without features.",
        default="auto",
    )
    id_dim: int | None = setting("The width of those vectors. [default: --dim]", default=None, low=1, high=16_384)
    id_dropout: float = setting(
        "Share of nodes that lack their own in a step, as a new node will.", default=0.5, low=0, high=1
    )
    id_learning_rate: float = setting(
        "Their rate, for row-wise Adagrad. Pretrained ones get 3% of it.", default=0.03, low=0, high=1e30
    )
    feature_transform: Literal["none", "log"] = setting(
        "log takes sign(x) log(1 + |x|) before scaling, for amounts and counts.", default="none"
    )
    learning_rate: float | None = setting(
        "Adam's rate. [default: 0.01; 0.001 if unsupervised]", default=None, low=0, high=1e30
    )
    warmup_steps: int | None = setting(
        "Raise the rate evenly over this many steps. [default: 0, unless the rate is scaled]", default=None, low=0
    )
    schedule: Literal["constant", "cosine", "averaged"] = setting(
        "cosine lets the rate rise and then fall to zero, over --epochs or else 10 epochs and at least 300 steps. "
        "averaged keeps the rate, and takes a running average of the weights.",
        default="constant",
    )
    dropout: float = setting("Share of hidden values dropped in training.", default=0.0, low=0, high=0.95)
    input_dropout: float = setting("Share of a node's inputs dropped in training.", default=0.0, low=0, high=0.95)
    weight_decay: float = setting("Decoupled weight decay, as in AdamW.", default=0.0, low=0, high=1e30)
    metric: str | None = setting(
        "What picks the best epoch. [default: micro_f1; average_precision for two classes; mrr if unsupervised; "
        "recall_at_20 for link, and average_precision with times; rmse for regression, where mae "
        "predicts the median in place of the mean; loss for targets with a history]",
        default=None,
        choices=METRICS,
    )
    class_weight: Literal["balanced", "none"] | None = setting(
        "Weigh each class by the inverse of its share of the training labels. Scores stay probabilities.", default=None
    )
    positive_class: str | int | None = setting(
        "Which of two classes `score` is the chance of. [default: that of --init-from, or the one whose name says "
        "yes, or the rarer]",
        default=None,
        metavar="LABEL",
    )
    sampler: Literal["auto", "dgl", "keyed"] = setting(
        "auto takes DGL's wherever it can sample on the training device.", default="auto"
    )
    seed: int = setting("Seeds the weights, batches and samples.", default=0, low=0, high=2**63 - 1)

    def __post_init__(self) -> None:
        if self.positive_class is not None:  # a label of any type, as a flag would spell it
            object.__setattr__(self, "positive_class", str(self.positive_class))
        if self.class_weight == "none":
            object.__setattr__(self, "class_weight", None)
        super().__post_init__()
        if self.learning_rate == 0:
            raise InputError("--learning-rate must be above 0.")
        if self.layer and self.aggregator != TrainSettings.aggregator:
            raise InputError("--layer takes the place of --aggregator. Give one, and any options in --layer-options.")
        if self.layer_options and not self.layer:
            raise InputError("--layer-options needs --layer.")

    def cosine_epochs(self, steps_per_epoch: int) -> int:
        """Returns the length of a cosine schedule."""
        return self.epochs or max(_COSINE_EPOCHS, math.ceil(_COSINE_STEPS / steps_per_epoch))

    def fanouts_of(self, relation: str) -> tuple[int, ...]:
        """Returns the fanouts of a relation or its reverse, which goes by the relation's unless it has its own."""
        given = self.relation_fanouts if isinstance(self.relation_fanouts, dict) else {}
        try:
            fanouts: Any = given.get(relation, given.get(relation.removeprefix(REVERSE), self.fanouts))
            return BatchSettings(fanouts=fanouts).layer_fanouts
        except InputError as error:
            raise InputError(f"--relation-fanouts, for {relation}: {error}") from None


class ThresholdSettings(Settings):
    """From which score on a node is predicted to be of the positive class, of two."""

    threshold: str | float | None = setting(
        "For two classes, predict the positive one from this score on. auto has the best F1 on validation. "
        "[default: the model's, or 0.5]",
        default=None,
        metavar="P|auto",
    )
    target_precision: float | None = setting(
        "Or take the threshold that finds most, at this precision on validation.", default=None, low=0, high=1
    )
    target_recall: float | None = setting(
        "Or take the highest one that has this recall on validation.", default=None, low=0, high=1
    )

    def __post_init__(self) -> None:
        if isinstance(self.threshold, float):
            object.__setattr__(self, "threshold", str(self.threshold))
        super().__post_init__()
        if sum(value is not None for value in (self.threshold, self.target_precision, self.target_recall)) > 1:
            raise InputError("Give one of --threshold, --target-precision and --target-recall.")
        try:
            fits = 0 <= (self.fixed_threshold or 0) <= 1
        except ValueError:
            fits = False
        if not fits:
            raise InputError(f"--threshold must be a number from 0 to 1, or auto, not {self.threshold!r}.")

    @property
    def fixed_threshold(self) -> float | None:
        """--threshold, if that is a number."""
        return None if self.threshold in (None, "auto") else float(str(self.threshold))


class CacheSettings(Settings):
    """Where a machine keeps decoded graphs, and how many."""

    cache_dir: Location | None = setting(
        "Local folder for decoded graphs and downloads. [default: ~/.cache/sagepipe]", default=None, metavar="DIR"
    )
    cache_gb: float = setting("The cache drops its oldest graphs above this size.", default=50, low=0)

    @property
    def cache_folder(self) -> Path:
        if self.cache_dir:
            if not is_local(str(self.cache_dir)):
                raise InputError(
                    f"--cache-dir {self.cache_dir} is a URL, and the cache must be on a local disk. Give a folder."
                )
            return Path(self.cache_dir).expanduser()
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sagepipe"


class StoreSettings(CacheSettings):
    """What a worker holds of the graph, which `plan` takes too."""

    store: str = setting(
        "In training, each machine holds the whole graph, or each worker its parts. auto replicates if that fits.",
        default="auto",
        choices=["auto", *STORES],
    )
    row_cache_gb: float | None = setting(
        "The most-read features that each worker copies from the others, or a GPU from its host. "
        "[default: a tenth of the rows, within a tenth of the memory]",
        default=None,
        low=0,
        high=10**9,
    )
    memory_gb: float | None = setting(
        "Memory to plan with on each machine. [default: all, or the container's limit]", default=None, low=0, high=10**9
    )


class DeviceSettings(Settings):
    """--device alone, which `partition` takes too, for a --text-model."""

    device: Literal["auto", "cpu", "cuda"] = setting("auto takes GPUs where there are any.", default="auto")


class WorkerSettings(DeviceSettings, StoreSettings):
    """How each worker uses its machine. These may change when a run resumes."""

    placement: Literal["auto", "device", "host"] = setting(
        "Where a GPU's graph lives. auto puts on it what fits, the edges first.", default="auto"
    )

    def on_workers(self) -> "WorkerSettings":
        """Returns just these settings, with a cache folder that means the same in a worker's own working directory."""
        settings = self.subset(WorkerSettings)
        if not self.cache_dir or str(self.cache_dir).startswith("~"):
            return settings
        return replace(settings, cache_dir=os.path.join(os.getcwd(), self.cache_dir))
