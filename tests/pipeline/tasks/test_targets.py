"""Learning from a targets table, and from the kinds of feature that come with time."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

import sagepipe
from benchmarks.timed import write_last_week
from tests.graphs import write_tables
from tests.pipeline.helpers import Sample, embed, manifest, train
from tests.timed import SMALL, Bank, assert_same_rows, day, embedded, rows_in
from tests.worker_group import on_worker_group


def test_a_label_of_last_weeks_amounts_needs_times_and_edge_features(tmp_path):
    tables, columns = write_last_week(tmp_path, accounts=400)
    settings = {"dim": 32, "fanouts": "25", "epochs": 12, "batch_size": 128, "device": "cpu", "no_report": True}
    settings |= {"horizon": 0}
    found = sagepipe.run(**tables, **columns, **settings, out=tmp_path / "timed")["train"]["test"]
    assert found["roc_auc"] > 0.95
    with pytest.raises(sagepipe.InputError, match="partition with --time-column"):
        sagepipe.run(**tables, **settings, out=tmp_path / "plain")
    assert sagepipe.run(**tables, **settings, static="all", out=tmp_path / "plain")["train"]["test"]["roc_auc"] < 0.6
    rows = embedded(
        tmp_path / "timed" / "graph", tmp_path / "timed" / "model", tmp_path / "rows", targets=tables["targets"]
    )
    rows = rows.merge(pd.read_parquet(tables["targets"]))
    latest = rows[rows["time"] >= rows["time"].quantile(0.9, interpolation="higher")]
    assert found["roc_auc"] == pytest.approx(roc_auc_score(latest["label"], latest["score"]), abs=1e-4)
    assert found["average_precision"] == pytest.approx(
        average_precision_score(latest["label"], latest["score"]), abs=1e-4
    )


@pytest.mark.parametrize("days", [[30], [30, 60], [30, 60, 90]])
def test_few_distinct_times_still_give_every_split(tmp_path, days, said):
    bank = Bank()
    bank.targets = bank.targets.drop(columns="split").assign(time=day(np.resize(days, len(bank.targets))))
    bank.targets = bank.targets.drop_duplicates(["id", "time"])
    graph, targets = bank.partition(tmp_path)
    result = sagepipe.train(graph=graph, targets=targets, horizon=0, out=tmp_path / "model", **SMALL)
    assert result["val"] and result["test"]
    assert manifest(tmp_path / "model")["trained_until"] == day(30).timestamp()


def test_without_times_on_the_edges_a_row_gets_its_nodes_embedding(tmp_path):
    graph, ids = (sample := Sample()).partition(tmp_path), np.arange(900) % 290
    pd.DataFrame({"id": ids, "time": np.arange(900), "label": sample.labels[ids]}).to_parquet(targets := tmp_path / "t")
    model = tmp_path / "model"
    assert train(graph, model, targets=targets, horizon=0, static="all", epochs=12)["test"]["micro_f1"] > 0.8
    whole = embed(graph, model, tmp_path / "whole")["embedding"]
    with on_worker_group(2):
        rows = embedded(graph, model, tmp_path / "rows", targets=targets)
    assert sorted(rows["time"]) == list(range(900))
    np.testing.assert_allclose(np.stack(rows["embedding"]), whole[rows["id"]], atol=1e-5)
    with pytest.raises(sagepipe.InputError, match="rows of a targets table"):
        sagepipe.similar(1, embeddings=tmp_path / "rows")


@pytest.mark.parametrize("column", ["millis", "tags", "opened", "born"])
def test_a_label_that_one_column_of_a_new_kind_decides(tmp_path, column):
    random = np.random.default_rng(0)
    value = random.random(600)
    columns = {
        "millis": 1_740_000_000_000 + (1000 * value).astype(int),  # all within one step of float32
        "tags": [["a", "b"][: random.integers(3)] + ["c"] * bool(each > 0.5) for each in value],
        "opened": day(0) + pd.to_timedelta(value, "h"),
        "born": day((20_000 * value).astype(int) - 20_000).date,
    }
    tables = write_tables(
        tmp_path, {"id": np.arange(600), column: columns[column], "label": value > 0.5}, {"src": [0], "dst": [1]}
    )
    result = sagepipe.run(**tables, feature_columns=column, out=tmp_path / "out", **SMALL | {"epochs": 8, "dim": 16})
    assert result["train"]["test"]["roc_auc"] > 0.98
    sagepipe.nightly(**tables, model=tmp_path / "out" / "model", root=tmp_path / "root")


def test_a_timestamp_is_an_age_at_each_rows_time(tmp_path):
    random = np.random.default_rng(0)
    opened, ids, ages = random.integers(1000, size=100), random.integers(100, size=2000), random.integers(1, 60, 2000)
    tables = write_tables(tmp_path, {"id": np.arange(100), "opened": day(opened)}, {"src": [0], "dst": [1]})
    pd.DataFrame({"id": ids, "time": day(opened[ids] + ages), "label": ages < 14}).to_parquet(tmp_path / "t")
    result = sagepipe.run(
        **tables,
        feature_columns="opened",
        static="all",
        horizon=0,
        targets=tmp_path / "t",
        out=tmp_path / "out",
        **SMALL | {"epochs": 3},
    )
    assert result["train"]["test"]["roc_auc"] > 0.99


@pytest.mark.parametrize("aggregator", ["mean", "gcn", "pool", "meanpool", "lstm", "attention"])
def test_edge_features_without_times_in_every_aggregator(tmp_path, aggregator):
    random = np.random.default_rng(0)
    label, dst = random.integers(2, size=200), random.integers(200, size=2000)
    edges = {
        "src": random.integers(200, size=2000),
        "dst": dst,
        "rating": label[dst] + random.normal(size=2000),
        "kind": random.integers(3, size=2000),
    }
    tables = write_tables(
        tmp_path,
        {"id": np.arange(200), "label": label, "split": np.resize(["train", "val", "train", "test"], 200)},
        edges,
    )
    columns = {"edge_feature_columns": "rating", "edge_categorical_columns": "kind", "directed": True}
    settings = SMALL | {"aggregator": aggregator, "fanouts": "40", "epochs": 12, "lstm_dim": 4}
    result = sagepipe.run(**tables, **columns, **settings, out=(out := tmp_path / "out"))["train"]
    assert result["test"]["roc_auc"] > 0.85
    if aggregator != "lstm":  # a sample of 40 is all edges, so the best epoch's validation was exact
        assert result["val"]["loss"] == pytest.approx(
            manifest(out / "model")["epochs"][result["best_epoch"] - 1]["val"]["loss"], abs=2e-3
        )
    assert_same_rows(
        embedded(out / "graph", out / "model", tmp_path / "only", only="0,1"), rows_in(out / "embeddings")[:2]
    )
    sagepipe.partition(**tables, directed=True, out=tmp_path / "bare")
    with pytest.raises(sagepipe.InputError, match="no edge features, and the model was trained with the edge features"):
        sagepipe.embed(graph=tmp_path / "bare", model=out / "model", out=tmp_path / "refused")
