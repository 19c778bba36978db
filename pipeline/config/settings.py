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
        "Use this DGL layer, or a layer class of yours, in place of --aggregator. To load a model that was trained "
        "with one, give the flag again.",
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
        "auto uses 16-bit floats where they are faster and lose little accuracy. float32 never uses them.",
        default="auto",
    )


class BatchSettings(Settings):
    """What decides the size of a step, which `plan` takes too."""

    batch_size: int = setting(
        "Training examples (nodes or edges) in each step, over all workers together.", default=512, low=1
    )
    batch_size_per_worker: int | None = setting(
        "Training examples in each step on each worker, in place of --batch-size. With more workers, an epoch then "
        "has fewer steps, and the learning rate is scaled up.",
        default=None,
        low=1,
    )
    fanouts: str | tuple[int, ...] | list[int] = setting(
        "How many neighbours of a node to sample: one number for each layer, the input layer first.",
        default=(25, 10),
        low=1,
        high=MAX_FANOUT,
        metavar="N,N",
    )
    dim: int = setting("Width of the hidden layers, and length of each embedding.", default=256, low=1, high=16_384)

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
        "The relation (edge type) whose edges or edge labels are predicted. [default: the only one, or the only one "
        "with labels or a split]",
        default=None,
        metavar="NAME",
    )


