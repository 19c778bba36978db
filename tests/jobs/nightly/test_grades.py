"""A night's table of scores, and the grades of earlier nights, against pandas and scikit-learn."""

import json

import duckdb
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score, roc_auc_score

import sagepipe
from partitioning.formats.manifest.grades import Grade, Published
from pipeline.nights.grades import why_retrain
from tests.graphs import communities, write_tables
from tests.jobs.serve.conftest import own_threads  # noqa: F401
from tests.jobs.serve.servers import serving
from tests.pipeline.search.test_ranking import ORDERS, recall
from tests.shop import brute_force, shop, write

QUICK = {"parts": 2, "report": False, "epochs": 2, "dim": 8, "fanouts": "3,3"}
HORIZON = pd.Timedelta(days=20)
QUESTIONS = {
    "count(*) < 6": (lambda lines: len(lines) < 6, "roc_auc", roc_auc_score),
    "sum(quantity * price)": (lambda lines: (lines["quantity"] * lines["price"]).sum(), "r2", r2_score),
}


def scores_of(night):
    return pd.read_parquet(f"{night['path']}/_scores").set_index("id").sort_index()


@pytest.mark.parametrize("label", ["count(*) < 6", pytest.param("sum(quantity * price)", marks=pytest.mark.long)])
def test_a_night_is_graded_once_its_horizon_has_passed_even_if_it_was_removed(tmp_path, label):
    function, metric, score = QUESTIONS[label]
    schema = write(tmp_path, shop(), label=label, active="20 days")
    trained = sagepipe.run(schema=schema, question="q", out=tmp_path / "out", **QUICK)["train"]
    settings = {"schema": schema, "model": trained["path"], "root": tmp_path / "root", "predictions": True}
    first = sagepipe.nightly(date="2025-06-10", force=True, keep=1, **settings)
    published = scores_of(first)
    second = sagepipe.nightly(date="2025-06-29", force=True, keep=1, **settings)
    assert "grades" not in second
    table = scores_of(second)
    pd.testing.assert_series_equal(table["last_score"], published["score"].reindex(table.index), check_names=False)
    np.testing.assert_array_equal(table["change"], table["score"] - table["last_score"])

    third = sagepipe.nightly(date="2025-06-30", force=True, keep=1, **settings)
    truth = brute_force(shop(), function, [pd.Timestamp("2025-06-10")], HORIZON, HORIZON)
    actual = pd.Series({customer: value for (customer, _), value in truth.items()}).sort_index()
    (grade,) = third["grades"]
    assert (grade["date"], grade["rows"], grade["promised"]) == ("2025-06-10", len(actual), trained["test"][metric])
    assert grade[metric] == pytest.approx(score(actual, published["score"][actual.index]))
    assert grade["actual_total"] == pytest.approx(actual.sum())
    lines = (tmp_path / "root" / "_metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["grades"] for line in lines] == [[], [], [grade]]
    assert "How earlier nights turned out" in (tmp_path / "root/date=2025-06-30/_report/report.html").read_text()

    manifest = json.loads((tmp_path / "root/date=2025-06-30/_manifest.json").read_text())
    files = [f"{third['path']}/{name}" for name in manifest["files"]]
    read = duckdb.read_parquet(files, hive_partitioning=True, union_by_name=True).df()
    assert read.groupby("type").size().to_dict() == manifest["types"]
    assert read["prediction"].count() == manifest["types"]["customers"]


@pytest.mark.long
def test_a_customer_whom_the_night_left_out_is_marked_and_has_no_published_score_to_explain(tmp_path):
    schema = write(tmp_path, shop(), label="count(*) < 6", active="20 days")
    model = sagepipe.run(schema=schema, question="q", out=tmp_path / "out", **QUICK)["train"]["path"]
    root = tmp_path / "root"
    night = sagepipe.nightly(schema=schema, model=model, root=root, predictions=True, date="2025-06-10")
    scored = scores_of(night).index.tolist()
    left_out = sorted(set(shop()["customers"]["customer"]) - set(scored))
    with serving(root=root) as client:
        rows = client.ask("predict", ids=[scored[0], left_out[0]], at="2025-06-10")["rows"]
        assert [row["in_night"] for row in rows] == [True, False]
        (row,) = client.ask("similar", ids=scored[:1], k=1000, at="2025-06-10")["rows"]
        assert {found["id"] for found in row["neighbours"]} == set(scored[1:])
    with pytest.raises(sagepipe.InputError, match="has no score for"):
        sagepipe.explain(left_out[0], root=root)


def test_a_late_export_is_not_graded_as_if_nothing_had_happened(tmp_path):
    schema = write(tmp_path, shop(), label="count(*) < 6", active="20 days")
    model = sagepipe.run(schema=schema, question="q", out=tmp_path / "out", **QUICK)["train"]["path"]
    settings = {"schema": schema, "model": model, "root": tmp_path / "root", "predictions": True, "force": True}
    sagepipe.nightly(date="2025-07-10", **settings)
    assert "grades" not in sagepipe.nightly(date="2025-08-01", **settings)  # the orders end on the 19th
    write(tmp_path, shop(days=220), label="count(*) < 6", active="20 days")
    assert [grade["date"] for grade in sagepipe.nightly(date="2025-08-02", **settings)["grades"]] == ["2025-07-10"]


@pytest.mark.slow
def test_recommendations_are_graded_by_what_was_bought_next(tmp_path):
    orders = ORDERS.drop(columns="split")
    types = {"src_type": "user", "dst_type": "item", "time_column": "at"}
    trained = sagepipe.run(edges=orders, out=tmp_path / "out", **types, **QUICK | {"fanouts": "5"})["train"]
    settings = {"edges": orders, "model": trained["path"], "root": tmp_path / "root", "force": True}
    first = sagepipe.nightly(date="2026-03-10", recommend=12, **settings)
    (grade,) = sagepipe.nightly(date="2026-03-15", **settings)["grades"]
    lists = pd.read_parquet(f"{first['path']}/_recommendations").query("rank <= 10")
    bought = orders.query("'2026-03-10' <= at < '2026-03-14'")  # as long as the test period
    assert grade["recall_at_10"] == pytest.approx(recall(lists, bought))
    assert grade["promised"] == trained["test"]["recall_at_10"]


def test_the_flagged_have_reasons_with_their_values_and_a_repeated_night_has_no_change(tmp_path):
    nodes, edges = communities()
    random = np.random.default_rng(0)
    columns = {name: random.normal(size=len(nodes["id"])).round(2) for name in ("debt", "height")}
    nodes = {"id": nodes["id"], **columns, "label": columns["debt"] > 0.5}
    tables = write_tables(tmp_path, nodes, edges)
    settings = QUICK | {"epochs": 40, "feature_columns": "debt,height"}
    model = sagepipe.run(**tables, out=tmp_path / "out", **settings)["train"]["path"]
    nights = [
        sagepipe.nightly(**tables, model=model, root=tmp_path / "root", predictions=True, date=date)
        for date in ("2026-03-01", "2026-03-02")
    ]
    first, second = map(scores_of, nights)
    assert first["last_score"].isna().all()
    assert (first["reason_1"].notna() == first["flagged"]).all()
    flagged = first[first["flagged"]]
    assert (flagged["reason_1"] == "debt").mean() > 0.9
    by_debt = flagged[flagged["reason_1"] == "debt"]
    np.testing.assert_allclose(by_debt["value_1"].astype(float), pd.Series(nodes["debt"], nodes["id"])[by_debt.index])
    assert (second["change"] == 0).all()
    assert second["last_flagged"].equals(first["flagged"])
    assert second["value_1"].equals(first["value_1"])


@pytest.mark.parametrize(
    ("auc", "error", "predicted", "expected"),
    [
        (0.76, 0.01, 100, None),
        (0.6, 0.1, 100, None),
        (0.6, 0.01, 100, "the roc_auc was 0.600, where training had promised 0.800"),
        (0.8, 0.01, 170, "added up to 170 a night, and what happened to 100"),
    ],
)
def test_it_is_time_to_retrain_only_if_the_model_in_use_is_clearly_worse(auc, error, predicted, expected):
    published = Published(
        date="2026-01-01", model="a", kind="two classes", metric="roc_auc", promised=0.8, adds_up=True
    )
    scores = {"roc_auc": auc, "predicted_total": predicted, "actual_total": 100, "total_error": 8}
    grades = [Grade(published=published, graded_on="2026-02-01", rows=500, scores=scores, error=error)]
    assert expected in why_retrain(grades, "a") if expected else why_retrain(grades, "a") is None
    assert why_retrain(grades, "b") is None
