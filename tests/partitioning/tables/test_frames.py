"""Data frames: their own types, their index, and what is saved of them."""

import os
import stat
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sagepipe
from partitioning.formats.graph import Graph
from partitioning.io import Folder
from partitioning.tables.targets import Targets
from tests.partitioning.tables.reading import ONE_EDGE, partitioned

pytestmark = pytest.mark.usefixtures("workspace")
IDS = [1, 2, 3]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "sagepipe"


@pytest.mark.parametrize("as_file", [False, True])
@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical, pl.Enum(["a", "b"])], ids=str)
def test_text_of_polars_with_nulls(dtype, as_file):
    text = pl.Series(["a", None, "b"], dtype=dtype)
    tags = pl.Series([["a", "b"], None, []], dtype=pl.List(dtype))
    frame = pl.DataFrame({"id": IDS, "plan": text, "tags": tags, "label": text})
    frame.write_parquet("n.parquet")
    graph = partitioned("n.parquet" if as_file else frame, feature_columns="plan,tags")
    assert graph["plan"] == graph["label"] == ["a", None, "b"]
    assert graph["tags"] == [["a", "b"], None, []]


@pytest.mark.parametrize("as_file", [False, True])
def test_the_dtype_category_makes_numbers_names(as_file):
    frame = pd.DataFrame(
        {"id": IDS, "mcc": pd.Categorical([5411, None, 7995]), "zip": pd.Categorical(["01", "2", "3"])}
    )
    frame.to_parquet("n.parquet")
    graph = partitioned("n.parquet" if as_file else frame, feature_columns="mcc,zip")
    assert graph["mcc"] == ["5411", None, "7995"]
    assert graph["zip"] == ["01", "2", "3"]


def test_types_that_only_pandas_has():
    columns = {
        "band": pd.cut([1, np.nan, 7], [0, 5, 10]),
        "tenure": pd.to_timedelta([1, 2, 3], "min"),
        "sparse": pd.arrays.SparseArray([0, 4, 0]),
        "mixed": ["early", 17, "late"],
    }
    graph = partitioned(pd.DataFrame({"id": IDS} | columns), feature_columns=list(columns))
    assert graph["band"] == ["(0, 5]", None, "(5, 10]"]
    assert graph["features"] == [[60, 0], [120, 4], [180, 0]]
    assert graph["mixed"] == ["early", "17", "late"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: pd.DataFrame({"id": IDS, "features": IDS, "a": [17, "late", {}], "b": [1j] * 3, "c": [{}] * 3}),
        lambda: pl.DataFrame({"id": IDS, "features": IDS, "a": pl.Series([object()] * 3, dtype=pl.Object)}),
        lambda: pl.DataFrame({"id": IDS, "features": IDS, "a": pl.Series(IDS, dtype=pl.Int128), "b": [{"c": "d"}] * 3}),
        lambda: duckdb.sql("select i id, i features, interval 1 day a, union_value(n := 1) b from range(1, 4) t(i)"),
    ],
)
def test_an_unused_column_may_have_any_type(make):
    assert partitioned(make())["features"] == [[1], [2], [3]]


def test_only_the_columns_that_are_read_are_saved_and_only_for_their_owner(cache):
    frame = pd.DataFrame({"ssn": ["made up"] * 3, "id": IDS, "f1": [1.0, 2, 3], "salary": IDS, "age": [7, 8, 9]})
    umask = os.umask(0)
    try:
        graph = partitioned(frame, feature_columns="f*,5")
    finally:
        os.umask(umask)
    assert graph["features"] == [[1, 7], [2, 8], [3, 9]]
    (saved,) = cache.rglob("nodes.parquet")
    assert pq.read_schema(saved).names == ["id", "f1", "age"]
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (saved, saved.parent, saved.parent.parent)} == {0}


def test_old_frames_are_removed_and_nothing_else(cache):
    partitioned()
    (old,) = (cache / "frames").iterdir()
    users = [cache / "frames/clip/1.png", Path(cache, "frames", "a" * 16, "edges.parquet")]
    for path in users:
        path.parent.mkdir()
        path.touch()
    for folder in (cache / "frames").iterdir():
        os.utime(folder, (1, 1))
    partitioned(edges=ONE_EDGE + 1)
    assert not old.exists()
    assert all(path.exists() for path in users)


@pytest.mark.parametrize("as_file", [False, True])
def test_an_index_is_no_id_beside_ids_that_became_floats(as_file):
    frame = pd.DataFrame({"features": [10.0, 20, 30], "other": [0.5, 1.5, 2.5]})

    def read(table):
        table.to_parquet("n.parquet")
        return partitioned("n.parquet" if as_file else table)

    assert read(frame)["id"] == [0, 1, 2]
    with pytest.raises(sagepipe.InputError, match=r"no column 'id'\. It has: features, other, user_id"):
        read(frame.assign(user_id=[1.0, 2, 3]))


def test_an_index_is_never_the_id_of_targets():
    partitioned(pa.table({"user_id": [0, 1, 2]}), id_column="user_id")
    graph = Graph.open(Folder("g"))
    targets = pd.DataFrame({"user_id": [2.0, 1.0], "time": [5, 6]})
    targets.to_parquet("t.parquet")
    (rows,) = Targets.open("t.parquet", graph, None, labelled=False).batches()
    assert rows.ids.to_pylist() == [2, 1]
    targets[["time"]].to_parquet("t.parquet")
    with pytest.raises(sagepipe.InputError, match="no column 'id'"):
        Targets.open("t.parquet", graph, None, labelled=False)


def test_a_loaded_model_reads_ids_that_became_floats_and_passes_over_guests():
    rng = np.random.default_rng(0)
    users = pd.DataFrame({"id": range(40), "features": rng.normal(size=40), "label": np.arange(40) % 2})
    edges = pd.DataFrame({"src": rng.integers(40, size=80), "dst": rng.integers(40, size=80), "coupon": "none"})
    sagepipe.run(nodes=users, edges=edges, edge_feature_columns="coupon", out="out", dim=8, epochs=1, no_report=True)
    model = sagepipe.load_model("out/model")
    nodes = users[[True, True] + [False] * 38][::-1]
    one_edge = pd.DataFrame({"src": [0], "dst": [1], "coupon": ["unknown"]})
    expected = model.embed(nodes, one_edge)
    with_guest = pd.DataFrame({"src": [0, np.nan], "dst": [1, 1], "coupon": np.nan})
    assert model.embed(nodes.assign(id=["1.0", "0.0"]), with_guest) == expected
    assert expected["id"].to_pylist() == [1, 0]
    assert model.embed(nodes, one_edge[:0])["embedding"] != expected["embedding"]
