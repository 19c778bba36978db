"""A worker's whole part in training: set up, run the loop, score the best weights exactly, and save them."""

import dataclasses
import functools
from typing import Any

import pyarrow as pa
import torch

from partitioning.errors import InputError
from partitioning.progress import Stopwatch, log
from pipeline.evaluation.layout import Map
from pipeline.inference.spread import COLLAPSED, Spread
from pipeline.model.profile import profile_of
from pipeline.model.sage import AGGREGATORS, Sage
from pipeline.model.saved import Model
from pipeline.sampling.choice import choose_sampler
from pipeline.settings import TrainSettings, WorkerSettings
from pipeline.stores.adjacency import load_adjacency
from pipeline.stores.encoding import fit_encoding
from pipeline.stores.features import Scaler
from pipeline.stores.opening import open_store
from pipeline.stores.placement import explaining_out_of_memory
from pipeline.training.checkpoint import Checkpoints
from pipeline.training.gpu_steps import choose_step
from pipeline.training.judging import judge_exact, judge_sampled
from pipeline.training.labels import NO_CLASSES
from pipeline.training.loop import Loop
from pipeline.training.order import TrainOrder
from pipeline.training.reporting import MapJudge, baselines
from pipeline.training.step import Learner
from pipeline.training.task import Task, plan_task
from pipeline.worker import Worker

_COLLAPSED_WALKS = 0.02  # a rare class may rightly leave most nodes together, but walks may not


def train(order: TrainOrder, machine: WorkerSettings) -> tuple[dict[str, Any], Map] | None:
    """Every worker runs this. The first writes the weights, and returns their manifest's content and a map."""
    settings, clock = order.settings, Stopwatch()
    worker = Worker.join(order.graph, machine, settings.dim)
    _check(worker, settings)
    task = plan_task(worker, settings)
    model = _new_model(worker, task, order)
    spread, mapped = Spread(settings.dim, worker.device), MapJudge(worker)
    with explaining_out_of_memory(worker, "lower --batch-size or --fanouts"):
        history = _fit(worker, task, model, order, clock)
        scores = judge_exact(task.judges | {"map": mapped}, model, worker, task.judged_view, spread)
    collapsed = COLLAPSED if task.name == "supervised" else _COLLAPSED_WALKS
    scored = {"val": scores.get("val"), "test": scores.get("test"), "spread": spread.total(worker.group, collapsed)}
    clock.lap("exact scores")
    if worker.group.rank:
        return None
    content = {
        "fingerprint": model.save(order.out),
        "settings": settings.values(TrainSettings),
        "encoding": dataclasses.asdict(model.scaler.encoding),
        **(task.classes.describe() if task.classes else NO_CLASSES),
        "objective": task.name,
        "metric": task.metric,
        "learning_rate": settings.learning_rate or task.learning_rate,
        "device": worker.device.type,
        "workers": worker.group.size,
        "store": "partitioned" if worker.partitioned else "replicated",
        "baselines": baselines(worker, task.labels, model.scaler.encoding) if task.labels and order.report else {},
        "stage_seconds": clock.laps,
    }
    return content | history | scored, mapped.map()


def _check(worker: Worker, settings: TrainSettings) -> None:
    graph, workers = worker.graph, worker.group.size
    if graph.weighted and not AGGREGATORS[settings.aggregator].takes_weights:
        able = ", ".join(name for name, layer in AGGREGATORS.items() if layer.takes_weights)
        raise InputError(
            f"--aggregator {settings.aggregator} cannot honour the edge weights of {graph.folder}. Use one of {able}, "
            "or partition without --weight-column."
        )
    if settings.batch_size < 128 * workers > 256:
        log.info("A worker's share of a batch is small. --batch-size %d would use them better.", 512 * workers)


def _new_model(worker: Worker, task: Task, order: TrainOrder) -> Model:
    graph, settings, start = worker.graph, order.settings, order.start and Model.load(*order.start)
    choices = settings.degree_features, settings.feature_transform == "log"
    encoding = (
        start.scaler.encoding if start else fit_encoding(graph, worker.shards, task.view.hidden, worker.group, *choices)
    )
    adjacency = load_adjacency(graph, worker.held, task.view, worker.cache)
    scaler = Scaler.fit(encoding, graph, worker.shards, task.view, adjacency, worker.group)
    names = task.classes.names if task.classes else []
    with torch.random.fork_rng([]):
        torch.manual_seed(settings.seed)
        network = Sage(settings, len(scaler.mean), len(names))
    if network.head and task.head_bias is not None:
        network.head.bias.data.copy_(task.head_bias)
    if start and order.start:
        network.inherit(start.network, names, order.start[1]["classes"] or [])
    return Model(network, scaler, torch.from_numpy(profile_of(graph, encoding.vocabularies, task.view.hidden)))


def _fit(worker: Worker, task: Task, model: Model, order: TrainOrder, clock: Stopwatch) -> dict[str, Any]:
    """Leaves the best weights in `model`. The stores end with it, which makes room for exact inference."""
    settings, checkpoints = order.settings, Checkpoints(order.out, order.run)
    network, group = model.network.to(worker.device), worker.group
    sampler = choose_sampler(settings.sampler, worker.device, worker.graph.edges, worker.partitioned)
    log.info("Sampler: %s, because %s.", *sampler)
    dtype = torch.float32 if settings.precision == "float32" else torch.float16
    opened = functools.partial(open_store, worker, scaler=model.scaler, sampler=sampler.name, dtype=dtype)
    store, validate = opened(task.view), None
    if task.epoch_judge:
        judged = store if task.judged_view.key == task.view.key else opened(task.judged_view)
        arguments = task.epoch_judge, network, judged, settings.batch_size, group
        validate = functools.partial(judge_sampled, *arguments)
    else:
        why = "No validation node has a label" if task.classes else "There are too few edges to hold any out"
        log.warning("%s, so the last epoch's weights are kept. See --epochs.", why)
    learner = Learner(network, settings.learning_rate or task.learning_rate, settings.weight_decay, group)
    step = choose_step(learner, task.objective, store, sampler.name, settings)
    loop = Loop(step, settings, validate, task.metric, checkpoints, order.checkpoint_seconds)
    pa.default_memory_pool().release_unused()  # the tables have been read
    clock.lap("loading")
    loop.run()
    clock.lap("epochs and validation")
    return {
        "sampler": sampler.name,
        "steps_per_epoch": loop.steps_per_epoch,
        "best_epoch": loop.position.best_epoch,
        "epochs": loop.position.epochs,
    }
