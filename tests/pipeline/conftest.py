import logging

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


@pytest.fixture
def said(caplog, monkeypatch):
    """`said.text` is what the jobs have logged."""
    log = logging.getLogger("sagepipe")
    monkeypatch.setattr(log, "propagate", False)
    log.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, log.name):
        yield caplog
    log.removeHandler(caplog.handler)