class TrainSettings(BatchSettings, RelationSettings, TargetSettings, PrecisionSettings, LayerSettings):
    """Everything that decides the weights. A model keeps these, and a resumed run must have the same."""

    # `partition` knows only how labels are read. Training takes any head that learns from them.
    task: str | None = setting(  # type: ignore[assignment]
        "Whether the labels are classes, or numbers to predict. [default: regression if some labels are not whole "
        "numbers]",
        default=None,
        choices=LABEL_HEADS,
    )
    preset: Literal["paper", "strong"] = setting(
        "paper trains one model. strong trains a few with different settings and keeps the best on the validation "
        "set, which takes up to four times as long. Flags that you give stay fixed.",
        default="paper",
    )
    epochs: int | None = setting(
        "Train for exactly this many epochs. [default: until the validation score stops improving]", default=None, low=1
    )
    patience: int = setting(
        "Stop early when the validation score has not improved for this many epochs, and for at least 100 steps.",
        default=5,
        low=1,
    )
    max_steps: int | None = setting(
        "End each epoch after this many steps. [default: one pass over the training examples]", default=None, low=1
    )
    aggregator: str = setting("How a node combines its neighbours.", default="mean", choices=AGGREGATORS)
    architecture: Literal["paper", "residual"] = setting(
        "What follows each layer. paper: ReLU and L2 normalisation. residual: a residual block with LayerNorm.",
        default="paper",
    )
    relation_fanouts: str | dict[str, Any] | None = setting(
        "Override --fanouts for some relations. The prefix rev_ means the reverse direction, as in "
        "'{bought: [10, 5], rev_bought: [25, 10]}'.",
        default=None,
        metavar="YAML",
    )
    neighbours: Literal["recent", "uniform"] = setting(
        "If edges have times: sample a node's most recent edges, or sample uniformly from all its earlier edges.",
        default="recent",
    )
    layer_options: str | dict[str, Any] | None = setting(
        "Keyword arguments of --layer, such as '{aggregator_type: mean}'.", default=None, metavar="YAML"
    )
    lstm_dim: int = setting(
        "Hidden size of the lstm aggregator. 0 uses the width of the layer's input.", default=128, low=0, high=16_384
    )
    objective: str | None = setting(
        "What to learn from: labels (supervised), random walks (unsupervised), both of these, or link prediction "
        "(link), which changes some other defaults. [default: supervised if there are labels; else link if the graph "
        "has node types or times; else unsupervised]",
        default=None,
        choices=TASKS,
    )
    walk_loss: Literal["softmax", "paper"] = setting(
        "The loss for random walks. softmax uses the batch's other walks as negatives. paper samples --negatives "
        "nodes, as the GraphSAGE paper does.",
        default="softmax",
    )
    walk_length: int = setting("A random walk takes up to this many steps.", default=5, low=1, high=100)
    temperature: float = setting(
        "Temperature of the softmax loss, in link prediction and with --walk-loss softmax.",
        default=0.5,
        low=0.01,
        high=100,
    )
    negatives: int = setting(
        "How many negative samples to draw with --walk-loss paper, or for each edge in link prediction with times.",
        default=20,
        low=1,
        high=100_000,
    )
    inductive: bool = setting(
        "Remove the validation and test nodes, and their edges, from the graph that training sees.", default=False
    )
    degree_features: bool = setting("Add each node's degree to its features.", default=False)
    quantile_codes: int = setting(
        "Add up to this many inputs for each numeric column, one for each range between its quantiles. Tables with "
        "more than 128 numeric columns get none.",
        default=0,
        low=0,
        high=64,
    )
    label_inputs: bool = setting(
        "Use the training labels of a node's neighbours as inputs. A node never sees its own label.", default=False
    )
    history: bool = setting(
        "For labels with times, add features that sum up the node's earlier edges: exact counts, sums and means over "
        "several time windows.",
        default=True,
    )
    id_embeddings: Literal["auto", "on", "off"] = setting(
        "Learn a vector for each node id. auto does so only in a graph with node types: for link prediction, and for "
        "types without features.",
        default="auto",
    )
    id_dim: int | None = setting("Length of the learned id vectors. [default: --dim]", default=None, low=1, high=16_384)
    id_dropout: float = setting(
        "Fraction of nodes whose id vector is set to zero in each training step, so that the model also works for new "
        "nodes.",
        default=0.5,
        low=0,
        high=1,
    )
    id_learning_rate: float = setting(
        "Learning rate of the id vectors, for row-wise Adagrad. Pretrained vectors use 3% of it.",
        default=0.03,
        low=0,
        high=1e30,
    )
    feature_transform: Literal["none", "log"] = setting(
        "log replaces each numeric feature x by sign(x) log(1 + |x|) before scaling. Use it for heavy-tailed amounts "
        "and counts.",
        default="none",
    )
    learning_rate: float | None = setting(
        "Learning rate of the Adam optimizer. [default: usually 0.01, or 0.001 if unsupervised; --dry-run shows it]",
        default=None,
        low=0,
        high=1e30,
    )
    warmup_steps: int | None = setting(
        "Raise the learning rate linearly over this many first steps. [default: 0, unless --batch-size-per-worker "
        "scales the rate up or --schedule is cosine]",
        default=None,
        low=0,
    )
    schedule: Literal["constant", "cosine", "averaged"] = setting(
        "The learning rate schedule. cosine warms up and then decays to zero, over --epochs, or else over 10 epochs "
        "and at least 300 steps. averaged keeps the rate constant, and uses a running average of the weights.",
        default="constant",
    )
    dropout: float = setting("Fraction of hidden values that are dropped in training.", default=0.0, low=0, high=0.95)
    input_dropout: float = setting(
        "Fraction of a node's input features that are dropped in training.", default=0.0, low=0, high=0.95
    )
    weight_decay: float = setting("Decoupled weight decay, as in AdamW.", default=0.0, low=0, high=1e30)
    metric: str | None = setting(
        "The validation metric that picks the best epoch. With mae, the model predicts the median and not the mean. "
        "[default: average_precision for two classes; micro_f1 for more; rmse for regression; mrr if unsupervised; "
        "recall_at_20 for link prediction, or average_precision if edges have times; loss for --targets with "
        "--history]",
        default=None,
        choices=METRICS,
    )
    class_weight: Literal["balanced", "none"] | None = setting(
        "balanced weights each class by the inverse of its frequency in the training labels. The predicted scores are "
        "still probabilities.",
        default=None,
    )
    positive_class: str | int | None = setting(
        "With two classes, the class whose probability is written as `score`. [default: that of the --init-from "
        "model; else the one whose name means yes; else the rarer one]",
        default=None,
        metavar="LABEL",
    )
    sampler: Literal["auto", "dgl", "keyed"] = setting(
        "The neighbour sampler: DGL's (dgl), or sagepipe's (keyed), which draws the same sample on any worker. auto "
        "uses DGL's if it can run on the training device.",
        default="auto",
    )
    seed: int = setting(
        "Random seed for the initial weights, the batches and the sampling.", default=0, low=0, high=2**63 - 1
    )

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
        "With two classes, predict the positive class when the score is at least P. auto picks the threshold with the "
        "best F1 on the validation set. [default: the model's threshold, or 0.5]",
        default=None,
        metavar="P|auto",
    )
    target_precision: float | None = setting(
        "In place of --threshold: pick the threshold with the best recall that has this precision (0 to 1) on the "
        "validation set.",
        default=None,
        low=0,
        high=1,
    )
    target_recall: float | None = setting(
        "In place of --threshold: pick the highest threshold that has this recall (0 to 1) on the validation set.",
        default=None,
        low=0,
        high=1,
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
    cache_gb: float = setting(
        "Size limit of the cache, in GB. Above it, the least recently used graphs are deleted from the cache.",
        default=50,
        low=0,
    )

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
        "How training keeps the graph in memory. replicated: a whole copy on each machine. partitioned: each worker "
        "has only some parts. auto replicates if the graph fits.",
        default="auto",
        choices=["auto", *STORES],
    )
    row_cache_gb: float | None = setting(
        "Size in GB of each worker's cache of often-read node features, which it would otherwise fetch from other "
        "workers or, on a GPU, from host memory. [default: a tenth of the nodes, in at most a tenth of the memory]",
        default=None,
        low=0,
        high=10**9,
    )
    memory_gb: float | None = setting(
        "Memory of each machine that sagepipe may plan to use, in GB. [default: all, or the container's limit]",
        default=None,
        low=0,
        high=10**9,
    )


class DeviceSettings(Settings):
    """--device alone, which `partition` takes too, for a --text-model."""

    device: Literal["auto", "cpu", "cuda"] = setting(
        "Where to compute. auto uses GPUs if there are any.", default="auto"
    )


class WorkerSettings(DeviceSettings, StoreSettings):
    """How each worker uses its machine. These may change when a run resumes."""

    placement: Literal["auto", "device", "host"] = setting(
        "With a GPU, keep the graph in GPU memory (device) or in main memory (host). auto puts on the GPU what fits, "
        "the edges first.",
        default="auto",
    )

    def on_workers(self) -> "WorkerSettings":
        """Returns just these settings, with a cache folder that means the same in a worker's own working directory."""
        settings = self.subset(WorkerSettings)
        if not self.cache_dir or str(self.cache_dir).startswith("~"):
            return settings
        return replace(settings, cache_dir=os.path.join(os.getcwd(), self.cache_dir))
