"""`load_model(graph=).predict` against brute force: partition the joined tables, and embed those."""

import shutil

import numpy as np
import pandas as pd
import pytest

import sagepipe
from pipeline.inference import resident
from tests import shop as database
from tests.pipeline.inference.test_overlay import plain_rows, plain_tables
from tests.pipeline.tasks.test_pairs import ratings
from tests.timed import SMALL, Bank, day, rows_in
from tests.typed import Shop

pytestmark = pytest.mark.usefixtures("two_parts")


def assert_as_in(folder, model, **request):
    """Every node is as in a folder of embeddings, be it asked about alone or with all others."""
    expected = rows_in(folder)
    for rows in (expected, expected[:1], expected[1:2], expected[-1:]):
        found = model.predict(rows["id"], **request).to_pandas()
        assert found["id"].tolist() == rows["id"].tolist()
        assert set(found) == set(rows) - {"split"}
        for name in {"embedding", "probabilities", "score"} & set(found):
            np.testing.assert_allclose(np.stack(found[name]), np.stack(rows[name]), atol=1e-5)
        if "prediction" in found:
            assert found["prediction"].tolist() == pytest.approx(rows["prediction"].tolist(), rel=1e-4)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("reading", "training"),
    [
        ({"weight_column": "weight"}, {"degree_features": True, "id_embeddings": "on"}),
        ({"text_columns": "title"}, {"fanouts": "3,3,3"}),
        ({"directed": True, "method": "metis"}, {"aggregator": "lstm", "lstm_dim": 4}),
        slow({"both_directions": True, "edge_feature_columns": "weight"}, {"label_inputs": True}),
        slow({"weight_column": "weight"}, {"aggregator": "gcn", "architecture": "residual"}),
        slow({}, {"aggregator": "pool"}),
        slow({}, {"aggregator": "attention"}),
        slow({}, {"layer": "dgl.nn:GATConv", "layer_options": "{num_heads: 2}"}),
    ],
    ids=str,
)
def test_a_plain_graph(tmp_path, reading, training):
    nodes, edges = plain_tables()
    nodes["title"] = [f"word{row % 37} and term{row % 91}" for row in range(len(nodes))]
    new_nodes, new_edges = plain_rows(nodes, edges)
    reading = reading | {"feature_columns": "size,colour"}
    layer = {"layer": training.get("layer")}
    sagepipe.run(nodes=nodes, edges=edges, out=tmp_path / "stored", predictions=True, **reading | SMALL | training)
    model = sagepipe.load_model(tmp_path / "stored/model", graph=tmp_path / "stored/graph", **layer)

    # With new nodes alone, far fewer of the stored ones are stale than with a changed one.
    for name, rows in {"new": new_nodes[1:], "changed": new_nodes}.items():
        all_nodes = pd.concat([nodes, rows]).drop_duplicates("id", keep="last")
        sagepipe.partition(nodes=all_nodes, edges=pd.concat([edges, new_edges]), out=tmp_path / name, **reading)
        out = tmp_path / f"of-{name}"
        sagepipe.embed(graph=tmp_path / name, model=tmp_path / "stored/model", out=out, predictions=True, **layer)
        assert_as_in(out, model, nodes=rows, edges=new_edges)
    shutil.rmtree(tmp_path / "stored/graph")
    shutil.rmtree(tmp_path / "stored/model")
    assert_as_in(tmp_path / "stored/embeddings", model)
    assert model.predict(nodes=new_nodes[::-1])["id"].to_pylist() == [901, 900, 0]


def test_only_the_nodes_that_a_request_changes_are_computed(tmp_path, monkeypatch):
    nodes, edges = plain_tables()
    sagepipe.run(nodes=nodes, edges=edges, feature_columns="size", out=tmp_path, **SMALL)
    model = sagepipe.load_model(tmp_path / "model", graph=tmp_path / "graph")
    computed = {}
    outputs = resident._Update._outputs

    def counted(update, depth, nodes_by_type):
        computed[depth] = len(nodes_by_type["node"])
        return outputs(update, depth, nodes_by_type)

    monkeypatch.setattr(resident._Update, "_outputs", counted)
    model.predict([3, 4])
    assert computed == {}
    model.predict([3], pd.DataFrame({"id": [900], "size": [1.0]}), pd.DataFrame({"src": [900], "dst": [3]}))
    assert computed == {2: 1, 1: 2}


