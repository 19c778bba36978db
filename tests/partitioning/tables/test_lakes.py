"""Folders of tables: the current rows of Delta and Iceberg, and a refusal for whatever else hides or keeps rows."""

import datetime
import json
import os
import shutil
import sqlite3
import struct
import zlib
from pathlib import Path

import deltalake
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat, ManifestContent, ManifestWriterV2
from pyiceberg.typedef import Record
from pyiceberg.types import DateType, DoubleType
from pyroaring import BitMap64

import sagepipe
from partitioning.formats.graph import Graph
from partitioning.io import Folder
from partitioning.io.retry import RetryingFileSystem
from partitioning.tables.listing import list_files
from tests.graphs import stored
from tests.partitioning.tables.reading import partitioned

NODES = pa.table({"id": range(8), "x": [n / 2 for n in range(8)], "label": ["a b", "c/d%"] * 4})


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("e").write_text("src,dst\n")


def read(nodes, features="x"):
    """The rows as sagepipe reads them, and its result."""
    result = sagepipe.partition(nodes=nodes, edges="e", out="g", feature_columns=features, overwrite=True)
    graph = stored("g")
    return list(zip(graph["id"], [row[0] for row in graph["features"]], graph["label"], strict=True)), result


def rows(table, feature="x"):
    return sorted(zip(*(table[name].to_pylist() for name in ("id", feature, "label")), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("mapping", ["none", "name"])
@pytest.mark.parametrize("store", ["local", "s3"])
def test_a_delta_table_is_read_at_its_current_version(request, tmp_path, store, mapping):
    url = str(tmp_path / "t") if store == "local" else request.getfixturevalue("s3")
    on_s3 = {"storage_options": {"allow_http": "true"}}
    configuration = {"delta.columnMapping.mode": mapping}
    deltalake.write_deltalake(url, NODES, partition_by=["label"], configuration=configuration, **on_s3)
    deltalake.DeltaTable(url, **on_s3).delete("id in (2, 3)")
    found, result = read(url)
    assert found == [row for row in rows(NODES) if row[0] not in (2, 3)]
    assert result["snapshots"] == sagepipe.info("g")["snapshots"] == {url: {"format": "delta", "version": 1}}


def test_a_data_file_that_is_not_the_logs_is_refused():
    deltalake.write_deltalake("t", NODES)
    pq.write_table(NODES.slice(5), next(Path("t").glob("*.parquet")))
    with pytest.raises(sagepipe.InputError, match="the table's log says"):
        read("t")


@pytest.mark.parametrize("write", [deltalake.write_deltalake, lambda url, t: pq.write_to_dataset(t, url, ["label"])])
def test_rows_that_have_no_order_are_not_numbered(write):
    write("t", NODES.drop_columns("id"))
    with pytest.raises(sagepipe.InputError, match="no order for --row-number-ids"):
        sagepipe.partition(nodes="t", edges="e", out="g", row_number_ids=True)


def test_deletion_vectors_of_delta():
    """deltalake reads them and does not write them, so this one is written as the protocol describes."""
    deltalake.write_deltalake("t", NODES, configuration={"delta.enableDeletionVectors": "true"})
    (add,) = (
        line["add"] for line in map(json.loads, next(Path("t/_delta_log").glob("*.json")).open()) if "add" in line
    )
    pq.write_table(NODES, Path("t", add["path"]), row_group_size=2)
    add["size"] = Path("t", add["path"]).stat().st_size
    vector = struct.pack("<I", 1681511377) + BitMap64([0, 2, 3, 7]).serialize()
    Path("t/v.bin").write_bytes(b"\1" + struct.pack(">I", len(vector)) + vector + struct.pack(">I", zlib.crc32(vector)))
    deleted = {"storageType": "p", "pathOrInlineDv": Path("t/v.bin").absolute().as_uri(), "offset": 1}
    deleted |= {"sizeInBytes": len(vector), "cardinality": 4}
    actions = [{"remove": {"path": add["path"], "dataChange": True}}, {"add": add | {"deletionVector": deleted}}]
    Path(f"t/_delta_log/{1:020}.json").write_text("\n".join(map(json.dumps, actions)))
    found, result = read("t")
    assert found == rows(NODES.take([1, 4, 5, 6]))
    assert result["rows"]["nodes"] == {"read": 4, "skipped": {"deleted": 4}}


@pytest.fixture
def iceberg(tmp_path):
    catalog = SqlCatalog("test", uri=f"sqlite:///{tmp_path}/catalog.db", warehouse=tmp_path.as_uri())
    catalog.create_namespace("lake")
    return catalog.create_table("lake.t", NODES.schema)


def test_an_iceberg_table_is_read_at_its_current_snapshot_and_by_field_ids(iceberg):
    with iceberg.update_spec() as spec:
        spec.add_identity("label")
    iceberg.append(NODES)
    first = iceberg.metadata_location
    iceberg.delete("id in (2, 3)")
    with iceberg.update_schema() as schema:
        schema.rename_column("x", "y")
    with iceberg.update_schema() as schema:
        schema.add_column("x", DoubleType())
    iceberg.append(pa.table({"id": [9], "y": [1.0], "label": ["e"], "x": [7.0]}))
    current = rows(iceberg.scan().to_arrow(), "y")
    assert (len(current), read(first)[0]) == (7, rows(NODES))
    shutil.move("lake/t", "moved")
    found, result = read("moved", "y,x")
    assert found == current
    assert sagepipe.info("g")["missing_values"] == 6
    assert [snapshot["snapshot_id"] for snapshot in result["snapshots"].values()] == [
        iceberg.current_snapshot().snapshot_id
    ]
    shutil.copy(
        newest := max(Path("moved/metadata").glob("*.json")), newest.with_name(newest.name[:6] + "x.metadata.json")
    )
    with pytest.raises(sagepipe.InputError, match="only the table's catalog knows"):
        read("moved")


def test_a_new_column_does_not_get_the_values_of_a_dropped_one_of_its_name(iceberg):
    with iceberg.transaction() as transaction:
        transaction.set_properties({"schema.name-mapping.default": iceberg.schema().name_mapping.model_dump_json()})
    iceberg.append(NODES[:2])
    with iceberg.update_schema() as schema:
        schema.delete_column("x")
    with iceberg.update_schema() as schema:
        schema.add_column("x", DoubleType())
    iceberg.append(NODES[2:3])
    np.testing.assert_array_equal([x for _, x, _ in read("lake/t")[0]], [np.nan, np.nan, 1])


def test_a_commit_that_the_catalog_did_not_accept_is_not_read(iceberg):
    iceberg.append(NODES)
    committed = iceberg.metadata_location
    iceberg.overwrite(NODES[:1])
    catalog = sqlite3.connect("catalog.db", isolation_level=None)
    catalog.execute("UPDATE iceberg_tables SET metadata_location = ?", [committed])
    catalog.close()
    assert read("lake/t")[0] == rows(NODES)


def test_a_date_that_only_an_iceberg_partition_has_is_a_date(iceberg):
    with iceberg.update_schema() as schema:
        schema.add_column("day", DateType())
    with iceberg.update_spec() as spec:
        spec.add_identity("day")
    pq.write_table(NODES, "hive.parquet")
    path = Path("hive.parquet").absolute()
    sizes = {"record_count": 8, "file_size_in_bytes": path.stat().st_size, "partition": Record(20454)}
    file = DataFile.from_args(
        content=DataFileContent.DATA, file_path=str(path), file_format=FileFormat.PARQUET, **sizes
    )
    file.spec_id = iceberg.spec().spec_id
    with iceberg.transaction() as transaction:
        transaction.set_properties({"schema.name-mapping.default": iceberg.schema().name_mapping.model_dump_json()})
        with transaction.update_snapshot().fast_append() as append:
            append.append_data_file(file)
    partitioned("lake/t", feature_columns="day")
    times = Graph.open(Folder("g")).nodes.read_timestamps(range(1))
    assert set(times[:, 0]) == {datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC).timestamp()}


def test_the_partitions_of_delta_keep_their_types():
    moment = datetime.datetime(2026, 1, 1, 9, 30, tzinfo=datetime.UTC)
    table = pa.table({"id": [1, 2], "label": ["01", "1"], "zip": ["02134", "NA"], "at": [moment] * 2})
    deltalake.write_deltalake("t", table, partition_by=["label", "zip", "at"])
    content = partitioned("t", feature_columns="at", categorical_columns="zip")
    assert content["label"] == ["01", "1"]
    assert content["zip"] == ["02134", "NA"]
    graph = Graph.open(Folder("g"))
    assert graph.manifest.timeline.kind == "zoned"
    assert set(graph.nodes.read_timestamps(range(1))[:, 0]) == {moment.timestamp()}


def test_an_iceberg_folder_that_also_has_a_dropped_table_is_refused(iceberg):
    iceberg.catalog.drop_table(iceberg.name())
    iceberg.catalog.create_table(iceberg.name(), NODES.schema, location=iceberg.location())
    with pytest.raises(sagepipe.InputError, match="only the table's catalog knows"):
        read("lake/t")


@pytest.mark.parametrize("content", [DataFileContent.POSITION_DELETES, DataFileContent.EQUALITY_DELETES])
def test_delete_files_of_iceberg(iceberg, monkeypatch, content):
    """pyiceberg reads them, and has to be talked into writing one."""
    iceberg.append(NODES)
    (task,), path = iceberg.scan().plan_files(), f"{iceberg.location()}/data/deletes.parquet"
    pq.write_table(pa.table({"file_path": [task.file.file_path] * 2, "pos": [1, 6]}), path.removeprefix("file://"))
    sizes = {"record_count": 2, "file_size_in_bytes": 1, "partition": Record()}
    deletes = DataFile.from_args(content=content, file_path=path, file_format=FileFormat.PARQUET, **sizes)
    deletes.spec_id = 0
    monkeypatch.setattr(ManifestWriterV2, "content", lambda _: ManifestContent.DELETES)
    with iceberg.transaction() as transaction, transaction.update_snapshot().fast_append() as append:
        append.append_data_file(deletes)
    if content == DataFileContent.EQUALITY_DELETES:
        with pytest.raises(sagepipe.InputError, match=r"equality deletes.*Compact it"):
            read("lake/t")
    else:
        assert read("lake/t")[0] == rows(iceberg.scan().to_arrow()) == rows(NODES.take([0, 2, 3, 4, 5, 7]))


@pytest.mark.parametrize(
    ("marker", "url", "message"),
    [
        ("_delta_log/0.json", "lake/t/data/day", "Delta"),
        ("_delta_log/0.json", "lake/*/data/day/*.parquet", "Delta"),
        ("_delta_log/0.json", "lake/**/*.parquet", "Delta"),
        ("_delta_log/0.json", "lake", "Delta"),
        ("metadata/v1.metadata.json", "lake/*", "Iceberg"),
        ("metadata/v1.metadata.json", "lake/t/data/*/*.parquet", "Iceberg"),
        (".hoodie/hoodie.properties", "lake/t/data/day", "Hudi"),
        ("data/day/.hoodie_partition_metadata", "lake/t/data/day", "Hudi"),
        ("data/delta_0000001_0000001/b", "lake/t", "Hive ACID"),
        ("_temporary/0/attempt", "lake/t", "still being written"),
        ("data/day/_started_7", "lake/t", "Databricks has not committed"),
        ("data/day/_committed_7", "lake/t", "Databricks replaced"),
    ],
)
def test_folders_with_stale_or_unfinished_files_are_refused_by_name(marker, url, message):
    for path in (Path("lake/t", marker), Path("lake/t/data/day/a.parquet")):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"added": [], "removed": ["a.parquet"]}')
    with pytest.raises(sagepipe.InputError, match=message):
        read(url)


