"""`explain` and the report's ranking of features, on graphs with planted causes."""

import numpy as np
import pandas as pd
import pytest

import sagepipe
from pipeline.config.recipes import RESIDUAL
from tests.graphs import write_tables
from tests.pipeline.helpers import embed, manifest, on, train
from tests.timed import SMALL, Bank, day, embedded
from tests.typed import Shop

pytestmark = pytest.mark.slow

NODES = 1200
COLUMNS = ["age", "debt", "fraud", "visits"]


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A node is positive if its own debt is high, or if a neighbour has the rare flag `fraud`."""
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("planted")
    nodes = pd.DataFrame(random.normal(size=(NODES, 4)), columns=COLUMNS).assign(id=np.arange(NODES))
    nodes["fraud"], nodes["city"] = (random.random(NODES) < 0.05) * 1.0, random.choice(["Oslo", "Lima"], NODES)
    src, dst = np.repeat(np.arange(NODES), 2), random.integers(NODES, size=2 * NODES)
    linked = np.zeros((NODES, NODES), bool)
    linked[src, dst] = linked[dst, src] = src != dst
    frauds = linked & (nodes["fraud"] > 0).to_numpy()
    nodes["label"] = (nodes["debt"] > 1) | frauds.any(1)
    sagepipe.partition(
        **write_tables(folder, nodes, {"src": src, "dst": dst}),
        feature_columns=[*COLUMNS, "city"],
        out=folder / "graph",
    )
    return folder / "graph", nodes, linked, frauds


def total(found, *lists):
    return sum(each["contribution"] for name in lists for each in found[name])


def assert_complete(found):
    """Integrated gradients add up to the change in the output, up to the quadrature's error."""
    change = found["output"] - found["baseline"]
    assert total(found, "features", "neighbour_features") == pytest.approx(change, abs=0.03 * abs(change) + 0.03)


RECIPE = {name: value for name, value in RESIDUAL.items() if name != "dim"}


@pytest.mark.parametrize("settings", [{}, RECIPE, {"aggregator": "pool"}], ids=["mean", "residual", "pool"])
def test_planted_causes_come_first(planted, tmp_path, settings):
    graph, nodes, linked, frauds = planted
    train(
        graph,
        model := tmp_path / "model",
        epochs=25,
        batch_size=128,
        dim=32,
        sampler="keyed",
        no_report=False,
        **settings,
    )
    scores = embed(graph, model, tmp_path / "out", predictions=True)["score"]
    importance = manifest(model)["importance"]
    assert [next(iter(ranked)) for ranked in importance.values()] == ["debt", "fraud"]
    assert "Feature importance" in (model / "report.html").read_text()
    by_debt, by_fraud = (nodes["debt"] > 1.5) & ~frauds.any(1), (nodes["debt"].abs() < 0.5) & (frauds.sum(1) == 1)
    assert np.mean(scores[by_debt | by_fraud] > 0.5) > 0.8
    for node in [*np.flatnonzero(by_debt & (scores > 0.5))[:2], *np.flatnonzero(by_fraud & (scores > 0.5))[:3]]:
        found = sagepipe.explain(node, graph=graph, model=model, top=100)
        assert found["id"] == node and found["prediction"] is True
        assert found["score"] == pytest.approx(scores[node], abs=1e-5) == 1 / (1 + np.exp(-found["output"]))
        assert_complete(found)
        named, real = {each["id"] for each in found["neighbours"]}, set(np.flatnonzero(linked[node]))
        assert named <= real if "aggregator" in settings else named == real  # one may give no maximum
        assert total(found, "neighbours") == pytest.approx(total(found, "neighbour_features"), abs=1e-4)
        if by_debt[node]:
            assert found["features"][0]["name"] == "debt" and found["features"][0]["contribution"] > 0
        else:
            assert found["neighbour_features"][0]["name"] == "fraud"
            assert frauds[node, found["neighbours"][0]["id"]] and found["neighbours"][0]["contribution"] > 0


def test_importance_and_trees_are_the_same_on_two_workers(planted, tmp_path):
    settings = {"no_report": False, "sampler": "keyed", "precision": "float32"}
    alone = train(planted[0], tmp_path / "alone", **settings)
    with on(2):
        assert train(planted[0], tmp_path / "two", store="partitioned", **settings)["baselines"][
            "trees"
        ] == pytest.approx(alone["baselines"]["trees"], abs=0.01)
    for kind, ranked in manifest(tmp_path / "alone")["importance"].items():
        assert manifest(tmp_path / "two")["importance"][kind] == pytest.approx(ranked, abs=1e-3)


