"""Joined tables, categories, awkward labels and splits, the profile, and what breaks on disk."""

import json
import re
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sagepipe
from partitioning.formats.id_hashes import hash_ids
from tests.graphs import communities, read_embeddings, stored, write_tables
from tests.pipeline.helpers import QUICK, manifest

pytestmark = pytest.mark.slow


def test_node_tables_are_joined_on_the_id(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pq.write_table(pa.table({"id": pa.array([1, 2, 3], pa.int16()), "a": [1.0, 2, 3], "c": [7, 8, 9]}), "one.parquet")
    Path("two.csv").write_text("ID,label,b,split\n4,x,40,train\n2,y,20,test\n")
    Path("edges.csv").write_text("1,4")
    flags = ["partition", "--nodes", "one.parquet", "--nodes", "two.csv", "--edges", "edges.csv", "--out", "g"]
    said = command(*flags, "--feature-columns", "a,b,c").stderr
    assert all(
        words in said
        for words in ["one.parquet lacks 1 of the ids", "two.csv lacks 2 of the ids", "4 feature values are missing"]
    )
    graph, nan = stored("g"), np.nan
    np.testing.assert_array_equal(graph["features"], [[1, nan, 7], [2, 20, 8], [3, nan, 9], [nan, 40, nan]])
    assert (graph["label"], graph["split"]) == ([None, "y", None, "x"], [3, 2, 3, 0])
    shutil.copy("two.csv", "three.csv")
    assert "Column 'label' is in both" in command(*flags, "--nodes", "three.csv", "--overwrite").stderr


def test_a_category_is_learnt_and_an_unseen_value_counts_as_missing(tmp_path):
    nodes, edges = communities(edges=0)
    city = np.array(["Oslo", "Lima", "Köln"], object)[nodes["label"]]
    nodes |= {"city": city, "zip": nodes["id"] % 2}
    flags = {"feature_columns": "city", "categorical_columns": "zip"}
    result = sagepipe.run(
        **write_tables(tmp_path, nodes, edges),
        out=tmp_path / "out",
        **flags,
        dim=16,
        epochs=30,
        parts=2,
        no_report=True,
    )
    assert result["train"]["test"]["micro_f1"] == 1
    assert manifest(tmp_path / "out/model")["encoding"]["vocabularies"] == {
        "city": ["Köln", "Lima", "Oslo"],
        "zip": ["0", "1"],
    }
    city[[0, 2]] = "Aden", None
    tomorrow = write_tables(tmp_path, dict(reversed(nodes.items())), edges)
    night = sagepipe.nightly(**tomorrow, model=tmp_path / "out/model", root=tmp_path / "root")
    (_, before), (_, after) = read_embeddings(tmp_path / "out/embeddings"), read_embeddings(night["path"])
    np.testing.assert_array_equal(after[3:], before[3:])
    np.testing.assert_allclose(after[0], after[2], atol=1e-6)
    shouting = write_tables(tmp_path, nodes | {"city": [str(name).upper() for name in city]}, edges)
    with pytest.raises(sagepipe.HeldBackError, match="feature city differs"):
        sagepipe.nightly(**shouting, model=tmp_path / "out/model", root=tmp_path / "root", overwrite=True)


def test_missing_values_take_the_training_mean_and_log_is_signed(tmp_path):
    nodes, edges = communities()
    x = nodes["features"] = nodes["features"] ** 9
    logged, vectors = np.sign(x) * np.log1p(np.abs(x)), []
    x[::7, 0], logged[::7, 0] = np.nan, np.nan
    for name, features, transform in [("a", x, "log"), ("b", logged, "none")]:
        tables = write_tables(tmp_path / name, nodes | {"features": features}, edges)
        sagepipe.run(**tables, out=tmp_path / name / "out", feature_transform=transform, **QUICK)
        vectors.append(read_embeddings(tmp_path / name / "out/embeddings")[1])
    np.testing.assert_allclose(*vectors, atol=1e-3)
    logged[::7, 0] = np.nanmean(logged[:, 0])
    sagepipe.partition(**write_tables(tmp_path, nodes | {"features": logged}, edges), out=tmp_path / "filled")
    sagepipe.embed(graph=tmp_path / "filled", model=tmp_path / "b/out/model", out=tmp_path / "out")
    np.testing.assert_allclose(read_embeddings(tmp_path / "out")[1], vectors[1], atol=1e-5)


def test_the_profile(command, tmp_path):
    nodes, edges = communities()
    nodes |= {"spend": np.random.default_rng(0).lognormal(3, 2, 600), "age": nodes["id"] % 70}
    tables = write_tables(tmp_path, nodes, edges)
    flags = "--nodes", tables["nodes"], "--edges", tables["edges"], "--feature-columns", "features,spend"
    said = command("partition", *flags, "--out", tmp_path / "g").stderr
    expected = [
        "not used as features: age.",
        "Degrees: mean 9.",
        "0 isolated",
        "33.3%",
        "Heavy tails in spend: ",
        "self-loops",
    ]
    assert [words for words in expected if words not in said] == []


def test_a_class_of_test_nodes_only_and_no_validation_nodes(tmp_path):
    nodes, edges = communities()
    nodes["split"][nodes["split"] == "val"] = "train"
    nodes["label"] = np.where(nodes["split"] == "test", 9, nodes["label"])
    result = sagepipe.run(**write_tables(tmp_path, nodes, edges), out=tmp_path / "out", dim=16, parts=2)["train"]
    assert result["test"]["loss"] is None
    assert (result["val"], result["test"]["micro_f1"], result["best_epoch"]) == (None, 0, len(result["losses"]))


def test_one_long_id_costs_only_its_own_length():
    peaks, ids = [], [f"n{number}" for number in range(100_000)]
    for last in ("x", "x" * 3000):
        tracemalloc.start()
        hash_ids(pa.array([*ids, last]))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.01 * peaks[0]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ({"id": [1, 2], "features": np.zeros((2, 100_001), np.int8)}, "limit is 100,000"),
        ({"id": ["a", "b" * 65_537]}, "limit of 65,536 bytes"),
        ({"id": np.arange(20_001), "label": np.arange(20_001)}, "more than 20,000 distinct"),
    ],
)
def test_limits(tmp_path, nodes, message):
    tables = write_tables(tmp_path, nodes, {"src": nodes["id"][:1], "dst": nodes["id"][:1]})
    with pytest.raises(sagepipe.InputError, match=message):
        sagepipe.run(**tables, out=tmp_path / "out", **QUICK)


