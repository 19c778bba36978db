"""A night checks each new day of timed edges on its own, against the table's earlier days."""

import numpy as np
import pandas as pd
import pytest

import sagepipe
from partitioning.formats.graph import Graph
from partitioning.formats.times import visible_before
from partitioning.io import Folder
from pipeline.nights.check_settings import CheckSettings
from pipeline.nights.days import missing_days
from pipeline.nights.timed_new_rows import Period, check_new_rows, count_before
from tests.graphs import ROOT
from tests.jobs.nightly.payments import FAULTS, READ, changed, day, on_day, payments

pytestmark = pytest.mark.slow

LAST = 79  # a Wednesday


def partitioned(table, folder, **settings):
    sagepipe.partition(edges=table, out=folder, **READ | settings)
    return Graph.open(Folder(folder))


def new_rows(graph, at, days=1, late_days=0, before=None):
    ((name, relation),) = graph.manifest.relations.items()
    edges = graph.predicted(name)
    _, newest = count_before(edges, at.timestamp())
    end = visible_before(at.timestamp(), edges.delay)
    period = Period(graph.manifest.timeline, end, newest, edges.delay > 0, 86_400, days, late_days)
    return check_new_rows(edges, relation, period, before)


def problems(graph, at, days=1, late_days=0, before=None):
    """What would hold the night at some time, so many `days` after the last."""
    found = new_rows(graph, at, days, late_days, before)
    limits = CheckSettings()
    pairs = [(found.missing_days, late_days), (found.count, limits.max_new_rows_change)]
    pairs.append((found.features, limits.max_new_rows_shift))
    return " ".join(finding.problem for finding, limit in pairs if finding and finding.value > limit)


@pytest.fixture(scope="module")
def good_night(two_parts, tmp_path_factory):
    """What the night after the last day finds, if that day has no fault."""
    return new_rows(partitioned(payments(), tmp_path_factory.mktemp("good")), day(LAST + 1))


@pytest.mark.parametrize("fault", FAULTS)
def test_one_bad_day_is_found_from_its_own_night_on_and_when_it_replaces_a_published_day(tmp_path, good_night, fault):
    table = payments()
    spoil, words = FAULTS[fault]
    graph = partitioned(spoil(table, on_day(table, LAST)), tmp_path / "graph")
    assert words in problems(graph, day(LAST + 1))
    assert not problems(graph, day(LAST))
    assert "2025-03-26" in problems(graph, day(LAST + 2), days=2)  # its night was held, and the next day is good
    assert not problems(graph, day(LAST + 2))  # its night was forced
    assert "2025-03-26" in problems(graph, day(LAST + 2), before=good_night)  # it was good when it was published


@pytest.mark.parametrize(
    "shape",
    [{}, {"rows_a_day": 4, "growth": 1}, {"rows_a_day": 40, "growth": 1.04, "weekdays": (1, 1, 1, 1, 1, 0.05, 0.1)}],
    ids=["closed on Saturdays", "small days", "fast growth"],
)
def test_good_days_pass(tmp_path, shape, full):
    graph = partitioned(payments(**shape), tmp_path / "graph")
    assert not any(problems(graph, day(number)) for number in range(2 if full else 77, 91))


@pytest.mark.long
def test_a_real_shop_is_held_on_its_first_holiday_and_passes_the_next(tmp_path):
    path = ROOT.parent / "shared" / "data" / "retail" / "sales.parquet"
    if not path.exists():
        pytest.skip("the real data ../shared/data/retail is absent")
    sales = pd.read_parquet(path).dropna(subset="CustomerID").query("InvoiceDate < '2011-05-12'")
    sales = sales.rename(columns={"CustomerID": "src", "StockCode": "dst", "InvoiceDate": "at"}).astype({"src": int})
    doubled = changed("Quantity", lambda quantity: 2 * quantity)(sales, sales["at"] >= "2011-05-11")
    graph = partitioned(doubled, tmp_path / "graph", edge_feature_columns="Quantity,UnitPrice,Country")
    held = [at.day for at in pd.date_range("2011-04-18", "2011-05-11") if problems(graph, at)]
    assert held == [23, 24, 25, 26]  # Easter
    assert "'Quantity'" in problems(graph, pd.Timestamp("2011-05-12"))


def test_a_lasting_change_is_held_once_and_earlier_bad_days_hide_no_later_one(tmp_path):
    table = payments()
    double = FAULTS["doubled"][0]
    lasting = partitioned(double(table, table["at"] >= day(72)), tmp_path / "lasting")
    assert [number for number in range(72, 90) if problems(lasting, day(number + 1))] == [72]
    often = double(table, on_day(table, 65) | on_day(table, 72) | on_day(table, 77) | on_day(table, LAST))
    assert "'amount'" in problems(partitioned(often, tmp_path / "often"), day(LAST + 1))


def test_a_payday_and_a_column_of_the_month_pass(tmp_path):
    table = payments(100, weekdays=[1] * 7, growth=1)
    extra = payments(100, weekdays=[3] * 7, growth=1, seed=1)
    table = pd.concat([table, extra[extra["at"].dt.day == 1]])
    graph = partitioned(table.assign(month=table["at"].dt.month), tmp_path / "g", edge_feature_columns="amount,month")
    assert not problems(graph, pd.Timestamp("2025-04-02"))
    assert "rows, where about" in problems(graph, pd.Timestamp("2025-02-02"))  # the first is a surprise


