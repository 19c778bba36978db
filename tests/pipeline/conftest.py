import pytest

from tests.pipeline.helpers import Sample, train


@pytest.fixture(scope="session")
def graph(tmp_path_factory):
    """`Sample()`, partitioned."""
    return Sample().partition(tmp_path_factory.mktemp("sample"))


@pytest.fixture(scope="session")
def model(graph):
    train(graph, graph.parent / "model", epochs=5)
    return graph.parent / "model"
