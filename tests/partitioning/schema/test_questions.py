"""A question's labels, against pandas, and what is refused."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import sagepipe
from partitioning.formats.graph import TIME, Graph
from partitioning.io import Folder
from partitioning.schema.label import Label
from partitioning.schema.sql import SqlError, open_session
from sagepipe import InputError
from tests.graphs import ROOT
from tests.shop import TABLES, brute_force, shop, with_keys, write

DAY = pd.Timedelta(days=1)
SHARED = ROOT.parent / "shared" / "data"


def targets(tmp_path, frames, tables=TABLES, **question):
    schema = write(tmp_path / "shop", frames, tables, **question)
    sagepipe.targets(schema=schema, question="q", out=tmp_path / "targets", overwrite=True)
    return pd.read_parquet(tmp_path / "targets")


def by_id_and_time(rows):
    assert not rows.duplicated(["id", "time"]).any()
    return rows.set_index(["id", "time"])["label"].to_dict()


@pytest.mark.parametrize(
    ("seed", "sql", "label", "every", "active"),
    [
        (0, "sum(Quantity * lines.price)", lambda rows: (rows.quantity * rows.price).sum(), 20, None),
        (1, "count(*) = 0 -- churn", lambda rows: rows.empty, 7, 30),
        (2, "sum(price) FILTER (WHERE sku = 'a') < 9", lambda rows: rows.price[rows.sku == "a"].sum() < 9, 25, 10),
        (3, "avg(price)", lambda rows: rows.price.mean(), 20, 45),
        (4, "max(sku)", lambda rows: rows.sku.max(), 9, None),
    ],
)
def test_labels_are_those_of_brute_force(tmp_path, seed, sql, label, every, active):
    frames = shop(seed, orders=200)
    rows = targets(tmp_path, frames, label=sql, every=f"{every} days", active=active and f"{active} days")
    at = frames["lines"].merge(frames["orders"])["at"]
    step = every * DAY
    times = {
        "train": pd.date_range(end="2025-04-11", periods=50, freq=step),
        "val": pd.date_range("2025-05-01", "2025-05-12", freq=step),
        "test": pd.date_range("2025-06-01", at.max() - 20 * DAY, freq=step),
    }
    for split, of_split in times.items():
        expected = brute_force(frames, label, of_split[of_split >= at.min()], 20 * DAY, active and active * DAY)
        assert by_id_and_time(rows[rows["split"] == split]) == pytest.approx(expected)


def test_months_and_days_follow_the_calendar_of_the_zone(tmp_path):
    frames = shop()
    for name, column in [("orders", "at"), ("customers", "joined")]:
        frames[name][column] = frames[name][column].dt.tz_localize("UTC").dt.tz_convert("Europe/Oslo")
    rows = targets(tmp_path, frames, label="count(*)", horizon="1 month")
    times = pd.date_range("2025-02-01", "2025-06-01", freq="MS", tz="Europe/Oslo")
    assert by_id_and_time(rows) == brute_force(frames, len, times, pd.DateOffset(months=1))
    assert rows["label"].dtype == float
    assert sagepipe.info(tmp_path / "targets", verify=True)["horizon"] == 28 * 86_400


def test_a_label_may_read_columns_of_any_name(tmp_path):
    frames = shop(orders=100)
    names = ["time", "key", "target", "entity", "number", "label", 'a" b']
    frames["lines"][names] = 1
    label = 'sum(time + key + target + entity + number + label + "a"" b")'
    counts = targets(tmp_path, frames, label="count(*)", active="30 days")["label"]
    assert targets(tmp_path, frames, label=label, active="30 days")["label"].equals(7 * counts)


def test_no_window_reaches_past_the_events(tmp_path):
    frames = shop()
    last = frames["lines"].merge(frames["orders"])["at"].max()
    assert targets(tmp_path, frames, active="60 days", until="2026-01-01")["time"].max() + 20 * DAY <= last

    stray = frames["lines"]["order"][0]
    frames["orders"].loc[stray, "at"] = pd.Timestamp("2052-01-01")
    rows = targets(tmp_path, frames, val_from=None, test_from=None)
    assert set(rows.query("split == 'test'")["time"]) == {last - 20 * DAY}
    assert set(rows.query("split == 'val'")["time"]) == {last - 40 * DAY}


@pytest.mark.parametrize("kind", ["dates", "epoch seconds", "day numbers", "csv"])
def test_any_kind_of_time_gives_the_same_labels(tmp_path, kind):
    frames = shop(orders=150)
    frames["orders"]["at"] = frames["orders"]["at"].dt.floor("D")
    tables = TABLES | {"customers": {"key": "customer"}}
    question = {"val_from": None, "test_from": None, "horizon": "20 days"}
    expected = targets(tmp_path, frames, tables, **question)
    seconds = (frames["orders"]["at"] - pd.Timestamp(0)).dt.total_seconds().astype(int)
    if kind == "csv":
        frames["orders"].to_csv(tmp_path / "shop" / "orders.csv", index=False)
        tables["orders"] = TABLES["orders"] | {"path": "orders.csv"}
    elif kind == "day numbers":
        frames["orders"]["at"] = (seconds - seconds.min()) // 86_400
        question["horizon"] = 20
    else:
        frames["orders"]["at"] = frames["orders"]["at"].dt.date if kind == "dates" else seconds
    rows = targets(tmp_path, frames, tables, **question)
    pd.testing.assert_frame_equal(rows.drop(columns="time"), expected.drop(columns="time"))


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ({"entity": "customer"}, "`entity` names 'customer'.*Is it 'customers'"),
        ({"events": "products"}, "'products' have no time"),
        ({"events": "returns", "entity": "products"}, "No `references` lead from the events 'returns'"),
        ({"horizon": None}, "lacks `horizon`"),
        ({"horizn": "1 day"}, "Is it 'horizon'"),
        ({"label": "sum(prise)"}, "no column 'prise'. Is it 'price'"),
        ({"label": "sum(price) + quantity"}, "is not an aggregate over 'lines'"),
        ({"label": "list(price)"}, "must give a boolean, text or a number"),
        ({"label": "sum(sku::INT)"}, "fails on the events"),
        ({"label": "sum(price) / 0"}, "is infinite"),
        ({"horizon": "0 days"}, "`horizon` is '0 days'"),
        ({"test_from": "2025-05-10"}, "No validation window"),
        ({"val_from": "spring"}, "`val-from` 'spring' is not a valid time"),
    ],
)
def test_a_wrong_question_is_refused_by_name(tmp_path, question, message):
    with pytest.raises(InputError, match=rf"(?s)questions\.q: .*{message}"):
        targets(tmp_path, shop(orders=60), **question)


def test_events_that_reach_the_entity_in_two_ways_are_refused(tmp_path):
    tables = with_keys("orders", references={"customer": "customers", "payer": "customers"})
    with pytest.raises(InputError, match=r"orders\.customer, and by lines\.order -> orders\.payer"):
        targets(tmp_path, shop(), tables)


def test_a_label_is_one_aggregate_and_reads_only_the_events(tmp_path):
    refused = {
        "price": "has no aggregate",
        "sum(price": "is not valid SQL",
        "count(*); SELECT 1": "more than one expression",
        "count(*), 1": "more than one expression",
        "count(*) FROM lines": "more than one expression",
        "count(*) UNION SELECT 1": "more than one expression",
        "count(*) + (SELECT 1)": "a subquery",
        "sum(price) OVER ()": "a window function",
        "max(COLUMNS(*))": "outside of count",
        "count(*) * random()": "uses random",
        "max(at_) < now()": "uses now",
        "max(at_) < current_date": "uses current_date",
        "max(at_) < ago('1 day')": "uses current_timestamp",
        "count(read_text('x'))": "calls read_text",
        "sum(orders.total)": "names orders.total",
    }
    (tmp_path / "a.csv").write_text("a\n1\n")
    with open_session() as session:
        for text, message in refused.items():
            with pytest.raises(InputError, match=message):
                Label.parse(session, text, "lines", False)
        label = Label.parse(session, 'sum(2 * a * "b ""c") - geomean(d * e::DOUBLE)', "lines", False)
        assert label.products == [["a", 'b "c'], ["d", "e"]]
        for statement in [f"FROM '{tmp_path}/a.csv'", "SET enable_external_access = true"]:
            with pytest.raises(SqlError):
                session.run(statement)


def test_targets_are_reused_until_their_own_tables_or_question_change(tmp_path):
    frames = shop(orders=100)
    arguments = {"schema": write(tmp_path / "shop", frames), "question": "q", "out": tmp_path / "out"}
    sagepipe.targets(**arguments)
    assert sagepipe.info(tmp_path / "out")["label_products"] == [["quantity", "price"]]
    write(tmp_path / "shop", {"returns": frames["returns"][:5]})
    sagepipe.targets(**arguments)
    write(tmp_path / "shop", {"orders": frames["orders"][:-1]}, label="count(*)")
    with pytest.raises(InputError, match="another question; another version of the tables"):
        sagepipe.targets(**arguments)


@pytest.mark.slow
@pytest.mark.skipif(not SHARED.exists(), reason="needs ../shared/data")
@pytest.mark.parametrize(
    ("data", "question", "rows"),
    [
        ("retail", "spend", [28_629, 1_947, 7_278]),
        ("ergast", "dnf", [11_333, 869, 702]),
        ("ergast", "top3", [1_303, 891, 726]),
        ("ergast", "position", [7_363, 499, 760]),
    ],
)
def test_public_databases_have_their_known_rows(tmp_path, data, question, rows):
    result = sagepipe.targets(schema=SHARED / data / "schema.yaml", question=question, out=tmp_path / "out")
    assert list(result["split"].values()) == rows


def test_money_in_decimals_is_compared_exactly(tmp_path):
    frames = shop(orders=200)
    lines = frames["lines"]
    lines["amount"] = np.where(lines["sku"] == "a", Decimal("16.99"), Decimal("0.10"))
    expected = targets(tmp_path, frames, label="count(*) FILTER (WHERE sku = 'a')")
    pd.testing.assert_frame_equal(targets(tmp_path, frames, label="count(*) FILTER (WHERE amount = 16.99)"), expected)
    label = "(sum(amount) - 0.10 * count(*)) / 16.89"
    np.testing.assert_allclose(targets(tmp_path, frames, label=label)["label"], expected["label"])


def test_a_label_that_never_varies_is_refused_with_the_key_that_it_lacks(tmp_path):
    with pytest.raises(InputError, match=r"is False in every row.*`active: 90 days`"):
        targets(tmp_path, shop(orders=200), label="count(*) = 0")


def test_a_cart_is_no_customers_until_its_order_exists(tmp_path):
    frames = shop(orders=200)
    frames["lines"]["added"] = frames["lines"].merge(frames["orders"], how="left")["at"].to_numpy() - 10 * DAY
    frames["lines"] = frames["lines"].dropna(subset="added")
    lines = {name: value for name, value in TABLES["lines"].items() if name != "time-from"}
    question = {"label": "count(*)", "active": "30 days"}
    asked = targets(tmp_path, frames, TABLES | {"lines": lines | {"time-column": "added"}}, **question)
    schema = tmp_path / "shop" / "schema.yaml"
    sagepipe.partition(schema=schema, out=tmp_path / "graph", parts=1)
    shortcut = Graph.open(Folder(tmp_path / "graph")).predicted("lines_of_customers")
    times = np.concatenate([edges.edata[TIME] for shard in shortcut.dst.shards for edges in shortcut.read(shard)])
    assert len(times) > 100
    assert set(pd.to_datetime(times, unit="s").round("s")) <= set(frames["orders"]["at"].dt.round("s"))

    by_orders = targets(tmp_path, frames, **question).query("split != 'train'")
    held_out = asked[asked["time"].isin(by_orders["time"])]
    assert len(held_out)
    assert set(by_id_and_time(held_out)) <= set(by_id_and_time(by_orders))


def test_run_asks_for_the_question(tmp_path):
    schema = write(tmp_path / "shop", shop(orders=50), TABLES, label="count(*)")
    with pytest.raises(InputError, match="with --question: q"):
        sagepipe.run(schema=schema, out=tmp_path / "out")