@pytest.mark.parametrize(
    "settings", [{"fanouts": "3"}, {"fanouts": "3,3,3", "label_inputs": True}, {"aggregator": "attention"}], ids=str
)
def test_a_typed_graph(tmp_path, settings):
    shop = Shop()
    train(graph := shop.partition(tmp_path), model := tmp_path / "model", no_report=False, **settings)
    found = sagepipe.explain(7, graph=graph, model=model, top=1000)
    assert_complete(found)
    users, has = np.flatnonzero(shop.bought()[:, 7]), shop.tables["has"]
    expected = {("user", user) for user in users} | {("tag", tag) for tag in has["dst"][has["src"] == 7]}
    assert {(each["type"], each["id"]) for each in found["neighbours"]} == expected
    assert found["class"] == found["prediction"]
    assert "user.(id vector)" in [each["name"] for each in found["neighbour_features"]]


def test_a_number_as_of_a_time(tmp_path):
    bank = Bank()
    bank.targets["label"] = 1000.5 + 100 * bank.targets["label"]
    graph, targets = bank.partition(tmp_path)
    sagepipe.train(graph=graph, targets=targets, out=(model := tmp_path / "model"), **SMALL | {"no_report": False})
    found = sagepipe.explain(3, graph=graph, model=model, at=day(40), top=1000)
    expected = embedded(graph, model, tmp_path / "out", at=day(40), predictions=True)["prediction"][3]
    assert found["prediction"] == pytest.approx(expected, abs=1e-2) == found["output"]
    assert total(found, "features", "neighbour_features") == pytest.approx(found["output"] - found["baseline"], abs=2)
    assert {"paid.amount", "paid.at (age)", "sent (outgoing).at (age)"} <= {
        each["name"] for each in found["neighbour_features"]
    }
    own = {each["name"] for each in found["features"]}
    history = {name for name in own if name.startswith(("paid", "sent"))}
    assert {"paid (count, all time)", "paid.amount (sum, all time)", "sent (outgoing) (age of the last)"} <= history
    assert "income" in own - history <= {"income", "opened", "tags", "(which edges exist)"}


@pytest.mark.parametrize(
    ("cause", "timed"),
    [("edge.channel", True), ("edge.channel", False), ("edge.(count)", True), ("(which edges exist)", False)],
)
def test_a_cause_in_the_edges_comes_first(tmp_path, cause, timed):
    random = np.random.default_rng(0)
    risky = np.arange(400) % 4 == 0
    src = np.repeat(np.arange(400), np.where(risky, {"edge.(count)": 15, "(which edges exist)": 0}.get(cause, 4), 4))
    edges = pd.DataFrame({"src": src, "dst": random.integers(20, size=len(src))})
    edges["at"] = day(random.integers(30, size=len(src)))
    edges["amount"] = random.normal(size=len(src))
    edges["bank"] = random.choice(["north", "south"], len(src))
    edges["channel"] = np.where(risky[src] & (cause == "edge.channel"), "crypto", "card")
    edges.to_parquet(tmp_path / "e.parquet")
    pd.DataFrame({"id": range(400), "x": random.normal(size=400), "label": risky}).to_parquet(tmp_path / "a.parquet")
    relation = "path: e.parquet, src-type: account, dst-type: shop, edge-feature-columns: [amount, bank, channel]"
    (tmp_path / "schema.yaml").write_text(
        "nodes: {account: {path: a.parquet, feature-columns: x}}\n"
        f"edges: {{paid: {{{relation}{', time-column: at' if timed else ''}}}}}"
    )
    graph = tmp_path / "graph"
    sagepipe.partition(schema=tmp_path / "schema.yaml", out=graph, parts=1)
    train(graph, tmp_path / "model", fanouts="20", epochs=8, batch_size=32, id_embeddings="off", no_report=False)
    found = sagepipe.explain(0, graph=graph, model=tmp_path / "model", top=100)
    assert_complete(found)
    first = max(found["features"] + found["neighbour_features"], key=lambda entry: abs(entry["contribution"]))
    assert first["name"] == cause and first["contribution"] > 0.7 * (found["output"] - found["baseline"]) > 1
    importance = manifest(tmp_path / "model")["importance"]
    ranked = importance["features"] | importance["neighbour_features"]
    assert max(ranked, key=ranked.get) == cause


def test_a_node_without_neighbours_and_refusals(graph, model, tmp_path):
    found = sagepipe.explain("299", graph=graph, model=model, top=3)
    assert (len(found["features"]), found["neighbour_features"], found["neighbours"]) == (3, [], [])
    with pytest.raises(sagepipe.InputError, match="no node with the id 'x'"):
        sagepipe.explain("x", graph=graph, model=model)
    train(graph, tmp_path, objective="unsupervised", epochs=1)
    with pytest.raises(sagepipe.InputError, match="no prediction to explain"):
        sagepipe.explain(1, graph=graph, model=tmp_path)
