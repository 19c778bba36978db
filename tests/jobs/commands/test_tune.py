"""`tune`. Most tests run its trials in this process, one after another; tests/jobs/cluster has them on Ray."""

import csv
import shlex
from types import SimpleNamespace

import numpy as np
import pytest

import sagepipe
from jobs.cluster.launcher import Launcher
from jobs.cluster.trials import SerialPool
from tests.pipeline.helpers import Sample, assert_same_weights, manifest

SMALL = {"dim": 8, "batch_size": 8, "epochs": 6, "sampler": "keyed", "no_report": True, "threads": 1, "device": "cpu"}


@pytest.fixture
def pool(monkeypatch):
    """Stands in for Ray. It notes the trials that have `ended`, and is cut off after the one in `cut_off_after`."""

    def run(trials, seconds, on_end, rungs):
        def note(number, outcome):
            on_end(number, outcome)
            pool.ended.append(number)
            if number == pool.cut_off_after:
                raise KeyboardInterrupt

        SerialPool(lambda function: function()).run(trials, seconds, note, rungs)

    pool = SimpleNamespace(run=run, ended=[], cut_off_after=None)
    monkeypatch.setattr(Launcher, "trial_pool", lambda *_: pool)
    return pool


def without_times(trials):
    return [{**trial, "seconds": None} for trial in trials]


def test_a_search_stops_poor_trials_and_resumes_to_the_same_end(pool, tmp_path, said):
    graph = Sample().partition(tmp_path)
    unbroken = sagepipe.tune(graph=graph, out=tmp_path / "unbroken", trials=4, **SMALL)
    trials = unbroken["trials"]
    stopped = [trial for trial in trials if trial["status"] == "stopped"]
    assert {trial["status"] for trial in trials} == {"finished", "stopped"}
    assert all(trial["epochs"] == 6 for trial in trials if trial["status"] == "finished")
    assert all(trial["epochs"] < 6 for trial in stopped)
    scores = [trial["val"]["micro_f1"] for trial in trials]
    assert scores == sorted(scores, reverse=True)
    assert not any("dim" in trial["settings"] or "test" in trial for trial in trials)

    # The next trial is one that is stopped, which it can be only if the earlier ones are remembered.
    done = pool.cut_off_after = min(trial["trial"] for trial in stopped) - 1
    pool.ended.clear()
    out = tmp_path / "resumed"
    with pytest.raises(KeyboardInterrupt):
        sagepipe.tune(graph=graph, out=out, trials=4, **SMALL)
    resumed = sagepipe.tune(graph=graph, out=out, trials=4, **SMALL)
    assert f"Resuming after {done} trials" in said.text
    assert without_times(resumed["trials"]) == without_times(trials)
    assert_same_weights(out, tmp_path / "unbroken")

    with (out / "trials.csv").open() as file:
        assert [float(row["val_micro_f1"]) for row in csv.DictReader(file)] == scores
    assert sagepipe.info(out, verify=True)["trials"] == 4
    assert not (out / "_checkpoints").exists()
    assert sagepipe.tune(graph=graph, out=out, trials=4, **SMALL)["flags"] == resumed["flags"]
    assert pool.ended == [1, 2, 3, 4]


def test_its_flags_make_the_same_model_whatever_the_test_labels_are(pool, tmp_path, command):
    sample = Sample()
    graph = sample.partition(tmp_path)
    out = tmp_path / "tuned"
    flags = sagepipe.tune(graph=graph, out=out, trials=2, no_degree_features=True, **SMALL | {"epochs": 2})["flags"]
    assert "--no-degree-features" in flags

    sample.labels = np.where(sample.split == "test", 0, sample.labels)
    other = ["--graph", sample.partition(tmp_path / "other"), "--out", tmp_path / "flags"]
    assert command("train", *other, "--threads", 1, "--no-report", *shlex.split(flags)).returncode == 0
    assert_same_weights(out, tmp_path / "flags")
    sagepipe.train(graph=graph, out=tmp_path / "config", config=out / "settings.yaml", no_report=True)
    assert manifest(tmp_path / "config")["settings"] == manifest(out)["settings"]


def test_the_lowest_error_wins_and_one_worker_needs_no_ray(tmp_path, said, monkeypatch):
    monkeypatch.setattr("jobs.cluster.launcher.already_connected", lambda: False)  # another test may have started it
    monkeypatch.delattr(Launcher, "_connect")
    sample = Sample()
    sample.labels = sample.labels + 0.5
    settings = SMALL | {"epochs": 1, "workers": 1, "metric": "mae"}
    result = sagepipe.tune(graph=sample.partition(tmp_path), out=tmp_path / "model", trials=2, **settings)
    best, worst = (trial["val"]["mae"] for trial in result["trials"])
    assert 0 < best < worst
    assert result["val"]["mae"] == pytest.approx(best, rel=0.05)
    assert f"best validation score {best:.4f}" in said.text


def test_a_graph_without_validation_is_refused(pool, tmp_path):
    sample = Sample()
    sample.split[sample.split == "val"] = "train"
    with pytest.raises(sagepipe.InputError, match="chooses by validation"):
        sagepipe.tune(graph=sample.partition(tmp_path), out=tmp_path / "model", trials=5, **SMALL)
    assert len(pool.ended) <= 3


@pytest.mark.long
def test_a_search_for_links_on_ray(cluster, tmp_path):
    settings = SMALL | {"epochs": 1, "max_steps": 5, "objective": "link", "workers": 1}
    result = sagepipe.tune(graph=Sample().partition(tmp_path), out=tmp_path / "model", trials=2, **settings)
    assert [trial["status"] for trial in result["trials"]] == ["finished", "finished"]
    assert result["val"]["recall_at_20"] == max(trial["val"]["recall_at_20"] for trial in result["trials"])
