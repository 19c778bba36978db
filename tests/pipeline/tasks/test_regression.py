"""Numbers to predict."""

import numpy as np
import pytest
import torch
from sklearn.metrics import mean_absolute_error, mean_squared_error, r2_score

import sagepipe
from pipeline.runtime.process_group import ALONE
from pipeline.runtime.quantiles import quantile
from tests.pipeline.helpers import Sample, embed, manifest, train
from tests.worker_group import on_worker_group

SETTINGS = {"epochs": 15, "batch_size": 64, "sampler": "keyed"}


def sample(scale=1.0, shift=0.0):
    found = Sample(nodes=500, edges=1000)
    found.labels = shift + scale * (found.x[:, 3].astype(float) - 0.5 * found.x[:, 4])
    return found


def test_predictions_are_in_the_labels_units_and_scored_as_scikit_learn_does(tmp_path):
    graph, test = (data := sample(3000.5, 1e9)).partition(tmp_path), sample().split == "test"
    result = train(graph, model := tmp_path / "model", **SETTINGS | {"no_report": False})
    truth, predicted = data.labels[test], embed(graph, model, tmp_path / "out", predictions=True)["prediction"]
    expected = {
        "mae": mean_absolute_error(truth, predicted[test]),
        "rmse": mean_squared_error(truth, predicted[test]) ** 0.5,
        "r2": r2_score(truth, predicted[test]),
        "total_ratio": predicted[test].sum() / truth.sum(),
    }
    assert {name: result["test"][name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert expected["r2"] > 0.8 and result["baselines"]["mean"]["r2"] <= 0
    errors = [epoch["val"]["rmse"] for epoch in manifest(model)["epochs"]]
    assert result["best_epoch"] == 1 + np.argmin(errors)
    scores = sagepipe.evaluate(graph=graph, embeddings=tmp_path / "out")["scores"]
    assert scores["predictions"] == pytest.approx(expected, rel=1e-4) and scores["raw_features"]["r2"] > 0.99
    module = sagepipe.load_model(model).to_dgl()
    with torch.no_grad():
        np.testing.assert_allclose(
            module.head(module(data.dgl_graph(), torch.from_numpy(data.x)))[:, 0], predicted, rtol=1e-6
        )
    with on_worker_group(2):
        assert train(graph, tmp_path / "two", **SETTINGS | {"epochs": 2})["losses"] == pytest.approx(
            result["losses"][:2], abs=1e-3
        )
    assert train(graph, tmp_path / "more", init_from=model, epochs=1, learning_rate=1e-9)["test"] == pytest.approx(
        result["test"], rel=1e-3
    )


def test_wild_labels_are_named_and_do_not_spoil_a_median(tmp_path, said):
    data = sample()
    data.labels[np.flatnonzero(data.split == "train")[:9]] = 1e12
    graph = data.partition(tmp_path)
    assert train(graph, tmp_path / "median", metric="mae", **SETTINGS)["test"]["r2"] > 0.8
    assert "dominate the mean" not in said.text
    train(graph, tmp_path / "mean", epochs=1)
    assert "dominate the mean" in said.text


def test_skewed_amounts_add_up_and_are_never_negative(tmp_path):
    data = Sample(nodes=3000, edges=3000)
    random = np.random.default_rng(0)
    buys = random.random(3000) < 0.4
    data.labels = buys * np.exp(0.7 * data.x[:, 3].astype(float) + 0.5 * random.normal(size=3000))
    graph = data.partition(tmp_path, parts=1)
    totals = {}
    for metric in ("rmse", "mae"):
        train(graph, tmp_path / metric, metric=metric, epochs=8, batch_size=128, sampler="keyed", schedule="cosine")
        predicted = embed(graph, tmp_path / metric, tmp_path / f"{metric} out", predictions=True)["prediction"]
        assert predicted.min() >= 0
        totals[metric] = predicted.sum() / data.labels.sum()
    assert totals["rmse"] == pytest.approx(1, abs=0.1)
    assert totals["mae"] < 0.2  # most customers buy nothing


def test_whole_numbers_are_classes_unless_the_task_says_otherwise(tmp_path):
    data = sample(2)
    data.labels = data.labels.round().astype(int)
    graph = data.partition(tmp_path)
    assert "micro_f1" in train(graph, tmp_path / "classes")["test"]
    assert train(graph, tmp_path / "numbers", task="regression", objective="both", **SETTINGS)["test"]["r2"] > 0.5
    data.labels = data.labels.clip(min=-1)
    assert "r2" in train(data.partition(tmp_path / "said", task="regression"), tmp_path / "said" / "model")["test"]


@pytest.mark.parametrize(
    ("labels", "settings", "cause"),
    [
        ([0.5, 1.5], {"task": "classification"}, "fractions cannot be classes"),
        (["a", "b"], {"task": "regression"}, "needs a number for each label"),
        ([0.5], {}, "are 0.5"),
        ([0.5, 1.5], {"metric": "roc_auc"}, "use rmse or mae or r2"),
        ([0.5, np.inf], {}, "row 2: column 'label' is infinite"),
    ],
)
def test_refusals(tmp_path, labels, settings, cause):
    (data := Sample()).labels = np.resize(labels, 300)
    with pytest.raises(sagepipe.InputError, match=cause):
        train(data.partition(tmp_path), tmp_path / "model", **settings)


@pytest.mark.parametrize("fraction", [0, 0.3, 0.5, 1])
def test_quantiles_are_exact(fraction):
    values = np.random.default_rng(0).standard_cauchy(101).round(1)
    assert quantile(values, fraction, ALONE) == np.sort(values)[min(int(101 * fraction), 100)]
