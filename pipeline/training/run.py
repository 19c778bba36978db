"""What one worker knows of a training run before it has a model."""

from dataclasses import dataclass

from partitioning.io import Stopwatch
from pipeline.config.train_spec import TrainSpec
from pipeline.stores import Worker
from pipeline.tasks.task import Task
from pipeline.tasks.trained_on import TrainedOn
from pipeline.training.checkpoints import Checkpoint, Checkpoints


@dataclass(frozen=True, kw_only=True)
class TrainingRun:
    """Every step of `pipeline.workflows.train` gets this, and none changes it but by timing itself on the `clock`."""

    spec: TrainSpec
    worker: Worker
    task: Task
    trained_on: TrainedOn  # this run's training examples, and those of the models before it
    checkpoints: Checkpoints
    checkpoint: Checkpoint | None  # from which it resumes
    layer_source: str | None  # this and the next are digests of the code of --layer, as it was when the run began
    layer_imports: dict[str, str]
    clock: Stopwatch

    @property
    def has_own_times(self) -> bool:
        """Whether each training example is asked about at a time of its own."""
        return self.task.seeds.times is not None
