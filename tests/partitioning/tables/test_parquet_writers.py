"""The same content, however it was written, gives the same graph and embeddings."""

import gzip
import random
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sagepipe
from tests.graphs import ROOT, read_embeddings, shared, stored

pytestmark = pytest.mark.slow

COLUMNS = {"feature_columns": "f0,f1,f2,city"}


def content(seed):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(40, 90))
    ids = rng.choice(2**62 if seed % 2 else 10**4, count, replace=False)
    ids = np.char.add("é ,n", ids.astype(str)) if seed % 3 == 2 else ids
    nodes = {
        "id": ids,
        "f0": rng.integers(-9, 9, count) / 4,
        "f1": rng.integers(100, size=count),
        "f2": rng.random(count) < 0.5,
    }
    nodes |= {"city": rng.choice(["Oslo", "Lima", "Köln"], count), "label": rng.integers(3, size=count)}
    nodes |= {"split": rng.choice(["train", "val", "test"], count)}
    return pd.DataFrame(nodes), pd.DataFrame(rng.choice(ids, (4 * count, 2)), columns=["src", "dst"])


def like_spark(frame, path, rng):
    """Hive folders, markers, checksums, an empty shard, no extension, and each shard with its own types and order."""
    by = "split" if "split" in frame else None
    for name, rows in frame.groupby(by) if by else [(None, frame[::2]), (None, frame[1::2])]:
        folder = path / f"split={name.upper() if name != 'val' else 'Validation'}" if by else path
        folder.mkdir(parents=True, exist_ok=True)
        table = pa.Table.from_pandas(
            rows.drop(columns=by) if by else rows, preserve_index=False
        ).replace_schema_metadata()
        columns = {name: retyped(table[name], rng) for name in rng.sample(table.schema.names, table.num_columns)}
        pq.write_table(pa.table(columns), folder / f"part-{rng.random()}"[:12], row_group_size=7)
        pq.write_table(table.slice(0, 0), folder / "part-empty.snappy.parquet")
        (folder / ".part-0.crc").write_text("crc")
    (path / "_SUCCESS").touch()


def retyped(column, rng):
    if pa.types.is_integer(column.type):
        small = [pa.int16(), pa.uint32()] * (max(column.to_pylist()) < 2**15)
        return column.cast(rng.choice([pa.int64(), pa.uint64(), pa.decimal128(20, 0), *small]))
    if pa.types.is_floating(column.type):
        return column.cast(rng.choice([pa.float16(), pa.float32(), pa.decimal128(5, 2)]))
    if pa.types.is_boolean(column.type):
        return column.cast(rng.choice([pa.bool_(), pa.int8()]))
    return rng.choice([column.dictionary_encode(), column.cast(pa.large_string()), column.cast(pa.string_view())])


def like_pandas(frame, path, rng):
    frame = frame.set_index("id").rename_axis(rng.choice(["id", None])) if "id" in frame else frame
    frame.rename(columns=str.upper).to_parquet(path)


def like_duckdb(frame, path, rng):
    duckdb.from_df(frame).write_parquet(str(path), partition_by=["label"] if "label" in frame else None)


def like_a_spreadsheet(frame, path, rng):
    separator, path = rng.choice(",;\t|"), path / rng.choice(["a.csv", "a.txt.gz"])
    lines = frame.rename(columns=str.title).to_csv(sep=separator, index=False).splitlines()
    lines[9:9] = ["", separator * (frame.shape[1] - 1), "# a comment, of; some|kind", lines[0]]
    text = rng.choice(["\n", "\r\n"]).join([rng.choice(["Export of Monday", "# made by hand", ""]), *lines, ""])
    path.parent.mkdir()
    path.write_bytes(
        (gzip.compress if path.suffix == ".gz" else bytes)(text.encode(rng.choice(["utf-8", "utf-8-sig"])))
    )


def plainly(frame, path, rng):
    frame.to_parquet(path)


