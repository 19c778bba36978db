"""A small training step on any device, from parts that need neither files nor Ray."""

from dataclasses import replace

import torch

from partitioning.formats.types import EDGE_TYPE, NODE_TYPE
from pipeline.config.settings import TrainSettings
from pipeline.heads.labels import Classes
from pipeline.runtime.process_group import ProcessGroup
from pipeline.sampling.batches import LocalBatch
from pipeline.sampling.samplers import KeyedSampler
from pipeline.stores import Seeds
from pipeline.tasks.joint import JointObjective, JointSeeds
from pipeline.tasks.labels import Labels
from pipeline.tasks.supervised import label_task
from pipeline.tasks.unsupervised import walk_objective
from pipeline.tasks.walks import Walks
from pipeline.training.optimizer import DataParallelOptimizer, Schedule
from pipeline.training.step import TrainStep
from tests.pipeline.helpers import adjacency_of, new_model, ragged, store_of

BATCHES = [torch.arange(32), torch.arange(90, 97), torch.tensor([8]), torch.arange(40, 72)]


def local_batch(step, nodes, key):
    """This worker's slice of some nodes, with labels, on the step's device."""
    group = step.optimizer.group
    seeds = Seeds(NODE_TYPE, nodes, labels=nodes.int() % 3)
    if isinstance(step.task.objective, JointObjective):
        weights = torch.stack([nodes % 2 * 2.0, (nodes % 40 > 0).float()], 1)
        seeds = JointSeeds(NODE_TYPE, nodes, labels=seeds.labels, objective_weights=weights)
    seeds = seeds.map(lambda rows: rows.tensor_split(group.size)[group.rank])
    return LocalBatch(seeds.to(step.optimizer.weights.device), len(nodes), key)


def new_step(device, capture=False, *, loss=None, sampler=KeyedSampler, host="", bfloat16=False, **settings):
    """`loss` adds that --walk-loss. `host` may name the edges and the features, which then stay in host memory."""
    torch.manual_seed(0)
    device, group = torch.empty(0, device=device).device, ProcessGroup()
    settings = TrainSettings(
        **{"dim": 16, "dropout": 0.2, "fanouts": "5,4,3", "walk_loss": loss or "softmax"} | settings
    )
    table = torch.randn(200, 9).half().to("cpu" if "features" in host else device)
    store = store_of(lambda edges: sampler(edges.to("cpu" if "edges" in host else device)), ragged(), table, device)
    labels = Labels(Classes([0, 1, 2], False, None), torch.arange(200).int() % 3, torch.arange(200) % 2)
    task = label_task(labels, settings)
    if loss:
        degrees = adjacency_of(ragged()).degrees().tensor_split(group.size)[group.rank]
        walks = walk_objective(Walks((EDGE_TYPE,), degrees, degrees), settings, group, device)
        task = replace(task, objective=JointObjective(walks, settings.temperature))
    model, schedule = new_model(settings, 9, 3).to(device), Schedule(32, 0.01, settings.warmup_steps or 0)
    return TrainStep(DataParallelOptimizer(model, schedule, 0, group, bfloat16), task, store, capture)


def take_steps(step):
    """The sum of the losses, and the last gradient. Nothing makes the host wait between the steps."""
    for batch in [local_batch(step, nodes, key) for key, nodes in enumerate(BATCHES)]:
        step(batch)
    return step.optimizer.loss_sum.cpu(), step.optimizer.gradient.cpu()


def assert_same_steps(step, other):
    torch.testing.assert_close(take_steps(step), take_steps(other), rtol=1e-3, atol=1e-4)
