"""A night compares each node's features with those of the same id before, and new rows without times with the old."""

import numpy as np
import pandas as pd
import pytest

import sagepipe
from partitioning.formats.graph import Graph
from partitioning.io import Folder
from pipeline.nights.check_settings import CheckSettings
from pipeline.nights.node_columns import NodeRows, NodeSample, column_changes

pytestmark = pytest.mark.slow

NODES = 1000
TODAY = pd.Timestamp("2026-03-01")
COLUMNS = "income,visits,is_rare,plan,signup,last_seen"
DAY = pd.Timedelta(days=1)


def customers(count=NODES, seed=0):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "id": range(count),
            "income": random.lognormal(size=count),
            "visits": random.poisson(20, count),
            "is_rare": random.random(count) < 0.03,
            "plan": random.choice(["free", "plus", "team"], count, p=[0.8, 0.15, 0.05]),
            "signup": TODAY - DAY * random.integers(1, 1000, count),
            "last_seen": TODAY - DAY * random.geometric(0.4, count),
            "label": random.random(count) < 0.3,
        }
    )


def links(count=3000, seed=0):
    random = np.random.default_rng(seed)
    ends = {"src": random.integers(NODES, size=count), "dst": random.integers(NODES, size=count)}
    return pd.DataFrame(ends | {"amount": random.lognormal(size=count)})


def a_day_later(table):
    """Two in five have come back, and a few have another income or plan."""
    random = np.random.default_rng(1)
    came = random.random(len(table)) < 0.4
    other = customers(len(table), seed=2)
    few = random.random(len(table)) < 0.05
    return table.assign(
        visits=table["visits"] + came,
        last_seen=table["last_seen"].where(~came, TODAY),
        income=table["income"].where(~few, other["income"]) * 1.01,
        plan=table["plan"].where(~few, other["plan"]),
    )


def shuffled(column):
    return np.random.default_rng(0).permutation(column)


def rows_of(table, folder):
    sagepipe.partition(nodes=table, edges=links(10), feature_columns=COLUMNS, out=folder)
    return NodeRows.read(Graph.open(Folder(folder)).nodes, np.arange(NODES))


@pytest.mark.parametrize(
    ("column", "change"),
    [
        (None, None),
        *((column, shuffled) for column in COLUMNS.split(",")),
        ("income", lambda income: 2 * income),
        ("income", lambda income: income.where(income.index % 3 > 0)),
        ("plan", lambda plan: plan.str.upper()),
        ("signup", lambda signup: TODAY),
        ("signup", lambda signup: signup + 365 * DAY),
        ("signup", lambda signup: signup - 30 * DAY),
        ("signup", lambda signup: signup.where(signup.index % 2 > 0)),
    ],
)
def test_only_the_broken_column_is_named(tmp_path, column, change):
    before = NodeSample.of(rows_of(customers(), tmp_path / "before"))
    table = a_day_later(customers())
    table = table.assign(**{column: change(table[column])}) if column else table
    times = (TODAY + DAY).timestamp(), TODAY.timestamp()
    changes = column_changes(rows_of(table, tmp_path / "tonight"), before, *times)
    assert {name for name, found in changes.items() if found.value > CheckSettings().max_column_change} == {column} - {
        None
    }
    assert all(found.value < 0.15 for name, found in changes.items() if name != column)


def test_a_sample_holds_no_raw_column(tmp_path):
    table = customers()
    stored = b"".join(tensor.tobytes() for tensor in NodeSample.of(rows_of(table, tmp_path / "g")).tensors().values())
    assert sum(np.float64(np.float32(income)).tobytes() in stored for income in table["income"]) == 64


@pytest.fixture(scope="module")
def model(two_parts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("customers")
    columns = {"feature_columns": COLUMNS, "edge_feature_columns": "amount"}
    sagepipe.partition(nodes=customers(), edges=links(), out=folder / "graph", **columns)
    sagepipe.train(graph=folder / "graph", out=folder / "model", dim=8, fanouts="3", epochs=1, no_report=True)
    return folder / "model"


@pytest.fixture
def night(model, tmp_path):
    def run(day, nodes, edges):
        try:
            return sagepipe.nightly(
                nodes=nodes, edges=edges, model=model, root=tmp_path / "root", date=f"2026-03-{day:02}"
            )["status"]
        except sagepipe.HeldBackError as error:
            return str(error)

    return run


def test_a_first_night_is_compared_with_training_and_the_second_with_the_first(night):
    table = customers()
    bad = table.assign(visits=shuffled(table["visits"]))
    assert "column 'visits' is not as it was for the same ids in training" in night(1, bad, links())
    assert "there are 0 edges, where the training graph had" in night(1, table, links()[:0])
    assert "edges, where the training graph had" in night(1, table, links()[:1500])
    assert night(1, table, links()) == "passed"
    assert "column 'visits' is not as it was for the same ids on 2026-03-01" in night(2, bad, links())
    assert night(2, a_day_later(table), links()) == "passed"


def test_new_rows_without_times_are_checked_on_their_own(night):
    new_nodes = customers(1060, seed=3)[NODES:].assign(visits=0, signup=TODAY)  # as new customers are
    new_edges = links(200, seed=3)

    def second_night(nodes, edges):
        return night(2, pd.concat([customers(), nodes]), pd.concat([links(), edges]))

    assert night(1, customers(), links()) == "passed"
    message = second_night(new_nodes.assign(income=np.nan), new_edges.assign(amount=2 * new_edges["amount"]))
    assert "nodes that are new since 2026-03-01, column 'income' is missing in 100%" in message
    assert "edges that are new since 2026-03-01, the values of column 'amount' are" in message
    assert "another row is repeated" in second_night(new_nodes, pd.concat([new_edges, new_edges]))
    assert second_night(new_nodes, new_edges) == "passed"


def test_a_table_of_versions_shows_which_of_its_columns_always_change(tmp_path):
    random = np.random.default_rng(0)
    table = customers()[["id", "income"]]
    days = [table.assign(since=TODAY + number * DAY, clicks=random.normal(size=NODES)) for number in range(8)]
    days[7]["income"] = shuffled(table["income"])
    edges = links().assign(at=TODAY + DAY * random.uniform(-30, 8, 3000))
    columns = {"feature_columns": "income,clicks", "node_time_column": "since", "time_column": "at"}
    trained = {"nodes": pd.concat(days[:5]), "edges": edges[edges["at"] < TODAY + 5 * DAY]}
    sagepipe.partition(**trained, out=tmp_path / "graph", **columns)
    small = {"dim": 8, "fanouts": "3", "epochs": 1, "max_steps": 2, "no_report": True}
    sagepipe.train(graph=tmp_path / "graph", out=tmp_path / "model", objective="link", **small)
    given = {"nodes": pd.concat(days), "edges": edges, "model": tmp_path / "model", "root": tmp_path / "root"}
    for date in ("2026-03-07", "2026-03-08"):  # neither sees the bad day
        assert sagepipe.nightly(**given, date=date, max_drift=2)["checks"]["column_change"]["value"] < 0.15
    with pytest.raises(sagepipe.HeldBackError, match="column 'income' is not as it was"):
        sagepipe.nightly(**given, date="2026-03-09", max_drift=2)
