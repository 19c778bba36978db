"""`embed --only` and `similar`."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sagepipe
from pipeline.config.registry import AGGREGATORS
from tests.graphs import read_embeddings
from tests.pipeline.helpers import Sample, embed, train


@pytest.mark.parametrize("aggregator", AGGREGATORS)
def test_only_gives_the_full_jobs_rows(tmp_path, aggregator):
    sample, ids = Sample(nodes=2000, edges=4000), [3, 500, 1999]
    sample.directed = aggregator == "pool"
    sample.weights = np.arange(4000) % 5 if aggregator == "gcn" else None
    graph = sample.partition(tmp_path)
    train(graph, model := tmp_path / "model", aggregator=aggregator, fanouts="3,2", degree_features=True, epochs=1)
    whole = embed(graph, model, tmp_path / "whole", predictions=True)
    assert sagepipe.embed(graph=graph, model=model, out=tmp_path / "some", only=ids, predictions=True)["nodes"] == 3
    some = pq.read_table(tmp_path / "some").sort_by("id").to_pydict()
    assert some["split"] == whole.pop("split")[ids].tolist()
    for name, column in whole.items():
        np.testing.assert_allclose(some[name], column[ids], atol=1e-6)


def test_ids_come_as_a_list_a_text_file_or_a_table(graph, model, tmp_path):
    (tmp_path / "ids.txt").write_text("7\r\n\n299\n7\n")
    pq.write_table(pa.table({"note": ["a", "b"], "ID": [299, 7]}), tmp_path / "ids.parquet")
    for number, only in enumerate(["7,299", tmp_path / "ids.txt", tmp_path / "ids.parquet"]):
        sagepipe.embed(graph=graph, model=model, out=tmp_path / f"{number}", only=only)
        assert read_embeddings(tmp_path / f"{number}")[0] == [7, 299]
    with pytest.raises(sagepipe.InputError, match=r"1 of 2 ids are not in .* '007'"):
        sagepipe.embed(graph=graph, model=model, out=tmp_path / "out", only="7,007")


def test_similar_is_a_brute_force(graph, model, tmp_path):
    vectors = embed(graph, model, tmp_path / "out")["embedding"]
    found = sagepipe.similar(42, embeddings=tmp_path / "out", top=5)["neighbours"]
    cosines = vectors @ vectors[42]
    assert [node["id"] for node in found] == np.argsort(-cosines)[1:6].tolist()
    assert [node["similarity"] for node in found] == pytest.approx(np.sort(cosines)[-2:-7:-1], abs=1e-6)
    with pytest.raises(sagepipe.InputError, match="has no node 'x'"):
        sagepipe.similar("x", embeddings=tmp_path / "out")
