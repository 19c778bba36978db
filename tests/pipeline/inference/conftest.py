import pytest

import sagepipe
from tests.timed import SMALL, Bank


@pytest.fixture(scope="session")
def bank(tmp_path_factory):
    """`Bank()` partitioned, its targets, and a model of those."""
    folder = tmp_path_factory.mktemp("bank")
    graph, targets = Bank().partition(folder, parts=2)
    sagepipe.train(graph=graph, targets=targets, out=folder / "model", **SMALL)
    return graph, targets, folder / "model"
