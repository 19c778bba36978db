import numpy as np
import pytest

import sagepipe
from partitioning.construct import metis, plan, propagation
from tests.graphs import shared
from tests.pipeline.helpers import Sample, embed, train

pytestmark = pytest.mark.slow


def test_both_methods_cut_less_stay_balanced_and_change_no_embedding(tmp_path):
    graphs, described = {method: tmp_path / method for method in ("hash", "metis", "propagation")}, {}
    for method, graph in graphs.items():
        sagepipe.partition(**shared("photo"), out=graph, parts=4, method=method)
        described[method] = sagepipe.info(graph)
    assert described["hash"]["cut"] == pytest.approx(0.75, abs=0.01)
    for method in ("metis", "propagation"):
        assert described[method]["cut"] < 0.3
        assert max(described[method]["balance"].values()) < 1.1
    train(graphs["hash"], model := tmp_path / "model", aggregator="lstm", lstm_dim=8, epochs=1, max_steps=1)
    first, *others = (embed(graph, model, tmp_path / f"{graph.name}-out")["embedding"] for graph in graphs.values())
    np.testing.assert_allclose(others, [first, first], atol=1e-5)


@pytest.mark.parametrize("directed", [False, True])
def test_propagation_finds_planted_communities_in_tasks_that_each_see_a_tenth(tmp_path, monkeypatch, directed):
    monkeypatch.setattr(propagation, "NODES_PER_GROUP", 600)
    monkeypatch.setattr(propagation, "NODES_READ_AT_ONCE", 2000)
    monkeypatch.setattr(plan, "SHARD_BYTES", 50_000)
    sample = Sample(nodes=6000, edges=40_000, classes=4)
    sample.directed, planted = directed, (sample.src % 4 != sample.dst % 4).mean()
    described = sagepipe.info(sample.partition(tmp_path, parts=4, method="propagation"))
    assert described["cut"] < planted + 0.05 < 0.4
    assert max(described["balance"].values()) < 1.05


def test_propagation_refuses_too_many_parts(tmp_path):
    with pytest.raises(sagepipe.InputError, match="at most 256 parts"):
        Sample().partition(tmp_path, parts=257, method="propagation")


@pytest.mark.parametrize("method", ["metis", "propagation"])
@pytest.mark.parametrize(("nodes", "edges", "parts"), [(300, 1500, 3), (300, 0, 2), (20, 40, 8), (300, 1500, 1)])
def test_directed_and_tiny_graphs_keep_their_edges(tmp_path, nodes, edges, parts, method):
    sample = Sample(nodes=nodes, edges=edges)
    sample.directed = True
    graph = sample.partition(tmp_path, parts=parts, method=method)
    train(graph, model := tmp_path / "model")
    np.testing.assert_allclose(embed(graph, model, tmp_path / "out")["embedding"], sample.formula(model), atol=1e-4)


def test_a_graph_too_large_for_one_process_is_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setattr(metis, "machine_memory", lambda: 100_000)
    with pytest.raises(sagepipe.InputError, match=r"one process.*300 nodes.*--method propagation"):
        Sample().partition(tmp_path, method="metis")
    assert not (tmp_path / "graph").exists()
