"""The dataclass of each kind of `_manifest.json`, and how it is written and read. docs/formats.md describes the keys.

A manifest is written last. It says that its folder is finished, what the folder holds, and in which format version.
Older versions are upgraded as they are read, so other packages see only today's fields.
"""

import contextlib
import dataclasses
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self, get_args, get_origin

from partitioning.formats.findings import Alignment, Check, EdgeFindings, FeatureShift, Measurements, TypeFindings
from partitioning.formats.inventory import Inventory
from partitioning.formats.times import Timeline
from partitioning.formats.types import (
    NODE_TYPE,
    EdgeType,
    NodeSchema,
    NodeType,
    NodeTypeStats,
    RelationSchema,
    RelationStats,
)
from partitioning.formats.upgrades import (
    contents_of_version_1,
    delays_before_version_4,
    head_name,
    threshold_target,
    types_before_version_3,
)
from partitioning.io import DamagedError, Folder, InputError, TableSettings, fingerprint
from partitioning.io.settings import alternatives
from partitioning.io.storage import DRAFT

MANIFEST, CLAIM = "_manifest.json", "_job.json"
# Version 2 has `contents` and `made_from`, and its models may have a --layer. Version 3 has types and times.
# Version 4 has versions of nodes, edges that show from the next day, and models that read future dates.
FORMAT_VERSIONS = {"graph": 4, "model": 4, "embeddings": 4, "recommendations": 3, "tables": 2}
# The names that any release has given to a run's staging area.
STAGING_NAMES = re.compile(rf"({re.escape(DRAFT)}|removed-|[0-9-]{{11}})?[0-9a-f]{{32}}")
DEGREE_BUCKETS = 16
AGE_CODES = 8  # the inputs that one age becomes
_CHECKSUM = "checksum"

