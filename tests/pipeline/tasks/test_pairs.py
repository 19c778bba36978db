"""Labels on edges: what a pair may see, what is written for it, and that workers and stores agree."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import r2_score, roc_auc_score

import sagepipe
from partitioning.formats.history import Amount, EdgeHistory, History
from pipeline.stores import Adjacency
from pipeline.stores.history import history_names
from pipeline.stores.pair_history import read_pair_history
from tests.worker_group import on_worker_group

SMALL = {"dim": 16, "fanouts": "4,3", "epochs": 3, "batch_size": 128, "report": False}
LABELLED = {"edge_label_column": "bad", "edge_feature_columns": "rating", "parts": 2}
START = pd.Timestamp("2025-01-01")


def ratings(pairs=600, nodes=60):
    """A random rating, and an hour later the same rating back. So only the second has a label that can be known."""
    random = np.random.default_rng(0)
    src, dst = np.triu_indices(nodes, 1)
    chosen = random.permutation(len(src))[:pairs]
    first = pd.DataFrame({"src": src[chosen], "dst": dst[chosen], "bad": random.random(pairs) < 0.5})
    first["at"] = START + pd.to_timedelta(np.arange(pairs) * 7001, "s")
    back = first.assign(src=first["dst"], dst=first["src"], at=first["at"] + pd.Timedelta(hours=1))
    rows = pd.concat([first, back], ignore_index=True)
    return rows.assign(rating=np.where(rows["bad"], -5.0, 5.0))


def joined(folder, rows):
    """The predictions, each with its row's own columns."""
    predicted = pd.read_parquet(folder).rename(columns={"time": "at"})
    keys = [name for name in ("src", "dst", "at") if name in predicted]
    return rows.merge(predicted, on=keys, validate="many_to_one" if "at" in keys else None)


def auc(rows):
    return roc_auc_score(rows["bad"].astype(bool), rows["score"])


@pytest.fixture(scope="module")
def timed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("timed")
    rows = ratings().astype({"bad": "boolean"})
    rows.loc[[5, 700], "bad"] = None
    rows.to_parquet(folder / "rows.parquet")
    settings = SMALL | LABELLED | {"report": True}
    result = sagepipe.run(
        edges=folder / "rows.parquet", time_column="at", predictions=True, out=folder / "out", **settings
    )
    return folder / "out", rows, result["train"]


def test_a_pairs_history_is_that_of_brute_force():
    random = np.random.default_rng(0)
    edges = pd.DataFrame(random.integers(0, [5, 5, 30, 9], (200, 4)), columns=["src", "dst", "at", "x"])
    edges = edges.sort_values(["dst", "at"])
    edata = {"time": torch.tensor(edges["at"].to_numpy(float)), "features": torch.tensor(edges[["x"]].to_numpy(float))}
    indptr = torch.tensor(np.searchsorted(edges["dst"], np.arange(7)))
    adjacency = Adjacency(0, indptr, torch.tensor(edges["src"].to_numpy()).int(), edata)
    history = History([], None, [EdgeHistory("pair", ["node", "edge", "node"], [Amount("x", [0])])])
    src, dst, times = torch.tensor(random.integers(0, [6, 6, 35], (80, 3))).T
    found = read_pair_history(history, adjacency, 0, src, dst, times.double())
    found = pd.DataFrame(found.numpy(), columns=history_names(history))
    for row in range(80):
        earlier = edges.query(f"src == {src[row]} and dst == {dst[row]} and `at` < {times[row]}")
        assert found["pair (count, all time)"][row] == len(earlier)
        assert found["pair.x (sum, all time)"][row] == earlier["x"].sum()


