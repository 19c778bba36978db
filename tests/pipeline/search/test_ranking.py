"""Recommendations from a model's pair head, against pandas and brute force."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import sagepipe
from partitioning.formats.graph import Graph
from partitioning.io import Folder
from pipeline import kernels
from pipeline.config.settings import WorkerSettings
from pipeline.kernels import plain
from pipeline.runtime.ragged import Ragged
from pipeline.search import interactions
from pipeline.stores import HOST, WHOLE_GRAPH, Cache
from tests.pipeline.helpers import manifest
from tests.typed import vectors_by_type
from tests.worker_group import on_worker_group

TASTES = 6
ITEMS = 240
CUSTOMERS = 400
NEW_ITEMS = range(ITEMS, ITEMS + 2 * TASTES)
START = pd.Timestamp("2026-01-01")
SMALL = {"dim": 16, "device": "cpu", "parts": 2}
SCHEMA = """
nodes:
  item: {path: items.parquet, feature-columns: [price, shelf]}
edges:
  bought: {path: orders.parquet, src-type: user, dst-type: item, time-column: at, edge-split-column: split}
"""


def made_up_orders():
    """A customer buys items of the taste `id % TASTES`, and half the time one of three favourites."""
    random = np.random.default_rng(0)
    src = random.integers(CUSTOMERS, size=8000)
    favourites = random.integers(ITEMS // TASTES, size=(CUSTOMERS, 3))
    choice = np.where(
        random.random(len(src)) < 0.5,
        favourites[src, random.integers(3, size=len(src))],
        (ITEMS // TASTES * random.random(len(src)) ** 2).astype(int),
    )
    at = START + pd.to_timedelta(np.arange(len(src)) * 864 + 1, "s")
    split = np.repeat(["train", "val", "test"], [6400, 800, 800])
    return pd.DataFrame({"src": src, "dst": src % TASTES + TASTES * choice, "at": at, "split": split})


def write_shop(folder, orders, items=ITEMS):
    folder.mkdir(exist_ok=True)
    ids = np.arange(items)
    shelves = [f"shelf {number % TASTES}" for number in ids]
    pd.DataFrame({"id": ids, "price": 1.0 + ids * 7 % 11, "shelf": shelves}).to_parquet(folder / "items.parquet")
    orders.to_parquet(folder / "orders.parquet")
    (folder / "schema.yaml").write_text(SCHEMA)
    return folder / "schema.yaml"


ORDERS = made_up_orders()


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """The folder of a whole run, and its result."""
    folder = tmp_path_factory.mktemp("shop")
    result = sagepipe.run(schema=write_shop(folder / "tables", ORDERS), out=folder, recommend=10, **SMALL)
    return folder, result


def recommend(shop, out, **settings):
    inputs = {name: shop[0] / name for name in ("graph", "embeddings", "model")}
    sagepipe.recommend(**inputs | settings, out=out, device="cpu")
    return read(out)


def read(folder):
    return pd.read_parquet(folder).sort_values(["src", "rank"], ignore_index=True)


def is_among(rows, orders, column="dst"):
    return pd.MultiIndex.from_frame(rows[["src", column]]).isin(pd.MultiIndex.from_frame(orders[["src", "dst"]]))


def recall(rows, wanted):
    wanted = wanted[["src", "dst"]].drop_duplicates()
    return wanted.assign(hit=is_among(wanted, rows)).groupby("src")["hit"].mean().mean()


def test_repeats_are_recommended_and_each_row_has_a_true_reason(shop, tmp_path):
    rows = read(shop[0] / "recommendations")
    assert (rows.groupby("src")["dst"].nunique() == 10).all()
    assert len(rows) == 10 * CUSTOMERS
    assert (rows.groupby("src")["score"].diff().dropna() <= 0).all()
    assert 0.3 < is_among(rows, ORDERS).mean() < 1
    assert ((rows["reason"] == "bought before") == is_among(rows, ORDERS)).all()
    rows = recommend(shop, tmp_path, include_linked=False)
    assert (rows["reason_item"].notna() == (rows["reason"] == "bought with")).all()
    with_item = rows.dropna(subset="reason_item").astype({"reason_item": int})
    assert len(with_item)
    assert is_among(with_item, ORDERS, "reason_item").all()
    assert not rows["cold_start"].any()


def test_the_scores_are_those_of_the_lists_that_recommend_writes_when_the_test_begins(shop, tmp_path):
    folder, result = shop
    earlier = ORDERS[ORDERS["split"] != "test"]
    later = ORDERS[ORDERS["split"] == "test"]
    sagepipe.embed(graph=folder / "graph", model=folder / "model", at=str(later["at"].min()), out=tmp_path / "z")
    served = recommend(shop, tmp_path / "all", embeddings=tmp_path / "z")
    new = recommend(shop, tmp_path / "new", embeddings=tmp_path / "z", include_linked=False)
    scores = result["train"]["test"]
    assert scores["recall_at_20"] == pytest.approx(recall(served, later), abs=1e-6)
    assert scores["recall_at_10"] == pytest.approx(recall(served[served["rank"] <= 10], later), abs=1e-6)
    assert not is_among(new, earlier).any()
    assert scores["new_recall_at_20"] == pytest.approx(recall(new, later[~is_among(later, earlier)]), abs=1e-6)
    baselines = result["train"]["baselines"]
    assert scores["recall_at_20"] > baselines["buy_again"]["recall_at_20"] > baselines["popularity"]["recall_at_20"]


def test_what_is_published_is_the_best_on_validation(shop):
    model = manifest(shop[0] / "model")
    recalls = {rule: scores["recall_at_20"] for rule, scores in model["ranking"]["val"].items()}
    assert model["val"]["recall_at_20"] == recalls[shop[1]["recommend"]["ranked_by"]] == max(recalls.values())
    assert len(set(recalls.values())) > 5


def test_a_baseline_is_published_where_the_model_cannot_match_it(tmp_path, said):
    settings = {"src_type": "user", "dst_type": "item", "id_embeddings": "off", "epochs": 1, "recommend": 3}
    orders = ORDERS[ORDERS["src"] < 24][["src", "dst"]].drop_duplicates()  # too few for a pair head
    result = sagepipe.run(edges=orders, out=tmp_path, **settings, **SMALL)
    assert result["recommend"]["ranked_by"] == "item cosine"
    assert "The baseline item cosine beats the model on validation" in said.text
    assert not is_among(read(tmp_path / "recommendations"), orders).any()


def test_only_what_is_in_stock_with_k_rows_for_everyone(shop, tmp_path, said):
    stock = list(range(0, ITEMS, 8))
    (tmp_path / "stock.csv").write_text("name;ID\n" + "".join(f"thing;{item}\n" for item in [*stock, 9999]))
    rows = recommend(shop, tmp_path / "top", candidates=tmp_path / "stock.csv", k=15, include_linked=False)
    assert set(rows["dst"]) <= set(stock)
    assert not is_among(rows, ORDERS).any()
    assert rows.groupby("src")["dst"].nunique().tolist() == [15] * CUSTOMERS
    assert "1 of its 31 ids have no embedding in the type item, such as '9999'" in said.text
    with pytest.raises(sagepipe.InputError, match="none of its ids"):
        recommend(shop, tmp_path / "none", candidates=pd.DataFrame({"id": ["x"]}))


@pytest.mark.parametrize("with_model", [True, False])
def test_an_unknown_customer_gets_what_is_popular_and_is_marked(shop, tmp_path, with_model):
    rows = recommend(shop, tmp_path / "top", only="7,99999", k=TASTES, model=shop[0] / "model" if with_model else None)
    assert rows.groupby("src")["cold_start"].mean().to_dict() == {7: 0, 99999: 1}
    unknown = rows[rows["src"] == 99999]
    assert set(unknown["reason"]) == {"popular"}
    assert len(set(unknown["dst"]) & set(ORDERS["dst"].value_counts().index[:TASTES])) >= TASTES - 1
    with pytest.raises(sagepipe.InputError, match="'seven'"):
        recommend(shop, tmp_path / "other", only="seven")


def test_a_night_places_new_items_by_their_features_and_follows_the_stock(shop, tmp_path):
    schema = write_shop(tmp_path / "tables", ORDERS, NEW_ITEMS.stop)
    night = {"schema": schema, "model": shop[0] / "model", "root": tmp_path / "root", "date": "2026-03-22"}
    sagepipe.nightly(**night, recommend=20, include_linked=False, device="cpu")
    published = tmp_path / "root" / "date=2026-03-22" / "_recommendations"
    new = read(published).query("dst in @NEW_ITEMS")
    assert set(new["dst"]) == set(NEW_ITEMS)
    assert (new["dst"] % TASTES == new["src"] % TASTES).mean() > 0.9

    sagepipe.nightly(**night, recommend=2, candidates=pd.DataFrame({"id": NEW_ITEMS}), overwrite=True, device="cpu")
    rows = read(published)
    assert len(rows) == 2 * CUSTOMERS
    assert (rows["dst"] % TASTES == rows["src"] % TASTES).mean() > 0.9


@pytest.mark.long
def test_items_that_never_sell_change_no_baseline_and_take_few_places(shop, tmp_path):
    result = sagepipe.run(schema=write_shop(tmp_path / "tables", ORDERS, 5000), out=tmp_path, recommend=10, **SMALL)
    without = shop[1]["train"]
    for name in ("popularity", "item_cosine", "buy_again"):
        assert result["train"]["baselines"][name] == pytest.approx(without["baselines"][name], abs=0.01)
    assert result["train"]["test"]["recall_at_20"] > 0.95 * without["test"]["recall_at_20"]
    rows = read(tmp_path / "recommendations")
    assert ((rows["reason"] == "new item") == ~rows["dst"].isin(ORDERS["dst"])).all()


def test_an_item_that_merely_fills_a_list_is_not_said_to_suit(shop, tmp_path):
    rare = ITEMS - 1
    rows = recommend(shop, tmp_path, candidates=pd.DataFrame({"id": [rare]})).set_index("src")
    z = vectors_by_type(shop[0] / "embeddings")
    cosines = pd.Series(z["user"] @ z["item"][rare])
    assert (cosines[rows["reason"] == "similar customers"] > 0).all()
    assert "filler" in set(rows["reason"])
    assert "popular" not in set(rows["reason"])


@pytest.mark.slow
def test_a_return_is_no_purchase(tmp_path):
    returns = ORDERS[::7].assign(dst=lambda rows: (rows["dst"] + TASTES) % ITEMS, Qty=-1)
    lines = pd.concat([ORDERS.assign(Qty=2), returns])
    settings = {"src_type": "user", "dst_type": "item", "time_column": "at", "edge_feature_columns": "Qty"}
    sagepipe.run(edges=lines, out=tmp_path, recommend=40, epochs=1, **settings, **SMALL)
    rows = read(tmp_path / "recommendations")
    assert (is_among(rows, returns) & ~is_among(rows, ORDERS)).any()
    assert ((rows["reason"] == "bought before") == is_among(rows, ORDERS)).all()


def test_a_run_leaves_no_lists_of_the_model_that_it_replaces(shop):
    with pytest.raises(sagepipe.InputError, match="Give --recommend to replace"):
        sagepipe.run(schema=shop[0] / "tables" / "schema.yaml", out=shop[0], overwrite=True)


def test_embeddings_of_another_model_are_refused(shop, tmp_path):
    other = sagepipe.train(graph=shop[0] / "graph", out=tmp_path / "other", dim=4, epochs=1, max_steps=1, report=False)
    with pytest.raises(sagepipe.InputError, match="was made by another model"):
        recommend(shop, tmp_path / "top", model=other["path"])


@pytest.mark.slow
def test_two_workers_fit_and_serve_what_one_does(shop, tmp_path):
    with on_worker_group(2):
        rows = recommend(shop, tmp_path / "top", k=10)
        two = sagepipe.train(graph=shop[0] / "graph", out=tmp_path / "model", dim=16, device="cpu", store="partitioned")
    pd.testing.assert_frame_equal(rows, read(shop[0] / "recommendations"), atol=1e-5)
    assert two["test"] == pytest.approx(shop[1]["train"]["test"], abs=0.02)


@pytest.mark.slow
def test_without_times_repeats_get_their_share_of_the_list(tmp_path, said):
    sagepipe.run(
        edges=ORDERS[["src", "dst", "at"]], src_type="user", dst_type="item", out=tmp_path, recommend=10, **SMALL
    )
    share = ORDERS.duplicated(["src", "dst"]).mean()
    assert is_among(read(tmp_path / "recommendations"), ORDERS).mean() == pytest.approx(share, abs=0.08)
    assert "a random holdout, so scores may be too high" in said.text


def test_cooccurrence_is_that_of_a_dense_product(shop, tmp_path, monkeypatch):
    monkeypatch.setattr(interactions, "_EDGES_AT_ONCE", 100)  # fewer than the most popular items have
    graph = Graph.open(Folder(shop[0] / "graph"))
    cache = Cache(WorkerSettings(cache_dir=tmp_path))
    lists = interactions.Interactions(graph, graph.predicted(None), WHOLE_GRAPH, cache).cooccurrence
    ids = graph.node_sets["item"].read_column("id").to_numpy()
    found = np.zeros((ITEMS, ITEMS))
    found[ids[lists.rows()], ids[lists.indices]] = lists.values
    bought = np.zeros((CUSTOMERS, ITEMS))
    bought[ORDERS["src"], ORDERS["dst"]] = 1
    normalised = bought / np.sqrt(np.outer(bought.sum(1), bought.sum(0)))
    np.testing.assert_allclose(found, normalised.T @ normalised * (1 - np.eye(ITEMS)), atol=1e-6)


def ragged(matrix):
    return Ragged(torch.tensor(matrix.indptr).long(), torch.tensor(matrix.indices), torch.tensor(matrix.data))


@pytest.mark.parametrize("kind", ["plain", "compiled"])
def test_the_product_kernels_agree_with_scipy(kind):
    functions = plain if kind == "plain" else kernels.on(HOST)
    left, right, excluded = (
        scipy.sparse.random(*shape, 0.1, "csr", np.float32, np.random.default_rng(seed))
        for seed, shape in enumerate([(40, 30), (30, 50), (40, 50)])
    )
    product = (left @ right).toarray()
    allowed = torch.arange(50) % 7 > 0
    values, columns = functions.top_of_product(ragged(left), ragged(right), ragged(excluded), allowed, 6)
    kept = product * allowed.numpy() * (excluded.toarray() == 0)
    np.testing.assert_allclose(values.sort().values, np.sort(kept)[:, -6:], rtol=1e-5)
    np.testing.assert_allclose(values, np.take_along_axis(kept, columns.numpy(), 1) * (columns.numpy() >= 0), rtol=1e-5)

    wanted = torch.randint(50, (40, 30), generator=torch.Generator().manual_seed(0))
    found = functions.product_at(ragged(left), ragged(right), wanted, 50)
    terms = left.toarray()[:, :, None] * right.toarray()[:, wanted].transpose(1, 0, 2)
    np.testing.assert_allclose(found.sums, terms.sum(1), rtol=1e-5)
    np.testing.assert_allclose(found.largest_terms, terms.max(1), rtol=1e-5)
    np.testing.assert_array_equal(found.largest_from, np.where(terms.any(1), terms.argmax(1), -1))


def test_a_long_list_keeps_its_largest_values():
    matrix = scipy.sparse.random(20, 40, 0.2, "csr", np.float32, np.random.default_rng(0))
    kept = ragged(matrix).largest(8)
    found = scipy.sparse.csr_matrix((kept.values, kept.indices, kept.indptr), matrix.shape).toarray()
    dense = matrix.toarray()
    np.testing.assert_array_equal(found, dense * (dense >= np.sort(dense)[:, -8:-7]))
