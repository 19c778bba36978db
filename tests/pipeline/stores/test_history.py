"""A node's history, against pandas on each row's own edges."""

import numpy as np
import pandas as pd
import pytest
import torch

from partitioning.formats.graph import CATEGORIES, FEATURES, TIME
from partitioning.formats.history import Amount, CommonValue, EdgeHistory, History
from partitioning.formats.time_units import DAY, YYYYMMDD
from partitioning.formats.types import EDGE_TYPE
from pipeline.stores import Adjacency
from pipeline.stores import history as history_module
from pipeline.stores.history import history_names, read_history

START = 1_700_006_400  # a midnight
FIRST_NODE = 100
NODES = 30
EDGES = EdgeHistory(
    "paid",
    list(EDGE_TYPE),
    [Amount("price", [1]), Amount("units * price", [0, 1]), Amount("units < 0", [0], is_sign=True)],
    [CommonValue("tags", [0, 1], 7)],
)
HISTORY = History([2.5 * DAY, 10 * DAY], "epoch seconds", [EDGES])


def events(seed, step=3600):
    """Degrees from 0 to some hundreds, with ties in time and missing prices."""
    random = np.random.default_rng(seed)
    count = 900
    return pd.DataFrame(
        {
            "node": FIRST_NODE + (random.zipf(1.5, count) % (NODES - 3)),
            "time": START + step * random.integers(30 * DAY // step, size=count).astype(float),
            "units": random.integers(-2, 5, count).astype(float),
            "price": np.where(random.random(count) < 0.2, np.nan, random.lognormal(size=count)),
            "tag": random.choice([0, 7, 8], count),
            "other_tag": random.choice([0, 7, 9], count),
        }
    )


def read(table, nodes, times, history=HISTORY, delay=0):
    table = table.sort_values(["node", "time"], kind="stable")
    indptr = np.searchsorted(table["node"], FIRST_NODE + np.arange(NODES + 1))
    columns = {TIME: "time", FEATURES: ["units", "price"], CATEGORIES: ["tag", "other_tag"]}
    edata = {name: torch.tensor(table[column].to_numpy()) for name, column in columns.items()}
    adjacency = Adjacency(FIRST_NODE, torch.tensor(indptr), torch.zeros(len(table), dtype=torch.int32), edata)
    rows = read_history(history, {EDGE_TYPE: adjacency}, {EDGE_TYPE: delay}, torch.tensor(nodes), torch.tensor(times))
    return pd.DataFrame(rows.numpy(), columns=history_names(history))


def brute_force(table, node, time, delay=0):
    table = table.assign(**{"units * price": table["units"] * table["price"], "units < 0": table["units"] < 0})
    is_visible = table["time"] + delay <= time if delay else table["time"] < time
    before = table[(table["node"] == node) & is_visible]
    latest = before[before["time"] == before["time"].max()]
    row = {
        "paid (age of the first)": time - before["time"].min(),
        "paid (age of the last)": time - before["time"].max(),
    }
    for span, days in {"last 2.5 days": 2.5, "last 10 days": 10, "all time": 1000}.items():
        rows = before[before["time"] >= time - days * DAY]
        row[f"paid (count, {span})"] = len(rows)
        row[f"paid (distinct days, {span})"] = (rows["time"] // DAY).nunique()
        row[f"paid.tags (shares, {span})"] = ((rows["tag"] == 7) | (rows["other_tag"] == 7)).mean()
        for name in ("price", "units * price", "units < 0"):
            row[f"paid.{name} (sum, {span})"] = rows[name].sum()
            row[f"paid.{name} (mean, {span})"] = rows[name].mean()
            row[f"paid.{name} (last)"] = latest[name].mean()
    return row


def queries(seed):
    random = np.random.default_rng(seed)
    return FIRST_NODE + random.integers(NODES, size=60), START + 3600.0 * random.integers(-24, 24 * 33, size=60)


@pytest.mark.parametrize(("step", "delay", "edges_at_once"), [(3600, 0, 1 << 20), (3600, 0, 16), (DAY, DAY, 64)])
def test_it_equals_brute_force(monkeypatch, step, delay, edges_at_once):
    monkeypatch.setattr(history_module, "_EDGES_AT_ONCE", edges_at_once)
    table = events(edges_at_once, step)
    nodes, times = queries(step)
    found = read(table, nodes, times, delay=delay)
    expected = pd.DataFrame([brute_force(table, node, time, delay) for node, time in zip(nodes, times, strict=True)])
    assert sorted(found) == sorted(expected)
    np.testing.assert_allclose(found, expected[found.columns].astype(float), rtol=1e-6, atol=1e-9)


def test_later_edges_change_no_bit():
    table = events(0)
    nodes, times = queries(0)
    times = times.clip(max=START + 20 * DAY)
    later = events(1).assign(time=START + 20 * DAY, price=1e17)
    np.testing.assert_array_equal(read(pd.concat([table, later]), nodes, times), read(table, nodes, times))


def test_no_edges_and_no_rows():
    nodes, times = queries(0)
    found = read(events(0)[:0], nodes, times)
    assert (found.filter(regex="count|days,|sum") == 0).all().all()
    assert found.filter(regex="age|mean|shares").isna().all().all()
    assert read(events(0), nodes[:0], times[:0]).shape == (0, len(history_names(HISTORY)))


@pytest.mark.parametrize("unit", ["epoch milliseconds", YYYYMMDD])
def test_numbers_in_another_unit_give_the_same(unit):
    def spelt(seconds):
        if unit == YYYYMMDD:
            return pd.to_datetime(np.array(seconds), unit="s").strftime("%Y%m%d").astype(float).to_numpy().copy()
        return 1000 * np.array(seconds)

    table = events(0, DAY)
    nodes, times = queries(0)
    times -= times % DAY
    windows = [3.0 * DAY, 10.0 * DAY]
    found = read(table.assign(time=spelt(table["time"])), nodes, spelt(times), History(windows, unit, [EDGES]))
    np.testing.assert_allclose(found, read(table, nodes, times, History(windows, "epoch seconds", [EDGES])), rtol=1e-6)
