import itertools

import numpy as np
import pytest
import torch

import sagepipe
from pipeline.stores.features import Scaler
from pipeline.training.checkpoint import Checkpoints
from tests.gang import on_gang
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
    with on_gang(2):
        two = train(graph, tmp_path / "two", **settings)
    assert two["losses"] == pytest.approx(one["losses"], rel=1e-4)
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), rtol=0, atol=1e-3)


@samplers
@pytest.mark.parametrize(("training", "parts", "steps"), [(1025, 4, 3), (1, 4, 1), (1, 1, 1)])
def test_a_worker_with_an_empty_share_keeps_in_step(tmp_path, sampler, training, parts, steps):
    sample = Sample(nodes=1100)
    sample.split = np.array(["train"] * training + ["val"] + ["test"] * (1099 - training))
    graph = sample.partition(tmp_path, parts=parts)
    with on_gang(2):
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


def test_constant_and_almost_always_zero_columns_scale_safely(tmp_path):
    sample = Sample(nodes=2000)
    sample.x[:, 3:] = [0, 0.1, 1e12, 0, 0, 0]
    sample.x[7, 6:] = [1, 1e9, 1e-9]
    result = train(sample.partition(tmp_path), tmp_path / "model", epochs=8)
    tensors = weights(tmp_path / "model")
    scaled = (torch.from_numpy(sample.x) - tensors["input.mean"]) / tensors["input.scale"]
    assert scaled[:, 3:6].abs().max() < 1e-5
    assert scaled[:, 6:].abs().amax(0).tolist() == pytest.approx([1, 1, 1], abs=0.01)
    assert result["test"]["micro_f1"] > 0.6


def test_rare_positives_are_found(tmp_path):
    sample = Sample(nodes=30_000, edges=60_000)
    sample.labels = np.arange(30_000) < 90
    sample.split[:90] = ["train"] * 54 + ["val"] * 18 + ["test"] * 18
    sample.x[:90, 4:7] += 3
    result = train(sample.partition(tmp_path), tmp_path / "model", epochs=None)
    assert manifest(tmp_path / "model")["metric"] == "average_precision"
    assert result["test"]["average_precision"] > 0.7


def test_class_weights_raise_the_recall_of_a_rare_class(tmp_path):
    sample, recall = Sample(nodes=2000), {}
    sample.labels = np.arange(2000) % 20 == 0
    sample.x[sample.labels, 5] += 1.5
    graph, rare = sample.partition(tmp_path), sample.labels & (sample.split != "train")
    for weight in (None, "balanced"):
        train(graph, tmp_path / f"model-{weight}", class_weight=weight, epochs=5)
        written = embed(graph, tmp_path / f"model-{weight}", tmp_path / f"out-{weight}", predictions=True)
        recall[weight] = written["prediction"][rare].mean()
    assert recall["balanced"] > recall[None] + 0.3


def test_only_training_labels_reach_the_weights(graph, tmp_path):
    sample = Sample()
    sample.labels[sample.split != "train"] = 0
    train(graph, tmp_path / "true", epochs=1)
    train(sample.partition(tmp_path), tmp_path / "changed", epochs=1)
    assert_same_weights(tmp_path / "true", tmp_path / "changed")


def test_a_loss_that_is_not_finite_stops_all_workers(graph, tmp_path):
    with on_gang(2) as gang, pytest.raises(sagepipe.SagepipeError, match=r"no longer finite.*--learning-rate"):
        train(graph, tmp_path / "model", learning_rate=1e30, weight_decay=1e30)
    assert [type(error) for error in gang.errors.values()] == [sagepipe.SagepipeError] * 2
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
    monkeypatch.delattr(Scaler, "fit")
    train(graph, tmp_path / "resumed")
    assert_same_weights(tmp_path / "resumed", tmp_path / "unbroken")


def test_the_loss_leaves_out_classes_that_training_never_saw(tmp_path, said):
    sample, losses = Sample(), []
    others = (sample.split != "train") & (np.arange(300) < 150)
    for name, value in {"unseen": 7, "unlabelled": None}.items():
        sample.labels = np.where(others, value, sample.labels)
        losses.append(train(sample.partition(tmp_path / name), tmp_path / name / "model", epochs=1)["val"]["loss"])
    assert losses[0] == pytest.approx(losses[1])
    assert f"{others.sum()} validation and test nodes have a class that no training node has" in said.text


@pytest.mark.parametrize(("label", "lacking"), [(0, "positive"), (1, "negative")])
def test_a_validation_split_of_one_class_is_named_and_picks_no_epoch(tmp_path, said, label, lacking):
    sample = Sample(classes=2)
    sample.labels[sample.split == "val"] = label
    result = train(sample.partition(tmp_path), tmp_path / "model", epochs=None, batch_size=16)
    assert result["best_epoch"] == len(result["losses"]) == 10
    assert said.text.index(f"validation nodes is {lacking}") < said.text.index("Epoch 1:")


def test_the_choice_of_a_store_counts_the_width_of_categories(tmp_path, said):
    nodes, edges = communities(nodes=2000)
    tables = write_tables(tmp_path, nodes | {"city": nodes["id"] % 500}, edges)
    for name, columns in {"narrow": "", "wide": "city"}.items():
        said.clear()
        sagepipe.run(**tables, out=tmp_path / name, categorical_columns=columns, memory_gb=0.003, **QUICK)
        assert said.text.count("The graph and its layers take") == 2 * bool(columns)
