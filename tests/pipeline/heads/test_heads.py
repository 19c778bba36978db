"""Each head against torch's own losses and scikit-learn's scores, in memory."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics

from partitioning.io import InputError
from pipeline.config.registry import HEADS, head_name
from pipeline.config.settings import TrainSettings
from pipeline.heads.classes import ClassHead
from pipeline.heads.head import TrainingLabels, load_head
from pipeline.heads.labels import Classes, LabelColumn, Numbers
from pipeline.heads.regression import RegressionHead
from pipeline.heads.similarity import SimilarityHead
from tests.extensions.head import QuantileHead

LEVELS = {"prediction": 0.5, "upper": 0.9}
ROWS = np.arange(60)
LABELS = {
    "two classes": np.where(ROWS % 5, "good", "bad").tolist(),
    "three classes": (ROWS % 7 % 3).tolist(),
    "lists": [["a", "b", "c"][: row % 4] for row in ROWS],
    "numbers": (1e6 + ROWS**2 / 2).tolist(),
}
Z = F.normalize(torch.randn(60, 8, generator=torch.Generator().manual_seed(0)))


def fitted(labels, head_class=None, **settings):
    """A head with random weights for some labels, and those as a tensor."""
    column = LabelColumn(pa.array(labels), "the table")
    is_number = pa.types.is_floating(column.values.type)
    kind = Numbers() if is_number else Classes.fit(column, np.ones(len(labels), bool))
    values = kind.encode(column)
    head_class = head_class or (RegressionHead if is_number else ClassHead)
    head = head_class.fit(TrainingLabels(kind, values, "the table"), TrainSettings(dim=8, **settings))
    torch.manual_seed(0)
    head.reset_parameters()
    return head, values


def manifest_of(head):
    absent = dict.fromkeys(["classes", "positive_class", "threshold", "class_weights", "label_scale"])
    return SimpleNamespace(head=head.name, settings={"dim": 8}, **absent | head.manifest_fields())


@torch.no_grad()
def columns_of(head, *ends):
    return pa.table(head.columns(head.predict(head(*ends)).numpy())).to_pydict()


@pytest.mark.parametrize("name", LABELS)
def test_the_manifest_and_the_tensors_bring_a_head_back(name):
    head, _ = fitted(LABELS[name], class_weight=None if name == "numbers" else "balanced")
    loaded = load_head(manifest_of(head))
    assert list(head.state_dict()) == ["weight", "bias"]
    loaded.load_state_dict(head.state_dict())
    assert columns_of(loaded, Z) == columns_of(head, Z)


def test_a_head_that_is_not_in_the_registry_is_refused():
    with pytest.raises(InputError, match="--task poisson, which this sagepipe does not have"):
        load_head(SimpleNamespace(head="poisson"))


def test_the_weights_are_drawn_as_those_of_a_linear_layer():
    head, _ = fitted(LABELS["three classes"])
    torch.manual_seed(0)
    torch.testing.assert_close(head.state_dict(), torch.nn.Linear(8, 3).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["two classes", "three classes"])
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_scores_of_classes_are_those_of_the_written_columns(name, class_weight):
    head, values = fitted(LABELS[name], class_weight=class_weight)
    truth = LABELS[name]
    columns = columns_of(head, Z)
    expected = {
        f"{mean}_f1": metrics.f1_score(truth, columns["prediction"], average=mean) for mean in ("micro", "macro")
    }
    expected["loss"] = metrics.log_loss(truth, np.float32(columns["probabilities"]))
    if name == "two classes":  # the rarer is the positive one
        expected["roc_auc"] = metrics.roc_auc_score(np.equal(truth, "bad"), columns["score"])
        expected["average_precision"] = metrics.average_precision_score(np.equal(truth, "bad"), columns["score"])
    assert head.score(head.summarize(head(Z), values).detach().numpy(), values.numpy()) == pytest.approx(expected)
    assert {*head.metric_names, "loss"} == expected.keys()
    predicted, confidences = head.predicted_classes(head.summarize(head(Z), values).detach().numpy())
    assert [head.kind.names[number] for number in predicted] == list(columns["prediction"])
    assert confidences == pytest.approx(np.float32(columns["probabilities"])[np.arange(len(Z)), predicted])


def test_a_subclass_for_many_classes_gets_the_probabilities_for_its_metric():
    class Confidence(ClassHead):
        def metrics(self, predictions, labels, group):
            return {"confidence": predictions.max(1).mean()}

    head, values = fitted(LABELS["three classes"], Confidence)
    scores = head.score(head.summarize(head(Z), values).detach().numpy(), values.numpy())
    assert scores["confidence"] == pytest.approx(head(Z).softmax(1).amax(1).mean().item())


@pytest.mark.parametrize("name", ["two classes", "three classes", "lists"])
def test_the_weighted_loss_is_lowest_at_the_true_frequencies(name):
    head, values = fitted(LABELS[name], class_weight="balanced")
    logits = values.float().mean(0).logit() if name == "lists" else values.bincount().log()
    logits.requires_grad_()
    head.loss(logits.expand(60, -1), values).mean().backward()
    torch.testing.assert_close(logits.grad, torch.zeros_like(logits), atol=1e-6, rtol=0)


def test_classes_that_an_earlier_head_has_keep_their_rows():
    earlier, _ = fitted(["a", "b", "c"] * 20)
    head, _ = fitted(["b", "c", "d"] * 20)
    head.init_weights(earlier)
    torch.testing.assert_close(head(Z)[:, :2], earlier(Z)[:, 1:])


@pytest.mark.parametrize("shift", [-40, -9, -2, 0, 1e6])
@pytest.mark.parametrize(("metric", "statistic"), [(None, np.mean), ("mae", np.median)])
def test_a_regressions_loss_is_least_at_the_mean_or_the_median(shift, metric, statistic):
    labels = shift + np.array([0, 0, 0, 1, 2, 3, 4, 7, 30.0])
    head, values = fitted(labels.tolist(), metric=metric)
    outputs = torch.linspace(-4, 4, 4001)[:, None]
    losses = sum(head.loss(outputs, label.expand(len(outputs))) for label in values)
    assert float(head.predict(outputs)[losses.argmin()]) - shift == pytest.approx(statistic(labels) - shift, abs=0.03)
    assert losses.min() > 0


def test_a_regression_goes_on_from_an_earlier_ones_predictions_in_a_new_scale():
    earlier, _ = fitted(LABELS["numbers"])
    head, _ = fitted([label + 100 for label in LABELS["numbers"]])
    assert head.label_scale != earlier.label_scale
    head.init_weights(earlier)
    np.testing.assert_allclose(columns_of(head, Z)["prediction"], columns_of(earlier, Z)["prediction"], atol=1e-2)
    np.testing.assert_allclose(head.exported()(Z)[:, 0].detach(), columns_of(head, Z)["prediction"], rtol=1e-6)


def test_what_is_explained_is_the_number_or_the_log_odds_of_the_named_class():
    for name, labels in LABELS.items():
        head, _ = fitted(labels)
        outputs = head(Z[:1]).detach()
        columns = columns_of(head, Z[:1])
        expected = columns["prediction"][0]
        if name != "numbers":
            chance = columns["probabilities"][0][head.kind.names.index(head.describe(outputs)["class"])]
            assert chance == (columns["score"][0] if "score" in columns else max(columns["probabilities"][0]))
            expected = np.log(chance / (1 - chance))
        assert head.explained(outputs)(outputs).item() == pytest.approx(expected, abs=1e-5)


def test_a_threshold_decides_the_prediction():
    head, _ = fitted(LABELS["two classes"])
    threshold = float(np.median(columns_of(head, Z)["score"]))
    head.kind = replace(head.kind, threshold=threshold)
    columns = columns_of(head, Z)
    assert [label == "bad" for label in columns["prediction"]] == [score >= threshold for score in columns["score"]]


def test_similarity_is_the_cosine_and_its_loss_a_softmax_without_false_negatives():
    head = SimilarityHead(temperature=0.2)
    torch.testing.assert_close(
        torch.tensor(columns_of(head, Z[:30], Z[30:])["score"]), F.cosine_similarity(Z[:30], Z[30:])
    )
    cosines = head(Z[:10], Z[10:].view(10, 5, 8))
    left_out = torch.tensor([False, False, True, False, True]).expand(10, 5)
    expected = F.cross_entropy(cosines[:, [0, 1, 3]] / 0.2, torch.zeros(10, dtype=torch.int64), reduction="none")
    torch.testing.assert_close(head.loss(cosines, left_out), expected)


def test_the_example_of_an_added_head_finds_its_quantiles():
    head, values = fitted(LABELS["numbers"], QuantileHead)
    candidates = head.scaled(values)
    losses = torch.stack([head.loss(torch.stack([guess, guess]).expand(60, 2), values).sum() for guess in candidates])
    assert int(losses.argmin()) in (41, 42)  # one guess for both levels is best at their mean, 0.7
    columns = columns_of(head, Z)
    expected = [metrics.mean_pinball_loss(values, columns[name], alpha=level) for name, level in LEVELS.items()]
    scores = head.score(head.summarize(head(Z), values).detach().numpy(), values.numpy())
    assert scores["pinball"] == pytest.approx(np.mean(expected))


@pytest.mark.parametrize("name", HEADS)
def test_the_registry_names_each_head(name):
    assert head_name(HEADS[name].load()) == name


@pytest.mark.parametrize(
    ("labels", "cause"),
    [(["a", "a"], "a single class, 'a'"), ([0.5, 0.5], "are 0.5"), (list(range(20_001)), "more than 20,000 distinct")],
    ids=["one class", "one number", "too many"],
)
def test_labels_that_cannot_be_learnt_are_refused(labels, cause):
    with pytest.raises(InputError, match=cause):
        fitted(labels)
