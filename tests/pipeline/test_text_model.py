"""--text-model, with a small real model from Hugging Face's hub."""

import shutil

import numpy as np
import pandas as pd
import pytest

import sagepipe
from partitioning.construct import texts
from partitioning.formats.graph import FEATURES, Graph
from partitioning.formats.manifest import ModelManifest
from partitioning.io import Folder
from pipeline.encoders import text_model
from tests.pipeline.test_text_columns import QUICK, embeddings_of, written
from tests.worker_group import on_worker_group

NAME = "sentence-transformers/all-MiniLM-L6-v2"
ANIMALS = ["dog", "cat", "horse", "rabbit", "tiger", "sheep", "goat", "wolf", "bear", "zebra", "lion", "cow"]
CITIES = ["Paris", "Tokyo", "Berlin", "Madrid", "Rome", "Cairo", "Oslo", "Lima", "Vienna", "Delhi", "Seoul", "Prague"]


def things():
    """No word is in two titles, so TF-IDF could learn nothing. The last title is missing."""
    titles = [*ANIMALS, *CITIES, None]
    nodes = pd.DataFrame({"id": np.arange(25), "title": titles, "size": 1.0, "label": [0] * 12 + [1] * 13})
    nodes["split"] = [*np.resize(["train", "train", "val", "test"], 24), None]
    edges = pd.DataFrame({"src": [0, 1, 12], "dst": [1, 2, 13], "note": ["barks at", "barks at", "is far from"]})
    return nodes, edges


@pytest.fixture(scope="module")
def downloaded():
    try:
        name, revision = text_model.find_text_model(NAME)
    except sagepipe.InputError as error:
        pytest.skip(f"{NAME} cannot be fetched: {error}")
    return text_model._files_of(name, revision)


@pytest.fixture(scope="module")
def trained(downloaded, tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoded")
    settings = {"text_columns": "title,note", "feature_columns": "size", "text_model": NAME, "epochs": 20}
    result = sagepipe.run(**written(folder, *things()), **settings, out=folder / "out", **QUICK)
    return folder / "out", result


@pytest.fixture
def encoded(monkeypatch):
    """The texts that the model has been given."""
    given = []
    encode = text_model._encode

    def recording(loaded, texts, device):
        given.extend(text for text in texts if text != "width")
        return encode(loaded, texts, device)

    monkeypatch.setattr(text_model, "_encode", recording)
    return given


def titles_vectors(graph):
    nodes = Graph.open(Folder(graph)).nodes
    everyone = np.arange(nodes.num_nodes)
    return nodes.take_features(everyone)[np.argsort(nodes.take(everyone, "id").to_numpy()), -384:]


@pytest.mark.slow
def test_the_graph_has_the_librarys_vectors(trained, downloaded):
    from sentence_transformers import SentenceTransformer

    out, result = trained
    library = SentenceTransformer(downloaded, device="cpu", local_files_only=True)
    found = titles_vectors(out / "graph")
    np.testing.assert_allclose(found[:24], library.encode([*ANIMALS, *CITIES]), atol=1e-3)
    assert np.isnan(found[24]).all()
    graph = Graph.open(Folder(out / "graph"))
    (edges,) = next(iter(graph.edge_sets.values())).read(0)
    expected = library.encode(["barks at", "is far from"])[:, :64]
    distances = np.abs(edges.edata[FEATURES][:, None] - expected).max(2)
    assert sorted(distances.argmin(1)) == [0, 0, 0, 0, 1, 1] and distances.min(1).max() < 1e-3
    recorded = ModelManifest.read(Folder(out / "model")).text_model
    assert (recorded.name, len(recorded.revision)) == (NAME, 40)
    assert result["train"]["test"]["micro_f1"] == 1


@pytest.mark.slow
def test_frames_and_nights_agree_and_a_night_encodes_only_new_texts(trained, tmp_path, encoded):
    out, _ = trained
    nodes, edges = things()
    expected = embeddings_of(pd.read_parquet(out / "embeddings"))
    np.testing.assert_allclose(
        embeddings_of(sagepipe.load_model(out / "model").embed(nodes, edges)), expected, atol=3e-3
    )

    night = {"model": out / "model", "root": tmp_path / "root"}
    sagepipe.nightly(**written(tmp_path, nodes, edges), date="2026-03-01", **night)
    encoded.clear()
    nodes.loc[25] = [25, "Lisbon", 1.0, 1, None]
    sagepipe.nightly(**written(tmp_path, nodes[::-1], edges), date="2026-03-02", keep=1, **night)
    assert encoded == ["Lisbon"]
    found = embeddings_of(pd.read_parquet(tmp_path / "root" / "date=2026-03-02"))
    np.testing.assert_allclose(found[:25], expected, atol=3e-3)
    assert not (tmp_path / "root" / "date=2026-03-01").exists()


@pytest.mark.slow
def test_a_run_resumes_and_two_workers_share_it(trained, tmp_path, encoded, monkeypatch):
    monkeypatch.setattr(texts, "TEXTS_PER_FILE", 10)
    job = written(tmp_path, *things()) | {"text_columns": "title", "text_model": NAME, "parts": 2}
    encode = text_model._encode

    def cut_off(loaded, texts, device):
        if "Prague" in texts:
            raise KeyboardInterrupt
        return encode(loaded, texts, device)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(text_model, "_encode", cut_off)
        sagepipe.partition(**job, out=tmp_path / "one")
    encoded.clear()
    sagepipe.partition(**job, out=tmp_path / "one")
    assert encoded == CITIES[-4:]
    with on_worker_group(2):
        sagepipe.partition(**job, out=tmp_path / "two")
    for graph in ("one", "two"):
        np.testing.assert_allclose(titles_vectors(tmp_path / graph), titles_vectors(trained[0] / "graph"), atol=1e-3)


@pytest.mark.slow
def test_another_text_model_is_refused(trained, downloaded, tmp_path):
    folder = shutil.copytree(downloaded, tmp_path / "copy")
    tables = written(tmp_path, *things())
    settings = {"text_columns": "title,note", "feature_columns": "size", "text_model": folder}
    sagepipe.run(**tables, **settings, epochs=1, out=tmp_path / "out", **QUICK)
    with pytest.raises(sagepipe.InputError, match=f"was trained with --text-model {NAME}@"):
        sagepipe.embed(graph=tmp_path / "out" / "graph", model=trained[0] / "model", out=tmp_path / "embedded")

    modules = folder / "modules.json"
    modules.write_text(modules.read_text().replace("sentence_transformers.models.Pooling", "own_code.Pooling"))
    (folder / "own_code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(sagepipe.InputError, match="have changed"):
        sagepipe.nightly(**tables, model=tmp_path / "out" / "model", root=tmp_path / "root")
    with pytest.raises(sagepipe.InputError, match="no code of its own"):
        sagepipe.partition(**tables, **settings, out=tmp_path / "graph")
    assert not (tmp_path / "ran").exists()


def test_mistakes_are_refused_before_any_download(tmp_path):
    job = written(tmp_path, *things()) | {"out": tmp_path / "graph"}
    with pytest.raises(sagepipe.InputError, match="--text-model needs text"):
        sagepipe.partition(**job, text_model=NAME)
    with pytest.raises(sagepipe.InputError, match="neither a folder nor a name"):
        sagepipe.partition(**job, text_columns="title", text_model=tmp_path / "absent")
    with pytest.raises(sagepipe.InputError, match="no file of safetensors"):
        sagepipe.partition(**job, text_columns="title", text_model=tmp_path)
