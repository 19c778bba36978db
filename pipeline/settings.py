"""What to learn, and on what. This module imports no torch, so that `--help` stays quick."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from partitioning.errors import InputError
from partitioning.settings import Location, Settings, about

Aggregator = Literal["mean", "gcn", "pool", "meanpool", "lstm", "attention"]
Objective = Literal["supervised", "unsupervised", "both"]
Metric = Literal["micro_f1", "macro_f1", "roc_auc", "average_precision", "mrr"]
MAX_FANOUT = 100_000


@dataclass(frozen=True, kw_only=True)
class LayerSettings(Settings):
    layer: str | None = field(
        default=None,
        metadata=about(
            "A DGL layer, or your own, in place of an aggregator. Name it again to load a model made with it.",
            metavar="MODULE:CLASS",
        ),
    )

    def __post_init__(self) -> None:
        if isinstance(self.layer, type):
            name = f"{self.layer.__module__}:{self.layer.__qualname__}"
            raise InputError(f"Workers import a layer themselves. So give not the class but its name, {name!r}.")
        super().__post_init__()
        if self.layer is not None and not re.fullmatch(r"\w[\w.]*:\w[\w.]*", self.layer):
            raise InputError(f"--layer must be a module and a class, such as dgl.nn:SAGEConv, not {self.layer!r}.")


@dataclass(frozen=True, kw_only=True)
class TrainSettings(LayerSettings):
    """Everything that decides the weights. A model keeps these, and a resumed run must have the same."""

    epochs: int | None = field(
        default=None, metadata=about("Run exactly this many. [default: until validation stops improving]", low=1)
    )
    patience: int = field(
        default=5, metadata=about("Stop after this many epochs, and 100 steps, with no better validation score.", low=1)
    )
    max_steps: int | None = field(
        default=None, metadata=about("End each epoch after this many steps. [default: all seeds once]", low=1)
    )
    batch_size: int = field(default=512, metadata=about("Seeds a step, over all workers together.", low=1))
    batch_size_per_worker: int | None = field(
        default=None,
        metadata=about("Seeds a step on each worker, so that more workers take fewer steps, at a higher rate.", low=1),
    )
    fanouts: str | tuple[int, ...] | list[int] = field(
        default=(25, 10),
        metadata=about("Neighbours sampled, one number a layer, input first.", low=1, high=MAX_FANOUT, metavar="N,N"),
    )
    aggregator: Aggregator = field(default="mean", metadata=about("How a node combines its neighbours."))
    layer_options: str | dict[str, Any] | None = field(
        default=None, metadata=about("Keyword arguments of --layer, such as '{aggregator_type: mean}'.", metavar="YAML")
    )
    dim: int = field(default=256, metadata=about("Width of the layers and the embeddings.", low=1, high=16_384))
    lstm_dim: int = field(
        default=128, metadata=about("Hidden size of the lstm aggregator; 0 is its input's width.", low=0, high=16_384)
    )
    objective: Objective | None = field(
        default=None, metadata=about("Learn from labels, random walks or both. [default: supervised, if labelled]")
    )
    walk_loss: Literal["softmax", "paper"] = field(
        default="softmax", metadata=about("Tell a walk's end from the batch's other ends, or from sampled negatives.")
    )
    walk_length: int = field(default=5, metadata=about("A random walk takes up to this many steps.", low=1, high=100))
    temperature: float = field(default=0.5, metadata=about("Of the softmax loss.", low=0.01, high=100))
    negatives: int = field(default=20, metadata=about("Nodes drawn for the paper's loss.", low=1, high=100_000))
    inductive: bool = field(default=False, metadata=about("Hide the validation and test nodes from training."))
    degree_features: bool = field(default=False, metadata=about("Add each node's degree to its features."))
    feature_transform: Literal["none", "log"] = field(
        default="none", metadata=about("log takes sign(x) log(1 + |x|) before scaling, for amounts and counts.")
    )
    learning_rate: float | None = field(
        default=None, metadata=about("Adam's rate. [default: 0.01; 0.001 if unsupervised]", low=0, high=1e30)
    )
    warmup_steps: int | None = field(
        default=None,
        metadata=about("Raise the rate evenly over this many steps. [default: 0, unless the rate is scaled]", low=0),
    )
    dropout: float = field(default=0.0, metadata=about("Share of hidden values dropped in training.", low=0, high=0.95))
    weight_decay: float = field(default=0.0, metadata=about("Decoupled weight decay, as in AdamW.", low=0, high=1e30))
    metric: Metric | None = field(
        default=None,
        metadata=about(
            "What picks the best epoch. [default: micro_f1; average_precision for two classes; mrr if unsupervised]"
        ),
    )
    class_weight: Literal["balanced"] | None = field(
        default=None, metadata=about("Weigh each class by the inverse of its share of the training labels.")
    )
    sampler: Literal["auto", "dgl", "keyed"] = field(
        default="auto", metadata=about("auto takes DGL's wherever it can sample on the training device.")
    )
    precision: Literal["auto", "float32"] = field(
        default="auto", metadata=about("auto trains from a 16-bit feature table, and in bfloat16 on a GPU.")
    )
    seed: int = field(default=0, metadata=about("Seeds the weights, batches and samples.", low=0, high=2**63 - 1))

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.fanouts:
            raise InputError("--fanouts needs one number for each layer, such as 25,10.")
        if self.learning_rate == 0:
            raise InputError("--learning-rate must be above 0.")
        if self.batch_size_per_worker and self.batch_size != TrainSettings.batch_size:
            raise InputError("Give --batch-size or --batch-size-per-worker, and not both.")
        if self.layer and self.aggregator != TrainSettings.aggregator:
            raise InputError("--layer takes the place of --aggregator. Give one, and any options in --layer-options.")
        if self.layer_options and not self.layer:
            raise InputError("--layer-options needs --layer.")

    @property
    def layer_fanouts(self) -> tuple[int, ...]:
        return tuple(map(int, self.fanouts))


@dataclass(frozen=True, kw_only=True)
class CacheSettings(Settings):
    cache_dir: Location | None = field(
        default=None,
        metadata=about("Local folder for decoded graphs and downloads. [default: ~/.cache/sagepipe]", metavar="DIR"),
    )
    cache_gb: float = field(default=50, metadata=about("The cache drops its oldest graphs above this size.", low=0))

    @property
    def cache_folder(self) -> Path:
        if self.cache_dir:
            return Path(self.cache_dir).expanduser()
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sagepipe"


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(CacheSettings):
    """How each worker uses its machine. These may change when a run resumes."""

    device: Literal["auto", "cpu", "cuda"] = field(
        default="auto", metadata=about("auto takes GPUs where there are any.")
    )
    store: Literal["auto", "replicated", "partitioned"] = field(
        default="auto",
        metadata=about("Each machine holds the whole graph, or each worker its parts. auto replicates if that fits."),
    )
    placement: Literal["auto", "device", "host"] = field(
        default="auto", metadata=about("Where a GPU's graph lives. auto puts on it what fits, the edges first.")
    )
    memory_gb: float | None = field(
        default=None,
        metadata=about(
            "Memory to plan with on each machine. [default: all, or the container's limit]", low=0, high=10**9
        ),
    )

    def on_workers(self) -> "WorkerSettings":
        """These settings alone, as workers that run in another directory must be given them."""
        cache_dir = self.cache_dir and os.path.join(os.getcwd(), self.cache_dir)
        at_home = str(self.cache_dir).startswith("~")
        return replace(self.subset(WorkerSettings), cache_dir=self.cache_dir if at_home else cache_dir)