def test_an_export_may_be_declared_late(tmp_path):
    table = payments()
    graph = partitioned(table[table["at"] < day(75)], tmp_path / "graph")  # up to a Friday
    assert [bool(problems(graph, day(number))) for number in (76, 77, 78)] == [False, True, True]
    assert [bool(problems(graph, day(number), late_days=1)) for number in (76, 77, 78)] == [False, False, True]


def test_dates_at_local_midnight_pass_when_summer_time_begins(tmp_path):
    table = payments()
    graph = partitioned(table.assign(at=table["at"].dt.floor("D").dt.tz_localize("Europe/Berlin")), tmp_path / "graph")
    assert not any(problems(graph, at) for at in pd.date_range("2025-03-29", "2025-04-05", tz="Europe/Berlin"))


def test_a_frozen_table_never_becomes_usual_and_a_monthly_one_may_pause():
    weeks = np.tile([100, 100, 100, 100, 100, 0, 0], 20)
    assert all(missing_days(np.pad(weeks, (days, 0)), range(days)) for days in range(3, 200))
    months = np.concatenate([[500, *[0] * (length - 1)] for length in (30, 31, 30, 31, 31, 28, 31)])
    assert not any(missing_days(np.pad(months, (days, 0)), range(days)) for days in range(1, 32))
    assert missing_days(np.pad(months, (45, 0)), range(45))


TIMES = {
    "dates": lambda at: at.dt.date,
    "epoch milliseconds": lambda at: at.dt.as_unit("ms").astype("int64"),
    "YYYYMMDD": lambda at: at.dt.strftime("%Y%m%d").astype(int),
    "day numbers": lambda at: (at - day(0)).dt.days,
}


@pytest.mark.parametrize("kind", TIMES)
def test_nights_hold_a_frozen_export_and_a_bad_day(tmp_path, kind):
    table = payments(LAST + 3, rows_a_day=50, weekdays=[1] * 7)

    def export(rows, before):
        rows = rows[rows["at"] < day(before)]
        rows.assign(at=TIMES[kind](rows["at"])).to_parquet(tmp_path / "edges.parquet")

    def night(number, **settings):
        places = {"edges": tmp_path / "edges.parquet", "model": tmp_path / "model", "root": tmp_path / "root"}
        at = number if kind == "day numbers" else None
        return sagepipe.nightly(at=at, **places, date=str(day(number).date()), **settings)["status"]

    export(table, LAST)
    sagepipe.partition(edges=tmp_path / "edges.parquet", out=tmp_path / "graph", **READ)
    small = {"dim": 8, "fanouts": "4", "epochs": 1, "max_steps": 2, "no_report": True}
    sagepipe.train(graph=tmp_path / "graph", out=tmp_path / "model", objective="link", **small)
    assert night(LAST) == "passed"
    assert night(LAST + 1, force=True) == "forced"  # on the very same file
    with pytest.raises(sagepipe.HeldBackError, match=r"looks stale.*\(measured: 2; --max-missing-days: 0\).*--force"):
        night(LAST + 2)
    export(FAULTS["null"][0](table, on_day(table, LAST + 1)), LAST + 2)
    with pytest.raises(sagepipe.HeldBackError, match="'amount' is missing in"):
        night(LAST + 2)
    export(table, LAST + 2)
    assert night(LAST + 2) == "passed"


def test_a_day_whose_rows_all_have_one_id_is_found(tmp_path):
    table = payments()
    graph = partitioned(table.assign(src=table["src"].where(~on_day(table, LAST), table["src"].iloc[0])), tmp_path)
    assert "'src' has the same id in 100%" in problems(graph, day(LAST + 1))


def test_a_day_that_was_cut_off_is_found_unless_the_export_may_be_late(tmp_path):
    table = payments()
    graph = partitioned(table[~on_day(table, LAST) | (table["at"].dt.hour < 17)], tmp_path)
    assert "last hours of the day in 0%" in problems(graph, day(LAST + 1))
    assert not problems(graph, day(LAST + 1), late_days=1)


def test_a_frozen_node_table_is_held_though_the_edges_run_past_midnight(tmp_path):
    table = payments(LAST + 9, rows_a_day=50, weekdays=[1] * 7).assign(dst=lambda rows: rows["dst"] % 300)
    balances = np.random.default_rng(0).normal(size=300)

    def tables(number, nodes_of):
        nodes = pd.DataFrame({"id": range(300), "features": balances + nodes_of / 1000})
        return {"nodes": nodes, "edges": table[table["at"] < day(LAST + number) + pd.Timedelta(hours=2)]}

    def night(number, nodes_of):
        date = str(day(LAST + number).date())
        return sagepipe.nightly(**tables(number, nodes_of), model=tmp_path / "model", root=tmp_path / "root", date=date)

    small = {"dim": 8, "fanouts": "4", "epochs": 1, "max_steps": 2, "no_report": True}
    sagepipe.run(**tables(0, 0), time_column="at", out=tmp_path, **small)
    for number in range(4):
        night(number, number)
    with pytest.raises(sagepipe.HeldBackError, match="the node table has not changed since"):
        night(7, 3)
