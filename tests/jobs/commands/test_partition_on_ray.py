"""It is here, and not with the partitioner's other tests, so that `make test` starts only one cluster."""

import pytest

import sagepipe
from jobs.cluster.launcher import Launcher
from partitioning.io.tasks import in_threads
from tests.graphs import write_tables
from tests.partitioning.construct.brute_force import check, messy


@pytest.mark.parametrize("method", ["hash", "propagation"])
def test_ray_tasks_write_the_same_graph_as_threads(tmp_path, monkeypatch, cluster, method):
    nodes, edges = messy(text=True)
    job = write_tables(tmp_path, nodes, edges, 3) | {"method": method, "parts": 3}
    sagepipe.partition(**job, out=tmp_path / "ray", workers=2)
    monkeypatch.setattr(Launcher, "task_runner", lambda *_: in_threads(1))
    sagepipe.partition(**job, out=tmp_path / "threads")
    on_ray = check(tmp_path / "ray", nodes, edges)
    assert on_ray.manifest.fingerprint == sagepipe.info(tmp_path / "threads")["fingerprint"]