Scores = dict[str, float | None]
"""Metrics by name. One that the labels leave undefined is None."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """What every kind of manifest has."""

    kind: ClassVar[str]
    command: ClassVar[str]  # the one that writes this kind

    contents: dict[str, Any] = field(default_factory=dict)  # each file's `Digest`; in version 1, only part of it
    made_from: dict[str, Any] = field(default_factory=dict)  # the inputs and settings that decide the result

    @classmethod
    def read(cls, folder: Folder) -> Self:
        """Returns the manifest of a finished folder. `Manifest.read` takes any kind, and a subclass only its own."""
        stored = read_stored_manifest(folder, getattr(cls, "kind", None))
        if stored["format_version"] == 1:
            stored["contents"] = contents_of_version_1(folder, stored)
        if stored["format_version"] < 3 and stored["kind"] in ("graph", "model"):
            stored |= types_before_version_3(stored)
        if stored["kind"] == "model":
            stored.setdefault("threshold_target", threshold_target(stored))
            stored.setdefault("head", head_name(stored))
        if stored["format_version"] < 4 and stored["kind"] in ("graph", "model"):
            stored |= delays_before_version_4(stored)
        manifest: Self = from_json(NightManifest if "date" in stored else _CLASSES[stored["kind"]], stored)
        if not isinstance(manifest, cls):
            raise InputError(f"{folder} holds embeddings that `nightly` did not write. Move them away.")
        return manifest

    def write(self, folder: Folder) -> None:
        """Writes the manifest with a checksum, which marks the folder as finished."""
        stored = {"kind": self.kind, "format_version": FORMAT_VERSIONS[self.kind], **self.as_json()}
        folder.write_json(MANIFEST, stored | {_CHECKSUM: fingerprint(stored)})

    def as_json(self, *names: str) -> dict[str, Any]:
        """Returns the named fields, or else all, as plain JSON values."""
        values = json.loads(json.dumps(dataclasses.asdict(self)))
        return {name: values[name] for name in names or values}

    def inventory(self, folder: Folder) -> Inventory:
        """Returns a reader of the files in `folder` that checks them against this manifest."""
        return Inventory(folder, self.contents, self._how_to_mend())

    def _how_to_mend(self) -> str:
        return f"Restore it, or run the same `sagepipe {self.command}` again, which mends the {self.kind}."


@dataclass(frozen=True, kw_only=True)
class TablesManifest(Manifest):
    """Describes a public data set that was converted to a node table and an edge table."""

    kind, command = "tables", "dataset"

    name: str
    source: str
    nodes: int
    edges: int


@dataclass(frozen=True, kw_only=True)
class Shard:
    """The counts of one shard of a graph: a range of nodes, and the edges that lead to them."""

    nodes: int
    split: dict[str, int]
    missing_values: int
    edges: int
    cut: int  # edges whose source is in another part
    isolated: int
    max_degree: int
    edges_by_relation: dict[str, int]  # and by the reverse of one
    versions: int = 0  # the rows of its shard of versions, if it has one


@dataclass(frozen=True, kw_only=True)
class TableSchema(Manifest):
    """How the user's tables were read. A graph records it, and a model copies it from its training graph."""

    typed: bool
    node_types: Mapping[NodeType, NodeSchema]
    relations: Mapping[str, RelationSchema]
    timeline: Timeline | None = None  # if edges have times, or any feature is a timestamp
    # The next three repeat that for a graph made without types. A typed one has only the command's flags here.
    tables: TableSettings
    feature_widths: list[int]
    column_names: dict[str, Any] | None = None

    @property
    def edge_types(self) -> list[EdgeType]:
        return [each for name, relation in self.relations.items() for each in relation.edge_types(name)]

    @property
    def timed(self) -> bool:
        """Whether any relation has times."""
        return any(relation.tables.time_column for relation in self.relations.values())

    @property
    def has_history(self) -> bool:
        """Whether any rows have times of their own: edges, or the versions of nodes."""
        return self.timed or any(nodes.versioned for nodes in self.node_types.values())

    @property
    def relation_ends(self) -> dict[str, tuple[NodeType, NodeType]]:
        return {name: relation.ends for name, relation in self.relations.items()}

    def schema_fields(self) -> dict[str, Any]:
        """Returns the fields of this class alone, for a model to copy."""
        values = self.as_json(*TableSchema.__annotations__)
        return {name: from_json(kind, values[name]) for name, kind in TableSchema.__annotations__.items()}


@dataclass(frozen=True, kw_only=True)
class GraphManifest(TableSchema):
    """Describes a partitioned graph. Its counts are totals over all node types and relations."""

    kind, command = "graph", "partition"

    node_types: Mapping[NodeType, NodeTypeStats]
    relations: Mapping[str, RelationStats]
    target_type: NodeType | None = None
    fingerprint: str
    nodes: int
    edges: int  # directed ones, so an undirected edge counts twice
    isolated: int
    missing_values: int
    max_degree: int
    features: int
    id_type: str | None  # this and the next are set only without types
    label_type: str | None
    split: dict[str, int]
    dropped: dict[str, int]  # edge rows, by reason
    lacking: dict[str, int]  # for each node table, the number of nodes that it has no row for
    inputs: dict[str, str]
    rows: dict[str, Any] | None = None  # read and skipped; not in version 1
    snapshots: dict[str, Any] | None = None  # of Delta and Iceberg tables; not in version 1
    parts: int
    method: str
    cut: float
    balance: dict[str, float]
    shards: list[Shard]  # type after type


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


@dataclass(frozen=True)
class LabelScale:
    """A regression head's output y stands for the label `center + scale * y`."""

    center: float
    scale: float


@dataclass(frozen=True)
class TargetSplit:
    """When the splits of a targets table lay, so that a backtest can mark the rows that a model has learnt from."""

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
    """For two classes, what each of some thresholds would flag of one split. They fall, and the last flags all."""

    thresholds: list[float]
    flagged: list[int]  # the examples whose score is at least that
    positives: list[int]  # among those
    score_sums: list[float]  # of those


