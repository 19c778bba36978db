"""A score keeps its meaning: the positive class, calibration, the threshold, and what --init-from takes over."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import sagepipe
from pipeline.config.positive_class import choose_positive, find_class
from tests.pipeline.helpers import Sample, embed, manifest, train
from tests.typed import Shop


def churners(folder, share):
    """A graph whose nodes churn if their first feature is among the highest `share`."""
    sample = Sample(nodes=600, edges=300)
    sample.labels = np.where(sample.x[:, 0] > np.quantile(sample.x[:, 0], 1 - share), "churn", "stay")
    return sample, sample.partition(folder, parts=1)


@pytest.mark.parametrize(
    ("no", "yes"),
    [("f", "t"), ("N", "Y"), (False, True), (-1, 1), (0, 2), ("not churned", "churned"), ("non-fraud", "Fraud")],
)
def test_names_that_say_yes_decide_whatever_the_shares(no, yes):
    names = sorted([no, yes])
    assert [names[choose_positive(names, counts)] for counts in ([1, 9], [9, 1])] == [yes, yes]


def test_other_names_go_by_the_flag_or_else_by_rarity():
    assert [choose_positive(names, [1, 9]) for names in (["f", "m"], [1, 2], ["bad", "good"])] == [0, 0, 0]
    assert choose_positive([False, True], [9, 1], "f") == 0
    assert [find_class([1, 2], wanted) for wanted in ("2", "2.0", "3")] == [1, 1, None]


def test_the_positive_class_and_the_target_outlast_a_chain_in_which_churn_passes_half(tmp_path):
    train(churners(tmp_path / "a", 0.4)[1], tmp_path / "first", target_recall=0.95, epochs=10)
    sample, graph = churners(tmp_path / "b", 0.6)
    train(graph, tmp_path / "second", init_from=tmp_path / "first")
    result = train(graph, tmp_path / "third", init_from=tmp_path / "second")
    written = embed(graph, tmp_path / "third", tmp_path / "out", predictions=True)
    assert np.corrcoef(written["score"], sample.x[:, 0])[0, 1] > 0.7
    churned = (sample.split == "val") & (sample.labels == "churn")
    assert 0.95 <= (written["prediction"][churned] == "churn").mean() < 0.97
    assert result["threshold"] != manifest(tmp_path / "first")["threshold"]

    train(graph, tmp_path / "other", init_from=tmp_path / "third", positive_class="stay")
    assert [manifest(tmp_path / "other")[name] for name in ("positive_class", "threshold")] == ["stay", None]
    three_classes = Sample(nodes=600, edges=300).partition(tmp_path / "c", parts=1)
    assert "threshold" not in train(three_classes, tmp_path / "three", init_from=tmp_path / "third")


def test_the_same_weights_for_the_other_class_are_another_model(tmp_path):
    _, graph = churners(tmp_path, 0.4)
    scores = []
    for name in ("churn", "stay"):
        train(graph, tmp_path / name, positive_class=name, epochs=1)
        scores.append(embed(graph, tmp_path / name, tmp_path / f"out-{name}", predictions=True)["score"])
    np.testing.assert_allclose(scores[0], 1 - scores[1], atol=1e-6)
    assert manifest(tmp_path / "churn")["fingerprint"] != manifest(tmp_path / "stay")["fingerprint"]
    with pytest.raises(sagepipe.InputError, match=r"--positive-class left .* 'churn', 'stay'"):
        train(graph, tmp_path / "left", positive_class="left")


def test_init_from_keeps_what_is_learnt_and_how_it_samples_unless_a_flag_says_otherwise(tmp_path):
    graph = Shop().partition(tmp_path)
    kept = {"objective": "link", "relation_fanouts": {"bought": [3]}, "temperature": 0.2, "metric": "mrr"}
    train(graph, tmp_path / "first", epochs=1, **kept)
    train(graph, tmp_path / "second", epochs=1, init_from=tmp_path / "first")
    assert kept.items() <= manifest(tmp_path / "second")["settings"].items()
    train(graph, tmp_path / "labels", epochs=1, init_from=tmp_path / "second", objective="supervised")
    settings = manifest(tmp_path / "labels")["settings"]
    assert [settings[name] for name in ("relation_fanouts", "metric")] == [{"bought": [3]}, None]


def test_whole_numbers_stay_numbers_after_a_regression(tmp_path):
    sample = Sample()
    sample.labels = sample.labels + 0.5
    train(sample.partition(tmp_path / "fractions"), tmp_path / "first", epochs=1)
    result = train(Sample().partition(tmp_path / "whole"), tmp_path / "second", epochs=1, init_from=tmp_path / "first")
    assert "mae" in result["test"]


def test_a_precision_that_only_luck_reaches_gives_no_model_and_loses_no_training(tmp_path, said):
    sample = Sample(nodes=1000, edges=300)
    sample.labels = np.random.default_rng(3).random(1000) < 0.3
    graph = sample.partition(tmp_path, parts=1)
    with pytest.raises(sagepipe.InputError, match=r"No threshold reaches --target-precision 0\.9"):
        train(graph, tmp_path / "model", target_precision=0.9)
    assert not (tmp_path / "model" / "_manifest.json").exists()
    said.clear()
    result = train(graph, tmp_path / "model", target_precision=0.2)
    assert result["at_threshold"]["val"]["precision"] >= 0.2
    assert "Epoch" not in said.text


@pytest.mark.parametrize("kind", ["two", "three", "lists"])
def test_class_weights_tilt_the_predictions_and_not_the_probabilities(tmp_path, kind):
    sample = Sample(nodes=3000, edges=300, features=2)
    random = np.random.default_rng(1)
    rare = random.random(3000) < 1 / (1 + np.exp(3.5 - sample.x[:, 0]))
    others = random.integers(1, 3, 3000) if kind == "three" else np.ones(3000, int)
    sample.labels = [[0, 1] if flag else [1] for flag in rare] if kind == "lists" else np.where(rare, 0, others) + 5
    graph = sample.partition(tmp_path, parts=1)
    result = train(graph, tmp_path / "model", class_weight="balanced", epochs=10)
    sagepipe.embed(graph=graph, model=tmp_path / "model", out=tmp_path / "out", predictions=True)
    written = pq.read_table(tmp_path / "out").sort_by("id").to_pydict()
    assert np.array(written["probabilities"])[:, 0].mean() == pytest.approx(rare.mean(), rel=0.3)
    flagged = np.array([0 in label if kind == "lists" else label == 5 for label in written["prediction"]])
    assert flagged[rare].mean() > 0.5
    if kind != "lists":
        right = np.array(written["prediction"]) == sample.labels
        assert result["test"]["micro_f1"] == pytest.approx(right[sample.split == "test"].mean())
