"""What a worker of `benchmarks.scale` counts and times of its training steps."""

import contextlib
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast
from unittest import mock

import torch

from benchmarks.workers import counting_loopback
from partitioning.formats.graph import Graph
from partitioning.formats.manifest import Encoding
from partitioning.formats.types import NODE_TYPE
from partitioning.io import Folder
from pipeline.config.settings import TrainSettings, WorkerSettings
from pipeline.encoders.columns import ColumnSchema
from pipeline.encoders.node_encoder import NodeEncoder
from pipeline.nn.graphsage import GraphSAGE
from pipeline.nn.model import Model
from pipeline.sampling.batches import Batches, LocalBatch
from pipeline.sampling.samplers import SamplerChoice
from pipeline.stores import View, Worker, open_store
from pipeline.stores.partitioned import PartitionedStore
from pipeline.tasks.examples import labelled_nodes
from pipeline.tasks.supervised import supervised_task
from pipeline.training.optimizer import DataParallelOptimizer, Schedule
from pipeline.training.step import TrainStep

SETTINGS = TrainSettings()
WARM_UP = 5
_COLLECTIVES = "all_reduce", "broadcast", "all_to_all_single", "all_gather_object"


def new_step(graph_folder: Path, settings: WorkerSettings) -> TrainStep:
    """Returns the default training step, without the scaler, whose fitting would only take time."""
    worker = Worker(graph := Graph.open(Folder(graph_folder)), settings)
    task = supervised_task(worker, SETTINGS, labelled_nodes(worker, SETTINGS))
    width = graph.nodes.num_features
    encoders = {NODE_TYPE: NodeEncoder(ColumnSchema(numbers=["x"] * width), Encoding())}
    sampler = SamplerChoice("keyed" if worker.partitioned else "dgl", "")
    store = open_store(worker, View(), encoders, sampler.new_sampler, torch.float16)
    torch.manual_seed(0)
    layers = GraphSAGE({NODE_TYPE: width}, SETTINGS)
    task.head.reset_parameters()
    model = Model(encoders, layers, task.head)
    return TrainStep(DataParallelOptimizer(model, Schedule(SETTINGS.batch_size, 0.01), 0, worker.group), task, store)


def _batches(step: TrainStep, count: int) -> list[LocalBatch]:
    """Returns up to `count` full batches."""
    batches = Batches(step.loader.store, step.task.seeds, SETTINGS.batch_size, (0,), shuffle=True)
    return [batches[number] for number in range(min(count, max(len(batches) - 1, 1)))]


@contextlib.contextmanager
def _counting_collectives() -> Iterator[list[Any]]:
    with contextlib.ExitStack() as patches:
        yield [
            patches.enter_context(mock.patch.object(torch.distributed, name, wraps=getattr(torch.distributed, name)))
            for name in _COLLECTIVES
        ]


def count_steps(graph: Path, settings: WorkerSettings) -> dict[str, float]:
    """Returns the collectives of a step after the first, and the bytes that all workers send in one."""
    step = new_step(graph, settings)
    batches, calls = _batches(step, 40), []
    taken = step.run_steps(batches, range(len(batches)))
    next(taken)
    with counting_loopback() as sent:
        for _ in batches[1:-2]:  # the last two have less to load ahead
            with _counting_collectives() as mocks:
                next(taken)
            calls.append(sum(each.call_count for each in mocks))
    list(taken)
    return {"mean": statistics.mean(calls), "most": max(calls), "bytes": sent() / len(calls)}


def feature_bytes(graph: Path, settings: WorkerSettings) -> float:
    """Returns the bytes that all workers send for a batch's features, requests included."""
    batches, total = _batches(step := new_step(graph, settings), 20), 0
    loader, group = step.loader, cast(PartitionedStore, step.loader.store).feature_exchange.group
    for batch in batches:
        sampled = loader.sample(loader.take_seeds(batch))
        total -= group.bytes_sent
        loader.fetch_features(sampled)
        total += group.bytes_sent
    return group.total(total) / len(batches)


def step_seconds(graph: Path, settings: WorkerSettings, steps: int = 60) -> float:
    """Returns the mean time of a step, after a few."""
    step = new_step(graph, settings)
    batches = _batches(step, WARM_UP + steps)
    clock = [time.perf_counter() for _ in step.run_steps(batches, range(len(batches)))]
    return (clock[-1] - clock[WARM_UP - 1]) / (len(clock) - WARM_UP)
