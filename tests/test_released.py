"""What earlier releases stored still opens. A new format version adds a folder to `released/`, and changes none.

Each was made from `communities(40, 120, features=3)`, and holds a graph, a model, that model's run cut off after the
first of its two epochs, and a root with one night. From version 3, `typed` has the same for `Shop()` and a link model,
`timed` for `Bank()` and its targets, and `strong` a model of two classes with --preset strong and --label-inputs.
In version 4, `timed` has versions of its accounts. In version 3, `regression` is a model of numbers,
with its predictions and a cut-off run. In version 4, `forecast` is a question with history and text, `pairs`
has labels on edges, and `ranked` a pair head with its recommendations.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import sagepipe
from tests.graphs import communities, read_embeddings, write_tables
from tests.pipeline.helpers import weights
from tests.timed import Bank, assert_same_rows, embedded, rows_in
from tests.typed import Shop, embed_types, vectors_by_type

SETTINGS = {"dim": 4, "epochs": 2, "sampler": "keyed", "no_report": True}


@pytest.fixture(params=sorted(Path(__file__).parent.glob("released/*")), ids=lambda folder: folder.name)
def old(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "old")


def test_a_graph_and_a_model_give_the_embeddings_that_they_gave(old, tmp_path):
    sagepipe.embed(graph=old / "graph", model=old / "model", out=tmp_path / "out")
    (ids, vectors), (old_ids, old_vectors) = map(read_embeddings, [tmp_path / "out", old / "root" / "date=2026-01-01"])
    assert ids == old_ids
    np.testing.assert_allclose(vectors, old_vectors, atol=1e-5)


def test_a_checkpoint_resumes(old, capfd):
    sagepipe.train(graph=old / "graph", out=old / "cut-off", **SETTINGS)
    assert "Resuming at epoch 2" in capfd.readouterr().err
    torch.testing.assert_close(weights(old / "cut-off"), weights(old / "model"), rtol=0, atol=1e-4)


def test_a_root_takes_another_night(old, tmp_path):
    tables = write_tables(tmp_path, *communities(40, 120, features=3))
    night = sagepipe.nightly(**tables, model=old / "model", root=old / "root", date="2026-01-02")
    assert (night["follows"], night["changes"]) == ("2026-01-01", {"new": 0, "moved": 0, "gone": 0})


@pytest.mark.parametrize(
    ("folder", "file"),
    [
        ("graph", "edges/shard-00000.parquet"),
        ("model", "model.safetensors"),
        ("root", "date=2026-01-01/part-00000.parquet"),
    ],
)
def test_verify_passes_it_and_finds_a_cut_off_file(old, folder, file):
    sagepipe.info(old / folder, verify=True)
    (old / folder / file).write_bytes((old / folder / file).read_bytes()[:-9])
    with pytest.raises(sagepipe.InputError, match=file):
        sagepipe.info(old / folder, verify=True)


def test_a_model_made_with_a_dgl_layer_gives_the_embeddings_that_it_gave(tmp_path):
    old = Path(__file__).parent / "released" / "version-2"
    sagepipe.embed(graph=old / "graph", model=old / "layer-model", out=tmp_path, layer="dgl.nn:GATConv")
    np.testing.assert_allclose(read_embeddings(tmp_path)[1], read_embeddings(old / "layer-embeddings")[1], atol=1e-5)


@pytest.mark.parametrize(
    "folder", sorted(Path(__file__).parent.glob("released/*/typed")), ids=lambda each: each.parent.name
)
def test_a_typed_graph_model_checkpoint_and_root(folder, tmp_path, capfd):
    old = shutil.copytree(folder, tmp_path / "old")
    published, settings = old / "root" / "date=2026-01-01", SETTINGS | {"objective": "link"}
    sagepipe.train(graph=old / "graph", out=old / "cut-off", **settings)
    assert "Resuming at epoch 2" in capfd.readouterr().err
    for model in ("model", "cut-off"):
        for name, rows in embed_types(old / "graph", old / model, tmp_path / model).items():
            np.testing.assert_allclose(
                rows, vectors_by_type(published)[name], atol=1e-3 if model == "cut-off" else 1e-5
            )
    night = sagepipe.nightly(
        schema=Shop().write(tmp_path / "tables"), model=old / "model", root=old / "root", date="2026-01-02"
    )
    assert (night["follows"], night["changes"]) == ("2026-01-01", {"new": 0, "moved": 0, "gone": 0})
    assert sagepipe.info(old / "top", verify=True)["rows"] == 400


@pytest.mark.parametrize("version", ["version-3", "version-4"])
def test_a_timed_graph_and_model_give_the_rows_that_they_gave(tmp_path, version):
    old = Path(__file__).parent / "released" / version / "timed"
    rows = embedded(old / "graph", old / "model", tmp_path, targets=Bank().targets[:20])
    assert_same_rows(rows, rows_in(old / "rows" / "type=account"))


def test_a_strong_model_keeps_its_threshold_and_its_root_takes_another_night(tmp_path):
    old = shutil.copytree(Path(__file__).parent / "released" / "version-3" / "strong", tmp_path / "old")
    nodes, edges = communities(40, 120, features=3)
    tables = write_tables(tmp_path, nodes | {"label": nodes["label"] == 0}, edges)
    night = sagepipe.nightly(**tables, model=old / "model", root=old / "root", date="2026-01-02", predictions=True)
    assert night["checks"]["edge_turnover"]["value"] == night["checks"]["flagged_change"]["value"] == 0
    assert_same_rows(*(rows_in(old / "root" / f"date=2026-01-0{day}") for day in (1, 2)))
    assert sagepipe.info(old / "model", verify=True)["threshold"] == 0.25


def test_a_regression_without_a_link_function_predicts_what_it_did_and_resumes(tmp_path, capfd):
    old = shutil.copytree(Path(__file__).parent / "released" / "version-3" / "regression", tmp_path / "old")
    sagepipe.train(graph=old / "graph", out=old / "cut-off", **SETTINGS)
    assert "Resuming at epoch 2" in capfd.readouterr().err
    expected = rows_in(old / "rows")["prediction"]
    for model, tolerance in {"model": 1e-4, "cut-off": 0.1}.items():  # the second epoch has today's loss
        rows = embedded(old / "graph", old / model, tmp_path / model, predictions=True)
        np.testing.assert_allclose(rows["prediction"], expected, atol=tolerance)


@pytest.mark.parametrize("name", ["forecast", "pairs"])
def test_a_model_with_history_gives_the_predictions_that_it_gave(tmp_path, name):
    old = Path(__file__).parent / "released" / "version-4" / name
    sagepipe.embed(graph=old / "graph", model=old / "model", targets=old / "asked.parquet", out=tmp_path)
    found, expected = (pd.read_parquet(folder) for folder in (tmp_path, old / "rows"))
    assert len(expected) == len(pd.read_parquet(old / "asked.parquet"))
    np.testing.assert_allclose(np.stack(found["embedding"]), np.stack(expected["embedding"]), atol=1e-5)
    np.testing.assert_allclose(found["prediction"], expected["prediction"], rtol=1e-4)


def test_a_pair_head_gives_the_lists_that_it_gave(tmp_path):
    old = Path(__file__).parent / "released" / "version-4" / "ranked"
    inputs = {name: old / name for name in ("graph", "embeddings", "model")}
    assert sagepipe.recommend(**inputs, out=tmp_path, k=3)["ranked_by"] == "pair head"
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path), pd.read_parquet(old / "recommendations"), atol=1e-5)
