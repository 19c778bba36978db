"""Learning from labels: rare, weighted, unseen and several a node."""

import numpy as np
import pytest

import sagepipe
from tests.pipeline.helpers import Sample, assert_same_weights, embed, manifest, train


def test_rare_positives_are_found(tmp_path):
    sample = Sample(nodes=30_000, edges=60_000)
    sample.labels = np.arange(30_000) < 90
    sample.split[:90] = ["train"] * 54 + ["val"] * 18 + ["test"] * 18
    sample.x[:90, 4:7] += 3
    result = train(sample.partition(tmp_path), tmp_path / "model", epochs=None)
    assert manifest(tmp_path / "model")["metric"] == "average_precision"
    assert result["test"]["average_precision"] > 0.7


def test_class_weights_raise_the_recall_of_a_rare_class(tmp_path):
    sample, recall = Sample(nodes=2000), {}
    sample.labels = np.arange(2000) % 20 == 0
    sample.x[sample.labels, 5] += 1.5
    graph, rare = sample.partition(tmp_path), sample.labels & (sample.split != "train")
    for weight in (None, "balanced"):
        train(graph, tmp_path / f"model-{weight}", class_weight=weight, epochs=5)
        written = embed(graph, tmp_path / f"model-{weight}", tmp_path / f"out-{weight}", predictions=True)
        recall[weight] = written["prediction"][rare].mean()
    assert recall["balanced"] > recall[None] + 0.3


def test_only_training_labels_reach_the_weights(graph, tmp_path):
    sample = Sample()
    sample.labels[sample.split != "train"] = 0
    train(graph, tmp_path / "true", epochs=1)
    train(sample.partition(tmp_path), tmp_path / "changed", epochs=1)
    assert_same_weights(tmp_path / "true", tmp_path / "changed")


def test_the_loss_leaves_out_classes_that_training_never_saw(tmp_path, said):
    sample, losses = Sample(), []
    others = (sample.split != "train") & (np.arange(300) < 150)
    for name, value in {"unseen": 7, "unlabelled": None}.items():
        sample.labels = np.where(others, value, sample.labels)
        losses.append(train(sample.partition(tmp_path / name), tmp_path / name / "model", epochs=1)["val"]["loss"])
    assert losses[0] == pytest.approx(losses[1])
    assert f"{others.sum()} validation and test nodes have a class that no training node has" in said.text


@pytest.mark.parametrize(("label", "lacking"), [(0, "positive"), (1, "negative")])
def test_a_validation_split_of_one_class_is_named_and_picks_no_epoch(tmp_path, said, label, lacking):
    sample = Sample(classes=2)
    sample.labels[sample.split == "val"] = label
    result = train(sample.partition(tmp_path), tmp_path / "model", epochs=None, batch_size=16)
    assert result["best_epoch"] == len(result["losses"]) == 10
    assert said.text.index(f"validation nodes is {lacking}") < said.text.index("Epoch 1:")


def test_test_labels_change_no_weight_when_both_losses_train(graph, tmp_path):
    sample = Sample()
    sample.labels[sample.split == "test"] = 9
    train(graph, tmp_path / "true", objective="both")
    train(sample.partition(tmp_path), tmp_path / "changed", objective="both")
    assert_same_weights(tmp_path / "true", tmp_path / "changed")


def test_several_labels_a_node_are_learnt_and_scored(tmp_path):
    sample = Sample(nodes=900)
    sample.labels = [[name for name, value in zip("abc", row[3:], strict=False) if value > 0] for row in sample.x]
    graph = sample.partition(tmp_path)
    result = train(graph, tmp_path / "model", epochs=15, batch_size=64)
    assert result["test"]["micro_f1"] > 0.85
    sagepipe.embed(graph=graph, model=tmp_path / "model", out=tmp_path / "out", predictions=True)
    scores = sagepipe.evaluate(graph=graph, embeddings=tmp_path / "out")["scores"]
    assert scores["predictions"]["micro_f1"] == pytest.approx(result["test"]["micro_f1"])
    assert scores["raw_features"]["micro_f1"] > 0.95 > 0.6 > scores["random"]["micro_f1"]
