"""Ways in which a target could read its own future: each is closed, or refused with the way out."""

import numpy as np
import pandas as pd
import pytest

import sagepipe
from tests.timed import SMALL, Bank, day, embedded
from tests.worker_group import on_worker_group

HOUR = pd.Timedelta(hours=1)
TYPED = {"src_type": "account", "dst_type": "shop", "time_column": "at"}


def daily_targets(days, accounts=30):
    rows = pd.DataFrame([(id, day(number)) for number in days for id in range(accounts)], columns=["id", "time"])
    return rows.assign(label=np.random.default_rng(0).random(len(rows)) < 0.4)


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return Bank().partition(tmp_path_factory.mktemp("bank"))[0]


def test_tables_without_times_must_be_declared_static(tmp_path):
    bank = Bank()
    del bank.schema["nodes"]["account"]["static"], bank.schema["edges"]["owns"]["static"]
    graph, targets = bank.partition(tmp_path)
    settings = SMALL | {"graph": graph, "targets": targets, "out": tmp_path / "model"}
    for static, cause in {
        (): r"account.parquet \(income.* and the edge table .*owns.* a time: .* --static account,owns",
        "account": "--static owns,",
        "acount": "has no 'acount'",
    }.items():
        with pytest.raises(sagepipe.InputError, match=cause):
            sagepipe.train(**settings, static=static)
    assert sagepipe.train(**settings, static="account,owns")["test"] == sagepipe.train(**settings, static="all")["test"]


def test_a_table_that_no_target_reaches_needs_no_declaration(tmp_path):
    bank = Bank()
    bank.tables["near"] = pd.DataFrame({"src": [0, 1], "dst": [1, 2]})
    bank.schema["edges"]["near"] = {"src-type": "shop", "dst-type": "shop"}
    graph, targets = bank.partition(tmp_path)
    assert sagepipe.train(graph=graph, targets=targets, out=tmp_path / "one", **SMALL | {"fanouts": "3"})["test"]
    with pytest.raises(sagepipe.InputError, match="--static near"):
        sagepipe.train(graph=graph, targets=targets, out=tmp_path / "two", **SMALL)


@pytest.mark.parametrize(
    ("days", "horizon", "workers", "last_days"),
    [
        (range(10, 70), "0", 1, {"train": 57, "val": 63}),
        (range(10, 70), "7 days", 2, {"train": 45, "val": 57}),
        (range(10, 70), pd.Timedelta(days=30), 1, {"train": 34}),
    ],
)
def test_no_labels_window_reaches_into_a_later_split(graph, tmp_path, days, horizon, workers, last_days):
    """The backtest's marks must be the splits: the printed test score is that of the rows marked test."""
    targets, gap = daily_targets(days), pd.Timedelta(horizon)
    with on_worker_group(workers):
        result = sagepipe.train(graph=graph, targets=targets, horizon=horizon, out=tmp_path / "model", **SMALL)
    rows = embedded(graph, tmp_path / "model", tmp_path / "rows", targets=targets).merge(targets)
    test = rows[rows["split"] == "test"]
    assert test["time"].min() == day(64)
    assert result["test"]["micro_f1"] == pytest.approx((test["prediction"] == test["label"]).mean())
    assert (
        sagepipe.info(tmp_path / "model") and rows["split"][rows["time"] <= day(last_days["train"])].eq("train").all()
    )
    first_val = rows["time"][rows["split"] == "val"].min()
    assert first_val == max(day(last_days["train"]) + gap, day(last_days["train"] + 1))


def test_a_given_split_loses_the_rows_that_reach_into_the_next_also_in_retraining(graph, tmp_path, said):
    targets = daily_targets(range(10, 70, 10))
    targets["split"] = np.repeat(["train"] * 3 + ["val"] * 2 + ["test"], 30)
    sagepipe.train(graph=graph, targets=targets, horizon="11 days", out=tmp_path / "model", **SMALL)
    sagepipe.train(graph=graph, targets=targets, init_from=tmp_path / "model", out=tmp_path / "next", **SMALL)
    assert said.text.count("60 train, 30 val and 30 test rows") == 2


def with_random_split(rows):
    return rows.assign(split=np.random.default_rng(0).choice(["train", "val", "test"], len(rows)))


ROWS = daily_targets([20, 30, 40, 50])


@pytest.mark.parametrize(
    ("targets", "horizon", "cause"),
    [
        (ROWS, None, "Give --horizon"),
        (ROWS, "30", "needs a unit"),
        (ROWS, "soon", "not a span of time"),
        (ROWS, "2 months", "no row to train on"),
        (with_random_split(ROWS), None, "not in order of time"),
        (with_random_split(ROWS), "0", "not in order of time"),
        (pd.concat([ROWS, ROWS[:7].assign(label=~ROWS["label"][:7])]), "0", "7 rows that repeat another's id and time"),
    ],
)
def test_splits_that_would_flatter_are_refused(graph, tmp_path, targets, horizon, cause):
    with pytest.raises(sagepipe.InputError, match=cause):
        sagepipe.train(graph=graph, targets=targets, horizon=horizon, out=tmp_path / "model", **SMALL)


def test_rows_that_are_there_twice_count_once(graph, tmp_path):
    once, twice = (
        sagepipe.train(graph=graph, targets=rows, horizon=0, out=tmp_path / str(len(rows)), **SMALL)
        for rows in (ROWS, pd.concat([ROWS, ROWS[40:]]))
    )
    assert (once["losses"], once["test"]) == (twice["losses"], twice["test"])


def tokyo(times):
    return times.tz_localize("Asia/Tokyo")


def new_york(times):
    return times.tz_localize("America/New_York")


def epoch(times):
    return times.as_unit("s").astype("int64")


