"""What a job asks its workers to train. A `RunPlan` makes it, once the job has an output."""

import time
from dataclasses import dataclass, field

from partitioning.formats.graph import Graph
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.types import NodeType
from partitioning.io import Folder
from partitioning.tables.targets import Targets
from pipeline.config.defaults import choose_objective, id_dims
from pipeline.config.resources import input_width
from pipeline.config.settings import ThresholdSettings, TrainSettings


@dataclass(frozen=True, kw_only=True)
class TrainSpec:
    """The graph, the settings and the outputs of one training job."""

    graph: Graph
    settings: TrainSettings
    out: Folder  # gets the weights
    checkpoints: Folder  # outside `out`, since any later run of the same job may use them
    run: str  # the fingerprint of all that decides the weights
    checkpoint_seconds: float = 300
    init_from: tuple[Folder, ModelManifest] | None = None
    inherited: frozenset[str] = frozenset()  # settings of that model, which lapse where today's labels do not fit them
    report: bool = True  # whether baselines, feature importance and a plot are wanted
    minutes: float | None = None
    started: float = field(default_factory=time.time)  # when those began, which a restart of the workers leaves be
    threshold: ThresholdSettings = field(default_factory=ThresholdSettings)
    cuda_graph: bool = True
    targets: Targets | None = None

    @property
    def objective(self) -> str:
        return choose_objective(self.settings, self.graph)

    @property
    def ends_at(self) -> float | None:
        """When --minutes are over. For 0 that is long ago, whatever a worker's clock says."""
        if not self.minutes:
            return self.minutes
        return self.started + 60 * self.minutes

    def id_dim(self, node_type: NodeType) -> int:
        """Returns the width of a type's learned id vectors, or 0 if it has none."""
        start = self.init_from[1] if self.init_from else None
        return id_dims(self.settings, self.graph, self.targets, start)[node_type]

    def estimate_in_feats(self) -> int:
        """Estimates the width of the first layer's input."""
        return input_width(self.graph, self.settings)
