"""A worker's whole part in training: set up, run the loop, score the best weights exactly, and save them."""

import dataclasses
import functools
from typing import Any

import pyarrow as pa
import torch

from partitioning.errors import InputError
from partitioning.inventory import WEIGHTS
from partitioning.machine import machine_memory
from partitioning.manifest import fingerprint
from partitioning.progress import Stopwatch, log
from pipeline.device import has_bfloat16
from pipeline.evaluation.layout import Map
from pipeline.inference.spread import COLLAPSED, Spread
from pipeline.model.imported import source_digest
from pipeline.model.profile import profile_of
from pipeline.model.sage import AGGREGATORS, Sage, try_layer
from pipeline.model.saved import Model
from pipeline.sampling.choice import choose_sampler
from pipeline.settings import TrainSettings, WorkerSettings
from pipeline.stores.adjacency import load_adjacency
from pipeline.stores.encoding import fit_encoding
from pipeline.stores.features import Scaler
from pipeline.stores.opening import open_store
from pipeline.stores.placement import explaining_out_of_memory
from pipeline.training.checkpoint import Checkpoint, Checkpoints
from pipeline.training.judging import Validation, judge_exact
from pipeline.training.labels import NO_CLASSES
from pipeline.training.learner import Learner
from pipeline.training.loop import Loop, Position
from pipeline.training.order import TrainOrder
from pipeline.training.reporting import MapJudge, baselines
from pipeline.training.runners import can_capture
from pipeline.training.schedule import plan_schedule
from pipeline.training.step import Step
from pipeline.training.task import Task, plan_task
from pipeline.worker import Worker

_COLLAPSED_WALKS = 0.02  # a rare class may rightly leave most nodes together, but walks may not
# Of the weights: themselves, the gradient, two moments and the best so far, and four of those twice more while saving.
_COPIES_ON_HOST = {"cpu": 13, "cuda": 12}


def train(order: TrainOrder, machine: WorkerSettings) -> tuple[dict[str, Any], Map] | None:
    """Every worker runs this. The first writes the weights, and returns their manifest's content and a map."""
    settings, clock = order.settings, Stopwatch()
    worker = Worker.join(order.graph, machine, settings.dim, inputs := order.inputs())
    _check(worker, settings)
    _check_memory(worker, settings, inputs)
    task = plan_task(worker, settings)
    # The class that --layer names may have been edited since a checkpoint was written.
    run = fingerprint([order.run, source]) if (source := source_digest(settings.layer)) else order.run
    checkpoints = Checkpoints(order.checkpoints, run)
    checkpoint = worker.group.objects(checkpoints.latest() if worker.group.rank == 0 else None)[0]
    spread, mapped = Spread(settings.dim, worker.device), MapJudge(worker)
    with explaining_out_of_memory(worker, "lower --batch-size, --fanouts or --dim"):
        model = _new_model(worker, task, order, checkpoint)
        history = _fit(worker, task, model, order, clock, checkpoints, checkpoint)
        scores = judge_exact(task.judges | {"map": mapped}, model, worker, task.judged_view, spread)
    collapsed = COLLAPSED if task.name == "supervised" else _COLLAPSED_WALKS
    scored = {"val": scores.get("val"), "test": scores.get("test"), "spread": spread.total(worker.group, collapsed)}
    clock.lap("exact scores")
    if worker.group.rank:
        return None
    with order.out.recording() as files:
        model.save(order.out)
    content = {
        "fingerprint": files[WEIGHTS]["sha256"][:32],
        "contents": files,
        "settings": settings.values(TrainSettings),
        "layer_source": source,
        "encoding": dataclasses.asdict(model.scaler.encoding),
        **(task.classes.describe() if task.classes else NO_CLASSES),
        "objective": task.name,
        "metric": task.metric,
        "device": worker.device.type,
        "workers": worker.group.size,
        "store": "partitioned" if worker.partitioned else "replicated",
        "baselines": baselines(worker, task.labels, model.scaler.encoding) if task.labels and order.report else {},
        "stage_seconds": clock.laps,
    }
    return content | history | scored, mapped.map()


def _check(worker: Worker, settings: TrainSettings) -> None:
    graph, workers = worker.graph, worker.group.size
    if not try_layer(settings, worker.device).takes_weights and graph.weighted:
        able = ", ".join(name for name, layer in AGGREGATORS.items() if layer.takes_weights)
        chosen = f"--layer {settings.layer}" if settings.layer else f"--aggregator {settings.aggregator}"
        raise InputError(
            f"{chosen} cannot honour the edge weights of {graph.folder}. Use one of the aggregators {able}, or a layer "
            "whose `forward` takes `edge_weight`, or partition without --weight-column."
        )
    if not settings.batch_size_per_worker and settings.batch_size < 128 * workers > 256:
        log.info("A worker's share of a batch is small. --batch-size-per-worker 512 would use them better.")


