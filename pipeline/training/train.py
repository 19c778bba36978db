"""A worker's whole part in training: set up, run the loop, score the best weights exactly, and save them."""

import dataclasses
import functools
from typing import Any

import torch

from partitioning.errors import InputError
from partitioning.graph import TEST, VAL, Graph
from partitioning.progress import log
from partitioning.storage import Folder
from pipeline.model.sage import Sage
from pipeline.model.saved import Model
from pipeline.sampling.choice import choose_sampler
from pipeline.sampling.dgl_sampler import DglSampler
from pipeline.sampling.keyed import KeyedSampler
from pipeline.settings import TrainSettings, WorkerSettings
from pipeline.stores.adjacency import load_adjacency
from pipeline.stores.features import Encoding, Scaler, load_features
from pipeline.stores.replicated import ReplicatedStore
from pipeline.stores.view import View
from pipeline.training.checkpoint import Checkpoints
from pipeline.training.judging import judge_exact, judge_sampled
from pipeline.training.labels import read_labels
from pipeline.training.loop import Loop
from pipeline.training.objective import Judge
from pipeline.training.step import Learner, Step
from pipeline.training.supervised import LabelJudge, Supervised
from pipeline.worker import Worker

_MOST_VALIDATED = 200_000  # nodes after each epoch; the final scores are of all


def train(
    graph: Graph, out: Folder, run: str, settings: TrainSettings, machine: WorkerSettings, checkpoint_seconds: float
) -> dict[str, Any]:
    """Every worker runs this. The first writes the weights; its result is the content of the model's manifest."""
    worker = Worker.join(graph, machine)
    group, device, view = worker.group, worker.device, View()
    labels = read_labels(graph, worker.owners.shards, group)
    metric = settings.metric or ("micro_f1" if labels.classes.positive is None else "average_precision")
    if metric in ("roc_auc", "average_precision") and labels.classes.positive is None:
        raise InputError(f"--metric {metric} needs two classes. Use micro_f1 or macro_f1.")
    judges: dict[str, Judge] = {
        name: LabelJudge(labels, nodes)
        for name, split in (("val", VAL), ("test", TEST))
        if len(nodes := labels.nodes(split))
    }
    objective = Supervised(labels, settings.class_weight == "balanced", device)
    choice = choose_sampler(settings.sampler, device, graph.edges)
    log.info("Sampler: %s, because %s.", *choice)
    adjacency = load_adjacency(graph, worker.held, view, worker.cache)
    scaler = Scaler.fit(Encoding(degrees=not graph.features), graph, worker.owners.shards, view, adjacency, group)
    dtype = torch.float32 if settings.precision == "float32" else torch.float16
    table = load_features(graph, worker.held, scaler, view, adjacency, dtype, worker.cache).to(device)
    sampler = DglSampler(adjacency, group.rank) if choice.name == "dgl" else KeyedSampler(adjacency.to(device))
    store = ReplicatedStore(sampler, table, group, device)
    with torch.random.fork_rng([]):
        torch.manual_seed(settings.seed)
        network = Sage(settings, len(scaler.mean), len(labels.classes.names))
    objective.initialise(network)
    learner = Learner(network.to(device), settings.learning_rate or 0.01, settings.weight_decay, group)
    recipe = network.recipe(graph.manifest["max_degree"])
    validate = None
    if "val" in judges:
        nodes = judges["val"].nodes
        judge = LabelJudge(labels, nodes[:: -(-len(nodes) // _MOST_VALIDATED)].contiguous())
        validate = functools.partial(judge_sampled, judge, network, store, recipe, settings.batch_size, group)
    else:
        log.warning("No validation node has a label, so the last epoch's weights are kept. See --epochs.")
    if settings.batch_size < 128 * group.size > 256:
        log.info("A worker's share of a batch is small. --batch-size %d would use them better.", 512 * group.size)
    if not graph.features:
        log.warning("There are no features, so degrees stand in. They describe a node's role, not its community.")
    loop = Loop(
        Step(learner, objective, store, recipe), settings, validate, metric, Checkpoints(out, run), checkpoint_seconds
    )
    loop.run()
    position, steps = loop.position, loop.steps_per_epoch
    del loop, validate, store, sampler, table, adjacency
    model = Model(network, scaler)
    scores = judge_exact(judges, model, worker, view) if judges else {}
    return {
        "fingerprint": model.save(out) if group.rank == 0 else None,
        "settings": settings.values(TrainSettings),
        "encoding": dataclasses.asdict(scaler.encoding),
        **labels.classes.describe(),
        "metric": metric,
        "sampler": choice.name,
        "device": device.type,
        "workers": group.size,
        "steps_per_epoch": steps,
        "best_epoch": position.best_epoch,
        "epochs": position.epochs,
        "val": scores.get("val"),
        "test": scores.get("test"),
    }
