"""What "now" is: no row moves it for another node, and training, `embed`, nights and data frames agree on it."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import sagepipe
from partitioning.formats.graph import Graph
from partitioning.io import Folder
from pipeline.sampling.loader import NeighborLoader
from tests.pipeline.helpers import manifest
from tests.timed import SMALL, assert_same_rows, day, embedded, rows_in

pytestmark = pytest.mark.slow

TODAY = pd.Timestamp.now().normalize()
ONE_EDGE = pd.DataFrame({"src": [0], "dst": [1]})
QUICK = SMALL | {"epochs": 10, "dim": 16, "fanouts": "5"}


def train_on_dates(folder, dates, labels, **settings):
    nodes = pd.DataFrame({"id": range(len(dates)), "date": dates, "label": labels})
    tables = {"nodes": nodes, "edges": ONE_EDGE}
    sagepipe.run(**tables, feature_columns="date", out=folder, predictions=True, **QUICK | settings)
    return tables, rows_in(folder / "embeddings")


def night(tables, model, root, date, **settings):
    sagepipe.nightly(**tables, model=model, root=root, date=str(date.date()), **{"predictions": True} | settings)
    folder = root / f"date={date.date()}"
    return rows_in(folder / "type=user" if (folder / "type=user").exists() else folder)


@pytest.fixture(scope="module")
def signups(tmp_path_factory):
    """Accounts that are younger than 100 days on day 0 are risky."""
    folder = tmp_path_factory.mktemp("signups")
    ages = np.random.default_rng(0).integers(1, 1000, 800)
    return folder, ages, *train_on_dates(folder, day(-ages), ages < 100)


@pytest.mark.parametrize("stray", ["2099-12-31", "2062-01-08", "2025-03-01", "1970-01-01", "1900-01-01"])
def test_one_rows_date_changes_no_other_node(signups, tmp_path, stray):
    folder, _, tables, before = signups
    nodes = tables["nodes"].copy()
    nodes.loc[799, "date"] = pd.Timestamp(stray)
    sagepipe.partition(nodes=nodes, edges=ONE_EDGE, feature_columns="date", out=tmp_path / "graph")
    after = embedded(tmp_path / "graph", folder / "model", tmp_path / "out", predictions=True)
    assert_same_rows(after[:799], before[:799])


def test_accounts_age_from_night_to_night_and_in_a_later_graph(signups, tmp_path):
    folder, ages, tables, _ = signups
    assert (night(tables, folder / "model", tmp_path / "a", day(0))["prediction"] == (ages < 100)).mean() > 0.97
    later = night(tables, folder / "model", tmp_path / "b", day(60), force=True)
    assert (later["prediction"] == (ages + 60 < 100)).mean() > 0.97
    nodes = tables["nodes"].assign(date=day(300 - ages))
    sagepipe.partition(nodes=nodes, edges=ONE_EDGE, feature_columns="date", out=tmp_path / "graph")
    moved_on = embedded(tmp_path / "graph", folder / "model", tmp_path / "out", predictions=True)
    assert (moved_on["prediction"] == (ages < 100)).mean() > 0.97


def test_a_frame_needs_at_and_then_a_node_alone_gets_its_score(signups):
    folder, _, tables, whole = signups
    model = sagepipe.load_model(folder / "model")
    with pytest.raises(sagepipe.InputError, match="Give `at`"):
        model.embed(nodes=tables["nodes"])
    for node in (5, 6, 7):
        alone = model.embed(nodes=tables["nodes"][node : node + 1], at=day(0))
        assert alone["score"][0].as_py() == pytest.approx(whole["score"][node], abs=1e-5)


@pytest.mark.parametrize(
    ("first", "asked"),
    [(TODAY, TODAY), (TODAY - pd.Timedelta(days=200),) * 2, (TODAY - pd.Timedelta(days=7000), TODAY)],
    ids=["ends of contracts", "the same, from an older export", "births"],
)
def test_dates_that_do_not_end_now_score_at_night_as_in_training(tmp_path, first, asked):
    days = np.random.default_rng(0).integers(1, 700, 800)
    tables, trained = train_on_dates(tmp_path, first + pd.to_timedelta(days, "D"), days < 100)
    assert roc_auc_score(days < 100, trained["score"]) > 0.99
    assert_same_rows(night(tables, tmp_path / "model", tmp_path / "root", asked), trained)


@pytest.mark.parametrize("settings", [{"sampler": "dgl"}, {"aggregator": "lstm"}], ids=str)
def test_a_date_column_gives_no_seed_its_own_tree(tmp_path, monkeypatch, settings):
    random, sizes, fetch = np.random.default_rng(0), [], NeighborLoader.fetch_features

    def counting(loader, batch):
        sizes.append(len(batch.input_nodes["node"]))
        return fetch(loader, batch)

    monkeypatch.setattr(NeighborLoader, "fetch_features", counting)
    nodes = pd.DataFrame({"id": range(100), "date": day(random.integers(99, size=100)), "label": np.arange(100) % 2})
    edges = pd.DataFrame({"src": random.integers(100, size=900), "dst": random.integers(100, size=900)})
    sagepipe.run(nodes=nodes, edges=edges, feature_columns="date", out=tmp_path, **SMALL | settings)
    assert 0 < max(sizes) <= 100


def payments(first_user=0, users=40, days=(0, 60), items=(0, 10)):
    random = np.random.default_rng(first_user)
    seconds = random.integers(days[0] * 86_400, days[1] * 86_400, 15 * users)
    return pd.DataFrame(
        {
            "src": first_user + np.arange(15 * users) % users,
            "dst": random.integers(*items, 15 * users),
            "at": day(0) + pd.to_timedelta(seconds, "s"),
        }
    )


TYPED = {"src_type": "user", "dst_type": "item", "time_column": "at"}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    sagepipe.run(edges=payments(), **TYPED, out=folder, **SMALL)
    return folder


def test_one_edge_long_after_all_others_ages_nobody(shop, tmp_path):
    stray = pd.DataFrame({"src": [0], "dst": [0], "at": [pd.Timestamp("2062-01-08")]})
    sagepipe.partition(edges=pd.concat([payments(), stray]), **TYPED, out=tmp_path / "graph")
    sagepipe.embed(graph=tmp_path / "graph", model=shop / "model", out=tmp_path / "out")
    assert_same_rows(rows_in(tmp_path / "out" / "type=user"), rows_in(shop / "embeddings" / "type=user"))


def test_a_user_with_no_edges_is_embedded_from_a_frame(shop, tmp_path):
    asked = pd.DataFrame({"id": [3], "time": [day(0)]})
    sagepipe.embed(graph=shop / "graph", model=shop / "model", targets=asked, type="user", out=tmp_path)
    alone = sagepipe.load_model(shop / "model").embed(nodes=asked[["id"]], type="user", at=day(0))
    assert_same_rows(alone.to_pandas(), rows_in(tmp_path / "type=user"))


@pytest.mark.parametrize("ticks", [None, 1, 1000], ids=["timestamps", "epoch seconds", "epoch milliseconds"])
def test_a_past_night_is_the_night_that_the_tables_of_then_gave(tmp_path, ticks):
    edges = pd.concat([payments(), payments(100, 20, days=(40, 60), items=(5, 30))])
    past = edges["at"] < day(30)
    if ticks:
        edges["at"] = edges["at"].dt.as_unit("s").astype("int64") * ticks
    sagepipe.run(edges=edges, **TYPED, out=tmp_path, **SMALL)
    users, tops = [], []
    for name, table in {"then": edges[past], "today": edges}.items():
        settings = {"predictions": False, "recommend": 3, "force": True}
        users.append(night({"edges": table}, tmp_path / "model", tmp_path / name, day(30), **settings))
        top = pd.read_parquet(tmp_path / name / "date=2025-01-31" / "_recommendations")
        tops.append(set(zip(top["src"], top["dst"], strict=True)))
    assert_same_rows(*users)
    assert tops[0] == tops[1]
    assert manifest(tmp_path / "today" / "date=2025-01-31")["types"] == {"user": 40, "item": 10}


def test_a_past_night_on_numbers_with_no_calendar_needs_at(tmp_path):
    edges = payments().assign(at=np.arange(600))
    sagepipe.run(edges=edges, **TYPED, out=tmp_path, **SMALL)
    with pytest.raises(sagepipe.InputError, match="with --at"):
        sagepipe.nightly(edges=edges, model=tmp_path / "model", root=tmp_path / "root", date="2025-01-31")


@pytest.mark.parametrize(
    "placeholder", ["9999-12-31", "0001-01-01", "1970-01-01", "1900-01-01", "1753-01-01", "2099-12-31", "1816-03-29"]
)
def test_a_placeholder_is_missing_in_a_feature_and_refused_as_a_time(tmp_path, placeholder):
    (tmp_path / "nodes").write_text(f"id,closed\n0,2025-01-05\n1,{placeholder}\n")
    (tmp_path / "edges").write_text(f"src,dst,at\n0,1,2025-01-05\n1,0,{placeholder}\n")
    tables = {"nodes": tmp_path / "nodes", "edges": tmp_path / "edges"}
    sagepipe.partition(**tables, feature_columns="closed", out=tmp_path / "graph")
    nodes = Graph.open(Folder(tmp_path / "graph")).nodes
    np.testing.assert_equal(np.sort(nodes.read_timestamps(nodes.shards)[:, 0]), [day(4).timestamp(), np.nan])
    with pytest.raises(sagepipe.InputError, match=f"holds the time {placeholder}"):
        sagepipe.partition(**tables, time_column="at", out=tmp_path / "timed")


@pytest.mark.parametrize(
    ("times", "cause"),
    [
        ([1_767_225_600, 0], "holds the time 0"),
        ([1_767_225_600_000, -1], "holds the time -1"),
        ([20260131, 99991231], "holds the time 99991231"),
        (pd.to_datetime([1_767_225_600, 1_767_312_000]), "wrong unit"),
        ([0, 5], None),
        (pd.to_datetime(["1969-06-01", "1970-01-01"]), None),
    ],
)
def test_zero_is_a_time_only_among_its_like(tmp_path, times, cause):
    edges = pd.DataFrame({"src": [0, 1], "dst": [1, 2], "at": times})
    if cause:
        with pytest.raises(sagepipe.InputError, match=cause):
            sagepipe.partition(edges=edges, time_column="at", out=tmp_path)
    else:
        assert sagepipe.partition(edges=edges, time_column="at", out=tmp_path)["edges"] == 4


def test_frames_give_a_nights_vectors_after_a_change_of_model(shop, tmp_path):
    sagepipe.train(graph=shop / "graph", out=tmp_path / "new", **SMALL | {"seed": 1})
    for number, model in {58: shop / "model", 59: tmp_path / "new"}.items():
        users = night({"edges": payments()}, model, tmp_path / "root", day(number), predictions=False, force=True)
    new = sagepipe.load_model(tmp_path / "new")
    aligned, own = (
        new.embed(edges=payments(), type="user", at=day(59), align_to=root).to_pandas().sort_values("id")
        for root in (tmp_path / "root", None)
    )
    assert_same_rows(aligned, users)
    assert np.abs(np.stack(own["embedding"]) - np.stack(users["embedding"])).max() > 0.1


def test_a_model_of_an_old_snapshot_scores_todays_accounts_by_their_real_age(tmp_path):
    ages = np.random.default_rng(0).integers(1, 1000, 800)
    before = pd.to_timedelta(ages, "D")
    tables, _ = train_on_dates(tmp_path, TODAY - pd.Timedelta(days=900) - before, ages < 100)
    tables["nodes"]["date"] = TODAY - before
    tonight = night(tables, tmp_path / "model", tmp_path / "root", TODAY, force=True)
    assert (tonight["prediction"] == (ages < 100)).mean() > 0.97
    with pytest.raises(sagepipe.InputError, match="years before it was trained"):
        sagepipe.load_model(tmp_path / "model").embed(nodes=tables["nodes"], at=TODAY)


def test_a_model_keeps_its_zone_however_tonights_times_are_written(tmp_path):
    tokyo = payments().assign(at=lambda table: table["at"].dt.tz_localize("Asia/Tokyo"))
    utc = tokyo.assign(at=tokyo["at"].dt.tz_convert("UTC"))
    sagepipe.run(edges=tokyo, **TYPED, out=tmp_path, **SMALL)
    sagepipe.partition(edges=utc, **TYPED, out=tmp_path / "utc")
    sagepipe.embed(graph=tmp_path / "graph", model=tmp_path / "model", at="2025-02-19T15:00Z", out=tmp_path / "exact")
    sagepipe.embed(graph=tmp_path / "utc", model=tmp_path / "model", at="2025-02-20 00:00", out=tmp_path / "local")
    expected = rows_in(tmp_path / "exact" / "type=user")
    assert_same_rows(rows_in(tmp_path / "local" / "type=user"), expected)
    tonight = night({"edges": utc}, tmp_path / "model", tmp_path / "root", day(50), predictions=False, force=True)
    assert_same_rows(tonight, expected)
