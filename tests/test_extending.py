"""A layer, a task and a store each take one new file and one line of a table, as docs/architecture.md says."""

import json
import shutil

import numpy as np
import pytest

import sagepipe
from tests.graphs import ROOT, cli, communities, read_embeddings, write_tables

ADDITIONS = {
    "layer": ("nn", "AGGREGATORS", '"contrast": "pipeline.nn.layer_added:ContrastLayer"'),
    "task": ("tasks", "TASKS", '"regression": "pipeline.tasks.task_added:NumberRegression"'),
    "store": ("stores", "STORES", '"interleaved": "pipeline.stores.store_added:InterleavedStore"'),
}


@pytest.fixture
def extended(tmp_path):
    """A copy of the source with the three additions. `python -m sagepipe` runs it from that folder."""
    for package in ("jobs", "pipeline", "partitioning"):
        shutil.copytree(ROOT / package, tmp_path / package)
    shutil.copy(ROOT / "sagepipe.py", tmp_path)
    settings = tmp_path / "pipeline" / "config" / "registry.py"
    for name, (package, table, line) in ADDITIONS.items():
        shutil.copy(ROOT / "tests" / "extensions" / f"{name}.py", tmp_path / "pipeline" / package / f"{name}_added.py")
        settings.write_text(settings.read_text().replace(f"{table} = {{\n", f"{table} = {{\n    {line},\n"))
    return tmp_path


def test_a_new_layer_task_and_store_train_save_load_and_embed(extended):
    tables = write_tables(extended / "tables", *communities())
    flags = "--aggregator contrast --objective regression --store interleaved --dim 16 --epochs 8 --batch-size 64"
    line = "run", "--nodes", tables["nodes"], "--edges", tables["edges"], "--out", "out", "--device", "cpu", "--json"
    result = cli(*line, *flags.split(), cwd=extended)
    assert result.returncode == 0, result.stderr
    trained = json.loads(result.stdout)["train"]
    assert trained["store"] == "interleaved"
    assert trained["test"]["r2"] > 0.3  # any constant scores 0 or less
    assert b"layers.1.fc_gap.weight" in (extended / "out" / "model" / "model.safetensors").read_bytes()
    np.testing.assert_allclose(
        np.linalg.norm(read_embeddings(extended / "out" / "embeddings")[1], axis=1), 1, rtol=1e-5
    )


def test_a_new_task_gets_the_inductive_view_and_refuses_another_metric(extended):
    nodes, edges = communities()
    for name in ("true", "changed"):
        sagepipe.partition(**write_tables(extended / name, nodes, edges), out=extended / name / "graph")
        nodes["features"][nodes["split"] != "train"] = 9
    line = (
        "train",
        "--objective",
        "regression",
        "--device",
        "cpu",
        "--epochs",
        1,
        "--no-report",
        "--json",
        "--inductive",
    )
    runs = [
        cli(*line, "--graph", f"{name}/graph", "--out", f"{name}/model", cwd=extended) for name in ("true", "changed")
    ]
    assert json.loads(runs[0].stdout)["losses"] == json.loads(runs[1].stdout)["losses"]
    refused = cli(*line, "--graph", "true/graph", "--out", "other", "--metric", "mrr", cwd=extended)
    assert (refused.returncode, "is scored by r2" in refused.stderr) == (2, True)
