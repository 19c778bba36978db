"""Trains a model: it puts together the optimizer, the step and validation, and runs the loop over them."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from partitioning.formats.checkpoint import LoopPosition
from partitioning.formats.manifest import Epoch, Scores
from partitioning.io import handover, log
from partitioning.io.machine import return_freed_memory
from pipeline.config.registry import TASKS
from pipeline.nn.matmul_backends import backend_for_pairs, fastest_backend, using_backend
from pipeline.nn.model import Model
from pipeline.runtime.device import has_bfloat16
from pipeline.runtime.memory import reusing_memory
from pipeline.stores import Seeds, Store, View
from pipeline.tasks.task import Evaluation
from pipeline.training.fit_encoders import fit_to_batches
from pipeline.training.loop import TrainingLoop
from pipeline.training.optimizer import DataParallelOptimizer, Schedule, plan_schedule
from pipeline.training.pretraining.features import start_feature_weights
from pipeline.training.refusals import check_batches
from pipeline.training.run import TrainingRun
from pipeline.training.runners import can_capture
from pipeline.training.step import TrainStep
from pipeline.training.validation import Validation

# Shares of the usual rates, whose noise would undo some of the pretraining.
_RATE_AFTER_PRETRAINING = 0.2
_ID_RATE_AFTER_PRETRAINING = 0.03

OpenView = Callable[[View, Seeds], tuple[Store, Seeds]]
"""Returns a view's store, and the seeds with any further inputs that the model needs of them there."""


@dataclass(frozen=True, kw_only=True)
class History:
    """How training went. The names are those of `ModelManifest`."""

    schedule: Schedule
    epochs: list[Epoch]
    best_epoch: int
    steps_per_epoch: int
    stopped_at_minutes: float | None
    cuda_graph: bool
    products: str | None

    @property
    def num_steps(self) -> int:
        return self.steps_per_epoch * len(self.epochs)

    def manifest_fields(self) -> dict[str, Any]:
        return vars(self.schedule) | {name: value for name, value in vars(self).items() if name != "schedule"}


def fit(
    run: TrainingRun,
    model: Model,
    open_view: OpenView,
    score_exactly: Callable[[Evaluation], Scores],
    logs_earlier_epochs: bool = False,
) -> History:
    """Trains to the end, from the run's checkpoint if it has one, and leaves the best weights in `model`. A collective.

    Args:
        run: The task, the settings and the worker.
        model: On the worker's device, with the task's head.
        open_view: Gives the stores to sample from.
        score_exactly: Scores the model as it is, for a validation that sampled neighbours cannot serve.
        logs_earlier_epochs: Whether a resumed run first logs the epochs that it has behind it.
    """
    spec = run.spec
    settings = spec.settings
    worker = run.worker
    store, seeds = open_view(run.task.split.training_view, run.task.seeds)
    task = replace(run.task, seeds=seeds)
    # A resumed run keeps the batch size and the matrix multiplication that it began with, whatever its workers are now.
    position = run.checkpoint.position if run.checkpoint else _starting_position(run, model)
    default_rate = TASKS[spec.objective].learning_rate
    if position.pretrained:
        default_rate *= _RATE_AFTER_PRETRAINING
        for node_type in worker.graph.manifest.relation_ends[str(task.relation)]:
            model.id_tables[node_type].learning_rate *= _ID_RATE_AFTER_PRETRAINING
    schedule = plan_schedule(settings, default_rate, position.workers, worker.group.total(len(seeds)))
    check_batches(worker, model, store, seeds, schedule.batch_size, task)
    if not run.checkpoint and not spec.init_from:
        fit_to_batches(model, task, store, schedule.batch_size, worker.group)
    if model.has_pretrained_ids:
        edge_type = worker.graph.predicted(task.relation).type
        start_feature_weights(model, task, edge_type, store, schedule.batch_size, worker.group)

    seeds_per_worker = math.ceil(schedule.batch_size / worker.group.size)
    capture = spec.cuda_graph and can_capture(model, task, store, seeds_per_worker)
    validation = task.split.validation
    validate: Callable[[], Scores] | None = None
    if validation and validation.evaluator.needs_exact_inference:
        validate = functools.partial(score_exactly, validation)
    elif validation:
        validate = _sampled_validation(run, model, validation, open_view, schedule.batch_size, capture)
    # Not every layer that DGL can call works in bfloat16.
    bfloat16 = settings.precision == "auto" and has_bfloat16(worker.device) and not settings.layer
    optimizer = DataParallelOptimizer(model, schedule, settings.weight_decay, worker.group, bfloat16)
    loop = TrainingLoop(TrainStep(optimizer, task, store, capture), spec, validate, run.checkpoints, position)
    handover.clear()  # the tables have been read
    return_freed_memory()
    run.clock.lap("loading")

    if logs_earlier_epochs:
        for number in range(len(position.epochs)):
            loop.log_epoch(number + 1)
    gpus = [worker.device] if worker.device.type == "cuda" else []
    with torch.random.fork_rng(gpus), using_backend(position.products), reusing_memory():  # a step may seed torch
        loop.run(run.checkpoint)
    run.clock.lap("epochs and validation")

    history = History(
        schedule=schedule,
        epochs=loop.position.epochs,
        best_epoch=loop.position.best_epoch,
        steps_per_epoch=loop.steps_per_epoch,
        stopped_at_minutes=spec.minutes if loop.out_of_time else None,
        cuda_graph=capture,
        products=None if gpus else position.products,
    )
    if history.num_steps < schedule.warmup_steps:
        log.warning(
            f"Training ended after {history.num_steps} steps, within its warm-up of {schedule.warmup_steps}. "
            "See --epochs and --warmup-steps."
        )
    return history


def _starting_position(run: TrainingRun, model: Model) -> LoopPosition:
    """All workers multiply matrices in the way that is fastest on the first."""
    group = run.worker.group
    bfloat16 = run.spec.settings.precision == "auto"
    backend = fastest_backend(run.worker, training=True, bfloat16=bfloat16)
    if backend == "torch" and model.has_pretrained_ids and run.worker.device.type == "cpu":
        edge_set = run.spec.graph.predicted(run.task.relation)
        backend = backend_for_pairs(edge_set.src.num_nodes * edge_set.dst.num_nodes, run.worker.cache, bfloat16)
    products = group.all_gather_object(backend)[0]
    return LoopPosition(workers=group.size, pretrained=model.has_pretrained_ids, products=products)


def _sampled_validation(
    run: TrainingRun, model: Model, validation: Evaluation, open_view: OpenView, batch_size: int, capture: bool
) -> Validation:
    seed_lists = []
    for own_seeds in validation.evaluator.seed_lists():
        store, seeds = open_view(validation.view, own_seeds)
        check_batches(run.worker, model, store, seeds, batch_size)
        seed_lists.append(seeds)
    return Validation(validation.evaluator, seed_lists, model, store, run.worker.group, batch_size, capture)