@pytest.mark.parametrize(
    ("edge_time", "too_early", "late_enough"),
    [
        (lambda days: days.date, lambda days: days + 23 * HOUR, lambda days: days + 24 * HOUR),
        (lambda days: days, lambda days: days + 9 * HOUR, lambda days: (days + 24 * HOUR).date),
        (lambda days: days + 8 * HOUR, lambda days: days + 8 * HOUR, lambda days: days + 9 * HOUR),
        (tokyo, lambda days: tokyo(days + 23 * HOUR), lambda days: tokyo(days + 24 * HOUR)),
        (
            lambda days: tokyo(days).tz_convert("UTC"),
            lambda days: tokyo(days + HOUR),
            lambda days: tokyo(days + 24 * HOUR),
        ),
        (lambda days: tokyo(days + 8 * HOUR), lambda days: days.date, lambda days: tokyo(days + 9 * HOUR)),
        (lambda days: days.date, lambda days: new_york(days + 22 * HOUR), lambda days: new_york(days + 24 * HOUR)),
        (epoch, lambda days: epoch(days + 9 * HOUR), lambda days: epoch(days + 24 * HOUR)),
    ],
    ids=["dates", "midnights", "hours", "zoned midnights", "in UTC", "dates in a zone", "zoned targets", "epoch"],
)
def test_an_edge_dated_by_the_day_shows_from_the_next(tmp_path, edge_time, too_early, late_enough):
    """Each account has one edge. Until that is visible, it is embedded as an account without any."""
    days = day(np.arange(40))
    edges = pd.DataFrame({"src": range(40), "dst": 0, "at": edge_time(days)})
    targets = pd.DataFrame({"id": range(40), "time": late_enough(days), "label": np.arange(40) % 2})
    settings = SMALL | {"fanouts": "3", "horizon": 0, "target_type": "account"}
    sagepipe.run(edges=edges, targets=targets, out=tmp_path, **TYPED, **settings)
    found = {}
    for name, times in {
        "before": late_enough(days - 99 * 24 * HOUR),
        "early": too_early(days),
        "late": late_enough(days),
    }.items():
        rows = embedded(tmp_path / "graph", tmp_path / "model", tmp_path / name, targets=targets.assign(time=times))
        found[name] = np.stack(rows["embedding"])
    np.testing.assert_allclose(found["early"], found["before"], atol=1e-6)
    assert (np.abs(found["late"] - found["before"]).max(1) > 1e-3).all()


def test_a_date_feature_of_the_targets_own_day_is_not_known_yet(tmp_path):
    random = np.random.default_rng(0)
    days, closes = day(random.integers(50, size=600)), random.random(600) < 0.5
    nodes = pd.DataFrame({"id": range(600), "closed": days.where(closes)})
    nodes.loc[:50, "closed"] = day(-np.arange(51))
    targets = pd.DataFrame({"id": range(600), "time": days + 9 * HOUR, "label": closes})
    tables = {"nodes": nodes, "edges": pd.DataFrame({"src": [0], "dst": [1]}), "targets": targets}
    result = sagepipe.run(
        **tables, feature_columns="closed", static="all", horizon=0, out=tmp_path, **SMALL | {"epochs": 5}
    )
    assert result["train"]["test"]["roc_auc"] < 0.65


@pytest.mark.parametrize(
    ("edge_times", "target_times"),
    [
        (20260101 + np.arange(30), 1_767_225_600 + 86_400 * np.arange(30)),
        (np.arange(30), 86_400 * np.arange(5, 35)),
        (86_400 * np.arange(30), np.arange(5, 35)),
    ],
)
def test_targets_in_another_unit_are_refused(tmp_path, edge_times, target_times):
    edges = pd.DataFrame({"src": range(30), "dst": 0, "at": edge_times})
    targets = pd.DataFrame({"id": range(30), "time": target_times, "label": np.arange(30) % 2})
    with pytest.raises(sagepipe.InputError, match="different units"):
        sagepipe.run(edges=edges, targets=targets, horizon=0, target_type="account", out=tmp_path, **TYPED, **SMALL)


def test_ids_that_two_types_have_need_the_type_named(tmp_path):
    edges = pd.DataFrame({"src": np.arange(1, 41) % 30 + 1, "dst": range(40), "at": day(np.arange(40))})
    with pytest.raises(sagepipe.InputError, match="could be of account, shop"):
        sagepipe.run(edges=edges, targets=daily_targets([50]), out=tmp_path, **TYPED, **SMALL)


def test_a_model_of_labels_recommends_nothing(tmp_path):
    edges = pd.DataFrame({"src": range(30), "dst": np.arange(30) % 5, "at": day(np.arange(30))})
    sagepipe.run(edges=edges, targets=daily_targets([50]), target_type="account", out=tmp_path, **TYPED, **SMALL)
    with pytest.raises(sagepipe.InputError, match="never learnt to compare account with shop"):
        sagepipe.recommend(graph=tmp_path / "graph", embeddings=tmp_path / "embeddings", out=tmp_path / "top")
    with pytest.raises(sagepipe.InputError, match="never learnt to compare account with shop"):
        sagepipe.nightly(edges=edges, model=tmp_path / "model", root=tmp_path / "root", recommend=3)


def test_a_backtest_on_a_graph_without_times_is_refused(tmp_path):
    nodes = pd.DataFrame({"id": range(30), "opened": day(np.arange(30)), "label": np.arange(30) % 2})
    sagepipe.run(
        nodes=nodes, edges=pd.DataFrame({"src": [0], "dst": [1]}), feature_columns="opened", out=tmp_path, **SMALL
    )
    with pytest.raises(sagepipe.InputError, match="its own future too"):
        embedded(tmp_path / "graph", tmp_path / "model", tmp_path / "rows", targets=ROWS)
