"""`tune`, on real Ray Tune."""

import csv
import shlex
from types import SimpleNamespace

import numpy as np
import pytest

import sagepipe
from jobs.cluster import trials as ray_trials
from jobs.commands import tune
from partitioning.io import Folder
from tests.pipeline.helpers import Sample, assert_same_weights, manifest

SMALL = {"dim": 8, "batch_size": 16, "epochs": 8, "sampler": "keyed", "no_report": True, "threads": 1, "device": "cpu"}


def test_it_resumes_ignores_the_test_and_leaves_a_model_that_its_flags_make(
    cluster, tmp_path, monkeypatch, said, command, full
):
    sample, out, count = Sample(), tmp_path / "tuned", 8 if full else 3
    graph, record, recorded = sample.partition(tmp_path), tune._Search._record, []

    def cut_off_after_two(search, number, outcome):
        record(search, number, outcome)
        recorded.append(number)
        if len(recorded) == 2:
            raise KeyboardInterrupt

    make_scheduler = ray_trials._scheduler
    remembered = []

    def remembering(earlier):
        remembered.append([len(progress) for progress in earlier])
        return make_scheduler(earlier)

    monkeypatch.setattr(ray_trials, "_scheduler", remembering)
    monkeypatch.setattr(tune._Search, "_record", cut_off_after_two)
    with pytest.raises(KeyboardInterrupt):
        sagepipe.tune(graph=graph, out=out, trials=count, workers=1, **SMALL)
    result = sagepipe.tune(graph=graph, out=out, trials=count, workers=1, **SMALL)
    assert sorted(recorded) == list(range(1, count + 1)) and "Resuming after 2 trials" in said.text

    trials = result["trials"]
    epochs = {each["trial"]: each["epochs"] for each in trials}
    assert remembered == [[], [epochs[1], epochs[2]]]
    scores = [each["val"]["micro_f1"] for each in trials]
    assert scores == sorted(scores, reverse=True) and not any("test" in each for each in trials)
    assert {each["status"] for each in trials} == {"finished", "stopped"} or not full
    assert all(each["epochs"] < 8 for each in trials if each["status"] == "stopped")
    assert not any("dim" in each["settings"] for each in trials)
    with (out / "trials.csv").open() as file:
        assert [float(row["val_micro_f1"]) for row in csv.DictReader(file)] == scores
    assert sagepipe.info(out, verify=True)["trials"] == count and not (out / "_checkpoints").exists()
    assert (
        sagepipe.tune(graph=graph, out=out, trials=count, **SMALL)["flags"] == result["flags"]
        and len(recorded) == count
    )

    sample.labels = np.where(sample.split == "test", 0, sample.labels)
    other = sample.partition(tmp_path / "other")
    monkeypatch.setattr("jobs.cluster.launcher.already_connected", lambda: False)
    assert not command(
        "train", "--graph", other, "--out", tmp_path / "flags", "--threads", 1, *shlex.split(result["flags"])
    ).returncode
    assert_same_weights(out, tmp_path / "flags")
    sagepipe.train(graph=graph, out=tmp_path / "config", config=out / "settings.yaml", no_report=True)
    assert manifest(tmp_path / "config")["settings"] == manifest(out)["settings"]


def test_a_resumed_search_stops_a_trial_that_is_worse_than_the_earlier_ones(cluster):
    def verdict(earlier, merit):
        scheduler = ray_trials._scheduler(earlier)
        trial = SimpleNamespace(trial_id="new")
        scheduler.on_trial_add(None, trial)
        return scheduler.on_trial_result(None, trial, {"steps": 70, "merit": merit})

    earlier = [[{"steps": 35, "merit": 0.1}, {"steps": 70, "merit": merit}] for merit in (0.7, 0.8)]
    assert [verdict([], 0.5), verdict(earlier, 0.5), verdict(earlier, 0.9)] == ["CONTINUE", "STOP", "CONTINUE"]


@pytest.mark.parametrize(
    ("merit", "logged"), [(-0.61, "score -0.6100"), (-2.5, "score 2.5000")], ids=["by r2", "by mae"]
)
def test_a_score_is_logged_with_its_sign(tmp_path, said, merit, logged):
    search = tune._Search(None, None, SimpleNamespace(staged=Folder(tmp_path)))
    search._values = {1: {}}
    epoch = {"epoch": 1, "steps": 9, "seconds": 1, "val_mae": 2.5, "val_r2": -0.61, "merit": merit}
    search._record(1, ray_trials.Outcome("finished", [epoch]))
    assert logged in said.text


@pytest.mark.long
def test_a_graph_without_validation_is_refused(cluster, tmp_path):
    sample = Sample()
    sample.split[sample.split == "val"] = "train"
    with pytest.raises(sagepipe.InputError, match="chooses by validation"):
        sagepipe.tune(graph=sample.partition(tmp_path), out=tmp_path / "model", minutes=5, workers=1, **SMALL)


@pytest.mark.long
def test_a_search_for_links_ends_on_time(cluster, tmp_path):
    result = sagepipe.tune(
        graph=Sample().partition(tmp_path), out=tmp_path / "model", minutes=0.3, workers=2, objective="link", **SMALL
    )
    assert 1 <= len(result["trials"]) < 144 and "recall_at_20" in result["trials"][0]["val"]