def _scaler(worker: Worker, task: Task, settings: TrainSettings, start: Model | None) -> Scaler:
    graph, choices = worker.graph, (settings.degree_features, settings.feature_transform == "log")
    encoding = (
        start.scaler.encoding if start else fit_encoding(graph, worker.shards, task.view.hidden, worker.group, *choices)
    )
    adjacency = load_adjacency(graph, worker.held, task.view, worker.cache)
    return Scaler.fit(encoding, graph, worker.shards, task.view, adjacency, worker.group)


def _new_model(worker: Worker, task: Task, order: TrainOrder, checkpoint: Checkpoint | None) -> Model:
    graph, settings, start = worker.graph, order.settings, order.start and Model.load(*order.start)
    scaler = (checkpoint and checkpoint.scaler) or _scaler(worker, task, settings, start)
    names = task.classes.names if task.classes else []
    with torch.random.fork_rng([]):
        torch.manual_seed(settings.seed)
        network = Sage(settings, len(scaler.mean), len(names))
    if network.head and task.head_bias is not None:
        network.head.bias.data.copy_(task.head_bias)
    if start and order.start:
        network.inherit(start.network, names, order.start[1]["classes"] or [])
    return Model(network, scaler, torch.from_numpy(profile_of(graph, scaler.encoding.vocabularies, task.view.hidden)))


def _check_memory(worker: Worker, settings: TrainSettings, inputs: int) -> None:
    """Refuses a model that could not be trained here, before the kernel would end the process for it."""
    matrices = 1 if settings.layer or settings.aggregator == "gcn" else 2  # of a layer, at the least
    weights = matrices * settings.dim * (inputs + settings.dim * (len(settings.fanouts) - 1))
    if (needed := 4 * weights * _COPIES_ON_HOST[worker.device.type]) > (memory := machine_memory()):
        raise InputError(
            f"The model has {weights:,} weights or more. With Adam's moments and a checkpoint, training needs "
            f"{needed / 1e9:.1f} GB, and this machine allows {memory / 1e9:.1f} GB. Lower --dim, or use fewer layers."
        )


def _fit(
    worker: Worker,
    task: Task,
    model: Model,
    order: TrainOrder,
    clock: Stopwatch,
    checkpoints: Checkpoints,
    checkpoint: Checkpoint | None,
) -> dict[str, Any]:
    """Leaves the best weights in `model`. The stores end with it, which makes room for exact inference."""
    settings, network, group = order.settings, model.network.to(worker.device), worker.group
    sampler = choose_sampler(settings.sampler, worker.device, worker.graph.edges, worker.partitioned)
    log.info("Sampler: %s, because %s.", *sampler)
    dtype = torch.float32 if settings.precision == "float32" else torch.float16
    opened = functools.partial(open_store, worker, scaler=model.scaler, sampler=sampler.name, dtype=dtype)
    store, validate = opened(task.view), None
    # A resumed run keeps the batch that it began with, however many workers it has now.
    workers = Position(**checkpoint.position).workers if checkpoint else group.size
    schedule = plan_schedule(settings, task.learning_rate, workers, len(task.objective.seeds))
    capture = order.cuda_graph and can_capture(network, store, -(-schedule.batch_size // group.size))
    if task.epoch_judge:
        judged = store if task.judged_view.key == task.view.key else opened(task.judged_view, beside=store)
        validate = Validation(task.epoch_judge, network, judged, group, schedule.batch_size, capture)
    # Not every layer that DGL can call works in bfloat16.
    bfloat16 = settings.precision == "auto" and has_bfloat16(worker.device) and not settings.layer
    step = Step(Learner(network, schedule, settings.weight_decay, group, bfloat16), task.objective, store, capture)
    loop = Loop(
        step,
        settings,
        validate,
        task.metric,
        functools.partial(checkpoints.save, model.scaler),
        order.checkpoint_seconds,
    )
    pa.default_memory_pool().release_unused()  # the tables have been read
    clock.lap("loading")
    with torch.random.fork_rng([worker.device] if worker.device.type == "cuda" else []):  # a step may seed torch
        loop.run(checkpoint)
    clock.lap("epochs and validation")
    if (steps := loop.steps_per_epoch * len(loop.position.epochs)) < schedule.warmup_steps:
        log.warning(
            "Training ended after %d steps, within its warm-up of %d. See --epochs and --warmup-steps.",
            steps,
            schedule.warmup_steps,
        )
    return {
        **dataclasses.asdict(schedule),
        "sampler": sampler.name,
        "cuda_graph": capture,
        "steps_per_epoch": loop.steps_per_epoch,
        "best_epoch": loop.position.best_epoch,
        "epochs": loop.position.epochs,
    }
