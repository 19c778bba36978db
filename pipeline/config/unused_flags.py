"""The flags that can have no effect, and when. A job names those that the user gave, in a warning.

A flag that contradicts another, or that asks for something impossible, is refused instead.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from partitioning.construct.outline import outline_manifest
from partitioning.construct.plan import BuildPlan
from partitioning.formats.manifest import ModelManifest, TableSchema
from partitioning.io.settings import PartitionSettings, flag
from partitioning.tables.parquet import ParquetFragment
from pipeline.config.settings import TrainSettings
from pipeline.config.sizing import MAX_CODED_COLUMNS


@dataclass(frozen=True, kw_only=True)
class Job:
    """What the table below asks about a job.

    Attributes:
        request: The command's settings. A rule is asked only if the user named one of its flags, so it may read any
            setting that is declared beside those.
        schema: The types, relations and columns of the graph.
        tables: The opened tables, if the job partitions them.
        settings: Those of the model, with all defaults.
        objective: What the model learns, or has learnt.
        has_id_vectors: Whether any type has learned id vectors.
        has_targets: Whether it learns from timed targets or pairs, whose last layer has hidden values too.
        model: The finished model, unless the job trains one.
        in_this_process: Whether it surely runs without Ray.
    """

    request: Any
    schema: TableSchema
    tables: BuildPlan | None = None
    settings: TrainSettings = field(default_factory=TrainSettings)
    objective: str | None = None
    has_id_vectors: bool = False
    has_targets: bool = False
    model: ModelManifest | None = None
    in_this_process: bool = False

    @property
    def reads_only_parquet(self) -> bool:
        if not self.tables:
            return False
        tables = [table for nodes in self.tables.nodes.values() for table in nodes.tables]
        tables += [relation.table for relation in self.tables.relations]
        return all(isinstance(fragment, ParquetFragment) for table in tables for fragment in table.fragments)

    @property
    def walk_loss(self) -> str | None:
        """--walk-loss, if the objective has random walks."""
        return self.settings.walk_loss if self.objective in ("unsupervised", "both") else None

    @property
    def numeric_widths(self) -> list[int]:
        """The number of numeric features of each node type."""
        return [sum(nodes.feature_widths) for nodes in self.schema.node_types.values()]

    @property
    def predicts_timed_links(self) -> bool:
        if self.objective != "link":
            return False
        relations = self.schema.relations
        names = [self.settings.relation] if self.settings.relation else list(relations)
        return any(relations[name].tables.time_column for name in names)


class Rule(NamedTuple):
    """The settings `names` have no effect on a job for which `applies` is true. `reason` ends the warning."""

    names: str
    applies: Callable[[Job], bool]
    reason: str


RULES = (
    # The tables
    Rule("header separator quoting", lambda job: job.reads_only_parquet, "no table is text"),
    Rule(
        "split_column",
        lambda job: job.tables is not None and not any(nodes.tables for nodes in job.tables.nodes.values()),
        "there is no node table",
    ),
    Rule(
        "both_directions",
        lambda job: job.tables is not None and all(src != dst for src, dst in job.schema.relation_ends.values()),
        "edges between two types are always followed both ways",
    ),
    # The model
    Rule("lstm_dim", lambda job: job.settings.aggregator != "lstm", "the aggregator is not lstm"),
    Rule(
        "dropout",
        lambda job: len(job.settings.fanouts) == 1 and job.settings.architecture == "paper" and not job.has_targets,
        "a model of one layer has no hidden values. See --fanouts and --input-dropout",
    ),
    Rule(
        "id_dim id_dropout id_learning_rate",
        lambda job: not job.has_id_vectors,
        "no type has learned id vectors. See --id-embeddings",
    ),
    Rule(
        "quantile_codes",
        lambda job: not any(0 < width <= MAX_CODED_COLUMNS for width in job.numeric_widths),
        f"no type has from 1 to {MAX_CODED_COLUMNS} numeric features",
    ),
    Rule(
        "feature_transform",
        lambda job: (
            not any(job.numeric_widths)
            and not any(relation.feature_columns for relation in job.schema.relations.values())
        ),
        "no node or edge has numeric features",
    ),
    Rule("neighbours", lambda job: not job.schema.timed, "no edges have times"),
    Rule(
        "history",
        lambda job: not job.schema.timed or job.objective != "supervised",
        "only labels with times have a history of timed edges",
    ),
    # The loss. An objective that was added may read any of these.
    Rule(
        "walk_loss walk_length",
        lambda job: job.objective in ("supervised", "link"),
        "only --objective unsupervised and both take random walks",
    ),
    Rule(
        "temperature",
        lambda job: job.objective == "supervised" or job.walk_loss == "paper",
        "only link prediction and --walk-loss softmax use a temperature",
    ),
    Rule(
        "negatives",
        lambda job: (
            job.walk_loss == "softmax" or (job.objective in ("supervised", "link") and not job.predicts_timed_links)
        ),
        "only link prediction with times and --walk-loss paper draw negative samples",
    ),
    Rule("target_type", lambda job: job.objective in ("link", "unsupervised"), "the objective reads no labels"),
    # The training loop
    Rule("patience", lambda job: job.settings.epochs is not None, "--epochs says when training ends"),
    Rule(
        "patience",
        lambda job: job.settings.epochs is None and job.settings.schedule == "cosine",
        "a cosine schedule runs to its end",
    ),
    Rule("batch_size", lambda job: job.settings.batch_size_per_worker is not None, "--batch-size-per-worker is given"),
    Rule("track_dir", lambda job: job.request.track is None, "--track is not given"),
    # The machines
    Rule("placement cuda_graph", lambda job: job.request.device == "cpu", "the device is the CPU"),
    Rule("store", lambda job: job.model is not None, "each worker always embeds its own parts"),
    Rule(
        "row_cache_gb",
        lambda job: job.request.device == "cpu" and (job.in_this_process or job.request.store == "replicated"),
        "every worker has all features in its own memory",
    ),
    Rule("wait_seconds stall_seconds max_restarts", lambda job: job.in_this_process, "the job runs without Ray"),
    Rule("workers address", lambda job: bool(getattr(job.request, "only", None)), "--only runs in this process"),
    # A night's checks
    Rule("max_score_shift max_flagged_change", lambda job: not job.request.predictions, "--predictions is not given"),
    Rule(
        "max_flagged_change",
        lambda job: job.request.predictions and job.model is not None and job.model.positive_class is None,
        "the model is not of two classes",
    ),
    Rule(
        "max_feature_shift max_new_nodes_shift max_column_change",
        lambda job: not any(nodes.has_features for nodes in job.schema.node_types.values()),
        "the nodes have no features",
    ),
    Rule(
        "max_edge_feature_shift",
        lambda job: not any(relation.has_features for relation in job.schema.relations.values()),
        "the edges have no features",
    ),
    Rule(
        "max_new_rows_shift",
        lambda job: not any(relation.has_inputs for relation in job.schema.relations.values()),
        "the edges have neither times nor features",
    ),
    Rule("max_new_rows_change", lambda job: not job.schema.timed, "no edges have times"),
)


def unused_flags(job: Job, named: Collection[str]) -> list[str]:
    """Returns a warning for each rule that applies to some of the `named` settings."""
    warnings = []
    for rule in RULES:
        flags = [_as_typed(name, job) for name in rule.names.split() if name in named]
        if flags and rule.applies(job):
            verb = "has" if len(flags) == 1 else "have"
            warnings.append(f"{' and '.join(flags)} {verb} no effect, because {rule.reason}.")
    return warnings


def unused_table_flags(tables: BuildPlan, named: Collection[str]) -> list[str]:
    """Does the same for partitioning, which in `run` comes before there is a plan to train."""
    job = Job(request=tables.settings, schema=outline_manifest(tables), tables=tables)
    return unused_flags(job, {field.name for field in fields(PartitionSettings)}.intersection(named))


def _as_typed(name: str, job: Job) -> str:
    return flag(f"no_{name}" if getattr(job.request, name) is False else name)
