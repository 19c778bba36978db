"""Times and edge features, from the user's tables to a graph."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sagepipe
from partitioning.construct import edges as edge_tasks
from partitioning.construct import runs
from partitioning.formats.graph import FEATURES, TIME, Edges, Graph
from partitioning.io import Folder
from tests.pipeline.helpers import manifest
from tests.timed import Bank

pytestmark = pytest.mark.usefixtures("two_parts")

MOMENTS = pd.to_datetime(["2025-03-01 10:00:00.25", "2025-03-01 10:00:00.25", "2025-03-30 23:30:00.00"], utc=True)


def partition(folder, *times, suffix="parquet", **settings):
    """Each of `times` is one file's column, for the edges 1-2, 1-2 and 2-3."""
    (folder / "edges").mkdir(parents=True)
    for number, column in enumerate(times):
        table = pa.table({"src": [1, 1, 2], "dst": [2, 2, 3], "at": column})
        file = folder / "edges" / f"{number}.{suffix}"
        pq.write_table(table, file) if suffix == "parquet" else table.to_pandas().to_csv(file, index=False)
    sagepipe.partition(edges=folder / "edges", time_column="at", directed=True, out=folder / "graph", **settings)
    return all_edges(Graph.open(Folder(folder / "graph")).edges)


def all_edges(edge_set):
    return Edges.joined([edge_set.empty(), *(edges for shard in edge_set.shards for edges in edge_set.read(shard))])


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize(
    "column",
    [
        MOMENTS,
        MOMENTS.tz_convert("Europe/Berlin"),  # whose offset changes between the rows
        MOMENTS.tz_localize(None).as_unit("ms"),
        MOMENTS.as_unit("ns"),
        ["2025-03-01T10:00:00.25Z", "2025-03-01 05:00:00.250000001 -0500", "2025-03-30 23:30:00 UTC"],
        [moment.timestamp() for moment in MOMENTS],
    ],
    ids=["UTC", "Berlin", "no zone", "nanoseconds", "text", "numbers"],
)
def test_every_spelling_of_a_time_gives_the_same_events(tmp_path, column, suffix):
    assert sorted(partition(tmp_path, column, suffix=suffix).edata[TIME]) == [each.timestamp() for each in MOMENTS]


def test_files_may_differ_in_zone_and_unit_and_have_dates(tmp_path):
    edges = partition(tmp_path, MOMENTS.as_unit("ms"), MOMENTS.tz_convert("Asia/Tokyo"), MOMENTS.date)
    assert sorted(edges.edata[TIME]) == sorted(each.timestamp() for each in [*MOMENTS, *MOMENTS, *MOMENTS.normalize()])


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([MOMENTS, MOMENTS.tz_localize(None)], "with a time zone, and .* without a time zone"),
        ([MOMENTS, [1, 2, 3]], "plain numbers"),
        ([[1.74e9, 1.74e12, 1.75e9]], "epoch seconds, and .* epoch milliseconds"),
        ([[MOMENTS[0], None, MOMENTS[2]]], "row 2: the time in column 'at' is missing"),
        ([[1.0, 2.0, np.inf]], "row 3: the time"),
        (
            [["2025-03-01 10:00", "2025-03-01 11:00", "2025-03-01 10:00+02:00"]],
            "row 3: .* all with a time zone or none",
        ),
        ([["01/03/2025"] * 3], "'01/03/2025', which is not a time"),
        ([[True, False, True]], "must hold timestamps, dates or numbers"),
    ],
)
def test_times_that_could_be_misread_are_refused(tmp_path, files, cause):
    with pytest.raises(sagepipe.InputError, match=cause):
        partition(tmp_path, *files)


@pytest.mark.parametrize("method", ["hash", "propagation"])
def test_every_event_is_kept_whatever_the_order_of_rows_and_the_size_of_runs(tmp_path, monkeypatch, method):
    bank = Bank()
    paid = bank.tables["paid"]
    hub = paid.iloc[np.arange(3000) % 700].assign(src=3, dst=4)  # one pair has more events than a merge reads at once
    paid = bank.tables["paid"] = pd.concat([paid, hub])
    one, _ = bank.partition(tmp_path / "one", method=method)
    bank.tables = {name: table.sample(frac=1, random_state=0) for name, table in bank.tables.items()}
    monkeypatch.setattr(runs, "EDGES_PER_RUN", 16_000)
    monkeypatch.setattr(runs, "EDGES_PER_MERGE", 1)
    monkeypatch.setattr(edge_tasks, "NODES_PER_GROUP", 30)
    other, _ = bank.partition(tmp_path / "other", method=method)
    assert manifest(one)["fingerprint"] == manifest(other)["fingerprint"]
    graph = Graph.open(Folder(other))
    edges, ids = (
        all_edges(graph.predicted("paid")),
        {name: each.read_column("id").to_numpy() for name, each in graph.node_sets.items()},
    )
    stored = zip(
        ids["account"][edges.src],
        ids["shop"][edges.dst],
        edges.edata[TIME],
        np.nan_to_num(edges.edata[FEATURES][:, 0]),
        strict=True,
    )
    given = zip(paid["src"], paid["dst"], paid["at"].map(pd.Timestamp.timestamp), paid["amount"].fillna(0), strict=True)
    assert sorted(stored) == sorted(given)


@pytest.mark.parametrize("method", ["hash", "propagation"])
def test_large_values_and_timestamps_of_joined_tables_keep_their_differences(tmp_path, method):
    ids = np.arange(40)
    millis, seen = np.where(ids < 3, 1_740_000_000_001 + ids, ids), MOMENTS[0] + pd.to_timedelta(ids, "us")
    pd.DataFrame({"id": ids, "small": ids / 2}).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame({"id": ids, "millis": millis, "seen": seen})[:-1].to_csv(tmp_path / "b.csv", index=False)
    pd.DataFrame({"src": ids[1:], "dst": ids[:-1]}).to_parquet(tmp_path / "e.parquet")
    tables = {"nodes": [tmp_path / "a.parquet", tmp_path / "b.csv"], "edges": tmp_path / "e.parquet"}
    sagepipe.partition(**tables, feature_columns="seen,small,millis", out=tmp_path / "graph", method=method, parts=4)
    nodes = Graph.open(Folder(tmp_path / "graph")).nodes
    order = nodes.read_column("id").to_numpy().argsort()
    np.testing.assert_array_equal(nodes.take_features(ids)[order].T, [ids / 2, [*millis[:-1], np.nan]])
    np.testing.assert_array_equal(
        nodes.read_timestamps(nodes.shards)[order, 0], [*(each.timestamp() for each in seen[:-1]), np.nan]
    )


def test_an_edge_with_too_many_words_and_timestamps_beside_numbers_are_refused(tmp_path):
    bank = Bank()
    bank.tables["paid"].at[5, "notes"] = list("abcdefghijklmnopq")
    with pytest.raises(sagepipe.InputError, match="row 6: column 'notes' has 17 values"):
        bank.partition(tmp_path / "words")
    (bank := Bank()).tables["sent"]["at"] = 5
    with pytest.raises(sagepipe.InputError, match=r"cannot be compared.*plain numbers"):
        bank.partition(tmp_path / "numbers")