@pytest.mark.parametrize(
    ("options", "words", "status", "message"),
    [
        ("size=48k", "partition --out disk/g", 1, "is full at .*mounted at .*/disk[.]"),
        ("size=8k", "run --out g --cache-dir disk/cache", 1, "mounted at .*/disk[.]"),
        ("ro", "partition --out disk/g", 2, "Read-only"),
    ],
)
def test_a_full_disk_and_a_read_only_one(tables, options, words, status, message):
    if not shutil.which("unshare") or subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("a mount of its own needs root and util-linux")
    Path("disk").mkdir()
    mounted = "unshare", "--mount", "sh", "-c", f'mount -t tmpfs -o {options} none disk && exec "$@"', "sh"
    job = sys.executable, "-m", "sagepipe", *words.split(), *tables
    result = subprocess.run([*mounted, *job], capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    assert re.search(message, result.stderr)
    assert "Traceback" not in result.stderr


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    sagepipe.run(**write_tables(folder, *communities()), out=folder / "out", parts=2, **QUICK)
    return folder / "out"


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)


def make_newer(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("graph/nodes/shard-00001.parquet", flip_a_byte, "shard-00001.parquet is "),
        ("graph/edges/shard-00001.parquet", Path.unlink, "shard-00001.parquet is missing"),
        ("model/model.safetensors", flip_a_byte, "model.safetensors is damaged"),
        ("model/_manifest.json", flip_a_byte, "damaged"),
        ("graph/_manifest.json", make_newer, "Upgrade sagepipe"),
        ("model/_manifest.json", make_newer, "Upgrade sagepipe"),
    ],
)
def test_damaged_and_newer_results(command, finished, tmp_path, monkeypatch, name, damage, message):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(finished, "out")
    damage(Path("out", name))
    result = command("embed", "--graph", "out/graph", "--model", "out/model", "--out", "e", "--cache-dir", "cold")
    assert result.returncode == 2, result.stderr
    assert message in result.stderr
