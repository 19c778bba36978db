"""`run --question`, and what then works with its model."""

import pandas as pd
import pytest
from safetensors.torch import load_file

import sagepipe
from sagepipe import InputError
from tests.shop import TABLES, shop, with_keys, write

QUICK = {"parts": 1, "report": False, "epochs": 1, "dim": 8, "fanouts": "3,3"}
CHURN = {"label": "count(*) = 0", "active": "20 days"}


def run(folder, frames, tables=TABLES, **flags):
    schema = write(folder, frames, tables, **CHURN)
    return sagepipe.run(schema=schema, question="q", out=folder / "out", **QUICK | flags)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    run(folder, shop())
    return folder


def backtest(folder):
    out = folder / "out"
    sagepipe.embed(graph=out / "graph", model=out / "model", targets=out / "targets", out=folder / "backtest")
    scores = pd.read_parquet(folder / "backtest" / "type=customers").set_index(["id", "time"])["score"]
    return pd.read_parquet(out / "targets").join(scores, on=["id", "time"])


def test_rewriting_the_future_changes_no_earlier_label_weight_or_prediction(folder, tmp_path):
    frames = shop()
    other = shop(seed=1)
    kept = frames["orders"].query("at < '2025-06-01'")[["order"]]
    added = other["orders"].query("at >= '2025-06-01'")[["order"]]
    for name in ("orders", "lines", "returns"):
        later = other[name].merge(added)
        frames[name] = pd.concat([later.assign(order=later["order"] + 1000), frames[name].merge(kept)])
    run(tmp_path, frames)
    weights = [load_file(place / "out" / "model" / "model.safetensors") for place in (folder, tmp_path)]
    before = backtest(folder)
    after = backtest(tmp_path)
    assert not before.equals(after)
    pd.testing.assert_frame_equal(before.query("split != 'test'"), after.query("split != 'test'"), atol=1e-6)
    learnt = [name for name in weights[0] if "profile" not in name]  # those are for a night's checks
    assert [name for name in learnt if not weights[0][name].equal(weights[1][name])] == []


@pytest.mark.slow
def test_a_night_scores_only_the_active(folder, tmp_path):
    frames = shop()
    model = folder / "out" / "model"
    assert sagepipe.info(folder / "out")["model"]["question"]["label"] == CHURN["label"]
    arguments = {"schema": folder / "schema.yaml", "model": model, "root": tmp_path, "predictions": True}
    night = sagepipe.nightly(date="2025-07-10", force=True, **arguments)
    recent = frames["lines"].merge(frames["orders"]).query("'2025-06-20' <= at < '2025-07-10'")
    scored = pd.read_parquet(f"{night['path']}/type=customers")
    assert set(scored["id"]) == set(recent["customer"].dropna()) < set(frames["customers"]["customer"])
    with pytest.raises(InputError, match="None of the customers has an event in 'lines'"):
        sagepipe.nightly(date="2025-12-01", **arguments)


def active_customers(end):
    lines = shop()["lines"].merge(shop()["orders"])
    is_recent = lines["at"].between(end - pd.Timedelta(days=20), end, inclusive="left")
    return set(lines["customer"][is_recent].dropna())


def test_run_and_embed_score_only_the_active(folder, tmp_path):
    out = folder / "out"
    everyone = set(shop()["customers"]["customer"])
    end = shop()["orders"]["at"].max() + pd.Timedelta(milliseconds=1)
    assert set(pd.read_parquet(out / "embeddings" / "type=customers")["id"]) == active_customers(end) < everyone

    def embedded(**flags):
        sagepipe.embed(graph=out / "graph", model=out / "model", out=tmp_path, overwrite=True, **flags)
        return set(pd.read_parquet(tmp_path / "type=customers")["id"])

    assert embedded(predictions=True) == active_customers(end)
    assert embedded(predictions=True, at="2025-07-10") == active_customers(pd.Timestamp("2025-07-10"))
    assert embedded() == everyone
    inactive = min(everyone - active_customers(end))
    assert embedded(predictions=True, only=[inactive]) == {inactive}


def test_events_with_dates_count_in_whole_days_beside_timestamps(tmp_path):
    frames = shop()
    frames["customers"]["joined"] = frames["customers"]["joined"].dt.tz_localize("UTC").dt.tz_convert("Europe/Berlin")
    frames["customers"].loc[0, "joined"] = pd.Timestamp("2025-07-20 10:00", tz="Europe/Berlin")
    frames["orders"]["at"] = frames["orders"]["at"].dt.date
    tables = {name: TABLES[name] for name in ("customers", "orders")}
    schema = write(tmp_path, frames, tables, events="orders", label="count(*) = 0", active="2 days")
    out = tmp_path / "out"
    sagepipe.run(schema=schema, question="q", out=out, at="2025-07-20T10:00", **QUICK)
    flags = {"predictions": True, "at": "2025-07-20T10:00"}
    sagepipe.embed(graph=out / "graph", model=out / "model", out=out / "again", **flags)
    expected = set(shop()["orders"].query("at >= '2025-07-18'")["customer"].dropna())
    for folder in ("embeddings", "again"):
        assert set(pd.read_parquet(out / folder / "type=customers")["id"]) == expected


def test_explain_works_and_frames_are_refused(folder):
    out = folder / "out"
    scores = pd.read_parquet(out / "embeddings" / "type=customers").set_index("id")["score"]
    explained = sagepipe.explain(int(scores.index[0]), graph=out / "graph", model=out / "model")
    assert explained["score"] == pytest.approx(scores.iloc[0], abs=1e-3)
    with pytest.raises(InputError, match="follows the `references` of lines, orders, returns"):
        sagepipe.load_model(out / "model").embed(nodes=shop()["customers"], at="2025-07-01")


def test_a_table_without_times_is_refused_before_any_work(tmp_path):
    with pytest.raises(InputError, match=r"tables\.customers of the schema .* `static: true`"):
        run(tmp_path, shop(orders=100), with_keys("customers", time_column=None))
    plan = run(tmp_path, shop(orders=100), with_keys("customers", time_column=None, static=True), dry_run=True)
    assert plan["settings"]["horizon"]["value"] == "20 days"
    assert plan["settings"]["targets"]["value"] == str(tmp_path / "out" / "targets")
    assert not (tmp_path / "out").exists()
