"""Scores equal scikit-learn's."""

import functools

import numpy as np
import pytest
from sklearn import metrics

from pipeline.heads.metrics import classification_scores
from pipeline.runtime.process_group import ProcessGroup
from tests.pipeline.helpers import Sample, embed, train
from tests.worker_group import on_worker_group


def expected(truth, predicted, confidence=None):
    scores = {f"{mean}_f1": metrics.f1_score(truth, predicted, average=mean) for mean in ("micro", "macro")}
    if confidence is not None:
        scores["roc_auc"] = metrics.roc_auc_score(truth, confidence)
        scores["average_precision"] = metrics.average_precision_score(truth, confidence)
    return pytest.approx(scores)


@pytest.mark.parametrize(
    ("values", "guesses", "shape"),
    [([0, 1, 2], [0, 1, 2], 200), ([0, 1, 5], [0, 1, 2], 200), ([0, 1], [0, 1], (50, 4))],
)
def test_f1(values, guesses, shape):
    random = np.random.default_rng(0)
    truth, predicted = random.choice(values, shape), random.choice(guesses, shape)
    assert classification_scores(truth, predicted) == expected(truth, predicted)


@pytest.mark.parametrize("levels", [1, 5, 10**9])
def test_ranking_with_and_without_ties(levels):
    random = np.random.default_rng(0)
    truth, predicted, confidence = *random.integers(2, size=(2, 200)), random.integers(levels, size=200) / levels
    assert classification_scores(truth, predicted, 1, confidence) == expected(truth, predicted, confidence)


def scores_of_a_part(truth, predicted, confidence):
    group = ProcessGroup()
    rows = [slice(150), slice(0), slice(150, None)][group.rank]
    return classification_scores(truth[rows], predicted[rows], 1, confidence[rows], group)


@pytest.mark.parametrize("levels", [1, 5, 10**9])
def test_three_workers_score_their_parts_as_one_whole(levels):
    random = np.random.default_rng(0)
    truth, predicted, confidence = *random.integers(2, size=(2, 900)), random.integers(levels, size=900) / levels
    with on_worker_group(3) as group:
        scores = group.run(functools.partial(scores_of_a_part, truth, predicted, confidence))
    assert scores == [expected(truth, predicted, confidence)] * 3


def test_ranking_of_one_class_is_undefined():
    scores = classification_scores(np.zeros(4, int), np.zeros(4, int), 1, np.arange(4.0))
    assert scores["roc_auc"] is scores["average_precision"] is None


@pytest.mark.parametrize("classes", [2, 3])
def test_train_reports_the_scores_of_the_written_predictions(tmp_path, classes):
    sample = Sample(classes=classes)
    graph = sample.partition(tmp_path)
    result = train(graph, tmp_path / "model")
    written = embed(graph, tmp_path / "model", tmp_path / "out", predictions=True)
    for split in ("val", "test"):
        rows = sample.split == split
        confidence = written["score"][rows] if classes == 2 else None
        reported = {name: score for name, score in result[split].items() if name != "loss"}
        assert reported == expected(sample.labels[rows], written["prediction"][rows], confidence)
