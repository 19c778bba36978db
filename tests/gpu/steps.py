"""A small training step on any device, from parts that need neither files nor Ray."""

import torch

from pipeline.group import Group
from pipeline.model.sage import Sage
from pipeline.sampling.keyed import KeyedSampler
from pipeline.settings import TrainSettings
from pipeline.stores.replicated import ReplicatedStore
from pipeline.stores.table import FeatureTable
from pipeline.training.labels import Classes, Labels
from pipeline.training.learner import Learner
from pipeline.training.schedule import Schedule
from pipeline.training.step import Step
from pipeline.training.supervised import Supervised
from pipeline.training.unsupervised import Both
from tests.pipeline.helpers import adjacency_of, ragged

BATCHES = [torch.arange(32), torch.arange(90, 97), torch.tensor([8]), torch.arange(40, 72)]


def new_step(device, capture=False, *, loss=None, sampler=KeyedSampler, host="", bfloat16=False, **settings):
    """`host` may name the edges and the features, which then stay in host memory."""
    torch.manual_seed(0)
    device, adjacency, group = torch.empty(0, device=device).device, adjacency_of(ragged()), Group()
    settings = TrainSettings(**{"dim": 16, "dropout": 0.2, "fanouts": "5,4,3"} | settings)
    table = FeatureTable(torch.randn(200, 9).half().to("cpu" if "features" in host else device), device)
    store = ReplicatedStore(sampler(adjacency.to("cpu" if "edges" in host else device)), table, group, 39)
    labels = Labels(Classes([0, 1, 2], False, None), torch.arange(200).int() % 3, torch.arange(200) % 2)
    objective = Supervised(labels, False, device)
    if loss:
        objective = Both(objective, loss(adjacency.degrees(), settings, group, device), 200, device)
    schedule = Schedule(32, 0.01, settings.warmup_steps or 0)
    return Step(Learner(Sage(settings, 9, 3).to(device), schedule, 0, group, bfloat16), objective, store, capture)


def take_steps(step):
    """The sum of the losses, and the last gradient. Nothing makes the host wait between the steps."""
    for key, batch in enumerate([batch.to(step.learner.weights.device) for batch in BATCHES]):
        step(batch, key)
    return step.learner.loss_sum.cpu(), step.learner.weights.grad.cpu()


def assert_same_steps(step, other):
    torch.testing.assert_close(take_steps(step), take_steps(other), rtol=1e-3, atol=1e-4)