def written_in_five_ways(tmp_path, seed):
    """Yields the arguments of five jobs on the same content, in tables of other writers and in other orders."""
    nodes, edges = content(seed)
    rng = random.Random(seed)
    writers = [like_spark, like_pandas, like_duckdb, like_a_spreadsheet]
    for number, pair in enumerate([(plainly, plainly), *zip(writers, rng.sample(writers, 4), strict=True)]):
        folder = tmp_path / str(number)
        folder.mkdir()
        for name, frame, write in zip(["nodes", "edges"], [nodes, edges], pair, strict=True):
            write(frame.sample(frac=1, random_state=number).reset_index(drop=True), folder / name, rng)
        yield {"nodes": folder / "nodes", "edges": folder / "edges", "out": folder / "out", "parts": 2, **COLUMNS}


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.long) for seed in (3, 4, 5))])
def test_the_same_content_gives_the_same_embeddings(tmp_path, seed):
    vectors = []
    for job in written_in_five_ways(tmp_path, seed):
        sagepipe.run(**job, dim=8, epochs=2, no_report=True)
        ids, embedded = read_embeddings(job["out"] / "embeddings")
        assert ids == sorted(content(seed)[0]["id"])
        vectors.append(embedded)
    np.testing.assert_array_equal(vectors, vectors[:1] * 5)


@pytest.fixture
def edges(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("e").write_text("src,dst\n1,2\n")
    return {"edges": "e", "out": "g"}


def test_spark_ml_vectors(edges):
    kind = pa.struct(
        {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
    )
    vectors = pa.array([None, (0, 3, [2, 0], [5.0, 4.0]), (1, None, None, [1.0, 2, 3]), (0, 3, [], [])], kind)
    pq.write_table(pa.table({"id": [0, 1, 2, 3], "features": vectors}), "n")
    sagepipe.partition(nodes="n", **edges)
    np.testing.assert_array_equal(stored("g")["features"], [[np.nan] * 3, [4, 0, 5], [1, 2, 3], [0, 0, 0]])


def test_a_range_index_is_the_id_unless_another_column_could_be(edges):
    frame = pd.DataFrame({"features": [0.5, 1.5]}, pd.RangeIndex(2, 0, -1))
    frame.to_parquet("n", row_group_size=1)
    sagepipe.partition(nodes="n", **edges)
    assert (stored("g")["id"], stored("g")["features"]) == ([1, 2], [[1.5], [0.5]])
    frame.assign(user=[1, 2]).to_parquet("n")
    with pytest.raises(sagepipe.InputError, match=r"no column 'id'\. It has: features, user, index"):
        sagepipe.partition(nodes="n", overwrite=True, **edges)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        (
            "cora",
            {"nodes": "cora.content.gz", "edges": "cora.cites.gz", "feature_columns": "2-1434", "label_column": "1435"},
        ),
        pytest.param(
            "citeseer",
            {
                "nodes": "citeseer.content.gz",
                "edges": "citeseer.cites.gz",
                "feature_columns": "2-3704",
                "label_column": "3705",
            },
            marks=pytest.mark.long,
        ),
        (
            "facebook",
            {
                "nodes": "facebook_target.csv",
                "edges": "facebook_edges.csv",
                "src_column": "id_1",
                "dst_column": "id_2",
                "label_column": "page_type",
            },
        ),
    ],
)
def test_published_text_files_give_the_graph_of_their_parquet(tmp_path, name, flags):
    tables = shared(name)
    raw = {table: Path(tables["nodes"]).parent / "raw" / flags[table] for table in tables}
    ours = sagepipe.partition(**flags | raw, out=tmp_path / "text", parts=1)
    theirs = sagepipe.partition(
        **tables,
        out=tmp_path / "parquet",
        parts=1,
        split_column="",
        **({} if ours["features"] else {"feature_columns": ""}),
    )
    assert ours["dropped"] == theirs["dropped"]
    assert stored(tmp_path / "text") == stored(tmp_path / "parquet")


def test_other_writers_samples(tmp_path):
    folder = ROOT.parent / "shared" / "data" / "writers"
    if not folder.exists():
        pytest.skip("../shared/data/writers is absent")
    kuzu = {"nodes": folder / "kuzu/user.parquet", "edges": folder / "kuzu/follows.parquet", "feature_columns": "f1"}
    assert (
        sagepipe.partition(**kuzu, id_column="f0", src_column="f0", dst_column="f1", out=tmp_path / "kuzu")["nodes"]
        == 4
    )
    chunks = {"nodes": [folder / "ldbc/person", folder / "ldbc/feature"], "edges": folder / "ldbc/knows"}
    chunks |= {"id_column": "_graphArVertexIndex", "src_column": "_graphArSrcIndex", "dst_column": "_graphArDstIndex"}
    text = {"nodes": folder / "ldbc/person_0_0.csv", "edges": folder / "ldbc/person_knows_person_0_0.csv"}
    one, other = (
        sagepipe.partition(**tables, feature_columns="gender", out=tmp_path / str(len(tables)))
        for tables in (chunks, text)
    )
    assert (one["nodes"], one["edges"], one["features"]) == (other["nodes"], other["edges"], 1)
