"""The start of a training run: join the other workers, read the task's examples, and find any checkpoint."""

from dataclasses import replace

from partitioning.formats.checkpoint import CheckpointFiles
from partitioning.io import InputError, Stopwatch, fingerprint
from partitioning.tables.pairs import PairTargets
from pipeline.config.registry import TASKS
from pipeline.config.settings import WorkerSettings
from pipeline.config.train_spec import TrainSpec
from pipeline.nn.layer_edits import import_digests, source_digest
from pipeline.stores import Worker
from pipeline.tasks.examples import Examples, labelled_nodes, target_examples
from pipeline.tasks.pairs import PairExamples, pair_examples, with_pair_views
from pipeline.tasks.task import Task
from pipeline.tasks.trained_on import TrainedOn
from pipeline.training.checkpoints import Checkpoints
from pipeline.training.refusals import check_memory, check_settings
from pipeline.training.run import TrainingRun
from pipeline.training.score_meaning import check_classes


def set_up(spec: TrainSpec, machine: WorkerSettings) -> TrainingRun:
    """Returns the run, or refuses one that could not finish. A collective."""
    clock = Stopwatch()
    in_feats = spec.estimate_in_feats()
    worker = Worker(spec.graph, machine, in_feats)
    check_settings(worker, spec)
    check_memory(worker, spec, in_feats)
    task, trained_on = _new_task(worker, spec)
    check_classes(spec, task)
    layer_source = source_digest(spec.settings.layer)
    layer_imports = import_digests(spec.settings.layer)
    files = CheckpointFiles(spec.checkpoints, _checkpoint_key(spec, layer_source, layer_imports))
    checkpoints = Checkpoints(files, worker)
    checkpoint = checkpoints.latest()
    if spec.minutes == 0 and not checkpoint:
        raise InputError(
            f"--minutes 0 finishes a run that was cut off, and {spec.checkpoints} has no checkpoint of this graph "
            "and these settings. Give the flags of that run, or more minutes."
        )
    return TrainingRun(
        spec=spec,
        worker=worker,
        task=task,
        trained_on=trained_on,
        checkpoints=checkpoints,
        checkpoint=checkpoint,
        layer_source=layer_source,
        layer_imports=layer_imports,
        clock=clock,
    )


def _new_task(worker: Worker, spec: TrainSpec) -> tuple[Task, TrainedOn]:
    """Builds the task of --objective, which scores nothing that --init-from was trained on.

    It also returns what the new model will have been trained on: that model's examples, and the task's.
    """
    entry = TASKS[spec.objective]
    trained_on = TrainedOn()
    if spec.init_from:
        trained_on = TrainedOn.read(*spec.init_from, spec.graph.manifest.fingerprint)
    if entry.from_labels:
        examples = trained_on.without_seen(worker, _examples(worker, spec))
        task = entry.load()(worker, spec.settings, examples)
        if isinstance(examples, PairExamples):
            task = with_pair_views(task, examples)
        target_split = examples.target_split
        if target_split and spec.init_from:
            target_split = trained_on.extended(target_split, spec.init_from[1].target_split)
        task = replace(task, split=replace(task.split, target_split=target_split))
        trained_on = trained_on.with_labels(worker, examples, spec.targets)
    else:
        task = entry.load()(worker, spec.settings)
    task = _with_flags_honoured(task, spec)
    if task.relation:
        edge_set = spec.graph.predicted(task.relation)
        view = task.split.training_view
        trained_on = trained_on.with_edges(worker, edge_set, view, scores_edges=not entry.from_labels)
    return task, trained_on


def _examples(worker: Worker, spec: TrainSpec) -> Examples:
    if isinstance(spec.targets, PairTargets):
        return pair_examples(worker, spec.targets)
    if spec.targets:
        return target_examples(worker, spec.targets)
    return labelled_nodes(worker, spec.settings)


def _with_flags_honoured(task: Task, spec: TrainSpec) -> Task:
    """Applies --metric and --inductive, so that they hold even for a task that does not know of them."""
    view = task.split.training_view
    if spec.settings.inductive and not view.inductive:
        view = replace(view, inductive=task.seeds.node_type)
    return replace(task, metric=spec.settings.metric or task.metric, split=replace(task.split, training_view=view))


def _checkpoint_key(spec: TrainSpec, layer_source: str | None, layer_imports: dict[str, str]) -> str:
    """Returns what a checkpoint must have been written under, to be resumed."""
    key = spec.run
    if layer_source:  # the class that --layer names may have been edited since
        key = fingerprint([key, layer_source, *layer_imports.values()])
    if spec.settings.class_weight:  # the head of an older release's checkpoint has the weights in its bias
        key = fingerprint([key, "calibrated"])
    return key
