import numpy as np
import pytest

import sagepipe
from partitioning.build import metis
from tests.graphs import shared
from tests.pipeline.helpers import Sample, embed, train


def test_metis_cuts_less_stays_balanced_and_changes_no_embedding(tmp_path):
    graphs, described = {method: tmp_path / method for method in ("hash", "metis")}, {}
    for method, graph in graphs.items():
        sagepipe.partition(**shared("photo"), out=graph, parts=4, method=method)
        described[method] = sagepipe.info(graph)
    assert described["hash"]["cut"] == pytest.approx(0.75, abs=0.01)
    assert described["metis"]["cut"] < 0.3
    assert max(described["metis"]["balance"].values()) < 1.1
    train(graphs["hash"], model := tmp_path / "model", aggregator="lstm", lstm_dim=8, epochs=1, max_steps=1)
    np.testing.assert_allclose(
        *(embed(graph, model, tmp_path / f"{graph.name}-out")["embedding"] for graph in graphs.values()), atol=1e-5
    )


@pytest.mark.parametrize(("nodes", "edges", "parts"), [(300, 1500, 3), (300, 0, 2), (20, 40, 8), (300, 1500, 1)])
def test_directed_and_tiny_graphs_keep_their_edges(tmp_path, nodes, edges, parts):
    sample = Sample(nodes=nodes, edges=edges)
    sample.directed = True
    graph = sample.partition(tmp_path, parts=parts, method="metis")
    train(graph, model := tmp_path / "model")
    np.testing.assert_allclose(embed(graph, model, tmp_path / "out")["embedding"], sample.formula(model), atol=1e-4)


def test_a_graph_too_large_for_one_process_is_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setattr(metis, "machine_memory", lambda: 100_000)
    with pytest.raises(sagepipe.InputError, match=r"one process.*300 nodes.*--method hash"):
        Sample().partition(tmp_path, method="metis")
    assert not (tmp_path / "graph").exists()