def test_with_times_an_edge_sees_the_rating_back_and_never_its_own(timed):
    out, rows, result = timed
    predicted = joined(out / "embeddings", rows)
    assert len(predicted) == len(rows) and predicted["score"].notna().all()
    order = predicted.groupby("split")["at"].agg(["min", "max"])
    assert order["max"]["train"] < order["min"]["val"] and order["max"]["val"] < order["min"]["test"]
    assert auc(predicted.query("split == 'test'")) == pytest.approx(result["test"]["roc_auc"], abs=1e-3)
    held_out = predicted.query("split != 'train'")
    assert auc(held_out.query("src > dst")) > 0.98
    assert abs(auc(held_out.query("src < dst")) - 0.5) < 0.15
    assert 0.7 < result["baselines"]["trees"]["roc_auc"] < 0.95


def test_without_times_an_edge_sees_neither_its_row_nor_its_reverse_nor_a_repeat(tmp_path):
    rows = pd.concat([ratings(2000, 700), ratings(2000, 700)[:500]]).drop(columns="at")
    settings = SMALL | LABELLED | {"report": True, "fanouts": "5,5", "epochs": 1}
    result = sagepipe.run(edges=rows, predictions=True, out=tmp_path / "out", **settings)["train"]
    for scores in (result["val"], result["test"], result["baselines"]["trees"]):
        assert abs(scores["roc_auc"] - 0.5) < 0.13
    predicted = pd.read_parquet(tmp_path / "out/embeddings")
    assert len(predicted) == len(rows)
    assert (
        predicted.groupby([predicted[["src", "dst"]].min(axis=1), predicted[["src", "dst"]].max(axis=1)])["split"]
        .nunique()
        .max()
        == 1
    )

    src, dst = rows.iloc[0][["src", "dst"]]
    is_own = rows["src"].isin([src, dst]) & rows["dst"].isin([src, dst])
    sagepipe.partition(edges=rows.assign(rating=rows["rating"].where(~is_own, 99)), out=tmp_path / "other", **LABELLED)
    sagepipe.embed(graph=tmp_path / "other", model=tmp_path / "out/model", predictions=True, out=tmp_path / "again")
    changes = (pd.read_parquet(tmp_path / "again")["score"] - predicted["score"]).abs()
    is_own = predicted["src"].isin([src, dst]) & predicted["dst"].isin([src, dst])
    assert changes[is_own].max() == 0 and changes[~is_own].max() > 1e-4
    why = sagepipe.explain(src, dst=dst, graph=tmp_path / "other", model=tmp_path / "out/model")
    assert why["score"] == pytest.approx(predicted.query("src == @src and dst == @dst")["score"].iloc[0], abs=1e-4)


def test_later_edges_change_no_prediction_and_a_new_id_is_a_node_without_edges(timed, tmp_path):
    out, rows, _ = timed
    cut = rows["at"].sort_values().iloc[40]
    earlier = rows[rows["at"] < cut].drop(columns="bad")
    flags = {"time_column": "at", "edge_feature_columns": "rating", "both_directions": True, "parts": 1}
    sagepipe.partition(edges=earlier, out=tmp_path / "graph", **flags)
    new_id = min(set(rows["src"]) - {*earlier["src"], *earlier["dst"]})
    asked = pd.concat([rows[rows["at"] <= cut], pd.DataFrame({"src": [new_id, 3], "dst": [3, new_id], "at": cut})])
    asked = asked[["src", "dst", "at"]]
    scores = []
    for number, graph in enumerate([out / "graph", tmp_path / "graph"]):
        sagepipe.embed(graph=graph, model=out / "model", targets=asked, out=tmp_path / str(number))
        scores.append(joined(tmp_path / str(number), asked)["score"])
    assert len(scores[1]) == len(asked)
    np.testing.assert_allclose(*scores, atol=1e-5)


def test_an_explanation_is_of_the_edges_own_prediction(timed):
    out, rows, _ = timed
    row = joined(out / "embeddings", rows).iloc[-1]
    why = sagepipe.explain(row["src"], dst=row["dst"], graph=out / "graph", model=out / "model", top=1000)
    assert why["score"] == pytest.approx(row["score"], abs=1e-4)
    assert any(part["name"].startswith("dst to src.rating") for part in why["features"][:5])
    assert {part["name"][:4] for part in why["features"]} >= {"src.", "dst."}
    total = sum(part["contribution"] for part in why["features"] + why["neighbour_features"])
    assert total == pytest.approx(why["output"] - why["baseline"], rel=0.03)
    with pytest.raises(sagepipe.InputError, match="--dst"):
        sagepipe.explain(row["src"], graph=out / "graph", model=out / "model")


