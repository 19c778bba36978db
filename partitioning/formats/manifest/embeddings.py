"""The manifests of what is made with a model: embeddings, a night's embeddings, and recommendations."""

from dataclasses import dataclass, field
from typing import Any

from partitioning.formats.findings import Alignment, Check, EdgeFindings, FeatureShift, Measurements, TypeFindings
from partitioning.formats.layout import Layout
from partitioning.formats.manifest.base import Manifest
from partitioning.formats.manifest.grades import Awaiting, Grade
from partitioning.formats.types import NODE_TYPE, NodeType


@dataclass(frozen=True, kw_only=True)
class EmbeddingsManifest(Manifest, reads="embeddings"):
    """Describes a folder of embeddings. `graph`, `model` and `space` are fingerprints."""

    kind = "embeddings"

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

    @property
    def layout(self) -> Layout:
        return Layout(typed=bool(self.types))

    def is_trained_for(self, node_type: NodeType) -> bool:
        """Returns whether the model's last layer was trained for a type. Any other's may well be all alike."""
        return self.target_type in (None, node_type) or node_type in self.shared_space


@dataclass(frozen=True, kw_only=True)
class NightManifest(EmbeddingsManifest, reads="night"):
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
    awaiting: list[Awaiting] = field(default_factory=list)
    grades: list[Grade] = field(default_factory=list)  # of earlier nights, the oldest first
    retrain: str | None = None  # why the grades say that it is time to train again
    checks: dict[str, Check] = field(default_factory=dict)
    status: str = "unchecked"  # and then passed, forced or held back
    stage_seconds: dict[str, float] = field(default_factory=dict)

    @property
    def findings(self) -> dict[NodeType, TypeFindings]:
        """What was found of each node type, be the graph typed or not."""
        if self.by_type:
            return self.by_type
        only = TypeFindings(
            shards=self.shards, alignment=self.alignment, measured=self.measured, feature_shift=self.feature_shift
        )
        return {NODE_TYPE: only}

    def new_grades(self) -> list[dict[str, Any]]:
        """Returns the grades that this night has found, as flat JSON objects."""
        found = [grade for grade in self.grades if grade.graded_on == self.date]
        return [vars(grade.published) | {"rows": grade.rows, "error": grade.error} | grade.scores for grade in found]

    def _how_to_mend(self) -> str:
        return f"Restore it, or make that night again with --date {self.date}, or delete its folder to withdraw it."


@dataclass(frozen=True, kw_only=True)
class RecommendationsManifest(Manifest, reads="recommendations"):
    """Describes a folder that has the top `k` nodes for each of some sources."""

    kind = "recommendations"

    sources: int
    rows: int
    k: int
    files: list[str]
    relation: str | None  # None for similar nodes
    src_type: NodeType | None
    dst_type: NodeType | None
    approximate: dict[str, Any] | None  # the index that was searched, and its recall on a sample
    ranked_by: str = "cosine"  # a rule of the model's `Ranking`
    include_linked: bool | None = None  # whether a source may get what it is linked to; not before version 4
    cold_start: int = 0  # the sources that got what is popular

    def summary(self) -> dict[str, Any]:
        """Returns what a command's result says of them."""
        names = ("sources", "rows", "k", "relation", "approximate", "ranked_by", "include_linked", "cold_start")
        return self.as_json(*names)
