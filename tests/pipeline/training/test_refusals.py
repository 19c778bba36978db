"""Settings that would pass the memory are refused before the first step, and those that only look large are not."""

import numpy as np
import pandas as pd
import pytest

import sagepipe
from partitioning.io import InputError
from pipeline.nn import footprint
from pipeline.sampling.samplers import KeyedSampler
from tests.graphs import communities, write_tables
from tests.pipeline.helpers import manifest
from tests.timed import assert_same_rows, embedded
from tests.worker_group import on_worker_group

QUICK = {"memory_gb": 1, "device": "cpu", "dim": 16, "epochs": 1, "max_steps": 1, "no_report": True}
DEEP = "25,25,25,25"


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    """The same 12,000 edges with times and without, and targets for the first."""
    folder = tmp_path_factory.mktemp("graphs")
    nodes, edges = communities(nodes=300, edges=12_000, features=4)
    random = np.random.default_rng(0)
    tables = write_tables(folder, nodes, edges | {"at": random.permutation(12_000)})
    sagepipe.partition(**tables, out=folder / "plain", parts=2)
    sagepipe.partition(**tables, out=folder / "timed", parts=2, time_column="at")
    rows = np.arange(300)
    split = np.array(["train", "val", "test"])[rows // 100]
    pd.DataFrame({"id": rows, "time": 1 + 40 * rows, "label": rows % 2, "split": split}).to_parquet(folder / "targets")
    return folder


@pytest.mark.parametrize(
    ("graph", "settings", "message"),
    [
        ("timed", {"objective": "link", "fanouts": DEEP}, f"--fanouts {DEEP}, a training batch.*Lower --fanouts"),
        ("timed", {"objective": "link", "fanouts": [1] * 60}, "a training batch.*Lower --fanouts"),
        ("timed", {"objective": "link", "negatives": 100_000}, r"--negatives \(100000\)"),
        ("timed", {"objective": "link", "negatives": 2000}, r"--negatives \(2000\)"),
        ("plain", {"objective": "link", "batch_size": 9000}, r"The loss.*Lower --batch-size \(9000\)"),
        ("plain", {"aggregator": "lstm", "lstm_dim": 16_384}, "weights or more.*--lstm-dim"),
        ("plain", {"dim": 4096}, "weights or more.*Lower --dim"),
        ("plain", {"layer": "dgl.nn:GATConv", "layer_options": {"num_heads": 10**7}}, "--layer-options"),
    ],
    ids=str,
)
def test_too_much_is_refused_before_it_is_allocated(graphs, tmp_path, monkeypatch, graph, settings, message):
    sample = KeyedSampler.__call__

    def bounded(sampler, nodes, fanout, *others):
        assert len(nodes) * fanout < 2e7
        return sample(sampler, nodes, fanout, *others)

    monkeypatch.setattr(KeyedSampler, "__call__", bounded)
    monkeypatch.setattr("pipeline.training.loop.TrainingLoop.run", lambda *_: pytest.fail("Training began."))
    with pytest.raises(InputError, match=message) as refusal:
        sagepipe.train(graph=graphs / graph, out=tmp_path, **QUICK | settings)
    assert "--memory-gb allows 1 GB" in str(refusal.value)


def test_later_seeds_see_more_edges_so_validation_is_counted_too_and_all_workers_agree(graphs, tmp_path):
    targets = pd.read_parquet(graphs / "targets")
    targets.loc[targets["split"] == "train", "time"] //= 20
    targets.to_parquet(tmp_path / "targets")
    settings = QUICK | {"targets": tmp_path / "targets", "static": "all", "fanouts": DEEP, "store": "partitioned"}
    with on_worker_group(2), pytest.raises(InputError, match="a validation batch of 100 seeds"):
        sagepipe.train(graph=graphs / "timed", out=tmp_path / "model", **settings)


def test_merged_nodes_let_a_deep_model_fit_though_no_seeds_own_tree_does(graphs, tmp_path, said):
    settings = QUICK | {"fanouts": [25] * 8, "no_report": False, "memory_gb": 0.5}
    assert sagepipe.train(graph=graphs / "plain", out=tmp_path, **settings)["test"]
    assert not manifest(tmp_path)["importance"]
    assert "no feature importance" in said.text


def test_targets_are_embedded_in_pieces_that_fit(graphs, tmp_path, monkeypatch):
    graph = graphs / "timed"
    targets = graphs / "targets"
    model = tmp_path / "model"
    sagepipe.train(graph=graph, targets=targets, static="all", out=model, **QUICK | {"fanouts": "25,25"})
    expected = embedded(graph, model, tmp_path / "whole", targets=targets)
    monkeypatch.setattr(footprint, "PIECE_BYTES", 500_000)
    sample = KeyedSampler.__call__
    places = []

    def noting(sampler, nodes, fanout, *others):
        places.append(len(nodes) * fanout)
        return sample(sampler, nodes, fanout, *others)

    monkeypatch.setattr(KeyedSampler, "__call__", noting)
    assert_same_rows(embedded(graph, model, tmp_path / "pieces", targets=targets), expected)
    assert 0 < max(places) < 30_000  # all rows at once would have over 150,000
    monkeypatch.setattr(footprint, "PIECE_BYTES", 1000)
    monkeypatch.setattr("pipeline.config.sizing._LEAST_ROOM", 1000)
    with pytest.raises(InputError, match="--fanouts 25,25, one node alone"):
        embedded(graph, model, tmp_path / "none", targets=targets, memory_gb=0.1)


def test_more_recommendations_than_fit(tmp_path):
    tables = write_tables(tmp_path, *communities(nodes=3000, features=2))
    sagepipe.run(**tables, out=tmp_path / "out", parts=1, **QUICK | {"dim": 2})
    with pytest.raises(InputError, match=r"10,000 results for each.*--memory-gb allows 0.6 GB.*--top"):
        sagepipe.similar(
            embeddings=tmp_path / "out/embeddings", all=True, top=10_000, out=tmp_path / "similar", memory_gb=0.6
        )
