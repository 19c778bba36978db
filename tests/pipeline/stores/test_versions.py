"""A node table that holds versions, against a graph made of the one snapshot that pandas finds for each time."""

import numpy as np
import pandas as pd
import pytest

import sagepipe
from tests.timed import SMALL, Bank, assert_same_rows, day, embedded
from tests.worker_group import on_worker_group

pytestmark = pytest.mark.slow

HOUR = pd.Timedelta(hours=1)


def snapshot_at(time):
    bank, versions = Bank(), Bank().with_versions().tables["account"]
    bank.tables["account"] = versions[versions["since"] < time].sort_values("since").groupby("id").tail(1)
    return bank


@pytest.mark.parametrize(
    ("partitioning", "settings"),
    [({}, {"degree_features": True}), ({"method": "propagation"}, {"aggregator": "pool"})],
    ids=["mean", "pool"],
)
def test_every_route_reads_the_last_version_before_its_time(tmp_path, partitioning, settings):
    bank, model = Bank().with_versions(), tmp_path / "model"
    graph, targets = bank.partition(tmp_path, **partitioning)
    one = sagepipe.train(graph=graph, targets=targets, out=model, **SMALL | settings)
    time = bank.tables["account"]["since"].sort_values().iloc[150]  # a version of that very time does not count yet
    snapshot, _ = snapshot_at(time).partition(tmp_path / "snapshot", **partitioning)
    expected = embedded(snapshot, model, tmp_path / "expected", at=time)
    with pytest.raises(sagepipe.InputError, match="has only today's"):
        embedded(snapshot, model, tmp_path / "refused", targets=targets)
    asked = pd.DataFrame({"id": range(60), "time": time})
    assert_same_rows(embedded(graph, model, tmp_path / "at", at=time), expected)
    assert_same_rows(embedded(graph, model, tmp_path / "rows", targets=asked), expected)
    assert_same_rows(embedded(graph, model, tmp_path / "only", at=time, only="0,1", type="account"), expected[:2])
    with on_worker_group(2):
        two = sagepipe.train(
            graph=graph, targets=targets, out=tmp_path / "two", store="partitioned", **SMALL | settings
        )
        assert_same_rows(embedded(graph, model, tmp_path / "rows-2", targets=asked), expected)
    assert two["losses"] == pytest.approx(one["losses"], abs=2e-4)
    if not partitioning:  # a hub's sample of a relation without times depends on the parts
        edges = {name: bank.tables[name] for name in bank.schema["edges"]}
        frames = sagepipe.load_model(model).embed({"account": bank.tables["account"]}, edges, at=time).to_pandas()
        assert_same_rows(frames.drop_duplicates("id").sort_values("id"), expected)


@pytest.mark.parametrize(("hours_later", "lowest", "highest"), [(-1, 0.95, 1), (1, 0.3, 0.7)])
def test_a_balance_predicts_only_if_it_was_known(tmp_path, hours_later, lowest, highest):
    random = np.random.default_rng(0)
    times, labels = (
        day(random.integers(10, 90, 1000)) + HOUR * random.integers(24, size=1000),
        random.random(1000) < 0.4,
    )
    nodes = pd.concat(
        [
            pd.DataFrame({"id": range(1000), "since": day(0) + HOUR, "features": random.normal(size=1000)}),
            pd.DataFrame({"id": range(1000), "since": times + hours_later * HOUR, "features": 5.0 * labels}),
        ]
    )
    result = sagepipe.run(
        nodes=nodes,
        node_time_column="since",
        edges=pd.DataFrame({"src": [0], "dst": [1]}),
        static="edges",
        targets=pd.DataFrame({"id": range(1000), "time": times, "label": labels}),
        horizon=0,
        out=tmp_path,
        **SMALL | {"epochs": 3, "no_report": False},
    )["train"]
    assert lowest <= result["test"]["roc_auc"] <= highest
    assert lowest <= result["baselines"]["trees"]["roc_auc"] <= highest


def test_a_node_exists_from_its_first_version_and_has_one_at_a_time(tmp_path):
    nodes = pd.DataFrame({"id": [0, 1, 2, 2], "since": day(np.array([0, 0, 5, 9])), "features": [1.0, 2, 3, 4]})
    tables = {"edges": pd.DataFrame({"src": [0], "dst": [1]}), "node_time_column": "since"}
    sagepipe.run(nodes=nodes, **tables, out=tmp_path, **SMALL)
    for number, ids in {5: [0, 1], 6: [0, 1, 2]}.items():
        rows = embedded(tmp_path / "graph", tmp_path / "model", tmp_path / str(number), at=day(number) + HOUR)
        assert rows["id"].tolist() == ids
    with pytest.raises(sagepipe.InputError, match="Node id 2 has two rows at 2025-01-06"):
        sagepipe.partition(nodes=nodes.assign(since=day(5)), **tables, out=tmp_path / "twice")
