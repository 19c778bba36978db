"""Which rows are dated by the day, in which zone a day begins, and when a graph ends."""

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

import sagepipe
from partitioning.formats.graph import Graph
from partitioning.formats.time_units import DAY, months_later
from partitioning.formats.times import visible_before
from partitioning.io import Folder

pytestmark = pytest.mark.usefixtures("two_parts")

DAYS = pd.Timestamp("2025-01-01") + pd.to_timedelta(np.arange(1000) % 300, "D")
NEW_YORK = DAYS.tz_localize("America/New_York")
SECONDS = pd.to_timedelta(np.random.default_rng(0).integers(1, 80_000, 1000), "s")


def edges_at(times):
    return pd.DataFrame({"src": np.arange(len(times)), "dst": len(times), "at": times})


def manifest_of(edges, folder):
    sagepipe.partition(edges=edges, time_column="at", out=folder / "graph")
    return Graph.open(Folder(folder / "graph")).manifest


@pytest.mark.parametrize(
    ("times", "delay"),
    [
        pytest.param(DAYS + SECONDS, 0, id="real times"),
        pytest.param(DAYS + SECONDS.floor("6h"), 0, id="four times a day"),
        pytest.param(DAYS + pd.Timedelta(hours=8), 0, id="local times, all at eight"),
        pytest.param(DAYS + SECONDS * np.sign(np.arange(1000) % 5), DAY, id="one source in five has only dates"),
        pytest.param(NEW_YORK.as_unit("s").astype("int64"), DAY, id="another zone's midnights as epoch seconds"),
        pytest.param(NEW_YORK.tz_convert(None), DAY, id="the same in UTC, without a zone"),
    ],
)
def test_dates_in_disguise_show_from_the_next_day(tmp_path, times, delay):
    (relation,) = manifest_of(edges_at(times), tmp_path).relations.values()
    assert relation.delay == delay


def test_text_with_summer_time_has_its_zones_midnights_all_year(tmp_path):
    edges_at(NEW_YORK + SECONDS).to_csv(tmp_path / "edges.csv", index=False)
    timeline = manifest_of(tmp_path / "edges.csv", tmp_path).timeline
    for midnight in NEW_YORK[:300]:
        assert timeline.parse(str(midnight.date()), "--at", "the graph") == midnight.timestamp()


@pytest.mark.parametrize("zone", ["America/New_York", "Europe/London", "Australia/Sydney"])
@pytest.mark.parametrize("as_dates", [True, False])
def test_a_day_shows_from_the_next_midnight_and_no_sooner_when_clocks_change(tmp_path, zone, as_dates):
    days = pd.date_range("2024-10-01", "2025-10-26")  # London's last day has 25 hours
    midnights = days.tz_localize(zone)
    edges_at(days.date if as_dates else midnights).to_parquet(tmp_path / "paid.parquet")
    edges_at(midnights[:200] + SECONDS[:200]).to_parquet(tmp_path / "seen.parquet")
    ends = {"src-type": "user", "dst-type": "shop", "time-column": "at"}
    relations = {name: {"path": f"{name}.parquet"} | ends for name in ("paid", "seen")}
    (tmp_path / "schema.yaml").write_text(yaml.safe_dump({"edges": relations}))
    sagepipe.partition(schema=tmp_path / "schema.yaml", out=tmp_path / "graph")
    graph = Graph.open(Folder(tmp_path / "graph"))

    stored = np.array([day.timestamp() for day in (days if as_dates else midnights)])
    day_ends = np.array([day.timestamp() for day in (days + pd.Timedelta(days=1)).tz_localize(zone)])
    delay = graph.predicted("paid").delay
    assert (stored < visible_before(torch.from_numpy(day_ends), delay).numpy()).all()
    assert not (stored < visible_before(day_ends - 1, delay)).any()
    assert graph.manifest.timeline.end == day_ends[-1]


@pytest.mark.parametrize(
    ("times", "end"), [([20250130, 20250131], 20250201), ([202511, 202512], 202601), ([3, 7], 8), ([0.5, 7], 7)]
)
def test_whole_numbers_end_with_the_next_one(tmp_path, times, end):
    assert manifest_of(edges_at(times), tmp_path).timeline.end == pytest.approx(end, abs=1e-6)


def test_one_row_a_month_after_a_long_table_does_not_move_its_end(tmp_path):
    times = pd.Timestamp("2022-01-01") + pd.to_timedelta(np.arange(5000) * 31_001, "s")
    stray = times[-1:] + pd.Timedelta(days=30)
    assert manifest_of(edges_at(times.append(stray)), tmp_path).timeline.end == pytest.approx(times[-1].timestamp())


def test_a_period_is_no_time_of_a_row(tmp_path):
    with pytest.raises(sagepipe.InputError, match="end_time"):
        manifest_of(edges_at(DAYS.to_period("M")), tmp_path)


@pytest.mark.parametrize(("month", "span", "later"), [(202511, 3, 202602), (202501, 11, 202512), (202601, -1, 202512)])
def test_months_are_counted_over_new_year(month, span, later):
    assert months_later(month, span) == later