def test_a_night_scores_the_new_and_the_unlabelled_rows(timed, tmp_path):
    out, rows, _ = timed
    expected = joined(out / "embeddings", rows)
    night = {"edges": out.parent / "rows.parquet", "model": out / "model", "root": tmp_path, "predictions": True}
    sagepipe.nightly(date="2025-02-10", **night)
    result = sagepipe.nightly(date="2025-02-11", max_drift=2, **night)
    scored = joined(tmp_path / "date=2025-02-11/_predictions", rows)
    expected = expected[expected["at"].between("2025-02-10", "2025-02-11") | expected["bad"].isna()]
    assert result["predicted_edges"] == len(expected) > 20
    np.testing.assert_allclose(scored["score"], expected["score"], atol=1e-5)
    assert result["checks"]["score_shift"]["passed"]


@pytest.mark.parametrize("store", ["partitioned", pytest.param("replicated", marks=pytest.mark.slow)])
def test_two_workers_give_what_one_does(timed, tmp_path, store):
    out, rows, one = timed
    with on_worker_group(2):
        two = sagepipe.train(graph=out / "graph", out=tmp_path / "model", store=store, **SMALL | {"report": True})
        sagepipe.embed(graph=out / "graph", model=out / "model", predictions=True, out=tmp_path / "two")
    assert two["losses"] == pytest.approx(one["losses"], abs=5e-3)
    assert two["baselines"]["trees"] == pytest.approx(one["baselines"]["trees"], abs=0.05)
    np.testing.assert_allclose(
        joined(tmp_path / "two", rows)["score"], joined(out / "embeddings", rows)["score"], atol=1e-5
    )


def test_stars_between_two_types_from_a_targets_table_without_times(tmp_path):
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.integers(40, size=(1200, 2)), columns=["user", "item"]).drop_duplicates()
    rows["label"] = random.normal(size=40)[rows["user"]] + random.normal(size=40)[rows["item"]]
    types = {"src_column": "user", "dst_column": "item", "src_type": "user", "dst_type": "item", "parts": 2}
    settings = SMALL | {"epochs": 15, "fanouts": "3"}
    result = sagepipe.run(edges=rows, targets=rows, relation="to", predictions=True, out=tmp_path, **types, **settings)
    predicted = joined(tmp_path / "embeddings", rows.rename(columns={"user": "src", "item": "dst"}))
    held_out = predicted.query("split != 'train'")
    assert 100 < len(held_out) < 250
    assert r2_score(held_out["label"], held_out["prediction"]) > 0.6 < result["train"]["test"]["r2"]
    with pytest.raises(sagepipe.InputError, match="degree counts the very edge"):
        sagepipe.train(graph=tmp_path / "graph", targets=rows, relation="to", degree_features=True, out=tmp_path / "x")
    with pytest.raises(sagepipe.InputError, match="column 'item' has the id 99"):
        sagepipe.embed(
            graph=tmp_path / "graph", model=tmp_path / "model", targets=rows.assign(item=99), out=tmp_path / "x"
        )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"edge_split_column": "mixed"}, "not in order of time"),
        ({"edge_label_column": "gone"}, "'gone'"),
        ({"edge_feature_columns": "bad", "horizon": "1 day"}, "too early"),
        ({"inductive": True}, "--inductive"),
        ({"sampler": "dgl"}, "each labelled pair"),
        ({"predictions": True, "at": "2025-01-02"}, "its own time"),
        ({"time_column": None, "horizon": "1 day"}, "has none"),
    ],
)
def test_refusals(tmp_path, flags, message):
    rows = ratings(30).assign(mixed=["train", "val", "test"] * 20)
    settings = SMALL | LABELLED | {"time_column": "at", "edge_split_column": ""} | flags
    with pytest.raises(sagepipe.InputError, match=message):
        sagepipe.run(edges=rows, out=tmp_path / "out", **settings)