@dataclass(frozen=True, kw_only=True)
class ModelManifest(TableSchema):
    """Describes a trained model: its architecture, its inputs and classes, and how its training went."""

    kind, command = "model", "train"

    fingerprint: str
    settings: dict[str, Any]  # the fields of `pipeline.config.settings.TrainSettings`
    layer_source: str | None = None  # a digest of the file that defines --layer
    layer_imports: dict[str, str] = field(default_factory=dict)  # and of each module of the user's that it imports
    layer_outputs: list[list[float]] = field(default_factory=list)  # the signatures of its trained layers
    encodings: dict[NodeType, Encoding]
    encoding: Encoding  # that of the target type, again
    target_type: NodeType = NODE_TYPE  # whose nodes were the seeds, and which the head is for
    relation: str | None = None  # whose edges were predicted or walked along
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
    future_dates: bool = False  # a date feature after the time asked about is an input, and does not count as missing
    objective: str
    head: str = "similarity"  # a name in `pipeline.config.registry.HEADS`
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
    trials: list[dict[str, Any]] = field(default_factory=list)  # of `tune`, the best first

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


@dataclass(frozen=True, kw_only=True)
class EmbeddingsManifest(Manifest):
    """Describes a folder of embeddings. `graph`, `model` and `space` are fingerprints."""

    kind, command = "embeddings", "embed"

    nodes: int
    dim: int
    files: list[str]
    graph: str
    model: str
    space: str  # the model whose vectors these can be compared with
    rotated: bool
    types: dict[NodeType, int] | None = None  # of a typed graph: the number of nodes of each type that is here
    at: float | None = None  # the time as of which they were computed, if that matters
    of_targets: bool = False  # they have a row for each of a targets table's, and `nodes` counts those
    regression: bool = False  # this and the next five are set only with predictions
    classes: list[Any] | None = None
    multilabel: bool | None = None
    positive_class: Any = None
    class_weights: list[float] | None = None
    threshold: float | None = None
    target_type: NodeType | None = None  # the model's, in a typed graph
    relation: str | None = None  # the model's, if it learnt from one
    shared_space: list[NodeType] = field(default_factory=list)  # that relation's ends, which can be compared

    def is_trained_for(self, node_type: NodeType) -> bool:
        """Returns whether the model's last layer was trained for a type. Any other's may well be all alike."""
        return self.target_type in (None, node_type) or node_type in self.shared_space


@dataclass(frozen=True, kw_only=True)
class RecommendationsManifest(Manifest):
    """Describes a folder that has the top `k` nodes for each of some sources."""

    kind, command = "recommendations", "recommend"

    sources: int
    rows: int
    k: int
    files: list[str]
    relation: str | None  # None for similar nodes
    src_type: NodeType | None
    dst_type: NodeType | None
    approximate: dict[str, Any] | None  # the index that was searched, and its recall on a sample


@dataclass(frozen=True, kw_only=True)
class NightManifest(EmbeddingsManifest):
    """Describes the embeddings of one night, with their checks and their place in the change feed."""

    date: str
    id: str
    backfill: bool
    follows: str | None  # the date of the night whose feed this one continues
    follows_id: str | None
    shards: int
    edges: int
    rows: dict[str, Any] | None = None  # this and the next are as in a graph's manifest
    snapshots: dict[str, Any] | None = None
    alignment: Alignment | None
    measured: Measurements
    feature_shift: FeatureShift
    # In a typed graph, the fields above sum up these two.
    by_type: dict[NodeType, TypeFindings] = field(default_factory=dict)
    edges_by_relation: dict[str, int] = field(default_factory=dict)
    edge_findings: dict[str, EdgeFindings] = field(default_factory=dict)  # by relation, be the graph typed or not
    recommendations: dict[str, Any] | None = None  # the counts and settings of --recommend
    checks: dict[str, Check] = field(default_factory=dict)
    status: str = "unchecked"  # and then passed, forced or held back
    stage_seconds: dict[str, float] = field(default_factory=dict)

    @property
    def findings(self) -> dict[NodeType, TypeFindings]:
        """What was found of each node type, be the graph typed or not."""
        return self.by_type or {
            NODE_TYPE: TypeFindings(**{name: vars(self)[name] for name in TypeFindings.__annotations__})
        }

    def _how_to_mend(self) -> str:
        return f"Restore it, or make that night again with --date {self.date}, or delete its folder to withdraw it."


