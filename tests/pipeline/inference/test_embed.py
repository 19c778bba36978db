import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch.nn.functional as F
from torch import from_numpy

import sagepipe
from tests.pipeline.helpers import Sample, embed, manifest, train, weights
from tests.worker_group import on_worker_group


def assert_formula(sample, graph, model, out):
    vectors = embed(graph, model, out)["embedding"]
    np.testing.assert_allclose(vectors, sample.formula(model), rtol=0, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize(
    ("features", "directed", "fanouts"),
    [(9, False, "25,10"), (41, False, "25,10"), (9, True, "5"), (41, True, "3,3,3")],
)
def test_embeddings_equal_the_formula(tmp_path, features, directed, fanouts):
    sample = Sample(nodes=1500, edges=6000, features=features)
    sample.directed, sample.x = directed, sample.x * 30 + 100
    sample.src[:1400], sample.dst[:1400] = np.arange(1400), 0  # a hub
    graph = sample.partition(tmp_path)
    train(graph, tmp_path / "model", fanouts=fanouts)
    assert_formula(sample, graph, tmp_path / "model", tmp_path / "out")


def test_embedding_again_gives_the_same_vectors(graph, model, tmp_path):
    first, again = (embed(graph, model, tmp_path / name)["embedding"] for name in ("first", "again"))
    np.testing.assert_array_equal(first, again)


@pytest.mark.parametrize("parts", [1, 3])
def test_two_workers_give_the_vectors_of_one(graph, model, tmp_path, parts):
    one = embed(graph, model, tmp_path / "one")
    with on_worker_group(2):
        two = embed(Sample().partition(tmp_path, parts=parts), model, tmp_path / "two")
    np.testing.assert_allclose(two["embedding"], one["embedding"], rtol=0, atol=1e-6)


def test_spilled_layers_give_the_same_vectors(model, tmp_path, said):
    graph = Sample(nodes=5000, edges=20_000).partition(tmp_path)
    in_memory = embed(graph, model, tmp_path / "memory")["embedding"]
    assert "spill to" not in said.text
    spilled = embed(graph, model, tmp_path / "disk", memory_gb=1e-6)["embedding"]
    assert "spill to" in said.text
    with on_worker_group(2):
        shared = embed(graph, model, tmp_path / "two", memory_gb=1e-6)["embedding"]
    np.testing.assert_allclose([spilled, shared], [in_memory] * 2, rtol=0, atol=1e-6)


def test_two_models_on_one_graph_each_get_their_own_scaling(graph, model, tmp_path):
    shifted = Sample(seed=1)
    shifted.x = shifted.x * 5 + 3
    train(shifted.partition(tmp_path), other := tmp_path / "other")
    assert (weights(other)["input.scale"] > 3 * weights(model)["input.scale"]).all()
    for number, each in enumerate([model, other, model]):
        assert_formula(Sample(), graph, each, tmp_path / f"out-{number}")


def test_a_graph_that_the_model_never_saw(model, tmp_path):
    sample = Sample(nodes=450, seed=2)
    assert_formula(sample, sample.partition(tmp_path, label_column=""), model, tmp_path / "out")


@pytest.mark.parametrize(
    ("features", "directed", "difference"),
    [(8, False, r"8 features.*9 features.*--feature-columns"), (9, True, r"has directed.*undirected.*--directed")],
)
def test_a_graph_that_does_not_fit_is_refused(model, tmp_path, features, directed, difference):
    sample = Sample(features=features)
    sample.directed = directed
    graph = sample.partition(tmp_path)
    with pytest.raises(sagepipe.InputError, match=difference):
        embed(graph, model, tmp_path / "out")
    assert not (tmp_path / "out" / "_manifest.json").exists()


@pytest.mark.parametrize(
    ("labels", "positive"),
    [(["b", "c", "a"], None), ([30, 10, 20], None), ([True, True, False], True), (["ok", "ok", "fraud"], "fraud")],
)
def test_predictions(tmp_path, labels, positive):
    sample, out, model = Sample(), tmp_path / "out", tmp_path / "model"
    sample.labels = np.array(labels)[sample.labels]
    graph = sample.partition(tmp_path)
    train(graph, model, epochs=20)
    written, described, tensors = embed(graph, model, out, predictions=True), manifest(out), weights(model)
    assert list(written) == ["id", "embedding", "prediction", "probabilities"] + ["score"] * (positive is not None) + [
        "split"
    ]
    assert (described["classes"], described["positive_class"]) == (sorted(set(labels)), positive)
    logits = F.linear(from_numpy(written["embedding"]).float(), tensors["head.weight"], tensors["head.bias"])
    np.testing.assert_allclose(written["probabilities"], logits.softmax(1), atol=1e-5)
    np.testing.assert_array_equal(written["prediction"], np.array(described["classes"])[logits.argmax(1)], strict=True)
    assert (written["prediction"] == sample.labels).mean() > 0.6
    if positive is not None:
        np.testing.assert_array_equal(
            written["score"], written["probabilities"][:, described["classes"].index(positive)]
        )


def test_other_tools_read_the_folder(graph, model, tmp_path):
    vectors = embed(graph, model, out := tmp_path / "out")["embedding"]
    schema = pq.read_table(out).schema
    assert (schema.names, schema.types) == (["id", "embedding"], [pa.int64(), pa.list_(pa.float32(), 16)])
    np.testing.assert_array_equal(np.stack(pd.read_parquet(out).sort_values("id")["embedding"]), vectors)
    rows = duckdb.read_parquet(f"{out}/*.parquet").order("id").fetchall()
    np.testing.assert_array_equal([embedding for _, embedding in rows], vectors)
