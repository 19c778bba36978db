"""What a job asks its workers to train. It imports no torch, so that a driver starts quickly."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from partitioning.formats.graph import Graph
from partitioning.formats.manifest import ModelManifest
from partitioning.io import Folder, InputError
from partitioning.io.settings import flag
from pipeline.inference.spec import check_layer_named
from pipeline.settings import TrainSettings, WorkerSettings
from pipeline.sizing import Workload, estimate_input_width

SEEDS_PER_GPU = 512  # a step of fewer is mostly launches and the all-reduce, which more GPUs do not shorten
_SHAPE: tuple[str, ...] = ("aggregator", "fanouts", "dim", "lstm_dim", "degree_features", "feature_transform")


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
    baselines: bool = True  # whether to fit them, for the report
    cuda_graph: bool = True

    def estimate_in_feats(self) -> int:
        """Estimates the width of the first layer's input."""
        return estimate_input_width(self.graph.nodes, self.settings.degree_features)

    def useful_gpus(self, machine: WorkerSettings, memory: float) -> int | None:
        """Returns the most GPUs that make this run faster, on machines with `memory` bytes, or None for no limit."""
        memory = memory if machine.memory_gb is None else machine.memory_gb * 1e9
        fits = Workload.of(self.graph, self.estimate_in_feats()).fits_one_machine(memory)
        partitioned = machine.store == "partitioned" or (machine.store == "auto" and not fits)
        if self.settings.batch_size_per_worker or partitioned:
            return None
        return max(self.settings.batch_size // SEEDS_PER_GPU, 1)


def inherit_shape(
    settings: TrainSettings, named: Collection[str], folder: Folder, model: ModelManifest
) -> TrainSettings:
    """Returns `settings` with the architecture of the --init-from model.

    Refuses one that the user `named` otherwise.
    """
    before, inherited = TrainSettings(**model.settings), {}
    shape = _SHAPE
    if before.layer:
        check_layer_named(settings.layer, folder, model)
        shape += ("layer_options",)
    elif settings.layer:  # a class may go on from one of our aggregators, if their tensors agree
        shape = tuple(name for name in shape if name != "aggregator")
    for name in shape:
        given, needed = getattr(settings, name), getattr(before, name)
        if name not in named:
            inherited[name] = needed
        elif len(given) != len(needed) if name == "fanouts" else given != needed:
            raise InputError(f"--init-from {folder} has {flag(name)} {needed}, not {given}. Leave that flag out.")
    return replace(settings, **inherited)
