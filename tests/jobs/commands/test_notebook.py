"""The product from Python: data frames in, a loaded model, tracking, and comparing models."""

import os
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sagepipe
from jobs.cli.reference import GENERATED
from pipeline.config.recipes import RESIDUAL
from tests.graphs import ROOT, communities, read_embeddings, stored, write_tables
from tests.pipeline.helpers import QUICK, train
from tests.timed import SMALL, Bank, assert_same_rows, day, embedded

FRAMES = {
    "pandas": lambda table: table.to_pandas().set_index(table.column_names[0]),
    "polars": pl.from_arrow,
    "lazy polars": lambda table: pl.from_arrow(table).lazy(),
    "arrow": lambda table: table,
    "duckdb": lambda table: duckdb.connect().from_arrow(table),
}


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    """Tables with text ids, and what `run` makes of them."""
    folder, (nodes, edges) = tmp_path_factory.mktemp("lake"), communities(200, 300)
    nodes["id"], edges = (
        np.char.add("n", nodes["id"].astype(str)),
        {end: np.char.add("n", ids.astype(str)) for end, ids in edges.items()},
    )
    tables = write_tables(folder, nodes, edges)
    sagepipe.run(**tables, out=folder / "out", predictions=True, **RESIDUAL | QUICK)
    return {name: pq.read_table(url) for name, url in tables.items()}, folder / "out"


@pytest.mark.parametrize("kind", FRAMES)
def test_frames_give_what_files_give(lake, tmp_path, said, kind):
    tables, out = lake
    frames = {name: FRAMES[kind](table) for name, table in tables.items()}
    for _ in range(2):
        sagepipe.partition(**frames, out=tmp_path)
    assert stored(tmp_path) == stored(out / "graph") and "already finished" in said.text
    with pytest.raises(sagepipe.InputError, match="another edge table"):
        sagepipe.partition(nodes=frames["nodes"], edges=FRAMES[kind](tables["edges"][1:]), out=tmp_path)
    rows, expected = sagepipe.load_model(out / "model").embed(**frames), pq.read_table(out / "embeddings").sort_by("id")
    assert rows["id"].to_pylist() == tables["nodes"]["id"].to_pylist()
    assert rows.sort_by("id")["prediction"] == expected["prediction"]
    np.testing.assert_allclose(
        rows.sort_by("id")["embedding"].to_pylist(), expected["embedding"].to_pylist(), atol=1e-5
    )


def test_a_loaded_model_embeds_new_nodes_and_says_what_it_lacks(lake):
    tables, out = lake
    model, nodes = sagepipe.load_model(out / "model"), tables["nodes"].select(["id", "features"]).to_pandas()
    ids, vectors = read_embeddings(out / "embeddings")
    lonely = min(set(ids) - {*tables["edges"]["src"].to_pylist(), *tables["edges"]["dst"].to_pylist()})
    new = nodes[nodes["id"] == lonely].assign(id="new")
    no_edges = pd.DataFrame()
    np.testing.assert_allclose(
        model.embed(new, no_edges)["embedding"][0].as_py(), vectors[ids.index(lonely)], atol=1e-5
    )
    for frames, message in [
        ((new, pd.DataFrame({"src": ["new"], "dst": ["old"]})), "name a node that is not in nodes.*'old'"),
        ((new,), "needs `edges`"),
        ((new[["id"]], no_edges), "features"),
        ((new.assign(features=[[1.0]]), no_edges), "1 features"),
        ((), "Give `nodes`"),
    ]:
        with pytest.raises(sagepipe.InputError, match=message):
            model.embed(*frames)


def test_a_loaded_model_takes_types_and_times(tmp_path):
    bank = Bank()
    graph, _ = bank.partition(tmp_path)
    sagepipe.train(graph=graph, targets=bank.targets, out=(model := tmp_path / "model"), id_embeddings="on", **SMALL)
    edges = {name: bank.tables[name] for name in bank.schema["edges"]}
    rows = sagepipe.load_model(model).embed({"account": bank.tables["account"]}, edges, at=day(60))
    assert_same_rows(rows.to_pandas(), embedded(graph, model, tmp_path / "out", at=day(60), predictions=True))


@pytest.mark.parametrize("kind", [np.array, pd.Series, pl.Series, pa.array, set, lambda ids: pd.DataFrame({"id": ids})])
def test_only_takes_any_collection_of_ids(lake, tmp_path, kind):
    sagepipe.embed(graph=lake[1] / "graph", model=lake[1] / "model", out=tmp_path, only=kind(["n3", "n14"]))
    assert read_embeddings(tmp_path)[0] == ["n14", "n3"]


def test_info_compares_models(lake, tmp_path, command):
    result = train(lake[1] / "graph", tmp_path / "other", dim=8)
    compared = sagepipe.info(lake[1], tmp_path / "other")["models"]
    assert compared[1]["test"] == result["test"] and [each["settings"]["dim"] for each in compared] == [16, 8]
    assert "seed" not in compared[0]["settings"]
    lines = [line.split() for line in command("info", lake[1], tmp_path / "other").stdout.splitlines()]
    assert ["--architecture", "residual", "paper"] in lines


def test_mlflow_gets_the_run(lake, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    result = train(lake[1] / "graph", "model", track="mlflow", quiet=True)
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    import mlflow

    client = mlflow.MlflowClient((tmp_path / "mlruns").as_uri())
    (run,) = client.search_runs(["0"])
    assert [each.value for each in client.get_metric_history(run.info.run_id, "loss")] == result["losses"]
    assert (run.info.status, run.data.params["dim"]) == ("FINISHED", "16")
    assert run.data.metrics["test_micro_f1"] == result["test"]["micro_f1"] and "MLFLOW_TRACKING_URI" not in os.environ


def test_tensorboard_gets_the_run(lake, tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    result = train(lake[1] / "graph", tmp_path / "model", track="tensorboard", track_dir=tmp_path / "runs")
    data, losses = next(tmp_path.glob("runs/model-*/events.*")).read_bytes(), []
    while data:  # a record is its length, a checksum, the event, and a checksum
        size = int.from_bytes(data[:8], "little")
        losses += [
            each.simple_value for each in Event.FromString(data[12 : 12 + size]).summary.value if each.tag == "loss"
        ]
        data = data[16 + size :]
    assert losses == pytest.approx(result["losses"])


@pytest.mark.parametrize("path", GENERATED)
def test_what_is_generated_is_current(path):
    assert Path(ROOT, path).read_text() == GENERATED[path](), "Run `python -m jobs.cli.reference`."


def test_printed_tables_fit_80_columns(lake, command):
    tables, out = lake
    scores = command("evaluate", "--graph", out / "graph", "--embeddings", out / "embeddings").stdout
    assert "raw_features" in scores
    reasons = command("explain", "--graph", out / "graph", "--model", out / "model", tables["edges"]["src"][0]).stdout
    assert "By neighbour" in reasons
    assert max(map(len, (scores + reasons).splitlines())) <= 80
