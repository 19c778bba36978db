"""Manifests and stored names, against the folders that released versions wrote."""

import json
import shutil
from pathlib import Path

import pytest

from partitioning.formats import layout
from partitioning.formats.manifest import EmbeddingsManifest, GraphManifest, Manifest, ModelManifest, NightManifest
from partitioning.io import DamagedError, Folder, InputError

RELEASED = Path(__file__).parents[2] / "released"
FINISHED = sorted(path.parent for path in RELEASED.rglob("_manifest.json"))


def name_of(path):
    return str(path.relative_to(RELEASED))


@pytest.mark.parametrize("path", FINISHED, ids=name_of)
def test_a_manifest_is_read_back_as_it_was_written(path, tmp_path):
    manifest = Manifest.read(Folder(path))
    assert isinstance(manifest, NightManifest) == path.name.startswith("date=")
    manifest.write(Folder(tmp_path))
    assert Manifest.read(Folder(tmp_path)) == manifest


@pytest.mark.parametrize("path", [path for path in FINISHED if (path / "edges").exists()], ids=name_of)
def test_the_layout_names_the_folders_of_a_graph(path):
    manifest = GraphManifest.read(Folder(path))
    tables = [
        *map(manifest.layout.node_table, manifest.node_types),
        *map(manifest.layout.edge_table, manifest.edge_types),
    ]
    for name, nodes in manifest.node_types.items():
        if nodes.versioned:
            tables.append(layout.version_table(manifest.layout.node_table(name)))
    for name, relation in manifest.relations.items():
        if relation.tables.edge_label_column:
            tables.append(layout.edge_label_table(name))
    assert {path / layout.shard_file(table, 0) for table in tables} == set(path.rglob("shard-00000.parquet"))


@pytest.mark.parametrize("path", [path for path in FINISHED if path.name.startswith("date=")], ids=name_of)
def test_the_layout_names_the_files_of_embeddings(path):
    manifest = EmbeddingsManifest.read(Folder(path))
    expected = {path / manifest.layout.embeddings_file(name, 0) for name in manifest.types or ["node"]}
    assert expected == {*path.glob("part-00000.parquet"), *path.glob("type=*/part-00000.parquet")}


@pytest.fixture
def graph(tmp_path):
    return shutil.copytree(RELEASED / "version-3" / "graph", tmp_path / "graph")


def test_an_edited_manifest_is_refused(graph):
    stored = json.loads((graph / "_manifest.json").read_text())
    (graph / "_manifest.json").write_text(json.dumps(stored | {"nodes": stored["nodes"] + 1}))
    with pytest.raises(DamagedError, match=r"was edited\. Restore it") as refusal:
        Manifest.read(Folder(graph))
    assert "Restore" not in refusal.value.problem


def test_a_folder_of_another_kind_is_refused(graph):
    with pytest.raises(InputError, match="holds graph files, where the model folder is needed"):
        ModelManifest.read(Folder(graph))
    with pytest.raises(InputError, match=r"holds no finished model.*`sagepipe train`"):
        ModelManifest.read(Folder(graph.parent))


def test_missing_and_stray_files_are_counted_and_the_advice_stays_apart(graph):
    (graph / "nodes" / "shard-00000.parquet").unlink()
    (graph / "part-00007.parquet").touch()
    with pytest.raises(DamagedError, match=r"is missing\. Restore it.* 2 files are at fault") as refusal:
        Manifest.read(Folder(graph)).inventory(Folder(graph)).check(digests=False)
    assert refusal.value.problem.endswith("shard-00000.parquet is missing.")
