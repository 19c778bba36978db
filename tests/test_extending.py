"""A kind of column, a head, a task and a layer each take one new file and one line of the registry.

The additions are in tests/extensions. A store, which matters only to several workers, is added to two of them.
"""

import ast
import json
import os
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

import sagepipe
from partitioning.formats.graph import Graph
from partitioning.formats.types import NODE_TYPE
from partitioning.io import Folder
from pipeline.config.registry import STORES
from pipeline.config.settings import TrainSettings, WorkerSettings
from pipeline.sampling.batches import Batches
from pipeline.sampling.samplers import SamplerChoice
from pipeline.stores import View, Worker, open_store
from pipeline.tasks.examples import labelled_nodes
from pipeline.tasks.supervised import supervised_task
from pipeline.training.optimizer import DataParallelOptimizer, Schedule
from pipeline.training.step import TrainStep
from tests.graphs import ROOT
from tests.pipeline.helpers import Sample, new_model, unscaled
from tests.worker_group import on_worker_group

EXTENSIONS = ROOT / "tests" / "extensions"
PLACES = {"column": "encoders", "head": "heads", "task": "tasks", "layer": "nn"}
TABLES = {"column": "ENCODERS", "head": "HEADS", "task": "TASKS", "layer": "AGGREGATORS"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A copy of the source with the additions. Each one's line of the registry ends its docstring."""
    folder = tmp_path_factory.mktemp("extended")
    for package in ("jobs", "pipeline", "partitioning"):
        shutil.copytree(ROOT / package, folder / package)
    shutil.copy(ROOT / "sagepipe.py", folder)
    registry = folder / "pipeline" / "config" / "registry.py"
    for name, package in PLACES.items():
        source = (EXTENSIONS / f"{name}.py").read_text()
        (folder / "pipeline" / package / f"{name}_added.py").write_text(source)
        line = ast.get_docstring(ast.parse(source)).splitlines()[-1]
        start = f"\n{TABLES[name]} = {{\n"
        registry.write_text(registry.read_text().replace(start, f"{start}    {line}\n"))
    return folder


@pytest.fixture(scope="module")
def found(folder):
    environment = os.environ | {"PYTHONPATH": str(folder)}
    command = [sys.executable, EXTENSIONS / "usage.py"]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def manifest(folder):
    return json.loads((folder / "_manifest.json").read_text())


def test_the_new_columns_of_nodes_and_edges_teach_the_model_and_the_trees(found):
    trained = found["run"]["train"]
    assert trained["test"]["r2"] > 0.9  # the nodes' alone could give 0.78, and the plain amounts nothing
    assert trained["baselines"]["trees"]["r2"] > 0.9


def test_the_new_head_picks_the_epoch_by_its_own_metric(found, folder):
    model = manifest(folder / "out" / "model")
    scores = [epoch["val"]["pinball"] for epoch in model["epochs"]]
    assert model["metric"] == "pinball"
    assert model["best_epoch"] == 1 + np.argmin(scores)


def test_embed_and_nightly_write_the_new_heads_column(found, folder):
    labels = pd.read_parquet(folder / "nodes.parquet").set_index("id")["label"]
    embedded = pd.read_parquet(folder / "out" / "embeddings").set_index("id").sort_index()
    tonight = pd.read_parquet(found["night"]["path"]).set_index("id").sort_index()
    assert 0.75 < (labels < embedded["upper"]).mean() < 0.99
    assert 0.3 < (labels < embedded["prediction"]).mean() < 0.7
    np.testing.assert_allclose(tonight["upper"], embedded["upper"], atol=1e-4)


def test_explain_names_the_new_columns(found):
    explanation = found["explain"]
    assert explanation["features"][0]["name"] == "amount (round)"
    assert explanation["neighbour_features"][0]["name"] == "edge.amount (round)"
    assert explanation["upper"] > explanation["prediction"] > 12


def test_a_night_is_held_when_the_new_column_shifts(found):
    assert "amount (round)" in found["held"]


@pytest.mark.parametrize(("name", "metric", "best"), [("tuned head", "pinball", min), ("tuned task", "r2", max)])
def test_tune_ranks_trials_by_the_added_metric(found, folder, name, metric, best):
    scores = pd.read_csv(folder / name / "trials.csv")[f"val_{metric}"].tolist()
    assert len(set(scores)) == 2
    assert scores[0] == best(scores)


def test_a_new_task_and_layer_train_save_load_and_embed(found, folder):
    assert found["task"]["test"]["r2"] > 0.8
    assert b"layers.0.fc_gap.weight" in (folder / "task" / "model.safetensors").read_bytes()
    labels = pd.read_parquet(folder / "nodes.parquet").set_index("id")["label"]
    predictions = pd.read_parquet(folder / "task embeddings").set_index("id")["prediction"]
    assert predictions.corr(labels) > 0.9
    assert "r2" in found["refused"]


def test_a_sagepipe_without_the_new_column_refuses_its_model(found, folder, tmp_path):
    with pytest.raises(sagepipe.InputError, match="'round', which this sagepipe does not have"):
        sagepipe.embed(graph=folder / "out" / "graph", model=folder / "plain", out=tmp_path / "out")


def one_epoch(graph, store_name):
    """Returns this worker's seeds of the first batch, and the weights after an epoch."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(STORES, "interleaved", "tests.extensions.store:InterleavedStore")
        worker = Worker(Graph.open(Folder(graph)), WorkerSettings(device="cpu"))
        worker.store_name = store_name
        sampler = SamplerChoice("keyed", "")
        store = open_store(worker, View(), {NODE_TYPE: unscaled(9)}, sampler.new_sampler, torch.float32)
    settings = TrainSettings(dim=8)
    task = supervised_task(worker, settings, labelled_nodes(worker, settings))
    torch.manual_seed(0)
    model = new_model(settings, 9, 3)
    step = TrainStep(DataParallelOptimizer(model, Schedule(64, 0.01), 0, worker.group), task, store)
    batches = Batches(store, task.seeds, 64, (0,), shuffle=True)
    list(step.run_steps(batches, range(len(batches))))
    weights = torch.nn.utils.parameters_to_vector(model.parameters())
    return batches[0].seeds.nodes.tolist(), weights.detach().numpy()


def test_a_new_store_deals_out_the_seeds_in_its_own_way_and_trains_the_same_weights(tmp_path):
    graph = Sample().partition(tmp_path)
    with on_worker_group(2) as group:
        (first_half, weights), (second_half, _) = group.run(partial(one_epoch, graph, "replicated"))
        (even, new_weights), (odd, _) = group.run(partial(one_epoch, graph, "interleaved"))
    batch = first_half + second_half
    assert even == batch[0::2]
    assert odd == batch[1::2]
    np.testing.assert_allclose(new_weights, weights, atol=1e-5)
