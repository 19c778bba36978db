"""The dataclass of each kind of `_manifest.json`, and how it is written and read. docs/formats.md describes the keys.

A manifest is written last. It says that its folder is finished, what the folder holds, and in which format version.
Older versions are upgraded as they are read, so other packages see only today's fields.
"""

import contextlib
import dataclasses
import fnmatch
import json
import re
from dataclasses import dataclass, field
from typing import Any, ClassVar, NotRequired, Self, TypedDict, get_args, get_origin

from partitioning.formats.inventory import PARTS, ROTATION, WEIGHTS, Inventory
from partitioning.io import DamagedError, Folder, InputError, TableSettings, fingerprint
from partitioning.io.settings import alternatives
from partitioning.io.storage import DRAFT

MANIFEST, CLAIM = "_manifest.json", "_job.json"
# Version 2 has `contents` and `made_from`, and its models may have a --layer.
FORMAT_VERSIONS = {"graph": 2, "model": 2, "embeddings": 2, "tables": 2}
# The names that any release has given to a run's staging area.
STAGING_NAMES = re.compile(rf"({re.escape(DRAFT)}|removed-|[0-9-]{{11}})?[0-9a-f]{{32}}")
DEGREE_BUCKETS = 16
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
            stored["contents"] = _contents_of_version_1(folder, stored)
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
    nodes_digest: str
    edges_digest: str


@dataclass(frozen=True, kw_only=True)
class TableSchema(Manifest):
    """How the user's tables were read. A graph records it, and a model copies it from its training graph."""

    tables: TableSettings
    feature_widths: list[int]  # of `tables.feature_columns`
    column_names: dict[str, Any] | None = None  # of the columns that were given by position; not in version 1

    @property
    def feature_columns(self) -> dict[str, int]:
        """The numeric feature columns, each with its number of values."""
        return dict(zip(self.tables.feature_columns or (), self.feature_widths, strict=True))


@dataclass(frozen=True, kw_only=True)
class GraphManifest(TableSchema):
    """Describes a partitioned graph."""

    kind, command = "graph", "partition"

    fingerprint: str
    nodes: int
    edges: int  # directed ones, so an undirected edge counts twice
    isolated: int
    missing_values: int
    max_degree: int
    features: int
    id_type: str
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
    shards: list[Shard]


@dataclass(frozen=True)
class Encoding:
    """Which inputs a model makes of a node's columns: its numbers, its categories one-hot, and then its degree."""

    degrees: bool = False
    log: bool = False  # the numbers become sign(x) log(1 + |x|)
    vocabularies: dict[str, list[str]] = field(default_factory=dict)  # the known values of each categorical column

    def width(self, num_features: int) -> int:
        """Returns the number of inputs for nodes that have `num_features` numeric features."""
        return num_features + sum(map(len, self.vocabularies.values())) + (1 + DEGREE_BUCKETS) * self.degrees


@dataclass(frozen=True)
class Epoch:
    """One finished epoch: its mean training loss, the time of its steps, and its validation scores."""

    loss: float
    seconds: float
    val: Scores | None


@dataclass(frozen=True, kw_only=True)
class ModelManifest(TableSchema):
    """Describes a trained model: its architecture, its inputs and classes, and how its training went."""

    kind, command = "model", "train"

    fingerprint: str
    settings: dict[str, Any]  # the fields of `pipeline.settings.TrainSettings`
    layer_source: str | None = None  # a digest of the file that defines --layer
    encoding: Encoding
    classes: list[Any] | None = None
    multilabel: bool = False
    positive_class: Any = None
    objective: str
    metric: str
    device: str
    workers: int
    store: str
    baselines: dict[str, Scores]
    stage_seconds: dict[str, float]
    batch_size: int | None = None  # this and the next two are not in version 1
    learning_rate: float | None = None
    warmup_steps: int | None = None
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

    @property
    def layer(self) -> str | None:
        """The MODULE:CLASS of --layer, or None for a built-in aggregator."""
        return self.settings.get("layer")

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
    classes: list[Any] | None = None  # this and the next two are set only with predictions
    multilabel: bool | None = None
    positive_class: Any = None


@dataclass(frozen=True)
class Alignment:
    """How well a new model's vectors match the last night's, before and after they were rotated."""

    common_nodes: int
    cosine_before: float
    cosine_after: float


@dataclass(frozen=True, kw_only=True)
class Measurements:
    """What was found when a night's files were read back and compared with the night before."""

    not_once: int  # nodes that are missing or repeated
    not_finite: int
    spread: float
    drift: float | None  # the mean cosine distance from the night before
    histogram: list[int] | None  # of those distances
    farthest: list[Any]  # [id, distance] of the nodes that moved most
    changes: dict[str, int] | None  # the counts of the change feed; a backfill has none


@dataclass(frozen=True)
class FeatureShift:
    """The feature that differs most from the training graph's: by how much, and in what."""

    value: float = 0.0
    column: str | None = None
    aspect: str | None = None


class Check(TypedDict):
    """The outcome of one of a night's checks."""

    value: float
    limit: float
    passed: bool
    problem: NotRequired[str]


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
    checks: dict[str, Check] = field(default_factory=dict)
    status: str = "unchecked"  # and then passed, forced or held back
    stage_seconds: dict[str, float] = field(default_factory=dict)

    def _how_to_mend(self) -> str:
        return f"Restore it, or make that night again with --date {self.date}, or delete its folder to withdraw it."


_CLASSES = {each.kind: each for each in (TablesManifest, GraphManifest, ModelManifest, EmbeddingsManifest)}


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
    """Turns a JSON value into the dataclass, or list of dataclasses, that `annotation` names.

    Others pass as they are.
    """
    kind = alternatives(annotation)[0]
    if isinstance(value, list) and get_origin(kind) is list:
        return [from_json(get_args(kind)[0], item) for item in value]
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


def _contents_of_version_1(folder: Folder, stored: dict[str, Any]) -> dict[str, Any]:
    """Lists a version 1 folder's files. It recorded no sizes, and only half of a graph's and a model's digests."""
    if stored["kind"] == "model":
        return {WEIGHTS: {"sha256": stored["fingerprint"]}}
    if stored["kind"] == "graph":
        return {
            f"{table}/shard-{number:05}.parquet": {"sha256": shard[f"{table}_digest"]}
            for number, shard in enumerate(stored["shards"])
            for table in ("nodes", "edges")
        }
    if stored["kind"] == "tables":
        return {name: {} for name in fnmatch.filter(folder.files(), f"*/{PARTS}")}
    names = stored["files"] + [ROTATION] * stored["rotated"]
    if stored.get("backfill") is False:  # a night with a feed
        names += [f"_state/{name}" for name in stored["files"]] + ["_changes/part-00000.parquet"]
    return {name: {} for name in names}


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