def test_a_typed_graph_whose_edges_bring_new_nodes(tmp_path):
    shop = Shop()
    stored = shop.partition(tmp_path / "stored")
    sagepipe.train(graph=stored, out=tmp_path / "model", id_embeddings="on", **SMALL)
    item = pd.DataFrame({"id": [500], "features": [np.ones(5, np.float32)], "label": [0], "split": ["test"]})
    edges = {
        "bought": pd.DataFrame({"src": [0, 700, 700], "dst": [500, 500, 0], "split": "val"}),
        "follows": pd.DataFrame({"src": [701, 1], "dst": [1, 700]}),
    }
    for name, frame in {"item": item, **edges}.items():
        table = shop.tables[name]
        shop.tables[name] = {column: np.concatenate([table[column], frame[column].tolist()]) for column in table}
    joined = shop.partition(tmp_path / "joined")
    sagepipe.embed(graph=joined, model=tmp_path / "model", out=tmp_path / "out", predictions=True)
    model = sagepipe.load_model(tmp_path / "model", graph=stored)
    for node_type in ("item", "user", "tag"):
        assert_as_in(tmp_path / "out" / f"type={node_type}", model, type=node_type, nodes={"item": item}, edges=edges)


@pytest.mark.parametrize(("versions", "neighbours"), [(True, "recent"), slow(False, "uniform")])
def test_a_timed_graph(tmp_path, versions, neighbours):
    bank = Bank().with_versions() if versions else Bank()
    stored, targets = bank.partition(tmp_path / "stored")
    sagepipe.train(graph=stored, targets=targets, out=tmp_path / "model", neighbours=neighbours, **SMALL)
    accounts = bank.tables["account"].sort_values("id", kind="stable")
    changed = accounts[:1].assign(income=9.0, tags=None)
    new = changed.assign(id=99, since=day(45.5)) if versions else changed.assign(id=99)
    new_accounts = pd.concat([changed, new])
    edges = {
        "paid": bank.tables["paid"][:4].assign(src=[0, 99, 99, 1], dst=[0, 0, 77, 3], at=day([58, 59, 101, 20])),
        "sent": bank.tables["sent"][:2],
        "owns": pd.DataFrame({"src": [99, 99, 0], "dst": [0, 1, 1]}),
    }
    bank.tables["account"] = pd.concat([accounts[1:], new_accounts])
    for name, frame in edges.items():
        bank.tables[name] = pd.concat([bank.tables[name], frame])
    joined, _ = bank.partition(tmp_path / "joined")

    model = sagepipe.load_model(tmp_path / "model", graph=stored)
    for number in (60.5, 100, 103):  # in the past, at the graph's end, and later
        out = tmp_path / str(number)
        sagepipe.embed(graph=joined, model=tmp_path / "model", at=day(number), out=out, predictions=True)
        for node_type in ("account", "device"):
            rows = {"nodes": {"account": new_accounts}, "edges": edges}
            assert_as_in(out / f"type={node_type}", model, type=node_type, at=day(number), **rows)

    now = model.predict([1], at=pd.Timestamp.now())["embedding"].to_pylist()
    np.testing.assert_allclose(model.predict([1])["embedding"].to_pylist(), now, atol=1e-5)
    today = edges["sent"].assign(at=pd.Timestamp.now().normalize())
    with pytest.raises(sagepipe.InputError, match=r"count from the next day on.*give a later `at`"):
        model.predict([1], edges={"sent": today})


