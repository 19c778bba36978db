"""The sections into which settings are grouped, in `--help-all`, in the reference and in a --config file."""

import dataclasses
from dataclasses import dataclass

from jobs.common.settings import LaunchSettings
from partitioning.io.settings import PartitionSettings, Settings
from pipeline.config.settings import ThresholdSettings, TrainSettings, WorkerSettings
from pipeline.nights.check_settings import CheckSettings


@dataclass(frozen=True)
class Section:
    """A group of settings.

    Args:
        key: What a --config file calls it.
        about: What its settings decide.
        names: Settings that are in it, separated by blanks.
        classes: Their settings are in it too, unless a section has them by name.
    """

    key: str
    about: str
    names: str = ""
    classes: tuple[type[Settings], ...] = ()


OTHER = Section("other", "the rest")
SECTIONS = (
    Section(
        "paths",
        "what is read and written",
        "nodes edges schema graph model embeddings targets init_from from_ name path out root config overwrite "
        "folder dry_run verify",
    ),
    Section("tables", "how tables become a graph", classes=(PartitionSettings,)),
    Section(
        "task",
        "what to learn",
        "question objective task target_type positive_class horizon static relation walk_loss walk_length "
        "temperature negatives",
    ),
    Section("model", "the network and its inputs", classes=(TrainSettings,)),
    Section(
        "training",
        "how it learns, and for how long",
        "epochs minutes trials patience max_steps batch_size batch_size_per_worker learning_rate id_learning_rate "
        "warmup_steps schedule dropout input_dropout id_dropout weight_decay metric class_weight inductive seed",
    ),
    Section(
        "results",
        "what is computed with a model",
        "predictions at id dst only type types all align_to recommend k top candidates include_linked approximate "
        "deepwalk max_nodes",
        classes=(ThresholdSettings,),
    ),
    Section("nights", "what `nightly` checks and keeps", "date keep force move_threshold", classes=(CheckSettings,)),
    Section(
        "machines",
        "where and how the work runs",
        "sampler precision cuda_graph checkpoint_seconds lock_seconds",
        classes=(LaunchSettings, WorkerSettings),
    ),
    Section(
        "sizing",
        "the graph and the machines that `plan` assumes",
        "num_nodes num_edges num_features num_scored disk_gb gpus gpu_memory_gb",
    ),
    Section("serving", "how `serve` listens", "host port replicas poll_seconds"),
    Section("submit", "a job on a Ray cluster", "command job_id deadline_seconds detach status logs stop"),
    Section("logging", "what is shown and recorded", "verbose quiet as_json report track track_dir"),
    OTHER,
)


def section_of(name: str) -> Section:
    """Returns the section of a setting, which is the same in every command."""
    for section in SECTIONS:
        if name in section.names.split():
            return section
    for section in SECTIONS:
        if any(field.name == name for settings in section.classes for field in dataclasses.fields(settings)):
            return section
    return OTHER
