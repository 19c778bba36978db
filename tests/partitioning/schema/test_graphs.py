"""The graph of a schema's `tables`, against joins in pandas."""

import pandas as pd
import pytest

import sagepipe
from partitioning.formats.graph import FEATURES, TIME, Graph
from partitioning.io import Folder
from sagepipe import InputError
from tests.shop import TABLES, shop, with_keys, write


def partition(folder, frames, tables=TABLES, **flags):
    schema = write(folder, frames, tables)
    sagepipe.partition(schema=schema, out=folder / "graph", parts=1, overwrite=True, **flags)
    return Graph.open(Folder(folder / "graph"))


def edges(graph, relation):
    """The sorted rows of both ids, the time and any numbers."""
    edge_set = graph.predicted(relation)
    src = edge_set.src.read_column("id").to_pylist()
    dst = edge_set.dst.read_column("id").to_pylist()
    rows = []
    for part in (part for shard in edge_set.shards for part in edge_set.read(shard)):
        for row, time in enumerate(pd.to_datetime(part.edata[TIME], unit="s")):
            numbers = part.edata[FEATURES][row] if FEATURES in part.edata else ()
            rows.append((src[part.src[row]], dst[part.dst[row]], time, *numbers))
    return sorted(rows)


def rows(frame, *columns):
    return sorted(frame[list(columns)].dropna().itertuples(index=False, name=None))


def test_references_become_timed_edges(tmp_path):
    frames = shop()
    frames["lines"].loc[152, "order"] = 999_999
    frames["lines"].loc[[0, 151, 700], "order"] = None  # so these have no time
    frames["lines"].loc[5, "sku"] = None
    graph = partition(tmp_path, frames)
    lines = frames["lines"].merge(frames["orders"])
    assert set(graph.node_sets) == {"customers", "products", "orders", "returns"}
    assert edges(graph, "lines") == rows(lines, "order", "sku", "at", "quantity", "price")
    assert edges(graph, "orders_customer") == rows(frames["orders"], "order", "customer", "at")
    assert edges(graph, "lines_of_customers") == rows(lines, "order", "customer", "at", "quantity", "price")
    returns = edges(graph, "returns_order")
    assert sorted(row[1:] for row in returns) == rows(frames["returns"].merge(frames["orders"]), "order", "at")
    assert len({row[0] for row in returns}) == len(frames["returns"]) > len(frames["returns"].drop_duplicates())
    assert graph.manifest.dropped["duplicate"] == 0
    assert "_scratch" not in (tmp_path / "graph" / "_manifest.json").read_text()


def test_a_graph_depends_on_neither_order_nor_later_rows(tmp_path):
    frames = shop(orders=150)
    whole = partition(tmp_path / "whole", frames)
    shuffled = {name: frame.sample(frac=1, random_state=0) for name, frame in frames.items()}
    assert partition(tmp_path / "shuffled", shuffled).manifest.fingerprint == whole.manifest.fingerprint

    early = frames["orders"].query("at < '2025-04-01'")
    before = {name: shuffled[name].merge(early[["order"]]) for name in ("orders", "lines", "returns")}
    before["returns"]["order"] = before["returns"]["order"].astype(float)
    earlier = edges(partition(tmp_path / "before", frames | before), "returns_order")
    assert earlier == [row for row in edges(whole, "returns_order") if row[2] < pd.Timestamp("2025-04-01")]


def test_chains_of_times_and_links_within_one_table(tmp_path):
    times = pd.date_range("2025-01-01 10:07", periods=3, freq="31h")
    frames = {"staff": pd.DataFrame({"id": [1, 2, 3], "boss's id": [None, 1, 1], "at": times})}
    frames["badges"] = pd.DataFrame({"id": [2, 3]})
    tables = {
        "staff": {"path": "staff.parquet", "key": "id", "time-column": "at", "references": {"boss's id": "staff"}},
        "badges": {"path": "badges.parquet", "key": "id", "time-from": "id", "references": {"id": "staff"}},
        "swaps": {"path": "swaps.csv", "time-from": "a", "references": {"a": "badges", "b": "badges"}},
    }
    (tmp_path / "swaps.csv").write_text("a,b\n3.0,2\n2.0,3\n")
    graph = partition(tmp_path, frames, tables)
    assert edges(graph, "staff_boss_s_id") == [(2, 1, times[1]), (3, 1, times[2])]
    assert edges(graph, "badges_id") == [(2, 2, times[1]), (3, 3, times[2])]
    assert edges(graph, "swaps") == [(2, 3, times[1]), (3, 2, times[2])]
    assert {"rev_swaps", "rev_staff_boss_s_id"} < {name for _, name, _ in graph.manifest.edge_types}


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (with_keys("orders", references={"customer": "clients"}), "orders: `references.customer` names 'clients'"),
        (with_keys("orders", time_column="when"), "orders: .*orders.parquet has no column 'when'"),
        (with_keys("orders", key=None), "lines: Column 'order' refers to 'orders', which has no `key`"),
        (with_keys("lines", time_from="sku"), "lines: `time-from` leads to 'products', which has no time"),
        (with_keys("lines", time_from="price"), "lines: `time-from` names 'price'"),
        (with_keys("lines", feature_columns=["sku"]), "lines: Column 'sku' holds keys"),
        (with_keys("products", feature_columns=["a"]), "products: Without a `path`"),
        (with_keys("alone", path="orders.parquet"), "alone: It has no `references`"),
        (
            with_keys("returns", time_from="reason", references={"reason": "orders"}, feature_columns=[]),
            "returns: .*no time.*'broken'",
        ),
    ],
)
def test_a_wrong_table_is_refused_by_name(tmp_path, tables, message):
    with pytest.raises(InputError, match=f"schema.yaml, tables.{message}"):
        partition(tmp_path, shop(orders=30), tables)


def test_a_bad_row_is_named_in_the_users_file(tmp_path):
    frames = shop()
    frames["lines"].loc[160, "order"] = None
    frames["lines"].loc[170, "price"] = float("inf")
    with pytest.raises(InputError, match=r"tables\.lines: .*lines\.parquet, row 171: .*'price'"):
        partition(tmp_path, frames)
    with pytest.raises(InputError, match="Leave out --time-column"):
        partition(tmp_path, frames, time_column="at")
