import pytest

import sagepipe
from tests.graphs import shared
from tests.pipeline.helpers import Sample, embed


def test_embeddings_beside_the_baselines(graph, model, tmp_path):
    embed(graph, model, tmp_path / "out")
    scores = sagepipe.evaluate(graph=graph, embeddings=tmp_path / "out", deepwalk=True)["scores"]
    assert list(scores) == ["embeddings", "raw_features", "deepwalk", "deepwalk_features", "random"]
    f1 = {name: each["micro_f1"] for name, each in scores.items()}
    assert min(f1["embeddings"], f1["deepwalk"], f1["deepwalk_features"]) > f1["raw_features"] > f1["random"]


def test_a_model_scores_a_graph_that_it_never_saw(model, tmp_path):
    sample = Sample(nodes=450, seed=3)
    other = sample.partition(tmp_path)
    predicted = embed(other, model, tmp_path / "out", predictions=True)["prediction"]
    scores = sagepipe.evaluate(graph=other, embeddings=tmp_path / "out")["scores"]
    assert scores["predictions"]["micro_f1"] == pytest.approx(
        (predicted == sample.labels)[sample.split == "test"].mean()
    )


def test_embeddings_that_lack_nodes_and_a_graph_without_labels_are_refused(graph, model, tmp_path):
    embed(graph, model, tmp_path / "out")
    with pytest.raises(sagepipe.InputError, match="lacks 150 of the labelled nodes"):
        sagepipe.evaluate(graph=Sample(nodes=450).partition(tmp_path / "a"), embeddings=tmp_path / "out")
    with pytest.raises(sagepipe.InputError, match="no labels"):
        sagepipe.evaluate(graph=Sample().partition(tmp_path / "b", label_column=""), embeddings=tmp_path / "out")


@pytest.mark.long
def test_unsupervised_embeddings_of_cora_beat_raw_features_and_an_untrained_model(tmp_path):
    scores = {}
    for name, settings in {"trained": {"epochs": 8}, "untrained": {"epochs": 1, "learning_rate": 1e-12}}.items():
        sagepipe.run(**shared("cora"), out=(out := tmp_path / name), objective="unsupervised", **settings)
        scores[name] = sagepipe.evaluate(graph=out / "graph", embeddings=out / "embeddings")["scores"]
    rivals = scores["trained"]["raw_features"], scores["untrained"]["embeddings"]
    assert scores["trained"]["embeddings"]["micro_f1"] > max(rival["micro_f1"] for rival in rivals) + 0.03