def test_a_pattern_never_takes_the_label_and_a_dry_run_writes_nothing(tmp_path):
    flags = LABELLED | {"edges": ratings(30), "time_column": "at", "edge_feature_columns": "*"}
    plan = sagepipe.run(out=tmp_path / "out", predictions=True, dry_run=True, **flags)
    assert plan["objective"]["value"] == "supervised" and not (tmp_path / "out").exists()
    sagepipe.partition(out=tmp_path / "graph", **flags)
    assert list(
        pd.read_json(tmp_path / "graph/_manifest.json", typ="series")["relations"]["edge"]["feature_columns"]
    ) == ["rating"]


@pytest.mark.slow
def test_a_schema_of_text_files_with_dates_through_every_command(tmp_path):
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.integers([40, 10, 60], size=(600, 3)), columns=["card", "shop", "day"])
    rows["outcome"] = np.where(rows["shop"] < 3, "fraud", "fine")
    rows["day"] = (START + pd.to_timedelta(rows["day"], "D")).dt.date
    rows["card"] = "c" + rows["card"].astype(str)
    rows.loc[0, "card"] = None
    rows.loc[1, "shop"] = 77  # which the table of shops lacks
    rows.loc[2, "outcome"] = None
    rows.to_csv(tmp_path / "paid.csv", index=False)
    pd.DataFrame({"id": range(10), "risk": np.arange(10) < 3}).to_parquet(tmp_path / "shops.parquet")
    schema = tmp_path / "schema.yaml"
    schema.write_text(
        "nodes: {shop: {path: shops.parquet, feature-columns: [risk], static: true}}\n"
        "edges: {paid: {path: paid.csv, src-type: card, dst-type: shop, src-column: card, dst-column: shop,\n"
        "  time-column: day, edge-label-column: outcome}}"
    )
    out = tmp_path / "out"
    settings = SMALL | {"epochs": 14, "aggregator": "attention", "report": True, "class_weight": "balanced"}
    result = sagepipe.run(schema=schema, predictions=True, threshold="auto", parts=2, out=out, **settings)
    predicted = pd.read_parquet(out / "embeddings")
    assert result["embed"]["rows"] == len(predicted) == len(rows) - 2
    assert ((predicted["prediction"] == "fraud") == (predicted["dst"] < 3)).mean() > 0.95
    row = predicted.sort_values("time").iloc[-1]
    why = sagepipe.explain(row["src"], dst=row["dst"], graph=out / "graph", model=out / "model")
    assert why["score"] == pytest.approx(row["score"], abs=1e-4) and why["features"][0]["name"] == "dst.risk"

    graph = {"graph": out / "graph", "report": False}
    more = sagepipe.train(init_from=out / "model", epochs=1, learning_rate=1e-9, out=tmp_path / "more", **graph)
    assert more["test"] == pytest.approx(result["train"]["test"], abs=1e-3)
    sagepipe.embed(graph=out / "graph", model=out / "model", out=tmp_path / "nodes")
    assert len(pd.read_parquet(tmp_path / "nodes/type=shop")) == 10

    rows.drop(columns="outcome").to_csv(tmp_path / "paid.csv", index=False)
    night = {"schema": schema, "model": out / "model", "root": tmp_path / "nights", "predictions": True, "force": True}
    assert sagepipe.nightly(date="2025-02-20", **night)["predicted_edges"] == 0
    assert pd.read_parquet(tmp_path / "nights/date=2025-02-20/_predictions").empty
    sagepipe.nightly(date="2025-02-21", **night)
    scored = pd.read_parquet(tmp_path / "nights/date=2025-02-21/_predictions")
    expected = predicted[predicted["time"].astype(str) == "2025-02-20"]
    assert len(scored) and sorted(scored["score"]) == pytest.approx(sorted(expected["score"]), abs=1e-4)