@pytest.mark.parametrize("url", ["t", "t/*", "t/*/*.csv", "t/**/*.csv", "t/**"])
def test_no_folder_or_link_is_passed_over(url, monkeypatch):
    for name in ("t/a/1.csv", "t/b/2.csv", "elsewhere/3.csv", "t/b/_started_1", "t/b/_committed_1"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("src,dst\n1,2\n")
    Path("t/c").symlink_to("../elsewhere")
    assert [file.url[-7:] for file in list_files(url)] == ["a/1.csv", "b/2.csv", "c/3.csv"]
    with monkeypatch.context() as patch, pytest.raises(sagepipe.InputError, match=r"Access was refused at .*t/b"):
        scandir = os.scandir  # root may read anything, so the refusal is played

        def refusing(path):
            if str(path).endswith("t/b"):
                raise PermissionError(13, "Permission denied", path)
            return scandir(path)

        patch.setattr(os, "scandir", refusing)
        sagepipe.partition(edges=url, out="g")
    shutil.rmtree("elsewhere")
    with pytest.raises(sagepipe.InputError, match="t/c is a broken link"):
        list_files(url)


@pytest.mark.parametrize(
    "url", ["hdfs://host:8020/x/t", "abfss://c@account.dfs.core.windows.net/x/t", "s3a://bucket/x/t", "gs://x/t"]
)
def test_a_url_keeps_its_host(url):
    path = fsspec.get_filesystem_class(url.partition(":")[0])._strip_protocol(url)
    assert RetryingFileSystem(None, url, path).unstrip_protocol(f"{path[:-1]}u/a.parquet") == f"{url[:-1]}u/a.parquet"
