"""What a user needs in order to trust a model: thresholds, precision at the top, and the tree baseline."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import precision_recall_curve, precision_score, recall_score, roc_auc_score

import sagepipe
from tests.graphs import write_tables
from tests.pipeline.helpers import Sample, embed, manifest, on, train


@pytest.fixture(scope="module")
def binary(tmp_path_factory):
    """The rarer class, "bad", is the positive one and sorts first."""
    sample, folder = Sample(nodes=1500, edges=1500), tmp_path_factory.mktemp("binary")
    sample.labels = np.where(sample.labels == 0, "bad", "good")
    result = train(graph := sample.partition(folder), folder / "model", epochs=5, no_report=False, target_precision=0.8)
    return sample, graph, folder / "model", result


@pytest.mark.parametrize(
    "flag",
    [{}, {"threshold": "auto"}, {"threshold": 0.123}, {"target_precision": 0.9}, {"target_recall": 0.9}],
    ids=str,
)
def test_a_threshold_is_the_best_that_validation_allows(binary, tmp_path, flag):
    sample, graph, model, result = binary
    written = embed(graph, model, tmp_path, predictions=True, **flag)
    flagged, truth, val = written["prediction"] == "bad", sample.labels == "bad", sample.split == "val"
    np.testing.assert_array_equal(written["split"], sample.split)
    np.testing.assert_array_equal(flagged, written["score"] >= manifest(tmp_path)["threshold"])
    precisions, recalls, _ = precision_recall_curve(truth[val], written["score"][val])
    precision, recall = precision_score(truth[val], flagged[val]), recall_score(truth[val], flagged[val])
    if flag == {"threshold": "auto"}:
        assert precision * recall / (precision + recall) == pytest.approx(
            max(precisions * recalls / (precisions + recalls))
        )
    elif "threshold" in flag:
        assert manifest(tmp_path)["threshold"] == 0.123
    elif "target_recall" in flag:
        assert recall == pytest.approx(min(recalls[recalls >= 0.9]))
    else:
        wanted = flag.get("target_precision", 0.8)
        assert precision >= wanted and recall == pytest.approx(max(recalls[precisions >= wanted]))
    if not flag:
        test = sample.split == "test"
        expected = {
            "precision": precision_score(truth[test], flagged[test]),
            "recall": recall_score(truth[test], flagged[test]),
            "flagged": flagged[test].sum(),
        }
        assert result["at_threshold"]["test"] == pytest.approx(expected)
        ranked = truth[test][np.argsort(-written["score"][test])]
        assert result["precision_at_k"] == pytest.approx({"10": ranked[:10].mean(), "100": ranked[:100].mean()})
        assert "Precision and recall" in (model / "report.html").read_text()


def test_curves_are_the_same_on_two_workers(binary, tmp_path):
    settings = {"init_from": binary[2], "learning_rate": 1e-12, "epochs": 1}
    with on(2):
        train(binary[1], tmp_path, **settings, store="partitioned")
    for name, curve in manifest(binary[2])["curves"].items():
        assert manifest(tmp_path)["curves"][name]["positives"] == curve["positives"]


def test_a_threshold_that_cannot_be_is_refused(binary, graph, model, tmp_path):
    for flags, message in [
        ({"threshold": 2}, "from 0 to 1, or auto"),
        ({"threshold": "nan"}, "from 0 to 1, or auto"),
        ({"threshold": 0.2, "target_recall": 0.5}, "Give one of"),
        ({"threshold": 0.2, "predictions": False}, "needs --predictions"),
    ]:
        with pytest.raises(sagepipe.InputError, match=message):
            embed(*binary[1:3], tmp_path, **{"predictions": True} | flags)
    with pytest.raises(sagepipe.InputError, match="two classes"):
        embed(graph, model, tmp_path, predictions=True, threshold=0.2)
    with pytest.raises(sagepipe.InputError, match="two classes"):
        train(graph, tmp_path, target_recall=0.2)


def test_nights_and_a_loaded_model_keep_the_threshold(binary, tmp_path):
    _, graph, model, result = binary
    tables = {name: graph.parent / name for name in ("nodes", "edges")}
    night = pq.read_table(sagepipe.nightly(**tables, model=model, root=tmp_path, predictions=True)["path"])
    for rows in (night, sagepipe.load_model(model).embed(**{name: pq.read_table(url) for name, url in tables.items()})):
        np.testing.assert_array_equal(
            rows["prediction"].to_numpy() == "bad", rows["score"].to_numpy() >= result["threshold"]
        )


def test_the_trees_score_as_a_users_own_do_and_a_loss_to_them_is_said(tmp_path, said):
    random = np.random.default_rng(0)
    x, split = random.normal(size=(3000, 4)), np.array(["train", "train", "val", "test"])[np.arange(3000) % 4]
    src, dst = np.repeat(np.arange(3000), 3), (np.arange(3000)[:, None] + [1, 17, 290]).flatten() % 3000
    means = x[dst].reshape(3000, 3, 4).mean(1)
    label = (x[:, 0] > 0.3) ^ (means[:, 1] + 0.3 * random.normal(size=3000) > 0.2)
    tables = write_tables(
        tmp_path, {"id": np.arange(3000), "features": x, "label": label, "split": split}, {"src": dst, "dst": src}
    )
    sagepipe.partition(**tables, directed=True, out=tmp_path / "graph")
    trees = train(tmp_path / "graph", tmp_path / "model", epochs=1, no_report=False)["baselines"]["trees"]
    rows = np.hstack([x, means])
    own = (
        HistGradientBoostingClassifier()
        .fit(rows[split == "train"], label[split == "train"])
        .predict_proba(rows[split == "test"])
    )
    assert trees["roc_auc"] >= roc_auc_score(label[split == "test"], own[:, 1]) - 0.01 > 0.85
    assert "loses to boosted trees" in said.text and "--preset strong" in said.text


@pytest.mark.parametrize(("kind", "metric"), [("classes", "micro_f1"), ("lists", "micro_f1"), ("numbers", "r2")])
def test_every_kind_of_label_has_trees(tmp_path, kind, metric):
    sample = Sample(nodes=900, edges=6000)
    sample.labels = {
        "classes": sample.labels,
        "lists": [[int(each), 3] for each in sample.labels],
        "numbers": sample.labels + 0.5,
    }[kind]
    assert (
        train(sample.partition(tmp_path), tmp_path / "model", epochs=1, no_report=False)["baselines"]["trees"][metric]
        > 0.4
    )
