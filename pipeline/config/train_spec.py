"""What a job asks its workers to train. It imports no torch, so that a driver starts quickly."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from partitioning.formats.graph import Graph
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.types import NodeType, known_name
from partitioning.io import Folder, InputError
from partitioning.io.progress import log
from partitioning.tables.targets import Targets
from pipeline.config.settings import PRESETS, ThresholdSettings, TrainSettings, WorkerSettings
from pipeline.config.sizing import Workload, estimate_input_width

SEEDS_PER_GPU = 512  # a step of fewer is mostly launches and the all-reduce, which more GPUs do not shorten
_ID_BYTES_PER_GPU = 4e9  # with a copy and the graph, they fit a GPU of 16 GB
# What link prediction takes where the user has not chosen. docs/recommendations.md says how these were found.
LINK_DEFAULTS: dict[str, Any] = {"fanouts": (25,), "dim": 128, "temperature": 0.08, "id_dropout": 0.3, "patience": 2}
TIMED_LINK_DEFAULTS: dict[str, Any] = {"negatives": 4}
TARGETS_DEFAULTS: dict[str, Any] = {"dim": 64, "dropout": 0.3}  # a smaller model holds up better as times change
# With fewer than two training nodes for each feature, residual blocks learn those by heart. A preset then has these.
FEW_EXAMPLES: dict[str, Any] = {
    "architecture": "paper",
    "schedule": "constant",
    "learning_rate": 0.002,
    "degree_features": False,
    "dim": 256,
    "dropout": 0.5,
    "input_dropout": 0.5,
}
_LINK_BATCHES, _FEWEST_LINK_STEPS = (1024, 512, 256, 128), 32  # the largest batch that leaves an epoch so many steps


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
        return self.minutes and self.started + 60 * self.minutes

    def id_dim(self, node_type: NodeType) -> int:
        """Returns the width of a type's learned id vectors, or 0 if it has none."""
        if self.init_from:
            return self.init_from[1].encodings[node_type].id_dim
        nodes, settings = self.graph.node_sets[node_type], self.settings
        by_default = (
            self.graph.typed
            and not nodes.num_features
            and not nodes.categorical_columns
            and not nodes.timestamp_columns
        )
        # A vector that is trained on all rows of a targets table would show the earlier rows their future.
        by_default = by_default and not self.targets
        return (settings.id_dim or settings.dim) * {"on": True, "off": False, "auto": by_default}[
            settings.id_embeddings
        ]

    def estimate_in_feats(self) -> int:
        """Estimates the width of the first layer's input."""
        return estimate_input_width(self.graph, self.settings.degree_features, self.settings.quantile_codes)

    def useful_gpus(self, machine: WorkerSettings, memory: float) -> int | None:
        """Returns the most GPUs that make this run faster, on machines with `memory` bytes, or None for no limit."""
        memory = memory if machine.memory_gb is None else machine.memory_gb * 1e9
        fits = Workload.of(self.graph, self.estimate_in_feats()).fits_one_machine(memory)
        partitioned = machine.store == "partitioned" or (machine.store == "auto" and not fits)
        if self.settings.batch_size_per_worker or partitioned:
            return None
        id_bytes = sum(4 * self.id_dim(name) * nodes.num_nodes for name, nodes in self.graph.node_sets.items())
        if id_bytes:  # on several GPUs their rows are exchanged in every step, and the step cannot be captured
            return math.ceil(id_bytes / _ID_BYTES_PER_GPU)
        return max(self.settings.batch_size // SEEDS_PER_GPU, 1)


def choose_objective(settings: TrainSettings, graph: Graph) -> str:
    """Returns --objective, or else what the graph and the other flags suggest."""
    if settings.objective:
        return settings.objective
    if graph.typed and settings.relation:
        return "link"
    if settings.task or graph.labelled(settings.target_type):
        return "supervised"
    return "link" if graph.typed or graph.manifest.timed else "unsupervised"


def with_defaults(settings: TrainSettings, named: Collection[str], graph: Graph) -> TrainSettings:
    """Returns `settings` with the preset's values, or link prediction's, for those that the user has not `named`."""
    if (objective := choose_objective(settings, graph)) in ("link", "unsupervised") and PRESETS[settings.preset]:
        log.warning("--preset %s was chosen for learning from labels, and may do worse here.", settings.preset)
    preset, labelled = (
        PRESETS[settings.preset],
        objective in ("supervised", "both") and graph.labelled(settings.target_type),
    )
    if (
        preset
        and labelled
        and labelled.label_type
        and graph.manifest.node_types[labelled.type].split["train"] < 2 * labelled.num_features
    ):
        preset = preset | FEW_EXAMPLES
    settings = replace(settings, **{name: each for name, each in preset.items() if name not in named})
    if objective != "link":
        return settings
    edge_set = graph.predicted(settings.relation)
    defaults, edges = LINK_DEFAULTS | (TIMED_LINK_DEFAULTS if edge_set.timed else {}), edge_set.num_edges
    if not settings.batch_size_per_worker:
        defaults["batch_size"] = next(
            (size for size in _LINK_BATCHES if edges >= _FEWEST_LINK_STEPS * size), _LINK_BATCHES[-1]
        )
    return replace(settings, **{name: value for name, value in defaults.items() if name not in named})


def check_relations(settings: TrainSettings, graph: Graph) -> None:
    """Refuses flags about relations that do not fit the graph or the other flags."""
    if settings.relation and choose_objective(settings, graph) == "supervised":
        raise InputError("--relation is for learning from edges. Leave it out, or give --objective link or both.")
    if settings.task and choose_objective(settings, graph) in ("link", "unsupervised"):
        raise InputError(
            f"--task is for learning from labels. Leave it out, or --objective {choose_objective(settings, graph)}."
        )
    for name in settings.relation_fanouts or ():
        known_name(name, [edge_type[1] for edge_type in graph.edge_sets], "--relation-fanouts", graph.folder)
        if (count := len(settings.fanouts_of(name))) != len(settings.fanouts):
            raise InputError(
                f"--relation-fanouts gives {name} {count} layers, and --fanouts has {len(settings.fanouts)}. "
                "Give as many in both."
            )


def check_label_inputs(settings: TrainSettings, graph: Graph, targets: Targets | None) -> None:
    """Refuses --label-inputs where a label could not be kept from its own node, or from the past."""
    if settings.label_inputs and (targets or graph.manifest.timed):
        raise InputError(
            "--label-inputs does not go with times, since a label may be known only later. Leave it out, or give "
            "earlier outcomes as edges with their times."
        )
    if settings.label_inputs and choose_objective(settings, graph) != "supervised":
        raise InputError("--label-inputs needs labels, and --objective supervised. Leave it out.")


def for_targets(settings: TrainSettings, named: Collection[str]) -> TrainSettings:
    """Returns `settings` for learning from a targets table, with its defaults for those not `named`."""
    if settings.objective not in (None, "supervised") or settings.relation:
        raise InputError("--targets has labels to learn from. Leave out --objective and --relation, or else --targets.")
    if settings.inductive:
        raise InputError(
            "With --targets, training sees nothing after its last row, and nodes have no split. Leave out --inductive."
        )
    defaults = {name: value for name, value in TARGETS_DEFAULTS.items() if name not in named}
    return replace(settings, objective="supervised", **defaults)
