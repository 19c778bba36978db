import itertools

import numpy as np
import pytest
import torch

import sagepipe
from pipeline.encoders.node_encoder import NodeEncoder
from pipeline.training.checkpoints import Checkpoints
from tests.graphs import communities, write_tables
from tests.pipeline.helpers import (
    QUICK,
    Sample,
    assert_same_weights,
    embed,
    manifest,
    on,
    train,
    train_until_its_first_checkpoint,
    weights,
)
from tests.worker_group import on_worker_group

samplers = pytest.mark.parametrize("sampler", ["dgl", "keyed"])


@samplers
@pytest.mark.parametrize(("workers", "threads"), [(1, 1), (1, 2), (2, 1)])
def test_the_same_seed_gives_the_same_weights(graph, tmp_path, sampler, workers, threads):
    with on(workers):
        for name, seed in (("first", 0), ("again", 0), ("other", 1)):
            result = train(graph, tmp_path / name, seed=seed, sampler=sampler, threads=threads, dropout=0.2)
    assert (result["workers"], result["sampler"]) == (workers, sampler)
    assert_same_weights(tmp_path / "first", tmp_path / "again")
    assert not torch.equal(weights(tmp_path / "first")["head.weight"], weights(tmp_path / "other")["head.weight"])


def test_two_workers_take_the_steps_of_one(graph, tmp_path):
    settings = {"sampler": "keyed", "batch_size": 63, "dropout": 0.2, "precision": "float32"}
    one = train(graph, tmp_path / "one", **settings)
    with on_worker_group(2):
        two = train(graph, tmp_path / "two", **settings)
    assert two["losses"] == pytest.approx(one["losses"], rel=1e-4)
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), rtol=0, atol=1e-3)


@samplers
@pytest.mark.parametrize(("training", "parts", "steps"), [(1025, 4, 3), (1, 4, 1), (1, 1, 1)])
def test_a_worker_with_an_empty_share_keeps_in_step(tmp_path, sampler, training, parts, steps):
    sample = Sample(nodes=1100)
    sample.split = np.array(["train"] * training + ["val"] + ["test"] * (1099 - training))
    graph = sample.partition(tmp_path, parts=parts)
    with on_worker_group(2):
        result = train(graph, tmp_path / "model", batch_size=512, sampler=sampler)
    assert (result["workers"], result["steps_per_epoch"]) == (2, steps)
    assert np.isfinite(result["losses"]).all()


@samplers
@pytest.mark.parametrize(("edges", "zero_rows"), [(0, 1), (1500, 1), (0, 300)])
def test_no_neighbours_and_zero_features_give_no_nan(tmp_path, sampler, edges, zero_rows):
    sample = Sample(edges=edges)
    sample.x[-zero_rows:], sample.split[-1] = 0, "train"
    graph, model = sample.partition(tmp_path), tmp_path / "model"
    assert np.isfinite(train(graph, model, sampler=sampler)["losses"]).all()
    vectors = embed(graph, model, tmp_path / "out")["embedding"]
    np.testing.assert_allclose(vectors, sample.formula(model), atol=1e-4, equal_nan=False)


def test_a_loss_that_is_not_finite_stops_all_workers(graph, tmp_path):
    with on_worker_group(2) as group, pytest.raises(sagepipe.SagepipeError, match=r"no longer finite.*--learning-rate"):
        train(graph, tmp_path / "model", learning_rate=1e30, weight_decay=1e30)
    assert [isinstance(error, sagepipe.SagepipeError) for error in group.errors.values()] == [True, True]
    assert not (tmp_path / "model" / "_manifest.json").exists()


def test_training_stops_early_unless_given_epochs_and_keeps_the_best(graph, tmp_path):
    settings = {"batch_size": 8, "patience": 6, "sampler": "keyed"}
    stopped = train(graph, tmp_path / "stopped", epochs=None, **settings)
    scores = [epoch["val"]["micro_f1"] for epoch in manifest(tmp_path / "stopped")["epochs"]]
    assert len(scores) == np.argmax(scores) + 1 + 6
    assert scores[stopped["best_epoch"] - 1] == max(scores)
    for epochs in (stopped["best_epoch"], len(scores) + 1):
        result = train(graph, tmp_path / f"{epochs}", epochs=epochs, **settings)
        assert len(result["losses"]) == len(result["epoch_seconds"]) == epochs
    assert_same_weights(tmp_path / "stopped", tmp_path / f"{stopped['best_epoch']}")


class CutOff(Exception):
    pass


@samplers
@pytest.mark.parametrize(
    ("seconds", "saves", "damaged", "place"),
    [(300, 2, False, "epoch 3, step 1"), (0, 4, False, "epoch 2, step 2"), (300, 2, True, "epoch 2, step 1")],
    ids=["between epochs", "within an epoch", "newest damaged"],
)
def test_a_resumed_run_ends_as_an_unbroken_one(graph, tmp_path, said, sampler, seconds, saves, damaged, place):
    settings = {"epochs": 4, "batch_size": 32, "max_steps": 3, "dropout": 0.2, "sampler": sampler}
    unbroken, out = train(graph, tmp_path / "unbroken", **settings), tmp_path / "resumed"
    save, count = Checkpoints.save, itertools.count(1)

    def save_and_stop(*arguments):
        save(*arguments)
        if next(count) == saves:
            raise CutOff

    with pytest.MonkeyPatch.context() as patch, pytest.raises(CutOff):
        patch.setattr(Checkpoints, "save", save_and_stop)
        train(graph, out, checkpoint_seconds=seconds, **settings)
    if damaged:
        max((out / "_checkpoints").iterdir()).write_bytes(b"cut off")
    assert train(graph, out, **settings)["losses"] == unbroken["losses"]
    assert f"Resuming at {place}." in said.text
    assert_same_weights(out, tmp_path / "unbroken")


def test_a_resumed_run_scales_its_input_as_it_did(graph, tmp_path, monkeypatch):
    train(graph, tmp_path / "unbroken")
    train_until_its_first_checkpoint(graph, tmp_path / "resumed")
    monkeypatch.delattr(NodeEncoder, "fit_scaler")
    train(graph, tmp_path / "resumed")
    assert_same_weights(tmp_path / "resumed", tmp_path / "unbroken")


def test_the_choice_of_a_store_counts_the_width_of_categories(tmp_path, said):
    nodes, edges = communities(nodes=2000)
    tables = write_tables(tmp_path, nodes | {"city": nodes["id"] % 500}, edges)
    for name, columns in {"narrow": "", "wide": "city"}.items():
        said.clear()
        sagepipe.run(**tables, out=tmp_path / name, categorical_columns=columns, memory_gb=0.002, **QUICK)
        assert said.text.count("The graph takes") == bool(columns)
