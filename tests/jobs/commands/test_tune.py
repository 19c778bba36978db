"""`tune`, on real Ray Tune."""

import csv
import shlex

import numpy as np
import pytest

import sagepipe
from jobs.commands import tune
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

    monkeypatch.setattr(tune._Search, "_record", cut_off_after_two)
    with pytest.raises(KeyboardInterrupt):
        sagepipe.tune(graph=graph, out=out, trials=count, workers=1, **SMALL)
    result = sagepipe.tune(graph=graph, out=out, trials=count, workers=1, **SMALL)
    assert sorted(recorded) == list(range(1, count + 1)) and "Resuming after 2 trials" in said.text

    trials = result["trials"]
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
