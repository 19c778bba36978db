"""--minutes, and the estimate of the time left. The clock is the test's own, and a step takes it a second."""

import re
import time

import pytest

import sagepipe
from pipeline.training import deadline, step
from tests.pipeline.helpers import assert_same_weights, embed, manifest, on, train, train_until_its_first_checkpoint

FIVE_STEPS = {"batch_size": 32, "max_steps": 5, "sampler": "keyed", "epochs": 40}


@pytest.fixture
def steps(monkeypatch):
    taken, started, train_on = [], time.time(), step.train_on

    class Clock:
        def time():
            return started + len(taken)

    monkeypatch.setattr(deadline, "time", Clock)
    monkeypatch.setattr(step, "train_on", lambda *given: (taken.append(1), train_on(*given))[1])
    return taken


def test_training_ends_in_time_with_its_best_epoch_as_a_finished_model(graph, tmp_path, steps):
    result = train(graph, tmp_path / "model", minutes=1.05, **FIVE_STEPS)
    assert 61 <= len(steps) <= 64
    scores = [epoch["val"]["micro_f1"] for epoch in manifest(tmp_path / "model")["epochs"]]
    assert len(scores) == 13 and scores[result["best_epoch"] - 1] == max(scores)
    assert len(embed(graph, tmp_path / "model", tmp_path / "out")["id"]) == 300


def test_a_run_that_ends_by_itself_is_the_same_with_minutes(graph, tmp_path):
    train(graph, tmp_path / "free")
    train(graph, tmp_path / "timed", minutes=60)
    assert_same_weights(tmp_path / "free", tmp_path / "timed")
    assert train(graph, tmp_path / "timed")["best_epoch"]


def test_no_minutes_finish_a_run_that_was_cut_off(graph, tmp_path, steps):
    train(graph, tmp_path / "one epoch", **FIVE_STEPS | {"epochs": 1})
    train_until_its_first_checkpoint(graph, tmp_path / "model", **FIVE_STEPS)
    steps.clear()
    assert len(train(graph, tmp_path / "model", minutes=0, **FIVE_STEPS)["losses"]) == 1
    assert not steps
    assert_same_weights(tmp_path / "model", tmp_path / "one epoch")


def test_they_do_so_within_the_first_epoch_too(graph, tmp_path):
    train(graph, tmp_path / "one step", **FIVE_STEPS | {"epochs": 1, "max_steps": 1})
    train_until_its_first_checkpoint(graph, tmp_path / "model", checkpoint_seconds=0, **FIVE_STEPS)
    result = train(graph, tmp_path / "model", minutes=0, **FIVE_STEPS)
    assert result["losses"] == [manifest(tmp_path / "one step")["epochs"][0]["loss"]]
    assert_same_weights(tmp_path / "model", tmp_path / "one step")


def test_no_minutes_and_no_checkpoint_is_refused(graph, tmp_path):
    with pytest.raises(sagepipe.InputError, match=r"--minutes 0 .* has no checkpoint"):
        train(graph, tmp_path / "model", minutes=0)


def test_a_model_that_was_cut_short_is_not_passed_off_as_a_longer_runs(graph, tmp_path, steps):
    first = train(graph, tmp_path / "model", minutes=0.1, no_report=False, **FIVE_STEPS)
    assert train(graph, tmp_path / "model", minutes=0.1, **FIVE_STEPS)["losses"] == first["losses"]
    assert "--minutes 0.1 ended training early" in (tmp_path / "model/report.html").read_text()
    for minutes in (None, 5):
        with pytest.raises(sagepipe.InputError, match=r"--minutes 0.1 ended its training early"):
            train(graph, tmp_path / "model", minutes=minutes, **FIVE_STEPS)


def test_workers_stop_at_the_same_step(graph, tmp_path):
    with on(2):
        result = train(graph, tmp_path / "model", workers=2, minutes=0.05, **FIVE_STEPS | {"epochs": 10**6})
    assert result["test"] and manifest(tmp_path / "model")["stopped_at_minutes"] == 0.05


@pytest.mark.parametrize(("epochs", "expected"), [(4, "about 3 min"), (None, "at least 20 min")])
def test_an_epochs_line_says_how_long_is_left(graph, tmp_path, monkeypatch, said, epochs, expected):
    """An epoch takes a minute. Early stopping waits for 100 steps, which are 20 epochs."""
    taken, train_on = [], step.train_on
    monkeypatch.setattr(step, "train_on", lambda *given: (taken.append(1), train_on(*given))[1])
    monkeypatch.setattr(time, "perf_counter", lambda: 12.0 * len(taken))
    train(graph, tmp_path / "model", **FIVE_STEPS | {"epochs": epochs})
    assert re.search(rf"Epoch 1: .*\(60.0 s, {expected} left\)", said.text)
