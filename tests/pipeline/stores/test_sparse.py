"""A table that is nearly all zeros stays sparse, and gives the numbers of its dense form."""

import numpy as np
import pytest
import torch

from pipeline.kernels import cpu
from pipeline.stores import node_tables
from tests.pipeline.helpers import Sample, bag_of_words, embed, manifest, on, train, weights

pytestmark = pytest.mark.slow

EXACT = {"precision": "float32", "sampler": "keyed", "batch_size": 64}
CASES = [
    {},
    {"aggregator": "gcn"},
    {"aggregator": "attention"},
    {"architecture": "residual", "degree_features": True, "inductive": True},
    {"input_dropout": 0.2},
    {"id_embeddings": "on"},
    {"objective": "unsupervised"},
    {"dim": 1000, "max_steps": 1},
]


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return bag_of_words().partition(tmp_path_factory.mktemp("words"))


def cached_bytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize("case", CASES, ids=str)
def test_training_and_embedding_give_the_dense_numbers(graph, tmp_path, monkeypatch, case):
    found = train(graph, tmp_path / "sparse", cache_dir=tmp_path / "small", **EXACT | case)
    written = embed(graph, tmp_path / "sparse", tmp_path / "one", cache_dir=tmp_path / "small")
    monkeypatch.setattr(node_tables, "MOST_SPARSE_DENSITY", 0)
    expected = train(graph, tmp_path / "dense", cache_dir=tmp_path / "large", **EXACT | case)
    again = embed(graph, tmp_path / "sparse", tmp_path / "other", cache_dir=tmp_path / "large")
    assert found["losses"] == pytest.approx(expected["losses"], rel=1e-4)
    assert found["test"]["loss"] == pytest.approx(expected["test"]["loss"], rel=1e-3)
    np.testing.assert_allclose(written["embedding"], again["embedding"], atol=1e-5)
    assert cached_bytes(tmp_path / "small") < cached_bytes(tmp_path / "large") / 5


def test_the_default_model_never_writes_sparse_rows_out_and_is_dgls_formula(graph, tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "densify", lambda rows: pytest.fail("sparse rows were written out"))
    monkeypatch.setattr("pipeline.workflows.report.measure_references", lambda *_: {})  # explanations need dense rows
    train(graph, tmp_path / "model")
    written = embed(graph, tmp_path / "model", tmp_path / "out")["embedding"]
    np.testing.assert_allclose(written, bag_of_words().formula(tmp_path / "model"), atol=1e-5)


def test_a_dense_table_is_left_dense(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "sparse_linear", lambda *_: pytest.fail("a dense table was taken for sparse"))
    assert train(Sample(features=300).partition(tmp_path), tmp_path / "model")["test"]["micro_f1"] > 0.3


@pytest.mark.parametrize("workers", [2, 5])
def test_partitioned_workers_exchange_sparse_rows(graph, tmp_path, full, workers):
    """Of five workers, one has no shard."""
    if workers > 2 and not full:
        pytest.skip("it runs with --full")
    expected = train(graph, tmp_path / "one", no_report=False, **EXACT)
    alone = embed(graph, tmp_path / "one", tmp_path / "alone")["embedding"]
    with on(workers):
        found = train(graph, tmp_path / "many", no_report=False, workers=workers, store="partitioned", **EXACT)
        together = embed(graph, tmp_path / "one", tmp_path / "together", workers=workers)["embedding"]
    assert found["losses"] == pytest.approx(expected["losses"], rel=1e-4)
    torch.testing.assert_close(weights(tmp_path / "many"), weights(tmp_path / "one"), atol=2e-3, rtol=0)
    np.testing.assert_allclose(together, alone, atol=1e-5)
    assert manifest(tmp_path / "many")["report_rows"] == manifest(tmp_path / "one")["report_rows"]