def test_rows_of_a_database_follow_their_references(tmp_path):
    frames = database.shop()
    schema = database.write(tmp_path / "stored", frames)
    sagepipe.run(schema=schema, question="q", out=tmp_path / "out", **SMALL)
    model = sagepipe.load_model(tmp_path / "out/model", graph=tmp_path / "out/graph")
    stored_order = int(frames["orders"].dropna().sort_values("at")["order"].iloc[-1])
    new = {
        "customers": pd.DataFrame({"customer": [500], "joined": day([199.5]), "age": [33]}),
        "orders": pd.DataFrame(
            {"order": [900, 901, 902], "at": day([200.5, 201.5, 201.7]), "customer": [500, 101, None]}
        ),
        "lines": pd.DataFrame({"order": [900, 900, 901, 902, stored_order], "sku": list("azbcd"), "quantity": 2}),
        "returns": pd.concat([pd.DataFrame({"order": [900, 900], "reason": "late"}), frames["returns"][:1]]),
    }
    new["lines"]["price"] = 99.0
    joined = database.write(tmp_path / "joined", {name: pd.concat([frames[name], new[name]]) for name in frames})
    sagepipe.partition(schema=joined, out=tmp_path / "graph")
    sagepipe.embed(
        graph=tmp_path / "graph", model=tmp_path / "out/model", at=day(202), out=tmp_path / "all", predictions=True
    )

    edges = {"lines": new.pop("lines")}
    for node_type in ("customers", "orders", "products", "returns"):
        assert_as_in(tmp_path / "all" / f"type={node_type}", model, type=node_type, nodes=new, edges=edges, at=day(202))
    with pytest.raises(
        sagepipe.InputError, match=r"edges\.lines takes its time from column 'order', whose value '900'"
    ):
        model.predict([101], edges=edges)
    stored = frames["orders"][frames["orders"]["order"] == stored_order]
    with pytest.raises(sagepipe.InputError, match="would count twice"):
        model.predict([101], nodes={"orders": stored}, at=day(202))
    with pytest.raises(sagepipe.InputError, match="cannot change a reference"):
        model.predict([101], nodes={"orders": stored.assign(at=day(201), customer=500)}, at=day(202))
    with pytest.raises(sagepipe.InputError, match="column 'at' must hold times"):
        model.predict([101], nodes={"orders": [{"order": 900, "at": [1], "customer": 101}]}, edges=edges)


def test_an_id_in_text_keeps_the_spelling_that_the_graph_has(tmp_path):
    edges = pd.DataFrame({"src": np.arange(60) % 29, "dst": ["1.0", "2.0", "2.1", "A"] * 15})
    types = {"src_type": "user", "dst_type": "item"}
    new = [{"src": 99, "dst": "2.0"}]
    sagepipe.run(edges=edges, out=tmp_path / "out", **types, **SMALL)
    sagepipe.partition(edges=pd.concat([edges, pd.DataFrame(new)]), out=tmp_path / "graph", **types)
    sagepipe.embed(graph=tmp_path / "graph", model=tmp_path / "out/model", out=tmp_path / "all")
    model = sagepipe.load_model(tmp_path / "out/model", graph=tmp_path / "out/graph")
    assert_as_in(tmp_path / "all/type=user", model, type="user", edges=new)


def test_a_date_among_times_in_a_zone_is_refused(tmp_path):
    times = pd.date_range("2025-01-01 03:17", periods=200, freq="7h", tz="Asia/Tokyo")
    edges = pd.DataFrame({"src": np.arange(200) % 29, "dst": np.arange(200) % 13 + 29, "at": times})
    sagepipe.run(edges=edges, time_column="at", out=tmp_path / "out", **SMALL)
    model = sagepipe.load_model(tmp_path / "out/model", graph=tmp_path / "out/graph")
    with pytest.raises(sagepipe.InputError, match="column 'at' has dates"):
        model.predict([1], edges=[{"src": 1, "dst": 30, "at": "2025-04-11"}])


@pytest.mark.parametrize("timed", [True, slow(False)])
def test_labels_on_edges(tmp_path, timed):
    rows = ratings(200, 30)
    reading = {"edge_label_column": "bad", "edge_feature_columns": "rating", "time_column": "at" if timed else None}
    sagepipe.run(edges=rows[:-20], out=tmp_path / "stored", **reading | SMALL)
    model = sagepipe.load_model(tmp_path / "stored/model", graph=tmp_path / "stored/graph")
    sagepipe.partition(edges=rows, out=tmp_path / "joined", **reading)
    pairs = rows[["src", "dst"]][-30:]
    at = day(40) if timed else None
    if timed:  # with a trader whom the graph has never seen
        pairs = pd.concat([pairs, pd.DataFrame({"src": [777, 1], "dst": [2, 777]})]).assign(time=at)
    sagepipe.embed(graph=tmp_path / "joined", model=tmp_path / "stored/model", targets=pairs, out=tmp_path / "out")
    expected = pd.read_parquet(tmp_path / "out")
    found = model.predict(expected[["src", "dst"]].to_numpy(), edges=rows[-20:], at=at).to_pandas()
    assert found["src"].tolist() == expected["src"].tolist()
    for name in ("embedding", "score"):
        np.testing.assert_allclose(np.stack(found[name]), np.stack(expected[name]), atol=1e-5)