_CLASSES = {
    each.kind: each
    for each in (TablesManifest, GraphManifest, ModelManifest, EmbeddingsManifest, RecommendationsManifest)
}


@dataclass(frozen=True)
class Claim:
    """An output's `_job.json`. It says what is being made there, before there is a manifest to say so."""

    kind: str
    made_from: dict[str, Any]
    format_version: int = 1

    @classmethod
    def read(cls, folder: Folder) -> Self | None:
        """Returns what a folder was made from, by its manifest or else its claim. None if neither can be read."""
        for read in (read_stored_manifest, lambda folder: folder.read_json(CLAIM)):  # version 1 has it in the claim
            with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
                stored = read(folder)
                return cls("night" if "date" in stored else stored["kind"], dict(stored["made_from"]))
        return None


def from_json(annotation: Any, value: Any) -> Any:
    """Turns a JSON value into the dataclass, or the list or mapping of them, that `annotation` names.

    Others pass as they are.
    """
    kind = alternatives(annotation)[0]
    if isinstance(value, list) and get_origin(kind) is list:
        return [from_json(get_args(kind)[0], item) for item in value]
    if isinstance(value, dict) and get_origin(kind) in (dict, Mapping):
        return {name: from_json(get_args(kind)[1], item) for name, item in value.items()}
    if isinstance(value, dict) and isinstance(kind, type) and dataclasses.is_dataclass(kind):
        types = {each.name: each.type for each in dataclasses.fields(kind)}
        return kind(**{name: from_json(types[name], item) for name, item in value.items() if name in types})
    return value


def is_finished(folder: Folder) -> bool:
    """Returns whether the folder has a manifest, be it damaged or not."""
    return folder.has_json(MANIFEST)


def read_stored_manifest(folder: Folder, kind: str | None = None) -> dict[str, Any]:
    """Returns a manifest's JSON as it was written, once its checksum, its version and any given `kind` are right."""
    try:
        stored: dict[str, Any] = folder.read_json(MANIFEST)
        found, version = stored["kind"], stored["format_version"]
        newer = version > FORMAT_VERSIONS[found]
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(_why_absent(folder, kind)) from None
    except (ValueError, KeyError, TypeError):
        raise DamagedError(
            f"{folder}/{MANIFEST} is damaged or is not sagepipe's. Restore it, or make it again with --overwrite."
        ) from None
    if kind not in (None, found):
        raise InputError(f"{folder} holds {found} files, where the {kind} folder is needed. Check the path.")
    if newer:
        raise InputError(
            f"{folder} is in {found} format version {version}, and this sagepipe reads up to version "
            f"{FORMAT_VERSIONS[found]}. Upgrade sagepipe."
        )
    if stored.pop(_CHECKSUM, None) != fingerprint(stored):
        raise DamagedError(
            f"{folder}/{MANIFEST} is damaged or was edited. Restore it, or make it again with --overwrite."
        )
    return stored


def _why_absent(folder: Folder, kind: str | None) -> str:
    if not folder.exists():
        return f"{folder} does not exist. Check the path."
    if folder.is_file():
        return f"{folder} is a file. Give the folder that holds it."
    if folder.exists(CLAIM):
        return f"{folder} has no {MANIFEST}: its job is running or was cut off. The same command finishes it."
    if kind is None:
        return f"{folder} holds no finished graph, model or embeddings: it has no {MANIFEST}."
    if is_finished(folder / kind):
        return f"{folder} is not itself the {kind} folder. Give {folder / kind}."
    command = _CLASSES[kind].command
    return f"{folder} holds no finished {kind}: it has no {MANIFEST}. Run `sagepipe {command}` to make one."
