"""The batch and the learning rate that follow the number of workers."""

import pytest
import torch

import sagepipe
from pipeline.config.settings import TrainSettings
from pipeline.runtime.process_group import ProcessGroup
from pipeline.training.optimizer import WARMUP_STEPS, DataParallelOptimizer, Schedule, plan_schedule
from tests.pipeline.helpers import manifest, new_model, train, train_until_its_first_checkpoint
from tests.worker_group import on_worker_group

SETTINGS = {"sampler": "keyed", "precision": "float32", "epochs": 3}


@pytest.mark.parametrize(
    ("settings", "workers", "seeds", "expected"),
    [
        ({}, 16, 10**6, Schedule(512, 0.01, 0)),
        ({"batch_size_per_worker": 512}, 1, 10**6, Schedule(512, 0.01, 0)),
        ({"batch_size_per_worker": 512}, 16, 10**6, Schedule(8192, 0.04, WARMUP_STEPS)),
        ({"batch_size_per_worker": 512}, 16, 2048, Schedule(2048, 0.02, WARMUP_STEPS)),
        ({"batch_size_per_worker": 512}, 16, 100, Schedule(512, 0.01, 0)),
        ({"batch_size_per_worker": 64, "learning_rate": 0.5, "warmup_steps": 0}, 4, 10**6, Schedule(256, 1.0, 0)),
    ],
)
def test_batch_and_rate_follow_the_workers(settings, workers, seeds, expected):
    assert plan_schedule(TrainSettings(**settings), 0.01, workers, seeds) == expected


@pytest.mark.parametrize("warmup", [0, 3])
def test_the_fused_update_is_adamw_with_a_linear_warm_up(warmup):
    optimizer = DataParallelOptimizer(
        new_model(TrainSettings(dim=8), 5, 3), Schedule(1, 0.02, warmup), 0.3, ProcessGroup()
    )
    theirs = optimizer.weights.clone()
    adam = torch.optim.AdamW([theirs], 0.02, weight_decay=0.3)
    rates = torch.optim.lr_scheduler.LinearLR(adam, 1 / max(warmup, 1), total_iters=max(warmup - 1, 1))
    for seed in range(5):
        theirs.grad = optimizer.gradient.normal_(generator=torch.Generator().manual_seed(seed)).clone()
        adam.step()
        rates.step()
        optimizer.update()
    torch.testing.assert_close(optimizer.weights, theirs)


def test_the_average_counts_later_steps_for_more_and_leaves_training_its_own_weights():
    schedule = Schedule(1, 0.02, averages_weights=True)
    optimizer = DataParallelOptimizer(new_model(TrainSettings(dim=8), 5, 3), schedule, 0, ProcessGroup())
    steps = []
    for seed in range(6):
        optimizer.gradient.normal_(generator=torch.Generator().manual_seed(seed))
        optimizer.update()
        steps.append(optimizer.weights.clone())
    shares = torch.tensor([float(step * (step + 1)) for step in range(1, 7)])
    with optimizer.weights_to_keep():
        torch.testing.assert_close(optimizer.weights, shares @ torch.stack(steps) / shares.sum())
    assert torch.equal(optimizer.weights, steps[-1])


def test_two_workers_take_the_steps_of_one_with_their_batch_and_rate(graph, tmp_path):
    with on_worker_group(2):
        two = train(graph, tmp_path / "two", batch_size_per_worker=16, **SETTINGS)
    scaled = {"batch_size": 32, "learning_rate": 0.01 * 2**0.5, "warmup_steps": WARMUP_STEPS}
    assert two["losses"] == pytest.approx(train(graph, tmp_path / "one", **scaled, **SETTINGS)["losses"], rel=1e-4)
    assert {key: manifest(tmp_path / "two")[key] for key in scaled} == pytest.approx(scaled)


def test_a_run_that_resumes_on_other_workers_keeps_its_batch(graph, tmp_path):
    settings = SETTINGS | {"batch_size_per_worker": 16}
    unbroken = train(graph, tmp_path / "unbroken", **settings)
    train_until_its_first_checkpoint(graph, tmp_path / "resumed", **settings)
    with on_worker_group(2):
        resumed = train(graph, tmp_path / "resumed", **settings)
    assert (resumed["workers"], resumed["steps_per_epoch"]) == (2, unbroken["steps_per_epoch"])
    assert resumed["losses"] == pytest.approx(unbroken["losses"], rel=1e-4)


def test_both_kinds_of_batch_size_are_refused():
    with pytest.raises(sagepipe.InputError, match="not both"):
        TrainSettings(batch_size=64, batch_size_per_worker=64)
