"""All of the GPU path that a CPU can check. On a GPU, `python -m benchmarks.gpu` checks the rest."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import sagepipe
from pipeline.group import Group
from pipeline.model.sage import Sage
from pipeline.sampling.keyed import KeyedSampler
from pipeline.settings import TrainSettings
from pipeline.stores import placement
from pipeline.stores.replicated import ReplicatedStore
from pipeline.stores.table import FeatureTable
from pipeline.training.gpu_steps import CapturedStep
from pipeline.training.labels import Classes, Labels
from pipeline.training.step import Learner, Step
from pipeline.training.supervised import Supervised
from pipeline.training.unsupervised import Both, PaperLoss, SoftmaxLoss
from tests.gang import on_gang
from tests.graphs import ROOT
from tests.pipeline.helpers import adjacency_of, assert_same_weights, embed, ragged, train

cases = pytest.mark.parametrize(
    ("aggregator", "loss"), [("mean", None), ("gcn", None), ("mean", SoftmaxLoss), ("gcn", PaperLoss)]
)


def parts(aggregator="mean", loss=None, device="cpu", bfloat16=False):
    torch.manual_seed(0)
    device, adjacency, group = torch.device(device), adjacency_of(ragged()), Group()
    settings = TrainSettings(aggregator=aggregator, dim=16, dropout=0.2, fanouts="5,4,3")
    table = FeatureTable(torch.randn(200, 9).half().to(device), device)
    store = ReplicatedStore(KeyedSampler(adjacency.to(device)), table, group, 39)
    labels = Labels(Classes([0, 1, 2], False, None), torch.arange(200).int() % 3, torch.arange(200) % 2)
    objective = Supervised(labels, True, device)
    if loss:
        objective = Both(objective, loss(adjacency.degrees(), settings, group, device), 200, device)
    network = Sage(settings, 9, 3).to(device)
    return Learner(network, 0.01, 0, group), objective, store, network.recipe(39), bfloat16


def warmed_up(action):
    action()
    return action


def assert_same_steps(step, ordinary):
    for key, batch in enumerate([torch.arange(32), torch.arange(90, 97), torch.tensor([8]), torch.arange(40, 72)]):
        step(batch, key)
        ordinary(batch, key)
        torch.testing.assert_close(step.learner.loss_sum, ordinary.learner.loss_sum, rtol=1e-4, atol=0)
        torch.testing.assert_close(step.learner.weights.grad, ordinary.learner.weights.grad, rtol=1e-3, atol=1e-4)


@cases
def test_the_fixed_step_gives_the_ordinary_loss_and_gradients(aggregator, loss):
    step = CapturedStep(*parts(aggregator, loss), batch_size=32, record=warmed_up)
    assert_same_steps(step, Step(*parts(aggregator, loss)))


def fixed_on_a_worker():
    assert_same_steps(CapturedStep(*parts(), batch_size=32, record=warmed_up), Step(*parts()))
    return Group().size


def test_the_fixed_step_on_two_workers_with_uneven_shares():
    with on_gang(2) as gang:
        assert gang.run(fixed_on_a_worker) == [2, 2]


@cases
def test_the_fixed_step_never_waits_for_the_host(aggregator, loss):
    """A meta tensor has no values, so reading one, or a shape that depends on one, raises."""
    with pytest.raises((RuntimeError, NotImplementedError)):
        Step(*parts(aggregator, loss, "meta")).load_share(torch.arange(32, device="meta"), 0)
    CapturedStep(*parts(aggregator, loss, "meta"), batch_size=32).differentiate_fixed()


def test_the_fused_update_is_adamw():
    learner = Learner(Sage(TrainSettings(dim=8), 5, 3), 0.02, 0.3, Group())
    theirs = learner.weights.clone()
    adam = torch.optim.AdamW([theirs], 0.02, weight_decay=0.3)
    for seed in range(5):
        theirs.grad = learner.weights.grad.normal_(generator=torch.Generator().manual_seed(seed)).clone()
        adam.step()
        learner.update()
    torch.testing.assert_close(learner.weights, theirs)


def test_a_failed_capture_is_said_and_changes_nothing(said):
    def record(action):
        action()
        if action.__name__ == "update":
            raise RuntimeError("operation not permitted when stream is capturing")
        return action

    assert_same_steps(CapturedStep(*parts(loss=PaperLoss), batch_size=32, record=record), Step(*parts(loss=PaperLoss)))
    assert said.text.count("could not be captured") == 1


@pytest.mark.parametrize("aggregator", ["mean", "gcn", "pool", "meanpool", "lstm", "attention"])
def test_bfloat16_stays_close_to_float32(aggregator):
    narrow, wide = (Step(*parts(aggregator, SoftmaxLoss, bfloat16=bfloat16)) for bfloat16 in (True, False))
    for step in (narrow, wide):
        step(torch.arange(100), 0)
    assert 0 < abs(narrow.learner.loss_sum / wide.learner.loss_sum - 1) < 0.01
    assert torch.cosine_similarity(narrow.learner.weights.grad, wide.learner.weights.grad, 0) > 0.95


@pytest.mark.parametrize("sampler", ["dgl", "keyed"])
def test_both_placements_give_one_result(graph, tmp_path, monkeypatch, said, sampler):
    train(graph, tmp_path / "device", sampler=sampler, batch_size=50)
    vectors = embed(graph, tmp_path / "device", tmp_path / "out")["embedding"]
    assert "stay in host memory" not in said.text
    monkeypatch.setattr(placement, "free_memory", lambda device: 1000)
    train(graph, tmp_path / "host", sampler=sampler, batch_size=50)
    assert "The edges (0.0 GB) stay in host memory" in said.text
    assert_same_weights(tmp_path / "device", tmp_path / "host")
    np.testing.assert_array_equal(embed(graph, tmp_path / "host", tmp_path / "again")["embedding"], vectors)


def test_a_full_gpu_names_the_sizes_and_the_settings(graph, tmp_path, monkeypatch):
    def full(*_):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    monkeypatch.setattr(Sage, "forward", full)
    with pytest.raises(sagepipe.SagepipeError, match=r"edges take .* GB.*--placement host.*--batch-size.*2\.00 GiB"):
        train(graph, tmp_path / "model")


def test_the_gpu_benchmark_runs_small_without_what_a_bare_gpu_machine_lacks():
    absent = ["ray", "dgl", "pydantic", "duckdb", "numba", "click", "rich", "sklearn", "safetensors"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); from benchmarks.gpu import main; sys.exit(main())"
    flags = [] if torch.cuda.is_available() else ["--device", "cpu", "--scale", "0.004", "--epochs", "2"]
    result = subprocess.run([sys.executable, "-c", code, *flags], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "fed by our keyed sampler" in result.stdout
